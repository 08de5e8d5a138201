//! `wire`: inserts, YCSB A, B and C, and a split under load, against servers that take turns.

mod caller;
mod client;

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use futures_util::future::try_join_all;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::{Value, json};

use self::caller::{Caller, Keys, Tally};
use self::client::{Assignments, Client};
use crate::{Basics, announce, median};

/// Each with its share of updates. The first has only inserts.
const WORKLOADS: [(&str, Option<f64>); 4] =
    [("insert", None), ("a", Some(0.5)), ("b", Some(0.05)), ("c", Some(0.0))];
/// The pause is the slowest write that was outstanding within this of the new assignments.
const CUTOVER_MARGIN: Duration = Duration::from_millis(100);
const SPLIT_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct Args {
    /// A server, as HOST:PORT. Give it again for each other one to compare with
    #[arg(long = "server", value_name = "ADDR", required = true)]
    servers: Vec<String>,
    /// Where each server takes `SplitShard`, in the same order [default: its own address]
    #[arg(long = "admin", value_name = "ADDR")]
    admins: Vec<String>,
    #[command(flatten)]
    basics: Basics,
    /// How many clients there are, each with its own connection
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u64).range(1..=100))]
    callers: u64,
    /// How many operations each has under way
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u64).range(1..=10_000))]
    batch: u64,
    /// How long each YCSB workload runs in a round
    #[arg(long, default_value = "3", value_parser = crate::seconds)]
    seconds: Duration,
    /// Leave the servers' shards as they are
    #[arg(long)]
    no_split: bool,
}

struct Server {
    assignments: Assignments,
    callers: Vec<Caller>,
    /// For each workload and round: operations a second, p50 and p99.
    figures: [Vec<[f64; 3]>; WORKLOADS.len()],
}

pub fn run(args: &Args) -> Result<()> {
    // One thread, so that the servers have the other cores.
    let figures =
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure(args))?;
    if args.basics.json {
        println!("{figures}");
    } else {
        print_table(&figures);
    }
    for server in figures["servers"].as_array().into_iter().flatten() {
        ensure!(server["wrong"].is_null(), "{} has failed the check: {}", server["server"], server["wrong"]);
    }
    Ok(())
}

async fn measure(args: &Args) -> Result<Value> {
    let Basics { records, rounds, .. } = args.basics;
    let keys = Keys { prefix: [(); 4].map(|()| fastrand::lowercase() as u8), total: records * rounds };
    let mut servers =
        try_join_all(args.servers.iter().map(|address| Server::connect(address, keys, args))).await?;
    for round in 0..rounds {
        let numbers = round * records..(round + 1) * records;
        for (workload, (name, update_share)) in WORKLOADS.into_iter().enumerate() {
            for (server, address) in servers.iter_mut().zip(&args.servers) {
                announce(format_args!("round {}: {name} on {address}", round + 1));
                let started = Instant::now();
                let work = async |caller: &mut Caller| match update_share {
                    None => caller.insert(numbers.clone()).await,
                    Some(share) => caller.mix(numbers.end, share, |now| now < started + args.seconds).await,
                };
                let latencies = server.on_all(work).await.with_context(|| address.clone())?.latencies;
                let [p50, p99] =
                    [0.5, 0.99].map(|quantile| latencies.value_at_quantile(quantile) as f64 / 1e3);
                server.figures[workload].push([
                    latencies.len() as f64 / started.elapsed().as_secs_f64(),
                    p50,
                    p99,
                ]);
                // Its flushes and compactions must not run in the next server's turn.
                if update_share != Some(0.0) && args.servers.len() > 1 {
                    tokio::time::sleep(args.seconds).await;
                }
            }
        }
    }

    let mut results = Vec::new();
    for (index, (server, address)) in servers.iter_mut().zip(&args.servers).enumerate() {
        let mut result = json!({"server": address, "shards": server.assignments.borrow().len()});
        for ((name, _), rounds) in WORKLOADS.iter().zip(&server.figures) {
            let [rate, p50, p99] = [0, 1, 2].map(|figure| median(rounds.iter().map(|round| round[figure])));
            result[name] = json!({"per_second": rate, "p50_ms": p50, "p99_ms": p99});
        }
        if !args.no_split {
            result["split"] = server.split(args.admins.get(index).unwrap_or(address), keys).await?;
        }
        result["wrong"] = json!(server.check(keys).await.with_context(|| address.clone())?);
        results.push(result);
    }
    let rate = |result: &Value, name| result[name]["per_second"].as_f64().unwrap_or(0.0);
    let lead = |name| {
        Some(rate(&results[0], name) / results[1..].iter().map(|other| rate(other, name)).reduce(f64::max)?)
    };
    let ratio: Value = WORKLOADS.iter().map(|(name, _)| (*name, lead(*name))).collect();
    Ok(json!({"servers": results, "ratio": ratio}))
}

