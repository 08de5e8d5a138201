//! Passing the writes that reach a follower on to the leader.
//!
//! One group is on its way at a time, and each write has an id by then, so they keep their order and
//! can be sent again. A node that does not lead sends a relayed write back. Only if the sender has no
//! replica does a follower pass it on, since such a sender learns of leaders and of splits late.

use std::sync::Arc;

use bytes::Bytes;
use shardsplit_storage::Receipt;
use tokio::time::{Instant, sleep, timeout_at};

use super::Visa;
use super::sequencer::Sequencer;
use crate::cluster::peer::{Lane, said};
use crate::cluster::wire::all;
use crate::cluster::wire::own::{self, RequestId};
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::{self, relayed};
use crate::cluster::{PATIENCE, RETRY_INTERVAL};
use crate::core::Core;
use crate::shard::{Escort, Helper, Operation, Papers, Ticket};
use crate::{Error, ErrorKind, Key, Result, Write};

impl Sequencer {
    /// Relays the next group. False if there was nothing to do.
    pub(super) async fn relay(&mut self) -> bool {
        let (hosted, shard) = (self.hosted.clone(), self.hosted.shard());
        if hosted.replica().is_stopped() {
            return false;
        }
        let is_blank = shard.db.is_blank();
        self.take(&shard, |visa| {
            visa.is_relayed() && (is_blank || !visa.may_pass_on || visa.follows_a_failure())
        });
        if self.taken.is_empty() {
            shard.end_turn(Vec::new());
            return false;
        }
        let mut operations = Vec::new();
        for request in &mut self.taken {
            if request.visa().id().is_none() {
                *request.visa_mut() = self.caller.issue();
            }
            operations.extend(request.visa().id().map(|id| to_wire(id, request.operation.clone())));
        }
        let (mut applied, deadline) =
            (hosted.group.applied(), *self.stalled_since.get_or_insert_with(Instant::now) + PATIENCE);
        let results = tokio::select! {
            say = timeout_at(deadline, hosted.group.ask_leader(Lane::Log, Ask::Relay(peer::Relay { operations, may_pass_on: is_blank }))) => {
                say.ok().and_then(|say| said!(say, Relayed).ok()).unwrap_or_default().results
            }
            // The leader may be waiting for this replica's children, which wait for the turn to end.
            _ = applied.wait_for(|_| hosted.replica().is_stopped()) => Vec::new(),
        };
        let (mut results, mut unanswered) = (results.into_iter(), Vec::new());
        for request in self.taken.drain(..) {
            let may_pass = |error: &Error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io);
            match results.next().map(from_wire).filter(|result| !result.as_ref().is_err_and(may_pass)) {
                Some(receipts) => {
                    self.stalled_since = None;
                    request.answer(receipts);
                }
                None => unanswered.push(request),
            }
        }
        let must_retry = !unanswered.is_empty();
        shard.end_turn(unanswered);
        if must_retry {
            sleep(RETRY_INTERVAL / 5).await;
        }
        true
    }
}

/// Its writes have their room in the queue of the node that relays them.
struct Relayer;

impl Escort for Relayer {
    fn lend(&self, _: Helper) {
        unreachable!("a replica's sequencer commits its writes")
    }
}

/// Queues what another node has relayed, before it returns, and then waits for the receipts.
pub fn take_relay(core: &Core, relay: peer::Relay) -> Result<impl Future<Output = peer::Relayed> + use<>> {
    let (layout, has_failed) = (core.layout.load(), Arc::default());
    let shards = layout.shards()?;
    let submit = |operation: peer::Operation| {
        let mut visa = Visa::of(Some(operation.id), Some(Arc::clone(&has_failed)));
        visa.may_pass_on = relay.may_pass_on;
        Ticket::submit(shards, operation.into(), &Papers { escort: Some(Arc::new(Relayer)), visa })
    };
    let tickets: Vec<_> = relay.operations.into_iter().map(submit).collect();
    Ok(async {
        let mut results = Vec::new();
        for ticket in tickets {
            let receipts = ticket.await;
            let failure = receipts.as_ref().err().cloned().map(Into::into);
            let receipts = receipts.into_iter().flatten().map(|receipt| peer::Receipt::of(0, receipt));
            results.push(relayed::Result { receipts: receipts.collect(), failure });
        }
        peer::Relayed { results }
    })
}

fn from_wire(result: relayed::Result) -> Result<Vec<Receipt>> {
    result
        .failure
        .map_or_else(|| Ok(result.receipts.iter().map(Into::into).collect()), |failure| Err(failure.into()))
}

fn to_wire(id: RequestId, operation: Operation) -> peer::Operation {
    let blank = peer::Operation { id, ..Default::default() };
    match operation {
        Operation::Writes { writes, atomic } => peer::Operation { writes: all(writes), atomic, ..blank },
        Operation::DeleteRange { keys, hashes } => {
            peer::Operation { keys: Some(keys.into()), hashes: Some(hashes), ..blank }
        }
        Operation::DeleteKeys { deletes, hashes } => {
            let delete = |(key, condition): (Bytes, Option<_>)| {
                own::Write::from(condition.into_iter().fold(Write::delete(Key::new(&key)), Write::only_if))
            };
            peer::Operation {
                writes: deletes.into_iter().map(delete).collect(),
                hashes: Some(hashes),
                ..blank
            }
        }
    }
}

impl From<peer::Operation> for Operation {
    fn from(peer::Operation { writes, atomic, hashes, keys, .. }: peer::Operation) -> Self {
        match (hashes, keys) {
            (None, _) => Self::Writes { writes: all(writes), atomic },
            (Some(hashes), Some(keys)) => Self::DeleteRange { keys: keys.into(), hashes },
            (Some(hashes), None) => {
                let delete = |write: own::Write| (write.key.clone(), Write::from(write).condition());
                Self::DeleteKeys { deletes: writes.into_iter().map(delete).collect(), hashes }
            }
        }
    }
}
