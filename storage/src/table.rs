//! Whole table files: adding them to a database, sharing them, and removing them.

use std::path::Path;

use rocksdb::checkpoint::Checkpoint;
use rocksdb::{BottommostLevelCompaction, CompactOptions, IngestExternalFileOptions, WriteBatch, properties};

use crate::db::Db;
use crate::error::{At, Error, Result};
use crate::range::Span;

impl Db {
    /// Durably moves a table file of the same file system into the database.
    pub fn ingest(&self, table: &Path) -> Result<()> {
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        let _guard = self.tombstones.ingestion_lock.read();
        self.rocks.ingest_external_file_opts(&options, vec![table]).at(self.path())
    }

    /// Makes the new directory `path` a durable copy that shares the table files, where it can.
    pub fn checkpoint(&self, path: &Path) -> Result<()> {
        Checkpoint::new(&self.rocks).and_then(|checkpoint| checkpoint.create_checkpoint(path)).at(path)
    }

    /// Durably removes all trace of `span`, so that a file ingested there goes to the last level.
    pub fn wipe(&self, span: &Span) -> Result<()> {
        let overlaps = |table: &rocksdb::LiveFile| {
            table.start_key.as_ref() < Some(&span.end) && table.end_key.as_ref() >= Some(&span.start)
        };
        if !self.rocks.live_files().at(self.path())?.iter().any(overlaps) {
            return Ok(());
        }
        // RocksDB takes this end as inclusive, so it gets a key just below ours.
        let mut last = span.end.clone();
        if let Some(byte @ 1..) = last.pop() {
            last.extend([byte - 1, u8::MAX, u8::MAX]);
        }
        self.rocks.delete_file_in_range(&span.start, &last).at(self.path())?;
        let mut batch = WriteBatch::default();
        batch.delete_range(&span.start, &span.end);
        self.write(&mut self.state.lock(), batch, None)?;
        self.compact_span(span)
    }

    /// Flushes, then rewrites the tables so that no overwritten or deleted record is left.
    pub fn compact(&self) -> Result<()> {
        self.compact_span(&Span::all())
    }

    fn compact_span(&self, span: &Span) -> Result<()> {
        self.flush()?;
        self.compact_keys(&span.start, &span.end)
    }

    /// Both keys are inclusive.
    pub(crate) fn compact_keys(&self, first: &[u8], last: &[u8]) -> Result<()> {
        self.check_writable()?;
        let failures = self.property(properties::BACKGROUND_ERRORS)?;
        let mut options = CompactOptions::default();
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.rocks.compact_range_opt(Some(first), Some(last), &options);
        // The call itself reports no error.
        if self.property(properties::BACKGROUND_ERRORS)? > failures {
            self.check_writable()?;
            return Err(Error::Io { path: self.path().into(), cause: "the compaction failed".into() });
        }
        Ok(())
    }

    /// Whether a compaction is running, or due and able to run.
    pub fn is_compacting(&self) -> Result<bool> {
        let due = self.property(properties::COMPACTION_PENDING)? > 0
            && self.property(properties::BACKGROUND_ERRORS)? == 0;
        Ok(due || self.property(properties::NUM_RUNNING_COMPACTIONS)? > 0)
    }

    /// How many table files are in level 0, where each one costs every read.
    pub fn overlapping_tables(&self) -> Result<u64> {
        self.property(&properties::num_files_at_level(0))
    }
}
