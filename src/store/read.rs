//! Point reads and ordered scans.

use std::sync::Arc;

use shardsplit_storage::{Cursor, Direction, Merged, ReadMode};

use crate::core::in_a_cluster;
use crate::layout::{Layout, shares};
use crate::lock::DirLock;
use crate::{AsKey, HashRange, Key, KeyRange, Record, Result, ShardId, Store};

/// The ordered reads of a type that has `fn walk(&self, KeyRange, Direction, limit) -> Scan`.
macro_rules! ordered_reads {
    () => {
        /// The records whose keys are in `keys`, by key and then by partition key.
        pub fn scan(&self, keys: impl Into<KeyRange>) -> Scan {
            self.walk(keys.into(), Direction::Forward, None)
        }

        /// Like [`Self::scan`], from the last record to the first.
        pub fn scan_reverse(&self, keys: impl Into<KeyRange>) -> Scan {
            self.walk(keys.into(), Direction::Reverse, None)
        }

        /// The last record whose key is `key` or below.
        pub fn floor(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.walk((..=key).into(), Direction::Reverse, Some(1)).next().transpose()
        }

        /// The last record whose key is below `key`.
        pub fn lower(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.walk((..key).into(), Direction::Reverse, Some(1)).next().transpose()
        }

        /// The first record whose key is `key` or above.
        pub fn ceiling(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.walk((key..).into(), Direction::Forward, Some(1)).next().transpose()
        }

        /// The first record whose key is above `key`.
        pub fn higher(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
            self.walk(KeyRange::after(key), Direction::Forward, Some(1)).next().transpose()
        }
    };
}
pub(super) use ordered_reads;

/// # Reads
///
/// A read sees every write that was acknowledged before it began. None waits for a split, or fails
/// because of one.
impl Store {
    /// The value under `key`.
    pub fn get(&self, key: impl AsKey) -> Result<Option<Vec<u8>>> {
        let key = key.as_key();
        key.check()?;
        if self.core().commons.is_replicated() {
            return Ok(self.get_record(key)?.map(|record| record.value));
        }
        Ok(self.core().layout.load().owner_of(key.hash())?.read(key).get(key)?)
    }

    /// The record under `key`, with its version and timestamps.
    pub fn get_record(&self, key: impl AsKey) -> Result<Option<Record>> {
        let key = key.as_key();
        key.check()?;
        if self.core().commons.is_replicated() {
            return Ok(self.multi_get([key])?.pop().flatten());
        }
        Ok(self.core().layout.load().owner_of(key.hash())?.read(key).get_record(key)?)
    }

    /// The answer to a get, if memory alone has it. It never blocks.
    #[cfg(feature = "async")]
    pub(crate) fn get_cached(&self, key: Key) -> Option<Option<Record>> {
        if key.check().is_err() || self.core().commons.is_replicated() {
            return None;
        }
        self.core().layout.load().owner_of(key.hash()).ok()?.get_cached(key)
    }

    /// The records under `keys`, in that order. To read several at one instant, use a
    /// [`Snapshot`](crate::Snapshot).
    pub fn multi_get(&self, keys: impl IntoIterator<Item = impl AsKey>) -> Result<Vec<Option<Record>>> {
        in_a_cluster!(self.core(), cluster => {
            let keys = keys.into_iter().map(crate::async_store::request::OwnedKey::checked);
            return cluster.get_blocking(keys.collect::<Result<_>>()?)
        });
        keys.into_iter().map(|key| self.get_record(key)).collect()
    }

    ordered_reads!();

    /// Like [`Self::scan`], over one shard.
    pub fn scan_shard(&self, shard: ShardId, keys: impl Into<KeyRange>) -> Scan {
        self.scan_in(Scope::Shard(shard), keys.into(), Direction::Forward, None)
    }

    fn walk(&self, keys: KeyRange, direction: Direction, limit: Option<usize>) -> Scan {
        self.scan_in(Scope::Store, keys, direction, limit)
    }

    pub(super) fn scan_in(
        &self,
        scope: Scope,
        keys: KeyRange,
        direction: Direction,
        limit: Option<usize>,
    ) -> Scan {
        self.run_scan(&ScanRequest { scope, keys, direction, with_values: true, limit })
    }

    pub(crate) fn run_scan(&self, request: &ScanRequest) -> Scan {
        let open = || {
            in_a_cluster!(self.core(), cluster => return cluster.scan_blocking(request));
            let layout = self.core().layout.load();
            Ok(Scan::open(&layout, &[request.hashes(&layout)?], request))
        };
        open().unwrap_or_else(|error| Scan::new(Err(error), None))
    }
}

