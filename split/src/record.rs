//! What is stored about a job: its record in the catalog, and its fence in the log.

use shardsplit_storage::{HashRange, Levels, Span};

use crate::host::ShardId;

/// No stored counter gets near this, so none overflows.
pub const COUNTER_MAX: u64 = 1 << 62;

/// A source or a target.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Part {
    /// The shard.
    #[prost(uint64, tag = "1")]
    pub id: ShardId,
    /// Its hashes.
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
}

/// How a split makes its children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// It copies the records, so the children are clean from the start. It needs room for them.
    #[default]
    Copy,
    /// The children share the parent's files, which takes milliseconds and almost no space. They
    /// drop each other's records afterwards, in the background.
    Link,
}

/// The table files that a linked child starts with.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Inheritance {
    /// Their numbers are below this, and those of all later ones are not.
    #[prost(uint64, tag = "1")]
    pub tables_below: u64,
    /// Their size.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
}

impl Inheritance {
    /// Whether those of many shards add up without overflow.
    pub fn is_sound(&self) -> bool {
        self.bytes < 1 << 50
    }

    /// All of `levels`.
    pub fn of(levels: &Levels) -> Self {
        Self {
            tables_below: levels.next_number(),
            bytes: levels.tables.iter().map(|table| table.bytes).sum(),
        }
    }
}

/// An unfinished job. Its sources and its targets cover the same hashes, each in order.
#[derive(Clone, PartialEq, prost::Message)]
pub struct JobRecord {
    /// Never reused.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The parents.
    #[prost(message, repeated, tag = "2")]
    pub sources: Vec<Part>,
    /// The children.
    #[prost(message, repeated, tag = "3")]
    pub targets: Vec<Part>,
    /// Whether to compare digests before the fence.
    #[prost(bool, tag = "4")]
    pub verify: bool,
    /// The most table bytes to copy in a second.
    #[prost(uint64, optional, tag = "5")]
    pub bytes_per_second_max: Option<u64>,
    #[prost(message, optional, tag = "6")]
    pub(crate) checkpoint: Option<Checkpoint>,
    #[prost(bool, tag = "7")]
    pub(crate) links: bool,
    /// A replica has made its children's logs, so one that does not open is damaged, not half made.
    #[prost(bool, tag = "8")]
    pub(crate) has_logs: bool,
}

impl JobRecord {
    /// A job that has copied nothing.
    pub fn new(id: u64, sources: Vec<Part>, targets: Vec<Part>, strategy: Strategy) -> Self {
        Self { id, sources, targets, links: strategy == Strategy::Link, ..Self::default() }
    }

    /// How it makes its targets.
    pub fn strategy(&self) -> Strategy {
        if self.links { Strategy::Link } else { Strategy::Copy }
    }

    /// What each target inherits, once a job has linked them.
    pub fn inheritance(&self) -> Option<Inheritance> {
        self.checkpoint.as_ref()?.inheritance
    }

    /// Whether it is one that the engine could have written.
    pub fn is_sound(&self) -> bool {
        let (Some(first), Some(last)) = (self.sources.first(), self.sources.last()) else { return false };
        let (hashes, all) = (HashRange { min: first.hashes.min, max: last.hashes.max }, Span::all());
        let checkpoint_is_sound = |checkpoint: &Checkpoint| {
            let bounds = || checkpoint.copied.iter().flat_map(|span| [&span.start, &span.end]);
            checkpoint.tails.len() == self.sources.len()
                && checkpoint.inheritance.is_some() == self.links
                && bounds().is_sorted_by(|one, next| one < next)
                && bounds().all(|bound| (&all.start..=&all.end).contains(&bound))
                && checkpoint.mark.max(checkpoint.copied_bytes) < COUNTER_MAX
                && checkpoint.inheritance.is_none_or(|tables| tables.is_sound())
        };
        [&self.sources, &self.targets]
            .iter()
            .all(|parts| hashes.is_tiled_by(parts.iter().map(|part| part.hashes)))
            && (self.sources.len() == 1 && self.targets.len() > 1 || !self.links)
            && self.bytes_per_second_max != Some(0)
            && self.checkpoint.iter().all(checkpoint_is_sound)
    }
}

/// Within `copied`, replaying each source's log from its tail makes the flushed targets right.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Checkpoint {
    /// Each target was flushed with this mark, or a later one.
    #[prost(uint64, tag = "1")]
    pub mark: u64,
    #[prost(message, repeated, tag = "2")]
    pub copied: Vec<Span>,
    #[prost(uint64, repeated, tag = "3")]
    pub tails: Vec<u64>,
    #[prost(uint64, tag = "4")]
    pub copied_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub total_bytes: u64,
    #[prost(message, optional, tag = "6")]
    pub inheritance: Option<Inheritance>,
}

/// The payload of a job's commit point: the last entry of its last source's log.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Fence {
    #[prost(uint64, tag = "1")]
    pub job: u64,
    #[prost(uint64, tag = "2")]
    pub next_version: u64,
    /// For each source, the offset after its last write.
    #[prost(uint64, repeated, tag = "3")]
    pub ends: Vec<u64>,
}
