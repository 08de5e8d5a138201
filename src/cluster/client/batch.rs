//! Sending a pool's calls, so that each gets its own outcome as soon as its shard has one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::Status;

use super::data::incomplete;
use super::pool::Call;
use super::{Link, Manner, Repeat, Router};
use crate::async_store::request::OwnedKey;
use crate::cluster::Visa;
use crate::cluster::wire::{all, error, own};
use crate::{AsKey, Error, ErrorKind, Outcome, Record, Result, Write};

/// The outputs, or the common failure, of the operations at some indexes of a request.
type PartialResponses<T> = BoxStream<'static, std::result::Result<(Vec<u32>, Result<Vec<T>>), Status>>;

/// An operation on one record, which can share a request with others.
pub trait Poolable: Clone + Send + Sync + 'static {
    type Output: Send + 'static;
    const IS_WRITE: bool;

    fn routing_hash(&self) -> u32;

    fn send_all(
        link: Link,
        operations: Vec<Self>,
        id: Option<own::RequestId>,
    ) -> impl Future<Output = std::result::Result<PartialResponses<Self::Output>, Status>> + Send;
}

impl Poolable for Write {
    type Output = Outcome;
    const IS_WRITE: bool = true;

    fn routing_hash(&self) -> u32 {
        self.hash()
    }

    async fn send_all(
        link: Link,
        writes: Vec<Self>,
        id: Option<own::RequestId>,
    ) -> std::result::Result<PartialResponses<Outcome>, Status> {
        let responses = link.data().write_each(own::WriteEachRequest { writes: all(writes), id }).await?;
        let parse = |own::WriteEachResponse { indexes, outcomes, failure }| {
            (indexes, failure.map_or_else(|| Ok(all(outcomes)), |failure| Err(failure.into())))
        };
        Ok(responses.into_inner().map_ok(parse).boxed())
    }
}

impl Poolable for OwnedKey {
    type Output = Option<Record>;
    const IS_WRITE: bool = false;

    fn routing_hash(&self) -> u32 {
        self.as_key().hash()
    }

    async fn send_all(
        link: Link,
        keys: Vec<Self>,
        _: Option<own::RequestId>,
    ) -> std::result::Result<PartialResponses<Option<Record>>, Status> {
        let responses = link.data().get_each(own::GetRequest { keys: all(keys) }).await?;
        let parse = |own::GetEachResponse { indexes, answers, failure }| {
            let records = answers.into_iter().map(|answer| answer.record.map(Record::try_from).transpose());
            (indexes, failure.map_or_else(|| records.collect(), |failure| Err(failure.into())))
        };
        Ok(responses.into_inner().map_ok(parse).boxed())
    }
}

/// Sends one request to each leader, so that a node that has failed delays only its own shards. A call
/// that gets [`Busy`](ErrorKind::Busy) has not been done, and its caller sends it again by itself.
pub async fn send_batch<Q: Poolable>(router: Arc<Router>, calls: Vec<Call<Q>>) {
    let groups = router.group_by_leader(calls, |call| call.operation.routing_hash());
    join_all(groups.into_iter().map(|calls| send_to_leader(&router, calls))).await;
}

async fn send_to_leader<Q: Poolable>(router: &Arc<Router>, calls: Vec<Call<Q>>) {
    let (visa, repeat) = if Q::IS_WRITE { router.new_visa() } else { (Visa::default(), Repeat::Harmless) };
    let hash = calls[0].operation.routing_hash();
    // A retry has the same id, and only the calls that have no outcome. The server answers all writes
    // of one hash together, which is what it needs to do each of them once.
    let pending = Mutex::new(Vec::from_iter(calls.into_iter().map(Some)));
    let (pending, was_sent, id) = (&pending, &AtomicBool::new(false), visa.id());
    let send = |link: Link| async move {
        let is_retry = was_sent.swap(true, Relaxed);
        let operations: Vec<_> = {
            let mut pending = pending.lock();
            pending.retain(Option::is_some);
            pending.iter().flatten().map(|call| call.operation.clone()).collect()
        };
        let (mut responses, mut retry_cause) = (Q::send_all(link, operations, id).await?, None);
        while let Some((indexes, outputs)) = responses.try_next().await? {
            let mut pending = pending.lock();
            let calls = indexes.iter().map(|&index| pending.get_mut(index as usize).and_then(Option::take));
            match outputs {
                Ok(outputs) => {
                    for (output, call) in outputs.into_iter().zip(calls) {
                        if let Some(call) = call {
                            call.complete(Ok(output));
                        }
                    }
                }
                Err(error) if router.is_cluster() && must_retry(&error, repeat, is_retry) => {
                    retry_cause = Some(error)
                }
                Err(error) => {
                    // The cause may be one operation of the shard's group, as a full node refuses only puts.
                    let was_not_applied = !Q::IS_WRITE || error.kind() == ErrorKind::Refused;
                    let error = if was_not_applied { Error::new(ErrorKind::Busy, error) } else { error };
                    calls.flatten().for_each(|call| call.complete(Err(error.clone())));
                }
            }
        }
        match pending.lock().iter().all(Option::is_none) {
            true => Ok(()),
            false => Err(error::to_status(&retry_cause.unwrap_or_else(incomplete))),
        }
    };
    if let Err(error) = router.call(hash, Manner { repeat, is_pooled: true, is_bounded: true }, send).await {
        pending.lock().drain(..).flatten().for_each(|call| call.complete(Err(error.clone())));
    }
}

/// A refusal of a write is not its outcome if an earlier attempt may have stored it.
fn must_retry(error: &Error, repeat: Repeat, is_retry: bool) -> bool {
    match error.kind() {
        ErrorKind::Unavailable => true,
        ErrorKind::Io => repeat == Repeat::ById,
        ErrorKind::Busy | ErrorKind::Refused => repeat == Repeat::ById && is_retry,
        _ => false,
    }
}
