//! A job as its callers see it.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::chunk::Meter;
use crate::error::{Error, ErrorKind, Result};
use crate::host::ShardId;
use crate::record::{JobRecord, Part, Strategy};

/// The step that a job is in. Up to `Fence` the parent is untouched, and the job can be cancelled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for an earlier job.
    #[default]
    Queued,
    /// Copying records, and replaying new writes over them. A restart keeps what was last recorded.
    Copy,
    /// Comparing digests of the parent and the children. A restart does it again.
    Verify,
    /// Flushing and warming the children, and catching up. A restart does it again.
    Ready,
    /// Writers are held. A restart goes forward if the fence is in the log, else back to `Ready`.
    Fence,
    /// The children serve, and are being put in the catalog. A restart completes it.
    Retire,
    /// The job has ended well.
    Done,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a job does to the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobKind {
    /// One shard into several.
    Split,
    /// Several shards into one.
    Merge,
    /// Several shards into several others.
    Reshard,
}

impl JobKind {
    /// The kind that makes so many `children` out of so many `parents`.
    pub fn of(parents: usize, children: usize) -> Self {
        match (parents, children) {
            (1, _) => Self::Split,
            (_, 1) => Self::Merge,
            _ => Self::Reshard,
        }
    }
}

impl fmt::Display for JobKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Its step.
    pub phase: Phase,
    /// Whether it waits to be resumed.
    pub paused: bool,
    /// Table bytes written to the children.
    pub copied_bytes: u64,
    /// An estimate of `copied_bytes` at the end.
    pub total_bytes: u64,
    /// Log bytes that the children have yet to get.
    pub lag_bytes: u64,
}

impl Progress {
    /// The share of the copy that is done, from 0 to 1.
    pub fn fraction(&self) -> f64 {
        if self.phase > Phase::Copy { 1.0 } else { self.copied_bytes as f64 / self.total_bytes.max(1) as f64 }
    }
}

/// When a job's last run passed each point.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timeline {
    /// It left the queue.
    pub started: Instant,
    /// Every record was copied.
    pub copied: Instant,
    /// Writers were first slowed or held on the way into the fence.
    pub slowed: Instant,
    /// Writers were held.
    pub held: Instant,
    /// The children took over.
    pub released: Instant,
    /// The catalog listed the children.
    pub retired: Instant,
}

impl Default for Timeline {
    /// Every point is now.
    fn default() -> Self {
        let now = Instant::now();
        Self { started: now, copied: now, slowed: now, held: now, released: now, retired: now }
    }
}

/// What a finished job did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The shards that are gone.
    pub parents: Vec<ShardId>,
    /// The shards that replace them, in hash order.
    pub children: Vec<Part>,
    /// Table bytes written to the children.
    pub copied_bytes: u64,
    /// How many records had equal digests in parents and children, if that was asked for.
    pub verified_records: Option<u64>,
    /// When each step ended.
    pub timeline: Timeline,
}

impl Report {
    /// How long the job ran, since it was last started or resumed.
    pub fn elapsed(&self) -> Duration {
        self.timeline.retired - self.timeline.started
    }

    /// How long new writes were held.
    pub fn pause(&self) -> Duration {
        self.timeline.released - self.timeline.held
    }
}

/// What a replica's job has to tell its cluster.
#[derive(Clone, Debug, Default)]
pub enum Standing {
    /// It could not cut over at once.
    #[default]
    Preparing,
    /// Its children keep up with the log, and it waits for the fence.
    Ready,
    /// Its children serve and are durable, and it waits for leave to delete the parents.
    Settled(Box<Report>),
}

/// What a job's callers want of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wish {
    Run,
    Pause,
    Cancel,
}

pub(crate) struct Status {
    pub wish: Wish,
    pub phase: Phase,
    pub total_bytes: u64,
    pub lag_bytes: u64,
    pub standing: Standing,
    /// Set whenever nothing is working on the job, or will: it has ended, or it is paused.
    pub outcome: Option<Result<Report>>,
    /// It is in the catalog.
    pub unfinished: bool,
}

/// A handle on a split or a merge. It runs in the background: dropping the handle does not stop it, and
/// holding it does not keep the store open.
#[derive(Clone)]
pub struct Job(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// As it was submitted; its checkpoint is stale.
    pub record: JobRecord,
    pub meter: Arc<Meter>,
    pub status: Mutex<Status>,
    pub settled: Condvar,
    /// Set if it stands for a job that runs elsewhere.
    pub pass_rate_on: OnceLock<Box<dyn Fn(Option<u64>) + Send + Sync>>,
}

