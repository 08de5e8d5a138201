//! One run of a job up to its fence: its state, its tail and its recorded progress. The steps
//! are in `copy`, `ready` and `fence`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use shardsplit_storage::{Change, Db, Effect, Span, View};
use shardsplit_wal::{Anchor, Reader};

use crate::crew::{Crew, Shift};
use crate::error::{Error, ErrorKind, Result};
use crate::failpoint::Failpoint;
use crate::host::{Source, decode_batch};
use crate::job::{self, Job, Timeline, Wish};
use crate::ledger::Ledger;
use crate::pressure::Pressure;
use crate::record::{Checkpoint, Inheritance, JobRecord, Strategy};
use crate::splitter::Context;
use crate::{link, staging};

/// How long the splitter waits for its workers before it tails again.
pub(crate) const POLL: Duration = Duration::from_millis(5);
/// The tail applies this much at a time, and yields in between.
const TAIL_STEP_BYTES: u64 = 32 << 10;
/// Writers are slowed during the copy only if the tail falls this far behind.
const BACKLOG_BYTES_MAX: u64 = 256 << 20;
/// A stamp, and what a table adds to a record.
const RECORD_OVERHEAD_BYTES: usize = 32;
const STALL_TIME_MAX: Duration = Duration::from_mins(5);

/// What outlives a run: the job's record, its sources, and its hold on their logs.
pub(crate) struct Assignment {
    pub record: JobRecord,
    pub sources: Vec<Arc<dyn Source>>,
    /// One for each source while there is a run or a checkpoint.
    pub anchors: Vec<Anchor>,
    /// The offset of a fence whose append or sync has failed, and which may be on the disk.
    pub fence_in_doubt: Option<u64>,
}

impl Assignment {
    pub fn new(record: JobRecord, sources: Vec<Arc<dyn Source>>) -> Self {
        let tails = record.checkpoint.iter().flat_map(|checkpoint| &checkpoint.tails);
        let anchors = sources.iter().zip(tails).map(|(source, &tail)| anchor_at(source, tail)).collect();
        Self { record, sources, anchors, fence_in_doubt: None }
    }

    /// Gives up what has been copied, and with it the hold on the logs.
    pub fn drop_progress(&mut self, context: &Context, job: &Job) -> Result<()> {
        let record = JobRecord { checkpoint: None, has_logs: false, ..self.record.clone() };
        context.host.save_job(&record)?;
        self.record = record;
        self.anchors.clear();
        job.0.meter.copied_bytes.store(0, Relaxed);
        staging::remove(&context.site, &self.record)
    }

    fn requests(&self) -> u64 {
        self.sources.iter().map(|source| source.requests()).sum()
    }

    /// The bytes of the sources' tables and memtables.
    pub fn source_bytes(&self) -> Result<u64> {
        self.sources.iter().map(|source| Ok(source.db().bytes()?)).sum()
    }
}

fn anchor_at(source: &Arc<dyn Source>, offset: u64) -> Anchor {
    let anchor = source.log().anchor();
    anchor.advance(offset);
    anchor
}

pub(crate) struct Transfer<'a> {
    pub context: &'a Context,
    pub job: &'a Job,
    pub assignment: &'a mut Assignment,
    pub targets: Vec<Arc<Db>>,
    pub ledger: Ledger,
    pub landed_bytes: u64,
    pub tailed_bytes: u64,
    pub pressure: Pressure,
    pub timeline: Timeline,
    pub record_interval_min: Duration,
    readers: Vec<Reader>,
    inheritance: Option<Inheritance>,
    requests_before: u64,
    recorded_at: Instant,
    /// The last sign of life, and when it was seen.
    pulse: (u64, Instant),
}

