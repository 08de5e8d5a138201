//! A shard as a Raft state machine.
//!
//! A hold or a fence *stops* a shard. Its database's position and its log's commit offset then
//! stand just before that entry, exactly as in a store that stands alone, so the feed, the splitter
//! and a backup need know nothing of Raft. Only the state in its notes moves on.

mod answers;
mod audit;
#[cfg(test)]
mod conformance;
mod control;
mod hosted;
mod relay;
mod sequencer;
mod visa;

use std::time::{Duration, Instant};

use event_listener::Listener;
use openraft::EntryPayload;
use parking_lot::{Condvar, Mutex};
use prost::Message;
use shardsplit_split::{Heir, JobRecord, Site};
use shardsplit_storage::{Batch, Db, Note, View};
use shardsplit_wal::Kind;

use self::answers::Answers;
pub(super) use self::hosted::Hosted;
pub(super) use self::relay::take_relay;
pub(super) use self::sequencer::given_up;
pub(super) use self::visa::Caller;
pub(crate) use self::visa::Visa;
use super::raft::{self, Applied, Entry, RaftLog, decode, end_of, log_id};
use super::wire::peer::control::Step;
use super::wire::peer::replica_state::Stop;
use super::wire::peer::{self, ReplicaState};
use crate::layout::Layout;
use crate::shard::{Commons, Shard};
use crate::{Error, Result};

const STATE_NOTE: &[u8] = b"state";

/// What a replica keeps beside its records.
pub(crate) struct Replica {
    /// Held across each apply, so it always matches the database.
    state: Mutex<ReplicaState>,
    stop: Mutex<Stopping>,
    stopped: Condvar,
    answers: Mutex<Answers>,
    /// Views that a verification has yet to ask for.
    audits: Mutex<Vec<(u64, Instant, View)>>,
}

/// It is apart from the state, for those who must not wait for an apply.
#[derive(Default)]
struct Stopping {
    stop: Option<Stop>,
    /// On a leader, when it last drained its writes for a hold or a fence.
    drained_at: Option<Instant>,
}

fn state_note(state: &ReplicaState) -> Note {
    Note { name: STATE_NOTE.into(), text: Some(state.encode_to_vec()) }
}

impl Replica {
    pub fn load(db: &Db) -> Result<Self> {
        let mut notes = db.notes()?;
        let state: ReplicaState = decode(&notes.remove(STATE_NOTE).unwrap_or_default()[..])?;
        let mut answers = Answers::default();
        for text in notes.into_values() {
            answers.add(decode(&text[..])?);
        }
        let stop = Stopping { stop: state.stop.clone(), drained_at: None };
        Ok(Self {
            state: state.into(),
            stop: stop.into(),
            stopped: Condvar::new(),
            answers: answers.into(),
            audits: Mutex::default(),
        })
    }

    /// A term changes only at a blank entry, so data entries need not store theirs.
    pub(super) fn applied(&self, db: &Db) -> Applied {
        let state = self.state.lock();
        let (mut applied, end) = (Applied::from(&state.applied), db.position().applied);
        if end > end_of(applied.last_log_id) {
            applied.last_log_id = Some(log_id(state.applied.last.map_or(0, |last| last.term), end - 1));
        }
        applied
    }

    pub(super) fn stop(&self) -> Option<Stop> {
        self.stop.lock().stop.clone()
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stop.lock().stop.is_some()
    }

    /// Whether it was the leader that stopped the shard.
    pub(super) fn has_drained(&self) -> bool {
        self.stop.lock().drained_at.is_some()
    }

    /// See [`Source::await_stop`](shardsplit_split::Source::await_stop).
    pub fn await_stop(&self, job: u64, patience: Duration) -> Option<Instant> {
        let mut stopping = self.stop.lock();
        let is_stopped = |stopping: &Stopping| stopping.stop.as_ref().is_some_and(|stop| stop.job == job);
        self.stopped.wait_while_for(&mut stopping, |stopping| !is_stopped(stopping), patience);
        is_stopped(&stopping).then(|| stopping.drained_at.unwrap_or_else(Instant::now))
    }

    /// Opens the shard's log for Raft.
    pub(super) fn open_log(&self, shard: &Shard) -> Result<RaftLog> {
        let seed = self.state.lock().seed;
        RaftLog::open(shard.origin.log.clone(), seed)
    }

