//! The steps of a cleanup.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardsplit_split::Failpoint;
use shardsplit_storage::{Rewrite, Table};

use super::order::{self, Backlog, Next, Sweep};
use crate::dispatch::Dispatcher;
use crate::error::refused;
use crate::shard::Shard;
use crate::{Error, Result, ShardId};

/// From this on, a store has callers to give way to.
const BUSY_REQUESTS_PER_SECOND: f64 = 100.0;

const CONTENDED_REST: Duration = Duration::from_millis(50);

pub(super) struct Worker {
    dispatcher: Arc<Dispatcher>,
    sweeps: HashMap<ShardId, Sweep>,
    /// Shards that wait until the others can get no further, and why.
    failed: HashMap<ShardId, Error>,
    /// When the last rewrite began, and the bytes that it wrote.
    last_rewrite: (Instant, u64),
}

pub(super) enum Step {
    Done,
    /// One shard is set aside. Its error comes once the others can get no further.
    SetAside,
    /// The rate limit calls for this long a rest, or RocksDB has the table.
    Rest(Duration),
    NothingDue,
}

impl Worker {
    pub fn new(dispatcher: Arc<Dispatcher>) -> Self {
        Self { dispatcher, sweeps: HashMap::new(), failed: HashMap::new(), last_rewrite: (Instant::now(), 0) }
    }

    /// Rewrites one table, or ends one shard's cleanup.
    pub fn step(&mut self) -> Result<Step> {
        let core = self.dispatcher.core.clone();
        let (shards, backlogs) = self.backlogs()?;
        if shards.is_empty() {
            self.failed.clear();
            return Ok(Step::NothingDue);
        }
        // A retired parent holds every shared file.
        core.delete_parents()?;
        let free_bytes = core.site.free_bytes()?;
        let next = order::next(&backlogs, free_bytes);
        let is_clean = |backlog: &Backlog| {
            !backlog.waits
                && backlog.is_rewritten()
                && (matches!(next, Next::Needs(_)) || backlog.due().next().is_none())
        };
        if let Some(clean) = backlogs.iter().position(is_clean) {
            core.site.failpoints.reach(Failpoint::ShardCleaned)?;
            self.sweeps.remove(&shards[clean].origin.id);
            return core.set_cleanup(&shards[clean], None).map(|()| Step::Done);
        }
        let Next::Rewrite(index, table, how) = next else {
            // The shards that were set aside get another try.
            return match (self.failed.drain().next(), next) {
                (Some((_, error)), _) => Err(error),
                (None, Next::Needs(bytes)) => {
                    let (needed, free) = (bytes.div_ceil(1 << 20), free_bytes >> 20);
                    Err(refused(format!(
                        "the cleanup needs {needed} MiB of free space to go on, and there is {free} MiB"
                    )))
                }
                (None, _) => Ok(Step::NothingDue),
            };
        };
        let (shard, backlog, (began, bytes)) = (&shards[index], &backlogs[index], self.last_rewrite);
        let allowed = |rate: u64| Duration::from_secs_f64((bytes as f64 / rate as f64).min(1e9));
        if let Some(rest) =
            backlog.record.bytes_per_second_max.and_then(|rate| allowed(rate).checked_sub(began.elapsed()))
        {
            return Ok(Step::Rest(rest));
        }
        self.rewrite(shard, backlog, table, how).or_else(|error| {
            self.failed.insert(shard.origin.id, error);
            Ok(Step::SetAside)
        })
    }

    /// Of the shards with a cleanup. Those that a running job is about to replace or publish wait.
    fn backlogs(&mut self) -> Result<(Vec<Arc<Shard>>, Vec<Backlog>)> {
        let layout = self.dispatcher.core.layout.load_full();
        let jobs = self.dispatcher.splitter.jobs();
        let running = jobs.iter().filter(|job| !job.progress().paused);
        let in_jobs: HashSet<_> =
            running.flat_map(|job| job.parents().iter().chain(job.children())).map(|part| part.id).collect();
        self.sweeps.retain(|id, _| layout.shard(*id).is_ok());
        let (mut shards, mut backlogs) = (Vec::new(), Vec::new());
        for shard in &layout.shards {
            let id = shard.origin.id;
            if let Some(record) = shard.cleanup() {
                let waits = in_jobs.contains(&id) || self.failed.contains_key(&id);
                let backlog = Backlog::new(record, shard.db.levels()?, self.sweeps.get(&id).copied(), waits);
                self.sweeps.insert(id, backlog.sweep);
                shards.push(shard.clone());
                backlogs.push(backlog);
            }
        }
        Ok((shards, backlogs))
    }

    fn rewrite(&mut self, shard: &Shard, backlog: &Backlog, table: &Table, how: Rewrite) -> Result<Step> {
        let (core, began) = (&self.dispatcher.core, Instant::now());
        let requests = |shard: &Arc<Shard>| shard.traffic.rates().keyed() + shard.traffic.rates().spanning;
        let is_busy = core.layout.load().shards.iter().map(requests).sum::<f64>() >= BUSY_REQUESTS_PER_SECOND;
        if !shard.db.rewrite(table, how, is_busy)? {
            return Ok(Step::Rest(CONTENDED_REST));
        }
        let levels = shard.db.levels()?;
        if let (Rewrite::InPlace, Some(sweep)) = (how, self.sweeps.get_mut(&shard.origin.id)) {
            sweep.include(&levels);
        }
        let first_new = backlog.levels.next_number();
        let written = levels.tables.iter().filter(|table| table.number >= first_new);
        self.last_rewrite = (began, written.map(|table| table.bytes).sum());
        core.site.failpoints.reach(Failpoint::TableRewritten).map(|()| Step::Done)
    }
}
