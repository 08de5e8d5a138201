//! Ordered reads: of one database, and of a snapshot of it.

use std::sync::Arc;
use std::time::Instant;

use rocksdb::{DBRawIterator, ReadOptions, Snapshot};

use crate::db::{Db, Position};
use crate::error::{At, Error, Result};
use crate::hash::HashRange;
use crate::key::{Key, StoredKey};
use crate::lookup::Reach;
use crate::range::Span;
use crate::record::Record;

/// RocksDB would otherwise make a system call for each block.
pub(crate) const BULK_READ_BYTES: usize = 256 << 10;

/// The order of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Ascending keys.
    Forward,
    /// Descending keys.
    Reverse,
}

/// Who reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// A user, whose blocks are worth caching.
    Serving,
    /// A pass over everything, which must not push users' blocks out of the cache.
    Bulk,
    /// Like `Bulk`, for a few blocks.
    Probe,
    /// Like `Bulk`, and it also shows records outside the database's hashes, unless those are
    /// [expected](Db::has_leftovers).
    Audit,
}

self_cell::self_cell!(
    struct OwnedSnapshot {
        owner: Arc<Db>,
        #[covariant]
        dependent: Snapshot,
    }
);

self_cell::self_cell!(
    struct OwnedIterator {
        owner: Arc<Db>,
        #[covariant]
        dependent: DBRawIterator,
    }
);

/// A database as it was at one position. Clones share it.
#[derive(Clone)]
pub struct View {
    snapshot: Arc<OwnedSnapshot>,
    position: Position,
}

impl Db {
    /// The database as it is now.
    pub fn view(self: &Arc<Self>) -> View {
        let state = self.state.lock();
        let snapshot = Arc::new(OwnedSnapshot::new(self.clone(), |db| db.rocks.snapshot()));
        View { snapshot, position: state.position }
    }

    /// A cursor at the first record of `span`, over the database as it is now.
    pub fn cursor(self: &Arc<Self>, span: &Span, direction: Direction, mode: ReadMode) -> Cursor {
        Cursor::new(self, None, span, direction, mode)
    }
}

impl View {
    /// The position that it shows.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The database that it shows.
    pub fn db(&self) -> &Arc<Db> {
        self.snapshot.borrow_owner()
    }

    /// The whole record.
    pub fn get_record(&self, key: Key) -> Result<Option<Record>> {
        self.db().read_record(key, Reach::Snapshot(&self.read_options()))
    }

    /// A cursor at the first record of `span`.
    pub fn cursor(&self, span: &Span, direction: Direction, mode: ReadMode) -> Cursor {
        Cursor::new(self.db(), Some(self.clone()), span, direction, mode)
    }

    fn read_options(&self) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.set_snapshot(self.snapshot.borrow_dependent());
        options
    }
}

/// Walks the records of one database. It keeps that database open, and never sees a later write.
pub struct Cursor {
    iterator: OwnedIterator,
    pub(crate) direction: Direction,
    pub(crate) hashes: HashRange,
    is_refused: bool,
    _view: Option<View>,
}

impl Cursor {
    fn new(db: &Arc<Db>, view: Option<View>, span: &Span, direction: Direction, mode: ReadMode) -> Self {
        let mut options = view.as_ref().map_or_else(ReadOptions::default, View::read_options);
        options.set_iterate_lower_bound(&span.start[..]);
        options.set_iterate_upper_bound(&span.end[..]);
        options.set_total_order_seek(true);
        options.fill_cache(mode == ReadMode::Serving);
        if matches!(mode, ReadMode::Bulk | ReadMode::Audit) {
            options.set_readahead_size(BULK_READ_BYTES);
        }
        // Asked first: the iterator keeps its tables, though a cleanup may end meanwhile.
        let hashes =
            if mode == ReadMode::Audit && !db.has_leftovers() { HashRange::ALL } else { db.hashes() };
        let is_refused = mode == ReadMode::Serving && db.is_blank();
        let seek_started = Instant::now();
        let iterator = OwnedIterator::new(db.clone(), |db| {
            let mut iterator = db.rocks.raw_iterator_opt(options);
            match direction {
                Direction::Forward => iterator.seek_to_first(),
                Direction::Reverse => iterator.seek_to_last(),
            }
            iterator
        });
        let mut cursor = Self { iterator, direction, hashes, is_refused, _view: view };
        cursor.skip_foreign();
        if mode == ReadMode::Serving {
            let seek_key = if direction == Direction::Forward { &span.start } else { &span.end };
            db.tombstones.record_seek(seek_key, seek_started.elapsed());
        }
        cursor
    }

    /// Makes it skip the records with any other routing hash.
    pub fn only(self, hash: u32) -> Self {
        self.within(HashRange::only(hash))
    }

    /// Makes it skip the records outside `hashes` too.
    pub fn within(mut self, hashes: HashRange) -> Self {
        self.hashes =
            HashRange { min: hashes.min.max(self.hashes.min), max: hashes.max.min(self.hashes.max) };
        self.skip_foreign();
        self
    }

    /// The stored key and stored value that it is at. `None` is the end only if [`Self::status`] is `Ok`.
    #[inline]
    pub fn entry(&self) -> Option<(StoredKey<'_>, &[u8])> {
        self.iterator.borrow_dependent().item().map(|(key, value)| (StoredKey(key), value))
    }

    /// Moves to the next record.
    #[inline]
    pub fn advance(&mut self) {
        self.step();
        self.skip_foreign();
    }

    /// The error that stopped it, if one did.
    pub fn status(&self) -> Result<()> {
        if self.is_refused {
            return Err(Error::Blank);
        }
        self.iterator.borrow_dependent().status().at(self.db().path())
    }

    pub(crate) fn db(&self) -> &Db {
        self.iterator.borrow_owner()
    }

    #[inline]
    pub(crate) fn key(&self) -> Option<&[u8]> {
        self.iterator.borrow_dependent().key()
    }

    #[inline]
    pub(crate) fn value(&self) -> &[u8] {
        self.iterator.borrow_dependent().value().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn step(&mut self) {
        let direction = self.direction;
        self.iterator.with_dependent_mut(|_, iterator| match direction {
            Direction::Forward => iterator.next(),
            Direction::Reverse => iterator.prev(),
        });
    }

    #[inline]
    fn skip_foreign(&mut self) {
        while self.hashes != HashRange::ALL
            && self.key().is_some_and(|key| !self.hashes.contains(StoredKey(key).hash()))
        {
            self.step();
        }
    }
}
