use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shardsplit::{ErrorKind, Failpoint, Store};

use crate::support::volume::{self, Volume};
use crate::support::*;

#[test]
fn a_split_that_runs_out_of_space_is_undone_and_frees_what_it_took() {
    use Failpoint::*;
    let Some(volume) = Volume::new(64) else { return };
    let (store, traps) = Traps::open(volume.root().join("store"));
    load(&store, 3000);
    let expected = records(&store);
    for point in [JobRecorded, ChildCreated, ChunkWritten, ChunkIngested, ChildrenFlushed, ProgressRecorded] {
        let root = volume.root();
        traps.run_at(point, move || {
            volume::fill(&root);
            Ok(())
        });
        let error = store.split(0).unwrap_err().to_string();
        assert!(error.contains("space"), "{point:?}: {error}");
        assert_eq!(
            (numbered(store.dir().join("shards")), records(&store)),
            (vec![0], expected.clone()),
            "{point:?}"
        );
        volume::free(&volume.root());
        eventually("the job is gone", || store.jobs().is_empty());
    }
    store.split(0).unwrap();
    assert_eq!(records(&store), expected);
}

#[test]
fn a_split_that_is_ready_commits_on_a_full_disk_and_retires_once_there_is_room() {
    let Some(volume) = Volume::new(64) else { return };
    let (store, traps) = Traps::open(volume.root().join("store"));
    load(&store, 3000);
    // This starts a segment that has room for the fence.
    store.put("before", "").unwrap();
    let (expected, stop) = (records(&store), traps.stop_at(Failpoint::Ready));
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    volume::fill(&volume.root());
    drop(stop);
    let error = job.wait().unwrap_err();
    assert!(error.to_string().contains("past its fence"), "{error}");
    assert_eq!(records(&store), expected);

    volume::free(&volume.root());
    eventually("the job ends unaided", || store.jobs().is_empty());
    store.put("after", "").unwrap();
    assert_eq!(shard_ids(&store), [1, 2]);
}

#[test]
fn writes_fail_on_a_full_disk_and_work_again_once_there_is_room() {
    let Some(volume) = Volume::new(64) else { return };
    let store = open(volume.root().join("store"));
    let put = |number| {
        store.put(key(number), std::iter::repeat_with(|| fastrand::u8(..)).take(2000).collect::<Vec<_>>())
    };
    let mut stored = 0;
    // The log runs out first in one round, and RocksDB's flush in the other.
    for flushes in [false, true] {
        (stored..stored + 50).for_each(|number| _ = put(number).unwrap());
        volume::fill(&volume.root());
        assert!(!flushes || store.compact().is_err());
        let (failed, error) = (stored + 50..).find_map(|number| Some((number, put(number).err()?))).unwrap();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("No space left"), "{error}");
        assert_eq!(store.scan(..key(failed)).count(), failed);

        volume::free(&volume.root());
        eventually("writes work again", || put(failed).is_ok());
        stored = failed + 1;
    }
    store.close().unwrap();
    assert_eq!(open(volume.root().join("store")).verify().unwrap().digest.records, stored as u64);
}

#[test]
fn a_split_that_would_not_fit_is_refused() {
    let Some(volume) = Volume::new(64) else { return };
    let store = open(volume.root().join("store"));
    load(&store, 100);
    volume::fill(&volume.root());
    let error = store.split(0).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("free space"), "{error}");
    assert!(store.jobs().is_empty());
}

#[test]
fn a_split_takes_no_more_space_than_its_plan_says() {
    let (dir, peak) = (temp_dir(), Arc::new(AtomicU64::new(0)));
    let root = dir.path().to_owned();
    let used = move || {
        files(&root).iter().flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum::<u64>()
    };
    let (sampled, sample) = (peak.clone(), used.clone());
    let hook = move |_| {
        sampled.fetch_max(sample(), Relaxed);
        Ok(())
    };
    let store = Store::builder(dir.path()).failpoints(hook).open().unwrap();
    let value = || {
        std::iter::repeat_with(|| fastrand::u128(..).to_le_bytes()).take(4096).collect::<Vec<_>>().concat()
    };
    store.write((0..800).map(|number| shardsplit::Write::put(key(number), value()))).unwrap();
    store.compact().unwrap();
    let (before, plan) = (used(), store.plan_split(0).unwrap());
    peak.store(0, Relaxed);
    store.split(0).unwrap();
    assert!(
        (50 << 20..=plan.needed_bytes).contains(&(peak.load(Relaxed) - before)),
        "{peak:?} from {before}: {plan:?}"
    );
}
