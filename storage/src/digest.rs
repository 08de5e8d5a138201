//! A fingerprint of records that does not depend on how they are spread over shards.

use std::iter::Sum;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::cursor::Cursor;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::record::Stamp;

/// Sums over a set of records. The digests of disjoint sets add up to that of their union.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    /// How many there are.
    pub records: u64,
    /// The bytes of their keys, partition keys and values.
    pub bytes: u64,
    /// Covers keys, partition keys and values.
    pub contents: u128,
    /// Covers versions, modification counts and timestamps.
    pub stamps: u128,
}

impl Digest {
    /// Adds the record that `cursor` is at, after checking that it is well formed and that its
    /// database owns it. False at the end.
    pub fn add(&mut self, cursor: &Cursor) -> Result<bool> {
        let Some((stored_key, stored)) = cursor.entry() else { return cursor.status().map(|()| false) };
        let db = cursor.db();
        let parts = stored_key.decode().zip(Stamp::split_from(stored));
        let ((key, partition_key), (_, value)) = parts.ok_or_else(|| db.malformed(stored_key.0))?;
        let hash = Key { key: &key, partition_key: partition_key.as_deref() }.hash();
        if hash != stored_key.hash() || !db.hashes().contains(hash) {
            let what =
                format!("it holds \"{}\", whose hash {hash} is not in {}", key.escape_ascii(), db.hashes());
            return Err(Error::damaged(db.path(), what));
        }
        let (seed, stamp) = (xxh3_64(stored_key.0), &stored[..stored.len() - value.len()]);
        *self = self.plus(Self {
            records: 1,
            bytes: (key.len() + partition_key.map_or(0, |partition_key| partition_key.len()) + value.len())
                as u64,
            contents: xxh3_128_with_seed(value, seed),
            stamps: xxh3_128_with_seed(stamp, seed),
        });
        Ok(true)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            records: self.records + other.records,
            bytes: self.bytes + other.bytes,
            contents: self.contents.wrapping_add(other.contents),
            stamps: self.stamps.wrapping_add(other.stamps),
        }
    }
}

impl Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(digests: I) -> Self {
        digests.fold(Self::default(), Self::plus)
    }
}
