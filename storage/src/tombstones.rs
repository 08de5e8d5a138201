//! Finds and removes tombstone runs: spans with no live record that an iterator is slow to cross.
//!
//! Deletes and slow seeks leave candidate keys. A background thread measures the run around each one,
//! and covers an expensive run with one range tombstone. That changes no record, and once the
//! memtable is flushed an iterator crosses the run with one seek in each level.
//!
//! A compaction alone would not do. It can rewrite hundreds of MiB for a few thousand tombstones, it
//! cannot drop what a snapshot retains, and a linked child must not rewrite its shared files.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rocksdb::perf::set_perf_stats;
use rocksdb::{DBRawIterator, PerfContext, PerfMetric, PerfStatsLevel, ReadOptions, WriteBatch, properties};

use crate::db::Db;
use crate::error::{At, Result};
use crate::key::StoredKey;
use crate::range::Span;

/// A run is expensive from this many key comparisons, which is about 700 tombstones. Unlike RocksDB's
/// other counters, comparisons also count the entries that a range tombstone of their own level hides.
const RUN_COMPARISONS_MIN: u64 = 2048;
/// A linked child also skips its siblings' records. With fewer tombstones among them, a run is left to the cleanup.
const LINKED_RUN_TOMBSTONES_MIN: u64 = 64;
/// An upper bound for skipping one record of a sibling.
const COMPARISONS_PER_SIBLING_RECORD: u64 = 32;
/// One of this many deletes becomes a candidate, so an expensive run has several.
const DELETE_SAMPLE_INTERVAL: u64 = 256;
const CANDIDATES_MAX: usize = 256;
const SLOW_SEEK_DURATION: Duration = Duration::from_micros(200);
/// Seeks are also slow on a cold cache, so they add no candidate beyond this many.
const SLOW_SEEK_CANDIDATES_MAX: usize = 8;
/// Limits write amplification: each tombstone pays for the compaction of about 1 KiB.
const COMPACTION_BYTES_PER_COMPARISON: u64 = 256;

/// The state of one database's search for tombstone runs.
#[derive(Default)]
pub(crate) struct TombstoneTracker {
    /// Stored keys that may be in a run.
    candidates: Mutex<Vec<Vec<u8>>>,
    delete_count: AtomicU64,
    /// What the runs that were covered since the last compaction have paid for.
    compaction_credit_bytes: AtomicU64,
    /// Shared by ingestions, whose records bypass `State::unwritten_span`. Exclusive while a run is covered.
    pub ingestion_lock: RwLock<()>,
}

impl TombstoneTracker {
    /// Selects the candidates among `deleted_keys`.
    pub fn sample_deletes<'a>(&self, deleted_keys: impl Iterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
        let is_sampled =
            || (self.delete_count.fetch_add(1, Relaxed) + 1).is_multiple_of(DELETE_SAMPLE_INTERVAL);
        deleted_keys.filter(|_| is_sampled()).collect()
    }

    /// Call it after the delete is written, or the run may be measured without it.
    pub fn add_candidate(&self, stored_key: &[u8]) {
        let mut candidates = self.candidates.lock();
        if candidates.last().is_some_and(|last| last == stored_key) {
            return;
        }
        if candidates.len() == CANDIDATES_MAX {
            candidates.swap_remove(fastrand::usize(..CANDIDATES_MAX));
        }
        candidates.push(stored_key.to_vec());
    }

    /// Finds the runs that were written before the database was opened.
    pub fn record_seek(&self, stored_key: &[u8], duration: Duration) {
        if duration >= SLOW_SEEK_DURATION && self.candidates.lock().len() < SLOW_SEEK_CANDIDATES_MAX {
            self.add_candidate(stored_key);
        }
    }
}

/// A span that has no live record.
struct TombstoneRun {
    span: Span,
    /// The key comparisons to cross it, if it is expensive.
    comparison_count: Option<u64>,
}

impl Db {
    /// Whether [`Self::cover_tombstone_runs`] has anything to measure.
    pub fn has_tombstone_candidates(&self) -> bool {
        !self.tombstones.candidates.lock().is_empty()
    }

