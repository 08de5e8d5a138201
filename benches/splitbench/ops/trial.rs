//! One round: both sides are loaded, read, written and checked, taking turns at each step.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::{BufWriter, Write as _};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::records::{Records, Scribe, Shape};
use super::{Args, Subject};
use crate::{cores, on_each};

/// The name and the label of each figure, in the order in which they are measured.
pub const OPERATIONS: [(&str, &str); 12] = [
    ("import", "Import, records"),
    ("feed", "Feed, events"),
    ("open", "Open"),
    ("get", "Get"),
    ("get_miss", "Get of an absent key"),
    ("short_scan", "Scan of 10 records"),
    ("long_scan", "Scan of 10,000, records"),
    ("export", "Export, records"),
    ("put_1", "Put, 1 thread"),
    ("put", "Put, 8 threads"),
    ("put_64", "Put, 64 threads"),
    ("bulk_write", "Write of 1,000, records"),
];
const BULK_RECORDS: u64 = 1000;

pub type Opener<'a> = &'a dyn Fn(&Path) -> Result<Box<dyn Subject>>;

pub struct Trial<'a> {
    args: &'a Args,
    records: &'a Records,
    sides: [Side<'a>; 2],
}

struct Side<'a> {
    dir: PathBuf,
    open: Opener<'a>,
    /// `None` only while it is reopened.
    subject: Option<Box<dyn Subject>>,
    rewritten: Mutex<HashSet<u64>>,
    /// One past the highest record.
    end: AtomicU64,
}

/// What a thread has while it is timed.
struct Caller<'a> {
    subject: &'a dyn Subject,
    records: &'a Records,
    end: &'a AtomicU64,
    scribe: Scribe<'a>,
    rng: SmallRng,
    rewritten: Vec<u64>,
}

impl<'a> Trial<'a> {
    pub fn start(args: &'a Args, records: &'a Records, dir: &Path, openers: [Opener<'a>; 2]) -> Result<Self> {
        let side = |name, open: Opener<'a>| {
            let (dir, end) = (dir.join(name), records.count.into());
            open(&dir).map(|subject| Side {
                subject: Some(subject),
                dir,
                open,
                rewritten: Mutex::default(),
                end,
            })
        };
        Ok(Self { args, records, sides: [side("first", openers[0])?, side("second", openers[1])?] })
    }

    /// Both sides' rates in each of the [`OPERATIONS`].
    pub fn run(mut self, source: &Path) -> Result<Vec<[f64; 2]>> {
        let (records, count) = (self.records, self.records.count);
        let bulk_records = BULK_RECORDS.min(records.worth(16 << 20));
        let long_records = 10_000.min(records.worth(64 << 20)) as usize;
        let rates = vec![
            self.on_both(|side| {
                let rate = rate(|| side.subject().import(source, records).map(|()| count));
                side.subject().compact().and(rate)
            })?,
            self.on_both(|side| rate(|| side.follow(count)))?,
            self.on_both(|side| side.age(records).and_then(|()| side.reopen(|_| Ok(()))))?,
            self.reads(|caller| caller.get(b""))?,
            self.reads(|caller| caller.get(b"-absent"))?,
            self.reads(|caller| caller.scan(10).map(|_| 1))?,
            self.reads(|caller| caller.scan(long_records))?,
            self.prepare_reads().and_then(|()| self.on_both(|side| rate(|| side.export())))?,
            self.calls(1, |caller| caller.put())?,
            self.calls(8, |caller| caller.put())?,
            self.calls(64, |caller| caller.put())?,
            self.calls(cores(), |caller| caller.write(bulk_records))?,
        ];
        for mut side in self.sides {
            side.check(records)?;
            side.close()?;
        }
        Ok(rates)
    }

    fn on_both(&mut self, measure: impl Fn(&mut Side) -> Result<f64>) -> Result<[f64; 2]> {
        Ok([measure(&mut self.sides[0])?, measure(&mut self.sides[1])?])
    }

    fn reads(&mut self, call: impl Fn(&mut Caller) -> Result<u64> + Sync) -> Result<[f64; 2]> {
        self.prepare_reads()?;
        self.calls(cores(), call)
    }

    fn prepare_reads(&mut self) -> Result<()> {
        let is_cold = self.args.cold;
        self.sides.iter_mut().try_for_each(|side| {
            if is_cold {
                side.reopen(evict).map(drop)
            } else {
                side.subject().scan(b"", usize::MAX, &mut |_, _| Ok(()))
            }
        })
    }

    /// Each of the `threads` repeats `call`, which says how much it did, for a period.
    fn calls(&mut self, threads: u64, call: impl Fn(&mut Caller) -> Result<u64> + Sync) -> Result<[f64; 2]> {
        let (records, period, seed) = (self.records, self.args.period, self.args.common.seed);
        self.on_both(|side| {
            let (subject, end, rewritten, started) =
                (side.subject(), &side.end, &side.rewritten, Instant::now());
            let repeat = |thread| {
                let rng = SmallRng::seed_from_u64(seed << 16 ^ threads << 8 ^ thread);
                let mut caller =
                    Caller { subject, records, end, scribe: records.scribe(), rng, rewritten: Vec::new() };
                let mut done = call(&mut caller)?;
                while started.elapsed() < period {
                    done += call(&mut caller)?;
                }
                Ok((done, caller.rewritten))
            };
            let (done, numbers): (Vec<_>, Vec<_>) = on_each(0..threads, repeat)?.into_iter().unzip();
            let rate = done.iter().sum::<u64>() as f64 / started.elapsed().as_secs_f64();
            rewritten.lock().extend(numbers.concat());
            Ok(rate)
        })
    }
}

