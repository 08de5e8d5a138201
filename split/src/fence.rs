//! The commit point, and finding it again after a restart.
//!
//! Writers wait for exactly this: the commit that was under way, the replay of the last entry or
//! two, one sync, and a swap of pointers. Flushing, opening and creating all happen before it, and
//! the catalog changes after it. That is safe because the log, not the catalog, says who owns the
//! hashes: a restart that finds the fence replays the parent's log from the recorded tail.
//!
//! A merge holds all its sources, syncs their logs, and then puts the only fence in the last one.
//! The others need no entry: they take no write until the outcome is known, and a restart settles
//! the job before anything serves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use shardsplit_storage::{Note, Position};
use shardsplit_wal::{Entry, Kind, Wal};

use crate::error::{Error, ErrorKind, Result};
use crate::failpoint::Failpoint;
use crate::host::{Heir, Source};
use crate::job::{Job, Phase, Timeline};
use crate::record::Fence;
use crate::splitter::Context;
use crate::staging;
use crate::transfer::{Assignment, POLL, Transfer, heed};

/// Getting ready and retiring are bursts of syncs. Writers get this long on each side of the fence,
/// so that the delays do not add up.
const CALM: Duration = Duration::from_millis(20);
/// The lag is tiny once catching up takes no longer than this.
const LAST_ROUND_MAX: Duration = Duration::from_micros(200);

/// A job past its fence, whose children serve.
pub(crate) struct Cutover {
    pub heirs: Vec<Heir>,
    pub ends: Vec<u64>,
    pub timeline: Timeline,
    /// The children no longer need their parents' files.
    pub is_durable: bool,
}

/// Releases the sources, also on an error or a panic. After a hand-over that does nothing.
struct Hold {
    sources: Vec<Arc<dyn Source>>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.sources.iter().for_each(|source| source.release());
    }
}

impl Transfer<'_> {
    /// Tails until the lag is tiny, slowing the writers if it must.
    pub fn converge(&mut self) -> Result<()> {
        let calm_at = Instant::now() + self.calm();
        while Instant::now() < calm_at {
            std::thread::sleep(POLL / 5);
            self.keep_up(0)?;
        }
        loop {
            let (started, limits) = (Instant::now(), self.tail_limits());
            let mut steps = 0;
            while self.tail_step(&limits)? {
                steps += 1;
                if steps > 1 || started.elapsed() > LAST_ROUND_MAX {
                    self.review(0, 0)?;
                    std::thread::yield_now();
                }
            }
            if steps == 0 || started.elapsed() <= LAST_ROUND_MAX {
                return heed(self.job);
            }
        }
    }

    /// After an error the job is uncommitted, unless the assignment has a `fence_in_doubt`: then
    /// either [`withdraw`] or a restart decides.
    pub fn fence(&mut self, heirs: Vec<Heir>) -> Result<Cutover> {
        self.job.enter(Phase::Fence);
        self.timeline.held = Instant::now();
        self.timeline.slowed = self.pressure.since.unwrap_or(self.timeline.held);
        let hold = Hold { sources: self.assignment.sources.clone() };
        hold.sources.iter().for_each(|source| source.hold());
        if hold.sources.iter().any(|source| source.is_replaced()) {
            self.job.enter(Phase::Ready);
            return Err(Error::new(ErrorKind::Io, "a parent's database was reopened as the job started"));
        }
        let ends = self.tail_limits();
        if hold
            .sources
            .iter()
            .zip(&ends)
            .any(|(source, &end)| source.log().end() != end || source.log().is_stopped())
        {
            self.job.enter(Phase::Ready);
            return Err(Error::new(ErrorKind::Io, "a parent has failed to store a write"));
        }
        self.tail_to(&ends)?;
        self.reach(Failpoint::Drained)?;

        let position = inherited_position(self.assignment);
        let fence = Fence { job: self.job.id(), next_version: position.next_version, ends };
        let (log, failpoints) = (last_log(self.assignment), &self.context.site.failpoints);
        let (offset, payload) = (log.end(), fence.encode_to_vec());
        let logged =
            log.append(&[Entry { term: 0, kind: Kind::Control, payload: &payload }]).and_then(|end| {
                failpoints.pass(Failpoint::FenceLogged);
                log.sync(end)
            });
        if let Err(error) = logged {
            // A restart that finds the fence needs every log as it stands, so none may grow.
            let cause = format!("the fence of job {} is in doubt: {error}", self.job.id());
            hold.sources.iter().for_each(|source| source.log().refuse_appends(&cause));
            self.assignment.fence_in_doubt = Some(offset);
            return Err(error.into());
        }
        failpoints.pass(Failpoint::FenceSynced);

        Ok(self.hand_over(heirs, fence.ends, Vec::new()))
    }

    /// The fence is committed, and the heirs hold all that came before it.
    pub fn hand_over(&mut self, heirs: Vec<Heir>, ends: Vec<u64>, notes: Vec<Note>) -> Cutover {
        let position = inherited_position(self.assignment);
        for heir in &heirs {
            heir.db.adopt(position, notes.clone());
            // A log that fails here has stopped. It refuses writes, and a restart begins it again.
            let _ = heir.log.begin_at(position.applied);
        }
        self.context.host.hand_over(&self.assignment.record, &heirs, &ends);
        self.context.host.await_service(&heirs);
        self.timeline.released = Instant::now();
        std::thread::sleep(self.calm());
        Cutover { heirs, ends, timeline: self.timeline, is_durable: false }
    }

    fn calm(&self) -> Duration {
        if self.tailed_bytes > 0 { CALM } else { Duration::ZERO }
    }
}

