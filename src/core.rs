//! What the callers, the splitter and the janitor share, and how a split changes it.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use shardsplit_split::{Failpoint, Heir, Host, JobRecord, Site, Source, check_free_bytes};
use shardsplit_storage::{Db, Note};

use crate::catalog::{CatalogFile, CleanupRecord, ShardRecord};
use crate::layout::{Layout, index_of};
use crate::lock::DirLock;
use crate::shard::{Commons, Operation, Shard};
use crate::{Error, ErrorKind, HashRange, Result, ShardId, Tuning, parallel};

/// Does `action` if the store is a node of a cluster, and fails if that node is not running.
macro_rules! in_a_cluster {
    ($core:expr, $cluster:ident => $action:expr) => {
        #[cfg(feature = "cluster")]
        if let Some($cluster) = $core.cluster()? {
            $action;
        }
    };
}
pub(crate) use in_a_cluster;

pub(crate) struct Core {
    pub site: Arc<Site>,
    /// It changes only when an empty store joins a cluster.
    pub store_id: AtomicU64,
    pub tuning: Tuning,
    pub commons: Arc<Commons>,
    pub layout: ArcSwap<Layout>,
    pub catalog: CatalogFile,
    /// Held to trim logs, and by whatever needs them to stay: a backup, a check, or setting a pin.
    pub trimming: Mutex<()>,
    /// Replaced databases, until their last reader is gone. The flag says that the catalog no longer needs one.
    pub parents: Mutex<Vec<(ShardId, Arc<Db>, bool)>>,
    /// Closed databases whose files have yet to go.
    pub doomed: Mutex<Vec<PathBuf>>,
    /// Parents that other replicas may still need, to learn of the fence.
    pub fenced: Mutex<Vec<Arc<Shard>>>,
    #[cfg(feature = "cluster")]
    pub cluster: arc_swap::ArcSwapOption<crate::cluster::Cluster>,
    pub lock: Weak<DirLock>,
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the store is closed")
}

pub(crate) fn offline() -> Error {
    let message = "the store is a node of a cluster, and that node is not running; start it with `serve`";
    Error::new(ErrorKind::Unavailable, message)
}

/// Logs are trimmed by the segment, so each shard needs several within its share of the retention.
fn choose_segment_bytes_max(retention_bytes: u64, shard_count: usize, tuning: &Tuning) -> u64 {
    const SEGMENTS_PER_SHARE: u64 = 8;
    /// A roll costs several syncs, so a segment is smaller only if the whole retention requires it.
    const EFFICIENT_SEGMENT_BYTES: u64 = 1 << 20;
    let lower_limit = match retention_bytes {
        // No event is to be kept, so smaller segments would gain nothing.
        0 => EFFICIENT_SEGMENT_BYTES,
        _ => (retention_bytes / SEGMENTS_PER_SHARE).min(EFFICIENT_SEGMENT_BYTES),
    };
    let share = retention_bytes / shard_count as u64 / SEGMENTS_PER_SHARE;
    share.max(lower_limit).clamp(tuning.segment_bytes_min, tuning.segment_bytes_max)
}

impl Core {
    pub fn store_id(&self) -> u64 {
        self.store_id.load(SeqCst)
    }

    /// `None` if the store stands alone.
    #[cfg(feature = "cluster")]
    #[inline]
    pub fn cluster(&self) -> Result<Option<Arc<crate::cluster::Cluster>>> {
        self.commons.is_replicated().then(|| self.cluster.load_full().ok_or_else(offline)).transpose()
    }

    /// Returns once the layout has the children of every job that has ended. That of a store that
    /// stands alone always does.
    pub fn catch_up(&self) -> Result<()> {
        in_a_cluster!(self, cluster => cluster.catch_up_with_layout_blocking()?);
        Ok(())
    }

    /// The size of `shard`, even if its records are on other nodes.
    pub fn bytes_of(&self, shard: &Shard) -> Result<u64> {
        in_a_cluster!(self, cluster => if shard.db.is_blank() {
            return Ok(cluster.reported_bytes(shard.origin.id).unwrap_or(0));
        });
        Ok(shard.db.own_bytes()?)
    }

