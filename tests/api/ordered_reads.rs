use shardsplit::{ErrorKind, Key, KeyRange, Record, Result, Scan};

use crate::support::*;

fn keys(scan: Scan) -> Vec<String> {
    scan.map(|record| String::from_utf8(record.unwrap().key).unwrap()).collect()
}

#[test]
fn reads_follow_key_order_across_shards() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(5).open().unwrap();
    for key in ["b", "", "a\0", "ab", "a", "c"] {
        store.put(key, key).unwrap();
    }
    assert_eq!(keys(store.scan(..)), ["", "a", "a\0", "ab", "b", "c"]);
    assert_eq!(keys(store.scan_reverse("a"..="b")), ["b", "ab", "a\0", "a"]);
    assert_eq!(keys(store.scan(KeyRange::prefix("a"))), ["a", "a\0", "ab"]);
    assert_eq!(keys(store.scan("c".."a")), [""; 0]);
    assert!(store.scan(..).without_values().all(|record| record.unwrap().value.is_empty()));

    let value = |found: Result<Option<Record>>| found.unwrap().map(|record| record.value);
    assert_eq!(value(store.floor("b")).unwrap(), b"b");
    assert_eq!(value(store.lower("b")).unwrap(), b"ab");
    assert_eq!(value(store.ceiling("a")).unwrap(), b"a");
    assert_eq!(value(store.higher("a")).unwrap(), b"a\0");
    assert_eq!((value(store.lower("")), value(store.higher("c"))), (None, None));
    let found = store.multi_get(["c", "absent", "a"]).unwrap();
    assert_eq!(
        found.into_iter().map(Ok).map(value).collect::<Vec<_>>(),
        [Some(b"c".into()), None, Some(b"a".into())]
    );
}

#[test]
fn a_partition_does_not_show_a_plain_key_with_its_hash() {
    let dir = temp_dir();
    let store = open(&dir);
    store.put("p", "plain").unwrap();
    store.put(Key::new("q").in_partition("p"), "own").unwrap();
    assert_eq!(keys(store.partition("p").scan(..)), ["q"]);
    assert_eq!(store.partition("p").lower("q").unwrap(), None);
}

#[test]
fn a_reversed_range_deletes_nothing() {
    let dir = temp_dir();
    let store = open(&dir);
    store.put("b", "").unwrap();
    assert_eq!(kind(store.delete_range("c".."a")), ErrorKind::Invalid);
    store.delete_range("b".."b").unwrap();
    assert_eq!(keys(store.scan(..)), ["b"]);
}
