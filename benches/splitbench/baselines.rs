//! Other ways to split, on plain RocksDB.
//!
//! They work on the store's own shard, with its options. So they too route by the last four bytes
//! of a key, and never hash or decode. None of them writes a log, and each may use every core.

use std::path::Path;

use anyhow::{Result, ensure};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::compaction_filter::Decision;
use rocksdb::{
    BottommostLevelCompaction, CompactOptions, DB, Env, Options, ReadOptions, WriteBatch, WriteOptions,
};
use shardsplit::KeyRange;
use shardsplit_storage::{Config, Engine, Role, Span, StoredKey};

use crate::{dataset, on_each};

const SIDES: [&str; 2] = ["left", "right"];
const BATCH_BYTES: usize = 256 << 10;

/// Where the two children are: each is one column family of some database.
pub enum Children {
    Families(DB),
    Databases(Vec<DB>),
}

/// Of some records, whatever their order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fingerprint {
    records: u64,
    checksums: u64,
}

pub fn options() -> Result<Options> {
    options_with_cache(Config::default().cache_bytes)
}

pub fn options_with_cache(cache_bytes: usize) -> Result<Options> {
    let mut options = Engine::new(Config { cache_bytes, ..Config::default() })?.options(Role::Serving);
    // With its default pools, RocksDB would flush or compact only one child at a time.
    let (mut pools, threads) = (Env::new()?, crate::cores().max(2) as i32);
    pools.set_background_threads(threads);
    pools.set_high_priority_background_threads(threads);
    options.set_max_background_jobs(4 * threads);
    options.set_max_subcompactions(threads as u32 / 2);
    // RocksDB's defaults. The store's are smaller, for the sake of its callers.
    options.set_compaction_readahead_size(2 << 20);
    options.set_writable_file_max_buffer_size(1 << 20);
    options.set_bytes_per_sync(1 << 20);
    Ok(options)
}

fn side_of(key: &[u8]) -> usize {
    (StoredKey(key).hash() >> 31) as usize
}

/// Passes every record to a sink on one of the cores.
pub fn scan(parent: &DB, records: u64) -> Result<u64> {
    let counts = on_each(shares(records), |span| {
        let mut count = 0;
        visit(parent, None, &span, |key, value| {
            std::hint::black_box((key, value));
            count += 1;
            Ok(())
        })?;
        Ok(count)
    })?;
    Ok(counts.into_iter().sum())
}

/// Iterates, writes batches into two column families, and flushes.
pub fn batch(parent: &DB, records: u64, dir: &Path) -> Result<DB> {
    let mut options = options()?;
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_disable_auto_compactions(true);
    options.set_allow_concurrent_memtable_write(true);
    let staging = open_families(&options, &dir.join("staging"))?;
    on_each(shares(records), |span| {
        let families = SIDES.map(|side| staging.cf_handle(side).expect("the family was opened"));
        let mut batch = WriteBatch::default();
        visit(parent, None, &span, |key, value| {
            batch.put_cf(families[side_of(key)], key, value);
            write_if(batch.size_in_bytes() >= BATCH_BYTES, &staging, &mut batch)
        })?;
        write_if(true, &staging, &mut batch)
    })?;
    flush_families(&staging)?;
    Ok(staging)
}

/// Checkpoints twice, and compacts both at once with a filter.
pub fn filter(parent: &DB, dir: &Path) -> Result<Vec<DB>> {
    on_each(0..2, |side| {
        let mut options = options()?;
        options.set_compaction_filter("foreign", move |_, key: &[u8], _: &[u8]| {
            if side_of(key) == side { Decision::Keep } else { Decision::Remove }
        });
        let child = checkpoint(parent, &dir.join(SIDES[side]), |path| DB::open(&options, path))?;
        compact(&child);
        Ok(child)
    })
}

/// Checkpoints twice, deletes the foreign keys of both at once, and compacts.
pub fn delete(parent: &DB, dir: &Path) -> Result<Vec<DB>> {
    on_each(0..2, |side| {
        let mut options = options()?;
        options.set_disable_auto_compactions(true);
        let child = checkpoint(parent, &dir.join(SIDES[side]), |path| DB::open(&options, path))?;
        let mut batch = WriteBatch::default();
        visit(&child, None, &Span::all(), |key, _| {
            if side_of(key) != side {
                batch.delete(key);
            }
            write_if(batch.size_in_bytes() >= BATCH_BYTES, &child, &mut batch)
        })?;
        write_if(true, &child, &mut batch)?;
        compact(&child);
        Ok(child)
    })
}

