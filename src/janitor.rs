//! The store's upkeep, for all shards at once.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use shardsplit_split::At;

use crate::core::Core;
use crate::layout::Origin;
use crate::{Result, feed};

/// With more tables in level 0, a linked child is compacted though it is not clean.
const OVERLAPPING_TABLES_MANY: u64 = 12;
/// With more, a shard is compacted though that may not fit. RocksDB itself would stop writes here.
const OVERLAPPING_TABLES_MAX: u64 = 36;

/// Dropping it ends the thread.
pub(crate) struct Janitor(Option<(Sender<()>, JoinHandle<()>)>);

impl Janitor {
    /// Runs `round` after each upkeep interval.
    pub fn start(name: &str, core: &Core, round: impl Fn() + Send + 'static) -> Result<Self> {
        let interval = core.tuning.upkeep_interval;
        Self::start_with_delay(name, core, interval, move || {
            round();
            interval
        })
    }

    /// Starts `round` once in each `interval`, however long it takes.
    pub fn start_at_fixed_rate(
        name: &str,
        core: &Core,
        interval: Duration,
        round: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        Self::start_with_delay(name, core, interval, move || {
            let started = Instant::now();
            round();
            interval.saturating_sub(started.elapsed())
        })
    }

    /// `round` returns the delay before the next round.
    fn start_with_delay(
        name: &str,
        core: &Core,
        mut delay: Duration,
        round: impl Fn() -> Duration + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = crossbeam_channel::bounded(0);
        let work = move || {
            while stopped.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                delay = round();
            }
        };
        Ok(Self(Some((stop, thread::Builder::new().name(name.into()).spawn(work).at(&core.site.dir)?))))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// One round. A chore that fails is tried again in the next.
pub(crate) fn tidy(core: &Core) {
    core.layout.load().shards.iter().for_each(|shard| shard.traffic.tick());
    for chore in
        [Core::delete_parents, resume_retired_logs, relieve_memtables, release_compactions, trim_logs]
    {
        if let Err(error) = chore(core) {
            tracing::warn!(%error, "upkeep failed");
        }
    }
}

/// It does not wait for a backup to end, since the other chores cannot.
fn trim_logs(core: &Core) -> Result<()> {
    core.trimming.try_lock().map_or(Ok(()), |trimming| feed::trim(core, trimming))
}

/// A failed trim stops the log of a retired shard, and no write would resume it.
fn resume_retired_logs(core: &Core) -> Result<()> {
    let layout = core.layout.load_full();
    // The log of a fenced replica still belongs to its Raft group.
    let is_fenced =
        |origin: &Arc<Origin>| core.fenced.lock().iter().any(|parent| parent.origin.id == origin.id);
    let stopped = layout.histories.iter().filter(|origin| origin.log.is_stopped() && !is_fenced(origin));
    Ok(stopped.map(|origin| origin.log.resume()).fold(Ok(()), std::result::Result::and)?)
}

/// Idle shards would otherwise keep the write-buffer budget, and force tiny flushes on busy ones.
fn relieve_memtables(core: &Core) -> Result<()> {
    if !core.site.engine.memtables_are_crowded() {
        return Ok(());
    }
    let mut shards = core.layout.load().shards.clone();
    shards.sort_by_cached_key(|shard| shard.db.memtable_bytes().unwrap_or(0));
    while let Some(largest) = shards.pop().filter(|_| core.site.engine.memtables_are_crowded()) {
        largest.flush()?;
    }
    Ok(())
}

/// Hands a shard's compactions back to RocksDB, once they are wanted and they fit.
fn release_compactions(core: &Core) -> Result<()> {
    for shard in core.layout.load_full().shards.iter().filter(|shard| shard.db.compactions_are_held()) {
        let overlapping = shard.db.overlapping_tables()?;
        let is_wanted = !shard.db.has_leftovers() || overlapping > OVERLAPPING_TABLES_MANY;
        // A linked child frees nothing by itself, so it needs room for several.
        let compactions = if shard.db.has_leftovers() { 4 } else { 1 };
        let needed = || shard.db.levels().map(|levels| compactions * levels.largest_compaction_bytes());
        if overlapping > OVERLAPPING_TABLES_MAX || is_wanted && needed()? < core.site.free_bytes()? {
            shard.db.release_compactions()?;
        }
    }
    Ok(())
}
