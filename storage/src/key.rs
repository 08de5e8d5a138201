//! A record's identity, and the bytes that stand for it in RocksDB.
//!
//! ```text
//! 01  key  00 01                       hash     no partition key
//! 01  key  00 02  partition key  00 01 hash     with one
//! 02  name                                      the shard's own metadata
//! ```
//!
//! A zero byte inside a key becomes `00 FF`, so stored keys sort by key, then by partition key.
//! Metadata sorts last: it is in every flush, and there it does not make the flushes of ascending
//! keys overlap all older files.

use std::borrow::Cow;

use crate::error::{Error, Result};
use crate::hash::routing_hash;

/// The longest key, and the longest partition key.
pub const KEY_BYTES_MAX: usize = 64 << 10;

pub(crate) const RECORD_PREFIX: u8 = 1;
pub(crate) const METADATA_PREFIX: u8 = 2;
const END: u8 = 1;
const PARTITION_KEY_FOLLOWS: u8 = 2;
const ESCAPED_ZERO: u8 = 0xFF;

/// What identifies a record. The same key under two partition keys names two records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key<'a> {
    /// Records are ordered by this.
    pub key: &'a [u8],
    /// Records with the same partition key are always on one shard.
    pub partition_key: Option<&'a [u8]>,
}

impl<'a> Key<'a> {
    /// A key with no partition key.
    pub fn new(key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: key.as_ref(), partition_key: None }
    }

    /// The same key under `partition_key`.
    pub fn in_partition(self, partition_key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { partition_key: Some(partition_key.as_ref()), ..self }
    }

    /// The routing hash: of the partition key if there is one, even an empty one, else of the key.
    pub fn hash(self) -> u32 {
        routing_hash(self.routed_by())
    }

    /// The bytes that are hashed.
    pub fn routed_by(self) -> &'a [u8] {
        self.partition_key.unwrap_or(self.key)
    }

    /// Refuses a key or partition key that is too long.
    pub fn check(self) -> Result<()> {
        for (name, bytes) in [("key", self.key), ("partition key", self.partition_key.unwrap_or_default())] {
            if bytes.len() > KEY_BYTES_MAX {
                return Err(Error::Invalid(format!(
                    "a {name} takes at most 64 KiB, and this one has {} bytes",
                    bytes.len()
                )));
            }
        }
        Ok(())
    }

    /// The stored key, in a buffer with `spare_bytes` of room after it.
    pub fn encode(self, spare_bytes: usize) -> Vec<u8> {
        let partition_bytes = self.partition_key.map_or(0, |partition_key| partition_key.len() + 2);
        let mut stored = Vec::with_capacity(self.key.len() + partition_bytes + 7 + spare_bytes);
        stored.push(RECORD_PREFIX);
        escape(self.key, &mut stored);
        if let Some(partition_key) = self.partition_key {
            stored.extend([0, PARTITION_KEY_FOLLOWS]);
            escape(partition_key, &mut stored);
        }
        stored.extend([0, END]);
        stored.extend(self.hash().to_be_bytes());
        stored
    }
}

/// A [`Key`], or plain bytes for a key with no partition key.
pub trait AsKey {
    /// Borrows the key.
    fn as_key(&self) -> Key<'_>;
}

impl<T: AsRef<[u8]> + ?Sized> AsKey for T {
    fn as_key(&self) -> Key<'_> {
        Key::new(self)
    }
}

impl AsKey for Key<'_> {
    fn as_key(&self) -> Key<'_> {
        *self
    }
}

/// A key as RocksDB holds it.
#[derive(Clone, Copy)]
pub struct StoredKey<'a>(pub &'a [u8]);

/// A key and its partition key.
type Decoded<'a> = (Cow<'a, [u8]>, Option<Cow<'a, [u8]>>);

impl<'a> StoredKey<'a> {
    /// The routing hash, read from the last four bytes.
    #[inline]
    pub fn hash(self) -> u32 {
        self.0.last_chunk().map_or(0, |hash| u32::from_be_bytes(*hash))
    }

    /// The bytes that were hashed, unless the bytes are not a stored key.
    pub fn routed_by(self) -> Option<Cow<'a, [u8]>> {
        self.decode().map(|(key, partition_key)| partition_key.unwrap_or(key))
    }

    /// The key and the partition key, unless the bytes are not a stored key.
    #[inline]
    pub fn decode(self) -> Option<Decoded<'a>> {
        let (fields, _hash) = self.0.strip_prefix(&[RECORD_PREFIX])?.split_last_chunk::<4>()?;
        match unescape(fields)? {
            (key, END, []) => Some((key, None)),
            (key, PARTITION_KEY_FOLLOWS, rest) => match unescape(rest)? {
                (partition_key, END, []) => Some((key, Some(partition_key))),
                _ => None,
            },
            _ => None,
        }
    }
}

pub(crate) fn escape(bytes: &[u8], out: &mut Vec<u8>) {
    let mut done = 0;
    for zero in memchr::memchr_iter(0, bytes) {
        out.extend_from_slice(&bytes[done..=zero]);
        out.push(ESCAPED_ZERO);
        done = zero + 1;
    }
    out.extend_from_slice(&bytes[done..]);
}

/// One field, the marker that ends it, and what follows.
type Field<'a> = (Cow<'a, [u8]>, u8, &'a [u8]);

#[inline]
fn unescape(mut bytes: &[u8]) -> Option<Field<'_>> {
    let mut unescaped = Vec::new();
    loop {
        let zero = memchr::memchr(0, bytes)?;
        let (marker, rest) = bytes[zero + 1..].split_first()?;
        match *marker {
            ESCAPED_ZERO => unescaped.extend_from_slice(&bytes[..=zero]),
            marker if unescaped.is_empty() => return Some((bytes[..zero].into(), marker, rest)),
            marker => {
                unescaped.extend_from_slice(&bytes[..zero]);
                return Some((unescaped.into(), marker, rest));
            }
        }
        bytes = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::range::KeyRange;

    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop::sample::select(vec![0, 1, 2, 0xFF]), 0..4)
    }

    fn stored((key, partition_key): &(Vec<u8>, Option<Vec<u8>>)) -> Vec<u8> {
        Key { key, partition_key: partition_key.as_deref() }.encode(0)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

        #[test]
        fn stored_keys_keep_identity_and_order(
            a in (bytes(), prop::option::of(bytes())),
            b in (bytes(), prop::option::of(bytes())),
        ) {
            let encoded = stored(&a);
            let (key, partition_key) = StoredKey(&encoded).decode().unwrap();
            prop_assert_eq!(&(key.to_vec(), partition_key.map(Vec::from)), &a);
            prop_assert_eq!(encoded.cmp(&stored(&b)), a.cmp(&b));
        }

        #[test]
        fn ranges_select_by_key(record in (bytes(), prop::option::of(bytes())), from in bytes(), to in bytes()) {
            let selects = |range: KeyRange| range.span().contains(&stored(&record));
            prop_assert_eq!(selects((&from..&to).into()), (&from..&to).contains(&&record.0));
            prop_assert_eq!(selects((&from..=&to).into()), (&from..=&to).contains(&&record.0));
            prop_assert_eq!(selects(KeyRange::after(&from)), record.0 > from);
            prop_assert_eq!(selects(KeyRange::prefix(&from)), record.0.starts_with(&from));
        }
    }

    #[test]
    fn an_empty_partition_key_routes_by_its_own_hash() {
        assert_eq!(Key::new("any").in_partition("").hash(), 953390274);
    }
}