    /// The free bytes that a job on `_hashes` can count on, even if their records are on other nodes.
    pub fn get_free_bytes(&self, _hashes: HashRange) -> Result<u64> {
        in_a_cluster!(self, cluster => return cluster.get_free_bytes(_hashes));
        self.site.free_bytes()
    }

    /// Refuses unless a job on `hashes` has `needed_bytes` of free space.
    pub fn check_space(&self, hashes: HashRange, needed_bytes: u64) -> Result<()> {
        let free_bytes = self.get_free_bytes(hashes)?;
        match self.commons.is_replicated() {
            true => check_free_bytes(needed_bytes, free_bytes, "a node with a replica"),
            false => check_free_bytes(needed_bytes, free_bytes, self.site.dir.display()),
        }
    }

    /// Whether this process has a replica of all of `_hashes`.
    pub fn has_replica(&self, _hashes: HashRange) -> Result<bool> {
        in_a_cluster!(self, cluster => return Ok(cluster.holds(_hashes)));
        Ok(true)
    }

    /// Refuses new data for a shard that a full node holds.
    #[inline]
    pub fn check_room(&self, _operation: &Operation) -> Result<()> {
        in_a_cluster!(self, cluster => cluster.check_room(_operation)?);
        Ok(())
    }

    /// Rewrites the tables of this node's shards.
    pub fn compact(&self) -> Result<()> {
        let compact = |shard: &Arc<Shard>| shard.flush().and_then(|()| Ok(shard.db.compact()?));
        parallel::map(self.layout.load_full().shards()?, compact).map(drop)
    }

    /// Whether the writes to `shard` are resolved here.
    pub fn leads(&self, _shard: &Shard) -> bool {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.cluster() {
            return cluster.leader_of(_shard.origin.id) == Some(cluster.id);
        }
        !self.commons.is_replicated()
    }

    /// Puts `new` shards, which are held, in the place of `old` ones with the same hashes. They take
    /// the waiting writes before any later one, and commit none until reads go to them.
    pub fn reroute(&self, old: &[Arc<Shard>], new: &Arc<[Arc<Shard>]>, also: impl Fn(&mut Layout)) {
        let notices: Vec<_> = old.iter().map(|shard| shard.forward_to(new)).collect();
        self.change_layout(|layout| {
            layout.replace(old.len(), new);
            also(layout);
        });
        new.iter().for_each(|shard| shard.release());
        notices.into_iter().for_each(|notices| notices.deliver());
    }

    /// A closed store stays closed.
    pub fn change_layout(&self, change: impl Fn(&mut Layout)) {
        self.layout.rcu(|layout| {
            let mut layout = Layout::clone(layout);
            if !layout.shards.is_empty() {
                change(&mut layout);
            }
            layout
        });
    }

    /// Divides the descriptors among the shards, for the databases opened from now on, and the
    /// retention among their logs.
    pub fn share_budgets(&self) -> Result<()> {
        let catalog = self.catalog.read()?;
        self.site.engine.expect_shards(catalog.shards.len());
        let segment_bytes_max =
            choose_segment_bytes_max(catalog.retention_bytes, catalog.shards.len(), &self.tuning);
        let mut log_options = self.site.log_options.lock();
        log_options.segment_bytes_max = segment_bytes_max;
        for shard in &self.layout.load_full().shards {
            shard.origin.log.set_segment_bytes_max(segment_bytes_max);
        }
        Ok(())
    }

    /// Durably starts or ends the cleanup of `shard`.
    pub fn set_cleanup(&self, shard: &Shard, cleanup: Option<CleanupRecord>) -> Result<()> {
        self.catalog.edit(|catalog| {
            let listed =
                catalog.shards.iter_mut().filter(|listed| listed.db_path(&self.site) == shard.db.path());
            listed.for_each(|listed| listed.cleanup = cleanup);
        })?;
        *shard.cleanup.lock() = cleanup;
        if cleanup.is_none() {
            shard.db.mark_clean();
        }
        Ok(())
    }

