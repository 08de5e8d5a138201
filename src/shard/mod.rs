//! A serving shard: one RocksDB, one log, and the queue of writes in front of them.

mod commit;
mod operation;
#[cfg(feature = "cluster")]
mod replicated;
mod ticket;
mod traffic;
mod weigh;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use event_listener::Event;
use parking_lot::{Mutex, RecursiveRwLock};
use shardsplit_split::{Failpoints, decode_batch};
use shardsplit_storage::Db;
use shardsplit_wal::{Kind, Wal};

pub(crate) use self::commit::Helper;
#[cfg(feature = "cluster")]
pub(crate) use self::commit::rest_after;
pub(crate) use self::operation::{Operation, front_len};
#[cfg(feature = "cluster")]
pub(crate) use self::replicated::Request;
#[cfg(feature = "async")]
pub(crate) use self::ticket::Escort;
#[cfg(feature = "cluster")]
pub(crate) use self::ticket::join_receipts;
pub(crate) use self::ticket::{Papers, Ticket};
pub use self::traffic::Rates;
use self::traffic::Traffic;
use crate::catalog::{CleanupRecord, ShardRecord};
use crate::layout::Origin;
use crate::lock::DirLock;
use crate::{Durability, Error, HashRange, Key, Part, Result};

/// A close leaves this much log to replay, so that brief opens do not each add a table file.
const UNFLUSHED_LOG_BYTES_MAX: u64 = 256 << 10;

/// What all the shards of a store share.
pub(crate) struct Commons {
    durability: Durability,
    pub failpoints: Failpoints,
    /// Fires after each commit and each cutover, and when the store closes.
    pub changed: Event,
    /// Like `changed`, without the commits.
    pub rerouted: Event,
    /// Shared by the helpers while they have a shard, so that none keeps a closed store locked.
    pub helping: RecursiveRwLock<()>,
    /// The store is a node of a cluster, so a leader's sequencer commits its writes. It is never unset.
    pub replicated: AtomicBool,
    /// That node is not running.
    pub offline: AtomicBool,
}

impl Commons {
    pub fn new(durability: Durability, failpoints: Failpoints, is_replicated: bool) -> Self {
        Self {
            durability,
            failpoints,
            changed: Event::new(),
            rerouted: Event::new(),
            helping: RecursiveRwLock::default(),
            replicated: is_replicated.into(),
            offline: is_replicated.into(),
        }
    }

    #[inline]
    pub fn is_replicated(&self) -> bool {
        self.replicated.load(SeqCst)
    }

    /// Whether a waiter's commits of so many writes take longer than starting threads for them.
    fn commits_slowly(&self, writes: usize) -> bool {
        !self.is_replicated() && (self.durability == Durability::Sync || writes >= 256)
    }

    pub fn announce_layout(&self) {
        self.wake_feeds();
        self.rerouted.notify(usize::MAX);
    }

    pub fn wake_feeds(&self) {
        self.changed.notify(usize::MAX);
    }
}

pub(crate) struct Shard {
    pub hashes: HashRange,
    pub db: Arc<Db>,
    pub origin: Arc<Origin>,
    pub traffic: Traffic,
    pub cleanup: Mutex<Option<CleanupRecord>>,
    /// It outlasts the database of a replica that takes a snapshot.
    line: Arc<commit::Line>,
    #[cfg(feature = "cluster")]
    replica: Mutex<Option<Arc<crate::cluster::Replica>>>,
    own: Weak<Self>,
    commons: Arc<Commons>,
    /// Last, so that the store stays locked until the database has closed.
    pub lock: Arc<DirLock>,
}

impl Shard {
    /// A shard that queues writes, and commits none until it is released.
    pub fn held(
        record: ShardRecord,
        log: Wal,
        db: Arc<Db>,
        commons: Arc<Commons>,
        lock: Arc<DirLock>,
    ) -> Arc<Self> {
        Self::assemble(record.cleanup, Origin::new(record, log), Arc::default(), db, commons, lock)
    }

    /// The same shard on another database. Like [`Self::held`], it commits nothing until it is released.
    pub fn with_reopened_db(&self, db: Arc<Db>, cleanup: Option<CleanupRecord>) -> Arc<Self> {
        Self::assemble(
            cleanup,
            self.origin.clone(),
            Arc::default(),
            db,
            self.commons.clone(),
            self.lock.clone(),
        )
    }

