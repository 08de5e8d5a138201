//! One shard's RocksDB: opening it, writing to it, and how far into its log it is.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use prost::Message;
use rocksdb::{Options, ReadOptions, ReadTier, WriteBatch, WriteOptions};

use crate::engine::{Engine, Role};
use crate::error::{At, Error, Result};
use crate::hash::HashRange;
use crate::hot::HotRecords;
use crate::key::METADATA_PREFIX;
use crate::notes::Note;
use crate::range::Span;
use crate::sample::Sampler;
use crate::sieve::{Sieves, Switches};
use crate::size::{Removals, Unflushed};
use crate::tombstones::TombstoneTracker;

const POSITION_KEY: [u8; 2] = [METADATA_PREFIX, b'p'];
const STAGED_KEY: [u8; 2] = [METADATA_PREFIX, b's'];

/// How far into its log a database is. It is stored with every batch.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Position {
    /// The database holds the effects of exactly the entries below this offset. It is 0 in a child
    /// that has not taken over yet.
    #[prost(uint64, tag = "1")]
    pub applied: u64,
    /// The version that the next put gets.
    #[prost(uint64, tag = "2", default = "1")]
    pub next_version: u64,
    /// No entry so far, its ancestors' included, has put a record with a partition key.
    #[prost(bool, tag = "3")]
    pub unpartitioned: bool,
}

impl Position {
    /// Whether no record can have a partition key.
    pub fn is_unpartitioned(self) -> bool {
        self.unpartitioned || self.applied == 0
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub position: Position,
    /// The position is ahead of the one in RocksDB.
    adopted: bool,
    /// They are stored with the next position.
    pub notes: Vec<Note>,
    pub unflushed: Unflushed,
    pub removals: Removals,
    /// Set while a tombstone run is scanned: the keys from its start that have not been put since.
    pub unwritten_span: Option<Span>,
}

/// The records of one hash range.
pub struct Db {
    pub(crate) rocks: rocksdb::DB,
    pub(crate) engine: Arc<Engine>,
    hashes: HashRange,
    pub(crate) switches: Arc<Switches>,
    compactions_held: AtomicBool,
    /// As the position says, for readers that must not wait for a write.
    unpartitioned: AtomicBool,
    is_blank: AtomicBool,
    /// Held across each write, so that a snapshot taken under it matches the position.
    pub(crate) state: Mutex<State>,
    pub(crate) sampler: Sampler,
    pub(crate) tombstones: TombstoneTracker,
    pub(crate) hot: HotRecords,
    pub(crate) latest: ReadOptions,
    pub(crate) from_memory: ReadOptions,
    without_wal: WriteOptions,
}

impl Engine {
    /// Creates an empty database in the new directory `path`.
    pub fn create(self: &Arc<Self>, path: &Path, hashes: HashRange, role: Role) -> Result<Arc<Db>> {
        let mut options = self.options(role);
        options.create_if_missing(true);
        options.set_error_if_exists(true);
        self.open_with(options, path, hashes, false, false)
    }

    /// Opens a database as of its last flush.
    pub fn open(self: &Arc<Self>, path: &Path, hashes: HashRange, role: Role) -> Result<Arc<Db>> {
        self.reopen(path, hashes, role, false)
    }

    /// Like [`Self::open`], for a database that may also hold records of other hashes.
    ///
    /// RocksDB does not compact it until [`Db::release_compactions`]: it would rewrite shared files
    /// with no regard for the siblings, which keep the old ones, or for the free space.
    pub fn open_linked(self: &Arc<Self>, path: &Path, hashes: HashRange, role: Role) -> Result<Arc<Db>> {
        self.reopen(path, hashes, role, true)
    }

    fn reopen(
        self: &Arc<Self>,
        path: &Path,
        hashes: HashRange,
        role: Role,
        leftovers: bool,
    ) -> Result<Arc<Db>> {
        let current = path.join("CURRENT");
        fs::metadata(&current).at(&current)?;
        self.open_with(self.options(role), path, hashes, leftovers, leftovers || role == Role::Held)
    }

    fn open_with(
        self: &Arc<Self>,
        mut options: Options,
        path: &Path,
        hashes: HashRange,
        leftovers: bool,
        held: bool,
    ) -> Result<Arc<Db>> {
        // Set before the open, which may start a compaction.
        let switches = Arc::new(Switches { leftovers: leftovers.into(), ..Switches::default() });
        options.set_compaction_filter_factory(Sieves { hashes, switches: switches.clone() });
        if held {
            options.set_disable_auto_compactions(true);
        }
        let mut without_wal = WriteOptions::new();
        without_wal.disable_wal(true);
        let mut from_memory = ReadOptions::default();
        from_memory.set_read_tier(ReadTier::BlockCache);
        let db = Db {
            rocks: rocksdb::DB::open(&options, path).at(path)?,
            engine: self.clone(),
            hashes,
            switches,
            compactions_held: held.into(),
            unpartitioned: false.into(),
            is_blank: false.into(),
            state: Mutex::default(),
            sampler: Sampler::default(),
            tombstones: TombstoneTracker::default(),
            latest: ReadOptions::default(),
            from_memory,
            hot: HotRecords::new(self.hot_records.clone()),
            without_wal,
        };
        // RocksDB would notice only when a read came to the file. It may be compacting already.
        db.rocks.disable_file_deletions().at(path)?;
        for table in db.levels()?.tables {
            let file = db.path_of(&table);
            if fs::metadata(&file).at(&file)?.len() != table.bytes {
                return Err(Error::damaged(&file, format!("it should have {} bytes", table.bytes)));
            }
        }
        db.rocks.enable_file_deletions().at(path)?;
        let position = db.flushed()?;
        db.state.lock().position = position;
        db.unpartitioned.store(position.is_unpartitioned(), SeqCst);
        Ok(Arc::new(db))
    }
}

impl Db {
    /// Its directory.
    pub fn path(&self) -> &Path {
        self.rocks.path()
    }

