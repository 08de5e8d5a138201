use std::fs;

use shardsplit::{ErrorKind, Scan, Store};

use crate::support::*;

#[test]
fn a_second_open_is_refused_until_the_last_user_is_gone() {
    fn is_shareable<T: Send + Sync + Clone + 'static>(_: &T) {}
    fn is_movable<T: Send + 'static>(_: &T) {}
    let dir = temp_dir();
    let store = open(&dir);
    is_shareable(&store);
    store.put("k", "v").unwrap();
    assert_eq!(kind(Store::open(dir.path())), ErrorKind::Unavailable);

    let (clone, scan): (Store, Scan) = (store.clone(), store.scan(..));
    is_movable(&scan);
    store.close().unwrap();
    assert_eq!(
        [kind(clone.put("k", "w")), kind(clone.get("k")), kind(clone.split(0))],
        [ErrorKind::Unavailable; 3]
    );
    assert_eq!(kind(Store::open(dir.path())), ErrorKind::Unavailable);
    assert_eq!(scan.count(), 1);
    assert_eq!(open(&dir).get("k").unwrap().unwrap(), b"v");
}

#[test]
fn a_refused_open_changes_nothing() {
    let dir = temp_dir();
    assert_eq!(kind(builder(&dir).create_if_missing(false).open()), ErrorKind::Refused);
    assert_eq!(kind(builder(&dir).initial_shards(0).open()), ErrorKind::Invalid);
    assert_eq!(files(&dir).len(), 0);

    fs::create_dir(dir.path().join("logs")).unwrap();
    fs::write(dir.path().join("logs/mine"), "text").unwrap();
    assert_eq!(kind(builder(&dir).open()), ErrorKind::Refused);
    assert_eq!(files(&dir).len(), 1);
}

#[test]
fn the_first_shards_are_chosen_once() {
    let dir = temp_dir();
    builder(&dir).initial_shards(3).open().unwrap();
    assert_eq!(shard_ids(&builder(&dir).initial_shards(7).open().unwrap()), [0, 1, 2]);
    assert_eq!(kind(builder(&dir).error_if_exists(true).open()), ErrorKind::Refused);
}
