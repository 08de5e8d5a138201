//! Placement, as users see it.

use std::collections::HashMap;
use std::fmt;

use prost::{Enumeration, Message};

use super::atlas::Shift;
use super::sight::Scale;
use super::{Atlas, Host, Obstacle, PlacementRule, Reason, Sight};
use crate::error::refused;
use crate::{Error, ErrorKind, HashRange, NodeId, Result, ShardId};

/// How a cluster's shards lie on its nodes.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Distribution {
    #[prost(enumeration = "PlacementRule", tag = "1")]
    rule: i32,
    /// No handoff leaves a shard with fewer replicas.
    #[prost(uint32, tag = "2")]
    pub floor: u32,
    /// By id.
    #[prost(message, repeated, tag = "3")]
    pub nodes: Vec<NodeShare>,
    /// The unfinished ones, oldest first.
    #[prost(message, repeated, tag = "4")]
    pub handoffs: Vec<Handoff>,
    /// The last 64 to end, oldest first.
    #[prost(message, repeated, tag = "5")]
    pub ended: Vec<Handoff>,
    /// The shards with fewer running replicas than the floor.
    #[prost(uint64, repeated, tag = "6")]
    pub under_replicated: Vec<ShardId>,
    /// Whether the children of a [spread](crate::Split::spread) have moves to go.
    #[prost(bool, tag = "7")]
    pub is_spreading: bool,
    #[prost(uint64, tag = "8")]
    last_handoff: u64,
}

/// One node in a [`Distribution`].
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct NodeShare {
    /// Its id.
    #[prost(uint64, tag = "1")]
    pub id: NodeId,
    #[prost(enumeration = "NodeState", tag = "2")]
    state: i32,
    /// Whether it has been heard from lately.
    #[prost(bool, tag = "3")]
    pub is_live: bool,
    /// Whether its disk is down to its reserve, so that puts to its shards are refused.
    #[prost(bool, tag = "4")]
    pub is_full: bool,
    /// The hashes of the shards that it holds. Adjacent ones are joined.
    #[prost(message, repeated, tag = "5")]
    pub hashes: Vec<HashRange>,
    /// How many those are.
    #[prost(uint64, tag = "6")]
    pub shards: u64,
    /// Their size.
    #[prost(uint64, tag = "7")]
    pub bytes: u64,
    /// As it is configured.
    #[prost(uint64, optional, tag = "8")]
    pub capacity: Option<u64>,
    /// On a ring, how often the hashes are halved to give its slice.
    #[prost(uint32, optional, tag = "9")]
    pub ring: Option<u32>,
    /// On a ring, the smoothed ring that its room calls for.
    #[prost(double, optional, tag = "10")]
    pub depth: Option<f64>,
    /// Why the handoff that it is due has not happened.
    #[prost(message, optional, tag = "11")]
    pub blocked: Option<Obstacle>,
    /// What it has handed off, and has yet to delete.
    #[prost(message, repeated, tag = "12")]
    pub retired: Vec<HashRange>,
    /// The most log that one pin keeps on it.
    #[prost(uint64, tag = "13")]
    pub pinned_bytes: u64,
}

/// What a node is doing. It never decides whether its replicas count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum NodeState {
    /// It holds what it holds.
    Active = 0,
    /// It has no slice of the ring yet.
    Joining = 1,
    /// It is gaining or shedding a range.
    Moving = 2,
    /// It is being drained.
    Leaving = 3,
    /// It has been drained.
    Left = 4,
}

/// The passing of a range of hashes to a node, or from one, or both.
#[derive(Clone, Copy, PartialEq, Message)]
#[non_exhaustive]
pub struct Handoff {
    /// Its number.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// What it passes.
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    /// The node that sheds them.
    #[prost(uint64, optional, tag = "3")]
    pub from: Option<NodeId>,
    /// The node that gains them.
    #[prost(uint64, optional, tag = "4")]
    pub to: Option<NodeId>,
    #[prost(enumeration = "HandoffPhase", tag = "5")]
    phase: i32,
    /// What the gaining node has received since it last started.
    #[prost(uint64, tag = "6")]
    pub copied_bytes: u64,
    /// About the size of the range.
    #[prost(uint64, tag = "7")]
    pub total_bytes: u64,
    /// Why it is undone, if it is.
    #[prost(message, optional, tag = "8")]
    pub obstacle: Option<Obstacle>,
}

/// How far a [`Handoff`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum HandoffPhase {
    /// Its range is reserved, and shards are split at its ends.
    Advertised = 0,
    /// The gaining node copies, and the replicas compare digests.
    Confirming = 1,
    /// It has committed, and the shedding node leaves the shards' groups.
    Releasing = 2,
    /// It is being undone.
    Aborting = 3,
}

macro_rules! named_in_lower_case {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}
named_in_lower_case!(PlacementRule, NodeState, HandoffPhase);

