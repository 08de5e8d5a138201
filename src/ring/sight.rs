//! What a node has heard of the others. It may be stale, so it can start a shift or delay one, and
//! no invariant rests on it.

use std::collections::HashMap;
use std::time::Duration;

use super::Atlas;
use crate::{HashRange, NodeId, ShardId};

#[derive(Clone, Default)]
pub struct Sight {
    pub nodes: HashMap<NodeId, Vitals>,
    /// The last size that each shard's leader has given.
    pub bytes: HashMap<ShardId, u64>,
    pub leaders: HashMap<ShardId, NodeId>,
    /// By shift, how many bytes its gainer has received.
    pub received: HashMap<u64, u64>,
    /// By live node, the ranges for which it cannot run a replica, each with how long that has lasted.
    pub failed_ranges: HashMap<NodeId, Vec<(HashRange, Duration)>>,
}

#[derive(Clone, Copy)]
pub enum Vitals {
    /// With the free bytes that it has beyond its reserve.
    Live(u64),
    Silent(Duration),
}

impl Sight {
    pub fn is_live(&self, node: NodeId) -> bool {
        self.room(node).is_some()
    }

    /// Whether `node` is live, and no replica of it with some of `hashes` has failed.
    pub fn is_running(&self, node: NodeId, hashes: HashRange) -> bool {
        self.is_live(node) && !self.has_failed_for(node, hashes, Duration::ZERO)
    }

    pub fn has_failed_for(&self, node: NodeId, hashes: HashRange, duration_min: Duration) -> bool {
        let mut failed_ranges = self.failed_ranges.get(&node).into_iter().flatten();
        failed_ranges.any(|(failed, duration)| failed.overlaps(hashes) && *duration >= duration_min)
    }

    pub fn room(&self, node: NodeId) -> Option<u64> {
        if let Vitals::Live(room) = self.nodes.get(&node)? { Some(*room) } else { None }
    }

    pub fn is_silent_for(&self, node: NodeId, time: Duration) -> bool {
        matches!(self.nodes.get(&node), Some(Vitals::Silent(silence)) if *silence >= time)
    }
}

/// Weighs ranges of hashes.
pub struct Scale<'a> {
    atlas: &'a Atlas,
    /// The bytes of the plots before each place.
    sums: Vec<u64>,
    /// Whether every shard's size is known. One that is not counts as empty.
    pub is_complete: bool,
}

impl<'a> Scale<'a> {
    pub fn new(atlas: &'a Atlas, sight: &Sight) -> Self {
        let mut scale = Self { atlas, sums: vec![0], is_complete: true };
        for (place, plot) in atlas.plots.iter().enumerate() {
            let bytes = sight.bytes.get(&plot.shard);
            scale.is_complete &= bytes.is_some();
            scale.sums.push(scale.sums[place] + bytes.unwrap_or(&0));
        }
        scale
    }

    /// A shard that lies partly outside counts by its share of hashes.
    pub fn bytes_in(&self, hashes: HashRange) -> u64 {
        let (places, bytes_at) =
            (self.atlas.places_of(hashes), |place: usize| self.sums[place + 1] - self.sums[place]);
        let beyond = |place: usize, width: u32| {
            (u128::from(bytes_at(place)) * u128::from(width)
                / u128::from(self.atlas.plots[place].hashes.width())) as u64
        };
        let (first, last) = (places.start, places.end - 1);
        self.sums[places.end]
            - self.sums[first]
            - beyond(first, hashes.min - self.atlas.plots[first].hashes.min)
            - beyond(last, self.atlas.plots[last].hashes.max - hashes.max)
    }
}
