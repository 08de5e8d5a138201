//! Balanced clusters.

use super::*;

/// Three nodes, each with all of so many shards, whose sizes differ by up to three times.
fn three_with(shards: u32, seed: u64) -> World {
    let mut world = World::new(seed, false, shards, 0);
    world.groups.values_mut().for_each(|group| group.bytes = world.rng.u64(500..1500));
    world.grow_to(3);
    world
}

impl World {
    fn grow_to(&mut self, nodes: NodeId) {
        (self.atlas.hosts.len() as u64 + 1..=nodes).for_each(|id| self.join(Host { id, ..Host::default() }));
        self.settle();
    }

    /// Runs until nothing has moved for a long while, and returns how many shifts have ever started.
    fn settle(&mut self) -> u64 {
        for _ in 0..50 {
            let (before, was_at_rest) = (self.atlas.last_shift, self.is_at_rest());
            self.run(30);
            if was_at_rest && self.is_at_rest() && self.atlas.last_shift == before {
                return before;
            }
        }
        panic!("it does not come to rest: {:#?}", self.atlas);
    }

    fn shares(&self) -> Vec<NodeShare> {
        Distribution::of(&self.atlas, &self.sight(), &Default::default()).nodes
    }
}

#[test]
fn a_young_cluster_takes_one_handoff_for_each_node() {
    assert_eq!(three_with(40, 0).settle(), 2);
}

#[test]
fn a_fourth_node_gets_its_share_in_few_moves_and_noise_makes_no_more() {
    for seed in 0..10 {
        let mut world = three_with(24, seed);
        world.grow_to(4);
        let (moves, shares) = (world.settle() - 2, world.shares());
        let mean = shares.iter().map(|share| share.bytes).sum::<u64>() / 4;
        assert!(shares.iter().all(|share| share.bytes.abs_diff(mean) < mean / 10), "{shares:?}");
        assert_eq!(moves, shares[3].shards, "a replica has moved twice, or between the old nodes");
        let leads =
            [1, 2, 3, 4].map(|node| world.groups.values().filter(|group| group.leader == Some(node)).count());
        assert!(leads.iter().all(|leads| (5..=7).contains(leads)), "{leads:?}");

        let sizes: Vec<_> = world.groups.values().map(|group| group.bytes).collect();
        for _ in 0..300 {
            for (group, bytes) in world.groups.values_mut().zip(&sizes) {
                group.bytes = bytes * world.rng.u64(98..=102) / 100;
            }
            world.step();
        }
        assert!(world.settle() - 2 <= moves + 1);
    }
}

#[test]
fn a_node_is_replaced_only_once_it_has_stayed_dead() {
    let mut world = three_with(12, 0);
    world.grow_to(5);
    let before = world.settle();
    world.take_down(2);
    world.run(70);
    assert_eq!(world.atlas.last_shift, before);
    world.run_until(|world| !world.atlas.involves(2, HashRange::ALL));
    assert!(world.atlas.plots.iter().all(|plot| plot.holders.len() == 3));
    world.heal();
    world.settle();
    assert!(world.shares()[1].shards > 0);
}

#[test]
fn with_a_higher_floor_two_dead_nodes_are_replaced() {
    let mut world = World::new(0, false, 4, 4000);
    world.atlas.floor = 5;
    world.grow_to(7);
    let dead = world.atlas.plots[0].holders[..2].to_vec();
    dead.iter().for_each(|&node| world.take_down(node));
    world.run_until(|world| dead.iter().all(|&node| !world.atlas.involves(node, HashRange::ALL)));
    assert!(world.atlas.plots.iter().all(|plot| plot.holders.len() == 5));
}

#[test]
fn a_drain_needs_somewhere_to_go_and_can_be_undone() {
    let mut world = three_with(6, 0);
    assert!(
        world.relocate(Relocation::Drain(1)).unwrap_err().to_string().contains("no-holder (have 2, need 3)")
    );
    world.grow_to(4);
    world.relocate(Relocation::Drain(1)).unwrap();
    world.settle();
    assert_eq!((world.shares()[0].state(), world.shares()[0].shards), (NodeState::Left, 0));
    world.relocate(Relocation::Undrain(1)).unwrap();
    world.settle();
    assert!(world.shares()[0].shards > 0);
}

#[test]
fn an_empty_node_cannot_leave_while_a_drain_needs_it() {
    let mut world = three_with(6, 0);
    world.join(Host { id: 4, ..Host::default() });
    world.relocate(Relocation::Drain(1)).unwrap();
    assert!(world.relocate(Relocation::Drain(4)).unwrap_err().to_string().contains("no-holder"));
    world.relocate(Relocation::Undrain(1)).unwrap();
    world.relocate(Relocation::Drain(4)).unwrap();
}

#[test]
fn a_node_that_is_about_to_gain_does_not_count_as_empty() {
    let mut world = World::new(0, false, 2, 2000);
    world.join(Host { id: 2, ..Host::default() });
    world.run_until(|world| world.atlas.is_shifting(2));
    assert!(!world.atlas.involves(2, HashRange::ALL));
    assert!(world.relocate(Relocation::Drain(2)).unwrap_err().to_string().contains("no-holder"));
}

#[test]
fn what_an_operator_has_moved_stays_there() {
    let mut world = three_with(12, 0);
    world.grow_to(4);
    let plots = world.atlas.plots.iter().filter(|plot| !plot.is_on(4));
    let moved: Vec<_> = plots.map(|plot| (plot.shard, plot.holders[0])).collect();
    for &(shard, from) in &moved {
        world.relocate(Relocation::of(Move::of(shard, from, 4))).unwrap();
    }
    world.settle();
    assert!(moved.iter().all(|&(shard, from)| {
        world.atlas.plot(shard).is_some_and(|plot| plot.is_on(4) && !plot.is_on(from))
    }));
}

#[test]
fn children_are_spread_and_a_merge_gathers_them() {
    let mut world = three_with(1, 0);
    world.grow_to(6);
    world.start_job(HashRange::ALL.divide(2).collect(), Purpose::Spread).unwrap();
    let before = world.settle();
    assert!(world.shares().iter().all(|share| share.shards == 1));
    world.start_job(vec![HashRange::ALL], Purpose::Plain).unwrap();
    assert_eq!((world.settle() - before, world.atlas.plots.len()), (3, 1));
}

#[test]
fn a_full_node_hands_shards_off_and_gets_none() {
    let mut world = three_with(8, 0);
    world.grow_to(4);
    world.full.insert(1);
    world.settle();
    assert_eq!(world.shares()[0].shards, 0);
}

#[test]
fn a_paused_job_does_not_keep_a_lost_replica_from_being_replaced() {
    let mut world = three_with(1, 0);
    world.grow_to(4);
    world.atlas.add_job(1, HashRange::ALL, Purpose::Plain).unwrap();
    world.atlas.pause_job(1, true);
    world.take_down(1);
    world.run_until(|world| world.atlas.plots[0].holders == [2, 3, 4]);
}
