//! `gain`: what callers get through on one disk, before a split and after.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::{Value, json};
use shardsplit::{Store, Write};

use crate::dataset::{self, Dataset};
use crate::load::{Load, Stream};
use crate::reshape::Reshape;
use crate::{Common, announce, cores, median};

const LAYOUTS: [(&str, Option<Reshape>); 4] = [
    ("whole", None),
    ("split", Some(Reshape::Split)),
    ("link", Some(Reshape::Link)),
    ("into", Some(Reshape::Into)),
];
const FIGURES: [&str; 4] = ["gets", "scanned", "puts", "bulk_writes"];
const WRITERS: u64 = 8;
const BULK_RECORDS: u64 = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The seconds of each measurement
    #[arg(long, default_value = "2", value_parser = crate::seconds)]
    period: Duration,
}

pub fn run(Args { common, period }: &Args) -> Result<()> {
    let work = common.work_dir()?;
    let (dataset, copy) = (Dataset::load(work.path().join("dataset"), common, 1)?, work.path().join("copy"));
    let mut rounds = LAYOUTS.map(|_| Vec::new());
    for round in 1..=common.rounds {
        announce(format_args!("round {round} of {}", common.rounds));
        for ((_, reshape), rounds) in LAYOUTS.iter().zip(&mut rounds) {
            dataset.copy_to(&copy)?;
            let store = Store::open(&copy)?;
            store.cleanup().pause();
            reshape.map(|reshape| reshape.run(&store, common.into)).transpose()?;
            rounds.push(measure(&store, common, *period)?);
            ensure!(store.verify()?.digest.records == common.records, "records were lost");
        }
    }
    let column = |index: usize| -> Value {
        LAYOUTS
            .iter()
            .zip(&rounds)
            .map(|((name, _), rounds)| (*name, median(rounds.iter().map(|round| round[index]))))
            .collect()
    };
    let figures: Value = FIGURES.iter().enumerate().map(|(index, name)| (*name, column(index))).collect();
    if common.json {
        println!("{}", json!({"per_second": figures}));
        return Ok(());
    }
    println!(
        "{} records of {} bytes; records a second, medians of {}\n",
        common.records, common.value_bytes, common.rounds
    );
    println!("AFTER         GETS     SCANNED  SYNCED PUTS  BULK WRITES");
    for (name, _) in LAYOUTS {
        let [gets, scanned, puts, bulk] =
            FIGURES.map(|figure| figures[figure][name].as_f64().unwrap_or(f64::NAN));
        println!("{name:<6}  {gets:>10.0}  {scanned:>10.0}  {puts:>11.0}  {bulk:>11.0}");
    }
    Ok(())
}

/// The [`FIGURES`] of one store.
fn measure(store: &Store, common: &Common, period: Duration) -> Result<[f64; 4]> {
    let scan = || store.scan(..).try_fold(0, |count, record| record.map(|_| count + 1));
    // The first scan fills the caches.
    let (_, started) = (scan()?, Instant::now());
    ensure!(scan()? == common.records, "the scan missed records");
    let scanned = common.records as f64 / started.elapsed().as_secs_f64();

    let per_second = |writers, readers| {
        let load = Load {
            writes: Stream { threads: writers, per_second: None },
            reads: Stream { threads: readers, per_second: None },
            records: common.records,
            value_bytes: common.value_bytes as usize,
            seed: common.seed,
        };
        let (timed, trace) = load.during(store, || Ok(crate::load::warm_period(period)))?;
        ensure!(trace.errors + trace.lost_in(store)? == 0, "a request failed");
        Ok(trace.writes.per_second(&timed) + trace.reads.per_second(&timed))
    };
    Ok([per_second(0, cores())?, scanned, per_second(WRITERS, 0)?, bulk_writes(store, common, period)?])
}

/// One thread for each core overwrites runs of records.
fn bulk_writes(store: &Store, common: &Common, period: Duration) -> Result<f64> {
    let started = Instant::now();
    let write = |own: u64| {
        let (mut rng, mut value, mut written) =
            (SmallRng::seed_from_u64(own), vec![0; common.value_bytes as usize], 0);
        while started.elapsed() < period {
            let first = common.records * own / cores() + written;
            store.write((first..first + BULK_RECORDS).map(|number| {
                dataset::fill_value(&mut value, &mut rng);
                Write::put(dataset::key(number % common.records), &value)
            }))?;
            written += BULK_RECORDS;
        }
        Ok(written)
    };
    let written: u64 = crate::on_each(0..cores(), write)?.into_iter().sum();
    Ok(written as f64 / started.elapsed().as_secs_f64())
}
