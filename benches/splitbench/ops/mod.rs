//! `ops`: the price of sharding. Each operation runs on the store and on one plain RocksDB, in turn.

mod plain;
mod records;
mod sharded;
mod trial;

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use clap::value_parser;
use serde_json::{Value, json};
use shardsplit::Key;

use self::plain::Plain;
use self::records::{Records, Shape};
use self::sharded::{Interface, Sharded};
use self::trial::{OPERATIONS, Opener, Trial};
use crate::{Common, announce, median};

/// The top of the JSON shows this many shards, if they were run.
const USUAL_SHARDS: u16 = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The numbers of shards to run
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [1, USUAL_SHARDS, 256], value_parser = value_parser!(u16).range(1..=4096))]
    shards: Vec<u16>,
    /// What the keys, the values and their past are like
    #[arg(long, default_value = "plain")]
    shape: Shape,
    /// How the store is called
    #[arg(long, default_value = "library")]
    through: Interface,
    /// The cache of each side
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    cache: ByteSize,
    /// Reopen both and empty the page cache of their files before each measurement of reads
    #[arg(long)]
    cold: bool,
    /// The seconds of each measurement
    #[arg(long, default_value = "0.5", value_parser = crate::seconds)]
    period: std::time::Duration,
}

/// Takes a key and its value. Both sides give it copies of its own.
type Visitor<'a> = &'a mut dyn FnMut(Vec<u8>, Vec<u8>) -> Result<()>;
/// Adds a put to a bulk write, or without a value a delete.
type Adder<'a> = &'a mut dyn FnMut(Key, Option<&[u8]>);

/// A store under measurement. Every write is synced.
trait Subject: Sync {
    /// Copies the RocksDB in `source`.
    fn import(&self, source: &Path, records: &Records) -> Result<()>;
    fn put(&self, key: Key, value: &[u8]) -> Result<()>;
    fn write(&self, fill: &mut dyn FnMut(Adder)) -> Result<()>;
    fn delete_range(&self, from: &[u8], to: &[u8]) -> Result<()>;
    fn get(&self, key: Key) -> Result<Option<Vec<u8>>>;
    fn scan(&self, from: &[u8], limit: usize, visit: Visitor) -> Result<()>;
    /// Every put that its log still has.
    fn follow(&self, visit: Visitor) -> Result<()>;
    fn compact(&self) -> Result<()>;
    fn close(self: Box<Self>) -> Result<()>;
}

pub fn run(args: &Args) -> Result<()> {
    let (common, work) = (&args.common, args.common.work_dir()?);
    let (records, source) = (Records::new(common, args.shape), work.path().join("source"));
    plain::save(&records, &source)?;

    let mut rounds: Vec<_> = args.shards.iter().map(|_| Vec::new()).collect();
    for round in 1..=common.rounds {
        for (&shards, rounds) in args.shards.iter().zip(&mut rounds) {
            announce(format_args!("round {round} of {}, {shards} shards", common.rounds));
            let (dir, cache_bytes) = (common.work_dir()?, args.cache.as_u64() as usize);
            let ours = |dir: &Path| Sharded::open(dir, shards, cache_bytes, args.through);
            let plain = |dir: &Path| Plain::open(dir, cache_bytes);
            // Whichever goes second meets the background work of the first, so they take turns.
            let mut openers: [Opener; 2] = [&ours, &plain];
            openers.rotate_left(round as usize % 2);
            let mut rates = Trial::start(args, &records, dir.path(), openers)?.run(&source)?;
            rates.iter_mut().for_each(|pair| pair.rotate_left(round as usize % 2));
            rounds.push(rates);
        }
    }

    let figures_of = |rounds: &Vec<Vec<[f64; 2]>>| {
        let each = |figure: fn([f64; 2]) -> f64| -> Value {
            let of = |index: usize| median(rounds.iter().map(|round| figure(round[index])));
            OPERATIONS.iter().enumerate().map(|(index, (name, _))| (*name, of(index))).collect()
        };
        let per_second = json!({"shardsplit": each(|[ours, _]| ours), "rocksdb": each(|[_, plain]| plain)});
        json!({"ratio": each(|[ours, plain]| ours / plain), "per_second": per_second})
    };
    let runs: Vec<_> = args.shards.iter().copied().zip(rounds.iter().map(figures_of)).collect();
    if common.json {
        let (shards, mut figures) = runs.iter().find(|run| run.0 == USUAL_SHARDS).unwrap_or(&runs[0]).clone();
        figures["shards"] = shards.into();
        figures["by_shards"] = runs.into_iter().map(|(shards, run)| (shards.to_string(), run)).collect();
        println!("{figures}");
    } else {
        print_table(common, &runs);
    }
    Ok(())
}

fn print_table(common: &Common, runs: &[(u16, Value)]) {
    let (records, bytes, rounds) = (common.records, common.value_bytes, common.rounds);
    println!(
        "{records} records of {bytes} bytes; a second, and against plain RocksDB; medians of {rounds}\n"
    );
    let heads: String =
        runs.iter().map(|(shards, _)| format!("{:>20}", format!("SHARDS: {shards}"))).collect();
    println!("{:<28}{:>10}{heads}", "", "ROCKSDB");
    for (name, label) in OPERATIONS {
        let number = |figures: &Value| figures[name].as_f64().unwrap_or(f64::NAN);
        let cell = |(_, run): &(u16, Value)| {
            format!("{:>13.0} {:>5.2}x", number(&run["per_second"]["shardsplit"]), number(&run["ratio"]))
        };
        let plain = median(runs.iter().map(|(_, run)| number(&run["per_second"]["rocksdb"])));
        println!("{label:<28}{plain:>10.0}{}", runs.iter().map(cell).collect::<String>());
    }
}
