use shardsplit::{ErrorKind, Failpoint, Phase, Split};

use crate::support::*;

#[test]
fn a_second_split_of_a_shard_is_refused_and_one_of_another_is_queued() {
    let dir = temp_dir();
    let (store, traps) = Traps::open_with(builder(&dir).initial_shards(2));
    load(&store, 2000);
    let stop = traps.stop_at(Failpoint::ChildrenFlushed);
    let (first, stop) = (store.start_split(0).unwrap(), stop.reached());
    assert_eq!(
        [Split::of(0), Split::of(0).at(9)].map(|split| kind(store.start_split(split))),
        [ErrorKind::Refused; 2]
    );

    // The first job is about to save its record. It must not undo these.
    let second = store.start_split(1).unwrap();
    store.pin("index", &store.cursor().unwrap(), 1 << 20).unwrap();
    assert_eq!(second.progress().phase, Phase::Queued);
    store.pause(&second).unwrap();
    drop(stop);
    first.wait().unwrap();
    store.close().unwrap();

    let store = open(&dir);
    assert!(store.pinned("index").unwrap().is_some());
    eventually("the second job ends unaided", || store.jobs().is_empty());
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![2, 3, 4, 5], 2000));
}
