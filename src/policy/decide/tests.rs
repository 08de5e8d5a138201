use std::time::Duration;

use super::*;
use crate::HashRange;

const MIB: u64 = 1 << 20;

/// Partition keys, each with a hash, bytes and requests a second, under a policy that gets its way.
struct World {
    policy: Policy,
    partitions: Vec<(u32, u64, f64)>,
    shards: Vec<(ShardId, HashRange)>,
    next_shard: ShardId,
    history: History,
    now: Instant,
}

impl World {
    fn new(policy: Policy, shards: u32, partitions: impl IntoIterator<Item = (u32, u64, f64)>) -> Self {
        policy.check().unwrap();
        Self {
            policy,
            partitions: partitions.into_iter().collect(),
            shards: (0..).zip(HashRange::ALL.divide(shards)).collect(),
            next_shard: shards.into(),
            history: History::default(),
            now: Instant::now(),
        }
    }

    fn samples(&self) -> Vec<Sample> {
        let sample = |&(id, hashes): &(ShardId, HashRange)| {
            let own = || self.partitions.iter().filter(|(hash, ..)| hashes.contains(*hash));
            Sample {
                id,
                live_bytes: own().map(|(_, bytes, _)| bytes).sum(),
                requests_per_second: own().map(|(.., rate)| rate).sum(),
                byte_weights: Weights::of(own().map(|&(hash, bytes, _)| (hash, bytes as f64))).into(),
                request_weights: Weights::of(own().map(|&(hash, _, rate)| (hash, rate))).into(),
                ..Sample::default()
            }
        };
        self.shards.iter().map(sample).collect()
    }

    /// Checks every 10 seconds, and returns how many jobs that gave.
    fn run(&mut self, checks: usize) -> usize {
        let check = |_: &usize| {
            self.now += Duration::from_secs(10);
            let samples = self.samples();
            self.history.observe(&self.policy, &samples, self.now);
            let Some(action) = self.history.decide(&self.policy, &samples, self.now) else { return false };
            let places = action.places();
            let whole =
                HashRange { min: self.shards[places.start].1.min, max: self.shards[places.end - 1].1.max };
            let cuts = if let Action::Split(_, cuts) = action { cuts } else { Vec::new() };
            self.shards.splice(places, (self.next_shard..).zip(whole.split_at(&cuts).unwrap()));
            self.next_shard += cuts.len() as u64 + 1;
            true
        };
        (0..checks).filter(check).count()
    }
}

fn by_size() -> Policy {
    Policy { split_bytes: Some(64 * MIB), ..Policy::default() }
}

/// A hundred equal partitions.
fn even(bytes: u64, requests: f64) -> impl Iterator<Item = (u32, u64, f64)> {
    HashRange::ALL.divide(100).map(move |hashes| (hashes.min, bytes / 100, requests / 100.0))
}

#[test]
fn a_threshold_must_be_held_and_a_dip_starts_that_again() {
    let mut world =
        World::new(Policy { split_requests: Some(1000), ..Policy::default() }, 1, even(MIB, 1200.0));
    assert_eq!(world.run(3), 0);
    world.partitions = even(MIB, 900.0).collect();
    assert_eq!(world.run(1), 0);
    world.partitions = even(MIB, 1200.0).collect();
    assert_eq!([world.run(3), world.run(1), world.run(50)], [0, 1, 0]);
}

#[test]
fn new_shards_are_left_alone_for_the_cooldown() {
    let mut world = World::new(by_size(), 1, even(70 * MIB, 0.0));
    assert_eq!(world.run(4), 1);
    world.partitions = even(140 * MIB, 0.0).collect();
    assert_eq!([world.run(6), world.run(2)], [0, 2]);
}

#[test]
fn a_shard_far_over_its_threshold_splits_once_and_within_the_cap() {
    let mut world = World::new(by_size(), 1, even(480 * MIB, 0.0));
    assert_eq!((world.run(50), world.shards.len()), (1, 10));
    let mut world = World::new(Policy { shards_max: 3, ..by_size() }, 1, even(480 * MIB, 0.0));
    assert_eq!((world.run(50), world.shards.len()), (1, 3));
    assert_eq!(world.policy.restraint(&world.samples()[0], 3), Some(Restraint::ShardCap));
}

#[test]
fn a_dominated_shard_sheds_only_what_is_worth_a_shard() {
    let giant = [(1 << 31, 320 * MIB, 0.0); 2];
    let mut world = World::new(by_size(), 1, even(10 * MIB, 0.0).chain(giant));
    assert_eq!(world.run(50), 0);
    let Some(Restraint::Dominated(Some(key))) = world.policy.restraint(&world.samples()[0], 1) else {
        panic!()
    };
    assert!(key.partition_key == b"2147483648" && key.share > 0.95);

    world.partitions = vec![(7, 320 * MIB, 0.0), (9, 1, 0.0), (9, 1, 0.0)];
    assert_eq!(world.policy.restraint(&world.samples()[0], 1), Some(Restraint::Dominated(None)));

    world.partitions = even(100 * MIB, 0.0).chain(giant).collect();
    world.run(50);
    assert!((3..=5).contains(&world.shards.len()), "{:?}", world.shards);
}

#[test]
fn small_shards_merge_unless_they_are_busy_or_the_fewest() {
    let policy = Policy { split_requests: Some(1000), ..by_size() };
    for (policy, requests, shards) in
        [(policy, 0.0, 1), (policy, 2000.0, 10), (Policy { shards_min: 4, ..policy }, 0.0, 4)]
    {
        let mut world = World::new(policy, 10, even(MIB, requests));
        world.run(50);
        assert_eq!(world.shards.len(), shards);
    }
}

#[test]
fn any_steady_load_comes_to_rest() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy = Policy {
            split_requests: rng.bool().then_some(1000),
            merge_bytes: Some(rng.u64(..=32 * MIB)),
            cooldown: Duration::from_secs(rng.u64(1..20)),
            hold: Duration::from_secs(rng.u64(..20)),
            ..by_size()
        };
        let skewed = |rng: &mut fastrand::Rng| rng.f64().powi(12);
        let partition =
            |_| (rng.u32(..), 1 + (skewed(&mut rng) * 1e8) as u64, 0.01 + skewed(&mut rng) * 1500.0);
        let mut world = World::new(policy, 1 + seed as u32 % 20, (0..60).map(partition));
        world.run(100);
        assert_eq!(world.run(20), 0, "seed {seed}");
    }
}