impl Side<'_> {
    fn subject(&self) -> &dyn Subject {
        self.subject.as_deref().expect("it is open")
    }

    fn close(&mut self) -> Result<()> {
        self.subject.take().map_or(Ok(()), |subject| subject.close())
    }

    /// Returns the opens a second.
    fn reopen(&mut self, while_closed: fn(&Path) -> Result<()>) -> Result<f64> {
        self.close()?;
        while_closed(&self.dir)?;
        rate(|| {
            self.subject = Some((self.open)(&self.dir)?);
            Ok(1)
        })
    }

    /// Gives the records the past that their shape calls for.
    fn age(&self, records: &Records) -> Result<()> {
        let (subject, mut scribe) = (self.subject(), records.scribe());
        let passes = match records.shape {
            Shape::Overwritten => 3,
            Shape::Tombstones => 2,
            _ => 0,
        };
        let firsts = (0..records.count).step_by(BULK_RECORDS as usize);
        for (pass, first) in (0..passes).flat_map(|pass| firsts.clone().map(move |first| (pass, first))) {
            subject.write(&mut |add| {
                for number in first..records.count.min(first + BULK_RECORDS) {
                    if records.shape == Shape::Overwritten {
                        let (key, value) = scribe.record(number, false);
                        add(key, Some(value));
                    } else {
                        add(scribe.key_after(number, b"-gone"), (pass == 0).then_some(b"soon"));
                    }
                }
            })?;
            if (records.shape, pass) == (Shape::Tombstones, 1) {
                let from = scribe.key_after(first, b"-from").key.to_vec();
                subject.delete_range(&from, scribe.key_after(first, b"-to").key)?;
            }
        }
        Ok(())
    }

    fn follow(&self, expected: u64) -> Result<u64> {
        let mut events = 0;
        self.subject().follow(&mut |key, value| {
            events += 1;
            black_box((key, value));
            Ok(())
        })?;
        ensure!(events == expected, "the feed has {events} of {expected} events");
        Ok(events)
    }

    fn export(&self) -> Result<u64> {
        let (mut file, mut records) =
            (BufWriter::with_capacity(256 << 10, tempfile::tempfile_in(&self.dir)?), 0);
        self.subject().scan(b"", usize::MAX, &mut |key, value| {
            records += 1;
            Ok([&key[..], b"\t", &value, b"\n"].iter().try_for_each(|part| file.write_all(part))?)
        })?;
        Ok(file.flush().map(|()| records)?)
    }

    fn check(&self, records: &Records) -> Result<()> {
        let (mut scribe, mut number, rewritten) = (records.scribe(), 0, self.rewritten.lock());
        self.subject().scan(b"", usize::MAX, &mut |key, value| {
            let expected = scribe.record(number, rewritten.contains(&number));
            ensure!((expected.0.key, expected.1) == (&key, &value), "record {number} is wrong");
            number += 1;
            Ok(())
        })?;
        ensure!(number == self.end.load(Relaxed), "records were lost");
        Ok(())
    }
}

impl Caller<'_> {
    /// Only a key with no `suffix` has a record.
    fn get(&mut self, suffix: &[u8]) -> Result<u64> {
        let key = self.scribe.key_after(self.rng.random_range(0..self.records.count), suffix);
        ensure!(self.subject.get(key)?.is_some() == suffix.is_empty(), "a get was answered wrongly");
        Ok(1)
    }

    fn scan(&mut self, limit: usize) -> Result<u64> {
        let (from, mut records) = (self.scribe.key(self.rng.random_range(0..self.records.count)), 0);
        self.subject.scan(from.key, limit, &mut |key, value| {
            records += 1;
            black_box((key, value));
            Ok(())
        })?;
        Ok(records)
    }

    fn next_to_write(&mut self) -> u64 {
        let number = match self.records.shape {
            Shape::Sequential => self.end.fetch_add(1, Relaxed),
            _ => self.rng.random_range(0..self.records.count),
        };
        self.rewritten.push(number);
        number
    }

    fn put(&mut self) -> Result<u64> {
        let number = self.next_to_write();
        let (key, value) = self.scribe.record(number, true);
        self.subject.put(key, value).map(|()| 1)
    }

    fn write(&mut self, records: u64) -> Result<u64> {
        let subject = self.subject;
        subject.write(&mut |add| {
            for _ in 0..records {
                let number = self.next_to_write();
                let (key, value) = self.scribe.record(number, true);
                add(key, Some(value));
            }
        })?;
        Ok(records)
    }
}

/// How much `work` says it did, over the time that it took.
fn rate(work: impl FnOnce() -> Result<u64>) -> Result<f64> {
    let started = Instant::now();
    Ok(work()? as f64 / started.elapsed().as_secs_f64())
}

/// Drops every file under `path` from the page cache.
fn evict(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    let file = File::open(path)?;
    file.sync_data()?;
    Ok(rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?)
}
