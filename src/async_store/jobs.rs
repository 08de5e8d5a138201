//! Splits, merges and reshards.

use std::time::Duration;

use futures_util::{Stream, stream};

use super::request::{JobState, Start, Steer};
use super::{AsyncStore, either};
use crate::{
    Error, ErrorKind, JobKind, JobStatus, Merge, Part, Progress, Report, Reshard, ReshardPlan, Result, Split,
    SplitPlan, Strategy,
};

/// One look at a job or a cleanup waits this long at most, so that a caller who has left frees its thread.
pub(super) const PATIENCE: Duration = Duration::from_millis(250);

/// # Jobs
///
/// Each does what the [`Store`](crate::Store)'s method of the same name does.
impl AsyncStore {
    /// Splits a shard, and waits until its children are durable.
    pub async fn split(&self, split: impl Into<Split>) -> Result<Report> {
        self.start_split(split).await?.wait().await
    }

    /// Records a split and queues it.
    pub async fn start_split(&self, split: impl Into<Split>) -> Result<AsyncJob> {
        self.start(Start::Split(split.into())).await?.ok_or_else(not_started)
    }

    /// Says what splitting a shard would give and need.
    pub async fn plan_split(&self, split: impl Into<Split>) -> Result<SplitPlan> {
        let split = split.into();
        either!(self, backend => backend.plan_split(split).await)
    }

    /// Merges adjacent shards, and waits until the new one is durable.
    pub async fn merge(&self, merge: impl Into<Merge>) -> Result<Report> {
        self.start_merge(merge).await?.wait().await
    }

    /// Records a merge and queues it.
    pub async fn start_merge(&self, merge: impl Into<Merge>) -> Result<AsyncJob> {
        self.start(Start::Merge(merge.into())).await?.ok_or_else(not_started)
    }

    /// Reaches so many shards of one width. Dropping the future ends that after the step under way.
    pub async fn reshard(&self, reshard: impl Into<Reshard>) -> Result<Vec<Report>> {
        let (reshard, mut reports) = (reshard.into(), Vec::new());
        self.check_reshard(reshard).await?;
        while let Some(job) = self.start_reshard_step(reshard).await? {
            reports.push(job.wait().await?);
        }
        Ok(reports)
    }

    /// Refuses a reshard if the disk lacks room for one of its steps.
    pub async fn check_reshard(&self, reshard: impl Into<Reshard>) -> Result<()> {
        let reshard = reshard.into();
        either!(self, backend => backend.check_reshard(reshard).await)
    }

    /// Starts the next job of a reshard, or resumes it. `None` if the store has that layout.
    pub async fn start_reshard_step(&self, reshard: impl Into<Reshard>) -> Result<Option<AsyncJob>> {
        self.start(Start::ReshardStep(reshard.into())).await
    }

    /// Says which jobs a reshard would run.
    pub async fn plan_reshard(&self, reshard: impl Into<Reshard>) -> Result<ReshardPlan> {
        let reshard = reshard.into();
        either!(self, backend => backend.plan_reshard(reshard).await)
    }

    /// Starts the job that the shards' sizes call for, with no hold time or cooldown.
    pub async fn apply_policy(&self) -> Result<Option<AsyncJob>> {
        self.start(Start::Policy).await
    }

    /// The unfinished jobs, oldest first.
    pub async fn jobs(&self) -> Result<Vec<AsyncJob>> {
        let jobs = either!(self, backend => backend.jobs().await)?;
        Ok(jobs.into_iter().map(|first| AsyncJob { store: self.clone(), first }).collect())
    }

    /// Stops `job` where it can go on later, and waits for that. One past its fence ends instead.
    pub async fn pause(&self, job: &AsyncJob) -> Result<()> {
        job.steer(Steer::Pause).await
    }

    /// Queues a paused job again.
    pub async fn resume(&self, job: &AsyncJob) -> Result<()> {
        job.steer(Steer::Resume).await
    }

    /// Undoes `job`, unless it has passed its fence.
    pub async fn cancel(&self, job: &AsyncJob) -> Result<()> {
        job.steer(Steer::Cancel).await
    }

    async fn start(&self, start: Start) -> Result<Option<AsyncJob>> {
        let job = either!(self, backend => backend.start_job(start).await)?;
        Ok(job.map(|first| AsyncJob { store: self.clone(), first }))
    }
}

fn not_started() -> Error {
    Error::new(ErrorKind::Io, "the server's answer names no job")
}

/// A handle on a split or a merge: see [`Job`](crate::Job). Dropping it does not stop the job.
#[derive(Clone, Debug)]
pub struct AsyncJob {
    store: AsyncStore,
    /// Its progress is stale.
    first: JobStatus,
}

impl AsyncJob {
    /// Its number.
    pub fn id(&self) -> u64 {
        self.first.id
    }

    /// What it does.
    pub fn kind(&self) -> JobKind {
        self.first.kind()
    }

    /// How it makes its children.
    pub fn strategy(&self) -> Strategy {
        self.first.strategy
    }

    /// The shards that it replaces.
    pub fn parents(&self) -> &[Part] {
        &self.first.parents
    }

    /// The shards that it makes, in hash order.
    pub fn children(&self) -> &[Part] {
        &self.first.children
    }

    /// How far it is now.
    pub async fn progress(&self) -> Result<Progress> {
        Ok(self.state(Duration::ZERO).await?.status.progress)
    }

    /// Its progress after each `interval`, or sooner, until it ends or is paused.
    pub fn watch(&self, interval: Duration) -> impl Stream<Item = Result<Progress>> + Unpin + '_ {
        Box::pin(stream::try_unfold((), move |()| async move {
            let JobState { status, outcome } = self.state(interval.min(PATIENCE)).await?;
            Ok(outcome.is_none().then_some((status.progress, ())))
        }))
    }

    /// Waits until it ends or is paused. `Ok` means that the children serve and are durable.
    pub async fn wait(&self) -> Result<Report> {
        loop {
            if let Some(outcome) = self.state(PATIENCE).await?.outcome {
                return outcome;
            }
        }
    }

    /// Limits its copy to so many table bytes a second, or lifts the limit, from now on.
    pub async fn set_max_rate(&self, bytes_per_second: Option<u64>) -> Result<()> {
        self.steer(Steer::MaxRate(bytes_per_second)).await
    }

    async fn state(&self, patience: Duration) -> Result<JobState> {
        either!(self.store, backend => backend.watch_job(self.id(), patience).await)
    }

    async fn steer(&self, steer: Steer) -> Result<()> {
        either!(self.store, backend => backend.steer_job(self.id(), steer).await)
    }
}
