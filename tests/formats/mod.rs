//! Stores that earlier builds wrote must open, whole, in this one.
//!
//! The folder `1` has format 1, and never changes. Beside each store is a listing of what it held.
//! For a new format, add a folder: `FORMAT=2 cargo test --all-features freeze -- --ignored`.

mod freeze;

use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use shardsplit::{Event, Record, Store};

use crate::cluster::in_process::Member;
use crate::support::replay::events_after;
use crate::support::{TempDir, builder, copy_as_if_killed, eventually, shard_ids, temp_dir};

/// Each store has this pin, from before its last writes.
const PIN: &str = "reader";

fn folder(format: u64) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{format}"))
}

/// Every record with all its fields, and every event after the pin.
fn listing(store: &Store) -> String {
    let ms = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis();
    let name = |key: &[u8], partition_key: &Option<Vec<u8>>| {
        format!(
            "{} {:?}",
            key.escape_ascii(),
            partition_key.as_ref().map(|name| name.escape_ascii().to_string())
        )
    };
    let line = |record: &Record| {
        let (name, checksum) = (name(&record.key, &record.partition_key), crc32fast::hash(&record.value));
        let times = (ms(record.created_at), ms(record.modified_at));
        format!("{name} {checksum:08x} {} {} {times:?}", record.version, record.modifications)
    };
    let mut events: Vec<_> = events_after(store, &store.pinned(PIN).unwrap().unwrap())
        .iter()
        .map(|event| match event {
            Event::Created(record) | Event::Modified(record) => format!("put {}", line(record)),
            Event::Deleted { key, partition_key } => format!("deleted {}", name(key, partition_key)),
            Event::RangeDeleted { keys, hashes } => {
                format!("cleared {} {} {}", name(&keys.start, &keys.end), hashes.min, hashes.max)
            }
        })
        .collect();
    events.sort();
    let lines = store.scan(..).map(|record| line(&record.unwrap())).chain(events);
    lines.fold(String::new(), |mut text, line| writeln!(text, "{line}").map(|()| text).unwrap())
}

/// Opens a copy, with its jobs and cleanups as they were left.
fn thaw(name: &str) -> (Store, TempDir) {
    let dir = temp_dir();
    copy_as_if_killed(folder(1).join(name), dir.path());
    (
        builder(dir.path()).create_if_missing(false).resume_jobs(false).follow_policy(false).open().unwrap(),
        dir,
    )
}

#[track_caller]
fn check(name: &str, store: &Store) {
    assert_eq!(listing(store), fs::read_to_string(folder(1).join(name).with_extension("txt")).unwrap());
    store.verify().unwrap();
}

/// Versions go on from where they were.
fn check_writable(store: &Store) {
    let record = store.scan(..).next().unwrap().unwrap();
    assert!(store.put(record.id(), "new").unwrap() > record.version);
}

#[test]
fn a_plain_store_of_format_1_opens() {
    let (store, _dir) = thaw("plain");
    check("plain", &store);
    assert_eq!(shard_ids(&store), [0, 2, 3]);
    assert_eq!(store.status().unwrap().policy, freeze::policy());
    check_writable(&store);
}

#[test]
fn a_store_of_format_1_finishes_its_split() {
    let (store, _dir) = thaw("mid-split");
    check("mid-split", &store);
    let job = &store.jobs()[0];
    store.resume(job).and_then(|()| job.wait()).unwrap();
    assert_eq!(shard_ids(&store), [1, 2]);
    check("mid-split", &store);
    check_writable(&store);
}

#[test]
fn a_linked_store_of_format_1_finishes_its_cleanup() {
    let (store, _dir) = thaw("linked");
    let unclean = || store.status().unwrap().shards.iter().filter(|shard| shard.cleanup.is_some()).count();
    check("linked", &store);
    assert_eq!(unclean(), 2);
    store.cleanup().resume();
    eventually("its children are clean", || unclean() == 0);
    check("linked", &store);
    check_writable(&store);
}

#[test]
fn a_node_of_format_1_serves_again_and_passes_its_data_on() {
    let (store, _dir) = thaw("node");
    let node = Member::first(store);
    check("node", &node.store);
    check_writable(&node.store);

    let dir = temp_dir();
    let newcomer = Member::serve(crate::support::open(dir.path()), node.options_to_join());
    let (before, id) =
        (node.store.verify().unwrap().digest, newcomer.store.status().unwrap().nodes.last().unwrap().id);
    node.store.drain(1).unwrap();
    let after = newcomer.store.verify().unwrap();
    assert_eq!((after.digest, after.compared_nodes), (before, vec![id]));
}
