use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use shardsplit::{ErrorKind, Failpoint, Split};

use crate::support::*;

#[test]
fn a_cancel_frees_the_children_and_the_log() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    load(&store, 3000);
    let job = traps.pause_split_at(&store, Split::of(0), Failpoint::ChunkIngested);
    store.cancel(&job).unwrap();
    store.cancel(&job).unwrap();
    store.resume(&job).unwrap();
    assert_eq!(kind(job.wait()), ErrorKind::Cancelled);

    let status = store.status().unwrap();
    assert_eq!((status.jobs.len(), status.log_holders.len()), (0, 0));
    assert_eq!(["shards", "logs"].map(|name| numbered(dir.path().join(name))), [[0], [0]]);
    assert_eq!(files(dir.path().join("scratch")).len(), 0);
    store.split(0).unwrap();
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![3, 4], 3000));
}

#[test]
fn a_cancel_after_the_commit_point_is_refused() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let stop = traps.stop_at(Failpoint::FenceSynced);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    thread::scope(|scope| {
        let cancel = scope.spawn(|| store.cancel(&job));
        thread::sleep(Duration::from_millis(20));
        drop(stop);
        assert_eq!(kind(cancel.join().unwrap()), ErrorKind::Refused);
    });
    assert_eq!((job.wait().unwrap().parents, shard_ids(&store)), (vec![0], vec![1, 2]));
}

#[test]
fn around_the_cutover_the_shards_are_as_the_reply_says() {
    let dir = temp_dir();
    let ((store, traps), stop) = (Traps::open(&dir), AtomicBool::new(false));
    let write = |number| {
        store.put(key(number), "").unwrap();
        thread::sleep(Duration::from_millis(1));
    };
    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| (0..).take_while(|_| !stop.load(Relaxed)).map(write).count());
        let stop = scopeguard::guard((), |()| stop.store(true, Relaxed));
        for delay in 0..50 {
            let before = store.shards().unwrap();
            let widest = before.iter().max_by_key(|shard| shard.hashes.width()).unwrap().id;
            let ready = traps.stop_at(Failpoint::Ready);
            let job = store.start_split(widest).unwrap();
            let cancelled = thread::scope(|scope| {
                let ready = ready.reached();
                scope.spawn(move || {
                    thread::sleep(Duration::from_micros(500));
                    drop(ready);
                });
                thread::sleep(Duration::from_micros(delay * 20));
                store.cancel(&job).is_ok()
            });
            assert_eq!(store.cancel(&job).is_ok(), cancelled);
            store.resume(&job).unwrap();
            assert_eq!((job.wait().is_err(), store.jobs().len()), (cancelled, 0));
            assert_eq!(store.shards().unwrap().len(), before.len() + usize::from(!cancelled));
        }
        drop(stop);
        writer.join().unwrap()
    });
    assert_eq!(store.verify().unwrap().digest.records, written as u64);
}
