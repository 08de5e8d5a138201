//! Point reads and ordered scans.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt, TryStreamExt};
use shardsplit_storage::Direction;

use super::request::{Chunks, OwnedKey, ScanRequest, Scope};
use super::{AsyncStore, either};
use crate::{AsKey, Key, KeyRange, Record, Result, ShardId};

/// The ordered reads of a type that has `fn walk(&self, KeyRange, Direction) -> AsyncScan`.
macro_rules! ordered_reads {
    () => {
        /// The records whose keys are in `keys`, by key and then by partition key.
        pub fn scan(&self, keys: impl Into<KeyRange>) -> AsyncScan {
            self.walk(keys.into(), Direction::Forward)
        }

        /// Like [`Self::scan`], from the last record to the first.
        pub fn scan_reverse(&self, keys: impl Into<KeyRange>) -> AsyncScan {
            self.walk(keys.into(), Direction::Reverse)
        }

        /// The last record whose key is `key` or below.
        pub async fn floor(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.scan_reverse(..=key).limit(1).try_next().await
        }

        /// The last record whose key is below `key`.
        pub async fn lower(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.scan_reverse(..key).limit(1).try_next().await
        }

        /// The first record whose key is `key` or above.
        pub async fn ceiling(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.scan(key..).limit(1).try_next().await
        }

        /// The first record whose key is above `key`.
        pub async fn higher(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.scan(KeyRange::after(key)).limit(1).try_next().await
        }
    };
}

/// # Reads
///
/// A read sees every write that was acknowledged before it was first polled.
impl AsyncStore {
    /// The value under `key`.
    pub async fn get(&self, key: impl AsKey) -> Result<Option<Vec<u8>>> {
        Ok(self.get_record(key).await?.map(|record| record.value))
    }

    /// The record under `key`, with its version and timestamps.
    pub async fn get_record(&self, key: impl AsKey) -> Result<Option<Record>> {
        if let Some(found) = self.embedded().and_then(|store| store.get_cached(key.as_key())) {
            // A task that gets in a loop must still let others run.
            tokio::task::coop::consume_budget().await;
            return Ok(found);
        }
        Ok(self.multi_get([key]).await?.pop().flatten())
    }

    /// The records under `keys`, in that order, in one request.
    pub async fn multi_get(&self, keys: impl IntoIterator<Item = impl AsKey>) -> Result<Vec<Option<Record>>> {
        let keys = keys.into_iter().map(OwnedKey::checked).collect::<Result<Vec<_>>>()?;
        either!(self, backend => backend.get(keys)).try_concat().await
    }

    ordered_reads!();

    /// Like [`Self::scan`], over one shard.
    pub fn scan_shard(&self, shard: ShardId, keys: impl Into<KeyRange>) -> AsyncScan {
        AsyncScan::new(self, Scope::Shard(shard), keys.into(), Direction::Forward)
    }

    /// The records under `partition_key`.
    pub fn partition(&self, partition_key: impl AsRef<[u8]>) -> AsyncPartition {
        AsyncPartition { store: self.clone(), partition_key: partition_key.as_ref().into() }
    }

    fn walk(&self, keys: KeyRange, direction: Direction) -> AsyncScan {
        AsyncScan::new(self, Scope::Store, keys, direction)
    }
}

/// The records under one partition key: see [`Partition`](crate::Partition). Each scan shows them at
/// one instant.
#[derive(Clone, Debug)]
pub struct AsyncPartition {
    store: AsyncStore,
    partition_key: Vec<u8>,
}

impl AsyncPartition {
    /// Names one of its records, for any read or write of the [`AsyncStore`].
    pub fn key<'a>(&'a self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Key<'a> {
        Key::new(key).in_partition(&self.partition_key)
    }

    ordered_reads!();

    fn walk(&self, keys: KeyRange, direction: Direction) -> AsyncScan {
        AsyncScan::new(&self.store, Scope::Partition(self.partition_key.clone()), keys, direction)
    }
}

/// A stream of records in key order. It shows each shard as it was when the stream was first polled,
/// and reads ahead by 1 MiB at most. An error is its last item.
#[must_use]
pub struct AsyncScan {
    /// Until it is first polled.
    unsent: Option<(AsyncStore, ScanRequest)>,
    chunks: Option<Chunks<Record>>,
    chunk: std::vec::IntoIter<Record>,
}

impl AsyncScan {
    fn new(store: &AsyncStore, scope: Scope, keys: KeyRange, direction: Direction) -> Self {
        let request = ScanRequest { scope, keys, direction, with_values: true, limit: None };
        Self { unsent: Some((store.clone(), request)), chunks: None, chunk: Default::default() }
    }

    /// Lists the records with empty values, which saves copying them. Call it before polling.
    pub fn without_values(mut self) -> Self {
        self.unsent.iter_mut().for_each(|(_, request)| request.with_values = false);
        self
    }

    /// Ends after so many records, and reads no further. Call it before polling.
    pub fn limit(mut self, records: usize) -> Self {
        self.unsent.iter_mut().for_each(|(_, request)| request.limit = Some(records));
        self
    }
}

impl Stream for AsyncScan {
    type Item = Result<Record>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if let Some((store, request)) = self.unsent.take() {
            self.chunks = Some(either!(store, backend => backend.scan(request)));
        }
        loop {
            if let Some(record) = self.chunk.next() {
                return Poll::Ready(Some(Ok(record)));
            }
            let Some(chunks) = &mut self.chunks else { return Poll::Ready(None) };
            match ready!(chunks.poll_next_unpin(context)) {
                Some(Ok(chunk)) => self.chunk = chunk.into_iter(),
                last => {
                    self.chunks = None;
                    return Poll::Ready(last.and_then(Result::err).map(Err));
                }
            }
        }
    }
}
