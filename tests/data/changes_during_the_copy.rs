//! The later operation wins, whether the copy has passed its key, is at it, or has yet to come.

use shardsplit::{Condition, Failpoint, Write};

use crate::support::*;

const RECORDS: usize = 3000;

#[test]
fn the_copy_never_overwrites_the_tail() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    load(&store, RECORDS);
    let mut stop = traps.stop_at(Failpoint::ChunkWritten);
    let job = store.start_split(0).unwrap();
    for round in 0..6 {
        let reached = stop.reached();
        for first in (round * 10..RECORDS).step_by(100) {
            let fresh = Write::put(key(first) + "+", "").only_if(Condition::Absent);
            let stale = Write::put(key(first + 2), "never").only_if(Condition::Absent);
            store
                .write([Write::put(key(first), "new"), Write::delete(key(first + 1)), fresh, stale])
                .unwrap();
            store.delete_range(key(first + 3)..key(first + 6)).unwrap();
        }
        // This one crosses from what is copied into what is not.
        store.delete_range(key(round * 200 + 70)..key(round * 200 + 199)).unwrap();
        stop = traps.stop_at(Failpoint::ChunkWritten);
        drop(reached);
    }
    let expected = records(&store);
    assert_eq!(shard_ids(&store), [0]);
    drop(stop);
    job.wait().unwrap();
    assert_eq!(records(&store), expected);
}