impl<'a> Transfer<'a> {
    /// Goes on from the job's checkpoint if that is still good, else starts afresh.
    pub fn start(context: &'a Context, job: &'a Job, assignment: &'a mut Assignment) -> Result<Self> {
        let timeline = Timeline::default();
        let strategy = assignment.record.strategy();
        assignment.record.has_logs = false;
        // Linking afresh is quicker than checking.
        if assignment.record.checkpoint.is_some() && strategy == Strategy::Copy {
            // A later checkpoint may have reached the disk though its save failed. What it adds is wiped next.
            context.host.save_job(&assignment.record)?;
            match Self::check_staging(context, job, assignment) {
                Ok(targets) => {
                    return Ok(Self { timeline, ..Self::at_checkpoint(context, job, assignment, targets) });
                }
                Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                Err(error) => tracing::warn!(job = job.id(), %error, "copying afresh"),
            }
        }
        assignment.drop_progress(context, job)?;
        // Anchored first, so that no trim can pass the offset that is read next.
        assignment.anchors = assignment.sources.iter().map(|source| source.log().anchor()).collect();
        let tails: Vec<_> = assignment.sources.iter().map(|source| source.log().committed()).collect();
        assignment.anchors.iter().zip(&tails).for_each(|(anchor, &tail)| anchor.advance(tail));
        let (site, record, mut checkpoint) =
            (&context.site, &assignment.record, Checkpoint { tails, ..Checkpoint::default() });
        let targets = match strategy {
            Strategy::Copy => staging::create(site, record)?,
            Strategy::Link => {
                let (targets, inheritance) = link::create(site, record, assignment.sources[0].db())?;
                (checkpoint.copied, checkpoint.inheritance) = (vec![Span::all()], Some(inheritance));
                targets
            }
        };
        Ok(Self { timeline, ..Self::new(context, job, assignment, targets, checkpoint) })
    }

    pub fn at_checkpoint(
        context: &'a Context,
        job: &'a Job,
        assignment: &'a mut Assignment,
        targets: Vec<Arc<Db>>,
    ) -> Self {
        let checkpoint = assignment.record.checkpoint.clone().unwrap_or_default();
        Self::new(context, job, assignment, targets, checkpoint)
    }

    fn new(
        context: &'a Context,
        job: &'a Job,
        assignment: &'a mut Assignment,
        targets: Vec<Arc<Db>>,
        Checkpoint { copied, tails, copied_bytes, inheritance, .. }: Checkpoint,
    ) -> Self {
        job.0.meter.copied_bytes.store(copied_bytes, Relaxed);
        Self {
            readers: assignment
                .sources
                .iter()
                .zip(&tails)
                .map(|(source, &tail)| source.log().read_from(tail))
                .collect(),
            requests_before: assignment.requests(),
            context,
            job,
            assignment,
            targets,
            ledger: Ledger::new(copied, tails),
            landed_bytes: copied_bytes,
            tailed_bytes: 0,
            pressure: Pressure::default(),
            timeline: Timeline::default(),
            record_interval_min: Duration::ZERO,
            inheritance,
            recorded_at: Instant::now(),
            pulse: (0, Instant::now()),
        }
    }

    /// Reopens the children, puts them back to the checkpoint, and reads them through: they will
    /// be the only copy, and a crash or a long pause may have harmed them.
    fn check_staging(context: &Context, job: &Job, assignment: &Assignment) -> Result<Vec<Arc<Db>>> {
        let checkpoint = assignment.record.checkpoint.clone().unwrap_or_default();
        for (source, tail) in assignment.sources.iter().zip(&checkpoint.tails) {
            if !(source.log().start()..=source.log().committed()).contains(tail) {
                return Err(Error::new(
                    ErrorKind::Expired,
                    "the log no longer reaches back to the checkpoint",
                ));
            }
        }
        let targets = staging::reopen(&context.site, &assignment.record, &checkpoint)?;
        for gap in Ledger::new(checkpoint.copied, checkpoint.tails).gaps() {
            targets.iter().try_for_each(|target| target.wipe(&gap))?;
        }
        context.site.failpoints.reach(Failpoint::GapsWiped)?;
        run_all(
            context,
            assignment.source_bytes()?,
            targets.iter().map(|target| staging::read_through(target.view())),
            |_| heed(job),
        )?;
        Ok(targets)
    }

    /// Whether the sources have had a request since this run began.
    pub fn is_in_use(&self) -> bool {
        self.assignment.requests() > self.requests_before
    }

    pub fn reach(&self, point: Failpoint) -> Result<()> {
        self.context.site.failpoints.reach(point)
    }

