//! A node's process: this binary, run again for one test that is no test. It takes orders on its
//! standard input, and ends with that.

use std::collections::HashSet;
use std::io::{self, BufRead};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardsplit::{
    Failpoint, PlacementOptions, PlacementRule, Retention, SelectorOptions, ServerOptions, Tuning,
};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::observer::publish_holdings;
use crate::support::{NO_RETENTION, builder, process, tiny};

pub const TEST_NAME: &str = "cluster::node::process";

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub dir: String,
    pub address: String,
    pub join: Option<String>,
    pub grace: Duration,
    /// Then a replica that falls behind needs a snapshot.
    pub keeps_no_log: bool,
    /// Its capacity and its coordinate, if it is on a ring.
    pub ring: Option<(u64, u32)>,
    /// Whether it evens out loads, and soon replaces the dead.
    pub rebalances: bool,
    /// It starts as if it had had this order.
    pub stop_at: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Every thread that reaches this failpoint waits there.
    StopAt(String),
    /// The step fails whenever it reaches this failpoint.
    FailAt(String),
    /// Each chunk of a copy takes a while.
    Dawdle,
    /// No message passes between it and the other nodes.
    CutOff,
    /// Undoes all of those.
    Relent,
    /// It can open only so many more files.
    LimitDescriptors(u64),
    /// It says how many shards its `status` lists, and how many records it scans.
    Query,
    /// It only says what it holds, as after every order.
    Report,
    Quit,
}

#[derive(Default)]
struct Faults {
    stop_at: Option<String>,
    fail_at: Option<String>,
    dawdles: bool,
    is_cut_off: bool,
    seen: HashSet<Failpoint>,
}

pub fn options(listen: &str, join: Option<String>) -> ServerOptions {
    let selector = SelectorOptions {
        tick: Duration::from_millis(200),
        dwell: Duration::from_secs(2),
        ..Default::default()
    };
    // Shards and leaders stay where a test has put them.
    let placement = PlacementOptions { rebalance: false, selector, ..PlacementOptions::default() };
    ServerOptions { listen: listen.into(), join, placement, ..ServerOptions::default() }
}

fn options_for(setup: &Setup) -> ServerOptions {
    let mut options = ServerOptions { grace: setup.grace, ..options(&setup.address, setup.join.clone()) };
    let placement = &mut options.placement;
    (placement.capacity, placement.coordinate) = setup.ring.unzip();
    placement.rule = setup.ring.map(|_| PlacementRule::Ring);
    if setup.rebalances {
        (placement.rebalance, placement.calm) = (true, Duration::from_millis(500));
        placement.replace_after = Duration::from_secs(3);
    }
    options
}

/// Past the harness's own lines, which do not end.
fn tell(news: &str) {
    println!("\nnode: {news}");
}

#[test]
#[ignore = "the other tests run it, as a node"]
fn process() {
    let Some(errand) = process::errand() else { return };
    let setup: Setup = serde_json::from_str(&errand).unwrap();
    let own = Targets::new().with_target("shardsplit", tracing::Level::DEBUG);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(io::stderr))
        .with(own)
        .init();
    let shared = Arc::new((
        Mutex::new(Faults { stop_at: setup.stop_at.clone(), ..Faults::default() }),
        Condvar::new(),
    ));
    let hooked = shared.clone();
    let hook = move |point| {
        let (mut faults, name) = (hooked.0.lock().unwrap(), format!("{point:?}"));
        if point == Failpoint::PeerContacted {
            return if faults.is_cut_off { Err(io::Error::other("the node is cut off")) } else { Ok(()) };
        }
        if faults.seen.insert(point) {
            tell(&format!("passed {name}"));
        }
        if faults.stop_at.as_ref() == Some(&name) {
            tell("stopped");
            faults = hooked.1.wait_while(faults, |faults| faults.stop_at.as_ref() == Some(&name)).unwrap();
        }
        if faults.fail_at.as_ref() == Some(&name) {
            return Err(io::Error::other("a planned fault"));
        }
        if faults.dawdles && point == Failpoint::ChunkWritten {
            drop(hooked.1.wait_timeout(faults, Duration::from_millis(700)));
        }
        Ok(())
    };
    let tuning = Tuning {
        upkeep_interval: Duration::from_millis(100),
        record_interval: Duration::from_millis(50),
        ..tiny()
    };
    let retention = if setup.keeps_no_log { NO_RETENTION } else { Retention::default() };
    let store = builder(&setup.dir).tuning(tuning).feed_retention(retention).failpoints(hook).open().unwrap();
    let server = store.serve(options_for(&setup)).unwrap();
    let (observed, publishing) = (store.clone(), Arc::new(Mutex::new(())));
    let publish = move || drop((publishing.lock(), publish_holdings(&observed)));
    let again = publish.clone();
    std::thread::spawn(move || {
        std::iter::repeat_with(|| std::thread::sleep(Duration::from_millis(25))).for_each(|()| again())
    });
    tell("done");
    for line in io::stdin().lock().lines() {
        let mut faults = shared.0.lock().unwrap();
        match serde_json::from_str(&line.unwrap()).unwrap() {
            Order::StopAt(point) => faults.stop_at = Some(point),
            Order::FailAt(point) => faults.fail_at = Some(point),
            Order::Dawdle => faults.dawdles = true,
            Order::CutOff => faults.is_cut_off = true,
            Order::Relent => *faults = Faults { seen: std::mem::take(&mut faults.seen), ..Faults::default() },
            Order::LimitDescriptors(count) => {
                let open_count = std::fs::read_dir("/proc/self/fd").unwrap().count() as u64;
                process::limit(rustix::process::Resource::Nofile, Some(open_count + count));
            }
            Order::Query => {
                // The failpoints need the lock meanwhile.
                drop(faults);
                let shard_count = store.status().unwrap().shards.len();
                tell(&format!("{shard_count} shards, {} records", crate::support::records(&store).len()));
            }
            Order::Report => {}
            Order::Quit => {
                drop(faults);
                server.stop();
                return store.close().unwrap();
            }
        }
        shared.1.notify_all();
        publish();
        tell("done");
    }
    std::process::exit(1);
}
