//! Reads within one partition key, which is always on one shard.

use std::sync::Arc;

use shardsplit_storage::{Direction, ReadMode, View};

use super::read::{Scope, ordered_reads};
use crate::core::in_a_cluster;
use crate::layout::Layout;
use crate::lock::DirLock;
use crate::{Key, KeyRange, Record, Result, Scan, Store};

/// The records under one partition key.
///
/// ```
/// # use shardsplit::{Store, Write};
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = Store::open(dir.path())?;
/// let alice = store.partition("alice");
/// store.write_atomic([Write::put(alice.key("cart"), ""), Write::put(alice.key("order/1"), "paid")])?;
/// assert_eq!(alice.scan("order/"..).count(), 1);
/// assert_eq!(store.get("cart")?, None); // That would be another record.
/// # Ok::<(), shardsplit::Error>(())
/// ```
///
/// A scan reads its key range on one shard, and skips the other partitions' records. Where those are
/// many, begin each key with its partition key.
#[derive(Clone, Debug)]
pub struct Partition {
    store: Store,
    partition_key: Vec<u8>,
}

impl Store {
    /// The records under `partition_key`.
    pub fn partition(&self, partition_key: impl AsRef<[u8]>) -> Partition {
        Partition { store: self.clone(), partition_key: partition_key.as_ref().into() }
    }
}

impl Partition {
    /// Names one of its records, for any read or write of the [`Store`].
    pub fn key<'a>(&'a self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Key<'a> {
        Key::new(key).in_partition(&self.partition_key)
    }

    ordered_reads!();

    /// Its records as they are now. In a cluster, only a node that [has its shard](Store::local_shards) can keep one.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (core, hash) = (self.store.core(), self.key("").hash());
        let snapshot = |layout: &Layout| {
            let shard = layout.owner_of(hash)?;
            let (view, lock) = (shard.read(self.key("")).view(), shard.lock.clone());
            Ok(Snapshot { view, partition_key: self.partition_key.clone(), lock })
        };
        in_a_cluster!(core, cluster => {
            let route = cluster.locate_blocking(crate::HashRange::only(hash), crate::cluster::Fallback::WaitForLocal)?;
            return route.far.keys().next().map_or_else(|| snapshot(&route.layout), |node| {
                let advice = format!("take it on node {node}, or scan the partition, which also shows one instant");
                Err(crate::error::refused(format_args!("a snapshot needs a replica of its shard; {advice}")))
            })
        });
        snapshot(&core.layout.load())
    }

    fn walk(&self, keys: KeyRange, direction: Direction, limit: Option<usize>) -> Scan {
        self.store.scan_in(Scope::Partition(self.partition_key.clone()), keys, direction, limit)
    }
}

/// One partition at one instant, whatever is written or split later. It keeps the shard's files of
/// that instant until it is dropped.
#[derive(Clone)]
pub struct Snapshot {
    view: View,
    partition_key: Vec<u8>,
    lock: Arc<DirLock>,
}

impl Snapshot {
    /// The value under `key`.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        Ok(self.get_record(key)?.map(|record| record.value))
    }

    /// The record under `key`, with its version and timestamps.
    pub fn get_record(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
        let key = Key::new(&key).in_partition(&self.partition_key);
        key.check()?;
        Ok(self.view.get_record(key)?)
    }

    ordered_reads!();

    fn walk(&self, keys: KeyRange, direction: Direction, _limit: Option<usize>) -> Scan {
        let hash = Key::new("").in_partition(&self.partition_key).hash();
        let cursor = self.view.cursor(&keys.span(), direction, ReadMode::Serving).only(hash);
        Scan::new(Ok((vec![cursor], self.lock.clone())), Some(self.partition_key.clone()))
    }
}
