//! How a node takes part in placement.

use std::time::Duration;

use super::slice::RING_MAX;
use super::{Host, SelectorOptions};
use crate::error::invalid;
use crate::{NodeId, Result};

/// How a cluster decides which nodes hold a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum PlacementRule {
    /// Each shard has as many replicas as the floor, and the nodes get even loads.
    Balanced = 0,
    /// Each node holds one slice of the hashes, as wide as its capacity allows.
    Ring = 1,
}

/// Part of [`ServerOptions`](crate::ServerOptions). The first five describe this node. The rest count
/// while it is the coordinator, so give all nodes the same.
#[derive(Clone, Debug)]
pub struct PlacementOptions {
    /// The founder's counts, and is balanced by default. A node that names another cannot join.
    pub rule: Option<PlacementRule>,
    /// The bytes of shards that it is meant to hold. A ring needs it. Leave room beyond it for logs.
    pub capacity: Option<u64>,
    /// On a ring, a hash that its slice always has. It is fixed when it joins, by default from its id.
    pub coordinate: Option<u32>,
    /// The ring at which it joins. The default is the widest slice that fits.
    pub first_ring: Option<u32>,
    /// With fewer bytes free, puts to its shards are refused. The default is a tenth of its file
    /// system, and 1 GiB at most.
    pub disk_reserve: Option<u64>,
    /// Whether to even out replicas and leaders. Lost replicas are replaced either way.
    pub rebalance: bool,
    /// How long an uneven load is left alone. The default is 10 seconds.
    pub calm: Duration,
    /// After so long a silence, a balanced cluster replaces a node's replicas. The default is 10 minutes.
    pub replace_after: Duration,
    /// The bytes a second of each handoff that the cluster starts. The default is 100 MiB.
    pub move_rate: Option<u64>,
    /// A handoff that makes no progress for so long is undone. The default is 5 minutes.
    pub handoff_stall: Duration,
    /// So is one that has not committed after this. The default is 6 hours.
    pub handoff_time_max: Duration,
    /// When a node on a ring moves.
    pub selector: SelectorOptions,
}

impl Default for PlacementOptions {
    fn default() -> Self {
        Self {
            rule: None,
            capacity: None,
            coordinate: None,
            first_ring: None,
            disk_reserve: None,
            rebalance: true,
            calm: Duration::from_secs(10),
            replace_after: Duration::from_mins(10),
            move_rate: Some(100 << 20),
            handoff_stall: Duration::from_mins(5),
            handoff_time_max: Duration::from_hours(6),
            selector: SelectorOptions::default(),
        }
    }
}

impl PlacementOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let SelectorOptions { tick, alpha, reach, move_in, max_projected, move_out, urgent, .. } =
            self.selector;
        let times = [tick, self.replace_after, self.handoff_stall, self.handoff_time_max];
        let rules = [
            (
                self.rule != Some(PlacementRule::Ring) || self.capacity.is_some(),
                "a node on a ring needs a capacity",
            ),
            (
                self.capacity != Some(0) && self.move_rate != Some(0),
                "a capacity or a rate must be above zero",
            ),
            (self.first_ring.is_none_or(|ring| ring <= RING_MAX), "a ring is from 0 to 16"),
            (times.iter().all(|time| !time.is_zero()), "a tick or a timeout must be above zero"),
            (0.0 < alpha && alpha <= 1.0, "the selector's alpha is above 0, and 1 at most"),
            ((0.0..=0.5).contains(&reach), "the selector's reach is from 0 to 0.5"),
            (
                [0.0, move_in, max_projected, move_out].is_sorted_by(|one, next| one < next)
                    && (move_out..1.0).contains(&urgent),
                "the selector needs 0 < move-in < max-projected < move-out <= urgent < 1",
            ),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(invalid(rule)))
    }

    /// The node as it asks to join, before it has an `id` of its own.
    pub(crate) fn host(&self, id: NodeId) -> Host {
        let Self { capacity, coordinate, first_ring, .. } = *self;
        Host { id, capacity, coordinate, first_ring, ..Host::default() }
    }
}
