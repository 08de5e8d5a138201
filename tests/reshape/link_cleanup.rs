use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shardsplit::{Builder, ErrorKind, Failpoint, Split, Store, Write};

use super::link::link;
use crate::support::volume::{self, Volume};
use crate::support::*;

/// A few MiB then have many tables, in several levels.
fn with_small_tables(dir: impl AsRef<Path>) -> Builder {
    builder(dir).feed_retention(NO_RETENTION).rocksdb_options(|options| {
        options.set_target_file_size_base(256 << 10);
        options.set_max_bytes_for_level_base(1 << 20);
        options.set_max_compaction_bytes(512 << 10);
    })
}

/// Writes, overwrites and deletes in no order, and leaves the levels as that makes them.
fn churn(store: &Store, writes: usize) {
    let (mut rng, mut value) = (fastrand::Rng::with_seed(1), [0; 1000]);
    let mut write = |_| {
        let key = key(rng.usize(..writes));
        rng.fill(&mut value);
        if rng.u8(..8) == 0 { Write::delete(key) } else { Write::put(key, value) }
    };
    (0..writes / 100).for_each(|_| _ = store.write((0..100).map(&mut write)).unwrap());
}

fn table_bytes(store: &Store) -> u64 {
    store.status().unwrap().shards.iter().map(|shard| shard.bytes).sum()
}

#[test]
fn it_leaves_no_shared_file_and_children_as_small_as_a_copy_makes() {
    let (dir, twin) = (temp_dir(), temp_dir());
    let store = with_small_tables(&dir).open().unwrap();
    churn(&store, 8000);
    store.delete_range(key(1000)..key(3000)).unwrap();
    store.backup(&twin).unwrap();
    let twin = with_small_tables(&twin).open().unwrap();
    twin.split(Split::of(0).parts(3)).unwrap();
    store.split(link(0).parts(3)).unwrap();
    store.cleanup().wait().unwrap();

    assert_eq!(store.verify().unwrap().digest, twin.verify().unwrap().digest);
    assert!(
        table_bytes(&store) < table_bytes(&twin) / 100 * 102,
        "{} {}",
        table_bytes(&store),
        table_bytes(&twin)
    );
    store.close().unwrap();
    let inodes: Vec<_> = tables(&dir).iter().map(|table| table.metadata().unwrap().ino()).collect();
    assert_eq!(inodes.iter().collect::<HashSet<_>>().len(), inodes.len());
}

#[test]
fn it_keeps_to_its_rate_and_goes_on_after_a_restart() {
    let dir = temp_dir();
    let (store, traps) = Traps::open_with(with_small_tables(&dir));
    churn(&store, 4000);
    store.compact().unwrap();
    let (expected, rewritten) = (records(&store), traps.stop_at(Failpoint::TableRewritten));
    store.split(link(0).max_rate(1)).unwrap();
    drop(rewritten.reached());
    store.close().unwrap();

    let store = with_small_tables(&dir).resume_jobs(false).open().unwrap();
    let progress = store.cleanup().progress().unwrap().unwrap();
    assert!(0.0 < progress.fraction() && progress.fraction() < 0.3, "{progress:?}");
    assert_eq!(kind(store.cleanup().wait()), ErrorKind::Cancelled);
    store.cleanup().set_max_rate(None);
    store.cleanup().resume();
    store.cleanup().wait().unwrap();
    store.close().unwrap();
    let store = with_small_tables(&dir).resume_jobs(false).open().unwrap();
    assert_eq!((store.cleanup().progress().unwrap(), records(&store)), (None, expected.clone()));
    assert_eq!(store.verify().unwrap().digest.records, expected.len() as u64);
}

#[test]
fn a_link_and_its_cleanup_end_on_a_volume_with_no_room_for_a_copy() {
    let Some(volume) = Volume::new(80) else { return };
    // Level 0 goes straight into the last level, so no compaction is smaller than the shard.
    let with_small_tables = |dir| {
        builder(dir)
            .feed_retention(NO_RETENTION)
            .rocksdb_options(|options| options.set_target_file_size_base(1 << 20))
    };
    let store = with_small_tables(volume.root().join("store")).open().unwrap();
    churn(&store, 40_000);
    let digest = store.verify().unwrap().digest;
    store.close().unwrap();
    volume::fill_to(&volume.root(), 85);

    let store = with_small_tables(volume.root().join("store")).open().unwrap();
    let error = store.split(0).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("`link` strategy"), "{error}");
    store.split(link(0)).unwrap();
    store.cleanup().wait().unwrap();
    assert_eq!(store.verify().unwrap().digest, digest);
}

#[test]
fn it_waits_for_space_and_says_so() {
    let Some(volume) = Volume::new(32) else { return };
    let store = open(volume.root().join("store"));
    load(&store, 1000);
    store.cleanup().pause();
    store.split(link(0)).unwrap();
    eventually("the parent is gone", || numbered(store.dir().join("shards")) == [1, 2]);
    volume::fill_to(&volume.root(), 95);
    store.cleanup().resume();
    let error = store.cleanup().wait().unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("free space"), "{error}");
    store.put("still", "serving").unwrap();

    volume::free(&volume.root());
    eventually("it ends unaided", || store.cleanup().progress().unwrap().is_none());
    assert_eq!(store.verify().unwrap().digest.records, 1001);
}

#[test]
fn a_damaged_table_stalls_it_with_an_error() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 1000);
    store.cleanup().pause();
    store.split(link(0)).unwrap();
    let largest =
        tables(dir.path().join("shards/1")).into_iter().max_by_key(|table| table.metadata().unwrap().len());
    flip_byte(&largest.unwrap(), 50_000);
    store.cleanup().resume();
    eventually("it says why it is stalled", || store.cleanup().hindrance().is_some());
    std::assert_matches!(kind(store.cleanup().wait()), ErrorKind::Corrupt | ErrorKind::Io);
}

#[test]
fn children_whose_cleanup_is_paused_are_compacted_when_their_writes_need_it() {
    let dir = temp_dir();
    let store = open(&dir);
    store.cleanup().pause();
    store.split(link(0)).unwrap();
    churn(&store, 15_000);
    eventually("the flushes are merged", || tables(&dir).len() < 35);
}