/// Durably removes a fence that is in doubt, and lets the sources take writes again. It fails for as
/// long as the disk does.
pub(crate) fn withdraw(assignment: &mut Assignment) -> Result<()> {
    if let Some(offset) = assignment.fence_in_doubt {
        let log = last_log(assignment);
        log.resume().and_then(|()| log.truncate(offset))?;
        assignment.sources.iter().for_each(|source| source.log().allow_appends());
        assignment.fence_in_doubt = None;
    }
    Ok(())
}

pub(crate) fn last_log(assignment: &Assignment) -> &Wal {
    assignment.sources.last().expect("a job has a source").log()
}

/// For each source, which has stopped, the offset after its last write.
pub(crate) fn ends_of(assignment: &Assignment) -> Vec<u64> {
    assignment.sources.iter().map(|source| source.db().position().applied).collect()
}

/// Where the children start: after every offset and version of their parents, and after the fence.
fn inherited_position(assignment: &Assignment) -> Position {
    let positions = assignment.sources.iter().map(|source| source.db().position());
    positions.fold(Position { unpartitioned: true, ..Position::default() }, |heir, parent| Position {
        unpartitioned: heir.unpartitioned && parent.is_unpartitioned(),
        applied: heir.applied.max(parent.applied + 1),
        next_version: heir.next_version.max(parent.next_version),
    })
}

/// A log cannot tell damage to its last write from a torn one, but the fence knows that it was synced.
fn check_ends(assignment: &Assignment) -> Result<()> {
    let log = last_log(assignment);
    let Some(record) = log.read_from(log.committed()).next_below(log.end())? else { return Ok(()) };
    let fence =
        Fence::decode(record.payload).map_err(|_| Error::damaged(log.dir(), "its fence is malformed"))?;
    match assignment.sources.iter().zip(fence.ends).find(|(source, end)| source.log().end() < *end) {
        Some((source, _)) => Err(Error::damaged(source.log().dir(), "it has lost its last records")),
        None => Ok(()),
    }
}

/// Hands over again if the job had passed its fence. The sources have applied all their writes,
/// and nothing serves yet. The children have yet to replay their own logs.
pub(crate) fn recover(context: &Context, job: &Job, assignment: &mut Assignment) -> Result<Option<Cutover>> {
    let (site, record) = (&context.site, &assignment.record);
    let logs: Vec<_> = record.targets.iter().map(|target| site.open_log(target.id)).collect();
    let log = last_log(assignment);
    // A child's log begins only after the fence is synced, so losing the fence never revives the parent.
    let is_replicated = context.host.is_replicated();
    let is_fenced = || log.end() > log.committed() || logs.iter().flatten().any(|log| log.end() > 0);
    if !(if is_replicated { record.has_handed_over(site)? } else { is_fenced() }) {
        return Ok(None);
    }

    if !is_replicated {
        check_ends(assignment)?;
    }
    let checkpoint = record
        .checkpoint
        .as_ref()
        .filter(|checkpoint| checkpoint.copied == [shardsplit_storage::Span::all()]);
    let checkpoint =
        checkpoint.ok_or_else(|| Error::damaged(&site.dir.join("CATALOG"), "it is older than a fence"))?;
    let position = inherited_position(assignment);
    let mut heirs = Vec::new();
    for ((target, db), own_log) in
        record.targets.iter().zip(staging::reopen(site, record, checkpoint)?).zip(logs)
    {
        let heir = Heir { id: target.id, db, log: own_log? };
        if heir.log.end() == 0 {
            heir.log.begin_at(position.applied)?;
        } else if heir.db.position().applied == 0 && heir.log.start() != position.applied {
            return Err(Error::damaged(log.dir(), format_args!("it ends before shard {} begins", heir.id)));
        }
        heirs.push(heir);
    }

    // A child that has flushed a position has flushed all that came before it.
    let unborn: Vec<_> =
        heirs.iter().map(|heir| heir.db.clone()).filter(|db| db.position().applied == 0).collect();
    let mut transfer = Transfer::at_checkpoint(context, job, assignment, unborn);
    transfer.tail_to(&transfer.tail_limits())?;
    let (ends, notes) = (ends_of(transfer.assignment), context.host.bequest(&transfer.assignment.record)?);
    transfer.targets.iter().for_each(|db| db.adopt(position, notes.clone()));
    transfer.reach(Failpoint::FenceReplayed)?;
    context.host.hand_over(&transfer.assignment.record, &heirs, &ends);
    Ok(Some(Cutover { heirs, ends, timeline: transfer.timeline, is_durable: false }))
}
