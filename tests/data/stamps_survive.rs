use shardsplit::{Condition, Failpoint};

use crate::support::*;

#[test]
fn children_keep_the_parents_versions_and_go_on_above_them() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let sides = [left("k"), right("k")];
    let mut version = store.put(&sides[1], "first").unwrap();
    let stop = traps.stop_at(Failpoint::Ready);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    for _ in 0..10 {
        store.put(&sides[0], "left").unwrap();
        version = store.put_if(&sides[1], "right", Condition::Version(version)).unwrap();
    }
    // Neither child will hold the highest version.
    let highest = store.put("gone", "").unwrap();
    store.delete("gone").unwrap();
    let expected = records(&store);
    drop(stop);
    job.wait().unwrap();
    store.close().unwrap();

    let store = open(&dir);
    assert_eq!(records(&store), expected);
    assert!(sides.iter().all(|side| store.put(side, "").unwrap() > highest));
}
