//! The calls that are not about records. Each is one blocking call on the store.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Embedded, TaskClass};
use crate::async_store::BackupLocation;
use crate::async_store::request::{CleanupState, JobState, Start, Steer};
use crate::core::in_a_cluster;
use crate::error::{invalid, refused};
use crate::{
    Cursor, Error, ErrorKind, Job, JobStatus, Part, Policy, Reshard, ReshardPlan, Result, Split, SplitPlan,
    Status, Verification,
};

const KNOWN_JOBS_MAX: usize = 256;

/// Methods that make the call of the same name on the store.
macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty $(=> $passed:expr)?),*) -> $answer:ty;)*) => {$(
        pub async fn $name(&self, $($arg: $type),*) -> Result<$answer> {
            self.run(move |store| store.$name($(forward!(@arg $arg $($passed)?)),*)).await
        }
    )*};
    (@arg $arg:ident) => { $arg };
    (@arg $arg:ident $passed:expr) => { $passed };
}

impl Embedded {
    forward! {
        cursor() -> Cursor;
        oldest_cursor() -> Cursor;
        pin(name: String => &name, cursor: Cursor => &cursor, bytes_max: u64) -> ();
        pinned(name: String => &name) -> Option<Cursor>;
        unpin(name: String => &name) -> bool;
        shards() -> Vec<Part>;
        status() -> Status;
        verify() -> Verification;
        compact() -> ();
        policy() -> Policy;
        set_policy(policy: Policy) -> ();
        plan_split(split: Split) -> SplitPlan;
        plan_reshard(reshard: Reshard) -> ReshardPlan;
        check_reshard(reshard: Reshard) -> ();
    }

    #[cfg(feature = "cluster")]
    forward! {
        distribution() -> crate::Distribution;
        relocate(request: crate::ring::Relocation) -> u64;
    }

    pub async fn create_backup(&self, dest: PathBuf) -> Result<BackupLocation> {
        self.run(move |store| {
            store.backup(&dest)?;
            #[cfg(feature = "cluster")]
            let node = crate::cluster::read_member(store.core())?.map(|member| member.node);
            #[cfg(not(feature = "cluster"))]
            let node = None;
            Ok(BackupLocation { directory: crate::backup::resolve(&dest)?, node, address: None })
        })
        .await
    }

    pub async fn start_job(&self, start: Start) -> Result<Option<JobStatus>> {
        let started = self.run(|store| match start {
            Start::Split(split) => store.start_split(split).map(Some),
            Start::Merge(merge) => store.start_merge(merge).map(Some),
            Start::ReshardStep(reshard) => store.start_reshard_step(reshard),
            Start::Policy => store.apply_policy(),
        });
        Ok(started.await?.map(|job| self.remember(job)))
    }

    pub async fn jobs(&self) -> Result<Vec<JobStatus>> {
        self.store.shards()?;
        // A node that is not running has only its own parts of the cluster's jobs.
        #[cfg(feature = "cluster")]
        self.store.core().cluster()?;
        Ok(self.store.jobs().into_iter().map(|job| self.remember(job)).collect())
    }

    /// Answers when the job ends or is paused, or else after `patience`.
    pub async fn watch_job(&self, id: u64, patience: Duration) -> Result<JobState> {
        let job = match self.find_job(id).await? {
            Some(job) => job,
            // A server that has restarted knows only its unfinished jobs.
            None if (1..=self.store.core().catalog.read()?.last_job).contains(&id) => {
                let message = format!("job {id} has ended, and how is no longer known; see the shards");
                return Err(Error::new(ErrorKind::Io, message));
            }
            None => return Err(refused(format!("there is no job {id}"))),
        };
        run_long_poll(patience, move |remaining| {
            job.watch(remaining).next();
            // In this order, the status of a job that has ended is its last.
            Ok(JobState { outcome: job.outcome(), status: JobStatus::from(&job) })
        })
        .await
    }

    pub async fn steer_job(&self, id: u64, steer: Steer) -> Result<()> {
        let job = self
            .find_job(id)
            .await?
            .ok_or_else(|| refused(format!("there is no job {id}; it may have ended")))?;
        self.run(move |store| store.dispatcher().steer(&job, steer)).await
    }

    /// Answers after the cleanup's next step, or else after `patience`.
    pub async fn watch_cleanup(&self, patience: Duration) -> Result<CleanupState> {
        let store = self.store.clone();
        run_long_poll(patience, move |remaining| {
            if !remaining.is_zero() {
                store.cleanup().observe(remaining).next();
            }
            Ok(CleanupState { progress: store.cleanup().progress()?, hindrance: store.cleanup().hindrance() })
        })
        .await
    }

    pub async fn steer_cleanup(&self, steer: Steer) -> Result<()> {
        self.run(move |store| {
            match steer {
                Steer::Pause => store.cleanup().pause(),
                Steer::Resume => store.cleanup().resume(),
                Steer::Cancel => return Err(invalid("a cleanup can be paused, but not cancelled")),
                Steer::MaxRate(rate) => store.cleanup().set_max_rate(rate),
            }
            Ok(())
        })
        .await
    }

    async fn find_job(&self, id: u64) -> Result<Option<Job>> {
        let known = self.known_jobs.lock().iter().find(|job| job.id() == id).cloned();
        let job = known.or_else(|| self.store.jobs().into_iter().find(|job| job.id() == id));
        in_a_cluster!(self.store.core(), cluster => if let Some(job) = cluster.job(id) {
            return Ok(Some(job));
        });
        let job = match job {
            Some(job) => Some(job),
            None => self.run(move |store| job_from_elsewhere(store, id)).await?,
        };
        Ok(job.inspect(|job| _ = self.remember(job.clone())))
    }

    fn remember(&self, job: Job) -> JobStatus {
        let (status, mut known) = (JobStatus::from(&job), self.known_jobs.lock());
        known.retain(|other| other.id() != job.id());
        known.truncate(KNOWN_JOBS_MAX - 1);
        known.push_front(job);
        status
    }
}

/// Calls `poll` with what remains of `timeout` once it has a thread.
async fn run_long_poll<T: Send + 'static>(
    timeout: Duration,
    poll: impl FnOnce(Duration) -> Result<T> + Send + 'static,
) -> Result<T> {
    let started = Instant::now();
    // A call that does not wait must not queue behind those that do.
    let class = if timeout.is_zero() { TaskClass::Call } else { TaskClass::LongPoll };
    class.run_blocking(move || poll(timeout.saturating_sub(started.elapsed()))).await
}

/// In a cluster, another node may have started it a moment ago.
#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
fn job_from_elsewhere(store: &crate::Store, id: u64) -> Result<Option<Job>> {
    in_a_cluster!(store.core(), cluster => return cluster.latest_job(id));
    Ok(None)
}
