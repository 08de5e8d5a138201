//! Reading events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::Listener;

use super::cursor::{self, Cursor, Place};
use super::lane::Lane;
use super::survey::{Reach, with_survey};
use crate::core::Core;
use crate::{Error, ErrorKind, HashRange, KeyRange, Record, Result};

/// A feed gives up after so many surveys in a row that have led nowhere.
const VAIN_SURVEYS_MAX: usize = 8;
/// Of all the logs that a feed reads, so that its memory does not follow the number of shards.
const READ_AHEAD_BYTES: usize = 256 << 10;
const LANE_READ_AHEAD_BYTES_MIN: usize = 1 << 10;

/// One change. Copying records for a split makes none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A put made this record. Its value is empty unless the feed is [`with_values`](Feed::with_values).
    Created(Record),
    /// A put overwrote a record with this one.
    Modified(Record),
    /// A delete removed a record.
    Deleted {
        /// Its key.
        key: Vec<u8>,
        /// Its partition key, if it had one.
        partition_key: Option<Vec<u8>>,
    },
    /// A range delete removed the records that lay in both ranges. It gives one of these for each shard.
    RangeDeleted {
        /// The keys.
        keys: KeyRange,
        /// The routing hashes.
        hashes: HashRange,
    },
}

impl Event {
    /// The bytes of its keys and its value.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Created(record) | Self::Modified(record) => record.bytes(),
            Self::Deleted { key, partition_key } => key.len() + partition_key.as_ref().map_or(0, Vec::len),
            Self::RangeDeleted { keys, .. } => keys.start.len() + keys.end.as_ref().map_or(0, Vec::len),
        }
    }
}

/// Follows the changes of a store. As an iterator it blocks for the next event, and ends when the
/// store closes. It holds no log: one that falls behind the retention fails as
/// [`Expired`](ErrorKind::Expired).
pub struct Feed {
    core: Arc<Core>,
    /// By origin.
    lanes: Vec<Lane>,
    /// Lanes take turns, an entry each.
    turn: usize,
    with_values: bool,
    failed: bool,
}

impl Feed {
    pub(super) fn new(core: Arc<Core>, places: &[Place]) -> Result<Self> {
        let mut feed = Self { core, lanes: Vec::new(), turn: 0, with_values: false, failed: false };
        feed.lay_lanes(places, Reach::Latest).map(|()| feed)
    }

    /// Finds where the events after `places` are. A lane that still leads there is kept.
    fn lay_lanes(&mut self, places: &[Place], reach: Reach) -> Result<()> {
        let kept_at = |lanes: &[Lane], place: Place| {
            let index = lanes.binary_search_by_key(&place.origin, |lane| lane.place.origin).ok();
            index.filter(|&index| lanes[index].place == place && !lanes[index].is_dry())
        };
        let laid: Vec<_> = with_survey(&self.core, HashRange::ALL, reach, |survey| {
            let resolved = cursor::resolve(places, survey)?;
            let lay = |&(origin, place)| {
                let new = kept_at(&self.lanes, place)
                    .is_none()
                    .then(|| Lane::open(survey, origin, place))
                    .transpose()?;
                Ok((place, !origin.parents.is_empty() && cursor::waits(origin, &resolved), new))
            };
            resolved.iter().map(lay).collect()
        })?;
        let read_ahead_bytes = (READ_AHEAD_BYTES / laid.len().max(1)).max(LANE_READ_AHEAD_BYTES_MIN);
        let mut old = std::mem::take(&mut self.lanes).into_iter();
        for (place, waits, new) in laid {
            let mut lane = new.or_else(|| old.find(|lane| lane.place == place)).expect("both are by origin");
            lane.waits = waits;
            lane.limit_read_ahead(read_ahead_bytes);
            self.lanes.push(lane);
        }
        Ok(())
    }

    /// Makes its events carry the values that were put.
    #[must_use]
    pub fn with_values(self) -> Self {
        Self { with_values: true, ..self }
    }

    /// The place after the last event that it has given.
    pub fn cursor(&self) -> Cursor {
        Cursor { store_id: self.store_id(), places: self.places().collect() }
    }

    pub(crate) fn store_id(&self) -> u64 {
        self.core.store_id()
    }

    pub(crate) fn places(&self) -> impl Iterator<Item = Place> {
        self.lanes.iter().map(|lane| lane.place)
    }

    /// Whether [`Self::try_next`] has anything to read. It never blocks.
    #[cfg(feature = "async")]
    pub(crate) fn has_news(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.waits && lane.has_news())
    }

    /// The next event, if there is one now.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        self.core.layout.load().shards()?;
        let (mut idle_lanes, mut vain_surveys) = (0, 0);
        while idle_lanes < self.lanes.len() {
            self.turn %= self.lanes.len();
            let lane = &mut self.lanes[self.turn];
            if !lane.waits {
                if let Some(event) = lane.next(self.with_values)? {
                    self.turn += usize::from(!lane.is_inside_an_entry());
                    return Ok(Some(event));
                }
                if lane.is_dry() {
                    let places = self.cursor().places;
                    self.lay_lanes(&places, Reach::Known)?;
                    vain_surveys = if self.places().eq(places) { vain_surveys + 1 } else { 0 };
                    if vain_surveys > VAIN_SURVEYS_MAX {
                        return Err(Error::new(ErrorKind::Unavailable, "the next events cannot be read"));
                    }
                    idle_lanes = 0;
                    continue;
                }
            }
            self.turn += 1;
            (idle_lanes, vain_surveys) = (idle_lanes + 1, 0);
        }
        Ok(None)
    }

    /// The next event, if there is one within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let mut deadline = None;
        loop {
            if let Some(event) = self.try_next()? {
                return Ok(Some(event));
            }
            // A commit just before this line would wake no one, so it looks once more.
            let listener = self.core.commons.changed.listen();
            if let Some(event) = self.try_next()? {
                return Ok(Some(event));
            }
            match *deadline.get_or_insert_with(|| Instant::now().checked_add(timeout)) {
                Some(deadline) if Instant::now() >= deadline => return Ok(None),
                Some(deadline) => drop(listener.wait_deadline(deadline)),
                None => listener.wait(),
            }
        }
    }
}

impl Iterator for Feed {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        let next = self.next_timeout(Duration::MAX);
        self.failed = next.is_err();
        next.transpose().filter(|next| next.is_ok() || self.core.layout.load().shards().is_ok())
    }
}
