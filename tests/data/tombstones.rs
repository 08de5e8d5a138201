//! The cost of a read does not grow with the number of earlier deletes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, SystemTime};

use shardsplit::rocksdb::perf::{PerfContext, PerfMetric, PerfStatsLevel, set_perf_stats};
use shardsplit::{Builder, Durability, HashRange, Split, Store, Strategy, Tuning, Write};
use shardsplit_storage::{Batch, Config, Db, Engine, Role, Span};

use crate::support::*;

const RECORD_COUNT: usize = 20_000;
/// The index of the first record that the tests leave in the queue.
const HEAD_INDEX: usize = RECORD_COUNT - 100;
/// A scan that skips every tombstone takes at least `HEAD_INDEX` comparisons.
const SCAN_COMPARISONS_MAX: u64 = 2000;

/// The default options, apart from the two that only make a test wait.
fn create_builder(dir: &TempDir, upkeep_interval: Duration) -> Builder {
    let tuning = Tuning { upkeep_interval, ..Tuning::default() };
    Store::builder(dir.path()).tuning(tuning).durability(Durability::Buffered)
}

fn open_with_maintenance(dir: &TempDir) -> Store {
    create_builder(dir, Duration::from_millis(20)).open().unwrap()
}

fn open_without_maintenance(dir: &TempDir) -> Store {
    create_builder(dir, Duration::from_hours(1)).open().unwrap()
}

/// The key comparisons that RocksDB makes on this thread during `operation`.
fn count_comparisons(operation: impl FnOnce()) -> u64 {
    set_perf_stats(PerfStatsLevel::EnableCount);
    let mut context = PerfContext::default();
    context.reset();
    operation();
    context.metric(PerfMetric::UserKeyComparisonCount)
}

fn is_head_scan_cheap(store: &Store) -> bool {
    let scan_head = || assert_eq!(store.scan(..).next().unwrap().unwrap().key, key(HEAD_INDEX).as_bytes());
    count_comparisons(scan_head) < SCAN_COMPARISONS_MAX
}

fn put_records(store: &Store, indexes: Range<usize>) {
    store.write(indexes.map(|index| Write::put(key(index), "value"))).unwrap();
}

fn delete_records(store: &Store, indexes: Range<usize>) {
    store.write(indexes.map(|index| Write::delete(key(index)))).unwrap();
}

fn sum_sst_bytes(dir: &TempDir) -> u64 {
    tables(dir).iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}

#[test]
fn idle_store_removes_tombstones_from_memtable() {
    for is_range_delete in [false, true] {
        let dir = temp_dir();
        let store = open_with_maintenance(&dir);
        put_records(&store, 0..RECORD_COUNT);
        if is_range_delete {
            store.delete_range(..key(HEAD_INDEX)).unwrap();
        } else {
            delete_records(&store, 0..HEAD_INDEX);
        }
        eventually("the memtable is flushed with no scan", || !tables(&dir).is_empty());
        eventually("a scan is cheap", || is_head_scan_cheap(&store));
    }
}

#[test]
fn idle_store_compacts_deleted_records_out_of_sst_files() {
    let dir = temp_dir();
    let store = open_with_maintenance(&dir);
    load(&store, RECORD_COUNT);
    let loaded_bytes = sum_sst_bytes(&dir);
    delete_records(&store, 0..HEAD_INDEX);
    eventually("the SST files shrink with no scan", || sum_sst_bytes(&dir) < loaded_bytes / 20);
    assert!(is_head_scan_cheap(&store));
}

#[test]
fn scan_triggers_compaction_of_tombstones_flushed_before_open() {
    let (dir, backup_dir) = (temp_dir(), temp_dir());
    let store = open_without_maintenance(&dir);
    load(&store, RECORD_COUNT);
    delete_records(&store, 0..HEAD_INDEX);
    store.backup(&backup_dir).unwrap();
    assert!(!is_head_scan_cheap(&store));
    let reopened = open_with_maintenance(&backup_dir);
    eventually("a scan is cheap", || is_head_scan_cheap(&reopened));
}

#[test]
fn scan_becomes_cheap_while_snapshot_retains_deleted_records() {
    let dir = temp_dir();
    let store = open_with_maintenance(&dir);
    put_records(&store, 0..RECORD_COUNT);
    let snapshot = store.partition("any").snapshot().unwrap();
    delete_records(&store, 0..HEAD_INDEX);
    eventually("a scan is cheap", || is_head_scan_cheap(&store));
    drop(snapshot);
}

