//! Rings whose nodes all begin at ring 0, with clients that write throughout.

use HandoffPhase::{Aborting, Advertised, Confirming, Releasing};

use super::*;

const BYTES: u64 = 900;
const LOW: HashRange = HashRange { min: 0, max: u32::MAX / 2 };
const HIGH: HashRange = HashRange { min: u32::MAX / 2 + 1, max: u32::MAX };
const A: NodeId = 1;
const B: NodeId = 2;

/// One shard on so many nodes, each of which would keep the low half.
fn ring_of(nodes: NodeId) -> World {
    let mut world = World::new(1, true, 1, BYTES);
    (2..=nodes).for_each(|node| world.add(node));
    world.run_until(|world| world.atlas.plots[0].holders.len() as u64 == nodes && world.is_at_rest());
    world.run(20);
    world.history.clear();
    world
}

impl World {
    fn add(&mut self, id: NodeId) {
        self.join(Host { id, coordinate: Some(0), ..Host::default() });
    }

    /// It is then 90% full at ring 0, and has no reason to move at ring 1.
    fn fill(&mut self, node: NodeId) {
        self.atlas.host_mut(node).unwrap().capacity = Some(1000);
        self.replace_coordinator();
    }

    fn ring(&self, node: NodeId) -> Option<u32> {
        self.atlas.host(node).unwrap().ring
    }

    fn phase(&self, node: NodeId) -> Option<HandoffPhase> {
        self.atlas.shifts.iter().find(|shift| shift.movers().any(|mover| mover == node)).map(Shift::phase)
    }

    fn blocked(&self, node: NodeId) -> Option<(Reason, u32, u32)> {
        self.atlas.host(node)?.blocked.map(|obstacle| (obstacle.reason(), obstacle.have, obstacle.need))
    }

    fn was_blocked(&self, node: NodeId, reason: Reason) -> bool {
        let is_it = |command: &Command| matches!(command, Command::Block(own, Some(obstacle)) if (*own, obstacle.reason()) == (node, reason));
        self.history.iter().any(is_it)
    }

    fn holders(&self, hashes: HashRange) -> &[NodeId] {
        &self.atlas.plots_in(hashes)[0].holders
    }

    fn has_copy(&self, node: NodeId, hashes: HashRange) -> bool {
        self.groups[&self.atlas.plots_in(hashes)[0].shard].copies.contains_key(&node)
    }

    #[track_caller]
    fn await_phase(&mut self, node: NodeId, phase: Option<HandoffPhase>) {
        self.run_until(|world| world.phase(node) == phase);
    }

    #[track_caller]
    fn await_ring(&mut self, node: NodeId, ring: Option<u32>) {
        self.run_until(|world| world.ring(node) == ring && world.phase(node).is_none());
    }

