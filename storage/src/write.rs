//! A request to change one record, and what came of it.

use bytes::{Bytes, BytesMut};

use crate::error::{Error, Result};
use crate::key::{AsKey, StoredKey};
use crate::record::Stamp;

/// The longest value.
pub const VALUE_BYTES_MAX: usize = 64 << 20;
/// The most key and value bytes in one atomic batch.
pub const ATOMIC_BYTES_MAX: usize = 128 << 20;

/// What must hold of a record for a write to go ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// There is no such record.
    Absent,
    /// The record has this version.
    Version(u64),
}

impl Condition {
    pub(crate) fn holds(self, current: Option<u64>) -> bool {
        match self {
            Self::Absent => current.is_none(),
            Self::Version(version) => current == Some(version),
        }
    }
}

/// What a write did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The put stored the record with this version.
    Stored(u64),
    /// The delete removed the record.
    Deleted,
    /// The delete found no record.
    Absent,
    /// The condition failed, and nothing changed. The record has this version, if it exists.
    Conflict(Option<u64>),
}

impl Outcome {
    /// What came of a delete of several records, of which `other` tells of some.
    #[doc(hidden)]
    pub fn with(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |outcome| match outcome {
            Self::Absent => 0,
            Self::Conflict(None) => 1,
            Self::Conflict(Some(_)) => 2,
            Self::Stored(_) | Self::Deleted => 3,
        })
    }
}

/// An [`Outcome`], and the stamp of the record if that was stored.
pub type Receipt = (Outcome, Option<Stamp>);

/// A put or a delete, for a bulk write or an atomic batch.
#[derive(Clone, Debug)]
pub struct Write {
    /// The stored key, and then the value.
    pub(crate) stored: Bytes,
    pub(crate) key_bytes: u32,
    /// A copy, so that routing need not fetch `stored` from memory.
    hash: u32,
    pub(crate) is_put: bool,
    is_packed: bool,
    pub(crate) condition: Option<Condition>,
    bytes: usize,
    /// Input past a limit is not copied. The call that gets this write reports it.
    refusal: Option<Box<str>>,
}

impl Write {
    /// Stores `value` under `key`.
    pub fn put(key: impl AsKey, value: impl AsRef<[u8]>) -> Self {
        Self::new(key, Some(value.as_ref()))
    }

    /// Removes the record under `key`.
    pub fn delete(key: impl AsKey) -> Self {
        Self::new(key, None)
    }

    /// Makes the write depend on `condition`.
    pub fn only_if(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }

    fn new(key: impl AsKey, value: Option<&[u8]>) -> Self {
        let (key, value_bytes) = (key.as_key(), value.unwrap_or_default());
        let bytes = key.key.len() + key.partition_key.unwrap_or_default().len() + value_bytes.len();
        let refusal = match (key.check(), value_bytes.len()) {
            (Err(error), _) => Some(error.to_string().into()),
            (_, ..=VALUE_BYTES_MAX) => None,
            (_, bytes) => {
                Some(format!("a value takes at most 64 MiB, and this one has {bytes} bytes").into())
            }
        };
        let mut stored = if refusal.is_none() { key.encode(value_bytes.len()) } else { Vec::new() };
        let (key_bytes, hash) = (stored.len() as u32, StoredKey(&stored).hash());
        if refusal.is_none() {
            stored.extend_from_slice(value_bytes);
        }
        let (stored, is_put) = (stored.into(), value.is_some());
        Self { stored, key_bytes, hash, is_put, is_packed: false, condition: None, bytes, refusal }
    }

    /// Refuses a write whose key or value is too long.
    pub fn check(&self) -> Result<()> {
        self.refusal.as_deref().map_or(Ok(()), |refusal| Err(Error::Invalid(refusal.into())))
    }

    /// Refuses writes that cannot form one atomic batch.
    pub fn check_atomic(writes: &[Self]) -> Result<()> {
        writes.iter().try_for_each(Self::check)?;
        if writes.iter().map(Self::bytes).sum::<usize>() > ATOMIC_BYTES_MAX {
            return Err(Error::Invalid("an atomic batch takes at most 128 MiB".into()));
        }
        let partition_key = |index: usize| writes[index].stored_key().decode()?.1;
        let shares = |index| partition_key(index).is_some_and(|own| Some(own) == partition_key(0));
        if !(1..writes.len()).all(shares) {
            return Err(Error::Invalid("the writes of an atomic batch must share one partition key".into()));
        }
        Ok(())
    }

    /// The routing hash of its record.
    pub fn hash(&self) -> u32 {
        self.hash
    }

    /// What a put stores. `None` for a delete.
    pub fn value(&self) -> Option<Bytes> {
        self.is_put.then(|| self.stored.slice(self.key_bytes as usize..))
    }

    /// What it depends on.
    pub fn condition(&self) -> Option<Condition> {
        self.condition
    }

    /// The stored key of its record.
    pub fn stored_key(&self) -> StoredKey<'_> {
        StoredKey(&self.stored[..self.key_bytes as usize])
    }

    /// The bytes of its key, partition key and value.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Collects many small writes, and moves those with near hashes next to each other in memory. A shard
/// then reads its part in order, where an allocation for each would miss the processor's cache.
pub fn pack(writes: impl IntoIterator<Item = Write>) -> Vec<Write> {
    const LOOSE_WRITES: usize = 64;
    const WRITE_BYTES_MAX: usize = 1 << 10;
    const BLOCK_BYTES_MAX: usize = 16 << 10;
    const LANE_BITS: u32 = 4;

    let mut lanes: [BytesMut; 1 << LANE_BITS] = Default::default();
    let place = |(index, mut write): (usize, Write)| {
        if index >= LOOSE_WRITES && !write.is_packed && write.stored.len() <= WRITE_BYTES_MAX {
            let block = &mut lanes[(write.hash >> (u32::BITS - LANE_BITS)) as usize];
            if block.capacity() < write.stored.len() {
                // Blocks grow with the batch, so that their unused ends stay small beside it.
                *block = BytesMut::with_capacity((4 * index).clamp(write.stored.len(), BLOCK_BYTES_MAX));
            }
            block.extend_from_slice(&write.stored);
            (write.stored, write.is_packed) = (block.split().freeze(), true);
        }
        write
    };
    writes.into_iter().enumerate().map(place).collect()
}
