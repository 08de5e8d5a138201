use std::thread;
use std::time::Duration;

use shardsplit::{Failpoint, Split, Write};

use crate::support::*;

#[test]
fn a_split_ends_although_the_writers_outrun_its_tail() {
    let dir = temp_dir();
    let slow_tail = |point| {
        Ok(()).map(|()| {
            thread::sleep(Duration::from_millis(if point == Failpoint::TailApplied { 20 } else { 0 }))
        })
    };
    let store = builder(&dir).failpoints(slow_tail).open().unwrap();
    let job = store.start_split(0).unwrap();
    let mut rounds = 0u32;
    while shard_ids(&store) == [0] {
        rounds += 1;
        store.write((0..20).map(|number| Write::put(key(number), rounds.to_le_bytes().repeat(100)))).unwrap();
        thread::sleep(Duration::from_millis(1));
        assert!(rounds < 20_000, "the tail never caught up");
    }
    job.wait().unwrap();
    assert!(records(&store).iter().all(|record| record.modifications == u64::from(rounds) - 1));
}

#[test]
fn a_copy_that_is_slower_than_the_writers_still_ends() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 500);
    let job = store.start_split(Split::of(0).max_rate(100 << 10)).unwrap();
    let mut written = 500;
    while shard_ids(&store) == [0] {
        // Ascending keys, which always lie ahead of the copy.
        store
            .write(
                (written..written + 20)
                    .map(|number| Write::put(key(number), fastrand::u128(..).to_le_bytes())),
            )
            .unwrap();
        written += 20;
        thread::sleep(Duration::from_millis(1));
        assert!(written < 400_000, "the copy never caught up: {job:?}");
    }
    assert_eq!(records(&store).len(), written);
}