    #[track_caller]
    fn assert_refused(&mut self, request: Relocation, cause: &str) {
        let error = self.relocate(request).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_node_moves_out_by_one_split_and_deletes_only_after_it_has_finished() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_ring(A, Some(1));
    assert!(world.has_copy(A, HIGH));
    world.heal();
    assert_eq!(
        (world.atlas.plots.len(), world.holders(LOW).len(), world.holders(HIGH)),
        (2, 4, &[2, 3, 4][..])
    );
    assert!(!world.has_copy(A, HIGH));
}

#[test]
fn a_full_node_of_three_waits_for_a_fourth() {
    let mut world = ring_of(3);
    world.fill(A);
    world.run(100);
    assert_eq!((world.blocked(A), world.atlas.plots.len()), (Some((Reason::NoHolder, 2, 3)), 1));
    world.add(4);
    world.await_ring(A, Some(1));
    assert_eq!(world.blocked(A), None);
}

#[test]
fn of_two_that_shed_the_same_half_the_second_is_judged_afresh() {
    for nodes in [4, 5] {
        let mut world = ring_of(nodes);
        [A, B].into_iter().for_each(|node| world.fill(node));
        world.run(150);
        assert!(world.was_blocked(B, Reason::Busy));
        let expected = if nodes == 4 { (Some(0), Some((Reason::NoHolder, 2, 3))) } else { (Some(1), None) };
        assert_eq!((world.ring(A), (world.ring(B), world.blocked(B))), (Some(1), expected));
        assert_eq!(world.holders(HIGH).len(), 3);
    }
}

#[test]
fn two_that_shed_opposite_halves_share_one_split() {
    let mut world = ring_of(4);
    world.atlas.host_mut(B).unwrap().coordinate = Some(u32::MAX);
    [A, B].into_iter().for_each(|node| world.fill(node));
    world.run_until(|world| world.atlas.shifts.len() == 2);
    world.heal();
    assert_eq!(
        (world.atlas.plots.len(), world.holders(LOW), world.holders(HIGH)),
        (2, &[1, 3, 4][..], &[2, 3, 4][..])
    );
}

#[test]
fn a_witness_cannot_leave_before_the_commit() {
    let mut world = ring_of(5);
    world.fill(A);
    let is_commit = |(_, message): &(_, Message)| {
        matches!(message, Message::Action(_, Action::Propose(Command::Commit(..))))
    };
    world.run_until(|world| world.phase(A) == Some(Confirming));
    while world.phase(A) == Some(Confirming) || world.mail.iter().any(is_commit) {
        world.assert_refused(Relocation::Drain(B), "busy");
        world.step();
    }
    world.await_ring(A, Some(1));
}

#[test]
fn a_node_that_is_still_copying_does_not_count() {
    for commits in [false, true] {
        let mut world = ring_of(3);
        world.starved.insert(4);
        world.add(4);
        world.fill(A);
        world.run_until(|world| world.was_blocked(A, Reason::Busy));
        if commits {
            world.starved.clear();
            world.await_ring(A, Some(1));
        } else {
            world.take_down(4);
            world.run_until(|world| world.blocked(A) == Some((Reason::NoHolder, 2, 3)));
            assert_eq!((world.ring(A), world.ring(4)), (Some(0), None));
        }
    }
}

#[test]
fn writes_after_the_confirm_are_on_a_floor_of_holders_before_a_leader_deletes() {
    let mut world = ring_of(4);
    world.options.rebalance = false;
    world.groups.values_mut().for_each(|group| group.leader = Some(A));
    world.fill(A);
    world.await_phase(A, Some(Releasing));
    let shard = world.atlas.plots_in(HIGH)[0].shard;
    let (leader, end) = (world.groups[&shard].leader, world.groups[&shard].end);
    world.run_until(|world| !world.has_copy(A, HIGH));
    assert_eq!(
        (leader, world.groups[&shard].copies.values().filter(|own| **own > end).count()),
        (Some(A), 3)
    );
}

/// A world in which node 4 is about to move out, move in, join or leave; and where that takes it.
fn each_kind_of_shift() -> [(World, Option<u32>); 4] {
    let [mut out, mut back, mut leave] = [4; 3].map(ring_of);
    let mut join = ring_of(3);
    out.fill(4);
    back.fill(4);
    back.await_ring(4, Some(1));
    back.atlas.host_mut(4).unwrap().capacity = Some(AMPLE);
    join.add(4);
    leave.relocate(Relocation::Drain(4)).unwrap();
    [(out, Some(1)), (back, Some(0)), (join, Some(0)), (leave, None)]
}

/// Takes node 4's shift to `phase`, and returns the ring that it began at.
fn reach_phase(world: &mut World, phase: HandoffPhase) -> Option<u32> {
    let before = world.ring(4);
    world.await_phase(4, Some(if phase == Aborting { Confirming } else { phase }));
    if phase == Aborting {
        world.relocate(Relocation::Cancel(world.atlas.last_shift)).unwrap();
    }
    before
}

#[test]
fn a_new_coordinator_goes_on_from_any_phase() {
    for phase in [Advertised, Confirming, Releasing, Aborting] {
        for (mut world, target) in each_kind_of_shift() {
            let before = reach_phase(&mut world, phase);
            world.mail.retain(|(_, message)| !matches!(message, Message::Action(..)));
            world.replace_coordinator();
            world.await_phase(4, None);
            assert_eq!(world.ring(4), if phase == Aborting { before } else { target }, "{phase}");
            world.heal();
        }
    }
}

#[test]
fn a_mover_that_crashes_is_waited_for_only_before_the_commit() {
    for (phase, returns) in [Advertised, Confirming, Releasing, Aborting]
        .into_iter()
        .flat_map(|phase| [(phase, false), (phase, true)])
    {
        for (mut world, target) in each_kind_of_shift() {
            let before = reach_phase(&mut world, phase);
            world.away.insert(4, world.now - 2 * STEP);
            world.mail.retain(|(_, message)| !matches!(message, Message::Action(_, Action::Propose(_))));
            if returns {
                world.run(5);
                world.away.clear();
            }
            world.await_phase(4, None);
            let times_out = matches!(phase, Advertised | Confirming) && !returns && target.is_some();
            assert_eq!(
                world.ring(4),
                if times_out || phase == Aborting { before } else { target },
                "{phase}"
            );
            assert_eq!(world.blocked(4) == Some((Reason::Timeout, 0, 0)), times_out, "{phase}");
            world.heal();
        }
    }
}

#[test]
fn after_a_timeout_the_node_dwells_again() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_phase(A, Some(Advertised));
    world.take_down(A);
    world.await_phase(A, None);
    world.away.clear();
    let ended = world.now;
    world.await_phase(A, Some(Advertised));
    assert!(world.now - ended >= world.options.selector.dwell);
}

