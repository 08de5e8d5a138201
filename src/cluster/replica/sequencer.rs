//! The one task that takes a replica's writes from its queue: the leader's resolves and proposes
//! them, and a follower's relays them.
//!
//! - A batch is resolved against the database and the batches still in flight, and is appended only
//!   directly after those. So the log never holds effects that rest on a write which is not in it.
//! - Every answer, even a failed condition, waits until its batch is applied.
//! - A batch that is known never to commit goes back to the front of the queue, in order.
//! - Control entries and changes of members wait until nothing is in flight.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use prost::Message;
use shardsplit_split::Failpoint;
use shardsplit_storage::{Receipt, Resolved};
use shardsplit_wal::Kind;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::answers::Answers;
use super::control::{self, Order};
use super::{Caller, Hosted, Replica};
use crate::async_store::embedded::blocking;
use crate::cluster::peer::Peers;
use crate::cluster::raft::{Fate, LogId, Proposal};
use crate::cluster::wire::own::RequestId;
use crate::cluster::wire::peer::{self, Directed};
use crate::cluster::{PATIENCE, RETRY_INTERVAL, Visa, no_quorum};
use crate::shard::{Operation, Request, Shard};
use crate::{Error, ErrorKind, Result, telemetry};

/// One batch is resolved while another is replicated. More would only make them smaller.
const FLIGHTS_MAX: usize = 2;

type Errand = (Order, oneshot::Sender<Result<Directed>>);

pub struct Sequencer {
    pub(super) hosted: Arc<Hosted>,
    peers: Arc<Peers>,
    pub(super) caller: Arc<Caller>,
    inbox: mpsc::UnboundedReceiver<Errand>,
    /// Taken from the queue, and not in flight.
    pub(super) taken: Vec<Request>,
    flights: VecDeque<Flight>,
    /// Set while the log of this term is known to end with its own batches. Until then an entry that
    /// it knows nothing of may have the id that a void batch would have had, so none is built on.
    mastered_term: Option<u64>,
    /// Since when requests have waited and none has been answered.
    pub(super) stalled_since: Option<Instant>,
}

/// A batch that has been proposed.
struct Flight {
    id: LogId,
    started: Instant,
    work: Work,
    requests: Vec<Request>,
    fate: BoxFuture<'static, Fate>,
}

struct Work {
    resolved: Arc<Resolved>,
    answers: Arc<Answers>,
    receipts: Vec<Result<Vec<Receipt>>>,
}

fn in_doubt() -> Error {
    Error::new(ErrorKind::Io, format_args!("the write may or may not have been stored: {}", no_quorum()))
}

/// For a request that is in no log of this node's. One with an id may be in another's.
pub fn given_up(visa: &Visa) -> Error {
    if visa.id().is_some() { in_doubt() } else { no_quorum() }
}

impl Sequencer {
    pub fn new(
        hosted: Arc<Hosted>,
        peers: Arc<Peers>,
        caller: Arc<Caller>,
        inbox: mpsc::UnboundedReceiver<Errand>,
    ) -> Self {
        Self {
            hosted,
            peers,
            caller,
            inbox,
            taken: Vec::new(),
            flights: VecDeque::new(),
            mastered_term: None,
            stalled_since: None,
        }
    }

    pub async fn run(mut self, stopping: CancellationToken) {
        while AssertUnwindSafe(stopping.run_until_cancelled(self.serve())).catch_unwind().await.is_err() {
            tracing::error!(shard = self.hosted.group.id, "the sequencer has panicked, and restarts");
            self.return_requests();
            self.mastered_term = None;
            sleep(RETRY_INTERVAL).await;
        }
        self.return_requests();
    }

    /// Puts the unanswered requests back in the queue, but fails those that could be done twice.
    fn return_requests(&mut self) {
        let mut unanswered = Vec::new();
        for request in self.flights.drain(..).flat_map(|flight| flight.requests) {
            match request.visa().id() {
                Some(_) => unanswered.push(request),
                None => request.answer(Err(in_doubt())),
            }
        }
        unanswered.append(&mut self.taken);
        self.hosted.shard().end_turn(unanswered);
    }

