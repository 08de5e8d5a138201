//! A fault in each phase of each kind of handoff, on five nodes under load. Even seeds move shards in
//! a balanced cluster; odd ones have a node of a ring leave, join, move out and move in.

use std::time::Duration;

use fastrand::Rng;
use shardsplit::{ErrorKind, Failpoint, Move, NodeShare, NodeState};

use super::fault_rounds::Strike;
use super::load::{Load, fill};
use super::observer::Observer;
use super::processes::Cluster;
use crate::support::{announce, eventually, for_seeds, setting};

const ROUNDS_PER_SEED: u64 = 4;
const AMPLE: u64 = 1 << 30;

const PHASES: [Failpoint; 6] = [
    Failpoint::HandoffAdvertised,
    Failpoint::HandoffPrepared,
    Failpoint::SnapshotReceived,
    Failpoint::HandoffCommitted,
    Failpoint::HandoffAborted,
    Failpoint::ReplicaGivenUp,
];

#[derive(Clone, Copy, Debug)]
enum Victim {
    Mover,
    Coordinator,
    Leader,
    All,
}

/// In a move, the mover is the shedder or the gainer.
const FAULTS: [(Victim, Strike); 7] = [
    (Victim::Mover, Strike::Kill),
    (Victim::Coordinator, Strike::Kill),
    (Victim::Leader, Strike::Freeze),
    (Victim::Mover, Strike::CutOff),
    (Victim::All, Strike::Kill),
    (Victim::Leader, Strike::Kill),
    (Victim::Mover, Strike::Kill),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Move,
    Leave,
    Join,
    Out,
    In,
}

#[test]
fn no_hash_falls_below_the_floor_and_no_write_is_lost() {
    for_seeds(2, |seed| {
        let (mut rng, is_ring) = (Rng::with_seed(seed), seed % 2 == 1);
        let mut cluster = Cluster::start_of(5, |_, setup| setup.ring = is_ring.then_some((AMPLE, 0)));
        let load = Load::start(&cluster, seed, true);
        fill(&cluster);
        cluster.run(cluster.client.split(0));
        cluster.settle();
        let (observer, mover) = (Observer::start(&cluster), rng.usize(..5));
        for (round, kind) in (0..ROUNDS_PER_SEED).zip([Kind::Leave, Kind::Join, Kind::Out, Kind::In]) {
            // The strides take each kind through every pairing of phase and fault.
            let number =
                if is_ring { seed / 2 + round * 11 } else { seed / 2 * ROUNDS_PER_SEED + round } as usize;
            let (kind, phase, fault) =
                (if is_ring { kind } else { Kind::Move }, PHASES[number % 6], FAULTS[number % 7]);
            eprintln!("seed {seed}: {fault:?} at {phase:?}, in a {kind:?}");
            Round { cluster: &mut cluster, load: &load, rng: &mut rng, mover }.play(kind, phase, fault);
        }
        load.finish(&cluster);
        observer.finish();
        if setting("SEEDS").is_some() {
            announce(format!("seed {seed}: {ROUNDS_PER_SEED} fault rounds of handoffs have passed"));
        }
    });
}

struct Round<'a> {
    cluster: &'a mut Cluster,
    load: &'a Load,
    rng: &'a mut Rng,
    mover: usize,
}

impl Round<'_> {
    fn play(mut self, kind: Kind, phase: Failpoint, (victim, strike): (Victim, Strike)) {
        let phase = match (kind, phase) {
            (Kind::Leave | Kind::Out, Failpoint::SnapshotReceived) => Failpoint::HandoffPrepared,
            (Kind::Join | Kind::In, Failpoint::ReplicaGivenUp) => Failpoint::SnapshotInstalled,
            (_, Failpoint::SnapshotReceived) if self.rng.bool() => Failpoint::HistoryReceived,
            (_, phase) => phase,
        };
        // An abort needs a handoff that stands still to be cancelled.
        let is_cancelled = phase == Failpoint::HandoffAborted;
        let shard = *self.cluster.shard_ids().last().unwrap();
        let (leader, coordinator) = (self.cluster.leader_of(shard), self.cluster.coordinator());
        self.start(kind, if is_cancelled { Failpoint::HandoffPrepared } else { phase });
        self.cluster.await_a_stop();
        if is_cancelled {
            let handoff = self.cluster.distribution().handoffs[0].id;
            self.cluster.run(self.cluster.client.cancel_handoff(handoff));
            self.cluster.stop_all_at(phase);
            self.cluster.await_a_stop();
        }

        let victims = match victim {
            Victim::Mover => vec![self.mover],
            Victim::Coordinator => vec![
                self.cluster.places().find(|&place| self.cluster.has_stopped(place)).unwrap_or(coordinator),
            ],
            Victim::Leader => vec![leader],
            Victim::All => self.cluster.places().collect(),
        };
        strike.deal(self.cluster, &victims);
        if victims.len() == 1 && self.rng.bool() {
            self.load.await_progress();
            std::thread::sleep(Duration::from_millis(self.rng.u64(..1000)));
        }
        strike.undo(self.cluster, &victims);
        self.conclude(kind);
        self.load.await_progress();
    }

    fn node(&self) -> u64 {
        self.mover as u64 + 1
    }

    fn start(&mut self, kind: Kind, stop_at: Failpoint) {
        let node = self.node();
        let cluster = &mut *self.cluster;
        match kind {
            // A capacity is read at a start. The selector dwells for longer than this takes.
            Kind::Out | Kind::In => {
                cluster.kill(self.mover);
                cluster.stop_all_at(stop_at);
                cluster.setup(self.mover).ring = Some((if kind == Kind::Out { 1 } else { AMPLE }, 0));
                cluster.setup(self.mover).stop_at = Some(format!("{stop_at:?}"));
                cluster.restart(self.mover);
                cluster.setup(self.mover).stop_at = None;
            }
            Kind::Leave => {
                cluster.stop_all_at(stop_at);
                cluster.run(cluster.client.start_drain(node));
            }
            Kind::Join => {
                cluster.stop_all_at(stop_at);
                cluster.run(cluster.client.undrain(node));
            }
            Kind::Move => {
                let shard = cluster.status().shards.pop().unwrap();
                let holders: Vec<_> =
                    shard.placement.unwrap().replicas.iter().map(|replica| replica.node).collect();
                let others: Vec<_> = (1..=5).filter(|node| !holders.contains(node)).collect();
                let [from, to] = [holders, others].map(|nodes| *self.rng.choice(&nodes).unwrap());
                self.mover = if self.rng.bool() { from } else { to } as usize - 1;
                cluster.stop_all_at(stop_at);
                cluster.run(cluster.client.start_move(Move::of(shard.id, from, to)));
            }
        }
    }

    /// Waits until the mover is where `kind` takes it. A leave that was undone is asked for again.
    fn conclude(&mut self, kind: Kind) {
        let (cluster, node) = (&*self.cluster, self.node());
        let share = || -> NodeShare { cluster.distribution().nodes.remove(self.mover) };
        eventually("the handoff has happened", || {
            std::thread::sleep(Duration::from_millis(20));
            match kind {
                Kind::Move => true,
                Kind::Leave => {
                    let refusal = cluster.runtime.block_on(cluster.client.start_drain(node)).err();
                    assert!(
                        refusal.as_ref().is_none_or(|error| error.kind() == ErrorKind::Refused),
                        "{refusal:?}"
                    );
                    share().state() == NodeState::Left
                }
                Kind::Out => share().ring >= Some(1),
                Kind::Join | Kind::In => share().ring == Some(0),
            }
        });
        cluster.settle();
    }
}
