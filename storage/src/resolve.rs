//! Turning requests into effects.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::cursor::{Direction, ReadMode};
use crate::db::Db;
use crate::effect::{Batch, Effect};
use crate::error::Result;
use crate::hash::HashRange;
use crate::key::{Key, StoredKey};
use crate::lookup::Reach;
use crate::range::{KeyRange, Span};
use crate::record::{Stamp, unix_ms};
use crate::write::{Condition, Outcome, Receipt, Write};

/// For so many ascending keys, as in an import, one seek may save all the lookups.
const RUN_WRITES_MIN: usize = 32;

/// A batch that later requests can be resolved against before it is applied.
#[derive(Default)]
pub struct Resolved {
    /// The effects of all its requests.
    pub batch: Batch,
    /// The index of the last put or delete of each stored key.
    overlay: HashTable<usize>,
    hasher: DefaultHashBuilder,
    range_deletes: Vec<(usize, Span, HashRange)>,
}

impl Resolved {
    /// What it leaves of a record, if it touches that.
    fn stamp_of(&self, key: &[u8]) -> Option<Option<Stamp>> {
        let is_same = |&index: &usize| self.batch.effects[index].key == key;
        let written = self.overlay.find(self.hasher.hash_one(key), is_same).copied();
        let mut later = self.range_deletes.iter().rev().take_while(|(index, ..)| Some(*index) > written);
        if later.any(|(_, span, hashes)| span.contains(key) && hashes.contains(StoredKey(key).hash())) {
            return Some(None);
        }
        written.map(|index| self.batch.effects[index].stamp)
    }

    fn reserve(&mut self, additional: usize) {
        let Self { batch: Batch { effects, .. }, overlay, hasher, .. } = self;
        effects.reserve(additional);
        overlay.reserve(additional, |&index| hasher.hash_one(&effects[index].key[..]));
    }

    /// The overlay's entry for the key of the last effect.
    fn last_entry(&mut self) -> Entry<'_, usize> {
        let Self { batch: Batch { effects, .. }, overlay, hasher, .. } = self;
        let (last, hash_of) = (effects.len() - 1, |&index: &usize| hasher.hash_one(&effects[index].key[..]));
        overlay.entry(hash_of(&last), |&index| effects[index].key == effects[last].key, hash_of)
    }
}

/// Builds one [`Batch`]. Each request sees the database with the earlier requests laid over it.
pub struct Resolver<'a> {
    db: &'a Arc<Db>,
    now_ms: u64,
    earlier: &'a [Arc<Resolved>],
    own: Resolved,
    /// For each effect, the overlay entry that it replaced.
    replaced: Vec<Option<usize>>,
    /// The stored keys with a partition key in `earlier` and among the first `indexed` effects.
    /// Few batches need it.
    partitioned: Option<BTreeSet<Bytes>>,
    indexed: usize,
}

impl Db {
    /// Starts a batch whose puts are stamped with `now`, and which follows the `earlier` ones, oldest
    /// first. Those may be applied meanwhile; nothing else may write to the database.
    pub fn resolver<'a>(self: &'a Arc<Self>, now: SystemTime, earlier: &'a [Arc<Resolved>]) -> Resolver<'a> {
        let next_version =
            earlier.last().map_or_else(|| self.position().next_version, |last| last.batch.next_version);
        Resolver {
            db: self,
            now_ms: unix_ms(now),
            earlier,
            own: Resolved { batch: Batch { next_version, ..Batch::default() }, ..Resolved::default() },
            replaced: Vec::new(),
            partitioned: None,
            indexed: 0,
        }
    }
}

