//! The backend for a store in this process. The server is built on it too.

mod admin;
mod follow;
mod read;
mod thread_limits;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[cfg(feature = "cluster")]
pub(crate) use self::follow::Follow;
#[cfg(feature = "cluster")]
pub(crate) use self::read::{CHUNK_BYTES_MAX, ITEM_OVERHEAD_BYTES, Lookup, chunks, get};
pub(crate) use self::thread_limits::TaskClass;
#[cfg(feature = "cluster")]
pub(crate) use self::thread_limits::get_pool_size;
use super::request::WhenFull;
use crate::shard::{Escort, Helper, Operation, Papers, Ticket};
use crate::store::write::outcomes;
use crate::{Error, ErrorKind, Job, Outcome, Result, Store};

/// About what a waiting request takes beside its writes.
const REQUEST_OVERHEAD_BYTES: usize = 256;

pub(crate) struct Embedded {
    pub store: Store,
    /// The free bytes of the write queue.
    room: Arc<Semaphore>,
    queue_bytes: u32,
    /// The jobs that callers have lately been told of, so that they can ask how those ended.
    known_jobs: Mutex<VecDeque<Job>>,
}

/// A write keeps its room in the queue until it has ended, even if its caller has left.
struct Admission {
    runtime: Handle,
    _room: OwnedSemaphorePermit,
}

impl Escort for Admission {
    fn lend(&self, helper: Helper) {
        TaskClass::Storage.spawn_blocking(&self.runtime, || helper.run());
    }
}

impl Embedded {
    pub fn new(store: Store, queue_bytes: usize) -> Self {
        let queue_bytes = u32::try_from(queue_bytes.max(1)).unwrap_or(u32::MAX);
        let room = Arc::new(Semaphore::new(queue_bytes as usize));
        Self { store, room, queue_bytes, known_jobs: Mutex::default() }
    }

    pub async fn write(&self, operation: Operation, when_full: WhenFull) -> Result<Vec<Outcome>> {
        let tickets = self.submit([operation], when_full, Papers::default()).await?;
        tickets.into_iter().next().expect("each operation has a ticket").await.map(outcomes)
    }

    /// Queues all of `operations`, in order, or none.
    pub async fn submit(
        &self,
        operations: impl AsRef<[Operation]> + IntoIterator<Item = Operation>,
        when_full: WhenFull,
        mut papers: Papers,
    ) -> Result<Vec<Ticket>> {
        operations.as_ref().iter().try_for_each(|operation| self.store.core().check_room(operation))?;
        let bytes = operations.as_ref().iter().map(|operation| operation.bytes() + REQUEST_OVERHEAD_BYTES);
        let bytes = bytes.sum::<usize>().min(self.queue_bytes as usize) as u32;
        let room = match when_full {
            WhenFull::Refuse => self.room.clone().try_acquire_many_owned(bytes).ok(),
            WhenFull::Wait => self.room.clone().acquire_many_owned(bytes).await.ok(),
        };
        papers.escort =
            Some(Arc::new(Admission { runtime: Handle::current(), _room: room.ok_or_else(busy)? }));
        let layout = self.store.core().layout.load();
        let shards = layout.shards()?;
        Ok(operations.into_iter().map(|operation| Ticket::submit(shards, operation, &papers)).collect())
    }

    /// Makes a blocking call on the store.
    pub async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        TaskClass::Call.run_blocking(move || call(&store)).await
    }
}

impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.store.fmt(f)
    }
}

/// Runs short work on local files. Work that waits for other tasks, or is long, needs another [`TaskClass`].
pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    TaskClass::Storage.run_blocking(call).await
}

fn busy() -> Error {
    metrics::counter!("shardsplit_busy_writes_total").increment(1);
    Error::new(ErrorKind::Busy, "the write queue is full; wait, and try again")
}
