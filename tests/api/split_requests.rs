use shardsplit::{ErrorKind, HashRange, Split};

use crate::support::*;

#[test]
fn a_split_point_ends_the_first_child() {
    let dir = temp_dir();
    let store = open(&dir);
    let ranges = |split: Split| {
        store.split(split).unwrap().children.iter().map(|child| child.hashes).collect::<Vec<_>>()
    };
    let range = |min, max| HashRange { min, max };
    assert_eq!(ranges(Split::of(0)), [range(0, 0x7fff_ffff), range(0x8000_0000, u32::MAX)]);
    assert_eq!(ranges(Split::of(1).at(0)), [range(0, 0), range(1, 0x7fff_ffff)]);

    for bad in [Split::of(2).at(5), Split::of(2).at(u32::MAX), Split::of(2).max_rate(0)] {
        assert_eq!(kind(store.split(bad)), ErrorKind::Invalid);
    }
    // Retired, one hash wide, and never made.
    assert_eq!([0, 3, 99].map(|shard| kind(store.split(shard))), [ErrorKind::Refused; 3]);
    assert_eq!(shard_ids(&store), [3, 4, 2]);
}

#[test]
fn a_plan_counts_what_the_split_then_gives() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 2000);
    let split = Split::of(0).at(1 << 30).verify(true);
    let plan = store.plan_split(split.clone()).unwrap();
    assert_eq!((shard_ids(&store), store.jobs().len()), (vec![0], 0));
    assert_eq!(store.split(split).unwrap().verified_records, Some(2000));
    let found =
        store.verify().unwrap().shards.into_iter().map(|(shard, digest)| (shard.hashes, digest.records));
    assert!(found.eq(plan.children.iter().map(|child| (child.hashes, child.records))));
    assert_eq!(store.status().unwrap().shards.iter().map(|shard| shard.records).sum::<u64>(), 2000);
}

#[test]
fn empty_tiny_and_emptied_shards_split() {
    let dir = temp_dir();
    let store = open(&dir);
    store.split(0).unwrap();
    store.put(left("only"), "v").unwrap();
    store.split(1).unwrap();
    load(&store, 1000);
    store.delete_range(key(0)..key(1000)).unwrap();
    store.split(2).unwrap();
    store.put(right("new"), "v").unwrap();
    assert_eq!(store.status().unwrap().shards.iter().map(|shard| shard.records).sum::<u64>(), 2);
    assert_eq!(shard_ids(&store), [3, 4, 5, 6]);
}