    /// Runs `tasks` on workers, and keeps the children current meanwhile.
    pub fn alongside<T: Send + 'static>(
        &mut self,
        tasks: impl IntoIterator<Item = impl FnOnce(&Shift) -> Result<T> + Send + 'static>,
    ) -> Result<Vec<T>> {
        run_all(self.context, self.assignment.source_bytes()?, tasks, |pulse| self.keep_up(pulse))
    }

    /// What the splitter does whenever it waits for workers.
    pub fn keep_up(&mut self, workers_pulse: u64) -> Result<()> {
        // Bounded, so that the workers get new chunks even if the tail never catches up.
        let until = Instant::now() + 10 * POLL;
        while self.tail_step(&self.tail_limits())? && Instant::now() < until {
            thread::yield_now();
        }
        self.review(BACKLOG_BYTES_MAX, workers_pulse)
    }

    /// Heeds the callers, presses on the writers, and records progress when that is due.
    pub fn review(&mut self, backlog_bytes_max: u64, workers_pulse: u64) -> Result<()> {
        heed(self.job)?;
        let now = Instant::now();
        let sources = || self.assignment.sources.iter();
        let behind = |offsets: &[u64]| {
            sources().zip(offsets).map(|(source, &at)| source.log().bytes_from(at)).sum::<u64>()
        };
        let lag_bytes = behind(self.ledger.tails());
        self.job.0.status.lock().lag_bytes = lag_bytes;
        // What waits only for a chunk in flight is no sign that the writers are too fast.
        let backlog_bytes = lag_bytes.saturating_sub(behind(&self.tail_limits()));
        if let Some(rest_ratio) =
            self.pressure.review(now, backlog_bytes, self.tailed_bytes, backlog_bytes_max)
        {
            sources().for_each(|source| source.slow_down(rest_ratio));
        }

        let pulse = workers_pulse + self.tailed_bytes + self.landed_bytes;
        if pulse != self.pulse.0 {
            self.pulse = (pulse, now);
        } else if now - self.pulse.1 > STALL_TIME_MAX {
            return Err(Error::new(ErrorKind::Io, "the job made no progress for 5 minutes"));
        }

        // A crash repeats a small share of the work, and a long job makes few level-0 files.
        // Each record flushes every child.
        let share = ((now - self.timeline.started) / 16).max(self.record_interval_min);
        let least =
            self.context.settings.record_interval.saturating_mul(self.targets.len().div_ceil(4) as u32);
        if now - self.recorded_at >= share.max(least).min(Duration::from_mins(1)) {
            self.record_progress()?;
        }
        Ok(())
    }

    /// How far into its log each source's view is. A replica that has stopped shows no later offset,
    /// though its log may begin after that.
    pub fn offsets_of(&self, views: &[View]) -> Vec<u64> {
        views.iter().zip(self.ledger.tails()).map(|(view, &tail)| view.position().applied.max(tail)).collect()
    }

    /// How far each tail may go now.
    pub fn tail_limits(&self) -> Vec<u64> {
        let sources = self.assignment.sources.iter().enumerate();
        sources.map(|(index, source)| self.ledger.tail_limit(index, source.log().committed())).collect()
    }

    /// Replays a little of each log, up to `limits`. False if there was nothing to replay.
    pub fn tail_step(&mut self, limits: &[u64]) -> Result<bool> {
        let tailed_before = self.tailed_bytes;
        for (index, (source, &limit)) in self.assignment.sources.iter().zip(limits).enumerate() {
            let reader = &mut self.readers[index];
            if reader.offset() >= limit {
                continue;
            }
            // RocksDB may flush a child at any time. It must not keep a write that the parent can lose.
            source.log().sync(limit)?;
            let (mut effects, mut bytes) = (Vec::new(), 0);
            while bytes < TAIL_STEP_BYTES
                && let Some(record) = reader.next_below(limit)?
            {
                bytes += record.payload.len() as u64 + 1;
                effects.extend(decode_batch(record, source.log())?.effects);
            }
            self.targets.iter().try_for_each(|target| target.apply_within(&effects, self.ledger.copied()))?;
            self.job.0.meter.exempt(bytes_created_outside(&effects, self.ledger.copied()));
            self.ledger.advance_tail(index, reader.offset());
            self.tailed_bytes += bytes;
            self.context.site.failpoints.reach(Failpoint::TailApplied)?;
        }
        Ok(self.tailed_bytes > tailed_before)
    }

    /// Replays the logs up to `limits`.
    pub fn tail_to(&mut self, limits: &[u64]) -> Result<()> {
        while self.tail_step(limits)? {}
        assert_eq!(self.ledger.tails(), limits, "a log ended below its commit offset");
        Ok(())
    }

    /// Makes what has been copied and tailed durable, then says so in the catalog.
    pub fn record_progress(&mut self) -> Result<()> {
        let mut record = self.assignment.record.clone();
        let before = record.checkpoint.take().unwrap_or_default();
        self.recorded_at = Instant::now();
        if (&before.copied[..], &before.tails[..]) == (self.ledger.copied(), self.ledger.tails()) {
            return Ok(());
        }
        let mark = before.mark + 1;
        self.targets.iter().try_for_each(|target| target.flush_staged(mark))?;
        // The chunks may show writes that the tail has not reached, and so has not synced.
        // Nor may a replica restart from before them.
        for source in &self.assignment.sources {
            source.log().sync(source.log().end())?;
            if self.context.host.is_replicated() {
                source.log().commit(source.db().position().applied);
                source.log().save_commit()?;
            }
        }
        self.reach(Failpoint::ChildrenFlushed)?;

        record.bytes_per_second_max =
            Some(self.job.0.meter.bytes_per_second_max.load(Relaxed)).filter(|&rate| rate > 0);
        record.checkpoint = Some(Checkpoint {
            mark,
            copied: self.ledger.copied().to_vec(),
            tails: self.ledger.tails().to_vec(),
            copied_bytes: self.landed_bytes,
            total_bytes: self.job.progress().total_bytes,
            inheritance: self.inheritance,
        });
        self.context.host.save_job(&record)?;
        self.assignment.record = record;
        self.assignment
            .anchors
            .iter()
            .zip(self.ledger.tails())
            .for_each(|(anchor, &tail)| anchor.advance(tail));
        self.recorded_at = Instant::now();
        self.reach(Failpoint::ProgressRecorded)
    }
}

