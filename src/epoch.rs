//! Parting a copy of a store from its original, which may have gone on, and may go on still.
//!
//! When a backup or a restored store is first opened it takes a new id, and remembers where its logs
//! stood under the old one. Offsets past those mean other events in the two stores.

use std::time::{Duration, SystemTime};

use prost::Message;

use crate::core::Core;
use crate::feed::Place;
use crate::{Cursor, Error, ErrorKind, Result, ShardId};

/// Versions jump to a count of quarter microseconds since 2025. No shard gives them out that fast,
/// so each copy starts above all earlier ones; and until 2096 they fit the integers of JSON.
const VERSION_CLOCK_START: Duration = Duration::from_secs(1_735_689_600);
const VERSION_CLOCK_TICK_NS: u128 = 250;
/// Where the clock is plainly wrong, a random jump makes a clash between two copies unlikely.
const VERSION_JUMPS: std::ops::Range<u64> = 1 << 40..1 << 48;

/// An id that the store had before it was copied.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Epoch {
    #[prost(fixed64, tag = "1")]
    store_id: u64,
    /// Shards from this id on are not the original's.
    #[prost(uint64, tag = "2")]
    next_shard: ShardId,
    /// Of the logs that could still grow.
    #[prost(message, repeated, tag = "3")]
    ends: Vec<Place>,
}

impl Epoch {
    fn has_passed(&self, place: &Place) -> bool {
        match self.ends.iter().find(|end| end.origin == place.origin) {
            Some(end) => (place.offset, place.index) <= (end.offset, end.index),
            None => place.origin < self.next_shard,
        }
    }
}

/// Begins a new epoch if the store is a new copy, and puts every shard's versions in the current one.
/// The shards have replayed their logs, and nothing writes yet.
pub(crate) fn enter(core: &Core) -> Result<()> {
    let layout = core.layout.load();
    let version_floor = core.catalog.update(|catalog| {
        if std::mem::take(&mut catalog.is_new_copy) {
            let serving =
                layout.shards.iter().map(|shard| Place::at(shard.origin.id, shard.origin.log.committed()));
            let targets = catalog
                .jobs
                .iter()
                .flat_map(|job| &job.targets)
                .filter(|target| layout.shard(target.id).is_err());
            let unborn = targets.map(|target| Place { origin: target.id, offset: 0, index: 0 });
            let ends = serving.chain(unborn).collect();
            catalog.epochs.push(Epoch { store_id: catalog.store_id, next_shard: catalog.next_shard, ends });
            catalog.store_id = core.store_id();

            let versions = layout.shards.iter().map(|shard| shard.db.position().next_version);
            let next_version = versions.fold(catalog.version_floor, u64::max);
            let elapsed = (SystemTime::UNIX_EPOCH + VERSION_CLOCK_START).elapsed().unwrap_or_default();
            let by_clock = (elapsed.as_nanos() / VERSION_CLOCK_TICK_NS) as u64;
            catalog.version_floor = if by_clock > next_version {
                by_clock
            } else {
                next_version.saturating_add(fastrand::u64(VERSION_JUMPS))
            };
        }
        Ok(catalog.version_floor)
    })?;
    for shard in &layout.shards {
        let position = shard.db.position();
        if position.next_version < version_floor {
            shard
                .db
                .adopt(shardsplit_storage::Position { next_version: version_floor, ..position }, Vec::new());
        }
    }
    Ok(())
}

/// Refuses a cursor unless every event before it is one of this store's.
pub(crate) fn check_cursor(core: &Core, cursor: &Cursor) -> Result<()> {
    if cursor.store_id == core.store_id() {
        return Ok(());
    }
    match core.catalog.read()?.epochs.iter().find(|epoch| epoch.store_id == cursor.store_id) {
        Some(epoch) if cursor.places.iter().all(|place| epoch.has_passed(place)) => Ok(()),
        Some(_) => Err(Error::new(
            ErrorKind::Expired,
            "the cursor is from after the backup that this store came from",
        )),
        None => Err(Error::new(ErrorKind::Invalid, "the cursor is from another store")),
    }
}
