use std::thread;

use shardsplit::{Condition, ErrorKind, Outcome, Write};

use crate::support::*;

#[test]
fn a_write_goes_ahead_only_if_its_condition_holds() {
    let dir = temp_dir();
    let store = open(&dir);
    let first = store.put_if("k", "1", Condition::Absent).unwrap();
    assert_eq!(kind(store.put_if("k", "x", Condition::Absent)), ErrorKind::Conflict);
    let second = store.put_if("k", "2", Condition::Version(first)).unwrap();
    assert_eq!(kind(store.delete_if("k", Condition::Version(first))), ErrorKind::Conflict);

    let record = store.get_record("k").unwrap().unwrap();
    assert_eq!((&record.value[..], record.version, record.modifications), (&b"2"[..], second, 1));
    assert!(record.modified_at >= record.created_at);
    assert!(store.delete_if("k", Condition::Version(second)).unwrap());
    assert!(!store.delete("k").unwrap());

    store.close().unwrap();
    assert!(open(&dir).put("k", "3").unwrap() > second, "a version came back after a delete");
}

#[test]
fn racing_increments_lose_none_across_splits() {
    let dir = temp_dir();
    let store = open(&dir);
    store.put("counter", 0u64.to_le_bytes()).unwrap();
    let count = |value: Vec<u8>| u64::from_le_bytes(value.try_into().unwrap());
    let increment = || loop {
        let record = store.get_record("counter").unwrap().unwrap();
        match store.put_if(
            "counter",
            (count(record.value) + 1).to_le_bytes(),
            Condition::Version(record.version),
        ) {
            Ok(_) => return,
            Err(error) => assert_eq!(error.kind(), ErrorKind::Conflict),
        }
    };
    let increments: usize = thread::scope(|scope| {
        let splitter = scope
            .spawn(|| (0..4).for_each(|_| drop(store.split(store.shard_for("counter").unwrap()).unwrap())));
        let splitter = std::sync::Arc::new(splitter);
        let racers = [(); 3].map(|()| {
            let splitter = splitter.clone();
            scope.spawn(move || {
                std::iter::repeat_with(increment).take_while(|()| !splitter.is_finished()).count() + 1
            })
        });
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert_eq!(count(store.get("counter").unwrap().unwrap()), increments as u64);
}

#[test]
fn an_ascending_bulk_write_finds_the_records_among_its_keys() {
    let dir = temp_dir();
    let store = open(dir.path());
    let create_all = |numbers: std::ops::Range<usize>| {
        let outcomes =
            store.write(numbers.map(|number| Write::put(key(number), "").only_if(Condition::Absent)));
        outcomes.unwrap().iter().filter(|outcome| matches!(outcome, Outcome::Conflict(_))).count()
    };
    for (run, existing) in [(0..100, 0), (100..200, 199), (200..300, 250)] {
        store.put(key(existing), "").unwrap();
        assert_eq!(create_all(run), 1);
    }
    // It lies behind more tombstones than a quick look passes.
    store.write((0..299).map(|number| Write::delete(key(number)))).unwrap();
    assert_eq!(create_all(0..300), 1);

    let twice = (400..500).flat_map(|number| [Write::put(key(number), "a"), Write::put(key(number), "b")]);
    store.write(twice).unwrap();
    assert_eq!(store.get_record(key(450)).unwrap().unwrap().modifications, 1);
}