    /// The hashes that it owns.
    pub fn hashes(&self) -> HashRange {
        self.hashes
    }

    /// Whether it was [opened](Engine::open_linked) with records of other hashes, and may still hold some.
    pub fn has_leftovers(&self) -> bool {
        self.switches.leftovers.load(SeqCst)
    }

    /// Says that every table with leftovers has been rewritten. From now on a foreign record is damage.
    pub fn mark_clean(&self) {
        self.switches.leftovers.store(false, SeqCst);
    }

    /// Whether no record has a partition key, so that a key names one record at most.
    pub fn is_unpartitioned(&self) -> bool {
        self.unpartitioned.load(SeqCst)
    }

    pub(crate) fn malformed(&self, stored_key: &[u8]) -> Error {
        Error::damaged(self.path(), format!("the record \"{}\" is malformed", stored_key.escape_ascii()))
    }

    /// Where it is now.
    pub fn position(&self) -> Position {
        self.state.lock().position
    }

    /// Where a crash would put it back to.
    pub fn flushed(&self) -> Result<Position> {
        self.flushed_metadata(POSITION_KEY)
    }

    /// Makes users' reads fail until it has applied an entry: it is a replica that knows nothing yet.
    pub fn mark_blank(&self) {
        self.is_blank.store(true, SeqCst);
    }

    /// Whether it is [marked](Self::mark_blank) so, and has applied nothing since.
    pub fn is_blank(&self) -> bool {
        self.is_blank.load(SeqCst)
    }

    /// Moves it to `position`, with `notes`, without I/O. The next write or flush stores them.
    pub fn adopt(&self, position: Position, notes: Vec<Note>) {
        let mut state = self.state.lock();
        state.notes.extend(notes);
        state.position = position;
        state.adopted = true;
        self.unpartitioned.store(position.is_unpartitioned(), SeqCst);
    }

    /// Makes a checkpoint of another database a child that has not taken over. The next flush stores that.
    pub fn forget_position(&self) -> Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete(STAGED_KEY);
        self.clear_notes()?;
        self.write(&mut self.state.lock(), batch, Some(Position::default()))
    }

    /// Makes all that it holds durable.
    pub fn flush(&self) -> Result<()> {
        let mut state = self.state.lock();
        // Even an empty write fails if RocksDB has stopped, as on a full disk. A flush would then
        // hold a shared thread for a second, and RocksDB resumes only when it has none running.
        let unstored = state.adopted.then_some(state.position);
        self.write(&mut state, WriteBatch::default(), unstored)?;
        state.unflushed = Unflushed::default();
        drop(state);
        self.rocks.flush().at(self.path())
    }

    /// Flushes a staging database with a `mark`, by which a restart knows that this flush survived.
    pub fn flush_staged(&self, mark: u64) -> Result<()> {
        self.rocks.put_opt(STAGED_KEY, mark.encode_to_vec(), &self.without_wal).at(self.path())?;
        self.flush()
    }

    /// The last mark of [`Self::flush_staged`], or 0.
    pub fn staged(&self) -> Result<u64> {
        self.flushed_metadata(STAGED_KEY)
    }

    /// Ends [`Role::Staging`].
    pub fn start_serving(&self) -> Result<()> {
        let memtable_bytes = self.engine.memtable_bytes().to_string();
        let options = [("write_buffer_size", &*memtable_bytes), ("disable_auto_compactions", "false")];
        self.set_options(if self.compactions_are_held() { &options[..1] } else { &options })
    }

    /// Whether it was opened with its compactions held, and they still are.
    pub fn compactions_are_held(&self) -> bool {
        self.compactions_held.load(SeqCst)
    }

    /// Lets RocksDB compact it.
    pub fn release_compactions(&self) -> Result<()> {
        self.set_options(&[("disable_auto_compactions", "false")])?;
        self.compactions_held.store(false, SeqCst);
        Ok(())
    }

    fn set_options(&self, options: &[(&str, &str)]) -> Result<()> {
        self.rocks.set_options(options).at(self.path())
    }

    pub(crate) fn write(
        &self,
        state: &mut State,
        mut batch: WriteBatch,
        position: Option<Position>,
    ) -> Result<()> {
        if let Some(position) = position {
            batch.put(POSITION_KEY, position.encode_to_vec());
            state.notes.iter().for_each(|note| note.add_to(&mut batch));
            self.unpartitioned.store(position.is_unpartitioned(), SeqCst);
        }
        state.unflushed.entries += batch.len() as u64;
        let written = self.rocks.write_opt(batch, &self.without_wal);
        self.hot.end_write();
        written.at(self.path())?;
        if let Some(position) = position {
            state.position = position;
            state.adopted = false;
            state.notes.clear();
            self.is_blank.fetch_and(position.applied == 0, SeqCst);
        }
        Ok(())
    }

    fn flushed_metadata<T: Message + Default>(&self, key: [u8; 2]) -> Result<T> {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Persisted);
        let stored = self.rocks.get_opt(key, &options).at(self.path())?;
        T::decode(stored.as_deref().unwrap_or_default()).map_err(|_| self.malformed(&key))
    }
}
