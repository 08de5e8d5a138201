//! A record, and the bytes of its value in RocksDB: four varints, then the user's value.

use std::time::{Duration, SystemTime};

use integer_encoding::VarInt;

use crate::key::{Key, StoredKey};

/// A stored record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Its key.
    pub key: Vec<u8>,
    /// Its partition key, if it has one.
    pub partition_key: Option<Vec<u8>>,
    /// Its value.
    pub value: Vec<u8>,
    /// Rises with each write of this record and never repeats, even after a delete.
    pub version: u64,
    /// How often it has been overwritten since it was created.
    pub modifications: u64,
    /// When it was created, to the millisecond.
    pub created_at: SystemTime,
    /// When it was last written, to the millisecond.
    pub modified_at: SystemTime,
}

impl Record {
    /// What identifies it, to pass to a read or a write.
    pub fn id(&self) -> Key<'_> {
        Key { key: &self.key, partition_key: self.partition_key.as_deref() }
    }

    /// The bytes of its key, partition key and value.
    pub fn bytes(&self) -> usize {
        self.key.len() + self.partition_key.as_ref().map_or(0, Vec::len) + self.value.len()
    }

    /// Its version, count and times, as they are stored.
    pub fn stamp(&self) -> Stamp {
        let (created_ms, modified_ms) = (unix_ms(self.created_at), unix_ms(self.modified_at));
        let age_ms = modified_ms.saturating_sub(created_ms);
        Stamp { version: self.version, modifications: self.modifications, created_ms, age_ms }
    }

    /// Assembles a record, unless `key` is not a stored key.
    #[inline]
    pub fn new(key: StoredKey, stamp: Stamp, value: &[u8]) -> Option<Self> {
        let (key, partition_key) = key.decode()?;
        Self::from_parts(key.into_owned(), partition_key.map(Vec::from), stamp, value.to_vec())
    }

    /// Assembles a record, unless its times are out of range.
    #[inline]
    pub fn from_parts(
        key: Vec<u8>,
        partition_key: Option<Vec<u8>>,
        stamp: Stamp,
        value: Vec<u8>,
    ) -> Option<Self> {
        let time = |ms| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(ms));
        Some(Self {
            key,
            partition_key,
            value,
            version: stamp.version,
            modifications: stamp.modifications,
            created_at: time(stamp.created_ms)?,
            modified_at: time(stamp.created_ms.checked_add(stamp.age_ms)?)?,
        })
    }
}

pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// What the store keeps about a record beside its value.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Stamp {
    /// See [`Record::version`].
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// See [`Record::modifications`].
    #[prost(uint64, tag = "2")]
    pub modifications: u64,
    /// Since the Unix epoch.
    #[prost(uint64, tag = "3")]
    pub created_ms: u64,
    /// From its creation to its last write.
    #[prost(uint64, tag = "4")]
    pub age_ms: u64,
}

impl Stamp {
    /// When it was last written, since the Unix epoch.
    pub fn modified_ms(self) -> u64 {
        self.created_ms.saturating_add(self.age_ms)
    }

    /// Orders the records of one key by their last writes. Versions alone would not do, since those
    /// from before a merge have different counters.
    pub fn recency(self) -> impl Ord {
        (self.modified_ms(), self.version)
    }

    /// The stamp of a write at `now_ms` over the record that had `previous`.
    pub(crate) fn following(previous: Option<Self>, version: u64, now_ms: u64) -> Self {
        match previous {
            None => Self { version, modifications: 0, created_ms: now_ms, age_ms: 0 },
            Some(Self { modifications, created_ms, age_ms, .. }) => {
                let age_ms = now_ms.saturating_sub(created_ms).max(age_ms);
                Self { version, modifications: modifications + 1, created_ms, age_ms }
            }
        }
    }

    /// Replaces `out` with the stored form of `value`.
    pub(crate) fn encode_with(self, value: &[u8], out: &mut Vec<u8>) {
        out.clear();
        for field in [self.version, self.modifications, self.created_ms, self.age_ms] {
            let mut varint = [0; 10];
            let bytes = field.encode_var(&mut varint);
            out.extend_from_slice(&varint[..bytes]);
        }
        out.extend_from_slice(value);
    }

    /// The stamp and the user's value, unless `stored` is not a stored value.
    #[inline]
    pub(crate) fn split_from(mut stored: &[u8]) -> Option<(Self, &[u8])> {
        let mut field = || {
            let (field, bytes) = u64::decode_var(stored)?;
            stored = &stored[bytes..];
            Some(field)
        };
        let stamp =
            Self { version: field()?, modifications: field()?, created_ms: field()?, age_ms: field()? };
        Some((stamp, stored))
    }
}
