//! Trimming the logs.
//!
//! Segments go oldest first, and a shard's only after all its parents'. So what is left is always
//! a feed without gaps, and a child's log is whole until its job has retired.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::MutexGuard;
use shardsplit_split::{Failpoint, Site};

use super::cursor;
use super::segment_age::list_oldest_first;
use super::survey::{Source, Survey, runs_of};
use crate::catalog::{Catalog, PinRecord};
use crate::core::Core;
use crate::layout::{Layout, Origin};
use crate::{Result, ShardId};

/// How much of the change feed a store keeps. Events go, by the log segment, once they are past either limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// Since they were written.
    pub age: Duration,
    /// Of all shards' logs together.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Duration::from_hours(1), bytes: 1 << 30 }
    }
}

impl Retention {
    pub(crate) fn of(catalog: &Catalog) -> Self {
        Self { age: Duration::from_millis(catalog.retention_ms), bytes: catalog.retention_bytes }
    }
}

/// What a pin keeps.
pub(crate) struct Hold {
    /// For each origin that it needs, the first offset.
    floors: HashMap<ShardId, u64>,
    pub bytes: u64,
}

impl Hold {
    /// It keeps its own places' origins from there on, and all their descendants.
    fn of(pin: &PinRecord, logs: &[Arc<Origin>]) -> Self {
        let places = pin.cursor.places.iter().zip(&pin.hashes);
        let offsets: HashMap<_, _> = places.clone().map(|(place, _)| (place.origin, place.offset)).collect();
        let mut hold = Self { floors: HashMap::new(), bytes: 0 };
        for origin in logs {
            let descends = || {
                places
                    .clone()
                    .any(|(place, hashes)| place.origin < origin.id && hashes.overlaps(origin.hashes))
            };
            let floor = offsets.get(&origin.id).copied().or_else(|| descends().then_some(0));
            // A parent that has been read to its end is of no more use, since its children know that end.
            if let Some(floor) =
                floor.filter(|floor| origin.end.get() != Some(floor) || !offsets.contains_key(&origin.id))
            {
                hold.floors.insert(origin.id, floor);
                hold.bytes += origin.log.bytes_from(floor);
            }
        }
        hold
    }
}

/// What each of the catalog's pins keeps, or `None` for one that has lapsed.
pub(crate) fn holds_of(catalog: &Catalog, layout: &Layout) -> Result<Vec<Option<Hold>>> {
    if catalog.pins.is_empty() {
        return Ok(Vec::new());
    }
    let runs = runs_of(layout, |_| true)?;
    let logs: Vec<_> = runs.iter().map(|(_, origin)| origin.clone()).collect();
    let survey =
        Survey::of(runs.into_iter().map(|(run, origin)| (run, Source::Near(origin))).collect(), true);
    // One node cannot tell whether the others have the rest of a pin's events.
    let is_whole = |pin: &PinRecord| match catalog.member {
        Some(_) => !catalog.lapsed_pins.contains(pin),
        None => cursor::resolve(&pin.cursor.places, &survey).is_ok(),
    };
    let hold = |pin: &PinRecord| {
        is_whole(pin).then(|| Hold::of(pin, &logs)).filter(|hold| hold.bytes <= pin.bytes_max)
    };
    Ok(catalog.pins.iter().map(hold).collect())
}

/// Drops what is past the retention, and that no pin or job needs.
pub(crate) fn trim(core: &Core, _trimming: MutexGuard<()>) -> Result<()> {
    // In this order, a history that the catalog lists is a history in the layout.
    let (catalog, layout) = (core.catalog.read()?, core.layout.load_full());
    let origins = layout.origins()?;
    let holds = holds_of(&catalog, &layout)?;
    let lapsed =
        catalog.pins.iter().zip(&holds).filter(|(_, hold)| hold.is_none() && catalog.member.is_some());
    let lapsed: Vec<_> = lapsed.map(|(pin, _)| pin.clone()).collect();
    if lapsed != catalog.lapsed_pins {
        core.catalog.edit(|catalog| catalog.lapsed_pins = lapsed)?;
    }
    let holds: Vec<_> = holds.into_iter().flatten().collect();
    let Plan { starts, dropped, remnant_starts } = plan(&catalog, &layout, &origins, &holds);
    let remnants_trimmed = remnant_starts
        .into_iter()
        .map(|(index, start)| trim_remnant(core, &layout.remnants[index], start))
        .fold(Ok(()), Result::and);
    if !dropped.is_empty() {
        drop_histories(core, &origins, &dropped)?;
    }
    let trim_one = |origin: &Arc<Origin>| {
        let Some(&start) = starts.get(&origin.id).filter(|_| !dropped.contains(&origin.id)) else {
            return Ok(());
        };
        match layout.shard(origin.id) {
            Ok(shard) => {
                if shard.db.flushed()?.applied < start {
                    shard.flush()?;
                }
                shard.trim_log(start)?;
            }
            Err(_) => origin.log.trim(start)?,
        }
        core.site.failpoints.reach(Failpoint::LogTrimmed)
    };
    origins.iter().map(trim_one).fold(remnants_trimmed, Result::and)
}