#[derive(Clone)]
pub(crate) struct ScanRequest {
    pub scope: Scope,
    pub keys: KeyRange,
    pub direction: Direction,
    pub with_values: bool,
    pub limit: Option<usize>,
}

#[derive(Clone)]
pub(crate) enum Scope {
    Store,
    Partition(Vec<u8>),
    /// It is scanned forward only.
    Shard(ShardId),
}

impl ScanRequest {
    pub fn hashes(&self, layout: &Layout) -> Result<HashRange> {
        Ok(match &self.scope {
            Scope::Store => HashRange::ALL,
            Scope::Partition(partition_key) => HashRange::only(Key::new(partition_key).hash()),
            Scope::Shard(shard) => layout.shard(*shard)?.hashes,
        })
    }
}

/// Records in key order. It shows each shard as it was when the scan was made, whatever is written
/// or split later, and keeps those files until it ends or is dropped. An error is its last item.
#[must_use]
pub struct Scan {
    /// `None` once it has ended.
    source: Option<Result<Source>>,
    partition_key: Option<Vec<u8>>,
    with_values: bool,
    /// How many more it may give.
    left: usize,
    /// The cursors move only when the next record is asked for.
    started: bool,
}

enum Source {
    Cursors(Merged, #[expect(dead_code)] Arc<DirLock>),
    /// Some come from other nodes.
    #[cfg(feature = "cluster")]
    Records(Box<dyn Iterator<Item = Result<Record>> + Send>),
}

impl Scan {
    /// Of the records in `hashes` that `layout` has, as it stands.
    pub(crate) fn open(layout: &Layout, hashes: &[HashRange], request: &ScanRequest) -> Self {
        let span = request.keys.span();
        let partition_key =
            if let Scope::Partition(name) = &request.scope { Some(name.clone()) } else { None };
        let cursors = layout.shards().map(|shards| {
            let cursors = hashes.iter().flat_map(|&hashes| shares(shards, hashes)).map(|(shard, hashes)| {
                match &partition_key {
                    Some(name) => shard.traffic.count_read(Key::new("").in_partition(name)),
                    None => shard.traffic.count_spanning(),
                }
                shard.db.cursor(&span, request.direction, ReadMode::Serving).within(hashes)
            });
            (cursors.collect(), shards[0].lock.clone())
        });
        let left = request.limit.unwrap_or(usize::MAX);
        Self { with_values: request.with_values, left, ..Self::new(cursors, partition_key) }
    }

    pub(crate) fn new(cursors: Result<(Vec<Cursor>, Arc<DirLock>)>, partition_key: Option<Vec<u8>>) -> Self {
        let source = cursors.and_then(|(cursors, lock)| Ok(Source::Cursors(Merged::new(cursors)?, lock)));
        Self { source: Some(source), partition_key, with_values: true, left: usize::MAX, started: false }
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn of(records: impl Iterator<Item = Result<Record>> + Send + 'static) -> Self {
        let source = Some(Ok(Source::Records(Box::new(records))));
        Self { source, partition_key: None, with_values: true, left: usize::MAX, started: false }
    }

    /// Lists the records with empty values, which saves copying them.
    pub fn without_values(self) -> Self {
        Self { with_values: false, ..self }
    }

    #[inline]
    fn next_record(&mut self) -> Result<Option<Record>> {
        let Some((source, left)) = self.source.as_mut().zip(self.left.checked_sub(1)) else {
            return Ok(None);
        };
        self.left = left;
        #[cfg_attr(not(feature = "cluster"), allow(clippy::infallible_destructuring_match))]
        let records = match source.as_mut().map_err(|error| error.clone())? {
            Source::Cursors(records, _) => records,
            #[cfg(feature = "cluster")]
            Source::Records(records) => {
                let mut record = records.next().transpose()?;
                record.iter_mut().filter(|_| !self.with_values).for_each(|record| record.value = Vec::new());
                return Ok(record);
            }
        };
        loop {
            if std::mem::replace(&mut self.started, true) {
                records.advance()?;
            }
            let record = records.record(self.with_values)?;
            // Another partition key, or a key with none, may have the same hash.
            if record.as_ref().is_none_or(|record| {
                self.partition_key.is_none() || record.partition_key == self.partition_key
            }) {
                return Ok(record);
            }
        }
    }
}

impl Iterator for Scan {
    type Item = Result<Record>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_record().transpose();
        if !matches!(next, Some(Ok(_))) {
            self.source = None;
        }
        next
    }
}

impl std::iter::FusedIterator for Scan {}
