//! The hash space that shards divide.

use std::fmt;

/// The low 32 bits of XXH3-64 with seed 0.
pub fn routing_hash(bytes: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(bytes) as u32
}

/// An inclusive range of routing hashes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct HashRange {
    /// The lowest hash in the range.
    #[prost(uint32, tag = "1")]
    pub min: u32,
    /// The highest hash in the range.
    #[prost(uint32, tag = "2")]
    pub max: u32,
}

impl HashRange {
    /// One hash.
    pub const fn only(hash: u32) -> Self {
        Self { min: hash, max: hash }
    }

    /// Every hash.
    pub const ALL: Self = Self { min: 0, max: u32::MAX };

    /// Whether `hash` lies in the range.
    #[inline]
    pub fn contains(self, hash: u32) -> bool {
        self.min <= hash && hash <= self.max
    }

    /// The hashes in both ranges, if there are any.
    pub fn intersection(self, other: Self) -> Option<Self> {
        let (min, max) = (self.min.max(other.min), self.max.min(other.max));
        (min <= max).then_some(Self { min, max })
    }

    /// Whether the ranges share a hash.
    pub fn overlaps(self, other: Self) -> bool {
        self.min <= other.max && other.min <= self.max
    }

    /// How many hashes it holds.
    pub fn width(self) -> u64 {
        (u64::from(self.max) + 1).saturating_sub(self.min.into())
    }

    /// The ranges that end at each of `points`, and the rest, unless one of them would be empty.
    pub fn split_at(self, points: &[u32]) -> Option<Vec<Self>> {
        let mins = [Some(self.min)].into_iter().chain(points.iter().map(|point| point.checked_add(1)));
        let parts =
            mins.zip(points.iter().chain([&self.max])).map(|(min, &max)| Some(Self { min: min?, max }));
        parts.collect::<Option<Vec<_>>>().filter(|parts| self.is_tiled_by(parts.iter().copied()))
    }

    /// Divides the range into `parts` of nearly one width. There must be a hash for each.
    pub fn divide(self, parts: u32) -> impl Iterator<Item = Self> {
        let start =
            move |part: u32| u64::from(self.min) + (self.width() * u64::from(part)).div_ceil(parts.into());
        (0..parts).map(move |part| Self { min: start(part) as u32, max: (start(part + 1) - 1) as u32 })
    }

    /// Whether `parts`, in this order, hold each of its hashes exactly once.
    pub fn is_tiled_by(self, parts: impl IntoIterator<Item = Self>) -> bool {
        let end = parts.into_iter().try_fold(u64::from(self.min), |next, part| {
            (u64::from(part.min) == next && part.min <= part.max).then_some(u64::from(part.max) + 1)
        });
        end == Some(u64::from(self.max) + 1)
    }
}

impl fmt::Display for HashRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}, {}]", self.min, self.max)
    }
}
