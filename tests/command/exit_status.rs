use std::fs::File;

use super::{Ran, Shell};
use crate::support::*;

#[test]
fn an_absent_key_or_a_failed_condition_is_1() {
    let shell = Shell::new();
    shell.ok("put a 1");
    shell.run("get b").fails(1, "no such record");
    shell.run("delete b").fails(1, "no such record");
    shell.run("put a 2 --if-absent").fails(1, "has version 1");
    shell.run("delete a --if-version 7").fails(1, "has version 1");
    assert_eq!(shell.ok("get a"), "1\n");
}

#[test]
fn wrong_usage_or_a_refusal_is_2_and_changes_nothing() {
    let shell = Shell::new();
    for line in ["get a", "status", "split 0", "export", "resume", "verify", "delete a"] {
        shell.run(line).fails(2, "holds no store");
    }
    shell.run("import absent.jsonl").fails(2, "absent.jsonl");
    shell.run("init --shards 4097").fails(2, "4,096");
    assert!(!shell.path("store").exists());

    shell.ok("put a 1");
    let before = shell.ok("status --json");
    shell.run("init").fails(2, "already holds a store");
    shell.run("split 7").fails(2, "no shard 7");
    shell.run("export --shard 7").fails(2, "no shard 7");
    shell.run("split 0 --at 4294967295").fails(2, "split point");
    shell.run("split 0 --max-rate 0").fails(2, "above zero");
    shell.run("delete-range b a").fails(2, "ends before it starts");
    shell.run("watch --from nonsense").fails(2, "not a cursor");
    shell.run("nonsense").fails(2, "Usage");
    assert_eq!(shell.ok("status --json"), before);
}

#[test]
fn a_lock_damage_or_a_failed_output_is_3() {
    let shell = Shell::new();
    shell.load(2000);
    let store = open(shell.path("store"));
    shell.run("status").fails(3, "locked");
    drop(store);

    let full = File::options().write(true).open("/dev/full").unwrap();
    Ran::of(shell.command(["export"]).stdout(full).spawn().unwrap()).fails(3, "cannot write");

    let table = tables(shell.path("store")).remove(0);
    flip_byte(&table, 50_000);
    for line in ["verify", "export", "split 0"] {
        shell.run(line).fails(3, table.file_name().unwrap().to_str().unwrap());
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let shell = Shell::new();
    shell.load(5000);
    let mut export = shell.spawn("export");
    drop(export.stdout.take());
    let ran = Ran::of(export);
    assert_eq!((ran.status, &ran.err[..]), (0, ""));
}

#[test]
fn completions_need_no_store() {
    let shell = Shell::new();
    assert!(shell.ok("completions bash").contains("--partition-key"));
    assert!(!shell.path("store").exists());
}
