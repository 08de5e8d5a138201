//! The logs that have held one range of hashes, read by log offset, as Oxia's protocol requires.
//!
//! A child's offsets begin after the ends of all its parents. So for hashes that have always been in
//! one shard at a time, one offset is a position, however many splits and merges back it lies.

use std::sync::Arc;

use super::cursor::{Place, expired};
use super::lane::Lane;
use super::survey::{Extent, Reach, Survey, with_survey};
use crate::catalog::Parent;
use crate::core::Core;
use crate::{Event, HashRange, Result};

/// Reads each shard that has owned all of `hashes`, oldest first. It gives all events of those shards,
/// also the events of other hashes.
pub(crate) struct Lineage {
    core: Arc<Core>,
    hashes: HashRange,
    lane: Lane,
    is_divided: bool,
}

/// Each constructor returns `None` if a split has divided `hashes` before the position to read from.
impl Lineage {
    /// From the entry at `offset`. Fails as `Expired` if that entry or a later one is not retained, if
    /// `offset` is ahead of the log, or if `hashes` were in several shards at `offset`.
    pub fn open_at(core: &Arc<Core>, hashes: HashRange, offset: u64) -> Result<Option<Self>> {
        Self::open(core, hashes, Reach::Latest, |survey| find_offset(survey, hashes, offset))
    }

    /// From the oldest entry that is retained with all later ones.
    pub fn open_at_oldest(core: &Arc<Core>, hashes: HashRange) -> Result<Option<Self>> {
        Self::open(core, hashes, Reach::Oldest, |survey| Ok(find_oldest(survey, hashes)))
    }

    /// From after the last acknowledged write.
    pub fn open_at_latest(core: &Arc<Core>, hashes: HashRange) -> Result<Option<Self>> {
        Self::open(core, hashes, Reach::Latest, |survey| {
            Ok(find_owner(survey, hashes).map(|owner| (owner, owner.committed.max(owner.first_offset))))
        })
    }

    fn open(
        core: &Arc<Core>,
        hashes: HashRange,
        reach: Reach,
        find_start: impl Fn(&Survey) -> Result<Option<(&Extent, u64)>>,
    ) -> Result<Option<Self>> {
        with_survey(core, hashes, reach, |survey| {
            let Some((origin, offset)) = find_start(survey)? else { return Ok(None) };
            survey.sync(origin.id)?;
            let lane = Lane::open(survey, origin, Place::at(origin.id, offset))?;
            Ok(Some(Self { core: core.clone(), hashes, lane, is_divided: false }))
        })
    }
}

impl Lineage {
    /// The offset of the first entry that it has not read to the end.
    pub fn offset(&self) -> u64 {
        self.lane.place.offset
    }

    /// The shard whose log it is reading.
    pub fn log_id(&self) -> crate::ShardId {
        self.lane.place.origin
    }

    pub fn is_inside_an_entry(&self) -> bool {
        self.lane.is_inside_an_entry()
    }

    /// Whether it has read all events up to a split that divided its hashes.
    pub fn is_divided(&self) -> bool {
        self.is_divided
    }

    pub fn has_news(&self) -> bool {
        self.lane.has_news()
    }

    /// The next event, if there is one now. Values are left out.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        let mut reopened_at = None;
        loop {
            let event = self.lane.next(false)?;
            if event.is_some() || !self.lane.is_dry() || self.is_divided {
                return Ok(event);
            }
            let (hashes, position) = (self.hashes, self.lane.place);
            if reopened_at.replace(position) == Some(position) {
                return Err(expired());
            }
            match Self::open(&self.core, hashes, Reach::Known, |survey| {
                find_offset(survey, hashes, position.offset)
            })? {
                Some(reopened) => *self = reopened,
                None => self.is_divided = true,
            }
        }
    }
}

fn owns_all(origin: &Extent, hashes: HashRange) -> bool {
    origin.hashes.intersection(hashes) == Some(hashes)
}

/// The serving shard that owns all of `hashes`.
fn find_owner(survey: &Survey, hashes: HashRange) -> Option<&Extent> {
    survey.leaves().find(|leaf| owns_all(leaf, hashes))
}

/// The parent of `origin` that owned all of `hashes`.
fn find_parent(origin: &Extent, hashes: HashRange) -> Option<&Parent> {
    origin.parents.iter().find(|parent| parent.hashes.intersection(hashes) == Some(hashes))
}

/// The shard whose log has the first entry for `hashes` from `offset` on, and that entry's offset.
fn find_offset(survey: &Survey, hashes: HashRange, offset: u64) -> Result<Option<(&Extent, u64)>> {
    // No event lies between a parent's end and its child's first offset.
    let has_started = |origin: &Extent| {
        find_parent(origin, hashes).map_or(origin.first_offset, |parent| parent.end) <= offset
    };
    let origin = survey.origins.iter().rfind(|origin| owns_all(origin, hashes) && has_started(origin));
    match origin.filter(|origin| origin.end.is_none_or(|end| offset < end)) {
        Some(origin) => {
            let offset = offset.max(origin.first_offset);
            let is_retained = (origin.start..=origin.committed.max(origin.first_offset)).contains(&offset);
            is_retained.then_some(Some((origin, offset))).ok_or_else(expired)
        }
        None if find_owner(survey, hashes).is_some() => Err(expired()),
        None => Ok(None),
    }
}

fn find_oldest(survey: &Survey, hashes: HashRange) -> Option<(&Extent, u64)> {
    let mut origin = find_owner(survey, hashes)?;
    while origin.start <= origin.first_offset
        && let Some(parent) = find_parent(origin, hashes).and_then(|parent| survey.origin(parent.id))
    {
        origin = parent;
    }
    Some((origin, origin.start.max(origin.first_offset)))
}
