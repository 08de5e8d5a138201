//! A standalone store takes writes again, without a restart, once its disk works.

use rustix::process::Resource;
use shardsplit::{Durability, ErrorKind, Failpoint, Store, Tuning};

use crate::support::replay::events_after;
use crate::support::volume::{self, Volume};
use crate::support::*;

/// From now on every `fdatasync` of the calling thread fails.
fn fail_syncs_of_this_thread() -> std::io::Result<()> {
    seccompiler::apply_filter(&process::failing(&[libc::SYS_fdatasync])).map_err(std::io::Error::other)
}

#[test]
fn writes_resume_after_a_full_disk_where_fallocate_reserves_nothing() {
    let Some(volume) = Volume::without_preallocation(64) else { return };
    for durability in [Durability::Sync, Durability::Buffered] {
        let dir = volume.root().join(format!("{durability:?}"));
        let tuning = Tuning { segment_bytes_min: 4 << 20, ..Tuning::default() };
        let store = builder(&dir).tuning(tuning).durability(durability).open().unwrap();
        let put = |number| store.put(key(number), noise(2000));
        (0..20).for_each(|number| _ = put(number).unwrap());
        volume::fill(&volume.root());
        let (failed, error) = (20..).find_map(|number| Some((number, put(number).err()?))).unwrap();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("No space left"), "{error}");

        volume::free(&volume.root());
        put(failed).unwrap();
        assert_eq!(events_after(&store, &store.oldest_cursor().unwrap()).len(), failed + 1);
        let expected = records(&store);
        volume::cut_power(&volume.root());
        drop(store);
        volume.remount();
        assert_eq!(records(&open(&dir)), expected);
    }
}

#[test]
fn writes_resume_after_a_failed_sync() {
    let dir = temp_dir();
    let store = open(&dir);
    let put_without_syncs = || fail_syncs_of_this_thread().map(|()| store.put("in doubt", "1")).unwrap();
    assert_eq!(
        kind(std::thread::scope(|scope| scope.spawn(put_without_syncs).join().unwrap())),
        ErrorKind::Io
    );

    store.put("acknowledged", "2").unwrap();
    let expected = records(&store);
    assert_eq!(events_after(&store, &store.oldest_cursor().unwrap()).len(), expected.len());
    let copy = temp_dir();
    copy_as_if_killed(&dir, &copy);
    assert_eq!(records(&open(&copy)), expected);
}

#[test]
fn writes_resume_after_a_flush_that_failed_for_another_reason_than_space() {
    process::isolated(|| {
        let dir = temp_dir();
        let store = open(&dir);
        load(&store, 200);
        store.put("unflushed", "1").unwrap();
        let (before, scan) = (records(&store), store.scan(..));
        process::limit(Resource::Nofile, Some(3));
        assert_eq!(kind(store.compact()), ErrorKind::Io);
        process::limit(Resource::Nofile, None);

        eventually("writes work again", || store.put("written after", "2").is_ok());
        assert_eq!(scan.map(Result::unwrap).collect::<Vec<_>>(), before);
        let expected = records(&store);
        assert_eq!((&expected[..before.len()], expected.len()), (&before[..], before.len() + 1));
        let shards = dir.path().join("shards");
        eventually("the failed database is deleted", || std::fs::read_dir(&shards).unwrap().count() == 1);
        let copy = temp_dir();
        copy_as_if_killed(&dir, &copy);
        assert_eq!(records(&open(&copy)), expected);
        store.split(0).unwrap();
        assert_eq!(records(&store), expected);
    });
}

#[test]
fn a_merge_whose_fence_fails_to_sync_is_undone_once_the_disk_works() {
    let dir = temp_dir();
    let (store, traps) = Traps::open_with(builder(&dir).initial_shards(2));
    load(&store, 200);
    traps.run_at(Failpoint::FenceLogged, fail_syncs_of_this_thread);
    assert_eq!(kind(store.merge([0, 1])), ErrorKind::Io);

    eventually("the job is undone", || store.jobs().is_empty());
    for name in [left("after"), right("after")] {
        store.put(name, "").unwrap();
    }
    let (expected, copy) = (records(&store), temp_dir());
    copy_as_if_killed(&dir, &copy);
    let reopened = open(&copy);
    assert_eq!((shard_ids(&reopened), records(&reopened)), (vec![0, 1], expected));
}

#[test]
fn no_parent_takes_a_write_while_a_fence_is_in_doubt() {
    process::isolated(|| {
        let dir = temp_dir();
        let (store, traps) =
            Traps::open_with(builder(&dir).initial_shards(2).durability(Durability::Buffered));
        load(&store, 200);
        let expected = records(&store);
        traps.run_at(Failpoint::FenceLogged, || {
            let filter = process::failing(&[libc::SYS_fdatasync]);
            seccompiler::apply_filter_all_threads(&filter).map_err(std::io::Error::other)
        });
        assert_eq!(kind(store.merge([0, 1])), ErrorKind::Io);
        for name in [left("after"), right("after")] {
            assert_eq!(kind(store.put(name, "")), ErrorKind::Io);
        }
        assert_eq!((Store::jobs(&store).len(), records(&store)), (1, expected));
    });
}
