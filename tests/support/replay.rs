//! Rebuilding a store's contents from its feed.

use std::collections::BTreeMap;

use shardsplit::{Cursor, Event, Feed, Store};

use super::model::{Contents, Id, entry};

/// The events that `feed` has now.
pub fn drain(feed: &mut Feed) -> Vec<Event> {
    std::iter::from_fn(|| feed.try_next().unwrap()).collect()
}

pub fn events_after(store: &Store, cursor: &Cursor) -> Vec<Event> {
    drain(&mut store.feed(cursor).unwrap().with_values())
}

/// Applies `event`, and says whether it was the very next change of its record.
pub fn apply(contents: &mut Contents, event: Event) -> bool {
    let created = matches!(event, Event::Created(_));
    match event {
        Event::Created(record) | Event::Modified(record) => {
            let (id, entry) = entry(record);
            let modifications = entry.modifications;
            let before = contents.insert(id, entry);
            before.is_none() == created
                && modifications == before.map_or(0, |before| before.modifications + 1)
        }
        Event::Deleted { key, partition_key } => contents.remove(&Id { key, partition_key }).is_some(),
        Event::RangeDeleted { keys, hashes } => {
            let covers = |key: &Vec<u8>| *key >= keys.start && keys.end.as_ref().is_none_or(|end| key < end);
            let doomed: Vec<_> = contents
                .keys()
                .filter(|id| covers(&id.key) && hashes.contains(id.as_key().hash()))
                .cloned()
                .collect();
            doomed.iter().all(|id| contents.remove(id).is_some())
        }
    }
}

/// Follows a feed, and fails at a gap, a repeat, or a version that does not rise.
#[derive(Default)]
pub struct Replica {
    pub contents: Contents,
    versions: BTreeMap<Id, u64>,
}

impl Replica {
    pub fn follow(&mut self, events: Vec<Event>) {
        for event in events {
            if let Event::Created(record) | Event::Modified(record) = &event {
                let before = self.versions.insert(entry(record.clone()).0, record.version);
                assert!(before < Some(record.version), "the version did not rise: {event:?}");
            }
            assert!(apply(&mut self.contents, event.clone()), "a gap or a repeat before {event:?}");
        }
    }
}
