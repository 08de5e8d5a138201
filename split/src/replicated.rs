//! A job whose sources are replicas.
//!
//! Each replica builds the children from its own disk, exactly as a single store does. Only the
//! fence differs: the sources' leaders log it, and a replica hands over once it has applied it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::failpoint::Failpoint;
use crate::fence::{Cutover, ends_of};
use crate::host::Heir;
use crate::job::{self, Job, Phase, Progress, Report, Standing, Wish};
use crate::record::JobRecord;
use crate::site::Site;
use crate::transfer::Transfer;

/// How much log a waiting replica lets gather, and so has left to replay at the fence.
const TAIL_INTERVAL: Duration = Duration::from_millis(1);
/// A record of progress flushes the children, and a fence that came meanwhile would wait for that.
const RECORD_INTERVAL_WHILE_READY: Duration = Duration::from_secs(15);

impl Transfer<'_> {
    /// Keeps the children current until every source has stopped for the job, and says when the
    /// first did. The last source stops only at the fence, so the job is then committed.
    pub fn await_fence(&mut self) -> Result<Instant> {
        self.job.0.status.lock().standing = Standing::Ready;
        self.record_interval_min = RECORD_INTERVAL_WHILE_READY;
        let (mut stops, mut rounds) = (Vec::new(), 0);
        while let Some(source) = self.assignment.sources.get(stops.len()) {
            match source.await_stop(self.job.id(), TAIL_INTERVAL)? {
                Some(stopped_at) => stops.push(stopped_at),
                None => {
                    // Waiting is no stall.
                    rounds += 1;
                    self.keep_up(rounds)?;
                }
            }
        }
        Ok(stops.into_iter().min().expect("a job has a source"))
    }

    /// An error leaves the sources stopped, and the job to be done again.
    pub fn follow_fence(&mut self, heirs: Vec<Heir>, stopped_at: Instant) -> Result<Cutover> {
        self.context.site.failpoints.pass(Failpoint::FenceApplied);
        self.job.enter(Phase::Fence);
        self.timeline.held = stopped_at.max(self.timeline.copied);
        self.timeline.slowed = self.pressure.since.unwrap_or(self.timeline.held).min(self.timeline.held);
        self.tail_to(&self.tail_limits())?;
        let notes = self.context.host.bequest(&self.assignment.record)?;
        self.assignment.sources.iter().for_each(|source| source.hold());
        Ok(self.hand_over(heirs, ends_of(self.assignment), notes))
    }
}

impl JobRecord {
    /// After a restart: whether this replica has handed over. Its log may hold a fence that never
    /// commits, so the only proof is that a child's log has begun. That may hold votes, and a doubt
    /// must not be settled by starting it afresh.
    pub fn has_handed_over(&self, site: &Site) -> Result<bool> {
        // A job that is undone on a full disk loses its files before its record.
        let mut made =
            self.targets.iter().filter(|target| self.has_logs && site.log_path(target.id).exists());
        made.try_fold(false, |has_begun, target| Ok(has_begun || site.open_log(target.id)?.end() > 0))
    }
}

/// For the store, and not for its users.
#[doc(hidden)]
impl Job {
    pub fn standing(&self) -> Standing {
        self.0.status.lock().standing.clone()
    }

    /// A handle on a job of the whole cluster. It shows what it is told.
    pub fn mirror(record: &JobRecord, pass_rate_on: impl Fn(Option<u64>) + Send + Sync + 'static) -> Self {
        let job = Self::new(record, Wish::Run);
        job.0.pass_rate_on.get_or_init(|| Box::new(pass_rate_on));
        job
    }

    /// With an `ending`, the job is over.
    pub fn show(&self, progress: Progress, ending: Option<Result<Report>>) {
        let mut status = self.0.status.lock();
        self.0.meter.copied_bytes.store(progress.copied_bytes, Relaxed);
        (status.phase, status.total_bytes) = (progress.phase, progress.total_bytes);
        (status.lag_bytes, status.unfinished) = (progress.lag_bytes, ending.is_none());
        status.outcome = ending.or(progress.paused.then(|| Err(job::paused(self.id()))));
        if status.outcome.is_some() {
            self.0.settled.notify_all();
        }
    }
}
