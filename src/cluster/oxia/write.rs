//! Batches of writes, and streams of them.
//!
//! Clients send again whatever has had no answer. So a stream answers every batch that it has queued
//! before it fails, and queues none after one that it has refused.

use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::{Result, failed, unsupported};
use crate::async_store::request::WhenFull;
use crate::cluster::server::{Node, Streamed, observe};
use crate::cluster::wire::{error, oxia};
use crate::shard::{Operation, Papers, Ticket};
use crate::{Condition, Error, ErrorKind, HashRange, Key, KeyRange, Outcome, Write};

/// A stream reads no further while so many of its writes have answers that the client has not taken.
const UNANSWERED_WRITES_MAX: usize = 1 << 16;
/// A batch counts as at least so many, which allows 1,024 in flight, as Oxia does.
const BATCH_WEIGHT_MIN: usize = 64;

/// One write of a batch, by its place in the request's three lists.
#[derive(Clone, Copy)]
enum Step {
    Put(usize),
    Delete(usize),
    DeleteRange(usize),
}

/// A batch that has been queued.
pub struct Pending {
    tickets: Vec<Ticket>,
    /// In the order of their receipts. A range delete has none.
    steps: Vec<Step>,
    response: oxia::WriteResponse,
}

pub fn stream(
    node: Arc<Node>,
    shard: i64,
    hashes: HashRange,
    mut requests: Streaming<oxia::WriteRequest>,
) -> Streamed<oxia::WriteResponse> {
    let (sender, receiver) = mpsc::unbounded_channel();
    // The response stream would not do for this: it stands still while the client is not reading,
    // and would keep its turn at the write queue meanwhile.
    tokio::spawn(async move {
        let unanswered = Arc::new(Semaphore::new(UNANSWERED_WRITES_MAX));
        let queue_all = async {
            while let Some(request) = requests.message().await? {
                let started = Instant::now();
                if request.shard.is_some_and(|named| named != shard) {
                    return Err(Status::invalid_argument(format!("this stream is for shard {shard} alone")));
                }
                node.led_hashes_of(Some(shard))?;
                let writes = request.puts.len() + request.deletes.len() + request.delete_ranges.len();
                let weight = writes.clamp(BATCH_WEIGHT_MIN, UNANSWERED_WRITES_MAX) as u32;
                // The request is in memory meanwhile, at the cost of all clients.
                let room =
                    timeout(node.options.stall_timeout, unanswered.clone().acquire_many_owned(weight)).await;
                let room =
                    room.map_err(|_| error::turned_away("the stream's answers are not being taken"))?;
                // Nothing is awaited between queueing a batch and passing it on.
                let _ = sender.send(Ok((submit(&node, hashes, request).await?, started, room)));
            }
            Ok(())
        };
        let ended = tokio::select! {
            biased;
            () = sender.closed() => Ok(()),
            () = node.stopping.cancelled() => Err(Node::stopped()),
            ended = queue_all => ended,
        };
        if let Err(status) = ended {
            let _ = sender.send(Err(status));
        }
    });
    let answer_next = |mut receiver: mpsc::UnboundedReceiver<Result<(Pending, _, _)>>| async move {
        let Some((pending, started, _room)) = receiver.recv().await.transpose()? else { return Ok(None) };
        let response = pending.answer().await?;
        observe("WriteStream", started);
        Ok(Some((response, receiver)))
    };
    stream::try_unfold(receiver, answer_next).boxed()
}

/// Queues all of a batch, or none of it.
pub async fn submit(node: &Node, hashes: HashRange, request: oxia::WriteRequest) -> Result<Pending> {
    let (mut steps, mut operations) = (in_order(&request), Vec::new());
    for &step in &steps {
        match step {
            Step::Put(index) => add(&mut operations, put(&request.puts[index])?, hashes)?,
            Step::Delete(index) => delete(&mut operations, &request.deletes[index], hashes)?,
            Step::DeleteRange(index) => {
                let oxia::DeleteRangeRequest { start_inclusive: start, end_exclusive: end, .. } =
                    &request.delete_ranges[index];
                // To Oxia, a range that ends before it starts is merely empty.
                let keys =
                    KeyRange { start: start.clone(), end: (!end.is_empty()).then(|| end.max(start).clone()) };
                operations.push(Operation::delete_range(keys, hashes).map_err(failed)?);
            }
        }
    }
    steps.retain(|step| !matches!(step, Step::DeleteRange(_)));
    let response = oxia::WriteResponse {
        puts: vec![Default::default(); request.puts.len()],
        deletes: vec![Default::default(); request.deletes.len()],
        delete_ranges: vec![Default::default(); request.delete_ranges.len()],
    };
    drop(request);
    let tickets =
        node.embedded.submit(operations, WhenFull::Wait, Papers::default()).await.map_err(failed)?;
    Ok(Pending { tickets, steps, response })
}

