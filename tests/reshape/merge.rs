use std::{fs, thread};

use shardsplit::{ErrorKind, Failpoint, JobKind, Key, Merge, Store, Write};

use crate::support::*;

fn two_shards(dir: &TempDir) -> (Store, Traps) {
    let (store, traps) = Traps::open_with(builder(dir).initial_shards(2));
    load(&store, 3000);
    (store, traps)
}

#[test]
fn records_keep_their_identity_and_versions_never_fall() {
    let dir = temp_dir();
    let (store, _) = two_shards(&dir);
    let partitions = [left("p"), right("p")];
    partitions.iter().for_each(|own| _ = store.put(Key::new("same").in_partition(own), own).unwrap());
    // The first parent has the higher counter, and the last has the fence.
    let highest = (0..2000).map(|_| Write::put(left("busy"), "")).collect::<Vec<_>>();
    store.write(highest).unwrap();
    let expected = records(&store);
    let report = store.merge(Merge::of([1, 0]).verify(true)).unwrap();
    assert_eq!(
        (report.parents, report.verified_records, records(&store)),
        (vec![0, 1], Some(3003), expected.clone())
    );
    assert!(Some(store.put(right("new"), "").unwrap()) > expected.iter().map(|record| record.version).max());
}

#[test]
fn a_range_delete_that_has_reached_one_parent_is_not_widened() {
    let dir = temp_dir();
    let (store, traps) = two_shards(&dir);
    let ready = traps.stop_at(Failpoint::Ready);
    let (job, ready) = (store.start_merge([0, 1]).unwrap(), ready.reached());
    // The tail replays the second parent's delete after the first one's put.
    store.delete_range(..).unwrap();
    let kept = [left("key/"), right("key/")];
    kept.iter().for_each(|key| _ = store.put(key, "").unwrap());
    drop(ready);
    job.wait().unwrap();
    assert!(kept.iter().all(|key| store.get(key).unwrap().is_some()) && records(&store).len() == 2);
}

#[test]
fn writes_to_every_parent_wait_for_the_one_fence() {
    let dir = temp_dir();
    let (store, traps) = two_shards(&dir);
    let stop = traps.stop_at(Failpoint::FenceSynced);
    let (job, stop) = (store.start_merge([0, 1]).unwrap(), stop.reached());
    thread::scope(|scope| {
        let writers = [left("k"), right("k")].map(|key| scope.spawn(|| store.put(key, "v").unwrap()));
        thread::sleep(std::time::Duration::from_millis(20));
        assert!(records(&store).len() == 3000 && !writers.iter().any(|writer| writer.is_finished()));
        drop(stop);
    });
    job.wait().unwrap();
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![2], 3002));
}

#[test]
fn a_fault_inside_the_fence_releases_every_parent() {
    let dir = temp_dir();
    let (store, traps) = two_shards(&dir);
    traps.fail_at(Failpoint::Drained);
    assert_eq!(kind(store.merge([0, 1])), ErrorKind::Io);
    [left("k"), right("k")].iter().for_each(|key| _ = store.put(key, "v").unwrap());
    assert_eq!((numbered(dir.path().join("shards")), records(&store).len()), (vec![0, 1], 3002));
}

#[test]
fn it_is_paused_by_a_close_and_then_resumed_or_cancelled() {
    for cancels in [false, true] {
        let dir = temp_dir();
        let (store, _) = two_shards(&dir);
        let job = store.start_merge(Merge::of([0, 1]).max_rate(50 << 10)).unwrap();
        eventually("it has copied something", || job.progress().copied_bytes > 0);
        assert_eq!((job.kind(), kind(store.split(1))), (JobKind::Merge, ErrorKind::Refused));
        store.close().unwrap();

        let store = builder(&dir).resume_jobs(false).open().unwrap();
        store.delete_range(key(100)..key(2900)).unwrap();
        let expected = records(&store);
        if cancels {
            store.cancel(&store.jobs()[0]).unwrap()
        } else {
            _ = store.merge([0, 1]).unwrap()
        }
        assert_eq!(
            (shard_ids(&store), records(&store)),
            (if cancels { vec![0, 1] } else { vec![2] }, expected)
        );
    }
}

#[test]
fn the_fence_vouches_for_the_last_write_of_every_parent() {
    let (dir, crashed) = (temp_dir(), temp_dir());
    let (store, traps) = Traps::open_with(builder(&dir).initial_shards(2));
    let ready = traps.stop_at(Failpoint::Ready);
    let (_, ready) = (store.start_merge([0, 1]).unwrap(), ready.reached());
    store.put(left("last"), "acknowledged").unwrap();
    let fenced = traps.stop_at(Failpoint::FenceSynced);
    drop(ready);
    let _fenced = fenced.reached();
    copy_as_if_killed(&dir, &crashed);
    let segment = crashed.path().join("logs/0/0000000000.log");
    flip_byte(&segment, fs::read(&segment).unwrap().iter().rposition(|&byte| byte != 0).unwrap());
    let error = Store::open(crashed.path()).unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains("logs/0"), "{error}");
}

#[test]
fn a_fence_that_is_still_in_doubt_at_a_close_is_settled_by_reopening() {
    let dir = temp_dir();
    // No upkeep withdraws the fence.
    let tuning = shardsplit::Tuning { upkeep_interval: std::time::Duration::from_hours(1), ..tiny() };
    let (store, traps) =
        Traps::open_with(builder(&dir).tuning(tuning).initial_shards(2).feed_retention(NO_RETENTION));
    traps.run_at(Failpoint::FenceLogged, || {
        seccompiler::apply_filter(&process::failing(&[libc::SYS_fdatasync])).map_err(std::io::Error::other)
    });
    assert!(store.merge([0, 1]).unwrap_err().to_string().contains("may be past its fence"));
    assert_eq!(kind(store.put(left("refused"), "")), ErrorKind::Io);
    store.close().unwrap();
    let store = open(&dir);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![2], 0));
}

#[test]
fn a_close_does_not_trim_the_log_that_a_paused_job_needs() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).feed_retention(NO_RETENTION).open().unwrap();
    load(&store, 3000);
    let job = store.start_merge(Merge::of([0, 1]).max_rate(50 << 10)).unwrap();
    eventually("it has copied something", || job.progress().copied_bytes > 0);
    store.pause(&job).unwrap();
    store.write((0..100).map(|number| Write::put(key(number), [0; 1000]))).unwrap();
    store.close().unwrap();
    assert!(builder(&dir).resume_jobs(false).open().unwrap().status().unwrap().log_bytes > 100_000);
}

#[test]
fn a_parent_whose_log_has_stopped_does_not_stop_the_others_and_merges_once_resumed() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    store.put(right("k"), "v").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&process::failing(&[libc::SYS_pwrite64])).unwrap();
            assert_eq!(kind(store.put(right("k"), "lost")), ErrorKind::Io);
        });
    });
    store.put(left("k"), "v").unwrap();
    // Only that thread's writes fail, so the log resumes.
    eventually("the parent takes writes", || store.put(right("k"), "resumed").is_ok());
    store.merge([0, 1]).unwrap();
    let values = [left("k"), right("k")].map(|key| store.get(key).unwrap().unwrap());
    assert_eq!(values, ["v", "resumed"].map(str::as_bytes));
}
