//! Turning a request for a new layout into a job: its checks, its record and its place in the queue.

use std::sync::Arc;

use parking_lot::Mutex;
use shardsplit_split::{
    Failpoint, JobRecord, Source, Splitter, check_descriptors_to_split, space_needed, space_to_start,
};

use crate::catalog::Catalog;
use crate::core::{Core, in_a_cluster};
use crate::error::invalid;
use crate::shard::Shard;
use crate::{Error, HashRange, Job, JobKind, Part, Result, Strategy};

/// How a job is to be run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Manner {
    pub strategy: Strategy,
    pub bytes_per_second_max: Option<u64>,
    pub verify: bool,
    /// The policy asks for it. Each node of a cluster has one, and they must not all act at once.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    pub only_if_idle: bool,
    /// In a cluster, the children are to go to different nodes.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    pub spread: bool,
}

impl Manner {
    pub fn check(self) -> Result<Self> {
        match self.bytes_per_second_max {
            Some(0) => Err(invalid("the rate limit must be above zero")),
            _ => Ok(self),
        }
    }
}

/// The builder methods of a request that has a `manner`.
macro_rules! manner_options {
    () => {
        /// Limits the table bytes that are copied in a second. What is written meanwhile comes on top.
        pub fn max_rate(mut self, bytes_per_second: u64) -> Self {
            self.manner.bytes_per_second_max = Some(bytes_per_second);
            self
        }

        /// Whether to compare digests of parents and children before the fence. If they differ, the
        /// job is undone.
        pub fn verify(mut self, verify: bool) -> Self {
            self.manner.verify = verify;
            self
        }
    };
}
pub(crate) use manner_options;

/// A change to a job or to the cleanup.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "async"), allow(dead_code))]
pub(crate) enum Steer {
    Pause,
    Resume,
    Cancel,
    MaxRate(Option<u64>),
}

/// Adjacent shards, and the ranges that are to replace them; both in hash order.
pub(crate) struct Order {
    pub parents: Vec<Arc<Shard>>,
    pub children: Vec<HashRange>,
    pub manner: Manner,
}

impl Order {
    /// The free space that it calls for, up to its fence.
    pub fn needed_bytes(&self, core: &Core) -> Result<u64> {
        if self.manner.strategy == Strategy::Copy {
            let copied_bytes = self.parents.iter().map(|parent| core.bytes_of(parent)).sum::<Result<_>>()?;
            return Ok(space_needed(copied_bytes, self.children.len()));
        }
        let dbs: Vec<_> = self.parents.iter().map(|parent| parent.db.clone()).collect();
        space_to_start(&dbs, self.children.len(), self.manner.strategy)
    }

    /// About the free space that the cleanup of linked children calls for.
    pub fn cleanup_bytes(&self) -> Result<u64> {
        crate::cleanup::space_needed(&self.parents[0].db, self.children.len())
    }

    pub fn get_hash_range(&self) -> HashRange {
        HashRange { min: self.children[0].min, max: self.children[self.children.len() - 1].max }
    }

    pub fn sources(&self) -> Vec<Part> {
        self.parents.iter().map(|parent| parent.part()).collect()
    }

    fn is_done_by(&self, job: &Job) -> bool {
        job.parents() == self.sources()
            && job.children().iter().map(|child| &child.hashes).eq(&self.children)
            && job.strategy() == self.manner.strategy
            && job.verifies() >= self.manner.verify
    }
}

pub(crate) struct Dispatcher {
    pub core: Arc<Core>,
    pub splitter: Arc<Splitter>,
    /// Held while a job is recorded and queued, so that no caller sees it half done.
    pub starting: Mutex<()>,
}

impl Dispatcher {
    pub fn new(core: Arc<Core>, splitter: Arc<Splitter>) -> Self {
        Self { core, splitter, starting: Mutex::default() }
    }

    /// Records a job and queues it, or resumes the same one if that is paused.
    pub fn start(&self, mut order: Order) -> Result<Job> {
        let _starting = self.starting.lock();
        // A parent's database may have been reopened since the order was made, and the old one lacks later writes.
        for parent in &mut order.parents {
            if let Ok(current) = self.core.layout.load().shard(parent.origin.id) {
                *parent = current.clone();
            }
        }
        // A failed job may be waiting only to be removed.
        self.splitter.tend();
        if let Some(job) = self.paused_twin(&order)? {
            job.set_max_rate(order.manner.bytes_per_second_max);
            return self.steer(&job, Steer::Resume).map(|()| job);
        }
        // A shard that is in a job is refused for that, whatever else is wrong.
        if self.jobs().iter().all(|job| job.parents().iter().all(|parent| !order.sources().contains(parent)))
        {
            self.check_space(&order)?;
            if self.core.has_replica(order.get_hash_range())? {
                check_descriptors_to_split(order.children.len())?;
            }
        }
        in_a_cluster!(self.core, cluster => return cluster.start_job(&order));
        let add = |catalog: &mut Catalog| catalog.add_job(order.sources(), &order.children, order.manner);
        Ok(self.submit(self.core.catalog.update(add)?, order.parents))
    }

    /// Queues a job that has just been put in the catalog.
    pub fn submit(&self, record: JobRecord, parents: Vec<Arc<Shard>>) -> Job {
        self.core.site.failpoints.pass(Failpoint::JobRecorded);
        self.splitter.submit(record, parents.into_iter().map(|parent| parent as Arc<dyn Source>).collect())
    }

    /// The unfinished jobs, oldest first. Those of a node are the whole cluster's.
    pub fn jobs(&self) -> Vec<Job> {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core.cluster() {
            return cluster.jobs();
        }
        self.splitter.jobs()
    }

    pub fn steer(&self, job: &Job, steer: Steer) -> Result<()> {
        in_a_cluster!(self.core, cluster => return cluster.steer_job(job, steer));
        match steer {
            Steer::Pause => self.splitter.pause(job),
            Steer::Resume => self.splitter.resume(job),
            Steer::Cancel => self.splitter.cancel(job)?,
            Steer::MaxRate(rate) => job.set_max_rate(rate),
        }
        Ok(())
    }

    fn paused_twin(&self, order: &Order) -> Result<Option<Job>> {
        let sources = order.sources();
        for job in self.jobs() {
            if job.children().iter().any(|child| sources.contains(child)) {
                // The shard serves, so this job has only the catalog left to update.
                job.wait()?;
            } else if order.is_done_by(&job) && job.progress().paused {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    fn check_space(&self, order: &Order) -> Result<()> {
        let needed = order.needed_bytes(&self.core)?;
        if needed > self.core.site.free_bytes()? {
            self.core.delete_parents()?;
        }
        let Err(error) = self.core.check_space(order.get_hash_range(), needed) else { return Ok(()) };
        let kind = JobKind::of(order.parents.len(), order.children.len());
        let mut message = format!("the {kind} cannot start: {error}");
        if kind == JobKind::Split && order.manner.strategy == Strategy::Copy {
            let cleanup = order.cleanup_bytes()?.div_ceil(1 << 20);
            message += &format!(
                ". Or use the `link` strategy: it starts with almost no space, and its cleanup needs about {cleanup} MiB"
            );
        }
        Err(Error::new(error.kind(), message))
    }
}
