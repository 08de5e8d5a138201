//! Who holds what, and what is on its way. The metadata group stores it.

use std::ops::Range;

use prost::Message;
use shardsplit_storage::routing_hash;

use super::slice::{far_half, slice};
use super::{HandoffPhase as Phase, Obstacle};
use crate::{HashRange, NodeId, Part, ShardId};

#[derive(Clone, PartialEq, Message)]
pub struct Atlas {
    /// The fewest holders that a shard may be left with.
    #[prost(uint32, tag = "1")]
    pub floor: u32,
    #[prost(bool, tag = "2")]
    pub is_ring: bool,
    /// By id.
    #[prost(message, repeated, tag = "3")]
    pub hosts: Vec<Host>,
    /// In hash order.
    #[prost(message, repeated, tag = "4")]
    pub plots: Vec<Plot>,
    #[prost(message, repeated, tag = "5")]
    pub shifts: Vec<Shift>,
    #[prost(message, repeated, tag = "6")]
    pub reshapes: Vec<Reshape>,
    /// The latest shifts to end, oldest first.
    #[prost(message, repeated, tag = "7")]
    pub ended: Vec<Shift>,
    #[prost(uint64, tag = "8")]
    pub last_shift: u64,
}

/// A node.
#[derive(Clone, PartialEq, Message)]
pub struct Host {
    #[prost(uint64, tag = "1")]
    pub id: NodeId,
    #[prost(uint64, optional, tag = "2")]
    pub capacity: Option<u64>,
    /// Unset if it goes by its id.
    #[prost(fixed32, optional, tag = "3")]
    pub coordinate: Option<u32>,
    /// Unset until it has joined a ring, and once it has left.
    #[prost(uint32, optional, tag = "4")]
    pub ring: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    pub first_ring: Option<u32>,
    #[prost(bool, tag = "6")]
    pub is_leaving: bool,
    /// Another node has taken its address, so it leaves and never returns.
    #[prost(bool, tag = "7")]
    pub is_lost: bool,
    #[prost(message, optional, tag = "8")]
    pub blocked: Option<Obstacle>,
    #[prost(message, repeated, tag = "9")]
    pub retired: Vec<Retired>,
}

/// A range that a node no longer holds, and may still have on its disk.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Retired {
    #[prost(uint64, tag = "1")]
    pub shift: u64,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    /// The node may delete it.
    #[prost(bool, tag = "3")]
    pub is_safe: bool,
}

/// A shard.
#[derive(Clone, PartialEq, Message)]
pub struct Plot {
    #[prost(uint64, tag = "1")]
    pub shard: ShardId,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    /// By id.
    #[prost(uint64, repeated, tag = "3")]
    pub holders: Vec<NodeId>,
    /// An operator has moved or spread it, so the balancer leaves it until a node joins.
    #[prost(bool, tag = "4")]
    pub is_placed: bool,
    /// The job whose children are to be kept apart, if it is one of them.
    #[prost(uint64, optional, tag = "5")]
    pub spread: Option<u64>,
}

/// A handoff. It reserves its range until it has ended.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Shift {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    #[prost(uint64, optional, tag = "3")]
    pub gainer: Option<NodeId>,
    #[prost(uint64, optional, tag = "4")]
    pub shedder: Option<NodeId>,
    /// On a ring, where its one node will be.
    #[prost(uint32, optional, tag = "5")]
    pub ring: Option<u32>,
    #[prost(enumeration = "Phase", tag = "6")]
    pub phase: i32,
    #[prost(uint64, optional, tag = "7")]
    pub bytes_per_second_max: Option<u64>,
    /// Of the operator's request, if it is one.
    #[prost(fixed64, optional, tag = "8")]
    pub nonce: Option<u64>,
    /// Why it is undone.
    #[prost(message, optional, tag = "9")]
    pub abort: Option<Obstacle>,
}

/// A split or a merge.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Reshape {
    #[prost(uint64, tag = "1")]
    pub job: u64,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    /// Its shards have the same holders, and keep them. Only then does it run.
    #[prost(bool, tag = "3")]
    pub is_admitted: bool,
    #[prost(bool, tag = "4")]
    pub is_paused: bool,
    /// It cuts a shard at the end of a shift's range.
    #[prost(bool, tag = "5")]
    pub is_for_shift: bool,
    #[prost(bool, tag = "6")]
    pub spreads: bool,
}

impl Host {
    pub fn place(&self) -> u32 {
        self.coordinate.unwrap_or_else(|| routing_hash(&self.id.to_le_bytes()))
    }

    pub fn slice(&self) -> Option<HashRange> {
        self.ring.map(|ring| slice(self.place(), ring))
    }

    /// The shift that takes it to `ring`, or off the ring. `None` if that is not one step.
    pub fn shift_to(&self, ring: Option<u32>) -> Option<Shift> {
        let (hashes, gains) = match (self.ring, ring) {
            (None, Some(to)) => (slice(self.place(), to), true),
            (Some(from), None) => (slice(self.place(), from), false),
            (Some(from), Some(to)) if from.abs_diff(to) == 1 => {
                (far_half(self.place(), from.min(to)), to < from)
            }
            _ => return None,
        };
        let (gainer, shedder) = if gains { (Some(self.id), None) } else { (None, Some(self.id)) };
        Some(Shift { hashes, gainer, shedder, ring, ..Shift::default() })
    }
}

