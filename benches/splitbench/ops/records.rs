//! The keys and values of each shape. Both follow from a record's number, so any can be checked.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardsplit::Key;

use crate::{Common, dataset};

const LONG_PREFIX: &[u8] = &[b'/'; 200];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// Keys of 16 bytes, written in random order
    Plain,
    /// Each write is of a new, higher key
    Sequential,
    /// All keys share their first 200 bytes
    LongPrefix,
    /// Nine records in ten have the same partition key
    OnePartition,
    /// Every record has been overwritten three times since the last compaction
    Overwritten,
    /// A deleted key follows each record, and a range delete every thousandth
    Tombstones,
    /// Values are all random
    Incompressible,
}

pub struct Records {
    pub count: u64,
    pub shape: Shape,
    value_bytes: usize,
    seed: u64,
}

/// One thread's buffers.
pub struct Scribe<'a> {
    records: &'a Records,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl Records {
    pub fn new(common: &Common, shape: Shape) -> Self {
        Self { count: common.records, shape, value_bytes: common.value_bytes as usize, seed: common.seed }
    }

    pub fn scribe(&self) -> Scribe<'_> {
        Scribe { records: self, key: Vec::new(), value: vec![0; self.value_bytes] }
    }

    /// How many records make about `bytes`.
    pub fn worth(&self, bytes: usize) -> u64 {
        bytes.div_ceil(self.value_bytes + 16) as u64
    }

    /// Adds the partition key that goes with `key`.
    pub fn identify<'a>(&self, key: &'a [u8]) -> Key<'a> {
        let is_shared = self.shape == Shape::OnePartition && key.last() != Some(&b'0');
        Key { key, partition_key: is_shared.then_some(b"tenant") }
    }
}

impl Scribe<'_> {
    pub fn key(&mut self, number: u64) -> Key<'_> {
        self.key_after(number, b"")
    }

    /// With a `suffix`, it lies between two records.
    pub fn key_after(&mut self, number: u64, suffix: &[u8]) -> Key<'_> {
        let prefix = if self.records.shape == Shape::LongPrefix { LONG_PREFIX } else { b"" };
        self.key.clear();
        [prefix, &dataset::key(number), suffix].iter().for_each(|part| self.key.extend_from_slice(part));
        self.records.identify(&self.key)
    }

    /// As it is loaded, or as it is once it has been rewritten.
    pub fn record(&mut self, number: u64, is_rewritten: bool) -> (Key<'_>, &[u8]) {
        let mut rng =
            SmallRng::seed_from_u64(self.records.seed << 40 ^ number << 1 ^ u64::from(is_rewritten));
        if self.records.shape == Shape::Incompressible {
            rng.fill_bytes(&mut self.value);
        } else {
            dataset::fill_value(&mut self.value, &mut rng);
        }
        self.key(number);
        (self.records.identify(&self.key), &self.value)
    }
}
