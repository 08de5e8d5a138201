//! The cache of hot records never shows what a scan would not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use shardsplit::{Condition, Durability, Write};

use crate::support::{builder, left, open, right, temp_dir};

#[test]
fn each_kind_of_write_replaces_a_cached_record() {
    let dir = temp_dir();
    let store = open(&dir);
    let large = vec![7; 100_000];
    let reads = |expected: Option<&[u8]>| {
        (0..3).for_each(|_| assert_eq!(store.get("k").unwrap().as_deref(), expected))
    };
    for value in [&b"1"[..], b"2", &large, b"3"] {
        store.put("k", value).unwrap();
        reads(Some(value));
    }
    store.write([Write::put("k", "4"), Write::delete("k"), Write::put("k", "5")]).unwrap();
    reads(Some(b"5"));
    store.write([Write::put("k", "6"), Write::delete("k")]).unwrap();
    reads(None);
    store.put_if("k", "7", Condition::Absent).unwrap();
    reads(Some(b"7"));
    store.delete_range("a".."z").unwrap();
    reads(None);
    store.put_if("k", "8", Condition::Absent).unwrap();
    reads(Some(b"8"));
}

#[test]
fn a_get_is_never_behind_a_scan_that_came_before_it() {
    let (dir, done) = (temp_dir(), AtomicBool::new(false));
    let store = builder(&dir).durability(Durability::Buffered).open().unwrap();
    store.put("k", 0u32.to_be_bytes()).unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    let scanned = store.ceiling("k").unwrap().unwrap().value;
                    assert!(store.get("k").unwrap().unwrap() >= scanned);
                }
            });
        }
        let _done = scopeguard::guard((), |()| done.store(true, SeqCst));
        for number in 1..=20_000u32 {
            // This empties the cache, so that readers race with the next write to fill it.
            if number % 100 == 0 {
                store.delete_range("x".."y").unwrap();
            }
            store.put("k", number.to_be_bytes()).unwrap();
            assert_eq!(store.get("k").unwrap().unwrap(), number.to_be_bytes());
        }
    });
}

#[test]
fn children_take_over_only_the_cached_records_that_are_still_right() {
    let dir = temp_dir();
    let (store, keys) = (builder(&dir).initial_shards(2).open().unwrap(), [left("k"), right("k")]);
    let values = || keys.each_ref().map(|key| store.get(key).unwrap().map(|value| value[0]));
    keys.iter().for_each(|key| _ = store.put(key, [1]).unwrap());
    assert_eq!(values(), [Some(1); 2]);
    store.merge([0, 1]).unwrap();
    store.put(&keys[1], [2]).unwrap();
    assert_eq!(values(), [Some(1), Some(2)]);

    // The left child caches again after the range delete, and the right one has not.
    store.split(2).unwrap();
    store.delete_range(..).unwrap();
    store.put(&keys[0], [3]).unwrap();
    assert_eq!(store.get(&keys[0]).unwrap().unwrap(), [3]);
    store.merge([3, 4]).unwrap();
    assert_eq!(values(), [Some(3), None]);
}
