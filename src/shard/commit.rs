//! Group commit, and the gate that a split closes.
//!
//! A shard has no thread of its own. The writer that finds no commit under way takes the front of
//! the queue, resolves it into one batch, logs that as one entry, syncs and applies it.
//!
//! - One commit runs at a time, so each resolves against a database that holds the whole log.
//! - An answer, even a failed condition, is sent only after the batch is applied.
//! - The log's commit offset follows the apply, so the feed and the tail never run ahead of reads.
//! - Whenever a commit could start, one of the waiting writers is awake, or a helper is on its way.
//!
//! An async write has no thread to commit with. It brings an [`Escort`](super::Escort), which lends
//! the shard one helper thread for as long as its queue has work.
//!
//! A replica has the same queue and gate, but its sequencer takes the place of the writers.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use event_listener::Event;
use parking_lot::{Condvar, Mutex, MutexGuard};
use prost::Message;
use shardsplit_split::{Failpoint, Source};
use shardsplit_storage::{Batch, Db, Receipt, Resolver};
use shardsplit_wal::{Entry, Wal};

use super::ticket::{Answer, Reply, Ticket};
use super::{Commons, Operation, Shard, front_len};
use crate::{Durability, Error, ErrorKind, Result, telemetry};

/// A commit takes no further request once it has this much.
const GROUP_BYTES: usize = 4 << 20;
const REST_MAX: Duration = Duration::from_secs(1);

/// How long a shard that a job is slowing rests after a commit that `took` so long.
pub(crate) fn rest_after(took: Duration, rest_ratio: f64) -> Duration {
    took.mul_f64(rest_ratio).min(REST_MAX)
}

#[derive(Default)]
pub(super) enum Gate {
    /// Writes queue up.
    #[default]
    Held,
    Open,
    /// Writes go to these children.
    Moved(Arc<[Arc<Shard>]>),
    Closed,
}

/// The writes that wait for a shard.
#[derive(Default)]
pub(super) struct Line {
    pub queue: Mutex<Queue>,
    pub commit_ended: Condvar,
    /// Wakes the sequencer of a replica.
    pub doorbell: Event,
    /// Where retention would have a replica's log start.
    pub wanted_log_start: AtomicU64,
}

#[derive(Default)]
pub(super) struct Queue {
    pub gate: Gate,
    pub requests: VecDeque<(Operation, Reply)>,
    pub committing: bool,
    /// A [`Helper`] exists, and has yet to look at the queue for the last time.
    helped: bool,
    held_at: Option<Instant>,
    /// Back-pressure from a split: see [`Source::slow_down`].
    pub rest_ratio: f64,
    resting_until: Option<Instant>,
}

impl Queue {
    pub fn take_group(&mut self) -> impl Iterator<Item = (Operation, Reply)> {
        let count = front_len(&self.requests, GROUP_BYTES, |(operation, _)| operation.bytes());
        self.requests.drain(..count)
    }
}

/// The commits that a shard owes its async writes. If it is dropped unrun, as by a runtime that is
/// shutting down, they are done there and then.
pub(crate) struct Helper {
    /// It is taken when the helper runs.
    shard: Weak<Shard>,
    commons: Arc<Commons>,
}

impl Helper {
    /// Commits for a while, then makes way for the thread's other work and asks for a new helper.
    #[cfg(feature = "async")]
    pub fn run(mut self) {
        const SLICE: Duration = Duration::from_millis(20);
        self.commit_until(Some(Instant::now() + SLICE));
    }

    fn commit_until(&mut self, end: Option<Instant>) {
        let _helping = self.commons.helping.read();
        let Some(shard) = std::mem::take(&mut self.shard).upgrade() else { return };
        loop {
            let mut queue = shard.line.queue.lock();
            if !shard.can_commit(&queue) || queue.requests.iter().all(|(_, reply)| reply.escort().is_none()) {
                queue.helped = false;
                return;
            }
            if end.is_some_and(|end| Instant::now() >= end) {
                queue.helped = false;
                return shard.wake_next(queue);
            }
            shard.commit_or_rest(queue);
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.commit_until(None);
    }
}

/// The right to commit. Dropping it passes it on, also in a panic.
struct Turn<'a> {
    shard: &'a Shard,
    started: Instant,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = self.shard.line.queue.lock();
        queue.committing = false;
        queue.helped &= !thread::panicking();
        let rest = || rest_after(self.started.elapsed(), queue.rest_ratio);
        queue.resting_until = (queue.rest_ratio > 0.0).then(|| Instant::now() + rest());
        if matches!(queue.gate, Gate::Open) {
            self.shard.wake_next(queue);
        } else {
            drop(queue);
            self.shard.line.commit_ended.notify_all();
        }
    }
}

