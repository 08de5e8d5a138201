//! `splitbench`: the store beside its alternatives, interleaved in one run.

mod baselines;
mod dataset;
mod gain;
mod live;
mod load;
mod ops;
mod plot;
mod policy;
mod reshape;
mod split;
mod usage;
mod wire;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, Subcommand, value_parser};
use tempfile::TempDir;

/// Measures splits beside other ways of doing them. Every run ends by checking the data.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Args {
    #[command(subcommand)]
    scenario: Scenario,
}

#[derive(Subcommand)]
enum Scenario {
    /// Time until an idle shard's children are clean and durable
    Split(Common),
    /// What callers feel while their shard splits
    Live(live::Args),
    /// The price of sharding: each operation beside one plain RocksDB
    Ops(ops::Args),
    /// What callers get through on one disk, before a split and after
    Gain(gain::Args),
    /// A store that shapes itself while it is filled and emptied
    Policy(policy::Args),
    /// Inserts, YCSB and a split, against any servers that speak Oxia's protocol
    Wire(wire::Args),
    /// One measurement of `split`, in a process of its own
    #[command(hide = true)]
    Measure(split::Trial),
}

/// What every scenario takes.
#[derive(clap::Args)]
struct Basics {
    /// How many records to load
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(100..))]
    records: u64,
    /// The size of each value, of which half compresses
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u64).range(8..=1 << 20))]
    value_bytes: u64,
    /// How often each thing is measured; the figures are medians
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// Chooses the values and the requests
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// What the scenarios take that make stores of their own.
#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    basics: Basics,
    /// How many children the job `into` makes
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(2..=256))]
    into: u16,
    /// Where to keep the data meanwhile; it should be on the disk to be measured
    #[arg(long, default_value_os_t = std::env::temp_dir())]
    dir: PathBuf,
}

impl std::ops::Deref for Common {
    type Target = Basics;

    fn deref(&self) -> &Basics {
        &self.basics
    }
}

impl Common {
    fn work_dir(&self) -> Result<TempDir> {
        let dir = tempfile::Builder::new().prefix("splitbench-").tempdir_in(&self.dir);
        dir.with_context(|| format!("cannot make a directory in {}", self.dir.display()))
    }
}

fn main() -> Result<()> {
    match Args::parse().scenario {
        Scenario::Split(common) => split::run(&common),
        Scenario::Live(args) => live::run(&args),
        Scenario::Ops(args) => ops::run(&args),
        Scenario::Gain(args) => gain::run(&args),
        Scenario::Policy(args) => policy::run(&args),
        Scenario::Wire(args) => wire::run(&args),
        Scenario::Measure(trial) => trial.run(),
    }
}

/// Runs `work` on all `items` at once.
fn on_each<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
    })
}

fn seconds(text: &str) -> Result<Duration> {
    let period = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(period >= Duration::from_millis(100), "a period takes at least 0.1 seconds");
    Ok(period)
}

fn cores() -> u64 {
    std::thread::available_parallelism().map_or(2, usize::from) as u64
}

fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

fn announce(step: impl std::fmt::Display) {
    if io::stderr().is_terminal() {
        eprintln!("{step}");
    }
}