fn in_order(request: &oxia::WriteRequest) -> Vec<Step> {
    let mut steps: Vec<_> = (0..request.puts.len()).map(Step::Put).collect();
    steps.extend((0..request.deletes.len()).map(Step::Delete));
    steps.extend((0..request.delete_ranges.len()).map(Step::DeleteRange));
    steps.sort_by_key(|step| match *step {
        Step::Put(index) => request.puts[index].op_index,
        Step::Delete(index) => request.deletes[index].op_index,
        Step::DeleteRange(index) => request.delete_ranges[index].op_index,
    });
    steps
}

fn condition(expected_version: Option<i64>) -> Option<Condition> {
    // No record has a version as high as any other negative number makes.
    expected_version
        .map(|version| if version == -1 { Condition::Absent } else { Condition::Version(version as u64) })
}

fn put(put: &oxia::PutRequest) -> Result<Write> {
    let features = [
        (put.session_id.is_some(), "sessions or ephemeral records"),
        (put.sequence_key_delta.is_some(), "sequence keys"),
        (put.secondary_indexes.is_some(), "secondary indexes"),
        (put.override_version_id.or(put.override_modifications_count).is_some(), "version overrides"),
    ];
    if let Some((_, feature)) = features.into_iter().find(|(is_used, _)| *is_used) {
        return Err(unsupported(feature));
    }
    let write = Write::put(Key { key: &put.key, partition_key: put.partition_key.as_deref() }, &put.value);
    Ok(condition(put.expected_version_id).into_iter().fold(write, Write::only_if))
}

fn delete(operations: &mut Vec<Operation>, delete: &oxia::DeleteRequest, hashes: HashRange) -> Result<()> {
    let (key, condition) = (Key::new(&delete.key), condition(delete.expected_version_id));
    if let Some(partition_key) = &delete.partition_key {
        let write = Write::delete(key.in_partition(partition_key));
        return add(operations, condition.into_iter().fold(write, Write::only_if), hashes);
    }
    key.check().map_err(|error| failed(error.into()))?;
    // A copy, or the key would keep the whole request in memory, unknown to the queue.
    let delete = (bytes::Bytes::copy_from_slice(&delete.key), condition);
    match operations.last_mut() {
        Some(Operation::DeleteKeys { deletes, .. }) => deletes.push(delete),
        _ => operations.push(Operation::DeleteKeys { deletes: vec![delete], hashes }),
    }
    Ok(())
}

fn add(operations: &mut Vec<Operation>, write: Write, hashes: HashRange) -> Result<()> {
    write.check().map_err(|error| failed(error.into()))?;
    if !hashes.contains(write.hash()) {
        return Err(Status::invalid_argument(format!(
            "a write has the hash {}, and its shard owns {hashes}; the client must route by XXH3",
            write.hash()
        )));
    }
    match operations.last_mut() {
        Some(Operation::Writes { writes, .. }) => writes.push(write),
        _ => operations.push(Operation::Writes { writes: vec![write], atomic: false }),
    }
    Ok(())
}

impl Pending {
    pub async fn answer(self) -> Result<oxia::WriteResponse> {
        let Self { tickets, steps, mut response } = self;
        let mut steps = steps.into_iter();
        for ticket in tickets {
            // Part of the batch may be stored, so this must be no error that a client retries.
            let in_doubt = |error| error::failed(Error::new(ErrorKind::Io, error));
            for ((outcome, stamp), step) in ticket.await.map_err(in_doubt)?.into_iter().zip(&mut steps) {
                let status = i32::from(match outcome {
                    Outcome::Stored(_) | Outcome::Deleted => oxia::Status::Ok,
                    Outcome::Absent => oxia::Status::KeyNotFound,
                    Outcome::Conflict(_) => oxia::Status::UnexpectedVersionId,
                });
                match step {
                    Step::Put(index) => {
                        response.puts[index] = oxia::PutResponse { status, version: stamp.map(Into::into) }
                    }
                    Step::Delete(index) => response.deletes[index].status = status,
                    Step::DeleteRange(_) => {}
                }
            }
        }
        Ok(response)
    }
}