/// Tells the writers of a fenced shard where their writes went.
#[must_use]
pub(crate) struct Notices(Vec<(Ticket, Reply)>);

impl Notices {
    pub fn deliver(self) {
        self.0.into_iter().for_each(|(ticket, reply)| reply.send(Answer::Forwarded(ticket)));
    }
}

impl Shard {
    fn can_commit(&self, queue: &Queue) -> bool {
        let is_open = matches!(queue.gate, Gate::Open) && !self.commons.is_replicated();
        is_open && !queue.committing && !queue.requests.is_empty()
    }

    pub(super) fn enqueue(&self, operation: Operation, reply: Reply) {
        let mut queue = self.line.queue.lock();
        match &queue.gate {
            Gate::Open | Gate::Held if self.commons.offline.load(SeqCst) => {
                reply.send(Answer::Done(Err(crate::core::offline())));
            }
            Gate::Open | Gate::Held => {
                let is_async = reply.escort().is_some();
                queue.requests.push_back((operation, reply));
                if self.commons.is_replicated() || is_async && !queue.helped && self.can_commit(&queue) {
                    self.wake_next(queue);
                }
            }
            Gate::Moved(children) => {
                let ticket = Ticket::submit(children, operation, &reply.papers);
                reply.send(Answer::Forwarded(ticket));
            }
            Gate::Closed => reply.send(Answer::Done(Err(crate::core::closed()))),
        }
    }

    /// Unlocks `queue`, and has a thread commit what is in it. A writer that waits is woken even if
    /// a helper is on its way, since it may be holding the very thread that the helper needs.
    fn wake_next(&self, mut queue: MutexGuard<Queue>) {
        if self.commons.is_replicated() {
            drop(queue);
            self.line.doorbell.notify(usize::MAX);
            return;
        }
        let replies = || queue.requests.iter().map(|(_, reply)| reply);
        let waiter = replies().filter(|reply| reply.escort().is_none()).find_map(Reply::thread);
        let escort = replies().find_map(Reply::escort).filter(|_| !queue.helped).cloned();
        queue.helped |= escort.is_some();
        drop(queue);
        waiter.inspect(|waiter| waiter.unpark());
        if let Some(escort) = escort {
            escort.lend(Helper { shard: self.own.clone(), commons: self.commons.clone() });
        }
    }

    /// Runs one commit if it can, else sleeps until there may be news for this thread.
    pub(super) fn commit_or_park(&self) {
        let queue = self.line.queue.lock();
        if self.can_commit(&queue) {
            return self.commit_or_rest(queue);
        }
        drop(queue);
        thread::park();
    }

    fn commit_or_rest(&self, mut queue: MutexGuard<Queue>) {
        let started = Instant::now();
        if let Some(until) = queue.resting_until.filter(|until| *until > started) {
            drop(queue);
            thread::park_timeout(until - started);
            return telemetry::write_stall("throttle", started.elapsed());
        }
        queue.committing = true;
        let (operations, replies): (_, Vec<_>) = queue.take_group().unzip();
        drop(queue);

        let turn = Turn { shard: self, started };
        let outcomes = self.commit(operations);
        drop(turn);
        telemetry::commit(started.elapsed());
        match outcomes {
            Ok(outcomes) => replies
                .into_iter()
                .zip(outcomes)
                .for_each(|(reply, outcomes)| reply.send(Answer::Done(outcomes))),
            Err(error) => replies.into_iter().for_each(|reply| reply.send(Answer::Done(Err(error.clone())))),
        }
    }

