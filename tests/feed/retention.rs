use shardsplit::{ErrorKind, LogHolder, Retention, Store, Write};

use crate::support::replay::events_after;
use crate::support::*;

fn write_kib(store: &Store, kib: usize) {
    (0..kib).for_each(|number| drop(store.write([Write::put(key(number), [7; 1024])]).unwrap()));
}

#[test]
fn a_cursor_past_the_retention_expires_and_never_skips() {
    let dir = temp_dir();
    let retention = Retention { bytes: 200 << 10, ..Retention::default() };
    let store = builder(&dir).feed_retention(retention).open().unwrap();
    let start = store.cursor().unwrap();
    let mut lagging = store.feed(&start).unwrap();
    write_kib(&store, 100);
    store.split(0).unwrap();
    write_kib(&store, 600);
    store.trim_feed().unwrap();

    assert_eq!([kind(store.feed(&start)), kind(lagging.try_next())], [ErrorKind::Expired; 2]);
    assert!(store.status().unwrap().log_bytes <= retention.bytes);
    assert!((50..200).contains(&events_after(&store, &store.oldest_cursor().unwrap()).len()));
    assert_eq!(numbered(dir.path().join("logs")), [1, 2]);
}

#[test]
fn a_pin_keeps_events_across_splits_and_reopens_until_it_passes_its_cap() {
    let dir = temp_dir();
    let store = builder(&dir).feed_retention(NO_RETENTION).open().unwrap();
    store.pin("index", &store.cursor().unwrap(), 400 << 10).unwrap();
    write_kib(&store, 100);
    store.split(0).unwrap();
    write_kib(&store, 100);
    store.close().unwrap();

    let store = open(&dir);
    store.trim_feed().unwrap();
    let pinned = store.pinned("index").unwrap().unwrap();
    assert_eq!(events_after(&store, &pinned).len(), 200);
    write_kib(&store, 300);
    store.trim_feed().unwrap();
    assert_eq!(kind(store.feed(&pinned)), ErrorKind::Expired);
    assert_eq!(store.status().unwrap().log_holders, [(LogHolder::LapsedPin("index".into()), 0)]);
    assert_eq!([store.unpin("index").unwrap(), store.unpin("index").unwrap()], [true, false]);
}

#[test]
fn a_cursor_that_has_seen_everything_outlives_the_logs() {
    let dir = temp_dir();
    let store = builder(&dir).feed_retention(NO_RETENTION).open().unwrap();
    write_kib(&store, 10);
    let cursor = store.cursor().unwrap();
    store.split(0).unwrap();
    store.trim_feed().unwrap();
    assert_eq!(numbered(dir.path().join("logs")), [1, 2]);
    assert_eq!(events_after(&store, &cursor), []);
}
