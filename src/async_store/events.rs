//! Events of the feed in batches, with what each does to the cursor.

use crate::feed::Place;
use crate::{Cursor, Event, Feed};

#[derive(Default)]
pub(crate) struct EventBatch {
    pub events: Vec<(Event, Advance)>,
    /// After them all. It can be past the last of them, as when a shard has ended.
    pub cursor: Cursor,
    /// The feed had no more when these were read.
    pub is_caught_up: bool,
}

/// How an event moves the cursor. A whole cursor for each would grow with the number of shards.
pub(crate) enum Advance {
    /// These replace the places of the same origins.
    Moved(Vec<Place>),
    /// A split has changed its origins, or a restored store has given it its own id.
    Replaced(Cursor),
}

impl Advance {
    /// Brings `cursor` to where `feed` is, and says how.
    pub fn record(cursor: &mut Cursor, feed: &Feed) -> Self {
        let (old, origin) = (cursor.places.iter().copied(), |place: Place| place.origin);
        let advance = if cursor.store_id == feed.store_id()
            && feed.places().map(origin).eq(old.clone().map(origin))
        {
            Self::Moved(feed.places().zip(old).filter(|(new, old)| new != old).map(|(new, _)| new).collect())
        } else {
            Self::Replaced(feed.cursor())
        };
        advance.apply(cursor);
        advance
    }

    pub fn apply(&self, cursor: &mut Cursor) {
        match self {
            Self::Replaced(whole) => cursor.clone_from(whole),
            Self::Moved(places) => {
                for place in places {
                    if let Ok(index) = cursor.places.binary_search_by_key(&place.origin, |old| old.origin) {
                        cursor.places[index] = *place;
                    }
                }
            }
        }
    }
}
