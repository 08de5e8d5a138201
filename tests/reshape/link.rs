//! Linked children before their cleanup.

use shardsplit::{Merge, Split, Store, Strategy};

use crate::support::replay::drain;
use crate::support::steering::finish_jobs;
use crate::support::*;

pub fn link(shard: u64) -> Split {
    Split::of(shard).strategy(Strategy::Link)
}

fn loaded_with_no_cleanup(dir: &TempDir) -> Store {
    let store = open(dir);
    store.cleanup().pause();
    load(&store, 1500);
    store
}

#[test]
fn no_read_count_or_event_shows_a_siblings_record() {
    let dir = temp_dir();
    let store = loaded_with_no_cleanup(&dir);
    store.put("unflushed", "v").unwrap();
    let (mut expected, mut feed) = (records(&store), store.feed(&store.cursor().unwrap()).unwrap());
    // The first child gets no record at all.
    let report = store.split(link(0).at(9).at(1 << 31).verify(true)).unwrap();
    assert_eq!((report.copied_bytes, report.verified_records, drain(&mut feed)), (0, Some(1501), vec![]));

    // Each sibling still has these on its disk.
    for gone in [0, 700, 1499] {
        assert!(store.delete(key(gone)).unwrap());
        assert_eq!(store.get(key(gone)).unwrap(), None);
    }
    expected.retain(|record| store.get(&record.key).unwrap().is_some());
    let near = [store.floor(key(700)), store.ceiling(key(700)), store.lower(key(1)), store.higher(key(1498))];
    let keys = near.map(|record| record.unwrap().map(|record| String::from_utf8(record.key).unwrap()));
    assert_eq!(keys, [Some(key(699)), Some(key(701)), None, Some("unflushed".into())]);

    store.close().unwrap();
    let store = builder(&dir).resume_jobs(false).open().unwrap();
    assert_eq!((expected.len(), records(&store)), (1498, expected.clone()));
    for (shard, (_, digest)) in store.status().unwrap().shards.iter().zip(store.verify().unwrap().shards) {
        let own: Vec<_> =
            expected.iter().filter(|record| shard.hashes.contains(record.id().hash())).cloned().collect();
        assert_eq!(store.scan_shard(shard.id, ..).map(Result::unwrap).collect::<Vec<_>>(), own);
        assert_eq!([shard.records, digest.records], [own.len() as u64; 2]);
        assert!(shard.cleanup.is_some() && shard.bytes <= 200 * shard.records, "{shard:?}");
    }
}

#[test]
fn leftovers_do_not_return_through_a_merge_a_split_or_a_backup() {
    let (dir, copy) = (temp_dir(), temp_dir());
    let store = loaded_with_no_cleanup(&dir);
    store.split(link(0)).unwrap();
    (0..1500).step_by(7).for_each(|number| _ = store.delete(key(number)).unwrap());
    let expected = records(&store);
    store.split(link(1)).unwrap();
    store.split(2).unwrap();
    store.backup(&copy).unwrap();
    store.merge(Merge::of([4, 5]).verify(true)).unwrap();
    assert_eq!((records(&store), store.cleanup().progress().unwrap().is_some()), (expected.clone(), true));

    let copy = builder(&copy).resume_jobs(false).open().unwrap();
    assert!(copy.cleanup().progress().unwrap().is_some());
    for store in [store, copy] {
        assert_eq!(store.verify().unwrap().digest.records, expected.len() as u64);
        finish_jobs(&store);
        assert_eq!(
            (store.verify().unwrap().digest.records, records(&store)),
            (expected.len() as u64, expected.clone())
        );
    }
}

#[test]
fn writes_between_the_link_and_the_fence_reach_the_children() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    load(&store, 1000);
    let stop = traps.stop_at(shardsplit::Failpoint::ChildLinked);
    let (job, stop) = (store.start_split(link(0).parts(3)).unwrap(), stop.reached());
    store.delete_range(key(10)..key(900)).unwrap();
    store.put(key(20), "again").unwrap();
    let expected = records(&store);
    drop(stop);
    job.wait().unwrap();
    assert_eq!(records(&store), expected);
}
