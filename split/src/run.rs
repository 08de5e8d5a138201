//! Taking a job from where it stands to its end, or to a pause.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::crew::Crew;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::failpoint::Failpoint;
use crate::fence::{self, Cutover};
use crate::job::{self, Job, Phase, Report, Standing, Wish};
use crate::site::{Site, check_descriptors_to_split, space_to_start};
use crate::splitter::Context;
use crate::staging;
use crate::transfer::{Assignment, Transfer};

/// All that a job holds. Whoever has it is the only one who works on the job.
pub(crate) struct Work {
    pub job: Job,
    assignment: Assignment,
    stage: Stage,
    verified_records: Option<u64>,
    /// Its last run ended as [`Ending::WaitingForPeers`], so only [`crate::Splitter::tend`] runs it again.
    pub is_waiting_for_peers: bool,
}

enum Stage {
    BeforeFence,
    /// It has failed or been cancelled, for this reason, and is still in the catalog.
    Undoing(Error),
    /// The log failed as it took the fence, which may or may not be durable.
    InDoubt(Error),
    AfterFence(Cutover),
}

/// How a run ended.
pub(crate) enum Ending {
    /// The job is out of the catalog.
    Finished(Result<Report>),
    /// The job stays, for this reason.
    Halted(Error),
    /// The children are durable, and other replicas still need the parents.
    WaitingForPeers,
}

impl Work {
    pub fn new(job: Job, assignment: Assignment) -> Self {
        Self {
            job,
            assignment,
            stage: Stage::BeforeFence,
            verified_records: None,
            is_waiting_for_peers: false,
        }
    }

    /// Whether its outcome is fixed, and only the tidying up is left.
    pub fn is_decided(&self) -> bool {
        !matches!(self.stage, Stage::BeforeFence)
    }

    /// Looks for the job's fence after a restart.
    pub fn recover(&mut self, context: &Context) -> Result<()> {
        if let Some(cutover) = fence::recover(context, &self.job, &mut self.assignment)? {
            self.stage = Stage::AfterFence(cutover);
        }
        Ok(())
    }

    /// Does what the job's callers wish, as far as its stage allows.
    pub fn run(&mut self, context: &Context) -> Ending {
        if let Stage::BeforeFence = self.stage {
            let cutover = contain_panic(|| self.run_to_fence(context));
            self.job.0.status.lock().standing = Standing::Preparing;
            self.assignment.sources.iter().for_each(|source| source.slow_down(0.0));
            self.stage = match cutover {
                Ok(cutover) => Stage::AfterFence(cutover),
                Err(error) if error.kind() == ErrorKind::Cancelled && self.job.wish() != Wish::Cancel => {
                    return Ending::Halted(error);
                }
                Err(error) => self.stage_after(error),
            };
        }
        if let Stage::InDoubt(error) = &self.stage
            && fence::withdraw(&mut self.assignment).is_ok()
        {
            self.stage = self.stage_after(error.clone());
        }
        if let Stage::Undoing(_) = self.stage {
            self.assignment.anchors.clear();
        }
        match &self.stage {
            Stage::AfterFence(_) => match contain_panic(|| self.retire(context)) {
                Ok(Some(report)) => Ending::Finished(Ok(report)),
                Ok(None) => Ending::WaitingForPeers,
                Err(error) => {
                    let message = format!(
                        "job {} is past its fence and its children serve, but it cannot end yet",
                        self.job.id()
                    );
                    Ending::Halted(Error::new(error.kind(), format_args!("{message}: {error}")))
                }
            },
            Stage::Undoing(reason) => match contain_panic(|| self.undo(context)) {
                Ok(()) => Ending::Finished(Err(reason.clone())),
                Err(error) => Ending::Halted(Error::new(
                    error.kind(),
                    format_args!("{reason}; it stays listed until the catalog can be written: {error}"),
                )),
            },
            Stage::InDoubt(error) => {
                let message = format!(
                    "job {} may be past its fence; it is undone once the disk works, unless a restart completes it",
                    self.job.id()
                );
                Ending::Halted(Error::new(ErrorKind::Io, format_args!("{message}: {error}")))
            }
            Stage::BeforeFence => unreachable!("the stage was left above"),
        }
    }

