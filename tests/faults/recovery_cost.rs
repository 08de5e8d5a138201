use shardsplit::{Failpoint, Store, Write};

use crate::support::process::{isolated, own_figure};
use crate::support::steering::finish_jobs;
use crate::support::*;

#[test]
fn reopening_after_a_crash_reads_little_of_a_large_store() {
    isolated(|| {
        let (dir, crashed) = (temp_dir(), temp_dir());
        let store = open(&dir);
        load(&store, 100_000);
        store.write((0..100).map(|number| Write::put(key(number), "unflushed"))).unwrap();
        copy_as_if_killed(&dir, &crashed);
        // A rehearsal maps the code of recovery, which would otherwise count as read.
        let rehearsal = temp_dir();
        copy_as_if_killed(&dir, &rehearsal);
        store.close().and_then(|()| Store::open(rehearsal.path())?.close()).unwrap();

        let mapped = || own_figure("status", "RssFile:") << 10;
        let before = own_figure("io", "rchar:") + mapped();
        let store = Store::open(crashed.path()).unwrap();
        let read = (own_figure("io", "rchar:") + mapped()).saturating_sub(before);
        assert!(read < store.status().unwrap().shards[0].bytes / 5, "{read}");
        assert_eq!(store.get(key(99)).unwrap().unwrap(), b"unflushed");
    });
}

#[test]
fn a_split_killed_near_its_end_does_not_start_over() {
    let (dir, crashed) = (temp_dir(), temp_dir());
    let (store, traps) = Traps::open_with(builder(&dir).copy_workers(1));
    load(&store, 20_000);
    let stop = traps.stop_at(Failpoint::ProgressRecorded);
    let (job, mut stop) = (store.start_split(0).unwrap(), stop.reached());
    while job.progress().fraction() < 0.9 {
        let next = traps.stop_at(Failpoint::ProgressRecorded);
        drop(stop);
        stop = next.reached();
    }
    copy_as_if_killed(&dir, &crashed);

    let (store, traps) = Traps::open_with(builder(&crashed).resume_jobs(false));
    assert!(store.jobs()[0].progress().fraction() > 0.8);
    traps.fail_at(Failpoint::ChildCreated);
    finish_jobs(&store);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![1, 2], 20_000));
}