#[test]
fn without_the_metadata_a_shift_stands_still_and_shards_serve() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_phase(A, Some(Confirming));
    let (atlas, groups) = (world.atlas.clone(), world.groups.clone());
    world.has_metadata = false;
    world.run(100);
    assert_eq!(world.atlas, atlas);
    assert!(
        world
            .groups
            .iter()
            .all(|(shard, group)| group.members == groups[shard].members && group.end > groups[shard].end)
    );
    world.has_metadata = true;
    world.replace_coordinator();
    world.await_phase(A, None);
    assert_eq!(world.ring(A), Some(1));
}

#[test]
fn a_shed_range_is_kept_until_a_floor_of_holders_responds() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_phase(A, Some(Releasing));
    world.take_down(B);
    world.await_phase(A, None);
    world.run(200);
    assert!(world.has_copy(A, HIGH));
    world.heal();
    assert!(!world.has_copy(A, HIGH));
}

#[test]
fn a_replica_that_differs_stops_a_shed_and_a_gain() {
    let (mut shedding, mut gaining) = (ring_of(4), ring_of(3));
    shedding.fill(A);
    gaining.add(4);
    for (mut world, mover) in [(shedding, A), (gaining, 4)] {
        let holders = world.holders(HIGH).to_vec();
        world.damaged.insert(4);
        world.run_until(|world| {
            world.blocked(mover).is_some_and(|(reason, ..)| reason == Reason::DigestMismatch)
        });
        assert_eq!(world.holders(HIGH), holders);
    }
}

#[test]
fn a_floor_of_live_holders_is_too_few_if_it_is_no_majority() {
    let mut world = ring_of(7);
    (5..=7).for_each(|node| world.take_down(node));
    world.fill(A);
    world.run(60);
    assert_eq!(world.blocked(A), Some((Reason::HoldersDown, 3, 4)));
}

#[test]
fn a_removal_that_comes_after_the_node_has_moved_back_in_does_nothing() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_phase(A, Some(Releasing));
    let (shift, shard) = (world.atlas.last_shift, world.atlas.plots_in(HIGH)[0].shard);
    let tend = Inquiry { shift, shard, question: Question::Tend { phase: Releasing, is_vouched: false } };
    let removal = Message::Change(shard, world.groups[&shard].members_since, Change::RemoveVoter(A));
    world.await_phase(A, None);
    world.atlas.host_mut(A).unwrap().capacity = Some(AMPLE);
    world.await_ring(A, Some(0));
    let commands = world.history.clone().into_iter().map(Action::Propose);
    for action in commands.chain([Action::Ask(tend)]) {
        world.deliver(Message::Action(0, action));
    }
    world.deliver(removal);
    world.run(5);
    assert_eq!((world.ring(A), world.groups[&shard].members.voters.len()), (Some(0), 4));
}

#[test]
fn a_dead_node_of_three_leaves_once_another_has_joined() {
    let mut world = ring_of(3);
    world.take_down(B);
    world.assert_refused(Relocation::Drain(B), "no-holder");
    world.add(4);
    world.await_ring(4, Some(0));
    world.relocate(Relocation::Drain(B)).unwrap();
    world.await_ring(B, None);
    assert_eq!(world.holders(HashRange::ALL), [1, 3, 4]);
    world.run_until(|world| world.atlas.host(B).is_none());
}

#[test]
fn a_node_that_has_lost_its_disk_takes_its_old_slice() {
    let mut world = ring_of(4);
    world.fill(A);
    world.await_ring(A, Some(1));
    world.take_down(A);
    world.atlas.add_host(Host { id: 5, capacity: Some(1000), ..Host::default() }, Some(A)).unwrap();
    world.run_until(|world| world.atlas.host(A).is_none() && world.is_at_rest() && world.ring(5).is_some());
    assert_eq!((world.holders(LOW), world.holders(HIGH)), (&[2, 3, 4, 5][..], &[2, 3, 4][..]));
}

#[test]
fn a_gain_that_outgrows_the_node_is_undone() {
    let mut world = ring_of(3);
    world.starved.insert(4);
    world.join(Host { id: 4, capacity: Some(2 * BYTES), first_ring: Some(0), ..Host::default() });
    world.run_until(|world| world.groups[&0].members.learners == [4]);
    world.groups.get_mut(&0).unwrap().bytes = 2 * BYTES;
    world.await_phase(4, None);
    assert_eq!((world.blocked(4), world.ring(4)), (Some((Reason::NoCapacity, 0, 0)), None));
    assert_eq!(world.atlas.host(4).unwrap().retired[0].hashes, HashRange::ALL);
}
