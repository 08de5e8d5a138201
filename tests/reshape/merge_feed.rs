use std::time::Duration;

use shardsplit::{ErrorKind, Retention, Store, Write};

use crate::support::model::{assert_same, contents};
use crate::support::replay::{Replica, events_after};
use crate::support::*;

/// Follows the feed from `start`, and then again from the cursor of each event.
fn check_every_cursor(store: &Store, start: &shardsplit::Cursor, events: usize) {
    let mut feed = store.feed(start).unwrap().with_values();
    let seen: Vec<_> =
        std::iter::from_fn(|| Some((feed.try_next().unwrap()?, feed.cursor()))).take(events + 1).collect();
    assert_eq!(seen.len(), events);
    for (index, (_, cursor)) in seen.iter().enumerate() {
        let mut replica = Replica::default();
        replica.follow(seen[..=index].iter().map(|(event, _)| event.clone()).collect());
        replica.follow(events_after(store, cursor));
        assert_same(&replica.contents, &contents(store).unwrap());
    }
}

#[test]
fn one_cursor_crosses_splits_merges_and_reshards() {
    let dir = temp_dir();
    let store = open(&dir);
    let start = store.cursor().unwrap();
    for shards in [4, 2, 3, 1] {
        store.write((0..12).map(|number| Write::put(key(number), [shards as u8]))).unwrap();
        store.reshard(shards).unwrap();
    }
    store.delete(key(1)).unwrap();
    check_every_cursor(&store, &start, 4 * 12 + 1);
}

#[test]
fn a_merged_shard_that_took_no_write_is_passed_only_once() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let start = store.cursor().unwrap();
    // The reader is done with the first parent long before the second.
    (0..20).for_each(|_| _ = store.put(right("k"), "").unwrap());
    store.merge([0, 1]).unwrap();
    store.split(2).unwrap();
    store.put(left("k"), "").unwrap();
    store.split(3).unwrap();
    check_every_cursor(&store, &start, 21);
}

#[test]
fn a_child_is_not_read_again_for_a_parent_that_it_does_not_overlap() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let start = store.cursor().unwrap();
    (0..20).for_each(|_| _ = store.put(right("k"), "").unwrap());
    store.reshard(3).unwrap();
    let own = (0..).map(key).find(|key| store.shard_for(key).unwrap() == 2).unwrap();
    store.put(&own, "old").unwrap();
    store.split(2).unwrap();
    store.put(&own, "new").unwrap();
    check_every_cursor(&store, &start, 22);
}

#[test]
fn a_merge_does_not_hide_that_a_cursor_has_expired() {
    let dir = temp_dir();
    let retention = Retention { age: Duration::MAX, bytes: 1000 };
    let store = builder(&dir).feed_retention(retention).open().unwrap();
    let start = store.cursor().unwrap();
    store.split(0).unwrap();
    store.pin("until the merge", &store.cursor().unwrap(), u64::MAX).unwrap();
    store.put(left("k"), [0; 2000]).unwrap();
    store.merge([1, 2]).unwrap();
    store.unpin("until the merge").unwrap();
    store.trim_feed().unwrap();
    assert_eq!(
        (numbered(dir.path().join("logs")), kind(store.feed(&start))),
        (vec![2, 3], ErrorKind::Expired)
    );
}

#[test]
fn a_pin_holds_across_shards_that_took_no_write() {
    let dir = temp_dir();
    let store = builder(&dir).feed_retention(NO_RETENTION).open().unwrap();
    let start = store.cursor().unwrap();
    store.pin("index", &start, u64::MAX).unwrap();
    store.split(0).unwrap();
    store.merge([1, 2]).unwrap();
    store.put("k", "").unwrap();
    (0..2).for_each(|_| store.trim_feed().unwrap());
    check_every_cursor(&store, &start, 1);
}
