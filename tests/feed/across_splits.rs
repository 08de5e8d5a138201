use shardsplit::{Event, Key, Split, Write};

use crate::support::model::{assert_same, contents};
use crate::support::replay::{Replica, drain, events_after};
use crate::support::*;

#[test]
fn every_cursor_resumes_with_exactly_the_events_after_it() {
    let dir = temp_dir();
    let store = open(&dir);
    let start = store.cursor().unwrap();
    for shard in 0..3 {
        store.write((0..12).map(|number| Write::put(key(number), [shard as u8]))).unwrap();
        store.delete(key(1)).unwrap();
        store.delete_range(key(3)..key(6)).unwrap();
        store.split(shard).unwrap();
    }
    let mut feed = store.feed(&start).unwrap().with_values();
    let seen: Vec<_> =
        std::iter::from_fn(|| Some((feed.try_next().unwrap()?, feed.cursor().to_string()))).collect();
    // A range delete gives one event for each shard.
    assert_eq!(seen.len(), 3 * 13 + 1 + 2 + 3);
    store.close().unwrap();

    let store = open(&dir);
    for (index, (_, cursor)) in seen.iter().enumerate() {
        let rest = events_after(&store, &cursor.parse().unwrap());
        assert_eq!(rest.len(), seen.len() - index - 1);
        let mut replica = Replica::default();
        replica.follow(seen[..=index].iter().map(|(event, _)| event.clone()).chain(rest).collect());
        assert_same(&replica.contents, &contents(&store).unwrap());
    }
}

#[test]
fn splits_and_cancelled_splits_make_no_events() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 2000);
    let mut feed = store.feed(&store.cursor().unwrap()).unwrap();
    store.cancel(&store.start_split(Split::of(0).max_rate(1000)).unwrap()).unwrap();
    assert_eq!(drain(&mut feed), []);
    store.split(0).unwrap();
    assert_eq!(drain(&mut feed), []);

    let (name, partition_key) = (right("k"), left("p"));
    store.put(Key::new(&name).in_partition(&partition_key), "v").unwrap();
    let events = drain(&mut feed);
    assert!(
        matches!(&events[..], [Event::Created(record)] if record.key == name.as_bytes() && record.value.is_empty())
    );
}
