//! Requests for jobs, their plans, and how they are getting on.

use std::time::{Duration, Instant};

use super::own::job_state::{Outcome, Report as OwnReport};
use super::own::split::Balance as OwnBalance;
use super::own::start_job_request::Job as OwnStart;
use super::own::steer::Change;
use super::{all, count, own, required};
use crate::async_store::request::{CleanupState, JobState, Start, Steer};
use crate::dispatch::Manner;
use crate::telemetry::PHASES;
use crate::{
    Balance, Error, JobStatus, Merge, PlannedChild, Progress, Report, Reshard, ReshardPlan, ReshardStep,
    Result, Split, SplitPlan, Strategy,
};

const PATIENCE_MAX: Duration = Duration::from_secs(1);

fn strategy(link: bool) -> Strategy {
    if link { Strategy::Link } else { Strategy::Copy }
}

pub fn send_manner(
    Manner { strategy, bytes_per_second_max, verify, spread, .. }: Manner,
) -> Option<own::Manner> {
    Some(own::Manner { link: strategy == Strategy::Link, bytes_per_second_max, verify, spread })
}

pub fn take_manner(manner: Option<own::Manner>) -> Manner {
    let own::Manner { link, bytes_per_second_max, verify, spread } = manner.unwrap_or_default();
    Manner { strategy: strategy(link), bytes_per_second_max, verify, spread, only_if_idle: false }
}

fn take_copying_manner(manner: Option<own::Manner>) -> Result<Manner> {
    let manner = Some(take_manner(manner)).filter(|manner| manner.strategy == Strategy::Copy);
    required(manner, "manner: only a split can link")
}

impl From<Split> for own::Split {
    fn from(Split { shard, points, parts, balance, manner }: Split) -> Self {
        let balance = match balance {
            None => OwnBalance::Width,
            Some(Balance::Bytes) => OwnBalance::Bytes,
            Some(Balance::Load) => OwnBalance::Load,
        };
        let parts = parts.map(|parts| parts as u64);
        Self { shard, points, parts, balance: balance.into(), manner: send_manner(manner) }
    }
}

impl TryFrom<own::Split> for Split {
    type Error = Error;

    fn try_from(own::Split { shard, points, parts, balance, manner }: own::Split) -> Result<Self> {
        let balance = match required(balance.try_into().ok(), "balance")? {
            OwnBalance::Width => None,
            OwnBalance::Bytes => Some(Balance::Bytes),
            OwnBalance::Load => Some(Balance::Load),
        };
        Ok(Self { shard, points, parts: parts.map(count), balance, manner: take_manner(manner) })
    }
}

impl From<Reshard> for own::Reshard {
    fn from(Reshard { shards, manner }: Reshard) -> Self {
        Self { shards: shards as u64, manner: send_manner(manner) }
    }
}

impl TryFrom<own::Reshard> for Reshard {
    type Error = Error;

    fn try_from(own::Reshard { shards, manner }: own::Reshard) -> Result<Self> {
        Ok(Self { shards: count(shards), manner: take_copying_manner(manner)? })
    }
}

impl From<Start> for own::StartJobRequest {
    fn from(start: Start) -> Self {
        let job = Some(match start {
            Start::Split(split) => OwnStart::Split(split.into()),
            Start::Merge(Merge { shards, manner }) => {
                OwnStart::Merge(own::Merge { shards, manner: send_manner(manner) })
            }
            Start::ReshardStep(reshard) => OwnStart::ReshardStep(reshard.into()),
            Start::Policy => OwnStart::ByPolicy(()),
        });
        Self { job }
    }
}

impl TryFrom<own::StartJobRequest> for Start {
    type Error = Error;

    fn try_from(request: own::StartJobRequest) -> Result<Self> {
        Ok(match required(request.job, "job")? {
            OwnStart::Split(split) => Self::Split(split.try_into()?),
            OwnStart::Merge(own::Merge { shards, manner }) => {
                Self::Merge(Merge { shards, manner: take_copying_manner(manner)? })
            }
            OwnStart::ReshardStep(reshard) => Self::ReshardStep(reshard.try_into()?),
            OwnStart::ByPolicy(()) => Self::Policy,
        })
    }
}

impl From<SplitPlan> for own::SplitPlan {
    fn from(SplitPlan { children, needed_bytes, cleanup_bytes, free_bytes }: SplitPlan) -> Self {
        let child = |PlannedChild { hashes, records, bytes }| own::split_plan::Child {
            hashes: Some(hashes),
            records,
            bytes,
        };
        Self { children: children.into_iter().map(child).collect(), needed_bytes, cleanup_bytes, free_bytes }
    }
}

impl From<own::SplitPlan> for SplitPlan {
    fn from(own::SplitPlan { children, needed_bytes, cleanup_bytes, free_bytes }: own::SplitPlan) -> Self {
        let child = |own::split_plan::Child { hashes, records, bytes }| PlannedChild {
            hashes: hashes.unwrap_or_default(),
            records,
            bytes,
        };
        Self { children: children.into_iter().map(child).collect(), needed_bytes, cleanup_bytes, free_bytes }
    }
}

same_fields!(ReshardStep, own::reshard_plan::Step: parents, children, bytes, needed_bytes);

impl From<ReshardPlan> for own::ReshardPlan {
    fn from(plan: ReshardPlan) -> Self {
        Self { steps: all(plan.steps), free_bytes: plan.free_bytes }
    }
}