/// About how much `effects` add to what is left to copy.
fn bytes_created_outside(effects: &[Effect], copied: &[Span]) -> u64 {
    let created = |effect: &Effect| match effect.change() {
        Change::Put(key, stamp, value) if stamp.modifications == 0 && !Span::any_contains(copied, key.0) => {
            (key.0.len() + value.len() + RECORD_OVERHEAD_BYTES) as u64
        }
        _ => 0,
    };
    effects.iter().map(created).sum()
}

/// Fails with [`ErrorKind::Cancelled`] if the job is to stop.
pub(crate) fn heed(job: &Job) -> Result<()> {
    match job.wish() {
        Wish::Run => Ok(()),
        Wish::Pause => Err(job::paused(job.id())),
        Wish::Cancel => Err(job::cancelled(job.id())),
    }
}

/// The results of `tasks`, in their order. `meanwhile` gets the workers' pulse.
fn run_all<T: Send + 'static>(
    context: &Context,
    source_bytes: u64,
    tasks: impl IntoIterator<Item = impl FnOnce(&Shift) -> Result<T> + Send + 'static>,
    mut meanwhile: impl FnMut(u64) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut crew, mut tasks) = (Crew::new(&context.settings, source_bytes), tasks.into_iter().enumerate());
    let (mut running, mut results) = (0, Vec::new());
    loop {
        for (index, task) in tasks.by_ref().take(context.settings.workers - running) {
            crew.spawn(move |shift| Ok((index, task(shift)?)))?;
            running += 1;
        }
        if running == 0 {
            results.sort_by_key(|(index, _)| *index);
            return Ok(results.into_iter().map(|(_, result)| result).collect());
        }
        if let Some(result) = crew.next(POLL)? {
            results.push(result);
            running -= 1;
        }
        meanwhile(crew.pulse())?;
    }
}