    fn run_to_fence(&mut self, context: &Context) -> Result<Cutover> {
        crate::transfer::heed(&self.job)?;
        self.job.enter(Phase::Copy);
        let dbs: Vec<_> = self.assignment.sources.iter().map(|source| source.db().clone()).collect();
        let needed = space_to_start(&dbs, self.job.children().len(), self.job.strategy())?;
        context.site.check_space(needed.saturating_sub(self.job.progress().copied_bytes))?;
        check_descriptors_to_split(self.job.children().len())?;

        let mut transfer = Transfer::start(context, &self.job, &mut self.assignment)?;
        let mut prepare = || {
            transfer.copy()?;
            if transfer.assignment.record.verify {
                self.job.enter(Phase::Verify);
                self.verified_records = Some(transfer.verify()?);
            }
            self.job.enter(Phase::Ready);
            let heirs = transfer.make_ready()?;
            transfer.converge()?;
            let stopped_at = context.host.is_replicated().then(|| transfer.await_fence()).transpose()?;
            Ok::<_, Error>((heirs, stopped_at))
        };
        match prepare() {
            Ok((heirs, None)) => transfer.fence(heirs),
            Ok((heirs, Some(stopped_at))) => transfer.follow_fence(heirs, stopped_at),
            Err(error) if error.kind() == ErrorKind::Cancelled && self.job.wish() != Wish::Cancel => {
                // Without this the pause still holds, and loses only the latest work.
                let _ = transfer.record_progress();
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn stage_after(&self, error: Error) -> Stage {
        let id = self.job.id();
        if self.assignment.fence_in_doubt.is_some() {
            return Stage::InDoubt(error);
        }
        Stage::Undoing(match error.kind() {
            ErrorKind::Cancelled => job::cancelled(id),
            kind => Error::new(kind, format_args!("job {id} was undone, and nothing was changed: {error}")),
        })
    }

    fn undo(&self, context: &Context) -> Result<()> {
        let (site, record) = (&context.site, &self.assignment.record);
        // On a full disk the catalog can change only once the children are gone.
        if context.host.forget_job(record).is_err() {
            staging::remove(site, record)?;
            context.host.forget_job(record)?;
        }
        site.failpoints.pass(Failpoint::JobForgotten);
        // The next open removes whatever this leaves.
        if let Err(error) = staging::remove(site, record) {
            tracing::warn!(job = record.id, %error, "cannot remove the children");
        }
        Ok(())
    }

    /// `None` if the parents must stay for now.
    fn retire(&mut self, context: &Context) -> Result<Option<Report>> {
        let (site, record) = (&context.site, &self.assignment.record);
        let Stage::AfterFence(cutover) = &mut self.stage else { unreachable!("only such a job retires") };
        if !cutover.is_durable {
            self.job.enter(Phase::Retire);
            site.failpoints.reach(Failpoint::HandedOver)?;
            let flushed = cutover.heirs.iter().try_for_each(|heir| {
                heir.log.sync(heir.log.end())?;
                heir.db.flush()?;
                site.failpoints.reach(Failpoint::ChildSettled)
            });
            // They serve whether or not that worked. RocksDB spends milliseconds of processor time on
            // rewriting each one's options file.
            let dbs: Vec<_> = cutover.heirs.iter().map(|heir| heir.db.clone()).collect();
            let bytes = dbs.iter().map(|db| Ok(db.bytes()?)).sum::<Result<_>>()?;
            let crew = Crew::new(&context.settings, bytes);
            flushed.and(crew.run(|shift| shift.each(dbs, |db| Ok(db.start_serving()?))))?;
            Site::remove(&staging::scratch(site, record))?;
            cutover.is_durable = true;
        }
        let mut report = Report {
            parents: record.sources.iter().map(|source| source.id).collect(),
            children: record.targets.clone(),
            copied_bytes: self.job.0.meter.copied_bytes.load(Relaxed),
            verified_records: self.verified_records,
            timeline: cutover.timeline,
        };
        report.timeline.retired = Instant::now();
        if !context.host.may_retire(record) {
            self.job.0.status.lock().standing = Standing::Settled(Box::new(report));
            return Ok(None);
        }
        context.host.retire(record, &cutover.ends)?;
        site.failpoints.pass(Failpoint::Retired);

        report.timeline.retired = Instant::now();
        self.job.enter(Phase::Done);
        let (job, kind) = (self.job.id(), self.job.kind());
        tracing::info!(job, %kind, took = ?report.elapsed(), pause = ?report.pause(), "a job is done");
        Ok(Some(report))
    }

    /// Makes a waiting job copy afresh, if replaying its sources' logs has become the larger task.
    pub fn limit_pinned_log(&mut self, context: &Context) -> Result<()> {
        let Assignment { sources, anchors, .. } = &self.assignment;
        let pinned: u64 = sources
            .iter()
            .zip(anchors)
            .map(|(source, anchor)| source.log().bytes_from(anchor.offset()))
            .sum();
        let least = context.settings.pinned_log_bytes;
        if matches!(self.stage, Stage::BeforeFence)
            && pinned > least
            && pinned > self.assignment.source_bytes()?
        {
            self.assignment.drop_progress(context, &self.job)?;
        }
        Ok(())
    }
}
