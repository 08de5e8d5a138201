use std::thread;

use shardsplit::{Condition, ErrorKind, Write};

use crate::support::*;

#[test]
fn a_failed_condition_or_a_second_partition_key_stops_the_whole_batch() {
    let dir = temp_dir();
    let store = open(&dir);
    let (alice, bob) = (store.partition("alice"), store.partition("bob"));
    let stale = Write::put(alice.key("b"), "").only_if(Condition::Version(9));
    assert_eq!(kind(store.write_atomic([Write::put(alice.key("a"), ""), stale])), ErrorKind::Conflict);
    assert_eq!(
        kind(store.write_atomic([Write::put(alice.key("a"), ""), Write::put(bob.key("a"), "")])),
        ErrorKind::Invalid
    );
    assert_eq!(kind(store.write_atomic([Write::put("a", ""), Write::put("b", "")])), ErrorKind::Invalid);
    assert_eq!(records(&store), []);
}

#[test]
fn no_scan_sees_half_of_a_batch() {
    let dir = temp_dir();
    let store = open(&dir);
    let account = store.partition("account");
    let write = |number: u64| {
        store.write_atomic(["a", "m", "z"].map(|key| Write::put(account.key(key), number.to_le_bytes())))
    };
    write(0).unwrap();
    let before = account.snapshot().unwrap();
    thread::scope(|scope| {
        let splitter = scope
            .spawn(|| (0..3).for_each(|_| drop(store.split(store.shard_for("account").unwrap()).unwrap())));
        let writer = scope.spawn(move || {
            (1..).take_while(|_| !splitter.is_finished()).for_each(|number| drop(write(number).unwrap()))
        });
        while !writer.is_finished() {
            let values: Vec<_> = records(&store).into_iter().map(|record| record.value).collect();
            assert_eq!(values, vec![values[0].clone(); 3]);
            thread::sleep(std::time::Duration::from_micros(100));
        }
    });
    assert_eq!(before.get("z").unwrap().unwrap(), [0; 8]);
}