    fn commit(&self, operations: Vec<Operation>) -> Result<Vec<Result<Vec<Receipt>>>> {
        let log = &self.origin.log;
        log.resume()?;
        // An earlier commit failed after its append.
        if log.end() != log.committed() {
            log.sync(log.end())?;
            self.replay()?;
            self.commons.wake_feeds();
            if self.is_fenced() {
                return Err(Error::new(
                    ErrorKind::Io,
                    "a job has stopped at its fence, and the shard takes no writes until that is resolved",
                ));
            }
        }
        let mut resolver = self.db.resolver(SystemTime::now(), &[]);
        let outcomes =
            operations.into_iter().map(|operation| self.resolve(&mut resolver, operation)).collect();
        let batch = resolver.finish().batch;
        if !batch.effects.is_empty() {
            self.log_and_apply(&batch)?;
        }
        Ok(outcomes)
    }

    pub fn resolve(&self, resolver: &mut Resolver, operation: Operation) -> Result<Vec<Receipt>> {
        match operation {
            Operation::Writes { writes, atomic } => {
                self.traffic.count_writes(&writes);
                Ok(resolver.write(writes, atomic)?)
            }
            #[cfg(feature = "cluster")]
            Operation::DeleteKeys { deletes, hashes } => {
                let delete = |(key, condition): (bytes::Bytes, _)| {
                    self.traffic.count_write(&key, hashes);
                    Ok((resolver.delete_key(&key, hashes, condition)?, None))
                };
                deletes.into_iter().map(delete).collect()
            }
            Operation::DeleteRange { keys, hashes } => {
                self.traffic.count_spanning();
                resolver.delete_range(keys, hashes);
                Ok(Vec::new())
            }
        }
    }

    fn log_and_apply(&self, batch: &Batch) -> Result<()> {
        let (log, commons) = (&self.origin.log, &self.commons);
        let end = log.append(&[Entry::data(&batch.encode_to_vec())])?;
        commons.failpoints.reach(Failpoint::WriteLogged)?;
        if commons.durability == Durability::Sync {
            log.sync(end)?;
        }
        commons.failpoints.reach(Failpoint::WriteSynced)?;
        self.db.apply(batch, end)?;
        log.commit(end);
        commons.wake_feeds();
        Ok(())
    }

    /// Passes the held writes, in order, and all later ones to `children`.
    pub fn forward_to(&self, children: &Arc<[Arc<Shard>]>) -> Notices {
        let mut queue = self.line.queue.lock();
        queue.gate = Gate::Moved(children.clone());
        queue.held_at.take().inspect(|held_at| telemetry::write_stall("fence", held_at.elapsed()));
        let forward =
            |(operation, reply): (_, Reply)| (Ticket::submit(children, operation, &reply.papers), reply);
        Notices(queue.requests.drain(..).map(forward).collect())
    }

    /// Fails the queued writes and all later ones, once the commit under way has ended.
    pub(super) fn refuse_writes(&self) {
        let mut queue = self.line.queue.lock();
        queue.gate = Gate::Closed;
        self.line.commit_ended.wait_while(&mut queue, |queue| queue.committing);
        queue.requests.drain(..).for_each(|(_, reply)| reply.send(Answer::Done(Err(crate::core::closed()))));
    }
}

impl Source for Shard {
    fn db(&self) -> &Arc<Db> {
        &self.db
    }

    fn log(&self) -> &Wal {
        &self.origin.log
    }

    fn requests(&self) -> u64 {
        self.traffic.counts().iter().sum()
    }

    fn slow_down(&self, rest_ratio: f64) {
        self.line.queue.lock().rest_ratio = rest_ratio;
    }

    fn hold(&self) {
        let mut queue = self.line.queue.lock();
        if let Gate::Open = queue.gate {
            queue.gate = Gate::Held;
            queue.held_at = Some(Instant::now());
        }
        self.line.commit_ended.wait_while(&mut queue, |queue| queue.committing);
    }

    fn release(&self) {
        let mut queue = self.line.queue.lock();
        if let Gate::Held = queue.gate {
            queue.gate = Gate::Open;
            queue.held_at.take().inspect(|held_at| telemetry::write_stall("fence", held_at.elapsed()));
            self.wake_next(queue);
        }
    }

    fn is_replaced(&self) -> bool {
        matches!(self.line.queue.lock().gate, Gate::Moved(_))
    }

    fn await_stop(&self, _job: u64, _patience: Duration) -> Result<Option<Instant>> {
        #[cfg(feature = "cluster")]
        return Ok(self.replica()?.await_stop(_job, _patience));
        #[cfg(not(feature = "cluster"))]
        unreachable!("this build opens no replica")
    }
}