impl Resolver<'_> {
    /// Adds `writes`, each on its own condition. If `atomic`, the first conflict is the last
    /// outcome, and undoes them all. So does an error.
    pub fn write(&mut self, writes: Vec<Write>, atomic: bool) -> Result<Vec<Receipt>> {
        let mark = self.own.batch.effects.len();
        let mut outcomes = Vec::with_capacity(writes.len());
        self.own.reserve(writes.len());
        self.replaced.reserve(writes.len());
        let is_vacant = writes.len() >= RUN_WRITES_MIN
            && writes.is_sorted_by_key(|write| write.stored_key().0)
            && self.db.is_vacant(writes[0].stored_key().0, writes[writes.len() - 1].stored_key().0);
        for write in writes {
            let outcome = self.write_one(write, is_vacant).inspect_err(|_| self.undo_from(mark))?;
            outcomes.push(outcome);
            if atomic && matches!(outcome, (Outcome::Conflict(_), _)) {
                self.undo_from(mark);
                break;
            }
        }
        Ok(outcomes)
    }

    /// Adds a delete for each record of `key` in `hashes`, whatever its partition key. Each is judged
    /// by itself, so shards that share the hashes do between them what one would.
    pub fn delete_key(
        &mut self,
        key: &[u8],
        hashes: HashRange,
        condition: Option<Condition>,
    ) -> Result<Outcome> {
        let mut records = Vec::new();
        for stored_key in self.stored_keys_of(key)? {
            if hashes.contains(StoredKey(&stored_key).hash()) {
                records.extend(self.stamp_of(&stored_key)?.map(|stamp| (stored_key, stamp.version)));
            }
        }
        let holds = |version| condition.is_none_or(|condition| condition.holds(version));
        let mut outcome = if holds(None) { Outcome::Absent } else { Outcome::Conflict(None) };
        for (key, version) in records {
            if holds(Some(version)) {
                self.add(Effect { key, ..Effect::default() });
                outcome = Outcome::Deleted;
            } else {
                outcome = outcome.with(Outcome::Conflict(Some(version)));
            }
        }
        Ok(outcome)
    }

    /// Adds the removal of the records that lie in both ranges.
    pub fn delete_range(&mut self, keys: KeyRange, hashes: HashRange) {
        self.own.range_deletes.push((self.own.batch.effects.len(), keys.span(), hashes));
        self.replaced.push(None);
        let effect =
            Effect { key: keys.start.into(), end: keys.end, hashes: Some(hashes), ..Effect::default() };
        self.own.batch.effects.push(effect);
    }

    /// The effects of all the requests.
    pub fn finish(self) -> Resolved {
        self.own
    }

    /// If `is_vacant`, the database is known not to have the record.
    fn write_one(&mut self, write: Write, is_vacant: bool) -> Result<Receipt> {
        let Write { stored: mut value, key_bytes, is_put, condition, .. } = write;
        let key = value.split_to(key_bytes as usize);
        let current = if is_vacant { self.unapplied_stamp_of(&key).flatten() } else { self.stamp_of(&key)? };
        let version = current.map(|stamp| stamp.version);
        if condition.is_some_and(|condition| !condition.holds(version)) {
            return Ok((Outcome::Conflict(version), None));
        }
        let stamp = match (is_put, current) {
            (false, None) => return Ok((Outcome::Absent, None)),
            (false, Some(_)) => None,
            (true, _) => Some(Stamp::following(current, self.own.batch.next_version, self.now_ms)),
        };
        self.own.batch.next_version += u64::from(stamp.is_some());
        self.add(Effect { key, value, stamp, ..Effect::default() });
        Ok((stamp.map_or(Outcome::Deleted, |stamp| Outcome::Stored(stamp.version)), stamp))
    }

    fn add(&mut self, effect: Effect) {
        let index = self.own.batch.effects.len();
        self.own.batch.effects.push(effect);
        let entry = self.own.last_entry();
        self.replaced.push(if let Entry::Occupied(entry) = &entry { Some(*entry.get()) } else { None });
        entry.insert(index);
    }

    /// Every stored key under which `key` may have a record.
    fn stored_keys_of(&mut self, key: &[u8]) -> Result<BTreeSet<Bytes>> {
        fn partitioned_in(effects: &[Effect]) -> impl Iterator<Item = Bytes> {
            effects.iter().filter(|effect| effect.puts_in_a_partition()).map(|put| put.key.clone())
        }
        let partitioned = self.partitioned.get_or_insert_with(|| {
            self.earlier.iter().flat_map(|earlier| partitioned_in(&earlier.batch.effects)).collect()
        });
        partitioned.extend(partitioned_in(&self.own.batch.effects[self.indexed..]));
        self.indexed = self.own.batch.effects.len();

        let span = KeyRange::from(key..=key).span();
        let bounds = (Included(&span.start[..]), Excluded(&span.end[..]));
        let mut stored_keys: BTreeSet<_> = partitioned.range::<[u8], _>(bounds).cloned().collect();
        stored_keys.insert(Key::new(key).encode(0).into());
        if !self.db.is_unpartitioned() {
            let mut cursor = self.db.cursor(&span, Direction::Forward, ReadMode::Serving);
            while let Some(stored_key) = cursor.key() {
                stored_keys.insert(Bytes::copy_from_slice(stored_key));
                cursor.advance();
            }
            cursor.status()?;
        }
        Ok(stored_keys)
    }

    fn stamp_of(&self, key: &[u8]) -> Result<Option<Stamp>> {
        self.unapplied_stamp_of(key)
            .map_or_else(|| self.db.read(key, Reach::Latest, |stamp, _| Some(stamp)), Ok)
    }

    fn unapplied_stamp_of(&self, key: &[u8]) -> Option<Option<Stamp>> {
        let mut newest_first = [&self.own].into_iter().chain(self.earlier.iter().rev().map(Arc::as_ref));
        newest_first.find_map(|resolved| resolved.stamp_of(key))
    }

    fn undo_from(&mut self, mark: usize) {
        self.indexed = self.indexed.min(mark);
        for replaced in self.replaced.drain(mark..).rev() {
            match (self.own.last_entry(), replaced) {
                (entry, Some(index)) => drop(entry.insert(index)),
                (Entry::Occupied(entry), None) => drop(entry.remove()),
                (Entry::Vacant(_), None) => unreachable!("each put and delete is in the overlay"),
            }
            self.own.batch.effects.pop();
        }
    }
}
