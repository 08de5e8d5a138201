//! A cache of the records that are looked up most. A lookup in RocksDB misses the processor's cache
//! a dozen times even when every block is in memory; one here misses it two or three times.
//!
//! All the shards of a store share it by key, so children take over their parents' records at the
//! cutover. It never shows what RocksDB would not:
//!
//! - Only the database that serves a key adds it: not one that a job is filling, nor a fenced one.
//! - A write blanks its records here before RocksDB shows it, and fills them in again afterwards.
//!   A range delete outdates all the database's records at once, by a clock.
//! - A reader adds a record only under the lock that writes hold, and only if no write has ended
//!   since before it read RocksDB.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::xxh3_64;

use crate::db::Db;

/// Copying a larger record takes longer than finding it.
const RECORD_BYTES_MAX: usize = 8 << 10;
/// What an entry takes beside its key and its value.
const ENTRY_OVERHEAD_BYTES: u64 = 96;
/// Once a database has added a whole pool's worth, one miss in so many adds its record. A hot one is
/// still soon in, and reads that have no favourites pay little for the churn.
const MISSES_PER_ADDITION: u32 = 16;

/// The clock when it was made, the length of a stored key, that key and its stored value. Or nothing.
#[derive(Clone, Default)]
struct Entry(Option<Arc<[u8]>>);

#[derive(Clone)]
struct Bytes;

impl Weighter<u64, Entry> for Bytes {
    fn weight(&self, _: &u64, entry: &Entry) -> u64 {
        entry.0.as_ref().map_or(0, |bytes| bytes.len() as u64) + ENTRY_OVERHEAD_BYTES
    }
}

/// The memory that all the databases of a store share.
pub(crate) struct Pool {
    /// By the hash of the stored key, which two records may share.
    entries: Cache<u64, Entry, Bytes>,
    /// Each range delete advances it.
    clock: AtomicU64,
    bytes: u64,
}

impl Pool {
    pub fn new(bytes: usize) -> Arc<Self> {
        let entries = Cache::with_weighter(bytes / 256 + 1, bytes as u64, Bytes);
        Arc::new(Self { entries, clock: 0.into(), bytes: bytes as u64 })
    }
}

/// One database's part of the pool. The methods that change it are called under its write lock.
pub(crate) struct HotRecords {
    pool: Arc<Pool>,
    /// Entries that were made before this are outdated.
    valid_from: AtomicU64,
    /// Since `valid_from`. While that is nothing, neither reads nor writes need look.
    added_bytes: AtomicU64,
    writes_ended: AtomicU64,
    has_heirs: AtomicBool,
}

impl HotRecords {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            valid_from: 0.into(),
            added_bytes: 0.into(),
            writes_ended: 0.into(),
            has_heirs: false.into(),
        }
    }

    /// Calls `decode` with the stored value, if it has that.
    pub fn get<T>(&self, stored_key: &[u8], decode: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let entry = self.is_used().then(|| self.pool.entries.get(&xxh3_64(stored_key)))??.0?;
        let (made_at, rest) = entry.split_first_chunk()?;
        let stored_value =
            rest.strip_prefix(&(stored_key.len() as u32).to_le_bytes())?.strip_prefix(stored_key)?;
        (u64::from_le_bytes(*made_at) >= self.valid_from.load(SeqCst)).then(|| decode(stored_value))
    }

    /// To be read before RocksDB is, and passed to [`Self::add`]. `None` if this miss is to add nothing.
    pub fn lease(&self) -> Option<u64> {
        let is_wanted =
            self.added_bytes.load(Relaxed) < self.pool.bytes || fastrand::u32(..MISSES_PER_ADDITION) == 0;
        is_wanted.then(|| self.writes_ended.load(SeqCst))
    }

    pub fn add(&self, lease: u64, stored_key: &[u8], stored_value: &[u8]) {
        if lease != self.writes_ended.load(SeqCst) || self.has_heirs.load(SeqCst) {
            return;
        }
        let (slot, entry @ Entry(Some(_))) = (xxh3_64(stored_key), self.entry(stored_key, stored_value))
        else {
            return;
        };
        self.added_bytes.fetch_add(Bytes.weight(&slot, &entry), SeqCst);
        self.pool.entries.insert(slot, entry);
    }

    /// Whether it had the record. That keeps its place, for [`Self::refill`].
    pub fn blank(&self, stored_key: &[u8]) -> bool {
        self.is_used() && self.pool.entries.replace(xxh3_64(stored_key), Entry::default(), true).is_ok()
    }

    pub fn refill(&self, stored_key: &[u8], stored_value: &[u8]) {
        let _ = self.pool.entries.replace(xxh3_64(stored_key), self.entry(stored_key, stored_value), true);
    }

    pub fn drop_all(&self) {
        self.valid_from.store(self.pool.clock.fetch_add(1, SeqCst) + 1, SeqCst);
        self.added_bytes.store(0, SeqCst);
    }

    pub fn end_write(&self) {
        self.writes_ended.fetch_add(1, SeqCst);
    }

    fn is_used(&self) -> bool {
        self.added_bytes.load(SeqCst) > 0
    }

    fn entry(&self, stored_key: &[u8], stored_value: &[u8]) -> Entry {
        let (now, key_bytes) =
            (self.pool.clock.load(SeqCst).to_le_bytes(), (stored_key.len() as u32).to_le_bytes());
        let fits = stored_key.len() + stored_value.len() <= RECORD_BYTES_MAX;
        Entry(fits.then(|| [&now[..], &key_bytes, stored_key, stored_value].concat().into()))
    }
}

impl Db {
    /// Outdates the cached records of `old`, for `new`, which replace them and need not hold the same.
    pub fn disown_cache<'a>(old: impl Iterator<Item = &'a Self>, new: impl Iterator<Item = &'a Self>) {
        Self::bequeath_cache(old, std::iter::empty());
        new.for_each(|db| db.hot.drop_all());
    }

    /// Passes the cached records of `parents`, which are fenced, to `children`, which have had no call yet.
    pub fn bequeath_cache<'a>(
        parents: impl Iterator<Item = &'a Self>,
        children: impl Iterator<Item = &'a Self>,
    ) {
        let (mut valid_from, mut added_bytes) = (0, 0);
        for parent in parents {
            let _no_reader_adds = parent.state.lock();
            parent.hot.has_heirs.store(true, SeqCst);
            valid_from = parent.hot.valid_from.load(SeqCst).max(valid_from);
            added_bytes = parent.hot.added_bytes.load(SeqCst).max(added_bytes);
        }
        for child in children {
            child.hot.valid_from.store(valid_from, SeqCst);
            child.hot.added_bytes.store(added_bytes, SeqCst);
        }
    }
}