impl Plot {
    pub fn is_on(&self, node: NodeId) -> bool {
        self.holders.binary_search(&node).is_ok()
    }
}

impl Shift {
    pub fn movers(&self) -> impl Iterator<Item = NodeId> + use<> {
        self.gainer.into_iter().chain(self.shedder)
    }

    /// Whether it can still be undone.
    pub fn is_open(&self) -> bool {
        matches!(self.phase(), Phase::Advertised | Phase::Confirming)
    }

    /// The holders that `plot` has once this has committed.
    pub fn holders_after(&self, plot: &Plot) -> Vec<NodeId> {
        let mut holders: Vec<_> = plot.holders.iter().copied().chain(self.gainer).collect();
        holders.retain(|&node| Some(node) != self.shedder);
        holders.sort_unstable();
        holders.dedup();
        holders
    }

    /// How many witnesses `plot` has and how many it needs, if it has too few.
    ///
    /// A gainer must agree with a majority of the holders. A shedder must leave a floor of holders
    /// that agree; and a majority, since a floor of live ones may be no quorum.
    pub fn shortfall(
        &self,
        floor: u32,
        plot: &Plot,
        is_witness: impl Fn(NodeId) -> bool,
    ) -> Option<(usize, usize)> {
        let count = |nodes: &[NodeId]| nodes.iter().filter(|&&node| is_witness(node)).count();
        let to_gain = self.gainer.map(|gainer| {
            let need = plot.holders.len() / 2 + 1;
            (count(&plot.holders).min(need) + count(&[gainer]), need + 1)
        });
        let to_shed = self.shedder.map(|_| {
            let others = self.holders_after(plot);
            (count(&others), (others.len() / 2 + 1).max(floor as usize))
        });
        to_shed.into_iter().chain(to_gain).find(|(have, need)| have < need)
    }
}

impl Atlas {
    /// The founder holds every shard.
    pub fn found(floor: u32, is_ring: bool, founder: Host, shards: impl IntoIterator<Item = Part>) -> Self {
        let plot =
            |Part { id, hashes }| Plot { shard: id, hashes, holders: vec![founder.id], ..Plot::default() };
        let plots = shards.into_iter().map(plot).collect();
        Self {
            floor,
            is_ring,
            plots,
            hosts: vec![Host { ring: is_ring.then_some(0), ..founder }],
            ..Self::default()
        }
    }

    pub fn host(&self, node: NodeId) -> Option<&Host> {
        self.hosts.binary_search_by_key(&node, |host| host.id).ok().map(|index| &self.hosts[index])
    }

    pub fn host_mut(&mut self, node: NodeId) -> Option<&mut Host> {
        self.hosts.binary_search_by_key(&node, |host| host.id).ok().map(|index| &mut self.hosts[index])
    }

    pub fn plot(&self, shard: ShardId) -> Option<&Plot> {
        self.plots.iter().find(|plot| plot.shard == shard)
    }

    /// Where the plots are that have some of `hashes`.
    pub(super) fn places_of(&self, hashes: HashRange) -> Range<usize> {
        let first = self.plots.partition_point(|plot| plot.hashes.max < hashes.min);
        first..self.plots.partition_point(|plot| plot.hashes.min <= hashes.max)
    }

    pub fn plots_in(&self, hashes: HashRange) -> &[Plot] {
        &self.plots[self.places_of(hashes)]
    }

    pub fn shift(&self, id: u64) -> Option<&Shift> {
        self.shifts.iter().find(|shift| shift.id == id)
    }

    pub fn shifts_over(&self, hashes: HashRange) -> impl Iterator<Item = &Shift> {
        self.shifts.iter().filter(move |shift| shift.hashes.overlaps(hashes))
    }

    pub fn reshapes_over(&self, hashes: HashRange) -> impl Iterator<Item = &Reshape> {
        self.reshapes.iter().filter(move |reshape| reshape.hashes.overlaps(hashes))
    }

    pub fn is_shifting(&self, node: NodeId) -> bool {
        self.shifts.iter().any(|shift| shift.movers().any(|mover| mover == node))
    }

    /// Whether `node` holds all of `hashes`.
    pub fn holds(&self, node: NodeId, hashes: HashRange) -> bool {
        self.plots_in(hashes).iter().all(|plot| plot.is_on(node))
    }

    /// Whether `node` may be in the group of a shard with some of `hashes`. If not, it takes no entries.
    pub fn involves(&self, node: NodeId, hashes: HashRange) -> bool {
        self.plots_in(hashes).iter().any(|plot| plot.is_on(node))
            || self
                .shifts_over(hashes)
                .any(|shift| shift.phase() != Phase::Advertised && shift.movers().any(|mover| mover == node))
    }

    /// Whether `node` has shed some of `hashes`, and must keep its copy for now.
    pub fn must_keep(&self, node: NodeId, hashes: HashRange) -> bool {
        let is_unsafe = |retired: &Retired| !retired.is_safe && retired.hashes.overlaps(hashes);
        self.shifts_over(hashes).any(|shift| shift.shedder == Some(node))
            || self.host(node).is_some_and(|host| host.retired.iter().any(is_unsafe))
    }
}
