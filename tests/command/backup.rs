use super::Shell;

#[test]
fn a_backup_opens_as_a_store_and_restores_into_an_empty_directory() {
    let (shell, other) = (Shell::new(), Shell::new());
    shell.load(500);
    shell.ok("split 0");
    let before = shell.ok("export");
    shell.ok("backup copy");
    shell.ok("delete-range a z");
    shell.run("backup copy").fails(2, "not an empty directory");
    shell.run("restore copy").fails(2, "not an empty directory");
    other.run("restore absent").fails(2, "holds no backup");

    other.ok(&format!("restore {}", shell.path("copy").display()));
    assert_eq!(other.ok("export"), before);
    assert_eq!(shell.ok("export --dir copy"), before);
}
