//! The change feed, read from the shards' logs.

mod cursor;
mod entry_cache;
mod follow;
mod lane;
#[cfg(feature = "cluster")]
mod lineage;
mod retention;
mod segment_age;
mod survey;

pub use self::cursor::Cursor;
pub(crate) use self::cursor::Place;
pub(crate) use self::entry_cache::EntryCache;
pub use self::follow::{Event, Feed};
pub use self::retention::Retention;
pub(crate) use self::retention::{holds_of, trim};
use self::survey::{Reach, with_survey};
#[cfg(feature = "cluster")]
pub(crate) use self::{
    cursor::expired,
    lane::is_spent,
    lineage::Lineage,
    survey::{Extent, Source, Survey, own_runs},
};
use crate::catalog::PinRecord;
use crate::core::in_a_cluster;
use crate::{Error, ErrorKind, HashRange, Result, Store};

const PIN_NAME_BYTES_MAX: usize = 256;

/// # The change feed
///
/// The feed has every change once, in order for each record, across any number of splits and merges. To build
/// an index: take a [cursor](Self::cursor), [pin](Self::pin) it, scan, then [follow](Self::feed).
///
/// ```
/// # use shardsplit::{Event, Store};
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = Store::open(dir.path())?;
/// let mut feed = store.feed(&store.cursor()?)?.with_values();
/// store.put("a", "1")?;
/// store.split(0)?;
/// store.delete("a")?;
/// std::assert_matches!(feed.try_next()?, Some(Event::Created(record)) if record.value == b"1");
/// std::assert_matches!(feed.try_next()?, Some(Event::Deleted { .. }));
/// let saved = feed.cursor().to_string();
/// # Ok::<(), shardsplit::Error>(())
/// ```
impl Store {
    /// The place after every write that has been acknowledged.
    pub fn cursor(&self) -> Result<Cursor> {
        let places = with_survey(self.core(), HashRange::ALL, Reach::Latest, |survey| {
            survey
                .leaves()
                .map(|shard| survey.sync(shard.id).map(|()| Place::at(shard.id, shard.committed)))
                .collect()
        })?;
        Ok(Cursor { store_id: self.core().store_id(), places })
    }

    /// The place before the oldest event that is retained.
    pub fn oldest_cursor(&self) -> Result<Cursor> {
        let places = with_survey(self.core(), HashRange::ALL, Reach::Oldest, |survey| {
            Ok(survey.oldest().map(|origin| Place::at(origin.id, origin.start)).collect())
        })?;
        Ok(Cursor { store_id: self.core().store_id(), places })
    }

    /// The events after `cursor`. It fails as [`Expired`](ErrorKind::Expired) if any of them is gone.
    pub fn feed(&self, cursor: &Cursor) -> Result<Feed> {
        crate::epoch::check_cursor(self.core(), cursor)?;
        Feed::new(self.core().clone(), &cursor.places)
    }

    /// Durably keeps the events after `cursor`, past the retention, while they take no more than
    /// `bytes_max`. Pinning a name again moves that pin.
    pub fn pin(&self, name: &str, cursor: &Cursor, bytes_max: u64) -> Result<()> {
        if !(1..=PIN_NAME_BYTES_MAX).contains(&name.len()) {
            return Err(Error::new(ErrorKind::Invalid, "a pin's name takes from 1 to 256 bytes"));
        }
        let core = self.core();
        crate::epoch::check_cursor(core, cursor)?;
        let resolve = |reach| {
            let (hashes, places) = with_survey(core, HashRange::ALL, reach, |survey| {
                Ok(cursor::resolve(&cursor.places, survey)?
                    .iter()
                    .map(|(origin, place)| (origin.hashes, *place))
                    .unzip())
            })?;
            Result::Ok(PinRecord {
                name: name.into(),
                cursor: Cursor { store_id: core.store_id(), places },
                hashes,
                bytes_max,
            })
        };
        in_a_cluster!(core, cluster => {
            // Each node trims by itself, so only a look afterwards can tell that the pin came in time.
            let pin = resolve(Reach::Latest)?;
            let former = core.catalog.read()?.pins.iter().find(|pin| pin.name == name).cloned();
            cluster.set_pin(pin)?;
            let held = resolve(Reach::Settled).map(drop);
            if held.is_err() {
                former.map_or_else(|| cluster.remove_pin(name).map(drop), |former| cluster.set_pin(former))?;
            }
            return held
        });
        let (_trimming, pin) = (core.trimming.lock(), resolve(Reach::Latest)?);
        core.catalog.edit(|catalog| catalog.set_pin(pin))
    }

    /// The cursor of the pin called `name`, so that a consumer can keep its place in the store itself.
    pub fn pinned(&self, name: &str) -> Result<Option<Cursor>> {
        in_a_cluster!(self.core(), cluster => cluster.catch_up_with_table()?);
        Ok(self.core().catalog.read()?.pins.iter().find(|pin| pin.name == name).map(|pin| pin.cursor.clone()))
    }

    /// Removes the pin called `name`, and returns whether there was one.
    pub fn unpin(&self, name: &str) -> Result<bool> {
        in_a_cluster!(self.core(), cluster => return cluster.remove_pin(name));
        self.core().catalog.update(|catalog| Ok(catalog.remove_pin(name)))
    }

    /// Drops what is past the retention now. The store also does this by itself, every second.
    pub fn trim_feed(&self) -> Result<()> {
        trim(self.core(), self.core().trimming.lock())
    }
}