impl From<own::ReshardPlan> for ReshardPlan {
    fn from(plan: own::ReshardPlan) -> Self {
        Self { steps: all(plan.steps), free_bytes: plan.free_bytes }
    }
}

impl From<JobStatus> for own::Job {
    fn from(JobStatus { id, strategy, parents, children, progress, replicas }: JobStatus) -> Self {
        let Progress { phase, paused, copied_bytes, total_bytes, lag_bytes, .. } = progress;
        let number = |phase| PHASES.partition_point(|earlier| *earlier < phase) as i32;
        let replicas = replicas.into_iter().map(|(node, phase)| (node, number(phase))).collect();
        let (link, phase) = (strategy == Strategy::Link, number(phase));
        Self { id, link, parents, children, phase, paused, copied_bytes, total_bytes, lag_bytes, replicas }
    }
}

impl From<own::Job> for JobStatus {
    fn from(job: own::Job) -> Self {
        let mut progress = Progress::default();
        (progress.phase, progress.paused) = (PHASES[job.phase() as usize], job.paused);
        (progress.copied_bytes, progress.total_bytes) = (job.copied_bytes, job.total_bytes);
        progress.lag_bytes = job.lag_bytes;
        let replica = |(node, phase): (&u64, &i32)| Some((*node, *PHASES.get(*phase as usize)?));
        let mut replicas: Vec<_> = job.replicas.iter().filter_map(replica).collect();
        replicas.sort();
        Self {
            replicas,
            id: job.id,
            strategy: strategy(job.link),
            parents: job.parents,
            children: job.children,
            progress,
        }
    }
}

impl From<JobState> for own::JobState {
    fn from(JobState { status, outcome }: JobState) -> Self {
        let done = |Report { verified_records, timeline, .. }| {
            let since_start = |point: Instant| (point - timeline.started).as_nanos() as u64;
            let [copied_ns, slowed_ns, held_ns, released_ns, retired_ns] =
                [timeline.copied, timeline.slowed, timeline.held, timeline.released, timeline.retired]
                    .map(since_start);
            Outcome::Done(OwnReport {
                verified_records,
                copied_ns,
                slowed_ns,
                held_ns,
                released_ns,
                retired_ns,
            })
        };
        let outcome = outcome.map(|outcome| outcome.map_or_else(|error| Outcome::Halted(error.into()), done));
        Self { job: Some(status.into()), outcome }
    }
}

impl TryFrom<own::JobState> for JobState {
    type Error = Error;

    /// The timeline is put on this process's clock, as if the job had just ended.
    fn try_from(own::JobState { job, outcome }: own::JobState) -> Result<Self> {
        let status = JobStatus::from(required(job, "job")?);
        let report = |done: OwnReport| {
            let mut report = Report::default();
            report.parents = status.parents.iter().map(|parent| parent.id).collect();
            report.children.clone_from(&status.children);
            (report.copied_bytes, report.verified_records) =
                (status.progress.copied_bytes, done.verified_records);
            let timeline = &mut report.timeline;
            let at = |ns| timeline.retired - Duration::from_nanos(done.retired_ns.saturating_sub(ns));
            [timeline.started, timeline.copied, timeline.slowed, timeline.held, timeline.released] =
                [0, done.copied_ns, done.slowed_ns, done.held_ns, done.released_ns].map(at);
            report
        };
        let outcome = outcome.map(|outcome| match outcome {
            Outcome::Done(done) => Ok(report(done)),
            Outcome::Halted(failure) => Err(failure.into()),
        });
        Ok(Self { status, outcome })
    }
}

impl From<Steer> for own::Steer {
    fn from(steer: Steer) -> Self {
        let change = Some(match steer {
            Steer::Pause => Change::Pause(()),
            Steer::Resume => Change::Resume(()),
            Steer::Cancel => Change::Cancel(()),
            Steer::MaxRate(rate) => rate.map_or(Change::FullSpeed(()), Change::BytesPerSecondMax),
        });
        Self { change }
    }
}

impl TryFrom<own::Steer> for Steer {
    type Error = Error;

    fn try_from(steer: own::Steer) -> Result<Self> {
        Ok(match required(steer.change, "change")? {
            Change::Pause(()) => Self::Pause,
            Change::Resume(()) => Self::Resume,
            Change::Cancel(()) => Self::Cancel,
            Change::BytesPerSecondMax(rate) => Self::MaxRate(Some(rate)),
            Change::FullSpeed(()) => Self::MaxRate(None),
        })
    }
}

impl From<Duration> for own::Patience {
    fn from(patience: Duration) -> Self {
        Self { ms: patience.min(PATIENCE_MAX).as_millis() as u32 }
    }
}

impl From<own::Patience> for Duration {
    fn from(patience: own::Patience) -> Self {
        Self::from_millis(patience.ms.into()).min(PATIENCE_MAX)
    }
}

impl From<CleanupState> for own::CleanupState {
    fn from(CleanupState { progress, hindrance }: CleanupState) -> Self {
        Self { progress: progress.map(Into::into), hindrance: hindrance.map(Into::into) }
    }
}

impl From<own::CleanupState> for CleanupState {
    fn from(own::CleanupState { progress, hindrance }: own::CleanupState) -> Self {
        Self { progress: progress.map(Into::into), hindrance: hindrance.map(Into::into) }
    }
}