    /// Writes a range tombstone over each expensive run among the candidates, and returns their spans.
    /// The caller should then flush, since a range tombstone skips only the older levels.
    pub fn cover_tombstone_runs(&self) -> Result<Vec<Span>> {
        let _guard = self.tombstones.ingestion_lock.write();
        let mut candidates = std::mem::take(&mut *self.tombstones.candidates.lock());
        candidates.sort_unstable();
        let (mut covered_spans, mut measured_end) = (Vec::new(), Vec::new());
        for candidate in candidates {
            if candidate < measured_end {
                continue;
            }
            let start = self.find_run_start(&candidate)?;
            // A write holds the state lock, so each put is either visible to the scan or shortens this span.
            self.state.lock().unwritten_span = Some(Span { start: start.clone(), end: Span::all().end });
            let run = self.measure_run(start);
            let mut state = self.state.lock();
            let unwritten_span = state.unwritten_span.take().expect("only this function clears the span");
            let run = run?;
            if let Some(comparison_count) = run.comparison_count
                && let Some(span) = run.span.intersection(&unwritten_span)
            {
                let mut batch = WriteBatch::default();
                batch.delete_range(&span.start, &span.end);
                self.write(&mut state, batch, None)?;
                let credit_bytes = comparison_count * COMPACTION_BYTES_PER_COMPARISON;
                self.tombstones.compaction_credit_bytes.fetch_add(credit_bytes, Relaxed);
                // If a snapshot makes the flush retain the covered entries, the run needs a newer tombstone.
                self.tombstones.add_candidate(&span.start);
                covered_spans.push(span);
            }
            measured_end = run.span.end;
        }
        Ok(covered_spans)
    }

    /// Compacts a covered and flushed run if the tombstones so far justify the bytes to rewrite, and
    /// those fit in `free_bytes`. Otherwise RocksDB's own compactions remove it later.
    pub fn compact_tombstone_run(&self, span: &Span, free_bytes: u64) -> Result<()> {
        if self.compactions_are_held() || self.property(properties::NUM_SNAPSHOTS)? > 0 {
            return Ok(());
        }
        let levels = self.levels()?;
        let overlapping =
            levels.tables.iter().filter(|table| table.first < span.end && table.last >= span.start);
        let inputs = overlapping.flat_map(|table| levels.replaced_with(table));
        let input_sizes: BTreeMap<_, _> = inputs.map(|table| (table.number, table.bytes)).collect();
        let input_bytes: u64 = input_sizes.values().sum();
        let credit_bytes = &self.tombstones.compaction_credit_bytes;
        if input_bytes > credit_bytes.load(Relaxed) || input_bytes > free_bytes / 2 {
            return Ok(());
        }
        credit_bytes.fetch_sub(input_bytes, Relaxed);
        self.compact_keys(&span.start, &span.end)
    }

    /// The successor of the last live record up to `stored_key`.
    fn find_run_start(&self, stored_key: &[u8]) -> Result<Vec<u8>> {
        let mut iterator = self.create_record_iterator();
        iterator.seek_for_prev(stored_key);
        while iterator.key().is_some_and(|key| self.is_sibling_record(key)) {
            iterator.prev();
        }
        iterator.status().at(self.path())?;
        Ok(iterator.key().map_or(Span::all().start, |key| [key, &[0]].concat()))
    }

    fn measure_run(&self, start: Vec<u8>) -> Result<TombstoneRun> {
        let mut iterator = self.create_record_iterator();
        set_perf_stats(PerfStatsLevel::EnableCount);
        let mut counters = PerfContext::default();
        counters.reset();
        iterator.seek(&start);
        let mut sibling_record_count = 0;
        while iterator.key().is_some_and(|key| self.is_sibling_record(key)) {
            sibling_record_count += 1;
            iterator.next();
        }
        iterator.status().at(self.path())?;
        let end = iterator.key().map_or(Span::all().end, Vec::from);
        let mut comparison_count = counters.metric(PerfMetric::UserKeyComparisonCount);
        if counters.metric(PerfMetric::InternalDeleteSkippedCount) < LINKED_RUN_TOMBSTONES_MIN {
            comparison_count =
                comparison_count.saturating_sub(sibling_record_count * COMPARISONS_PER_SIBLING_RECORD);
        }

        // Crossing a covered run takes two seeks, whose cost depends on the number of SST files.
        counters.reset();
        iterator.seek(&end);
        let excess_count =
            comparison_count.saturating_sub(3 * counters.metric(PerfMetric::UserKeyComparisonCount));
        let comparison_count = (excess_count >= RUN_COMPARISONS_MIN).then_some(excess_count);
        Ok(TombstoneRun { span: Span { start, end }, comparison_count })
    }

    /// In a clean shard a record of another hash is corruption, which must stay for `verify` to find.
    fn is_sibling_record(&self, stored_key: &[u8]) -> bool {
        self.has_leftovers() && !self.hashes().contains(StoredKey(stored_key).hash())
    }

    fn create_record_iterator(&self) -> DBRawIterator<'_> {
        let (mut options, Span { start, end }) = (ReadOptions::default(), Span::all());
        options.set_iterate_lower_bound(start);
        options.set_iterate_upper_bound(end);
        options.set_total_order_seek(true);
        options.fill_cache(false);
        self.rocks.raw_iterator_opt(options)
    }
}
