use Decision::{In, Out, Stay};

use super::*;

const CAPACITY: u64 = 1000;

/// What is used, the total and the gain; then the depth, the fill and the decision.
type Tick = ([u64; 3], f64, f64, Decision);

fn sample(ring: u32, [used, total, gain]: [u64; 3]) -> Sample {
    Sample { ring, capacity: CAPACITY, used, total, gain, is_shifting: false }
}

#[track_caller]
fn check_from(first_second: u64, options: SelectorOptions, ring: u32, ticks: &[Tick]) {
    let mut selector = Selector::new(Duration::ZERO);
    for (&(sizes, depth, fill, decision), number) in ticks.iter().zip(0..) {
        let now = Duration::from_secs(first_second) + options.tick * number;
        assert_eq!(selector.decide(&options, sample(ring, sizes), now), decision, "tick {number}");
        assert!((selector.depth().unwrap() - depth).abs() < 0.001, "tick {number}: {:?}", selector.depth());
        assert!((selector.fill(CAPACITY).unwrap() - fill).abs() < 0.001, "tick {number}");
    }
}

#[track_caller]
fn check(ring: u32, ticks: &[Tick]) {
    check_from(600, SelectorOptions::default(), ring, ticks);
}

#[test]
fn a_ramp_moves_it_out_and_a_spike_does_not() {
    let (low, high) = ([800, 800, 0], [900, 900, 0]);
    let ramp = [(2.188, 0.82, Stay), (2.35, 0.836, Stay), (2.489, 0.849, Stay), (2.607, 0.859, Out)];
    let ramp = ramp.map(|(depth, fill, decision)| (high, depth, fill, decision));
    check(0, &[&[(low, 2.0, 0.8, Stay)], &ramp[..]].concat());
    check(0, &[(low, 2.0, 0.8, Stay), ([1000, 1000, 0], 2.392, 0.84, Stay), (low, 2.308, 0.832, Stay)]);
}

#[test]
fn the_inputs_are_smoothed_and_not_the_depth() {
    check(2, &[([500, 2000, 0], 2.0, 0.5, Stay), ([900, 8000, 0], 2.93, 0.58, Stay)]);
}

#[test]
fn a_threshold_must_be_passed() {
    check(0, &[([850, 850, 0], 2.503, 0.85, Stay)]);
    check(2, &[([400, 900, 100], 0.585, 0.4, Stay)]);
}

#[test]
fn between_two_rings_is_a_band_unless_the_reach_is_a_half() {
    let wide = SelectorOptions { reach: 0.5, ..SelectorOptions::default() };
    check(2, &[([860, 860, 0], 2.619, 0.86, Stay)]);
    check_from(600, wide, 2, &[([860, 860, 0], 2.619, 0.86, Out)]);
    check(3, &[([300, 3700, 300], 2.402, 0.3, Stay)]);
    check_from(600, wide, 3, &[([300, 3700, 300], 2.402, 0.3, In)]);
}

#[test]
fn it_moves_in_only_if_the_gain_fits() {
    check(1, &[([100, 800, 700], 0.0, 0.1, In)]);
    check(1, &[([50, 950, 900], 0.0, 0.05, Stay)]);
    check(3, &[([0, 0, 0], 0.0, 0.0, In)]);
}

#[test]
fn a_full_node_moves_out_while_there_is_a_ring() {
    check(0, &[([1000, 1000, 0], 16.0, 1.0, Out)]);
    check(16, &[([1000, 1000, 0], 16.0, 1.0, Stay)]);
    check(6, &[([900, 1000, 0], 3.322, 0.9, Stay)]);
    check(6, &[([960, 1000, 0], 4.644, 0.96, Out)]);
}

#[test]
fn it_stays_while_it_dwells_or_shifts() {
    let (options, sizes) = (SelectorOptions::default(), [900, 900, 0]);
    check_from(540, options, 0, &[(sizes, 3.17, 0.9, Stay), (sizes, 3.17, 0.9, Out)]);
    let shifting = Sample { is_shifting: true, ..sample(0, sizes) };
    assert_eq!(Selector::new(Duration::ZERO).decide(&options, shifting, options.dwell), Stay);
}

/// How often a node that begins at ring 1 shifts in a day, if `sizes` says what each ring holds.
fn shifts_in_a_day(options: SelectorOptions, mut sizes: impl FnMut(u32) -> [u64; 3]) -> usize {
    let (mut selector, mut ring, mut shifts) = (Selector::new(Duration::ZERO), 1, 0);
    for now in (0..1440).map(|tick| options.tick * tick) {
        match selector.decide(&options, sample(ring, sizes(ring)), now) {
            Stay => continue,
            Out => ring += 1,
            In => ring -= 1,
        }
        (selector, shifts) = (Selector::new(now), shifts + 1);
    }
    shifts
}

#[test]
fn skewed_data_does_not_make_it_go_back_and_forth() {
    let skewed = |ring| if ring == 0 { [950, 950, 0] } else { [50, 950, 900] };
    assert_eq!(shifts_in_a_day(SelectorOptions::default(), skewed), 0);
    let blind = SelectorOptions { max_projected: f64::INFINITY, ..SelectorOptions::default() };
    assert_eq!(shifts_in_a_day(blind, skewed), 143);
}

#[test]
fn noise_at_the_edge_of_a_ring_shifts_it_once_at_most() {
    let damped = SelectorOptions::default();
    let undamped = SelectorOptions { alpha: 1.0, reach: 0.5, dwell: Duration::ZERO, ..damped };
    for seed in 0..100 {
        let [damped, undamped] = [damped, undamped].map(|options| {
            let mut rng = fastrand::Rng::with_seed(seed);
            // At ring 1 it is 85% full, give or take a tenth of that.
            shifts_in_a_day(options, |ring| {
                let total = rng.u64(1530..=1870);
                [total >> ring, total, total >> ring]
            })
        });
        println!("seed {seed}: {damped} shifts in a day, and {undamped} undamped");
        assert!(damped <= 1 && undamped > 100, "seed {seed}: {damped} and {undamped}");
    }
}