#[derive(Default)]
struct Plan {
    starts: HashMap<ShardId, u64>,
    /// Histories that go whole.
    dropped: HashSet<ShardId>,
    /// By index in the layout. One that is to start at its end goes whole.
    remnant_starts: BTreeMap<usize, u64>,
}

impl Plan {
    fn keeps_remnant_of(&self, shard: ShardId, layout: &Layout) -> bool {
        layout.remnants.iter().enumerate().any(|(index, remnant)| {
            remnant.id == shard && self.remnant_starts.get(&index) != Some(&remnant.log.committed())
        })
    }
}

fn plan(catalog: &Catalog, layout: &Layout, origins: &[Arc<Origin>], holds: &[Hold]) -> Plan {
    let retention = Retention::of(catalog);
    let segments = list_oldest_first(origins, &layout.remnants);
    let mut bytes: u64 = segments.iter().map(|(_, segment)| segment.bytes).sum();

    let retired: HashSet<_> = catalog.histories.iter().map(|history| history.id).collect();
    let serving: HashSet<_> = layout.shards.iter().map(|shard| shard.origin.id).collect();
    let mut plan = Plan::default();
    for (origin, segment) in segments {
        if bytes <= retention.bytes && segment.age < retention.age {
            break;
        }
        // What a pin or a job keeps does not push newer events out.
        bytes -= segment.bytes;
        let is_there =
            |id| origins.binary_search_by_key(&id, |origin| origin.id).is_ok() && !plan.dropped.contains(&id);
        let mut floors = holds.iter().filter_map(|hold| hold.floors.get(&origin.id).copied());
        if let Some(index) = layout.remnants.iter().position(|remnant| Arc::ptr_eq(remnant, origin)) {
            // The log of a replica that was given up may end with entries that never committed.
            let end = segment.end.min(origin.log.committed());
            let mut parents = origin.parents.iter();
            let has_parent =
                parents.any(|parent| is_there(parent.id) || plan.keeps_remnant_of(parent.id, layout));
            if !has_parent && floors.all(|floor| end <= floor) {
                plan.remnant_starts.insert(index, end);
            }
            continue;
        }
        // A parent that is not retired yet needs its log, and no shard can lose what it has not applied.
        let own_floor = match (retired.contains(&origin.id), serving.contains(&origin.id)) {
            (true, _) => u64::MAX,
            (false, false) => 0,
            (false, true) => origin.log.committed(),
        };
        let floor = floors.chain(origin.log.anchored()).fold(own_floor, u64::min);
        if segment.end > floor || origin.parents.iter().any(|parent| is_there(parent.id)) {
            continue;
        }
        plan.starts.insert(origin.id, segment.end);
        if retired.contains(&origin.id) && origin.end.get().is_some_and(|&end| segment.end >= end) {
            plan.dropped.insert(origin.id);
        }
    }
    plan
}

fn trim_remnant(core: &Core, remnant: &Arc<Origin>, start: u64) -> Result<()> {
    if start < remnant.log.committed() {
        return Ok(remnant.log.resume().and_then(|()| remnant.log.trim(start))?);
    }
    core.catalog
        .edit(|catalog| catalog.remnants.retain(|listed| listed.log_path(&core.site) != remnant.log.dir()))?;
    core.change_layout(|layout| layout.remnants.retain(|listed| !Arc::ptr_eq(listed, remnant)));
    Site::remove(remnant.log.dir())
}

fn drop_histories(core: &Core, origins: &[Arc<Origin>], dropped: &HashSet<ShardId>) -> Result<()> {
    core.catalog.edit(|catalog| {
        catalog.histories.retain(|history| !dropped.contains(&history.id));
    })?;
    core.change_layout(|layout| layout.histories.retain(|history| !dropped.contains(&history.id)));
    for history in origins.iter().filter(|origin| dropped.contains(&origin.id)) {
        history.dropped.store(true, SeqCst);
        Site::remove(history.log.dir())?;
    }
    Ok(())
}
