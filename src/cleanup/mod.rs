//! Rewriting shards' tables in the background, one at a time: those that a linked child has
//! inherited, and those that the policy finds to be mostly dead.

mod order;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use shardsplit_split::{At, Inheritance};
use shardsplit_storage::{Db, Table};

use self::worker::{Step, Worker};
use crate::catalog::CleanupRecord;
use crate::core::Core;
use crate::dispatch::Dispatcher;
use crate::shard::Shard;
use crate::{Error, ErrorKind, Result};

/// How far a cleanup has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CleanupProgress {
    /// The table bytes that it has yet to read.
    pub left_bytes: u64,
    /// Those that it began with.
    pub total_bytes: u64,
}

impl CleanupProgress {
    /// The share that is done, from 0 to 1.
    pub fn fraction(&self) -> f64 {
        1.0 - self.left_bytes as f64 / self.total_bytes.max(self.left_bytes).max(1) as f64
    }

    pub(crate) fn of(shard: &Shard) -> Result<Option<Self>> {
        let Some(record) = shard.cleanup() else { return Ok(None) };
        let left = shard.db.levels()?.tables.into_iter().filter(|table| record.lists(table));
        Ok(Some(Self { left_bytes: left.map(|table| table.bytes).sum(), total_bytes: record.tables.bytes }))
    }
}

/// The cleanup of all the shards of a store. It runs by itself, and goes on after a restart.
///
/// It works a table at a time, and takes no step that the disk lacks room for. A shard needs no
/// cleanup to be right: until then it only takes more space, and scans more slowly.
pub struct Cleanup {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    core: Arc<Core>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    paused: bool,
    stopping: bool,
    /// The worker is in a step.
    stepping: bool,
    /// Something has changed since its step began, so it must not rest.
    nudged: bool,
    /// Why the last two steps failed. One may have met only a file that was about to go.
    stall: Option<Error>,
}

impl Cleanup {
    pub(crate) fn start(dispatcher: Arc<Dispatcher>, paused: bool) -> Result<Self> {
        let (core, state) = (dispatcher.core.clone(), Mutex::new(State { paused, ..State::default() }));
        let shared = Arc::new(Shared { core, state, changed: Condvar::new() });
        let own = shared.clone();
        let thread =
            thread::Builder::new().name("cleanup".into()).spawn(move || own.serve(Worker::new(dispatcher)));
        Ok(Self { thread: Mutex::new(Some(thread.at(&shared.core.site.dir)?)), shared })
    }

    /// Of all shards together, or `None` if all are clean.
    pub fn progress(&self) -> Result<Option<CleanupProgress>> {
        let layout = self.shared.core.layout.load_full();
        let each =
            layout.shards()?.iter().map(|shard| CleanupProgress::of(shard)).collect::<Result<Vec<_>>>()?;
        Ok(each.into_iter().flatten().reduce(|sum, own| CleanupProgress {
            left_bytes: sum.left_bytes + own.left_bytes,
            total_bytes: sum.total_bytes + own.total_bytes,
        }))
    }

    /// Why it is not getting on: it is paused, short of space, or has met a fault. Unless it is
    /// paused, it tries again every second.
    pub fn hindrance(&self) -> Option<Error> {
        let state = self.shared.state.lock();
        match state.paused {
            true => Some(Error::new(ErrorKind::Cancelled, "the cleanup is paused")),
            false => state.stall.clone(),
        }
    }

