//! The store's handle. Its methods are spread over this folder, by topic.

mod jobs;
mod merge;
mod partition;
#[cfg(feature = "cluster")]
pub(crate) mod placement;
pub(crate) mod read;
mod reshard;
mod split;
pub(crate) mod status;
pub(crate) mod write;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, mem};

use parking_lot::Mutex;

pub use self::jobs::JobStatus;
pub use self::merge::Merge;
pub use self::partition::{Partition, Snapshot};
pub use self::read::Scan;
pub use self::reshard::{Reshard, ReshardPlan, ReshardStep};
pub use self::split::{Balance, PlannedChild, Split, SplitPlan};
pub use self::status::{
    LogHolder, NodeId, NodeStatus, OfflineNode, Placement, ReplicaStatus, ShardStatus, Status, Verification,
};
use crate::core::Core;
use crate::dispatch::Dispatcher;
use crate::janitor::{self, Janitor};
use crate::policy::Steward;
use crate::{
    AsKey, Builder, Cleanup, Part, Result, ShardId, log_sync, parallel, reopen, telemetry, tombstones,
};

/// An open store. Clones are cheap and share it; dropping the last one closes it.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    core: Arc<Core>,
    dispatcher: Arc<Dispatcher>,
    steward: Arc<Steward>,
    cleanup: Cleanup,
    /// None once the store is closed.
    janitors: Mutex<Vec<Janitor>>,
}

impl Store {
    /// Opens the store in `dir` with the default options, or creates one with a single shard.
    pub fn open(dir: impl Into<PathBuf>) -> Result<Self> {
        Self::builder(dir).open()
    }

    /// Options for opening the store in `dir`.
    pub fn builder(dir: impl Into<PathBuf>) -> Builder {
        Builder::new(dir.into())
    }

    pub(crate) fn start(dispatcher: Dispatcher, cleanup_paused: bool, follows_policy: bool) -> Result<Self> {
        let (core, dispatcher) = (dispatcher.core.clone(), Arc::new(dispatcher));
        let (steward, own) = (Arc::new(Steward::new(dispatcher.clone())), dispatcher.clone());
        let round_index = Cell::new(0);
        let mut janitors = vec![Janitor::start("janitor", &core, move || {
            own.splitter.tend();
            round_index.update(|index| (index + 1) % reopen::UPKEEP_INTERVALS_PER_ATTEMPT);
            if round_index.get() == 0
                && let Err(error) = reopen::reopen_failed_databases(&own)
            {
                tracing::warn!(%error, "cannot reopen a failed database");
            }
            janitor::tidy(&own.core);
            if let Err(error) = telemetry::sample(&own.core, &own.splitter.jobs()) {
                tracing::warn!(%error, "cannot sample the metrics");
            }
        })?];
        let (sync_core, sync_interval) = (core.clone(), log_sync::get_interval(&core.tuning));
        let sync_logs = move || log_sync::sync_logs(&sync_core);
        janitors.push(Janitor::start_at_fixed_rate("log-sync", &core, sync_interval, sync_logs)?);
        let tombstone_core = core.clone();
        janitors
            .push(Janitor::start("tombstones", &core, move || tombstones::compact_runs(&tombstone_core))?);
        // Its surveys must not hold up the trimming of logs.
        if follows_policy {
            let own = steward.clone();
            janitors.push(Janitor::start("policy", &core, move || own.tick())?);
        }
        let cleanup = Cleanup::start(dispatcher.clone(), cleanup_paused)?;
        let store =
            Self(Arc::new(Inner { core, dispatcher, steward, cleanup, janitors: Mutex::new(janitors) }));
        store.dispatcher().splitter.start().map(|()| store)
    }

    /// Its directory.
    pub fn dir(&self) -> &Path {
        &self.core().site.dir
    }

    /// The shards that serve now, in hash order.
    pub fn shards(&self) -> Result<Vec<Part>> {
        let layout = self.core().layout.load();
        let shards = layout.shards()?.iter().map(|shard| shard.part());
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core().cluster() {
            return Ok(cluster.list_current_shards(shards));
        }
        Ok(shards.collect())
    }

    /// Those whose records are in this process. Only in a cluster are they fewer than all.
    pub fn local_shards(&self) -> Result<Vec<Part>> {
        let layout = self.core().layout.load();
        Ok(layout.shards()?.iter().filter(|shard| !shard.db.is_blank()).map(|shard| shard.part()).collect())
    }

    /// The shard that owns `key` now.
    pub fn shard_for(&self, key: impl AsKey) -> Result<ShardId> {
        Ok(self.core().layout.load().owner_of(key.as_key().hash())?.origin.id)
    }

    /// Rewrites every shard's tables, so that no overwritten or deleted record takes space.
    pub fn compact(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core().cluster() {
            return cluster.compact();
        }
        self.core().compact()
    }

    /// Pauses the jobs and the cleanup, makes every write durable, and reports the errors that dropping cannot.
    ///
    /// Calls through other clones then fail as [`Unavailable`](crate::ErrorKind::Unavailable). Scans
    /// and snapshots keep working, and keep the directory locked until they are dropped.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.dispatcher
    }

    pub(crate) fn steward(&self) -> &Arc<Steward> {
        &self.0.steward
    }
}

impl Inner {
    fn close(&self) -> Result<()> {
        let mut running = self.janitors.lock();
        if mem::take(&mut *running).is_empty() {
            return Ok(());
        }
        self.cleanup.stop();
        let paused_jobs = self.dispatcher.splitter.stop();
        let core = &self.core;
        log_sync::sync_logs(core);
        janitor::tidy(core);

        let _trimming = core.trimming.lock();
        drop(paused_jobs);
        let layout = core.layout.swap(Arc::default());
        let closed = parallel::map(&layout.shards, |shard| shard.close());
        core.commons.announce_layout();
        let _no_helpers = core.commons.helping.write();
        drop(layout);
        core.parents.lock().clear();
        core.fenced.lock().clear();
        core.catalog.close();
        closed.map(drop)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!(%error, "cannot close the store cleanly");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Store").field(&self.dir()).finish()
    }
}
