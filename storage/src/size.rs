//! Estimates of how much a database, or a part of it, holds.

use std::sync::Arc;

use rocksdb::{ReadOptions, properties};

use crate::cursor::{Direction, ReadMode};
use crate::db::Db;
use crate::error::{At, Result};
use crate::key::METADATA_PREFIX;
use crate::range::Span;

/// Below this many, records are counted.
const COUNTED_RECORDS_MAX: u64 = 1000;
const LEFTOVER_PROBES: u64 = 32;
const BISECTIONS_MAX: usize = 128;

/// About how much a database holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// Live records.
    pub records: u64,
    /// Table files and memtables.
    pub bytes: u64,
}

/// What has been written since the last flush that we asked for.
#[derive(Default)]
pub(crate) struct Unflushed {
    pub entries: u64,
    pub records_gained: i64,
}

/// What has made stored records dead since a database was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removals {
    /// Deletes and overwrites.
    pub records: u64,
    /// Range deletes, which remove any number.
    pub ranges: u64,
}

impl Db {
    /// About how much it holds of its own.
    pub fn size(self: &Arc<Self>) -> Result<Size> {
        if self.has_leftovers() {
            return self.survey(LEFTOVER_PROBES, |_, _| {});
        }
        let mut cursor = self.cursor(&Span::all(), Direction::Forward, ReadMode::Bulk);
        let mut records = 0;
        while records < COUNTED_RECORDS_MAX && cursor.entry().is_some() {
            records += 1;
            cursor.advance();
        }
        cursor.status()?;
        if records == COUNTED_RECORDS_MAX {
            records = self.estimate_records()?.max(records);
        }
        Ok(Size { records, bytes: self.bytes()? })
    }

    /// The bytes of its table files and memtables.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.property(properties::LIVE_SST_FILES_SIZE)? + self.memtable_bytes()?)
    }

    /// Like [`Self::bytes`], without any leftovers.
    pub fn own_bytes(self: &Arc<Self>) -> Result<u64> {
        if self.has_leftovers() { Ok(self.size()?.bytes) } else { self.bytes() }
    }

    /// Whether RocksDB is slowing or stopping its writes, until flushes or compactions catch up.
    pub fn is_stalled(&self) -> Result<bool> {
        Ok(self.property(properties::IS_WRITE_STOPPED)?
            + self.property(properties::ACTUAL_DELAYED_WRITE_RATE)?
            > 0)
    }

    /// What it has removed so far.
    pub fn removals(&self) -> Removals {
        self.state.lock().removals
    }

    /// The memory that a flush would free.
    pub fn memtable_bytes(&self) -> Result<u64> {
        if self.memtable_entries()? == 0 { Ok(0) } else { self.property(properties::CUR_SIZE_ALL_MEM_TABLES) }
    }

    /// About how many bytes of table files hold `span`.
    pub fn table_bytes_in(&self, span: &Span) -> u64 {
        self.table_bytes_between(&span.start, &span.end)
    }

    /// The front of `span` that takes about `bytes` of table files. It is never empty.
    pub fn front_of(&self, span: &Span, bytes: u64) -> Span {
        if self.table_bytes_in(span) <= bytes + bytes / 4 {
            return span.clone();
        }
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        options.set_total_order_seek(true);
        options.set_max_skippable_internal_keys(1000);
        let mut keys = self.rocks.raw_iterator_opt(options);

        // Each bound moves on to a real key, so that long common prefixes cost few steps.
        let (mut low, mut high, mut end) = (span.start.clone(), span.end.clone(), span.end.clone());
        for _ in 0..BISECTIONS_MAX {
            let Some(middle) = between(&low, &high) else { break };
            let front_bytes = self.table_bytes_between(&span.start, &middle);
            if front_bytes < bytes {
                keys.seek(&middle);
                low = keys.key().map_or(middle, Vec::from);
                continue;
            }
            keys.seek_for_prev(&middle);
            // A seek passes over a range delete, however many table bytes that covers.
            let is_high =
                |key: &&[u8]| **key > *span.start && self.table_bytes_between(&span.start, key) >= bytes;
            high = keys.key().filter(is_high).map_or_else(|| middle.clone(), Vec::from);
            end = middle;
            if front_bytes <= bytes + bytes / 8 {
                break;
            }
        }
        Span { start: span.start.clone(), end }
    }

    fn table_bytes_between(&self, start: &[u8], end: &[u8]) -> u64 {
        self.rocks.get_approximate_sizes(&[rocksdb::Range::new(start, end)])[0]
    }

    /// RocksDB's own estimate would count each batch's position, and each overwrite, as a record.
    fn estimate_records(&self) -> Result<u64> {
        let tables = self.rocks.live_files().at(self.path())?;
        let records = |table: &rocksdb::LiveFile| {
            let metadata = table.end_key.as_ref().is_some_and(|key| key.starts_with(&[METADATA_PREFIX]));
            table.num_entries as i64 - 2 * table.num_deletions as i64 - i64::from(metadata)
        };
        let flushed: i64 = tables.iter().map(records).sum();
        let entries = self.memtable_entries()?;
        let unflushed = &self.state.lock().unflushed;
        let gained =
            unflushed.records_gained as f64 * entries as f64 / unflushed.entries.max(entries).max(1) as f64;
        Ok((flushed + gained as i64).max(0) as u64)
    }

    fn memtable_entries(&self) -> Result<u64> {
        let active = self.property(properties::NUM_ENTRIES_ACTIVE_MEM_TABLE)?;
        Ok(active + self.property(properties::NUM_ENTRIES_IMM_MEM_TABLES)?)
    }

    pub(crate) fn property(&self, name: &properties::PropName) -> Result<u64> {
        Ok(self.rocks.property_int_value(name).at(self.path())?.unwrap_or(0))
    }
}

/// A key strictly between `low` and `high`, near the middle, if one is easy to name.
fn between(low: &[u8], high: &[u8]) -> Option<Vec<u8>> {
    let shared = low.iter().zip(high).take_while(|(low, high)| low == high).count();
    let number = |key: &[u8]| {
        let digits = (shared..shared + 16).map(|at| key.get(at).copied().unwrap_or(0));
        digits.fold(0, |number, digit| number << 8 | u128::from(digit))
    };
    let middle = [&low[..shared], &number(low).midpoint(number(high)).to_be_bytes()].concat();
    (*low < *middle && *middle < *high).then_some(middle)
}
