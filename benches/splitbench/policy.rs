//! `policy`: a store that shapes itself while it is filled and emptied, under constant reads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use serde_json::{Value, json};
use shardsplit::{Policy, Store, Write};

use crate::{Common, announce, dataset};

/// One record in so many is not deleted.
const KEPT_EVERY: u64 = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The size at which a shard splits
    #[arg(long, default_value = "64MiB")]
    split_size: ByteSize,
    /// The seconds of the policy's hold time; its cooldown is twice that, as by default
    #[arg(long, default_value = "30", value_parser = crate::seconds)]
    period: Duration,
}

pub fn run(Args { common, split_size, period }: &Args) -> Result<()> {
    let work = common.work_dir()?;
    let policy = Policy {
        split_bytes: Some(split_size.as_u64()),
        hold: *period,
        cooldown: *period * 2,
        ..Policy::default()
    };
    let store = Store::builder(work.path()).policy(policy).open()?;
    let (loaded, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let (stages, reads) = thread::scope(|scope| {
        let reader = scope.spawn(|| read(&store, &loaded, &stop));
        let stages = fill_and_empty(&store, common, &loaded);
        stop.store(true, Relaxed);
        Ok::<_, anyhow::Error>((stages?, reader.join().map_err(|_| anyhow!("the reader panicked"))??))
    })?;
    ensure!(store.verify()?.digest.records == common.records.div_ceil(KEPT_EVERY), "records were lost");
    let [filled, emptied] = stages;
    ensure!(
        filled["largest_bytes"].as_u64() <= policy.split_bytes,
        "a shard stayed over the threshold: {filled}"
    );
    if common.json {
        println!("{}", json!({"filled": filled, "emptied": emptied, "reads": reads}));
        return Ok(());
    }
    println!("{} records of {} bytes; {reads} reads, none wrong\n", common.records, common.value_bytes);
    println!("STAGE    WRITING  SETTLED  SHARDS     LARGEST      TABLES         LOG");
    for (name, stage) in [("filled", filled), ("emptied", emptied)] {
        let [writing, settled, shards] = ["writing_seconds", "settled_seconds", "shards"]
            .map(|figure| stage[figure].as_f64().unwrap_or(f64::NAN));
        let [largest, tables, log] = ["largest_bytes", "table_bytes", "log_bytes"]
            .map(|figure| ByteSize(stage[figure].as_u64().unwrap_or(0)).to_string());
        println!(
            "{name:<7}  {writing:>5.0} s  {settled:>5.0} s  {shards:>6}  {largest:>10}  {tables:>10}  {log:>10}"
        );
    }
    Ok(())
}

/// Gets records that are loaded and never deleted, and returns how many.
fn read(store: &Store, loaded: &AtomicU64, stop: &AtomicBool) -> Result<u64> {
    let mut reads = 0;
    while !stop.load(Relaxed) {
        if let Some(number) = fastrand::choice(0..loaded.load(Relaxed).div_ceil(KEPT_EVERY) as usize) {
            ensure!(store.get(dataset::key(number as u64 * KEPT_EVERY))?.is_some(), "a read missed");
            reads += 1;
        }
    }
    Ok(reads)
}

fn fill_and_empty(store: &Store, common: &Common, loaded: &AtomicU64) -> Result<[Value; 2]> {
    announce("filling");
    let filled = stage(store, || dataset::fill(store, common, |records| loaded.store(records, Relaxed)))?;
    announce("emptying");
    let emptied = stage(store, || {
        for first in (0..common.records).step_by(50_000) {
            let doomed = (first..common.records).take(50_000).filter(|number| number % KEPT_EVERY > 0);
            store.write(doomed.map(|number| Write::delete(dataset::key(number))))?;
        }
        Ok(())
    })?;
    Ok([filled, emptied])
}

/// Runs `write`, and waits until the policy has been idle for longer than it ever waits to act.
fn stage(store: &Store, write: impl FnOnce() -> Result<()>) -> Result<Value> {
    let (started, policy) = (Instant::now(), store.policy()?);
    write()?;
    let (written, mut shards) = (started.elapsed(), store.shards()?);
    let mut changed = Instant::now();
    while changed.elapsed() < (policy.hold + policy.cooldown) * 3 / 2 + Duration::from_secs(3) {
        thread::sleep(Duration::from_millis(100));
        let before = std::mem::replace(&mut shards, store.shards()?);
        if before != shards || !store.jobs().is_empty() || store.cleanup().progress()?.is_some() {
            changed = Instant::now();
        }
    }
    let (status, mut table_bytes) = (store.status()?, 0);
    for shard in fs::read_dir(store.dir().join("shards"))? {
        for file in fs::read_dir(shard?.path())? {
            table_bytes += file?.metadata()?.len();
        }
    }
    Ok(json!({
        "writing_seconds": written.as_secs_f64(), "settled_seconds": (changed - started).as_secs_f64(),
        "shards": shards.len(), "largest_bytes": status.shards.iter().map(|shard| shard.bytes).max(),
        "table_bytes": table_bytes, "log_bytes": status.log_bytes,
    }))
}
