//! Which keys are being looked up, so that a database that takes over can cache them first.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::db::Db;
use crate::error::Result;
use crate::key::StoredKey;
use crate::lookup::Reach;

/// Stored keys, end to end.
#[derive(Default)]
pub struct Sample {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    bytes_max: usize,
}

impl Sample {
    /// Its distinct keys, in order.
    pub fn keys(&self) -> Vec<StoredKey<'_>> {
        let starts = [0].iter().chain(&self.ends);
        let mut keys: Vec<_> =
            starts.zip(&self.ends).map(|(&start, &end)| &self.bytes[start as usize..end as usize]).collect();
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter().map(StoredKey).collect()
    }
}

#[derive(Default)]
pub(crate) struct Sampler {
    on: AtomicBool,
    sample: Mutex<Sample>,
}

impl Sampler {
    /// It never waits: a key that meets another is left out.
    #[inline]
    pub fn note(&self, stored_key: &[u8]) {
        if self.on.load(Relaxed)
            && let Some(mut sample) = self.sample.try_lock()
        {
            let Sample { bytes, ends, bytes_max } = &mut *sample;
            bytes.extend_from_slice(stored_key);
            ends.push(bytes.len() as u32);
            if bytes.len() >= *bytes_max {
                self.on.store(false, Relaxed);
            }
        }
    }
}

/// A [`Sample`] that is being taken. Dropping it ends that.
pub struct Sampling(Arc<Db>);

impl Sampling {
    /// Whether it has room for more keys.
    pub fn is_open(&self) -> bool {
        self.0.sampler.on.load(Relaxed)
    }

    /// Ends it, and gives the keys.
    pub fn take(&self) -> Sample {
        self.0.sampler.on.store(false, Relaxed);
        std::mem::take(&mut self.0.sampler.sample.lock())
    }
}

impl Drop for Sampling {
    fn drop(&mut self) {
        self.take();
    }
}

impl Db {
    /// Notes the keys that reads and writes look up from now on, up to `bytes_max` of them.
    pub fn sample_lookups(self: &Arc<Self>, bytes_max: usize) -> Sampling {
        *self.sampler.sample.lock() = Sample { bytes_max, ..Sample::default() };
        self.sampler.on.store(true, Relaxed);
        Sampling(self.clone())
    }

    /// Brings the blocks that a lookup of `key` needs into the cache, if it owns that key.
    pub fn cache(&self, key: StoredKey) -> Result<()> {
        if self.hashes().contains(key.hash()) {
            self.read(key.0, Reach::Latest, |_, _| Some(()))?;
        }
        Ok(())
    }
}