    async fn serve(&mut self) {
        let (mut leader, mut applied) = (self.hosted.group.log.leader(), self.hosted.group.applied());
        let mut announced = None;
        loop {
            let (doorbell, known) = (self.hosted.shard().doorbell(), *leader.borrow_and_update());
            if std::mem::replace(&mut announced, known.node) != known.node {
                self.peers.elections.notify(usize::MAX);
            }
            applied.mark_unchanged();
            let errand = self.inbox.try_recv().ok();
            let has_worked = match known.node {
                Some(node) if node == self.peers.own => self.lead(known.term, errand).await,
                Some(_) => self.relay().await,
                None => false,
            };
            let is_waiting = self.hosted.shard().has_requests();
            self.stalled_since = is_waiting.then(|| self.stalled_since.unwrap_or_else(Instant::now));
            let deadline = self.stalled_since.map(|since| since + PATIENCE);
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.hosted.shard().fail_requests(given_up);
                self.stalled_since = None;
            }
            if has_worked {
                continue;
            }
            tokio::select! {
                () = doorbell => {}
                _ = leader.changed() => {}
                // An abort lifts a hold.
                _ = applied.changed(), if is_waiting => {}
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {}
                Some(errand) = self.inbox.recv() => {
                    if known.node == Some(self.peers.own) {
                        self.lead(known.term, Some(errand)).await;
                    }
                }
            }
        }
    }

    /// Proposes until the queue is empty, or an errand has been run, or the term seems lost. Nothing
    /// is in flight afterwards. False if there was nothing to do.
    async fn lead(&mut self, term: u64, mut errand: Option<Errand>) -> bool {
        let (mut has_worked, mut resting_until, mut errand_came) = (false, Instant::now(), Instant::now());
        loop {
            let shard = self.hosted.shard();
            let (doorbell, is_resting) = (shard.doorbell(), resting_until > Instant::now());
            let flights_max = if self.mastered_term == Some(term) { FLIGHTS_MAX } else { 1 };
            let has_room = errand.is_none() && self.flights.len() < flights_max;
            if has_room && !is_resting && self.propose_next(&shard, term).await {
                has_worked = true;
                continue;
            }
            if self.flights.is_empty() && !(is_resting && has_room) {
                shard.end_turn(std::mem::take(&mut self.taken));
                let Some((order, reply)) = errand else { return has_worked };
                self.mastered_term = None;
                if !reply.is_closed() {
                    let _ = reply.send(
                        control::carry_out(&self.hosted, order, self.peers.own, term, errand_came).await,
                    );
                }
                return true;
            }
            let oldest = OptionFuture::from(self.flights.front_mut().map(|flight| &mut flight.fate));
            tokio::select! {
                biased;
                Some(fate) = oldest => {
                    let took = self.flights[0].started.elapsed();
                    self.mastered_term = (fate == Fate::Applied).then_some(term);
                    if !self.land(&shard, fate).await {
                        return true;
                    }
                    let ratio = shard.rest_ratio().max(f64::from_bits(self.hosted.others_rest_ratio.load(Relaxed)));
                    resting_until = Instant::now() + crate::shard::rest_after(took, ratio);
                }
                Some(next) = self.inbox.recv(), if errand.is_none() => (errand, errand_came) = (Some(next), Instant::now()),
                () = doorbell, if has_room && !is_resting => {}
                () = sleep_until(resting_until), if is_resting => {}
            }
        }
    }

    /// False if no request waits, or the shard has stopped.
    async fn propose_next(&mut self, shard: &Arc<Shard>, term: u64) -> bool {
        // Read before the state that the batch is resolved against. If that is newer, the batch is void.
        let applied = *self.hosted.group.applied().borrow();
        let previous = self.flights.back().map(|flight| flight.id).or(applied);
        let Some(previous) = previous.filter(|_| !self.hosted.replica().is_stopped()) else { return false };
        self.take(shard, |visa| visa.follows_a_failure());
        if self.taken.is_empty() {
            return false;
        }
        let _ = shard.commons().failpoints.reach(Failpoint::WritesTaken);
        let operations: Vec<_> =
            self.taken.iter().map(|request| (request.operation.clone(), request.visa().id())).collect();
        let earlier =
            self.flights.iter().map(|flight| (flight.work.resolved.clone(), flight.work.answers.clone()));
        let ((batches, answers), started) = (earlier.unzip::<_, _, Vec<_>, Vec<_>>(), Instant::now());
        let (shard, replica) = (shard.clone(), self.hosted.replica());
        match blocking(move || resolve(&shard, &replica, operations, &batches, &answers)).await {
            Ok((work, proposal)) => {
                // If the sequencer is stopped from here on, it must take the batch to be in doubt.
                let (requests, fate) = (std::mem::take(&mut self.taken), Box::pin(std::future::pending()));
                self.flights.push_back(Flight { id: previous, started, work, requests, fate });
                let flight = self.flights.back_mut().expect("it has just been added");
                (flight.id, flight.fate) = self.hosted.group.propose(proposal, term, previous).await;
            }
            Err(error) => self.taken.drain(..).for_each(|request| request.answer(Err(error.clone()))),
        }
        true
    }

    /// Takes the next requests, and sends back to the nodes that relayed them those that `is_refused`.
    pub(super) fn take(&mut self, shard: &Shard, is_refused: impl Fn(&Visa) -> bool) {
        while self.taken.is_empty() {
            let requests = shard.take_requests();
            if requests.is_empty() {
                return;
            }
            for request in requests {
                match is_refused(request.visa()) {
                    true => request.answer(Err(self.hosted.group.leaderless())),
                    false => self.taken.push(request),
                }
            }
        }
    }

    /// Ends the oldest flight. Unless it was applied, this ends them all and returns false.
    async fn land(&mut self, shard: &Shard, mut fate: Fate) -> bool {
        let (was_applied, mut is_in_doubt) = (fate == Fate::Applied, false);
        while let Some(Flight { started, work, requests, .. }) = self.flights.pop_front() {
            is_in_doubt |= fate == Fate::Unknown;
            match fate {
                Fate::Applied => {
                    telemetry::commit(started.elapsed());
                    self.stalled_since = None;
                    requests
                        .into_iter()
                        .zip(work.receipts)
                        .for_each(|(request, receipts)| request.answer(receipts));
                }
                Fate::Void if !is_in_doubt => self.taken.extend(requests),
                _ => requests.into_iter().for_each(|request| request.answer(Err(in_doubt()))),
            }
            match self.flights.front_mut() {
                Some(next) if !was_applied => fate = (&mut next.fate).await,
                _ => break,
            }
        }
        if is_in_doubt {
            // Its callers' later writes must not overtake it.
            shard.fail_requests(given_up);
        }
        if !was_applied {
            shard.end_turn(std::mem::take(&mut self.taken));
            // A new leader's first entry is not applied yet, or this one is not the leader any more.
            let (mut applied, mut leader) = (self.hosted.group.applied(), self.hosted.group.log.leader());
            tokio::select! {
                _ = applied.changed() => {}
                _ = leader.changed() => {}
                () = sleep(RETRY_INTERVAL / 5) => {}
            }
        }
        was_applied
    }
}

