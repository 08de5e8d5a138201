//! The baseline: one RocksDB with the store's options, its own log on, and keys and values as they are.

use std::path::Path;
use std::thread;

use anyhow::Result;
use rocksdb::{DB, ReadOptions, WriteBatch, WriteBatchIterator, WriteOptions};
use shardsplit::Key;

use super::records::Records;
use super::{Adder, Subject, Visitor};
use crate::baselines;

const BATCH_BYTES: usize = 4 << 20;

pub struct Plain {
    db: DB,
    synced: WriteOptions,
}

/// Leaves a compacted database of all the records in `dir`.
pub fn save(records: &Records, dir: &Path) -> Result<()> {
    let (plain, mut scribe) = (Plain::open(dir, BATCH_BYTES)?, records.scribe());
    let batch = records.worth(BATCH_BYTES) as usize;
    for first in (0..records.count).step_by(batch) {
        plain.write(&mut |add| {
            for number in (first..records.count).take(batch) {
                let (key, value) = scribe.record(number, false);
                add(key, Some(value));
            }
        })?;
    }
    plain.compact()
}

impl Plain {
    pub fn open(dir: &Path, cache_bytes: usize) -> Result<Box<dyn Subject>> {
        // The store keeps a quarter of its cache for hot records. Here blocks get all of it.
        let mut options = baselines::options_with_cache(cache_bytes / 3 * 4)?;
        options.create_if_missing(true);
        options.set_allow_concurrent_memtable_write(true);
        // Only the store looks each key up before it writes.
        options.set_memtable_prefix_bloom_ratio(0.0);
        // Its log is its feed.
        options.set_wal_ttl_seconds(3600);
        let db = DB::open(&options.get_options_from_string("allow_fallocate=true")?, dir)?;
        let mut synced = WriteOptions::new();
        synced.set_sync(true);
        synced.set_memtable_insert_hint_per_batch(true);
        // The crate's reader of the log skips the first batch.
        if db.latest_sequence_number() == 0 {
            db.delete("")?;
        }
        Ok(Box::new(Self { db, synced }))
    }
}

impl Subject for Plain {
    fn import(&self, source: &Path, _: &Records) -> Result<()> {
        let source = DB::open_for_read_only(&rocksdb::Options::default(), source, false)?;
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        options.set_readahead_size(256 << 10);
        let mut records = source.raw_iterator_opt(options);
        records.seek_to_first();
        // Like ours, it reads one batch while it stores another.
        let (sender, batches) = crossbeam_channel::bounded(0);
        thread::scope(|scope| {
            let storer = scope
                .spawn(|| batches.into_iter().try_for_each(|batch| self.db.write_opt(batch, &self.synced)));
            while records.valid() {
                let mut batch = WriteBatch::with_capacity_bytes(BATCH_BYTES * 2);
                while let Some((key, value)) = records.item().filter(|_| batch.size_in_bytes() < BATCH_BYTES)
                {
                    batch.put(key, value);
                    records.next();
                }
                if sender.send(batch).is_err() {
                    break;
                }
            }
            drop(sender);
            storer.join().expect("the storer does not panic")
        })?;
        Ok(records.status()?)
    }

    fn put(&self, key: Key, value: &[u8]) -> Result<()> {
        Ok(self.db.put_opt(key.key, value, &self.synced)?)
    }

    fn write(&self, fill: &mut dyn FnMut(Adder)) -> Result<()> {
        let mut batch = WriteBatch::default();
        fill(&mut |key, value| match value {
            Some(value) => batch.put(key.key, value),
            None => batch.delete(key.key),
        });
        Ok(self.db.write_opt(batch, &self.synced)?)
    }

    fn delete_range(&self, from: &[u8], to: &[u8]) -> Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete_range(from, to);
        Ok(self.db.write_opt(batch, &self.synced)?)
    }

    fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        Ok(self.db.get(key.key)?)
    }

    fn scan(&self, from: &[u8], limit: usize, visit: Visitor) -> Result<()> {
        let mut records = self.db.raw_iterator();
        records.seek(from);
        for _ in 0..limit {
            let Some((key, value)) = records.item() else { break };
            visit(key.into(), value.into())?;
            records.next();
        }
        Ok(records.status()?)
    }

    fn follow(&self, visit: Visitor) -> Result<()> {
        let mut puts = Puts(visit, Ok(()));
        for update in self.db.get_updates_since(1)? {
            update?.1.iterate(&mut puts);
        }
        puts.1
    }

    fn compact(&self) -> Result<()> {
        baselines::compact(&self.db);
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(self.db.flush()?)
    }
}

struct Puts<'a>(Visitor<'a>, Result<()>);

impl WriteBatchIterator for Puts<'_> {
    fn put(&mut self, key: &[u8], value: &[u8]) {
        if self.1.is_ok() {
            self.1 = self.0(key.into(), value.into());
        }
    }

    fn delete(&mut self, _: &[u8]) {}
}
