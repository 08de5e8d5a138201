use shardsplit::Failpoint;

use crate::support::model::{assert_same, contents};
use crate::support::replay::{Replica, events_after};
use crate::support::*;

#[test]
fn a_child_splits_right_after_its_birth() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let start = store.cursor().unwrap();
    load(&store, 2000);
    let stop = traps.stop_at(Failpoint::HandedOver);
    let (_, stop) = (store.start_split(0).unwrap(), stop.reached());
    store.put(left("newborn"), "").unwrap();
    let expected = contents(&store).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| store.split(1).unwrap());
        drop(stop);
    });

    let verified = store.verify().unwrap();
    let ranges: Vec<_> =
        verified.shards.iter().map(|(shard, _)| (shard.id, shard.hashes.min >> 30)).collect();
    assert_eq!(ranges, [(3, 0), (4, 1), (2, 2)]);
    assert_same(&contents(&store).unwrap(), &expected);
    let mut replica = Replica::default();
    replica.follow(events_after(&store, &start));
    assert_same(&replica.contents, &expected);
}
