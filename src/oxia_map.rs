//! The shard map that Oxia's clients are shown.
//!
//! Those clients follow a split, but not a merge: Go and Rust then subscribe once for each parent, and
//! Java keeps the offset of one parent only. So while they hold a lease on the map, a merge leaves it
//! unchanged, and a split only adds boundaries. Each entry then lies within one shard at every instant
//! since it was listed, and one log offset is a position in its events.

use std::collections::HashSet;

use prost::Message;

use crate::error::refused;
use crate::{HashRange, Part, Result, SHARDS_MAX, ShardId};

/// An entry that a shard's lower or upper boundary has cut has that shard's id, with one of these bits.
const FIRST_ENTRY_BIT: ShardId = 1 << 48;
const LAST_ENTRY_BIT: ShardId = 1 << 49;

/// The shard whose creation has added the entry `entry_id`.
#[cfg(feature = "cluster")]
pub(crate) fn to_shard_id(entry_id: ShardId) -> ShardId {
    entry_id & !(FIRST_ENTRY_BIT | LAST_ENTRY_BIT)
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct OxiaMap {
    /// In hash order. Empty unless the map is leased.
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Part>,
    /// Servers measure the age of the lease by how long this stays the same, so no wall clock is trusted.
    #[prost(uint64, tag = "2")]
    pub renewal_count: u64,
    /// The duration of the lease, as of the last renewal. All nodes use this one value.
    #[prost(uint64, tag = "3")]
    pub timeout_ms: u64,
}

impl OxiaMap {
    pub fn is_leased(&self) -> bool {
        !self.entries.is_empty()
    }

    pub fn is_sound(&self) -> bool {
        !self.is_leased() || HashRange::ALL.is_tiled_by(self.entries.iter().map(|entry| entry.hashes))
    }

    /// The entries that cover `shards`. A shard that has no boundary of the map inside it is its own
    /// entry. An entry id always denotes the same hashes.
    pub fn list_entries(&self, shards: impl IntoIterator<Item = Part>) -> Vec<Part> {
        let mut entries = Vec::new();
        for shard in shards {
            let first = self.entries.partition_point(|entry| entry.hashes.max < shard.hashes.min);
            let end = self.entries.partition_point(|entry| entry.hashes.min <= shard.hashes.max);
            if end - first <= 1 {
                entries.push(shard);
                continue;
            }
            entries.extend(self.entries[first..end].iter().map(|&entry| match entry.hashes {
                HashRange { min, max } if min < shard.hashes.min => {
                    Part { id: shard.id | FIRST_ENTRY_BIT, hashes: HashRange { max, ..shard.hashes } }
                }
                HashRange { min, max } if max > shard.hashes.max => {
                    Part { id: shard.id | LAST_ENTRY_BIT, hashes: HashRange { min, ..shard.hashes } }
                }
                _ => entry,
            }));
        }
        entries
    }

    /// Adds the boundaries of `shards`, which cover all hashes, if the map is leased.
    pub fn add_boundaries(&mut self, shards: impl IntoIterator<Item = Part>) {
        if self.is_leased() {
            self.entries = self.list_entries(shards);
        }
    }

    /// The last hash of each entry, ascending. A split at one of these does not grow the map.
    pub fn list_boundaries(&self) -> Vec<u32> {
        self.entries.iter().map(|entry| entry.hashes.max).collect()
    }

    /// Refuses a job if its `children`, with the `planned` children of other jobs, would grow the map
    /// beyond `SHARDS_MAX` entries.
    pub fn check_capacity(
        &self,
        planned: impl Iterator<Item = HashRange>,
        children: &[HashRange],
    ) -> Result<()> {
        let mut boundaries: HashSet<_> = self.list_boundaries().into_iter().collect();
        boundaries.extend(planned.map(|hashes| hashes.max));
        let count_before = boundaries.len();
        boundaries.extend(children.iter().map(|hashes| hashes.max));
        if self.is_leased() && boundaries.len() > count_before.max(SHARDS_MAX) {
            return Err(refused(format!(
                "the shard map of Oxia's clients would have {} entries, and the limit is {SHARDS_MAX}; split \
                 at a boundary that it has, or disconnect those clients until it is reset",
                boundaries.len()
            )));
        }
        Ok(())
    }
}

#[cfg(feature = "cluster")]
impl OxiaMap {
    /// The id of the shard that the entry `entry_id` was named after.
    pub fn to_shard_id(entry_id: ShardId) -> ShardId {
        entry_id & !(FIRST_ENTRY_BIT | LAST_ENTRY_BIT)
    }

    /// Starts or extends the lease. `shards` cover all hashes.
    pub fn renew_lease(&mut self, shards: impl IntoIterator<Item = Part>, timeout_ms: u64) {
        self.entries = self.list_entries(shards);
        self.renewal_count = self.renewal_count.wrapping_add(1);
        self.timeout_ms = timeout_ms;
    }

    /// Ends the lease, unless it has been renewed since `renewal_count` was read.
    pub fn expire_lease(&mut self, renewal_count: u64) {
        if self.renewal_count == renewal_count {
            self.entries.clear();
        }
    }
}

#[cfg(all(test, feature = "cluster"))]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn number_shards(ranges: impl IntoIterator<Item = HashRange>, first_id: ShardId) -> Vec<Part> {
        ranges.into_iter().zip(first_id..).map(|(hashes, id)| Part { id, hashes }).collect()
    }

    #[test]
    fn random_jobs_only_refine_map_and_never_reuse_id() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut shards) = (OxiaMap::default(), number_shards([HashRange::ALL], 0));
        let mut hashes_by_id = HashMap::new();
        map.renew_lease(shards.clone(), 1);
        for job in 1..300 {
            let first = rng.usize(..shards.len());
            let last = rng.usize(first..shards.len());
            let hashes = HashRange { min: shards[first].hashes.min, max: shards[last].hashes.max };
            let child_count = rng.u64(1..=hashes.width().min(5)) as u32;
            shards.splice(first..=last, number_shards(hashes.divide(child_count), 10 * job));

            let mut expected: HashSet<_> = map.list_boundaries().into_iter().collect();
            expected.extend(shards.iter().map(|shard| shard.hashes.max));
            map.add_boundaries(shards.clone());
            assert!(map.is_sound());
            assert_eq!(HashSet::from_iter(map.list_boundaries()), expected);
            assert_eq!(map.list_entries(shards.clone()), map.entries);
            for entry in &map.entries {
                assert_eq!(*hashes_by_id.entry(entry.id).or_insert(entry.hashes), entry.hashes);
            }
        }
    }

    #[test]
    fn full_map_refuses_only_new_boundaries() {
        let mut map = OxiaMap::default();
        let [halves, thirds] = [2, 3].map(|count| Vec::from_iter(HashRange::ALL.divide(count)));
        map.renew_lease(number_shards(HashRange::ALL.divide(SHARDS_MAX as u32), 0), 1);
        map.check_capacity(std::iter::empty(), &halves).unwrap();
        let error = map.check_capacity(std::iter::empty(), &thirds).unwrap_err();
        assert!(error.to_string().contains("4098 entries"), "{error}");

        map.expire_lease(map.renewal_count - 1);
        assert!(map.is_leased());
        map.expire_lease(map.renewal_count);
        map.check_capacity(std::iter::empty(), &thirds).unwrap();
    }
}
