//! Counting a shard's requests, and keeping a sample of the latest.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::weights::{NAME_BYTES_MAX, Tally, Weights};
use crate::{Key, Write};
use shardsplit_storage::routing_hash;

/// Readers on different cores would fight for a single counter.
const STRIPES: usize = 8;
const SAMPLES_MAX: usize = 512;
const SAMPLE_AGE_MAX: Duration = Duration::from_mins(1);
const SAMPLES_PER_SECOND: f64 = 128.0;
const SAMPLED_SHARE_MAX: f64 = 1.0 / 8.0;
/// Multiples of 2^64 over the golden ratio fall evenly, and in step with no caller's loop.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A shard's requests a second, smoothed over the last few seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// Gets, and reads within a partition key.
    pub reads: f64,
    /// Puts and deletes. A bulk write counts as its records.
    pub writes: f64,
    /// Scans and range deletes across partition keys. They reach every shard, so no split lowers this.
    pub spanning: f64,
}

impl Rates {
    /// Reads and writes together, which is what the policy goes by.
    pub fn keyed(self) -> f64 {
        self.reads + self.writes
    }
}

pub(crate) struct Traffic {
    reads: [CachePadded<AtomicU64>; STRIPES],
    writes: CachePadded<AtomicU64>,
    spanning: CachePadded<AtomicU64>,
    /// The share of requests that is sampled, out of `u64::MAX`.
    sampled_below: AtomicU64,
    recent: Mutex<Recent>,
}

struct Recent {
    /// The hash, and the front of what was hashed. Oldest first.
    samples: VecDeque<(Instant, u32, Box<[u8]>)>,
    /// At the last tick.
    counted: (Instant, [u64; 3]),
    rates: Option<Rates>,
    /// What the leader has counted, while that is another replica.
    leaders_rates: Option<Rates>,
}

impl Traffic {
    pub fn new() -> Self {
        Self {
            reads: Default::default(),
            writes: Default::default(),
            spanning: Default::default(),
            sampled_below: sampled_below(0.0).into(),
            recent: Mutex::new(Recent {
                samples: VecDeque::new(),
                counted: (Instant::now(), [0; 3]),
                rates: None,
                leaders_rates: None,
            }),
        }
    }

    pub fn count_spanning(&self) {
        self.spanning.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn count_read(&self, key: Key) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        let number = self.reads[STRIPE.with(|stripe| *stripe)].fetch_add(1, Relaxed);
        if self.is_sampled(number) {
            self.keep(key.routed_by());
        }
    }

    pub fn count_writes(&self, writes: &[Write]) {
        let first = self.writes.fetch_add(writes.len() as u64, Relaxed);
        let sampled = writes.iter().zip(first..).filter(|(_, number)| self.is_sampled(*number));
        sampled.filter_map(|(write, _)| write.stored_key().routed_by()).for_each(|name| self.keep(&name));
    }

    /// A write that names no partition key may still be for a record that has one, and then its key
    /// need not hash into the shard's `hashes`.
    #[cfg(feature = "cluster")]
    pub fn count_write(&self, key: &[u8], hashes: crate::HashRange) {
        if self.is_sampled(self.writes.fetch_add(1, Relaxed)) && hashes.contains(routing_hash(key)) {
            self.keep(key);
        }
    }

    /// Like [`Self::count_write`].
    #[cfg(feature = "cluster")]
    pub fn count_lookup(&self, key: &[u8], hashes: crate::HashRange) {
        match hashes.contains(routing_hash(key)) {
            true => self.count_read(Key::new(key)),
            false => _ = self.reads[0].fetch_add(1, Relaxed),
        }
    }

    #[inline]
    fn is_sampled(&self, number: u64) -> bool {
        number.wrapping_mul(GOLDEN) < self.sampled_below.load(Relaxed)
    }

    /// It never waits: a request that meets another is left out.
    fn keep(&self, routed_by: &[u8]) {
        let Some(mut recent) = self.recent.try_lock() else { return };
        if recent.samples.len() == SAMPLES_MAX {
            recent.samples.pop_front();
        }
        let name = &routed_by[..routed_by.len().min(NAME_BYTES_MAX)];
        recent.samples.push_back((Instant::now(), routing_hash(routed_by), name.into()));
    }

    /// The reads, the writes and the spanning requests so far.
    pub fn counts(&self) -> [u64; 3] {
        [
            self.reads.iter().map(|stripe| stripe.load(Relaxed)).sum(),
            self.writes.load(Relaxed),
            self.spanning.load(Relaxed),
        ]
    }

    /// Brings the rates up to date. Each tick has a third of the say.
    pub fn tick(&self) {
        let (mut recent, now) = (self.recent.lock(), (Instant::now(), self.counts()));
        let (then, before) = std::mem::replace(&mut recent.counted, now);
        let seconds = (now.0 - then).as_secs_f64().max(1e-3);
        let old = recent.rates.map(|old| [old.reads, old.writes, old.spanning]);
        let [reads, writes, spanning] = [0, 1, 2].map(|kind| {
            let new = (now.1[kind] - before[kind]) as f64 / seconds;
            old.map_or(new, |old| old[kind] + (new - old[kind]) / 3.0)
        });
        let rates = Rates { reads, writes, spanning };
        recent.rates = Some(rates);
        self.sampled_below.store(sampled_below(rates.keyed()), Relaxed);
        let expired = recent.samples.partition_point(|(taken, ..)| now.0 - *taken > SAMPLE_AGE_MAX);
        recent.samples.drain(..expired);
    }

    pub fn rates(&self) -> Rates {
        let recent = self.recent.lock();
        recent.leaders_rates.or(recent.rates).unwrap_or_default()
    }

    #[cfg(feature = "cluster")]
    pub fn set_leaders_rates(&self, rates: Option<Rates>) {
        self.recent.lock().leaders_rates = rates;
    }

    /// Of the latest requests that named a record or a partition key.
    pub fn weights(&self) -> Weights {
        let mut tally = Tally::default();
        self.recent.lock().samples.iter().for_each(|(_, hash, name)| tally.add(*hash, 1.0, || Some(name)));
        tally.finish()
    }
}

fn sampled_below(requests_per_second: f64) -> u64 {
    ((SAMPLES_PER_SECOND / requests_per_second).min(SAMPLED_SHARE_MAX) * u64::MAX as f64) as u64
}
