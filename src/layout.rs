//! Which shards serve now, and which ancestors still have events. A layout never changes: a
//! cutover swaps in a new one, and a reader that has the old one reads the parent as of its fence.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use shardsplit_wal::Wal;

use crate::catalog::{Parent, ShardRecord};
use crate::feed::EntryCache;
use crate::shard::Shard;
use crate::{Error, ErrorKind, HashRange, Result, ShardId};

/// A shard as a source of events, which it stays for a while after it is retired.
pub(crate) struct Origin {
    pub id: ShardId,
    pub hashes: HashRange,
    pub parents: Vec<Parent>,
    /// The offset of its first write.
    pub first_offset: u64,
    pub log: Wal,
    pub entry_cache: EntryCache,
    /// The offset after its last write. It is set once its children are in the layout.
    pub end: OnceLock<u64>,
    /// It gets no more entries, and its files are gone or may go.
    pub dropped: AtomicBool,
    /// Its replica has failed or lags, so for now another node has the next entries.
    pub is_stalled: AtomicBool,
}

impl Origin {
    /// Its identity and its ancestry.
    pub fn to_record(&self) -> ShardRecord {
        let Self { id, hashes, first_offset, .. } = *self;
        ShardRecord { id, hashes, first_offset, parents: self.parents.clone(), ..ShardRecord::default() }
    }

    /// Whether its log gets no more entries, at least for now.
    pub fn expects_no_entries(&self) -> bool {
        self.end.get().is_some() || self.dropped.load(SeqCst) || self.is_stalled.load(SeqCst)
    }

    pub fn new(
        ShardRecord { id, hashes, parents, first_offset, end, .. }: ShardRecord,
        log: Wal,
    ) -> Arc<Self> {
        end.inspect(|&end| log.commit(end));
        Arc::new(Self {
            id,
            hashes,
            parents,
            first_offset,
            log,
            end: end.map_or_else(OnceLock::new, OnceLock::from),
            entry_cache: EntryCache::default(),
            dropped: false.into(),
            is_stalled: false.into(),
        })
    }

    /// A part of a shard's log that no replica here appends to: that of a replica that has been given
    /// up, or what has been copied from another node.
    pub fn remnant(record: ShardRecord, log: Wal) -> Arc<Self> {
        log.commit(record.end.unwrap_or_default());
        let origin = Self::new(ShardRecord { end: None, ..record }, log);
        origin.dropped.store(true, SeqCst);
        origin
    }
}

/// It is empty once the store is closed.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    /// In hash order; they cover every hash once.
    pub shards: Vec<Arc<Shard>>,
    pub histories: Vec<Arc<Origin>>,
    pub remnants: Vec<Arc<Origin>>,
}

impl Layout {
    /// Fails if the store is closed.
    pub fn shards(&self) -> Result<&[Arc<Shard>]> {
        if self.shards.is_empty() { Err(crate::core::closed()) } else { Ok(&self.shards) }
    }

    #[inline]
    pub fn owner_of(&self, hash: u32) -> Result<&Arc<Shard>> {
        self.shards.get(index_of(&self.shards, hash)).ok_or_else(crate::core::closed)
    }

    pub fn shard(&self, id: ShardId) -> Result<&Arc<Shard>> {
        self.shards()?.iter().find(|shard| shard.origin.id == id).ok_or_else(|| {
            let ids: Vec<_> = self.shards.iter().take(16).map(|shard| shard.origin.id.to_string()).collect();
            let more = if self.shards.len() > ids.len() { " and more" } else { "" };
            Error::new(
                ErrorKind::Refused,
                format_args!("there is no shard {id}; the ids in use are {}{more}", ids.join(", ")),
            )
        })
    }

    /// Puts `new` in the place of so many shards, which have the same hashes.
    pub fn replace(&mut self, count: usize, new: &[Arc<Shard>]) {
        let first = index_of(&self.shards, new[0].hashes.min);
        self.shards.splice(first..first + count, new.iter().cloned());
    }

    /// The bytes of the records in all logs.
    pub fn log_bytes(&self) -> u64 {
        let origins =
            self.histories.iter().chain(&self.remnants).chain(self.shards.iter().map(|shard| &shard.origin));
        origins.flat_map(|origin| origin.log.segments()).map(|segment| segment.bytes).sum()
    }

    /// The histories and the shards, by id, so parents come before their children.
    pub fn origins(&self) -> Result<Vec<Arc<Origin>>> {
        let mut origins = self.histories.clone();
        origins.extend(self.shards()?.iter().map(|shard| shard.origin.clone()));
        origins.sort_by_key(|origin| origin.id);
        Ok(origins)
    }
}

/// Which of `shards`, in hash order, owns `hash`.
#[inline]
pub(crate) fn index_of(shards: &[Arc<Shard>], hash: u32) -> usize {
    shards.partition_point(|shard| shard.hashes.max < hash)
}

/// Those of `shards`, in hash order, that own some of `hashes`, and the part that each owns.
pub(crate) fn shares(
    shards: &[Arc<Shard>],
    hashes: HashRange,
) -> impl Iterator<Item = (&Arc<Shard>, HashRange)> {
    let from_first = shards[index_of(shards, hashes.min)..].iter();
    from_first.map_while(move |shard| Some((shard, shard.hashes.intersection(hashes)?)))
}
