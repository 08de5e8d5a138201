use shardsplit::ErrorKind;

use crate::support::replay::events_after;
use crate::support::*;

#[test]
fn a_restored_store_takes_only_the_cursors_from_before_its_backup() {
    let [dir, dest, restored, again, second] = [(); 5].map(|()| temp_dir());
    let store = open(&dir);
    let before = store.cursor().unwrap();
    store.pin("index", &before, 1 << 20).unwrap();
    store.put("shared", "").unwrap();
    store.backup(&dest).unwrap();
    let at_backup = store.cursor().unwrap();
    store.put("original", "").unwrap();
    let after = store.cursor().unwrap();
    store.split(0).unwrap();
    let after_split = store.cursor().unwrap();

    // The copy comes to have the same offsets and shard ids.
    let copy = builder(&restored).restore(&dest).unwrap();
    copy.put("copy", "").unwrap();
    copy.split(0).unwrap();
    copy.backup(&again).unwrap();
    assert_eq!(kind(store.feed(&copy.cursor().unwrap())), ErrorKind::Invalid);
    for copy in [copy, builder(&second).restore(&again).unwrap()] {
        assert_eq!([&before, &at_backup].map(|cursor| events_after(&copy, cursor).len()), [2, 1]);
        assert_eq!([&after, &after_split].map(|cursor| kind(copy.feed(cursor))), [ErrorKind::Expired; 2]);
        assert_eq!(events_after(&copy, &copy.pinned("index").unwrap().unwrap()).len(), 2);
    }
}

#[test]
fn no_copy_gives_out_a_version_that_an_earlier_one_did() {
    let (dir, dest) = (temp_dir(), temp_dir());
    let store = open(&dir);
    store.put("k", "").unwrap();
    store.backup(&dest).unwrap();
    let mut highest = store.put("k", "").unwrap();
    for _ in 0..2 {
        let restored = temp_dir();
        builder(&restored).restore(&dest).unwrap().split(0).unwrap();
        let (copy, before) = (open(&restored), highest);
        highest = copy.put("k", "").unwrap();
        assert!(before < highest && highest < 1 << 53);
    }
}
