//! The records that every measurement starts from.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardsplit::{Retention, Store, Write};

use crate::Common;
use crate::reshape::Reshape;

pub fn key(number: u64) -> [u8; 16] {
    let mut key = *b"user000000000000";
    let mut rest = number;
    for digit in key[4..].iter_mut().rev() {
        *digit += (rest % 10) as u8;
        rest /= 10;
    }
    key
}

/// Its first half is random, and its second repeats that.
pub fn fill_value(value: &mut [u8], rng: &mut SmallRng) {
    let (random, repeat) = value.split_at_mut(value.len().div_ceil(2));
    rng.fill_bytes(random);
    repeat.copy_from_slice(&random[..repeat.len()]);
}

/// Writes every record, and tells `loaded` how many there are so far.
pub fn fill(store: &Store, common: &Common, loaded: impl Fn(u64)) -> Result<()> {
    let (mut rng, mut value) = (SmallRng::seed_from_u64(common.seed), vec![0; common.value_bytes as usize]);
    let batch = (4usize << 20).div_ceil(value.len() + 48);
    for first in (0..common.records).step_by(batch) {
        let outcomes = store.write((first..common.records).take(batch).map(|number| {
            fill_value(&mut value, &mut rng);
            Write::put(key(number), &value)
        }))?;
        loaded(first + outcomes.len() as u64);
    }
    Ok(())
}

/// The same records in one shard and in two.
pub struct Datasets {
    pub whole: Dataset,
    halves: Dataset,
}

impl Datasets {
    pub fn load(dir: &Path, common: &Common) -> Result<Self> {
        Ok(Self {
            whole: Dataset::load(dir.join("whole"), common, 1)?,
            halves: Dataset::load(dir.join("halves"), common, 2)?,
        })
    }

    pub fn before(&self, reshape: Reshape) -> &Dataset {
        if reshape == Reshape::Merge { &self.halves } else { &self.whole }
    }
}

/// A closed store whose shards are fully compacted.
pub struct Dataset {
    dir: PathBuf,
    pub table_bytes: u64,
    /// Of [`shardsplit::Digest`].
    pub contents: u128,
}

impl Dataset {
    pub fn load(dir: PathBuf, common: &Common, shards: usize) -> Result<Self> {
        crate::announce(format_args!("loading {} records", common.records));
        let no_feed = Retention { age: Duration::ZERO, bytes: 0 };
        let store = Store::builder(&dir).initial_shards(shards).feed_retention(no_feed).open()?;
        fill(&store, common, drop)?;
        store.compact()?;
        let table_bytes = store.status()?.shards.iter().map(|shard| shard.bytes).sum();
        let contents = store.verify()?.digest.contents;
        store.close()?;
        Store::builder(&dir).feed_retention(Retention::default()).open()?.close()?;
        Ok(Self { dir, table_bytes, contents })
    }

    /// Replaces `dir` by a copy whose tables are in the page cache, and lets the disk settle.
    pub fn copy_to(&self, dir: &Path) -> Result<()> {
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        copy_tree(&self.dir, dir)?;
        Ok(rustix::fs::syncfs(File::open(dir)?)?)
    }
}

/// The RocksDB of a shard of the store in `dir`.
pub fn shard_path(dir: &Path, shard: u64) -> PathBuf {
    dir.join("shards").join(shard.to_string())
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy_tree(&from, &to)?;
        } else if from.extension().is_some_and(|extension| extension == "sst") {
            fs::hard_link(&from, &to)?;
            io::copy(&mut File::open(&to)?, &mut io::sink())?;
        } else {
            fs::copy(&from, &to)?;
        }
    }
    Ok(())
}
