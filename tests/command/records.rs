use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use super::{Ran, Shell};

#[test]
fn records_are_put_read_and_deleted() {
    let shell = Shell::new();
    assert_eq!(shell.ok("put a 1"), "1\n");
    assert_eq!(shell.ok("put a 2 --if-version 1"), "2\n");
    shell.ok("put a 3 --partition-key p --if-absent");
    assert_eq!([shell.ok("get a"), shell.ok("get a --partition-key p")], ["2\n", "3\n"]);
    assert_eq!(
        shell.json("export"),
        [
            json!({"key": "a", "value": "2", "version": 2}),
            json!({"key": "a", "value": "3", "partition_key": "p", "version": 3})
        ]
    );
    shell.ok("delete a --if-version 2");
    assert_eq!(shell.column("scan", "value"), ["3"]);
}

#[test]
fn scans_and_range_deletes_take_their_bounds() {
    let shell = Shell::new();
    shell.ok("init --shards 3");
    shell
        .feed(
            "import --key-field k -",
            ["a", "b1", "b2", "b3", "c"].map(|key| format!("{{\"k\":\"{key}\"}}\n")).concat(),
        )
        .ok();
    assert_eq!(shell.column("scan --from b2 --to c", "key"), ["b2", "b3"]);
    assert_eq!(shell.column("scan --prefix b --reverse --limit 2", "key"), ["b3", "b2"]);
    shell.ok("delete-range b1 b3");
    assert_eq!(shell.column("scan", "key"), ["a", "b3", "c"]);
}

#[test]
fn bytes_that_are_not_text_are_shown_as_base64() {
    let shell = Shell::new();
    let args = [&b"put"[..], b"\xff", b"\"\n\x1b"].map(OsStr::from_bytes);
    Ran::of(shell.command(args).spawn().unwrap()).ok();
    assert_eq!(shell.json("export"), [json!({"key_base64": "/w==", "value": "\"\n\u{1b}", "version": 1})]);
}
