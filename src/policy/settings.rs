//! What a user sets of the policy.

use std::time::Duration;

use crate::error::invalid;
use crate::{Result, SHARDS_MAX};

/// An empty shard takes some tens of KiB.
const SPLIT_BYTES_MIN: u64 = 64 << 10;

/// When a store splits and merges by itself. By default it never does.
///
/// ```
/// # use shardsplit::{Policy, Store};
/// # let dir = tempfile::tempdir().unwrap();
/// let policy = Policy { split_bytes: Some(1 << 30), ..Policy::default() };
/// let store = Store::builder(dir.path()).policy(policy).open()?;
/// assert_eq!(store.policy()?.merge_threshold(), 256 << 20);
/// # Ok::<(), shardsplit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// A shard splits when its live records take more than this on disk. At least 64 KiB.
    pub split_bytes: Option<u64>,
    /// A shard splits when it has more [keyed](crate::Rates::keyed) requests than this in a second.
    /// Shards that together
    /// have over a quarter of it are not merged.
    pub split_requests: Option<u64>,
    /// Neighbours merge when together they take less than this. It is at most half of `split_bytes`.
    /// `None` means a quarter of that, and 0 means never.
    pub merge_bytes: Option<u64>,
    /// How long a shard must stay past a threshold. A dip starts it again. The default is 30 seconds.
    pub hold: Duration,
    /// How long a new shard, or one whose job has failed, is left alone. The default is 1 minute.
    pub cooldown: Duration,
    /// It merges to no fewer shards. The default is 1.
    pub shards_min: usize,
    /// It splits to no more shards. The default is 256.
    pub shards_max: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            split_bytes: None,
            split_requests: None,
            merge_bytes: None,
            hold: Duration::from_secs(30),
            cooldown: Duration::from_mins(1),
            shards_min: 1,
            shards_max: 256,
        }
    }
}

impl Policy {
    /// Whether it has any threshold.
    pub fn is_on(&self) -> bool {
        self.split_bytes.is_some() || self.split_requests.is_some() || self.merge_threshold() > 0
    }

    /// `merge_bytes`, or its default.
    pub fn merge_threshold(&self) -> u64 {
        self.merge_bytes.unwrap_or(self.split_bytes.unwrap_or(0) / 4)
    }

    /// Fails as [`Invalid`](crate::ErrorKind::Invalid) if it makes no sense, or could loop.
    pub fn check(&self) -> Result<()> {
        let year = Duration::from_hours(366 * 24);
        let rules = [
            (
                self.split_bytes.is_none_or(|bytes| bytes >= SPLIT_BYTES_MIN),
                "the split size must be at least 64 KiB",
            ),
            (self.split_requests != Some(0), "the split rate must be above zero"),
            (
                self.split_bytes.is_none_or(|bytes| self.merge_threshold() <= bytes / 2),
                "the merge size must be at most half of the split size, or shards would split and merge in a loop",
            ),
            (
                self.split_requests.is_none() || self.merge_threshold() == 0 || !self.cooldown.is_zero(),
                "with a split rate and merges the cooldown must be above zero, or new shards would merge before their rates are known",
            ),
            (self.hold.max(self.cooldown) <= year, "the hold time and the cooldown take at most a year"),
            (
                1 <= self.shards_min && self.shards_min <= self.shards_max && self.shards_max <= SHARDS_MAX,
                "the least and the most shards must be from 1 to 4,096, in that order",
            ),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(invalid(rule)))
    }
}

/// A [`Policy`] in the catalog.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct PolicyRecord {
    #[prost(uint64, optional, tag = "1")]
    split_bytes: Option<u64>,
    #[prost(uint64, optional, tag = "2")]
    split_requests: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    merge_bytes: Option<u64>,
    #[prost(uint64, tag = "4")]
    hold_ns: u64,
    #[prost(uint64, tag = "5")]
    cooldown_ns: u64,
    #[prost(uint32, tag = "6")]
    shards_min: u32,
    #[prost(uint32, tag = "7")]
    shards_max: u32,
}

impl From<Policy> for PolicyRecord {
    fn from(policy: Policy) -> Self {
        Self {
            split_bytes: policy.split_bytes,
            split_requests: policy.split_requests,
            merge_bytes: policy.merge_bytes,
            hold_ns: policy.hold.as_nanos() as u64,
            cooldown_ns: policy.cooldown.as_nanos() as u64,
            shards_min: policy.shards_min as u32,
            shards_max: policy.shards_max as u32,
        }
    }
}

impl From<PolicyRecord> for Policy {
    fn from(record: PolicyRecord) -> Self {
        Self {
            split_bytes: record.split_bytes,
            split_requests: record.split_requests,
            merge_bytes: record.merge_bytes,
            hold: Duration::from_nanos(record.hold_ns),
            cooldown: Duration::from_nanos(record.cooldown_ns),
            shards_min: record.shards_min as usize,
            shards_max: record.shards_max as usize,
        }
    }
}