    pub(super) fn apply(&self, shard: &Shard, entry: Entry) -> Result<()> {
        let (mut state, offset) = (self.state.lock(), entry.log_id.index);
        let control = match &entry.payload {
            EntryPayload::Normal(proposal) if proposal.kind == Kind::Data => {
                if state.stop.is_some() {
                    return Err(Error::damaged(shard.origin.log.dir(), "it has a write after a fence"));
                }
                let batch: Batch = decode(proposal.payload.clone())?;
                let notes = self.answers.lock().take_in(decode(batch.answers.clone())?);
                shard.db.apply_with_notes(&batch, offset + 1, notes)?;
                Self::publish(shard, offset + 1);
                return Ok(());
            }
            EntryPayload::Normal(proposal) => decode::<peer::Control>(proposal.payload.clone())?.step,
            EntryPayload::Blank | EntryPayload::Membership(_) => None,
        };
        let (mut next, at) = (state.clone(), entry.log_id.into());
        let mut applied = Applied::from(&next.applied);
        raft::advance(&mut applied, &entry);
        next.applied = (&applied).into();
        match control {
            Some(Step::Hold(job)) => next.stop = Some(Stop { job, at, fence: None }),
            Some(Step::Fence(fence)) => next.stop = Some(Stop { job: fence.job.id, at, fence: Some(fence) }),
            Some(Step::Abort(job)) => (next.stop, next.aborted_job) = (None, job),
            Some(Step::Audit(number)) => self.audits.lock().push((number, Instant::now(), shard.db.view())),
            Some(Step::Mark(())) | None => {}
        }
        let end = next.stop.as_ref().map_or(offset + 1, |stop| stop.at.offset);
        let nothing = Batch { next_version: shard.db.position().next_version, ..Batch::default() };
        shard.db.apply_with_notes(&nothing, end, vec![state_note(&next)])?;
        Self::publish(shard, end);

        let mut stopping = self.stop.lock();
        stopping.drained_at = stopping.drained_at.filter(|_| next.stop.is_some());
        stopping.stop.clone_from(&next.stop);
        self.stopped.notify_all();
        *state = next;
        Ok(())
    }

    fn publish(shard: &Shard, end: u64) {
        shard.origin.log.commit(end);
        shard.commons().wake_feeds();
    }

    /// Applies what the log knows to be committed. Raft will bring the rest.
    pub fn replay(&self, shard: &Shard) -> Result<()> {
        let (log, last) = (&shard.origin.log, self.applied(&shard.db).last_log_id);
        if end_of(last) < log.start() {
            let what =
                format!("it ends at offset {}, and its log no longer reaches back to there", end_of(last));
            return Err(Error::damaged(shard.db.path(), what));
        }
        let raft_log = self.open_log(shard)?;
        // A snapshot was installed, or the floor was raised, and the log has yet to follow.
        if let Some(floor) = last.filter(|last| last.index >= log.end()).or(raft_log.floor())
            && floor.index >= log.end()
        {
            raft_log.raise_floor(floor)?;
        }
        self.replay_while(shard, |offset| offset < log.committed())?;
        match shard.db.position().applied {
            0 => shard.db.mark_blank(),
            end => log.commit(end),
        }
        Ok(())
    }

    fn replay_while(&self, shard: &Shard, is_committed: impl Fn(u64) -> bool) -> Result<()> {
        let mut reader = shard.origin.log.read_from(end_of(self.applied(&shard.db).last_log_id));
        while is_committed(reader.offset()) {
            let record = reader.next_below(u64::MAX)?;
            let record = record
                .ok_or_else(|| Error::damaged(shard.origin.log.dir(), "it has lost its last records"))?;
            self.apply(
                shard,
                raft::unflatten(log_id(record.term, record.offset), record.kind, record.payload)?,
            )?;
        }
        Ok(())
    }
}

/// After a restart: a child's log begins only once every source has applied its stop, so if one has
/// begun, the sources' logs are committed up to there, whatever they remember.
pub(crate) fn replay_to_fence(site: &Site, layout: &Layout, job: &JobRecord) -> Result<()> {
    if job.has_handed_over(site)? {
        for source in &job.sources {
            let shard = layout.shard(source.id)?;
            let replica = shard.replica()?;
            replica.replay_while(shard, |_| replica.stop().is_none_or(|stop| stop.job != job.id))?;
        }
    }
    Ok(())
}

/// The notes that a job's children start with. Every replica derives the same ones.
///
/// A child's group is never initialized. It begins as if it had just purged its log up to the fence,
/// with the fence's proposer as its leader. openraft has that node campaign at once, while the others
/// hold a lease for it, so the first election is immediate and has no rival.
pub(crate) fn bequest(layout: &Layout, job: &JobRecord) -> Result<Vec<Note>> {
    let (mut notes, mut last, mut fence) = (Vec::new(), peer::LogId::default(), None);
    let replicas = job.sources.iter().map(|source| layout.shard(source.id)?.replica());
    let replicas = replicas.collect::<Result<Vec<_>>>()?;
    let clock_ms = replicas.iter().map(|replica| replica.answers.lock().get_latest_ms()).max().unwrap_or(0);
    for replica in replicas {
        let stop = replica.stop().expect("the sources have stopped");
        last = peer::LogId { term: last.term.max(stop.at.term), offset: last.offset.max(stop.at.offset) };
        fence = stop.fence;
        notes.extend(replica.answers.lock().to_child_notes(clock_ms));
    }
    let fence = fence.expect("the last source stops only at the fence");
    let vote = peer::Vote { term: last.term, node: fence.proposer, is_committed: true };
    notes.push(state_note(&ReplicaState {
        applied: peer::Applied { last: Some(last), members_since: Some(last), members: fence.members },
        seed: Some(peer::LogState { vote: Some(vote), floor: Some(last), forgotten: None }),
        ..ReplicaState::default()
    }));
    Ok(notes)
}

/// Waits until each of `heirs` has applied its first leader's first entry, or for `timeout`.
pub(crate) fn await_service(commons: &Commons, heirs: &[Heir], timeout: Duration) {
    let deadline = Instant::now() + timeout;
    loop {
        let changed = commons.changed.listen();
        let serves = |heir: &Heir| heir.log.committed() > heir.log.start();
        if heirs.iter().all(serves) || changed.wait_deadline(deadline).is_none() || Instant::now() > deadline
        {
            return;
        }
    }
}
