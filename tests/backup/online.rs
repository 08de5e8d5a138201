use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use crate::support::model::{assert_same, contents};
use crate::support::replay::{Replica, events_after};
use crate::support::*;

#[test]
fn a_backup_under_writes_and_splits_has_all_that_was_acknowledged_before_it() {
    let (dir, backups) = (temp_dir(), temp_dir());
    let (store, written) = (open(&dir), AtomicUsize::new(0));
    let (start, mut taken) = (store.cursor().unwrap(), Vec::new());
    thread::scope(|scope| {
        let splitter = scope.spawn(|| (0..5).for_each(|shard| drop(store.split(shard).unwrap())));
        let writer = scope.spawn(|| {
            let splitter = splitter;
            while !splitter.is_finished() {
                store.put(key(written.load(SeqCst)), "").unwrap();
                written.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_micros(200));
            }
        });
        while taken.is_empty() || !writer.is_finished() && taken.len() < 20 {
            let (dest, acknowledged) = (backups.path().join(taken.len().to_string()), written.load(SeqCst));
            store.backup(&dest).unwrap();
            taken.push((dest, acknowledged));
            thread::sleep(Duration::from_millis(20));
        }
    });
    for (dest, acknowledged) in taken {
        let (backup, mut replica) = (open(dest), Replica::default());
        assert_eq!((backup.scan(..key(acknowledged)).count(), backup.jobs().len()), (acknowledged, 0));
        replica.follow(events_after(&backup, &start));
        assert_same(&replica.contents, &contents(&backup).unwrap());
    }
}

#[cfg(debug_assertions)]
#[test]
fn a_backup_at_any_step_of_a_split_is_whole_and_can_split() {
    use shardsplit::Failpoint::*;
    for (point, shards) in
        [(ChunkIngested, 1), (Ready, 1), (FenceSynced, 1), (HandedOver, 2), (ChildSettled, 2), (Retired, 2)]
    {
        let (dir, dest) = (temp_dir(), temp_dir());
        let (store, traps) = Traps::open(&dir);
        load(&store, 1000);
        let stop = traps.stop_at(point);
        let (_, _stop) = (store.start_split(0).unwrap(), stop.reached());
        store.backup(&dest).unwrap();

        let backup = open(&dest);
        assert_eq!(shard_ids(&backup).len(), shards, "{point:?}");
        backup.split(shard_ids(&backup)[0]).unwrap();
        assert_eq!(records(&backup), records(&store));
    }
}

#[test]
fn a_backup_lets_go_of_a_parent_that_had_no_events() {
    let (dir, dest) = (temp_dir(), temp_dir());
    let store = open(&dir);
    store.split(0).unwrap();
    store.put("k", "").unwrap();
    store.backup(&dest).unwrap();
    let backup = builder(&dest).feed_retention(NO_RETENTION).open().unwrap();
    backup.trim_feed().unwrap();
    assert_eq!((backup.status().unwrap().log_bytes, numbered(dest.path().join("logs"))), (0, vec![1, 2]));
}
