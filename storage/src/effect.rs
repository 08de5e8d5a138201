//! What the log holds: effects, with every condition judged and every version assigned. Any shard
//! can apply them, after dropping those outside its hash range.

use bytes::Bytes;

use crate::hash::HashRange;
use crate::key::StoredKey;
use crate::range::KeyRange;
use crate::record::Stamp;

/// Effects that are logged and applied together.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Batch {
    /// In order.
    #[prost(message, repeated, tag = "1")]
    pub effects: Vec<Effect>,
    /// The shard's version counter after them.
    #[prost(uint64, tag = "2")]
    pub next_version: u64,
    /// What a replicated shard remembers of the requests behind them. Storage does not read it.
    #[prost(bytes = "bytes", tag = "3")]
    pub answers: Bytes,
}

/// One effect as it is logged. [`Effect::change`] says what it does.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Effect {
    /// A stored key; for a range delete, the user's first key.
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) value: Bytes,
    /// Set for a put.
    #[prost(message, optional, tag = "3")]
    pub(crate) stamp: Option<Stamp>,
    /// Set for a range delete.
    #[prost(message, optional, tag = "4")]
    pub(crate) hashes: Option<HashRange>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub(crate) end: Option<Vec<u8>>,
}

/// What an effect does.
pub enum Change<'a> {
    /// Stores a record with this stamp and value.
    Put(StoredKey<'a>, Stamp, &'a [u8]),
    /// Removes a record that exists.
    Delete(StoredKey<'a>),
    /// Removes the records that lie in both ranges.
    DeleteRange(KeyRange, HashRange),
}

impl Effect {
    pub(crate) fn puts_in_a_partition(&self) -> bool {
        self.stamp.is_some() && !matches!(StoredKey(&self.key).decode(), Some((_, None)))
    }

    /// What it does.
    pub fn change(&self) -> Change<'_> {
        match (self.stamp, self.hashes) {
            (Some(stamp), _) => Change::Put(StoredKey(&self.key), stamp, &self.value),
            (None, None) => Change::Delete(StoredKey(&self.key)),
            (None, Some(hashes)) => {
                Change::DeleteRange(KeyRange { start: self.key.to_vec(), end: self.end.clone() }, hashes)
            }
        }
    }
}