    /// Its progress after each `interval` or step, until every shard is clean or there is a
    /// [hindrance](Self::hindrance).
    pub fn watch(&self, interval: Duration) -> impl Iterator<Item = CleanupProgress> + '_ {
        self.shared.change(|_| {});
        self.observe(interval)
    }

    /// Like [`Self::watch`], but it does not wake the worker, so it can be called again and again.
    pub(crate) fn observe(&self, interval: Duration) -> impl Iterator<Item = CleanupProgress> + '_ {
        let unfinished = || self.progress().ok().flatten().filter(|_| self.hindrance().is_none());
        std::iter::from_fn(move || {
            unfinished()?;
            self.shared.changed.wait_for(&mut self.shared.state.lock(), interval);
            unfinished()
        })
    }

    /// Blocks until every shard is clean, or fails with the [hindrance](Self::hindrance).
    pub fn wait(&self) -> Result<()> {
        while self.progress()?.is_some() {
            self.hindrance().map_or(Ok(()), Err)?;
            self.watch(Duration::from_millis(20)).for_each(drop);
        }
        Ok(())
    }

    /// Stops it until [`Self::resume`] or the next open, and waits for the table that it is at.
    pub fn pause(&self) {
        self.shared.change(|state| state.paused = true);
        self.shared.changed.wait_while(&mut self.shared.state.lock(), |state| state.stepping);
    }

    /// Makes it go on now.
    pub fn resume(&self) {
        self.shared.change(|state| (state.paused, state.stall) = (false, None));
    }

    /// Limits the table bytes that the present cleanups write in a second, on average, or lifts
    /// the limit, until the store closes.
    pub fn set_max_rate(&self, bytes_per_second: Option<u64>) {
        for shard in &self.shared.core.layout.load().shards {
            if let Some(record) = &mut *shard.cleanup.lock() {
                record.bytes_per_second_max = bytes_per_second.map(|rate| rate.max(1));
            }
        }
        self.shared.change(|_| {});
    }

    pub(crate) fn stop(&self) {
        self.shared.change(|state| state.stopping = true);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Cleanup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Cleanup").field(&self.progress()).finish()
    }
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.nudged = true;
        self.changed.notify_all();
    }

    fn serve(&self, mut worker: Worker) {
        let (mut state, mut failures, interval) = (self.state.lock(), 0, self.core.tuning.upkeep_interval);
        loop {
            self.changed.wait_while(&mut state, |state| state.paused && !state.stopping);
            if state.stopping {
                return;
            }
            (state.stepping, state.nudged) = (true, false);
            let step = MutexGuard::unlocked(&mut state, || worker.step());
            if let Ok(Step::SetAside) = step {
                state.stepping = false;
                self.changed.notify_all();
                continue;
            }
            failures = if step.is_err() { failures + 1 } else { 0 };
            let rest = match &step {
                Ok(Step::Done | Step::SetAside) => Duration::ZERO,
                Ok(Step::Rest(rest)) => interval.min(*rest),
                Ok(Step::NothingDue) | Err(_) => interval,
            };
            (state.stepping, state.stall) = (false, step.err().filter(|_| failures > 1));
            if let Some(error) = state.stall.as_ref().filter(|_| failures == 2) {
                tracing::warn!(%error, "the cleanup is stalled");
            }
            self.changed.notify_all();
            self.changed.wait_while_for(&mut state, |state| !state.nudged, rest);
        }
    }
}

/// Has the cleanup rewrite all that `shard` holds now, unless it has a cleanup already.
pub(crate) fn reclaim(core: &Core, shard: &Shard) -> Result<()> {
    if shard.cleanup().is_some() {
        return Ok(());
    }
    shard.flush()?;
    let tables = Inheritance::of(&shard.db.levels()?);
    core.set_cleanup(shard, Some(CleanupRecord { tables, sharers: 1, bytes_per_second_max: None }))
}

/// About the free space that cleaning so many linked `children` of `parent` calls for.
pub(crate) fn space_needed(parent: &Db, children: usize) -> Result<u64> {
    let levels = parent.levels()?;
    let run_bytes = |table| levels.run_of(table).iter().map(|table| table.bytes).sum();
    let largest_table: u64 = levels.tables.iter().map(run_bytes).max().unwrap_or(0);
    // Above the last level, a rewrite in place leaves a tombstone for each foreign record.
    let upper = levels.tables.iter().filter(|table| table.level < levels.last_level());
    let key_bytes: u64 = upper.map(Table::tombstone_bytes).sum();
    let tombstones = (key_bytes * (children as u64 - 1)).min(levels.largest_compaction_bytes());
    Ok(shardsplit_split::space_needed(largest_table + tombstones + parent.memtable_bytes()?, 0))
}
