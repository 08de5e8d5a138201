//! Paths that start with `~`, where no shell has expanded them.

use std::fs;

use super::serve::Served;
use super::{Ran, Shell};

/// Runs `line` with `HOME` set to the directory `home` of `shell`.
fn run_with_home(shell: &Shell, line: &str) -> Ran {
    Ran::of(shell.command(line.split(' ')).env("HOME", shell.path("home")).spawn().unwrap())
}

#[test]
fn tilde_in_config_file_is_home_directory() {
    let shell = Shell::on([]);
    fs::create_dir(shell.path("home")).unwrap();
    fs::write(shell.path("home/node.toml"), "dir = '~/store'\nbackup-dir = '~/backups'").unwrap();
    let mut command = shell.command(["serve", "--config=~/node.toml"]);
    command.env("HOME", shell.path("home"));
    let server = Served::start(command);
    Shell::on(["--server", &server.address]).ok("backup monday");
    assert!(shell.path("home/store/CATALOG").exists() && shell.path("home/backups/monday/CATALOG").exists());
    assert!(!shell.path("~").exists() && !shell.path("home/~").exists());
}

#[test]
fn tilde_in_argument_is_home_directory() {
    let shell = Shell::on([]);
    fs::create_dir(shell.path("home")).unwrap();
    fs::write(shell.path("home/input.jsonl"), r#"{"key": "k", "value": "v"}"#).unwrap();
    run_with_home(&shell, "--dir=~/store import ~/input.jsonl").ok();
    run_with_home(&shell, "backup ~/backup --dir=~/store").ok();
    assert_eq!(shell.column("export --dir home/backup", "key"), ["k"]);
    assert!(!shell.path("~").exists());
}

#[test]
fn unexpandable_prefix_is_refused() {
    let shell = Shell::on([]);
    for prefix in ["~operator", "$HOME", "${HOME}"] {
        run_with_home(&shell, &format!("init --dir={prefix}/store")).fails(2, "cannot expand");
        fs::write(shell.path("node.toml"), format!("dir = '{prefix}/store'\nlisten = 'invalid'")).unwrap();
        run_with_home(&shell, "serve --config node.toml").fails(2, "cannot expand");
        assert!(!shell.path(prefix).exists());
    }
}

#[test]
fn store_in_directory_named_tilde_is_not_replaced_by_empty_store() {
    let shell = Shell::on([]);
    run_with_home(&shell, "--dir=./~/store put k v").ok();
    run_with_home(&shell, "--dir=~/store put k w").fails(2, "write ./~/store");
    assert!(!shell.path("home/store").exists());
}
