use std::fs;

use rustix::process::Resource;
use shardsplit::{ErrorKind, Failpoint, Merge, Split, Store, Strategy, Tuning};

use crate::support::process::{isolated, limit};
use crate::support::*;

fn count(folder: &str) -> usize {
    fs::read_dir(format!("/proc/self/{folder}")).unwrap().count()
}

fn widest(store: &Store) -> u64 {
    store.shards().unwrap().iter().max_by_key(|shard| shard.hashes.width()).unwrap().id
}

/// Each on the store's only shard, and back to one.
fn round(store: &Store, traps: &Traps, number: usize) {
    let strategy = if number.is_multiple_of(2) { Strategy::Copy } else { Strategy::Link };
    store.split(Split::of(widest(store)).parts(2 + number % 3).strategy(strategy)).unwrap();
    let stop = traps.stop_at(Failpoint::ChunkIngested);
    let (job, stop) = (store.start_merge(Merge::of(shard_ids(store))).unwrap(), stop.reached());
    job.set_max_rate(Some(1));
    drop(stop);
    // It may get past its fence all the same.
    assert_eq!(store.cancel(&job).is_ok(), job.wait().is_err());
    store.reshard(1).unwrap();
}

/// The bytes on disk and in the heap, and the file descriptors, once the retired shards are gone.
fn holdings(store: &Store) -> [usize; 3] {
    eventually("the parents are gone", || {
        ["shards", "logs"].iter().all(|folder| numbered(store.dir().join(folder)) == shard_ids(store))
    });
    let disk: u64 = files(store.dir()).iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
    // SAFETY: it takes no argument, and only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo2() };
    [disk as usize, heap.uordblks + heap.hblkhd, count("fd")]
}

#[test]
fn a_hundred_rounds_of_split_cancel_and_merge_leak_nothing() {
    isolated(|| {
        let dir = temp_dir();
        let tuning = Tuning { chunk_bytes: 1 << 20, ..tiny() };
        let (store, traps) = Traps::open_with(
            builder(&dir).tuning(tuning).cache_bytes(256 << 10).feed_retention(NO_RETENTION),
        );
        load(&store, 1000);
        let (threads, mut scans) = (count("task"), Vec::new());
        // The caches fill first.
        (0..12).for_each(|number| round(&store, &traps, number));
        let before = holdings(&store);
        for number in 0..100 {
            scans.extend((number % 7 == 0).then(|| store.scan(..)));
            round(&store, &traps, number);
        }
        assert!(scans.into_iter().all(|scan| scan.count() == 1000));

        let after = holdings(&store);
        let slack = [16 << 10, 512 << 10, 2];
        assert!((0..3).all(|kind| after[kind] <= before[kind] + slack[kind]), "{before:?} {after:?}");
        eventually("the workers are gone", || count("task") <= threads);
        let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry?.path()));
        let deleted: Vec<_> = links.filter(|file| file.starts_with(dir.path()) && !file.exists()).collect();
        assert!(deleted.is_empty() && files(dir.path().join("scratch")).is_empty(), "{deleted:?}");

        store.close().unwrap();
        let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry?.path()));
        assert_eq!(links.filter(|file| file.starts_with(dir.path())).count(), 0);
    });
}

#[test]
fn splitting_up_to_the_descriptor_limit_ends_in_an_error_and_a_working_store() {
    isolated(|| {
        limit(Resource::Nofile, Some(256));
        let dir = temp_dir();
        assert_eq!(kind(builder(&dir).initial_shards(64).open()), ErrorKind::Refused);
        let store = builder(&dir).error_if_exists(true).open().unwrap();
        load(&store, 1000);
        let error = (0..200).find_map(|_| store.split(widest(&store)).err()).unwrap();
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        load(&store, 2000);
        store.close().unwrap();
        assert_eq!(open(&dir).verify().unwrap().digest.records, 2000);
    });
}