impl Distribution {
    pub(crate) fn of(atlas: &Atlas, sight: &Sight, depths: &HashMap<NodeId, f64>) -> Self {
        let scale = Scale::new(atlas, sight);
        let handoff = |shift: &Shift| Handoff {
            id: shift.id,
            hashes: shift.hashes,
            from: shift.shedder,
            to: shift.gainer,
            phase: shift.phase,
            copied_bytes: sight.received.get(&shift.id).copied().unwrap_or(0),
            total_bytes: scale.bytes_in(shift.hashes),
            obstacle: shift.abort,
        };
        let share = |host: &Host| {
            let held: Vec<_> =
                atlas.plots.iter().filter(|plot| plot.is_on(host.id)).map(|plot| plot.hashes).collect();
            let runs = held.chunk_by(|one, next| one.max + 1 == next.min);
            NodeShare {
                id: host.id,
                state: state_of(atlas, host).into(),
                is_live: sight.is_live(host.id),
                is_full: sight.room(host.id) == Some(0),
                hashes: runs.map(|run| HashRange { min: run[0].min, max: run[run.len() - 1].max }).collect(),
                shards: held.len() as u64,
                bytes: held.iter().map(|&hashes| scale.bytes_in(hashes)).sum(),
                capacity: host.capacity,
                ring: host.ring,
                depth: depths.get(&host.id).copied(),
                blocked: host.blocked,
                pinned_bytes: 0,
                retired: host.retired.iter().map(|retired| retired.hashes).collect(),
            }
        };
        let short = atlas.plots.iter().filter(|plot| {
            let running = plot.holders.iter().filter(|&&node| sight.is_running(node, plot.hashes));
            running.count() < atlas.floor as usize
        });
        let is_spread = |shift: &Shift| atlas.plots_in(shift.hashes).iter().any(|plot| plot.spread.is_some());
        Self {
            rule: if atlas.is_ring { PlacementRule::Ring } else { PlacementRule::Balanced }.into(),
            floor: atlas.floor,
            nodes: atlas.hosts.iter().map(share).collect(),
            handoffs: atlas.shifts.iter().map(handoff).collect(),
            ended: atlas.ended.iter().map(handoff).collect(),
            under_replicated: short.map(|plot| plot.shard).collect(),
            is_spreading: atlas.shifts.iter().any(is_spread)
                || super::balancer::spreading(atlas, sight).is_some_and(|next| {
                    let is_clear = |node| atlas.host(node).is_some_and(|host| host.blocked.is_none());
                    next.movers().all(is_clear) && atlas.obstacle(&next, |node| sight.is_live(node)).is_none()
                }),
            last_handoff: atlas.last_shift,
        }
    }

    /// How the handoff `id` has ended. `None` while it runs.
    pub fn outcome_of(&self, id: u64) -> Option<Result<()>> {
        if id > self.last_handoff || self.handoffs.iter().any(|handoff| handoff.id == id) {
            return None;
        }
        Some(match self.ended.iter().find(|ended| ended.id == id).map(|ended| ended.obstacle) {
            Some(None) => Ok(()),
            Some(Some(obstacle)) => Err(failure(format_args!("handoff {id} was undone"), obstacle)),
            None => Err(Error::new(
                ErrorKind::Io,
                format_args!("handoff {id} has ended, and how is no longer known"),
            )),
        })
    }

    /// How the drain of `node` has ended, or what holds it up. `None` while it gets on.
    pub fn outcome_of_drain(&self, node: NodeId) -> Option<Result<()>> {
        let Some(share) = self.nodes.iter().find(|share| share.id == node) else { return Some(Ok(())) };
        match (share.state(), share.blocked) {
            (NodeState::Left, _) => Some(Ok(())),
            (NodeState::Leaving, obstacle) => Some(Err(failure(
                format_args!("the drain of node {node} goes on by itself when it can"),
                obstacle?,
            ))),
            (_, obstacle) => {
                let obstacle = obstacle.unwrap_or(Reason::Cancelled.into());
                Some(Err(failure(format_args!("node {node} stays"), obstacle)))
            }
        }
    }
}

fn state_of(atlas: &Atlas, host: &Host) -> NodeState {
    match host {
        _ if atlas.has_left(host.id) => NodeState::Left,
        Host { is_leaving: true, .. } => NodeState::Leaving,
        Host { ring: None, .. } if atlas.is_ring => NodeState::Joining,
        _ if atlas.is_shifting(host.id) => NodeState::Moving,
        _ => NodeState::Active,
    }
}

fn failure(what: fmt::Arguments, obstacle: Obstacle) -> Error {
    let message = format_args!("{what}: {obstacle}");
    match obstacle.reason() {
        Reason::Cancelled => Error::new(ErrorKind::Cancelled, message),
        Reason::DigestMismatch => Error::new(ErrorKind::Corrupt, message),
        _ => refused(message),
    }
}
