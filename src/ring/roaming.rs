//! Ring placement: each node joins, moves in and out as its selector says, and leaves.

use std::collections::HashMap;
use std::time::Duration;

use super::driver::Turn;
use super::selector::{Decision, Sample, Selector};
use super::slice::{RING_MAX, far_half, slice};
use super::{Atlas, Host, Obstacle, Reason};
use crate::{HashRange, NodeId};

#[derive(Default)]
pub struct Roaming {
    selectors: HashMap<NodeId, Selector>,
    next_sample: Duration,
}

impl Roaming {
    pub fn depths(&self) -> HashMap<NodeId, f64> {
        self.selectors.iter().filter_map(|(node, selector)| Some((*node, selector.depth()?))).collect()
    }

    pub fn restart(&mut self, node: NodeId, now: Duration) {
        self.selectors.insert(node, Selector::new(now));
    }

    pub fn steer(&mut self, atlas: &Atlas, turn: &mut Turn) {
        let (options, now) = (turn.options.selector, turn.now);
        // A node that returns starts afresh.
        self.selectors.retain(|&node, _| turn.sight.is_live(node));
        if !turn.scale.is_complete {
            return;
        }
        let is_due = now >= self.next_sample;
        if is_due {
            self.next_sample = now + options.tick;
        }
        for host in &atlas.hosts {
            let (node, is_shifting) = (host.id, atlas.is_shifting(host.id));
            let is_free = !is_shifting && !turn.is_resting(node);
            let outcome = match host.ring {
                Some(_) if host.is_leaving && is_free => go(host, None, turn),
                _ if host.is_leaving || !turn.sight.is_live(node) => continue,
                None if is_free => join(host, turn),
                Some(ring) if is_due => {
                    let selector = self.selectors.entry(node).or_insert_with(|| Selector::new(now));
                    let sample = Sample {
                        ring,
                        capacity: host.capacity(),
                        used: turn.scale.bytes_in(slice(host.place(), ring)),
                        total: turn.scale.bytes_in(HashRange::ALL),
                        gain: ring
                            .checked_sub(1)
                            .map_or(0, |ring| turn.scale.bytes_in(far_half(host.place(), ring))),
                        is_shifting,
                    };
                    match selector.decide(&options, sample, now) {
                        Decision::Out => go(host, Some(ring + 1), turn),
                        Decision::In => go(host, Some(ring - 1), turn),
                        // It goes on showing why its last shift failed.
                        Decision::Stay if is_shifting || selector.is_dwelling(&options, now) => continue,
                        Decision::Stay => Ok(()),
                    }
                }
                _ => continue,
            };
            turn.block(node, outcome.err());
        }
    }
}

fn join(host: &Host, turn: &mut Turn) -> Result<(), Obstacle> {
    let mut rings = host.first_ring.map_or(0..=RING_MAX, |ring| ring..=ring);
    let ring = rings.find(|&ring| turn.fits_on_ring(host.id, slice(host.place(), ring)));
    go(host, Some(ring.ok_or(Reason::NoCapacity)?), turn)
}

fn go(host: &Host, ring: Option<u32>, turn: &mut Turn) -> Result<(), Obstacle> {
    match host.shift_to(ring).expect("it is one step") {
        shift if shift.gainer.is_some() && turn.sight.room(host.id) == Some(0) => {
            Err(Reason::NoCapacity.into())
        }
        shift => turn.start(shift),
    }
}
