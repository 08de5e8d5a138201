//! A fault in each phase of a split and of a merge, under load. Any 176 rounds in a row have every
//! combination of job, phase and fault once; the seed chooses the rest.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use shardsplit::{AsyncJob, ErrorKind, Failpoint, Merge, Split, Strategy};

use super::load::{Load, fill};
use super::machine_faults::{MachineFault, Machines};
use super::node::Order;
use super::processes::{ALL, Cluster};
use crate::support::{announce, eventually, for_seeds, setting};

const ROUNDS_PER_SEED: u64 = FAULTS.len() as u64;

const PHASES: [Failpoint; 8] = [
    Failpoint::ChunkWritten,
    Failpoint::Ready,
    Failpoint::FenceDecided,
    Failpoint::SourcesHeld,
    Failpoint::FenceApplied,
    Failpoint::HandedOver,
    Failpoint::ChildSettled,
    Failpoint::Retired,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Process(Strike),
    Machine(MachineFault),
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Leader,
    Follower,
    Coordinator,
    /// The leader, or any node.
    Random,
    All,
}

/// Their number has no factor in common with that of the jobs' phases.
const FAULTS: [(Fault, Target); 11] = [
    (Fault::Process(Strike::Kill), Target::Leader),
    (Fault::Machine(MachineFault::WipeDisk), Target::Random),
    (Fault::Machine(MachineFault::PowerLoss), Target::All),
    (Fault::Process(Strike::Freeze), Target::Leader),
    (Fault::Machine(MachineFault::FillDisk), Target::Random),
    (Fault::Machine(MachineFault::ChangeAddress), Target::All),
    (Fault::Process(Strike::Kill), Target::Follower),
    (Fault::Process(Strike::Kill), Target::Coordinator),
    (Fault::Machine(MachineFault::PowerLoss), Target::Leader),
    (Fault::Process(Strike::CutOff), Target::Random),
    (Fault::Process(Strike::Kill), Target::All),
];

#[test]
fn no_write_is_lost_and_every_history_has_an_order() {
    // Two seeds of half the length still have every fault.
    let is_soak = setting("SEEDS").or(setting("SEED")).is_some();
    let rounds = if is_soak { ROUNDS_PER_SEED } else { ROUNDS_PER_SEED.div_ceil(2) };
    for_seeds(2, |seed| {
        let (mut rng, keeps_no_log) = (Rng::with_seed(seed), seed % 4 == 1);
        let mut machines = Machines::new();
        let mut cluster = machines.start_cluster(keeps_no_log);
        let load = Load::start(&cluster, seed, !keeps_no_log);
        fill(&cluster);
        cluster.run(cluster.client.split(0));
        for number in (0..rounds).map(|round| (seed * rounds + round) as usize) {
            let (is_merge, phase) = (number % 2 == 1, PHASES[number / 2 % PHASES.len()]);
            let fault = FAULTS[number % FAULTS.len()];
            eprintln!(
                "round {number}: {fault:?} at {phase:?}, in a {}",
                if is_merge { "merge" } else { "split" }
            );
            round(&mut cluster, &mut machines, &load, is_merge, phase, fault, &mut rng);
        }
        load.finish(&cluster);
        if setting("SEEDS").is_some() {
            announce(format!("seed {seed}: {ROUNDS_PER_SEED} fault rounds on a cluster have passed"));
        }
    });
}

fn round(
    cluster: &mut Cluster,
    machines: &mut Machines,
    load: &Load,
    is_merge: bool,
    phase: Failpoint,
    (fault, target): (Fault, Target),
    rng: &mut Rng,
) {
    if is_merge && cluster.shard_ids().len() == 1 {
        cluster.run(cluster.client.split(cluster.shard_ids()[0]));
    }
    let ids = cluster.shard_ids();
    let count = if is_merge { rng.usize(2..=ids.len().clamp(2, 3)) } else { 1 };
    let parents = &ids[rng.usize(..=ids.len() - count)..][..count];
    let leader = cluster.leader_of(parents[rng.usize(..count)]);
    let victims = match target {
        Target::Leader => vec![leader],
        Target::Follower => vec![(leader + rng.usize(1..3)) % 3],
        Target::Coordinator => vec![cluster.coordinator()],
        Target::Random => vec![if rng.bool() { leader } else { rng.usize(..3) }],
        Target::All => ALL.into(),
    };

    // A link has no chunks.
    let links = !is_merge && rng.u8(..4) == 0;
    let phase = if links && phase == Failpoint::ChunkWritten { Failpoint::ChildLinked } else { phase };
    cluster.stop_all_at(phase);
    let split = Split::of(parents[0]).parts(rng.usize(2..=3)).strategy(if links {
        Strategy::Link
    } else {
        Strategy::Copy
    });
    let job = match is_merge {
        true => {
            cluster.run(cluster.client.start_merge(Merge::of(parents.iter().copied()).verify(rng.bool())))
        }
        false => cluster.run(cluster.client.start_split(split.verify(rng.bool()))),
    };
    cluster.await_a_stop();
    thread::sleep(Duration::from_millis(rng.u64(..30)));

    match fault {
        Fault::Process(strike) => strike.deal(cluster, &victims),
        Fault::Machine(fault) => machines.inject(fault, cluster, &victims),
    }

    // The victim returns at once, or when the others serve again, or when they have ended the job.
    let stops_writes = victims.len() > 1 || fault == Fault::Machine(MachineFault::FillDisk);
    let absence = if stops_writes { 0 } else { rng.u8(..3) };
    let mut is_cancelled = false;
    if absence > 0 {
        load.await_progress();
        is_cancelled = rng.u8(..5) == 0 && cancel(cluster, &job);
    }
    if absence > 1 && !is_cancelled {
        cluster.run(job.wait());
    }
    match fault {
        Fault::Process(strike) => strike.undo(cluster, &victims),
        Fault::Machine(fault) => machines.repair(fault, cluster, &victims),
    }
    if !is_cancelled {
        cluster.run(job.wait());
    }
    let expected = if is_cancelled { job.parents() } else { job.children() };
    eventually("the job's outcome shows", || {
        expected.iter().all(|part| cluster.shard_ids().contains(&part.id))
    });
    load.await_progress();
    cluster.settle();
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strike {
    Kill,
    Freeze,
    CutOff,
}

impl Strike {
    /// The nodes that are left running go on from their failpoints.
    pub fn deal(self, cluster: &mut Cluster, victims: &[usize]) {
        for &place in victims {
            cluster.order(place, if let Self::Kill = self { Order::Report } else { Order::Relent });
            match self {
                Self::Kill => cluster.kill(place),
                Self::Freeze => cluster.signal(place, Signal::STOP),
                Self::CutOff => cluster.order(place, Order::CutOff),
            }
        }
        cluster
            .places()
            .filter(|place| !victims.contains(place))
            .for_each(|place| cluster.order(place, Order::Relent));
    }

    pub fn undo(self, cluster: &mut Cluster, victims: &[usize]) {
        for &place in victims {
            match self {
                Self::Kill => cluster.restart(place),
                Self::Freeze => cluster.signal(place, Signal::CONT),
                Self::CutOff => cluster.order(place, Order::Relent),
            }
        }
    }
}

/// False if the job had passed its fence.
pub fn cancel(cluster: &Cluster, job: &AsyncJob) -> bool {
    let cancelled = cluster.runtime.block_on(cluster.client.cancel(job));
    cancelled.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Refused, "{error}")).is_ok()
}