fn resolve(
    shard: &Shard,
    replica: &Replica,
    operations: Vec<(Operation, Option<RequestId>)>,
    earlier_batches: &[Arc<Resolved>],
    earlier_answers: &[Arc<Answers>],
) -> Result<(Work, Proposal)> {
    let (now, mut answers) = (SystemTime::now(), Answers::default());
    let written_ms = replica.answers.lock().read_clock();
    let mut resolver = shard.db.resolver(now, earlier_batches);
    let resolve_once = |(operation, id)| {
        let Some(id) = id else { return shard.resolve(&mut resolver, operation) };
        let mut earlier = Vec::new();
        replica.answers.lock().find(id, &mut earlier)?;
        earlier_answers
            .iter()
            .map(Arc::as_ref)
            .chain([&answers])
            .try_for_each(|known| known.find(id, &mut earlier))?;
        let blank = peer::Answer { id, written_ms, ..Default::default() };
        answers.complete(blank, operation, &earlier, |operation| shard.resolve(&mut resolver, operation))
    };
    let receipts = operations.into_iter().map(resolve_once).collect();
    let mut resolved = resolver.finish();
    resolved.batch.answers = answers.to_list().encode_to_vec().into();
    // A log that refused the entry would stop the group, on every replica.
    shardsplit_wal::check_payload_bytes(resolved.batch.encoded_len())?;
    let proposal = Proposal::new(Kind::Data, &resolved.batch);
    Ok((Work { resolved: Arc::new(resolved), answers: Arc::new(answers), receipts }, proposal))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::raft::decode;
    use crate::{Store, Write};

    #[test]
    fn forward_clock_jump_does_not_drop_cached_responses() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let shard = store.core().layout.load().shards[0].clone();
        let replica = shard.replica().unwrap();
        let create_id = |caller| RequestId { caller, number: 1, ended_below: 1 };
        // The first request has just been applied, under a wall clock that was two hours behind.
        let wall_clock_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let answer =
            peer::Answer { id: create_id(1), written_ms: wall_clock_ms - 7_200_000, ..Default::default() };
        replica.answers.lock().take_in(peer::AnswerList { answers: vec![answer] });

        let operation = Operation::Writes { writes: vec![Write::put("key", "")], atomic: false };
        let (work, _) = resolve(&shard, &replica, vec![(operation, Some(create_id(2)))], &[], &[]).unwrap();
        replica.answers.lock().take_in(decode(work.resolved.batch.answers.clone()).unwrap());
        let mut found = Vec::new();
        replica.answers.lock().find(create_id(1), &mut found).unwrap();
        assert_eq!(found.len(), 1);
    }
}