impl Server {
    async fn connect(address: &str, keys: Keys, args: &Args) -> Result<Self> {
        let assignments = client::watch_assignments(address).await?;
        let caller = |own| Caller {
            client: Client::new(assignments.clone()),
            own,
            callers: args.callers,
            batch: args.batch as usize,
            value_bytes: args.basics.value_bytes as usize,
            keys,
            rng: SmallRng::seed_from_u64(args.basics.seed ^ own << 32),
            updated: HashMap::new(),
        };
        Ok(Self {
            callers: (0..args.callers).map(caller).collect(),
            assignments,
            figures: Default::default(),
        })
    }

    async fn on_all(&mut self, work: impl AsyncFn(&mut Caller) -> Result<Tally>) -> Result<Tally> {
        let mut all = Tally::default();
        let each: futures_util::stream::FuturesUnordered<_> =
            self.callers.iter_mut().map(|caller| work(caller)).collect();
        for tally in futures_util::TryStreamExt::try_collect::<Vec<_>>(each).await? {
            all.latencies.add(tally.latencies)?;
            all.writes.extend(tally.writes);
        }
        Ok(all)
    }

    /// Splits the first shard under YCSB A. Null if the server cannot.
    async fn split(&mut self, admin_address: &str, keys: Keys) -> Result<Value> {
        let (mut assignments, has_ended) = (self.assignments.clone(), Cell::new(false));
        let parent = assignments.borrow()[0].shard;
        let split = async {
            let started = Instant::now();
            if !client::start_split(admin_address, parent).await? {
                return anyhow::Ok(None);
            }
            let replaced = assignments.wait_for(|shards| shards.iter().all(|shard| shard.shard != parent));
            tokio::time::timeout(SPLIT_TIMEOUT, replaced).await.context("the split did not end")??;
            let cutover = Instant::now();
            tokio::time::sleep(2 * CUTOVER_MARGIN).await;
            Ok(Some((cutover - started, cutover)))
        };
        let (split, tally) = tokio::join!(
            futures_util::FutureExt::inspect(split, |_| has_ended.set(true)),
            self.on_all(async |caller| caller.mix(keys.total, 0.5, |_| !has_ended.get()).await),
        );
        let (Some((took, cutover)), tally) = (split?, tally?) else { return Ok(Value::Null) };
        let near = tally
            .writes
            .iter()
            .filter(|write| write.done + CUTOVER_MARGIN >= cutover && write.due <= cutover + CUTOVER_MARGIN);
        Ok(
            json!({"seconds": took.as_secs_f64(), "pause_ms": near.map(|write| write.latency_ms()).fold(0.0, f64::max)}),
        )
    }

    /// What is wrong with the records, if anything is. The other servers' figures are still of use then.
    async fn check(&mut self, keys: Keys) -> Result<Option<String>> {
        let updated = self.callers.iter().flat_map(|caller| &caller.updated);
        let updated: HashMap<_, _> =
            updated.map(|(&number, &checksum)| (keys.key(number), checksum)).collect();
        let mut sound = 0;
        let visit = |key: &[u8], value: &[u8]| {
            let is_latest = updated.get(key).is_none_or(|&checksum| checksum == crc32fast::hash(value));
            sound += u64::from(is_latest && caller::is_value_of(key, value));
        };
        self.callers[0].client.scan(&keys.prefix, visit).await?;
        let total = keys.total;
        Ok((sound != total).then(|| format!("a scan gave {sound} last values for {total} records")))
    }
}

fn print_table(figures: &Value) {
    let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN);
    for server in figures["servers"].as_array().into_iter().flatten() {
        println!("{}, with {} shards", server["server"].as_str().unwrap_or_default(), server["shards"]);
        println!("  WORKLOAD   PER SECOND    P50 MS    P99 MS");
        for (name, _) in WORKLOADS {
            let [rate, p50, p99] =
                ["per_second", "p50_ms", "p99_ms"].map(|figure| number(&server[name][figure]));
            println!("  {name:<8}  {rate:>11.0}  {p50:>8.2}  {p99:>8.2}");
        }
        if let Some(split) = server["split"].as_object() {
            println!(
                "  A split took {:.2} s, with a pause of {:.2} ms.",
                number(&split["seconds"]),
                number(&split["pause_ms"])
            );
        }
    }
    if figures["ratio"]["insert"].is_number() {
        let leads = WORKLOADS.map(|(name, _)| format!("{name} {:.2}x", number(&figures["ratio"][name])));
        println!("The first server against the best other: {}.", leads.join(", "));
    }
}
