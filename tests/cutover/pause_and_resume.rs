use shardsplit::{ErrorKind, Failpoint, LogHolder, Split, Tuning, Write};

use crate::support::steering::finish_jobs;
use crate::support::*;

#[test]
fn closing_pauses_a_split_and_the_next_open_goes_on_with_it() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 5000);
    let job = store.start_split(Split::of(0).max_rate(20 << 10)).unwrap();
    eventually("it has copied some", || job.progress().copied_bytes > 0);
    store.close().unwrap();
    assert_eq!(kind(job.wait()), ErrorKind::Cancelled);

    let store = builder(&dir).resume_jobs(false).open().unwrap();
    let progress = store.jobs()[0].progress();
    assert!(progress.paused && progress.copied_bytes > 0 && progress.fraction() < 1.0, "{progress:?}");
    store.delete_range(key(0)..key(10)).unwrap();
    // The same request joins the job, and lifts its limit.
    assert_eq!(store.start_split(0).unwrap().id(), job.id());
    finish_jobs(&store);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![1, 2], 4990));
}

#[test]
fn a_paused_split_keeps_its_log_past_the_retention_up_to_a_limit() {
    for (pinned_log_bytes, keeps_progress) in [(1 << 30, true), (1, false)] {
        let dir = temp_dir();
        let builder =
            builder(&dir).feed_retention(NO_RETENTION).tuning(Tuning { pinned_log_bytes, ..tiny() });
        let (store, traps) = Traps::open_with(builder.clone());
        load(&store, 2000);
        let job = traps.pause_split_at(&store, Split::of(0), Failpoint::ChunkIngested);
        for round in 0..40 {
            store.write((0..50).map(|number| Write::put(key(number), [round; 1000]))).unwrap();
        }
        store.compact().unwrap();
        store.trim_feed().unwrap();
        if keeps_progress {
            std::assert_matches!(store.status().unwrap().log_holders[..], [(LogHolder::Job(1), 2_000_000..)]);
        } else {
            eventually("it lets go", || {
                job.progress().copied_bytes == 0 && store.status().unwrap().log_bytes == 0
            });
        }
        let expected = records(&store);
        store.close().unwrap();

        let store = builder.resume_jobs(false).open().unwrap();
        assert_eq!(store.jobs()[0].progress().copied_bytes > 0, keeps_progress);
        finish_jobs(&store);
        assert_eq!(records(&store), expected);
    }
}