impl Job {
    pub(crate) fn new(record: &JobRecord, wish: Wish) -> Self {
        let checkpoint = record.checkpoint.clone().unwrap_or_default();
        let status = Status {
            wish,
            phase: if wish == Wish::Run { Phase::Queued } else { Phase::Copy },
            total_bytes: checkpoint.total_bytes,
            lag_bytes: 0,
            standing: Standing::Preparing,
            outcome: (wish == Wish::Pause).then(|| Err(paused(record.id))),
            unfinished: true,
        };
        Self(Arc::new(Shared {
            record: record.clone(),
            meter: Arc::new(Meter::new(checkpoint.copied_bytes, record.bytes_per_second_max)),
            status: Mutex::new(status),
            settled: Condvar::new(),
            pass_rate_on: OnceLock::new(),
        }))
    }

    /// Its number. The first is 1.
    pub fn id(&self) -> u64 {
        self.0.record.id
    }

    /// What it does.
    pub fn kind(&self) -> JobKind {
        JobKind::of(self.parents().len(), self.children().len())
    }

    /// How it makes its children.
    pub fn strategy(&self) -> Strategy {
        self.0.record.strategy()
    }

    /// The shards that it replaces.
    pub fn parents(&self) -> &[Part] {
        &self.0.record.sources
    }

    /// The shards that it makes, in hash order.
    pub fn children(&self) -> &[Part] {
        &self.0.record.targets
    }

    /// Whether it compares digests before its fence.
    pub fn verifies(&self) -> bool {
        self.0.record.verify
    }

    /// How far it is now.
    pub fn progress(&self) -> Progress {
        let status = self.0.status.lock();
        let copied_bytes = self.0.meter.copied_bytes.load(Relaxed);
        Progress {
            phase: status.phase,
            paused: status.unfinished && status.outcome.is_some(),
            copied_bytes,
            total_bytes: status.total_bytes.max(copied_bytes),
            lag_bytes: status.lag_bytes,
        }
    }

    /// Its progress after each `interval`, until it ends or is paused.
    pub fn watch(&self, interval: Duration) -> impl Iterator<Item = Progress> + '_ {
        std::iter::from_fn(move || {
            let mut status = self.0.status.lock();
            self.0.settled.wait_while_for(&mut status, |status| status.outcome.is_none(), interval);
            let running = status.outcome.is_none();
            drop(status);
            running.then(|| self.progress())
        })
    }

    /// What [`Self::wait`] would give, if it would not block.
    pub fn outcome(&self) -> Option<Result<Report>> {
        self.0.status.lock().outcome.clone()
    }

    /// Blocks until it ends or is paused.
    ///
    /// `Ok` means that the children serve and are durable. After an error the parent serves as
    /// before, unless the message says that the job was past its fence.
    pub fn wait(&self) -> Result<Report> {
        let mut status = self.0.status.lock();
        loop {
            match &status.outcome {
                Some(outcome) => return outcome.clone(),
                None => self.0.settled.wait(&mut status),
            }
        }
    }

    /// Limits its copy to so many table bytes a second, or lifts the limit, from now on.
    pub fn set_max_rate(&self, bytes_per_second: Option<u64>) {
        self.0.meter.bytes_per_second_max.store(bytes_per_second.map_or(0, |rate| rate.max(1)), Relaxed);
        self.0.pass_rate_on.get().inspect(|pass_on| pass_on(bytes_per_second));
    }

    pub(crate) fn wish(&self) -> Wish {
        self.0.status.lock().wish
    }

    pub(crate) fn enter(&self, phase: Phase) {
        tracing::debug!(job = self.id(), %phase, "entered a phase");
        self.0.status.lock().phase = phase;
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Job").field("id", &self.id()).field("progress", &self.progress()).finish()
    }
}

pub(crate) fn paused(job: u64) -> Error {
    Error::new(ErrorKind::Cancelled, format_args!("job {job} is paused; resume or cancel it"))
}

pub(crate) fn cancelled(job: u64) -> Error {
    Error::new(ErrorKind::Cancelled, format_args!("job {job} was cancelled"))
}
