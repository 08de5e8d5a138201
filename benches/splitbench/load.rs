//! Writers and readers that keep to a schedule, with Zipfian keys.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use hdrhistogram::Histogram;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use shardsplit::Store;

use crate::dataset;

/// As in YCSB.
pub const ZIPF_EXPONENT: f64 = 0.99;
/// A large prime, which scatters the popular keys over the shard.
pub const SCATTER: u128 = 2_305_843_009_213_693_951;

/// A thread that slept before each quick read would spend more time on sleeping than on reading.
const WAKE_INTERVAL_MIN: Duration = Duration::from_micros(200);

/// One kind of request.
#[derive(Clone, Copy)]
pub struct Stream {
    pub threads: u64,
    /// Of all its threads together. `None` for as fast as they can.
    pub per_second: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub writes: Stream,
    pub reads: Stream,
    pub records: u64,
    pub value_bytes: usize,
    pub seed: u64,
}

/// A request. Its latency counts from when it was due, so a stall shows in all that it delays.
#[derive(Clone, Copy)]
pub struct Sample {
    pub due: Instant,
    pub done: Instant,
}

#[derive(Default)]
pub struct Samples(pub Vec<Sample>);

#[derive(Default)]
pub struct Trace {
    pub writes: Samples,
    pub reads: Samples,
    pub errors: u64,
    /// For each record that was written, the checksum of its last acknowledged value.
    acknowledged: HashMap<u64, u32>,
}

impl Load {
    /// Runs `meanwhile` under this load.
    pub fn during<T>(&self, store: &Store, meanwhile: impl FnOnce() -> Result<T>) -> Result<(T, Trace)> {
        let stop = &AtomicBool::new(false);
        thread::scope(|scope| {
            let writers =
                (0..self.writes.threads).map(|own| scope.spawn(move || self.write(store, own, stop)));
            let readers = (0..self.reads.threads).map(|own| scope.spawn(move || self.read(store, own, stop)));
            let threads: Vec<_> = writers.chain(readers).collect();
            let result = meanwhile();
            stop.store(true, Relaxed);
            let mut trace = Trace::default();
            for thread in threads {
                let own = thread.join().map_err(|_| anyhow!("a caller panicked"))??;
                trace.writes.0.extend(own.writes.0);
                trace.reads.0.extend(own.reads.0);
                trace.errors += own.errors;
                trace.acknowledged.extend(own.acknowledged);
            }
            Ok((result?, trace))
        })
    }

    fn write(&self, store: &Store, own: u64, stop: &AtomicBool) -> Result<Trace> {
        let (mut rng, popularity) = (SmallRng::seed_from_u64(self.seed ^ own << 32), self.popularity()?);
        let (mut value, mut written, mut errors) = (vec![0; self.value_bytes], Vec::new(), 0);
        let writes = self.writes.pace(own, stop, || {
            // Each writer has records of its own, so their last values are known.
            let group =
                self.pick(&mut rng, popularity) / self.writes.threads % (self.records / self.writes.threads);
            let number = group * self.writes.threads + own;
            dataset::fill_value(&mut value, &mut rng);
            match store.put(dataset::key(number), &value) {
                Ok(_) => written.push((number, crc32fast::hash(&value))),
                Err(_) => errors += 1,
            }
        });
        Ok(Trace { writes, errors, acknowledged: written.into_iter().collect(), ..Trace::default() })
    }

    fn read(&self, store: &Store, own: u64, stop: &AtomicBool) -> Result<Trace> {
        let (mut rng, popularity) = (SmallRng::seed_from_u64(!self.seed ^ own << 32), self.popularity()?);
        let mut errors = 0;
        let reads = self.reads.pace(own, stop, || {
            let value = store.get(dataset::key(self.pick(&mut rng, popularity)));
            errors += u64::from(!matches!(value, Ok(Some(value)) if value.len() == self.value_bytes));
        });
        Ok(Trace { reads, errors, ..Trace::default() })
    }

    fn popularity(&self) -> Result<Zipf<f64>> {
        Ok(Zipf::new(self.records as f64, ZIPF_EXPONENT)?)
    }

    fn pick(&self, rng: &mut SmallRng, popularity: Zipf<f64>) -> u64 {
        (rng.sample(popularity) as u128 * SCATTER % u128::from(self.records)) as u64
    }
}

/// Lets the caches fill for half of `length`, then waits out a period of that length.
pub fn warm_period(length: Duration) -> Range<Instant> {
    thread::sleep(length / 2);
    let start = Instant::now();
    thread::sleep(length);
    start..Instant::now()
}

impl Stream {
    /// Makes thread `own`'s share of the requests, each when it is due or as soon after as it can.
    fn pace(self, own: u64, stop: &AtomicBool, mut request: impl FnMut()) -> Samples {
        // The kernel would otherwise add up to 50 µs to every sleep, and so to every latency.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1));
        let (started, mut samples) = (Instant::now(), Vec::with_capacity(1 << 22));
        let (mut now, mut woken) = (started, started);
        for turn in (own..).step_by(self.threads as usize).take_while(|_| !stop.load(Relaxed)) {
            let due =
                self.per_second.map_or(now, |rate| started + Duration::from_secs_f64(turn as f64 / rate));
            if due > now {
                woken = due.max(woken + WAKE_INTERVAL_MIN);
                thread::sleep(woken - now);
            }
            request();
            now = Instant::now();
            samples.push(Sample { due, done: now });
        }
        Samples(samples)
    }
}

impl Trace {
    /// How many records lack their last acknowledged value.
    pub fn lost_in(&self, store: &Store) -> Result<u64> {
        self.acknowledged.iter().try_fold(0, |lost, (&number, &checksum)| {
            let found = store.get(dataset::key(number))?.map(|value| crc32fast::hash(&value));
            Ok(lost + u64::from(found != Some(checksum)))
        })
    }
}

impl Sample {
    pub fn latency_ms(&self) -> f64 {
        (self.done - self.due).as_secs_f64() * 1e3
    }
}

/// The latencies of some requests.
pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn of<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Self {
        let mut nanoseconds = Histogram::new(3).expect("3 digits are supported");
        samples.into_iter().for_each(|sample| nanoseconds += (sample.done - sample.due).as_nanos() as u64);
        Self(nanoseconds)
    }

    pub fn quantile_ms(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e6
    }
}

impl Samples {
    /// Of the requests that were due in `period`.
    pub fn latencies(&self, period: &Range<Instant>) -> Latencies {
        Latencies::of(self.0.iter().filter(|sample| period.contains(&sample.due)))
    }

    /// Of the requests that ended in `period`.
    pub fn per_second(&self, period: &Range<Instant>) -> f64 {
        let done = self.0.iter().filter(|sample| period.contains(&sample.done)).count();
        done as f64 / (period.end - period.start).as_secs_f64()
    }
}
