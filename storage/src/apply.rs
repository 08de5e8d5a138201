//! Storing effects.

use std::sync::Arc;

use rocksdb::WriteBatch;

use crate::coalesce::extract_range_deletes;
use crate::cursor::{Direction, ReadMode};
use crate::db::{Db, Position};
use crate::effect::{Batch, Change, Effect};
use crate::error::Result;
use crate::hash::HashRange;
use crate::key::StoredKey;
use crate::notes::Note;
use crate::range::Span;
use crate::size::Removals;

const PIECE_BYTES: usize = 1 << 20;

impl Db {
    /// Stores the entry of its own log that ends at `end`, and that position, atomically.
    pub fn apply(self: &Arc<Self>, batch: &Batch, end: u64) -> Result<()> {
        self.apply_with_notes(batch, end, Vec::new())
    }

    /// Like [`Self::apply`], with `notes` in the same atomic write.
    pub fn apply_with_notes(self: &Arc<Self>, batch: &Batch, end: u64, notes: Vec<Note>) -> Result<()> {
        let unpartitioned = self.is_unpartitioned() && !batch.effects.iter().any(Effect::puts_in_a_partition);
        let position = Position { applied: end, next_version: batch.next_version, unpartitioned };
        self.store(&batch.effects, None, Some(position), notes)
    }

    /// Stores those effects of another shard's log that fall in its hashes and in `spans`, which
    /// are sorted and disjoint. Its position stays.
    pub fn apply_within(self: &Arc<Self>, effects: &[Effect], spans: &[Span]) -> Result<()> {
        self.store(effects, Some(spans), None, Vec::new())
    }

    fn store(
        self: &Arc<Self>,
        effects: &[Effect],
        spans: Option<&[Span]>,
        position: Option<Position>,
        notes: Vec<Note>,
    ) -> Result<()> {
        let wanted = |key: StoredKey| {
            self.hashes().contains(key.hash()) && spans.is_none_or(|spans| Span::any_contains(spans, key.0))
        };
        // Of many siblings, most get nothing from a step of the tail.
        let mut own: Vec<_> = effects
            .iter()
            .filter(|effect| effect.hashes.is_some() || wanted(StoredKey(&effect.key)))
            .collect();
        if own.is_empty() && position.is_none() {
            return Ok(());
        }
        let (records_gained, removed) = tally(&own);
        let range_deletes = if removed.ranges > 0 { extract_range_deletes(&mut own) } else { Vec::new() };
        // A memtable takes sorted keys faster, and no one can see any but a record's last state.
        own.reverse();
        own.sort_by_key(|effect| &effect.key[..]);
        own.dedup_by_key(|effect| &effect.key[..]);

        let bytes: usize = own.iter().map(|effect| effect.key.len() + effect.value.len() + 32).sum();
        let (mut batch, mut stored_value) = (WriteBatch::with_capacity_bytes(bytes + 64), Vec::new());
        for (whole, hashes) in &range_deletes {
            for span in spans.unwrap_or(&[Span::all()]).iter().filter_map(|span| span.intersection(whole)) {
                self.delete_range(&span, *hashes, position.is_none(), &mut batch)?;
            }
        }
        for effect in &own {
            if let Change::Put(key, stamp, value) = effect.change() {
                stamp.encode_with(value, &mut stored_value);
                batch.put(key.0, &stored_value);
            } else {
                batch.delete(&effect.key);
            }
        }
        if batch.is_empty() && position.is_none() {
            return Ok(());
        }

        let mut state = self.state.lock();
        state.notes.extend(notes);
        state.unflushed.records_gained += records_gained;
        state.removals.records += removed.records;
        state.removals.ranges += removed.ranges;
        if removed.ranges > 0 {
            self.hot.drop_all();
        }
        if let Some(span) = &mut state.unwritten_span
            && let Some(put) = own.iter().find(|effect| effect.stamp.is_some() && span.contains(&effect.key))
        {
            span.end = put.key.to_vec();
        }
        let deleted_keys = own.iter().filter(|effect| effect.stamp.is_none()).map(|effect| &effect.key[..]);
        let mut tombstone_keys = self.tombstones.sample_deletes(deleted_keys);
        tombstone_keys.extend(range_deletes.iter().map(|(span, _)| &span.start[..]));
        own.retain(|effect| self.hot.blank(&effect.key));
        self.write(&mut state, batch, position)?;
        for key in tombstone_keys {
            self.tombstones.add_candidate(key);
        }
        for effect in own {
            if let Change::Put(key, stamp, value) = effect.change() {
                stamp.encode_with(value, &mut stored_value);
                self.hot.refill(key.0, &stored_value);
            }
        }
        Ok(())
    }

    /// A range tombstone knows nothing of hashes. If `hashes` are only some of this database's, it
    /// ends at the first record to keep, and the records after that get point deletes.
    /// In a database that nothing reads yet, they may be written `in_pieces`.
    fn delete_range(
        self: &Arc<Self>,
        span: &Span,
        hashes: HashRange,
        in_pieces: bool,
        batch: &mut WriteBatch,
    ) -> Result<()> {
        let Some(hashes) = hashes.intersection(self.hashes()) else { return Ok(()) };
        if hashes == self.hashes() {
            batch.delete_range(&span.start, &span.end);
            return Ok(());
        }
        let mut cursor = self.cursor(span, Direction::Forward, ReadMode::Bulk);
        while cursor.entry().is_some_and(|(key, _)| hashes.contains(key.hash())) {
            cursor.advance();
        }
        cursor.status()?;
        // Without it, each trim of a queue would skip the point tombstones of all earlier trims.
        batch.delete_range(&span.start[..], cursor.key().unwrap_or(&span.end));
        while let Some((key, _)) = cursor.entry() {
            if hashes.contains(key.hash()) {
                batch.delete(key.0);
            }
            if in_pieces && batch.size_in_bytes() >= PIECE_BYTES {
                self.write(&mut self.state.lock(), std::mem::take(batch), None)?;
            }
            cursor.advance();
        }
        cursor.status()
    }
}

/// How many records `effects` add in all, not counting range deletes, and what they make dead.
fn tally(effects: &[&Effect]) -> (i64, Removals) {
    let (mut records_gained, mut removed) = (0, Removals::default());
    for effect in effects {
        match effect.change() {
            Change::Put(_, stamp, _) if stamp.modifications == 0 => records_gained += 1,
            Change::Put(..) => removed.records += 1,
            Change::Delete(_) => {
                (records_gained, removed.records) = (records_gained - 1, removed.records + 1)
            }
            Change::DeleteRange(..) => removed.ranges += 1,
        }
    }
    (records_gained, removed)
}
