//! The cluster's jobs, as this node's callers see them.

use std::sync::Arc;

use shardsplit_split::JobRecord;

use super::Cluster;
use crate::async_store::request::JobState;
use crate::cluster::wire::peer::Table;
use crate::cluster::wire::peer::amendment::{Change, Start};
use crate::cluster::wire::{own, send_manner};
use crate::dispatch::{Order, Steer};
use crate::error::refused;
use crate::{Error, ErrorKind, Job, JobStatus, Phase, Progress, Result};

fn forgotten(job: u64) -> Error {
    Error::new(ErrorKind::Io, format_args!("job {job} has ended, and how is no longer known; see the shards"))
}

impl Table {
    fn ending_of(&self, job: u64) -> Option<JobState> {
        self.ended.iter().find(|ended| ended.job() == job)?.state.clone().try_into().ok()
    }
}

impl Cluster {
    /// The unfinished jobs, oldest first. It brings every handle on them up to date.
    pub fn jobs(self: &Arc<Self>) -> Vec<Job> {
        let (mut mirrors, table) = (self.mirrors.lock(), self.table());
        for (record, _) in table.jobs() {
            if mirrors.iter().all(|job| job.id() != record.id) {
                mirrors.push(self.mirror(record));
            }
        }
        mirrors.retain(|job| self.refresh(job, &table));
        mirrors.clone()
    }

    /// An unfinished job, or one of the last to end. Another node may have told the caller of it.
    pub fn job(self: &Arc<Self>, id: u64) -> Option<Job> {
        let unfinished = self.jobs().into_iter().find(|job| job.id() == id);
        unfinished.or_else(|| {
            let JobStatus { strategy, parents, children, .. } = self.table().ending_of(id)?.status;
            let job = self.mirror(&JobRecord::new(id, parents, children, strategy));
            self.mirrors.lock().push(job.clone());
            self.jobs();
            Some(job)
        })
    }

    /// Like [`Self::job`], once this node's table is up to date. `None` if there never was such a job.
    pub fn latest_job(self: &Arc<Self>, id: u64) -> Result<Option<Job>> {
        self.catch_up_with_table()?;
        match self.job(id) {
            None if self.table().has_ended(id) => Err(forgotten(id)),
            job => Ok(job),
        }
    }

    pub fn start_job(self: &Arc<Self>, order: &Order) -> Result<Job> {
        let id = self.request_blocking(Change::Start(Start {
            nonce: fastrand::u64(..),
            sources: order.sources(),
            children: order.children.clone(),
            manner: send_manner(order.manner).unwrap_or_default(),
            only_if_idle: order.manner.only_if_idle,
        }))?;
        self.job(id).ok_or_else(|| forgotten(id))
    }

    pub fn steer_job(self: &Arc<Self>, job: &Job, steer: Steer) -> Result<()> {
        self.request_steer(job.id(), steer)?;
        let Some(current) = self.job(job.id()) else { return Err(forgotten(job.id())) };
        match steer {
            Steer::Resume | Steer::MaxRate(_) => Ok(()),
            // One that is committing ends instead.
            Steer::Pause => {
                _ = current.wait();
                Ok(())
            }
            Steer::Cancel => {
                // The wait also fails if this node stops, so only the table says that the job is undone.
                let waited = current.wait();
                match self.table().ending_of(job.id()).and_then(|state| state.outcome) {
                    Some(Err(_)) => Ok(()),
                    ending => ending.unwrap_or(waited).and_then(|_| {
                        Err(refused(format!("job {} had passed its fence, and is done", job.id())))
                    }),
                }
            }
        }
    }

    fn request_steer(self: &Arc<Self>, id: u64, steer: Steer) -> Result<()> {
        self.request_blocking(Change::Steer(own::SteerJobRequest { id, steer: Some(steer.into()) })).map(drop)
    }

    fn mirror(self: &Arc<Self>, record: &JobRecord) -> Job {
        let (cluster, id) = (Arc::downgrade(self), record.id);
        Job::mirror(record, move |rate| {
            if let Some(Err(error)) =
                cluster.upgrade().map(|cluster| cluster.request_steer(id, Steer::MaxRate(rate)))
            {
                tracing::warn!(job = id, %error, "cannot change the job's rate");
            }
        })
    }

    /// False once it has ended, and this node's own shards show that.
    fn refresh(&self, job: &Job, table: &Table) -> bool {
        let steering = table.steering.iter().find(|steering| steering.job == job.id());
        let local = self.footing.dispatcher.splitter.jobs().into_iter().find(|local| local.id() == job.id());
        if steering.is_none() && local.is_none() {
            let ending =
                table.ending_of(job.id()).and_then(|state| Some((state.status.progress, state.outcome?)));
            let (progress, outcome) = ending.unwrap_or_else(|| (job.progress(), Err(forgotten(job.id()))));
            if outcome.is_err() || self.core.layout.load().shard(job.parents()[0].id).is_err() {
                job.show(progress, Some(outcome));
                return false;
            }
        }
        let elsewhere = || {
            let reports = self.job_reports(job.id()).into_iter().filter_map(|(_, report)| report.state.job);
            reports.map(|state| JobStatus::from(state).progress).min_by_key(|progress| progress.phase)
        };
        let mut progress: Progress =
            local.map(|local| local.progress()).or_else(elsewhere).unwrap_or_default();
        progress.phase = progress.phase.min(Phase::Retire);
        progress.paused = steering.is_some_and(|steering| steering.is_paused);
        job.show(progress, None);
        true
    }
}
