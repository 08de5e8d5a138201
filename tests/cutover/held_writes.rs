use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use shardsplit::{Failpoint, Write};

use crate::support::*;

#[test]
fn writes_wait_for_the_fence_and_reads_do_not() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    store.put("old", "v").unwrap();
    let stop = traps.stop_at(Failpoint::FenceSynced);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    thread::scope(|scope| {
        let bulk = (0..50)
            .flat_map(|number| [Write::put(left("k"), key(number)), Write::put(right("k"), key(number))]);
        let writer = scope.spawn(|| store.write(bulk).unwrap());
        thread::sleep(Duration::from_millis(20));
        assert_eq!((store.get("old").unwrap().unwrap(), records(&store).len()), (b"v".into(), 1));
        assert!(!writer.is_finished());
        drop(stop);
        assert_eq!(writer.join().unwrap().len(), 100);
    });
    job.wait().unwrap();
    for side in [left("k"), right("k")] {
        let record = store.get_record(side).unwrap().unwrap();
        assert_eq!((record.value, record.modifications), (key(49).into(), 49), "the writes lost their order");
    }
}

#[test]
fn every_write_acknowledged_through_the_fence_is_in_a_child() {
    let dir = temp_dir();
    let (store, stop) = (open(&dir), AtomicBool::new(false));
    let written: usize = thread::scope(|scope| {
        let writers = ["a", "b", "c"].map(|name| {
            let write = |key: String| {
                store.put(&key, &key).unwrap();
                assert_eq!(store.get(&key).unwrap().unwrap(), key.as_bytes());
            };
            let keys = (0..).map(move |number| format!("{name}{number}"));
            scope.spawn({
                let stop = &stop;
                move || keys.take_while(|_| !stop.load(Relaxed)).map(write).count()
            })
        });
        let splits: Result<Vec<_>, _> = (0..7).map(|shard| store.split(shard)).collect();
        stop.store(true, Relaxed);
        splits.unwrap();
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });
    store.close().unwrap();
    assert_eq!(open(&dir).verify().unwrap().digest.records, written as u64);
}

#[test]
fn a_commit_that_ends_after_the_tail_has_caught_up_is_drained() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let ready = traps.stop_at(Failpoint::Ready);
    let (job, ready) = (store.start_split(0).unwrap(), ready.reached());
    let committing = traps.stop_at(Failpoint::WriteSynced);
    thread::scope(|scope| {
        scope.spawn(|| store.put("last", "v").unwrap());
        let _committing = committing.reached();
        drop(ready);
        eventually("the job waits at its fence", || job.progress().phase == shardsplit::Phase::Fence);
    });
    job.wait().unwrap();
    assert_eq!(store.get("last").unwrap().unwrap(), b"v");
}
