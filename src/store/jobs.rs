//! Steering the jobs that are under way.

use crate::dispatch::Steer;
use crate::{Cleanup, Job, JobKind, NodeId, Part, Phase, Progress, Result, Store, Strategy};

/// A [`Job`] at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JobStatus {
    /// Its number.
    pub id: u64,
    /// How it makes its children.
    pub strategy: Strategy,
    /// The shards that it replaces.
    pub parents: Vec<Part>,
    /// The shards that it makes, in hash order.
    pub children: Vec<Part>,
    /// How far it had come.
    pub progress: Progress,
    /// In the [`Status`](crate::Status) of a cluster, the phase of each replica that works on it.
    pub replicas: Vec<(NodeId, Phase)>,
}

impl JobStatus {
    /// What it does.
    pub fn kind(&self) -> JobKind {
        JobKind::of(self.parents.len(), self.children.len())
    }
}

impl From<&Job> for JobStatus {
    fn from(job: &Job) -> Self {
        let (parents, children) = (job.parents().into(), job.children().into());
        Self {
            id: job.id(),
            strategy: job.strategy(),
            parents,
            children,
            progress: job.progress(),
            replicas: Vec::new(),
        }
    }
}

/// # Jobs
///
/// Splits and merges run in the background, one at a time, oldest first. Closing the store pauses
/// them, and the next open goes on from what they had recorded.
impl Store {
    /// The unfinished jobs, oldest first.
    pub fn jobs(&self) -> Vec<Job> {
        self.dispatcher().jobs()
    }

    /// Stops `job` where it can go on later, and waits for that. One past its fence ends instead.
    pub fn pause(&self, job: &Job) -> Result<()> {
        self.dispatcher().steer(job, Steer::Pause)
    }

    /// Queues a paused job again.
    pub fn resume(&self, job: &Job) -> Result<()> {
        self.dispatcher().steer(job, Steer::Resume)
    }

    /// Undoes `job`. `Ok` means that the parents serve on and the children are gone. If the job has
    /// passed its fence, this waits for it to end and is [refused](crate::ErrorKind::Refused).
    pub fn cancel(&self, job: &Job) -> Result<()> {
        self.dispatcher().steer(job, Steer::Cancel)
    }

    /// The background work that rids linked children of their siblings' records.
    pub fn cleanup(&self) -> &Cleanup {
        &self.0.cleanup
    }
}
