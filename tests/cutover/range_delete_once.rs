use std::thread;

use shardsplit::Failpoint;

use crate::support::*;

#[test]
fn a_range_delete_held_on_one_shard_is_not_repeated_on_the_other() {
    let dir = temp_dir();
    let (store, traps) = Traps::open_with(builder(&dir).initial_shards(2));
    load(&store, 100);
    let stop = traps.stop_at(Failpoint::FenceSynced);
    let (_, stop) = (store.start_split(1).unwrap(), stop.reached());
    thread::scope(|scope| {
        scope.spawn(|| store.delete_range(..).unwrap());
        eventually("the other shard is empty", || store.scan_shard(0, ..).count() == 0);
        store.put(left("later"), "").unwrap();
        drop(stop);
    });
    assert_eq!(
        records(&store).into_iter().map(|record| record.key).collect::<Vec<_>>(),
        [left("later").as_bytes()]
    );
}