    fn assemble(
        cleanup: Option<CleanupRecord>,
        origin: Arc<Origin>,
        line: Arc<commit::Line>,
        db: Arc<Db>,
        commons: Arc<Commons>,
        lock: Arc<DirLock>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|own| Self {
            own: own.clone(),
            hashes: origin.hashes,
            db,
            traffic: Traffic::new(),
            cleanup: Mutex::new(cleanup),
            origin,
            line,
            #[cfg(feature = "cluster")]
            replica: Mutex::default(),
            commons,
            lock,
        })
    }

    pub fn part(&self) -> Part {
        Part { id: self.origin.id, hashes: self.hashes }
    }

    pub fn cleanup(&self) -> Option<CleanupRecord> {
        *self.cleanup.lock()
    }

    /// The database, for a user's read of `key` or its partition.
    #[inline]
    pub fn read(&self, key: Key) -> &Arc<Db> {
        self.traffic.count_read(key);
        &self.db
    }

    /// A user's read that does no I/O. `None` if it would have to.
    #[cfg(feature = "async")]
    pub fn get_cached(&self, key: Key) -> Option<Option<crate::Record>> {
        self.db.get_cached(key).inspect(|_| self.traffic.count_read(key))
    }

    /// Applies the part of the log that the database lacks, up to any fence. No commit may run beside it.
    pub fn replay(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        if self.commons.is_replicated() {
            return self.replica()?.replay(self);
        }
        self.replay_below(u64::MAX)
    }

    /// Like [`Self::replay`] for a standalone shard, and only for the entries below `end`.
    pub fn replay_below(&self, end: u64) -> Result<()> {
        let (log, applied) = (&self.origin.log, self.db.position().applied);
        if applied < log.start().max(self.origin.first_offset) {
            let what = format!("it ends at offset {applied}, and its log no longer reaches back to there");
            return Err(Error::damaged(self.db.path(), what));
        }
        // A power cut took buffered writes from the log that RocksDB had flushed.
        if applied > log.end() {
            log.trim(applied)?;
        }
        let mut reader = log.read_from(applied);
        while let Some(record) = reader.next_below(end)?.filter(|record| record.kind != Kind::Control) {
            let mut batch = decode_batch(record, log)?;
            // An entry that is not data has no counter.
            batch.next_version = batch.next_version.max(self.db.position().next_version);
            self.db.apply(&batch, reader.offset())?;
        }
        log.commit(self.db.position().applied);
        Ok(())
    }

    /// After [`Self::replay`]: whether its log ends in a fence.
    pub fn is_fenced(&self) -> bool {
        self.origin.log.end() > self.origin.log.committed()
    }

    /// Flushes the database, after the log, which it should not outlast.
    pub fn flush(&self) -> Result<()> {
        self.origin.log.sync(self.origin.log.committed())?;
        Ok(self.db.flush()?)
    }

    /// Makes the new directory `path` a copy of the database, and returns the cleanup that the copy needs.
    pub fn checkpoint(&self, path: &std::path::Path) -> Result<Option<CleanupRecord>> {
        // Read first: the cleanup may end after the checkpoint has taken tables with leftovers.
        let cleanup = self.cleanup();
        self.flush()?;
        self.db.checkpoint(path)?;
        Ok(cleanup)
    }

    /// Drops the log below `start`, which the database has flushed.
    pub fn trim_log(&self, start: u64) -> Result<()> {
        if self.commons.is_replicated() {
            // Raft must know first.
            self.line.wanted_log_start.fetch_max(start, SeqCst);
            return Ok(());
        }
        Ok(self.origin.log.trim(start)?)
    }

    /// Where retention would have a replica's log start.
    pub fn wanted_log_start(&self) -> u64 {
        self.line.wanted_log_start.load(SeqCst)
    }

    /// Makes all writes durable, and refuses later ones.
    pub fn close(&self) -> Result<()> {
        self.refuse_writes();
        let log = &self.origin.log;
        log.close()?;
        if log.bytes_from(self.db.flushed()?.applied) > UNFLUSHED_LOG_BYTES_MAX {
            self.db.flush()?;
        }
        Ok(())
    }
}
