use serde_json::json;
use shardsplit::rocksdb::{DB, Options};

use super::Shell;

#[test]
fn an_export_imports_to_the_same_digest_in_another_layout() {
    let (source, target) = (Shell::new(), Shell::new());
    source.load(500);
    source.ok("put k v --partition-key=");
    target.ok("init --shards 4");
    assert_eq!(target.feed("import -", source.ok("export")).ok(), "Imported 501 records.\n");
    assert_eq!(target.column("verify --json", "digest"), source.column("verify --json", "digest"));
    target.ok("put k w --partition-key=");
    assert_ne!(target.column("verify --json", "digest"), source.column("verify --json", "digest"));
}

#[test]
fn lines_are_taken_as_people_save_them() {
    let shell = Shell::new();
    let lines = "\u{feff}{\"key\": \"a\", \"value\": \"old\"}\r\n\r\n  \n{\"key\": 1.50, \"value\": {\"n\": 1e3 }}\r\n\
                 {\"key\": \"a\", \"value\": \"caf\\u00e9\", \"version\": 99}";
    shell.feed("import -", lines).ok();
    assert_eq!(shell.column("export", "key"), ["1.50", "a"]);
    assert_eq!(shell.column("export", "value"), ["{\"n\": 1e3 }", "café"]);
}

#[test]
fn a_document_is_stored_whole() {
    let shell = Shell::new();
    let line = r#"{"id": 7, "team": "red", "tags": [1, 2]}"#;
    shell.feed("import - --key-field id --partition-field team", format!("{line}\r\n")).ok();
    assert_eq!(
        shell.json("export"),
        [json!({"key": "7", "value": line, "partition_key": "red", "version": 1})]
    );
}

#[test]
fn a_bad_line_is_named_with_its_cause_and_the_count_before_it() {
    let bad_lines: [(&[u8], &str); 6] = [
        (b"{\"key\": \"b\"", "one whole JSON object"),
        (b"[1]", "an object"),
        (b"{\"value\": 1}", "no field \"key\""),
        (b"{\"key\": \"b\", \"value\": 1, \"ttl\": 5}", "would be lost"),
        (b"{\"key\": \"b\", \"value_base64\": \"?\"}", "not Base64"),
        (b"{\"key\": \"caf\xe9\", \"value\": 1}", "not UTF-8"),
    ];
    let shell = Shell::new();
    for (line, cause) in bad_lines {
        let ran = shell.feed(
            "import -",
            [b"{\"key\": \"a\", \"value\": 1}\n\n", line, b"\n{\"key\": \"z\", \"value\": 1}"].concat(),
        );
        assert!(ran.err.contains("line 3") && ran.err.contains("Stored 1 record "), "{ran:?}");
        ran.fails(2, cause);
    }
    assert_eq!(shell.column("export", "key"), ["a"]);
}

#[test]
fn a_column_family_is_imported_and_the_others_are_named() {
    let (shell, mut options) = (Shell::new(), Options::default());
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    let db = DB::open_cf(&options, shell.path("plain"), ["users"]).unwrap();
    db.put_cf(db.cf_handle("users").unwrap(), "eu:1", "v").unwrap();
    shell.run("import --rocksdb plain").fails(2, "open elsewhere");
    drop(db);

    shell.run("import --rocksdb plain --column-family user").fails(2, "\"users\"");
    let ran =
        shell.run("import --rocksdb plain --column-family users --key-prefix u/ --partition-prefix-bytes 2");
    assert!(ran.status == 0 && ran.err.contains("[\"default\"]"), "{ran:?}");
    assert_eq!(
        shell.json("export"),
        [json!({"key": "u/eu:1", "value": "v", "partition_key": "eu", "version": 1})]
    );
}

#[test]
fn what_a_pipe_has_delivered_is_stored_while_it_stays_open() {
    use std::io::Write;
    let shell = Shell::new();
    let mut import = shell.spawn("import -");
    let lines: String =
        (0..20_000).map(|number| format!("{{\"key\": \"k{number}\", \"value\": 1}}\n")).collect();
    import.stdin.as_mut().unwrap().write_all((lines + "{\"key\": \"half").as_bytes()).unwrap();
    let logged =
        |file: &std::path::PathBuf| std::fs::read(file).unwrap().windows(6).any(|bytes| bytes == b"k19999");
    crate::support::eventually("the last line is logged", || {
        crate::support::files(shell.path("store/logs")).iter().any(logged)
    });
    super::Ran::of(import).fails(2, "Stored 20000 records");
}