    /// Closes and deletes the retired parents that nothing reads any more.
    pub fn delete_parents(&self) -> Result<()> {
        let unused = |(_, db, retired): &mut (_, Arc<Db>, bool)| *retired && Arc::strong_count(db) == 1;
        let parents: Vec<_> = self.parents.lock().extract_if(.., unused).collect();
        let mut doomed = self.doomed.lock();
        doomed.extend(parents.into_iter().map(|(_, db, _)| db.path().to_owned()));
        while let Some(path) = doomed.last() {
            Site::remove(path)?;
            doomed.pop();
            self.site.failpoints.pass(Failpoint::ParentDeleted);
        }
        Ok(())
    }
}

impl Host for Core {
    fn save_job(&self, job: &JobRecord) -> Result<()> {
        self.catalog.edit(|catalog| {
            catalog
                .jobs
                .iter_mut()
                .filter(|listed| listed.id == job.id)
                .for_each(|listed| listed.clone_from(job));
        })
    }

    fn forget_job(&self, job: &JobRecord) -> Result<()> {
        self.catalog.edit(|catalog| {
            catalog.jobs.retain(|listed| listed.id != job.id);
        })
    }

    fn is_replicated(&self) -> bool {
        self.commons.is_replicated()
    }

    fn bequest(&self, _job: &JobRecord) -> Result<Vec<Note>> {
        #[cfg(feature = "cluster")]
        if self.is_replicated() {
            return crate::cluster::bequest(&self.layout.load(), _job);
        }
        Ok(Vec::new())
    }

    fn hand_over(&self, job: &JobRecord, heirs: &[Heir], ends: &[u64]) {
        let lock = self.lock.upgrade().expect("the parents hold the lock");
        let child = |(record, heir): (_, &Heir)| {
            Shard::held(record, heir.log.clone(), heir.db.clone(), self.commons.clone(), lock.clone())
        };
        let children: Arc<[_]> =
            ShardRecord::children_of(job, ends).into_iter().zip(heirs).map(child).collect();
        let before = self.layout.load_full();
        let parents = &before.shards[index_of(&before.shards, children[0].hashes.min)..][..ends.len()];

        Db::bequeath_cache(parents.iter().map(|parent| &*parent.db), children.iter().map(|child| &*child.db));
        if self.is_replicated() {
            self.fenced.lock().extend_from_slice(parents);
        }
        self.reroute(parents, &children, |layout| {
            layout.histories.extend(parents.iter().map(|parent| parent.origin.clone()));
        });
        self.site.failpoints.pass(Failpoint::Rerouted);

        for (parent, &end) in parents.iter().zip(ends) {
            parent.origin.end.get_or_init(|| end);
            self.parents.lock().push((parent.origin.id, parent.db.clone(), false));
        }
        self.commons.announce_layout();
    }

    fn await_service(&self, _heirs: &[Heir]) {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.cluster() {
            crate::cluster::await_service(&self.commons, _heirs, cluster.get_failover_time_max());
        }
    }

    fn may_retire(&self, job: &JobRecord) -> bool {
        self.fenced.lock().iter().all(|parent| !job.sources.contains(&parent.part()))
    }

    fn retire(&self, job: &JobRecord, ends: &[u64]) -> Result<()> {
        let is_source = |id| job.sources.iter().any(|source| source.id == id);
        self.catalog.edit(|catalog| {
            let histories = catalog.end_job(job, ends);
            catalog.histories.extend(histories);
        })?;
        self.parents.lock().iter_mut().for_each(|(id, _, retired)| *retired |= is_source(*id));
        for history in self.layout.load().histories.iter().filter(|history| is_source(history.id)) {
            if let Err(error) = history.log.seal_and_shrink() {
                tracing::warn!(shard = history.id, %error, "cannot seal a retired log");
            }
        }
        self.share_budgets()
    }
}
