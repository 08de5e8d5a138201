//! Sending concurrent small calls as one request. A request costs many times what a put or a get does.
//!
//! No call waits for company: calls gather only while every lane is taken.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use super::Router;
use super::batch::{Poolable, send_batch};
use crate::{Error, ErrorKind, Result};

/// Requests under way at once.
const LANES: usize = 3;
/// A request that waits on one slow shard must not hold up the calls for others.
const LANE_TIME_MAX: Duration = Duration::from_millis(50);
/// A shard counts as stalled while one of its calls has waited for longer.
const STALL_THRESHOLD: Duration = Duration::from_millis(250);
const CALLS_PER_REQUEST_MAX: usize = 512;
/// A larger call goes by itself.
pub const CALL_BYTES_MAX: usize = 8 << 10;

/// An operation, and the caller who waits for it.
pub struct Call<Q: Poolable> {
    pub operation: Q,
    caller: oneshot::Sender<Result<Q::Output>>,
}

impl<Q: Poolable> Call<Q> {
    pub fn complete(self, outcome: Result<Q::Output>) {
        let _ = self.caller.send(outcome);
    }
}

pub struct Pool<Q: Poolable> {
    router: Arc<Router>,
    queue: mpsc::Sender<Call<Q>>,
    /// It has lanes of its own, or the calls of a stalled shard would take them all.
    stalled_queue: mpsc::Sender<Call<Q>>,
    overdue_counts: Arc<OverdueCounts>,
}

/// How many overdue calls each shard has, by its last hash.
type OverdueCounts = Mutex<HashMap<u32, usize>>;

/// Counts a call as overdue until it is dropped.
struct OverdueGuard {
    counts: Arc<OverdueCounts>,
    shard_end: u32,
}

impl OverdueGuard {
    fn new(counts: Arc<OverdueCounts>, shard_end: u32) -> Self {
        *counts.lock().entry(shard_end).or_default() += 1;
        Self { counts, shard_end }
    }
}

impl Drop for OverdueGuard {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        if let Some(count @ 2..) = counts.remove(&self.shard_end) {
            counts.insert(self.shard_end, count - 1);
        }
    }
}

impl<Q: Poolable> Pool<Q> {
    /// Dropping the pool ends its tasks.
    pub fn start(router: &Arc<Router>) -> Self {
        let [queue, stalled_queue] = [(); 2].map(|()| {
            let (sender, receiver) = mpsc::channel(CALLS_PER_REQUEST_MAX);
            tokio::spawn(dispatch_calls(router.clone(), receiver));
            sender
        });
        Self { router: router.clone(), queue, stalled_queue, overdue_counts: Arc::default() }
    }

    /// Returns `None` if the operation has not been done, and must be sent by itself.
    pub async fn call(&self, operation: Q) -> Result<Option<Q::Output>> {
        let shard_end = self.router.find_shard_end(operation.routing_hash());
        let is_stalled = self.overdue_counts.lock().contains_key(&shard_end);
        let (caller, mut outcome) = oneshot::channel();
        let queue = if is_stalled { &self.stalled_queue } else { &self.queue };
        let _ = queue.send(Call { operation, caller }).await;
        let outcome = match timeout(STALL_THRESHOLD, &mut outcome).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let _overdue = OverdueGuard::new(self.overdue_counts.clone(), shard_end);
                outcome.await
            }
        };
        match outcome {
            Ok(Err(error)) if error.kind() == ErrorKind::Busy => Ok(None),
            Ok(outcome) => outcome.map(Some),
            Err(_) => Err(Error::new(ErrorKind::Io, "the runtime that the client was made in has shut down")),
        }
    }
}

async fn dispatch_calls<Q: Poolable>(router: Arc<Router>, mut queue: mpsc::Receiver<Call<Q>>) {
    let (lanes, mut calls) = (Arc::new(Semaphore::new(LANES)), Vec::new());
    while let Ok(lane) = lanes.clone().acquire_owned().await
        && queue.recv_many(&mut calls, CALLS_PER_REQUEST_MAX).await > 0
    {
        // A write whose caller has given up is better never sent than sent late.
        calls.retain(|call| !call.caller.is_closed());
        let batch = send_batch(router.clone(), std::mem::take(&mut calls));
        tokio::spawn(async move {
            let mut batch = std::pin::pin!(batch);
            let is_overdue = timeout(LANE_TIME_MAX, &mut batch).await.is_err();
            drop(lane);
            if is_overdue {
                batch.await;
            }
        });
    }
}
