//! Random schedules. `SCHEDULES` says how many, and `SEED` repeats one.

use std::panic::catch_unwind;

use super::*;

const STEPS_MIN: u64 = 300;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

/// Most clusters are small, since there the floor is near.
fn nodes_for(seed: u64) -> u64 {
    match seed % 1000 {
        999 => 1000,
        rest if rest % 100 == 3 => 100,
        rest => 4 + rest % 9,
    }
}

/// Returns how many shifts were committed, and how many were undone.
fn play(seed: u64, nodes: u64, defect: Option<Defect>) -> [usize; 2] {
    // A ring's data would fill a quarter of the nodes' room, and then grows to three times that.
    let (is_ring, capacity) = (!seed.is_multiple_of(4), 1 << 30);
    let mut world = World::new(seed, is_ring, 1 + seed as u32 % 5, nodes * capacity / 16);
    (world.defect, world.trouble) = (defect, world.rng.f64() / 5.0);
    world.atlas.hosts[0].capacity = Some(if nodes < 16 { capacity } else { AMPLE });
    let (mut last_node, joins_per_step) = (1, nodes / 50 + 1);
    // Joins of one range take turns, and the faults must outlast them.
    let steps = STEPS_MIN.max(3 * nodes);
    for step in 0..steps {
        for _ in 0..joins_per_step.min(nodes.saturating_sub(last_node)) {
            last_node += 1;
            let (capacity, coordinate) =
                (Some(if is_ring { capacity } else { AMPLE }), Some(world.rng.u32(..)));
            world.join(Host { id: last_node, capacity, coordinate, ..Host::default() });
        }
        for group in world.groups.values_mut() {
            let growth = if step < steps * 2 / 3 { 3.6 } else { -18.0 } / steps as f64;
            group.bytes = (group.bytes as f64 * (1.0 + growth * world.rng.f64())) as u64;
        }
        meddle(&mut world, last_node);
        world.step();
    }
    world.heal();
    let count = |is_it: fn(&Command) -> bool| world.history.iter().filter(|command| is_it(command)).count();
    [
        count(|command| matches!(command, Command::Commit(..))),
        count(|command| matches!(command, Command::Abort(..))),
    ]
}

/// Faults, and what operators do. Their requests may be refused.
fn meddle(world: &mut World, last_node: NodeId) {
    let mut rng = world.rng.fork();
    let (node, plot) = (rng.u64(1..=last_node), rng.choice(&world.atlas.plots).unwrap().clone());
    let shift = rng.choice(&world.atlas.shifts).copied();
    world.away.retain(|_, _| rng.u8(..30) > 0);
    world.full.retain(|_| rng.u8(..10) > 0);
    world.has_metadata |= rng.u8(..8) == 0;
    let request = match rng.u8(..150) {
        0..3 => return world.take_down(node),
        3..8 => {
            return shift
                .into_iter()
                .flat_map(|shift| shift.movers())
                .take(1)
                .for_each(|node| world.take_down(node));
        }
        // A partition.
        8 => return (1..=last_node).filter(|_| rng.u8(..3) == 0).for_each(|node| world.take_down(node)),
        9..13 => return world.replace_coordinator(),
        13 => return world.has_metadata = false,
        14 => return world.full.extend([node]),
        15 => return world.damaged = [node].into(),
        16..20 => return world.damaged.clear(),
        20..23 if world.has_metadata && plot.hashes.width() > 1 => {
            let purpose = if rng.bool() { Purpose::Spread } else { Purpose::Plain };
            return drop(world.start_job(plot.hashes.divide(2).collect(), purpose));
        }
        23..26 if world.has_metadata && plot.hashes.max < u32::MAX => {
            let next = world.atlas.plots_in(HashRange::only(plot.hashes.max + 1))[0].hashes;
            return drop(
                world.start_job(vec![HashRange { min: plot.hashes.min, max: next.max }], Purpose::Plain),
            );
        }
        26..28 => Relocation::Drain(node),
        28..36 => Relocation::Undrain(node),
        36..38 => Relocation::Cancel(shift.map_or(0, |shift| shift.id)),
        38..48 => Relocation::of(Move::of(plot.shard, *rng.choice(&plot.holders).unwrap(), node)),
        _ => return,
    };
    if world.has_metadata {
        let _ = world.relocate(request);
        world.check(HashRange::ALL);
    }
}

#[test]
fn no_schedule_breaks_an_invariant() {
    let first = setting("FIRST_SEED").unwrap_or(0);
    let seeds =
        setting("SEED").map_or(first..first + setting("SCHEDULES").unwrap_or(100), |seed| seed..seed + 1);
    let (mut committed, mut undone) = (0, 0);
    for seed in seeds.clone() {
        let counts = catch_unwind(|| play(seed, nodes_for(seed), None));
        let counts = counts.unwrap_or_else(|_| panic!("repeat this failure with SEED={seed}"));
        (committed, undone) = (committed + counts[0], undone + counts[1]);
    }
    println!("{} schedules committed {committed} shifts, and undid {undone}", seeds.clone().count());
    assert!(committed >= 3 * seeds.count(), "the schedules do too little");
}

#[track_caller]
fn assert_caught(defect: Defect, invariant: &str) {
    let failure = (0..50).find_map(|seed| catch_unwind(|| play(seed, 4 + seed % 5, Some(defect))).err());
    let message = failure.expect("no schedule has found the defect").downcast::<String>().unwrap();
    assert!(message.starts_with(invariant), "{message}");
}

#[test]
fn they_fail_without_the_reservation() {
    assert_caught(Defect::NoReservation, "I4");
}

#[test]
fn they_fail_if_the_release_comes_before_the_confirm() {
    assert_caught(Defect::ReleaseBeforeConfirm, "I2");
}
