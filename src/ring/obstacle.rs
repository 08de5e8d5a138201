//! Why a handoff did not start, or did not end.

use std::fmt;

use crate::ShardId;

/// The kind of an [`Obstacle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[non_exhaustive]
pub enum Reason {
    /// Another handoff, a split or a merge has some of the range.
    Busy = 0,
    /// A shard would fall below the floor.
    NoHolder = 1,
    /// Too few of a shard's holders are live to vouch for it.
    HoldersDown = 2,
    /// The replicas differ.
    DigestMismatch = 3,
    /// The range does not fit.
    NoCapacity = 4,
    /// It made no progress, or took too long.
    Timeout = 5,
    /// An operator has cancelled it.
    Cancelled = 6,
    /// It cannot be given up any more, and waits for a shard's quorum.
    Stalled = 7,
}

impl Reason {
    /// Such as `no-holder`.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Busy => ("busy", "another handoff or a job has that range or that node"),
            Self::NoHolder => ("no-holder", "too few replicas would be left; add a node"),
            Self::HoldersDown => ("holders-down", "too few replicas are live; bring those nodes back"),
            Self::DigestMismatch => ("digest-mismatch", "too few replicas agree; run `verify`"),
            Self::NoCapacity => ("no-capacity", "there is no room for it; add a node or a disk"),
            Self::Timeout => ("timeout", "it made no progress, or took too long"),
            Self::Cancelled => ("cancelled", "it was cancelled"),
            Self::Stalled => ("stalled", "it waits for a shard's quorum"),
        }
    }
}

/// What keeps a node from gaining or shedding a range.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct Obstacle {
    #[prost(enumeration = "Reason", tag = "1")]
    reason: i32,
    /// The first shard that it concerns, if it concerns one.
    #[prost(uint64, optional, tag = "2")]
    pub shard: Option<ShardId>,
    /// How many replicas would do.
    #[prost(uint32, tag = "3")]
    pub have: u32,
    /// How many it takes, or 0 if it is no matter of numbers.
    #[prost(uint32, tag = "4")]
    pub need: u32,
}

impl From<Reason> for Obstacle {
    fn from(reason: Reason) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }
}

impl Obstacle {
    pub(super) fn short_of(reason: Reason, shard: Option<ShardId>, (have, need): (usize, usize)) -> Self {
        Self { reason: reason.into(), shard, have: have as u32, need: need as u32 }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, meaning) = self.reason().words();
        f.write_str(name)?;
        self.shard.map(|shard| write!(f, " on shard {shard}")).transpose()?;
        if self.need > 0 {
            write!(f, " (have {}, need {})", self.have, self.need)?;
        }
        write!(f, ": {meaning}")
    }
}