#[test]
fn linked_children_skip_tombstones_without_rewriting_shared_files() {
    let dir = temp_dir();
    let store = open_with_maintenance(&dir);
    load(&store, RECORD_COUNT);
    store.cleanup().pause();
    store.split(Split::of(0).strategy(Strategy::Link)).unwrap();
    let shared_files = [1, 2].map(|shard| tables(dir.path().join(format!("shards/{shard}")))).concat();
    delete_records(&store, 0..HEAD_INDEX);
    eventually("a scan is cheap", || is_head_scan_cheap(&store));
    assert!(!shared_files.is_empty() && shared_files.iter().all(|file| file.exists()));

    store.cleanup().resume();
    store.cleanup().wait().unwrap();
    assert_eq!(store.verify().unwrap().digest.records, (RECORD_COUNT - HEAD_INDEX) as u64);
}

#[test]
fn puts_into_tombstone_run_survive_its_compaction() {
    let dir = temp_dir();
    let store = open_with_maintenance(&dir);
    put_records(&store, 0..RECORD_COUNT);
    delete_records(&store, 0..HEAD_INDEX);
    let (is_compacted, mut put_keys) = (AtomicBool::new(false), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            // Descending keys, so that each put is inside the run that the previous put ended.
            for index in (0..1_000_000).rev().take_while(|_| !is_compacted.load(SeqCst)) {
                put_keys.push(format!("{}/{index:06}", key(HEAD_INDEX / 2)));
                store.put(put_keys.last().unwrap(), "value").unwrap();
            }
        });
        eventually("a scan is cheap", || {
            count_comparisons(|| drop(store.scan(..).next())) < SCAN_COMPARISONS_MAX
        });
        is_compacted.store(true, SeqCst);
    });
    assert_eq!(records(&store).len(), RECORD_COUNT - HEAD_INDEX + put_keys.len());
}

#[test]
fn read_after_repeated_range_deletes_has_bounded_cost() {
    let dir = temp_dir();
    let store = open_without_maintenance(&dir);
    for index in 0..2000 {
        store.delete_range(key(0)..key(index)).unwrap();
    }
    // The first read after a range delete fragments all range tombstones of the memtable.
    let comparison_count = count_comparisons(|| assert_eq!(store.get(key(0)).unwrap(), None));
    assert!(comparison_count < 10_000, "{comparison_count} comparisons");
}

fn create_db(dir: &TempDir) -> Arc<Db> {
    let engine = Engine::new(Config::default()).unwrap();
    engine.create(&dir.path().join("db"), HashRange::ALL, Role::Staging { children: 1 }).unwrap()
}

/// For each index, a put of that key and a delete of all lower keys in each of `hash_ranges`.
fn resolve_trims(db: &Arc<Db>, indexes: Range<usize>, hash_ranges: &[HashRange]) -> Batch {
    let mut resolver = db.resolver(SystemTime::now(), &[]);
    for index in indexes {
        resolver.write(vec![Write::put(key(index), "value")], false).unwrap();
        for &hashes in hash_ranges {
            resolver.delete_range((..key(index)).into(), hashes);
        }
    }
    resolver.finish().batch
}

#[test]
fn range_deletes_of_one_batch_are_coalesced() {
    let dir = temp_dir();
    let db = create_db(&dir);
    db.apply(&resolve_trims(&db, 0..2000, &[HashRange::ALL]), 1).unwrap();
    let comparison_count = count_comparisons(|| assert_eq!(db.size().unwrap().records, 1));
    assert!(comparison_count < 100, "{comparison_count} comparisons");
}

#[test]
fn range_deletes_of_merged_parents_have_bounded_cost() {
    let dir = temp_dir();
    let db = create_db(&dir);
    let parent_hashes: Vec<_> = HashRange::ALL.divide(2).collect();
    let apply_step = |step: usize| {
        let batch = resolve_trims(&db, step * 2..(step + 1) * 2, &parent_hashes);
        count_comparisons(|| db.apply_within(&batch.effects, &[Span::all()]).unwrap())
    };
    let comparison_counts: Vec<u64> = (0..600).map(apply_step).collect();
    let [first_half, second_half] =
        [&comparison_counts[..300], &comparison_counts[300..]].map(|counts| counts.iter().sum::<u64>());
    // A cost that is linear in the step makes the second half three times the first.
    assert!(second_half < 2 * first_half, "{first_half} and then {second_half} comparisons");
    assert_eq!(db.size().unwrap().records, 1);
}
