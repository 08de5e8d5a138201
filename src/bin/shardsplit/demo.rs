//! `demo`: a split under load, from nothing.

use std::io::Write as _;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use shardsplit::{Store, Write};

use crate::failure::{Failure, Result};
use crate::target::{closing, embed};
use crate::{Out, args, jobs, report};

const WRITERS: usize = 2;
const VALUE_BYTES: usize = 100;
const RECORDS_PER_BATCH: u64 = 20_000;

pub async fn run(demo: &args::Demo, out: &mut Out) -> Result {
    let dir = tempfile::Builder::new().prefix("shardsplit-demo-").tempdir();
    let dir =
        dir.map_err(|error| Failure::fault(format_args!("cannot make a temporary directory: {error}")))?;
    jobs::catch_interrupts()?;
    closing(embed(Store::open(dir.path())?), async |handle| {
        let store = handle.embedded().expect("it was opened here");
        say(out, format!("Loading {} records into a temporary store.", HumanCount(demo.records)))?;
        load(store, demo.records)?;
        report::layout(handle, out).await?;

        say(
            out,
            format!("\nSplitting shard 0 while {WRITERS} threads write and read, with every write synced."),
        )?;
        let stop = Arc::new(AtomicBool::new(false));
        let start_writer = |writer| {
            let (store, stop) = (store.clone(), stop.clone());
            thread::spawn(move || write_until(&store, writer, &stop))
        };
        let writers: Vec<_> = (0..WRITERS).map(start_writer).collect();
        let done = async { jobs::follow(handle, &handle.start_split(0).await?).await }.await;
        thread::sleep(Duration::from_millis(100));
        stop.store(true, Relaxed);
        let written: Vec<_> =
            writers.into_iter().map(|writer| writer.join().expect("a writer panicked")).collect();
        stop_if_interrupted()?;
        let (done, written) = (done?, written.into_iter().collect::<Result<Vec<_>>>()?);
        report::layout(handle, out).await?;

        let live: u64 = written.iter().sum();
        for (writer, &count) in written.iter().enumerate() {
            (0..count).try_for_each(|number| check(store, &live_key(writer, number)))?;
        }
        let found = store.verify()?.digest.records;
        if found != demo.records + live {
            return Err(Failure::fault(format_args!(
                "the store has {found} records, not {}",
                demo.records + live
            )));
        }
        writeln!(out, "\nSplit time    {:.2?}", done.elapsed())?;
        writeln!(out, "Write pause   {:.2?}", done.pause())?;
        writeln!(out, "Live writes   {}, none failed, none lost", HumanCount(live))?;
        Ok(writeln!(out, "Verified      {} records, each in the right shard", HumanCount(found))?)
    })
    .await
}

fn say(out: &mut Out, line: String) -> Result {
    writeln!(out, "{line}")?;
    Ok(out.flush()?)
}

fn stop_if_interrupted() -> Result {
    if jobs::was_interrupted() { Err(Failure::interrupted("the demo was interrupted")) } else { Ok(()) }
}

fn load(store: &Store, records: u64) -> Result {
    let bar = report::progress_bar(Some(records.saturating_mul(VALUE_BYTES as u64))).with_message("load");
    for first in (0..records).step_by(RECORDS_PER_BATCH as usize) {
        let put = |number| {
            let value: Vec<u8> =
                std::iter::repeat_with(|| fastrand::u8(b'a'..=b'z')).take(VALUE_BYTES).collect();
            Write::put(format!("user/{number:09}"), value)
        };
        let stored = store.write((first..records).take(RECORDS_PER_BATCH as usize).map(put))?.len();
        bar.inc((stored * VALUE_BYTES) as u64);
        stop_if_interrupted()?;
    }
    bar.finish_and_clear();
    Ok(store.compact()?)
}

fn live_key(writer: usize, number: u64) -> String {
    format!("live/{writer}/{number:09}")
}

/// Writes about 2,000 records a second, each with its key as its value, and returns how many.
fn write_until(store: &Store, writer: usize, stop: &AtomicBool) -> Result<u64> {
    let (started, mut written) = (Instant::now(), 0);
    while !stop.load(Relaxed) {
        let key = live_key(writer, written);
        store.put(&key, &key)?;
        check(store, &key)?;
        written += 1;
        thread::sleep(Duration::from_micros(500 * written).saturating_sub(started.elapsed()));
    }
    Ok(written)
}

fn check(store: &Store, key: &str) -> Result {
    match store.get(key)? {
        Some(value) if value == key.as_bytes() => Ok(()),
        _ => Err(Failure::fault(format_args!("the acknowledged write of {key} is lost"))),
    }
}