/// Puts `writes` in the memtables of a database that [`batch`] made, as a tail would.
pub fn tail_into(staging: &DB, writes: impl Iterator<Item = ([u8; 16], Vec<u8>)>) -> Result<()> {
    let mut batch = WriteBatch::default();
    for ((key, value), side) in writes.zip(SIDES.iter().cycle()) {
        batch.put_cf(staging.cf_handle(side).expect("the family was opened"), key, value);
    }
    write_if(true, staging, &mut batch)
}

/// What a split that prepares its children inside the fence does there: flush, checkpoint, open.
pub fn in_fence(staging: &DB, dir: &Path) -> Result<Vec<DB>> {
    let options = options()?;
    flush_families(staging)?;
    on_each(SIDES, |side| checkpoint(staging, &dir.join(side), |path| open_families(&options, path)))
}

impl Children {
    /// Fails unless each holds exactly its own records of `parent`.
    pub fn check_against(&self, parent: [Fingerprint; 2]) -> Result<()> {
        let checks = on_each(0..2, |side| {
            let found = match self {
                Self::Families(db) => fingerprints(db, Some(SIDES[side])),
                Self::Databases(dbs) => fingerprints(&dbs[side], None),
            }?;
            ensure!(found[side] == parent[side], "the {} child differs from its parent", SIDES[side]);
            ensure!(found[1 - side].records == 0, "the {} child holds foreign records", SIDES[side]);
            Ok(())
        });
        checks.map(drop)
    }
}

/// For each side of the split.
pub fn fingerprints(db: &DB, family: Option<&str>) -> Result<[Fingerprint; 2]> {
    let mut sides = [Fingerprint::default(); 2];
    visit(db, family, &Span::all(), |key, value| {
        let side = &mut sides[side_of(key)];
        side.records += 1;
        side.checksums += u64::from(crc32fast::hash(key).rotate_left(16) ^ crc32fast::hash(value));
        Ok(())
    })?;
    Ok(sides)
}

/// One equal span of the dataset for each core.
fn shares(records: u64) -> impl Iterator<Item = Span> {
    let bound = move |core| dataset::key(records * core / crate::cores());
    (0..crate::cores()).map(move |core| KeyRange::from(bound(core)..bound(core + 1)).span())
}

fn visit(
    db: &DB,
    family: Option<&str>,
    span: &Span,
    mut sink: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let mut options = ReadOptions::default();
    options.fill_cache(false);
    options.set_readahead_size(256 << 10);
    options.set_iterate_upper_bound(&span.end[..]);
    let mut records = match family.and_then(|name| db.cf_handle(name)) {
        Some(family) => db.raw_iterator_cf_opt(family, options),
        None => db.raw_iterator_opt(options),
    };
    records.seek(&span.start);
    while let Some((key, value)) = records.item() {
        sink(key, value)?;
        records.next();
    }
    Ok(records.status()?)
}

fn write_if(due: bool, db: &DB, batch: &mut WriteBatch) -> Result<()> {
    if due {
        let mut options = WriteOptions::new();
        options.disable_wal(true);
        options.set_memtable_insert_hint_per_batch(true);
        db.write_opt(std::mem::replace(batch, WriteBatch::with_capacity_bytes(BATCH_BYTES * 2)), &options)?;
    }
    Ok(())
}

fn open_families(options: &Options, path: &Path) -> Result<DB, rocksdb::Error> {
    DB::open_cf_with_opts(options, path, SIDES.map(|side| (side, options.clone())))
}

fn flush_families(db: &DB) -> Result<()> {
    on_each(SIDES, |side| Ok(db.flush_cf(db.cf_handle(side).expect("the family was opened"))?)).map(drop)
}

fn checkpoint(db: &DB, path: &Path, open: impl FnOnce(&Path) -> Result<DB, rocksdb::Error>) -> Result<DB> {
    Checkpoint::new(db)?.create_checkpoint(path)?;
    Ok(open(path)?)
}

pub fn compact(db: &DB) {
    let mut options = CompactOptions::default();
    options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
    db.compact_range_opt(None::<&[u8]>, None::<&[u8]>, &options);
}
