//! A caller: it sends a batch of operations, waits for all the answers, and sends the next.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use hdrhistogram::Histogram;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand_distr::Zipf;

use super::client::{Call, Client, oxia};
use crate::dataset;
use crate::load::{SCATTER, Sample, ZIPF_EXPONENT};

/// The records of one run. A number's key lies far from the next one's, as in YCSB.
#[derive(Clone, Copy)]
pub struct Keys {
    /// Keeps them apart from those of an earlier run on the same server.
    pub prefix: [u8; 4],
    /// How many there will be in the end.
    pub total: u64,
}

impl Keys {
    pub fn key(self, number: u64) -> Bytes {
        let mut key = dataset::key((u128::from(number) * SCATTER % u128::from(self.total)) as u64);
        key[..4].copy_from_slice(&self.prefix);
        Bytes::copy_from_slice(&key)
    }
}

/// What some callers have done.
pub struct Tally {
    /// In microseconds, for each operation.
    pub latencies: Histogram<u64>,
    pub writes: Vec<Sample>,
}

impl Default for Tally {
    fn default() -> Self {
        Self { latencies: Histogram::new(3).expect("3 digits are supported"), writes: Vec::new() }
    }
}

pub struct Caller {
    pub client: Client,
    /// It writes only the numbers that leave this remainder, so their last values are known.
    pub own: u64,
    pub callers: u64,
    pub batch: usize,
    pub value_bytes: usize,
    pub keys: Keys,
    pub rng: SmallRng,
    /// For each record that it has updated, the checksum of the last value.
    pub updated: HashMap<u64, u32>,
}

/// A value ends with a checksum of its key, so that a get can tell that it has the right one.
pub fn is_value_of(key: &[u8], value: &[u8]) -> bool {
    value.ends_with(&crc32fast::hash(key).to_le_bytes())
}

impl Caller {
    pub async fn insert(&mut self, numbers: Range<u64>) -> Result<Tally> {
        let (mut tally, own, callers) = (Tally::default(), self.own, self.callers);
        let mut numbers = numbers.filter(|number| number % callers == own).peekable();
        while numbers.peek().is_some() {
            let calls = numbers.by_ref().take(self.batch).map(|number| Call::Put(self.put(number))).collect();
            self.send(calls, &mut tally).await?;
        }
        Ok(tally)
    }

    /// Reads and updates the first `records`, with Zipfian popularity, while `goes_on`.
    pub async fn mix(
        &mut self,
        records: u64,
        update_share: f64,
        goes_on: impl Fn(Instant) -> bool,
    ) -> Result<Tally> {
        let (mut tally, popularity) = (Tally::default(), Zipf::new(records as f64, ZIPF_EXPONENT)?);
        while goes_on(Instant::now()) {
            let batch = self.batch;
            let call = || {
                let number = (self.rng.sample(popularity) as u128 * SCATTER % u128::from(records)) as u64;
                if !self.rng.random_bool(update_share) {
                    return Call::Get(oxia::GetRequest {
                        key: self.keys.key(number),
                        include_value: true,
                        ..Default::default()
                    });
                }
                let number = number / self.callers % (records / self.callers) * self.callers + self.own;
                let put = self.put(number);
                self.updated.insert(number, crc32fast::hash(&put.value));
                Call::Put(put)
            };
            let calls = std::iter::repeat_with(call).take(batch).collect();
            self.send(calls, &mut tally).await?;
        }
        Ok(tally)
    }

    fn put(&mut self, number: u64) -> oxia::PutRequest {
        let (key, mut value) = (self.keys.key(number), Vec::with_capacity(self.value_bytes));
        value.resize(self.value_bytes - 4, 0);
        dataset::fill_value(&mut value, &mut self.rng);
        value.extend(crc32fast::hash(&key).to_le_bytes());
        oxia::PutRequest { key, value: value.into(), ..Default::default() }
    }

    async fn send(&mut self, calls: Vec<Call>, tally: &mut Tally) -> Result<()> {
        for answer in self.client.send(calls).await? {
            ensure!(
                answer.gets.iter().all(|(key, value)| is_value_of(key, value)),
                "a get gave a wrong value"
            );
            let operations = (answer.puts + answer.gets.len()) as u64;
            if operations > 0 {
                tally.latencies.record_n((answer.done - answer.sent).as_micros() as u64, operations)?;
            }
            if answer.puts > 0 {
                tally.writes.push(Sample { due: answer.sent, done: answer.done });
            }
        }
        Ok(())
    }
}
