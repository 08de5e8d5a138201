//! Sampling the shards for the policy. Their files say little of what is live, so that is
//! surveyed now and then, and in between is taken to grow as the files do.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardsplit_storage::Removals;

use super::Policy;
use super::decide::Sample;
use crate::shard::Shard;
use crate::weights::Weights;
use crate::{Result, ShardId};

const PROBES: u64 = 64;
/// A few removals may have been of large values.
const AGE_MAX: Duration = Duration::from_mins(5);
/// Surveys take at most a twentieth of a core, apart from those that precede a job.
const REST_PER_SURVEY: u32 = 20;

/// When a shard whose survey is out of date gets a new one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    InItsTurn,
    Now,
    /// Now, if it has changed at all.
    BeforeAJob,
}

struct Survey {
    offset: u64,
    removals: Removals,
    stored_bytes: u64,
    /// The least that the shard has stored since, from which its growth counts.
    least_stored_bytes: u64,
    live_bytes: u64,
    live_records: u64,
    /// Kept only for a shard that was over the size threshold.
    weights: Option<Arc<Weights>>,
    taken: Instant,
    next_turn: Instant,
}

#[derive(Default)]
pub(super) struct Gauge {
    surveys: HashMap<ShardId, Survey>,
    /// The dead bytes that a shard's last rewrite left, as when a snapshot keeps them; `None` until
    /// that has ended. The next must have twice as many to free.
    residues: HashMap<ShardId, Option<u64>>,
}

impl Gauge {
    /// Forgets all shards but these.
    pub fn keep(&mut self, shards: &[Arc<Shard>]) {
        let ids: HashSet<_> = shards.iter().map(|shard| shard.origin.id).collect();
        self.surveys.retain(|id, _| ids.contains(id));
        self.residues.retain(|id, _| ids.contains(id));
    }

    #[cfg(feature = "cluster")]
    pub fn forget(&mut self, shard: ShardId) {
        self.surveys.remove(&shard);
    }

    pub fn knows(&self, shard: &Shard) -> bool {
        self.surveys.contains_key(&shard.origin.id)
    }

    pub fn note_reclaim(&mut self, shard: &Shard) {
        self.residues.insert(shard.origin.id, None);
    }

    /// `shard` is one of so many `shards`.
    pub fn sample(
        &mut self,
        policy: &Policy,
        shard: &Shard,
        shards: usize,
        urgency: Urgency,
    ) -> Result<Sample> {
        let (id, split_bytes) = (shard.origin.id, policy.split_bytes.unwrap_or(u64::MAX));
        let (is_clean, mut stored_bytes) = (shard.cleanup().is_none(), shard.db.bytes()?);
        let is_reclaimed = is_clean && self.residues.get(&id) == Some(&None);
        let is_due = |survey: &mut Survey| {
            survey.least_stored_bytes = survey.least_stored_bytes.min(stored_bytes);
            survey.is_due(shard, stored_bytes, split_bytes, urgency)
        };
        if self.surveys.get_mut(&id).is_none_or(is_due) || is_reclaimed {
            let survey = Survey::of(shard, split_bytes, shards)?;
            stored_bytes = survey.stored_bytes;
            self.surveys.insert(id, survey);
        }
        let survey = &self.surveys[&id];
        let (live_bytes, requests_per_second) =
            (survey.live_bytes_at(stored_bytes), shard.traffic.rates().keyed());
        let dead_bytes = stored_bytes - live_bytes;
        let residue =
            self.residues.get_mut(&id).filter(|_| is_clean).map_or(0, |residue| {
                *residue.insert(residue.map_or(dead_bytes, |bytes| bytes.min(dead_bytes)))
            });
        Ok(Sample {
            id,
            live_bytes,
            dead_bytes: if is_clean && dead_bytes > 2 * residue { dead_bytes } else { 0 },
            requests_per_second,
            byte_weights: survey.weights.clone().unwrap_or_default(),
            request_weights: if is_hot(policy, shard) {
                shard.traffic.weights().into()
            } else {
                Arc::default()
            },
            ..Sample::default()
        })
    }
}

pub(super) fn is_hot(policy: &Policy, shard: &Shard) -> bool {
    policy.split_requests.is_some_and(|rate| shard.traffic.rates().keyed() > rate as f64)
}

impl Survey {
    fn of(shard: &Shard, split_bytes: u64, shards: usize) -> Result<Self> {
        let (began, offset, removals) = (Instant::now(), shard.origin.log.committed(), shard.db.removals());
        // Memtables are not compressed, so the shard may be smaller than it looks.
        if shard.db.bytes()? > split_bytes && shard.db.memtable_bytes()? > 0 {
            shard.flush()?;
        }
        let (live, weights) = shard.weigh_records(PROBES)?;
        let stored_bytes = shard.db.bytes()?;
        // Within a survey's error, the files are the better measure.
        let live_bytes = if live.bytes > stored_bytes / 10 * 9 { stored_bytes } else { live.bytes };
        Ok(Self {
            offset,
            removals,
            stored_bytes,
            least_stored_bytes: stored_bytes,
            live_bytes,
            live_records: live.records,
            weights: (live_bytes > split_bytes).then(|| weights.into()),
            taken: began,
            next_turn: Instant::now() + began.elapsed() * REST_PER_SURVEY * shards as u32,
        })
    }

    fn live_bytes_at(&self, stored_bytes: u64) -> u64 {
        (self.live_bytes + stored_bytes.saturating_sub(self.least_stored_bytes)).min(stored_bytes)
    }

    fn is_due(&self, shard: &Shard, stored_bytes: u64, split_bytes: u64, urgency: Urgency) -> bool {
        let (removals, drift) = (shard.db.removals(), self.stored_bytes / 4);
        let outdated = removals.ranges > self.removals.ranges
            || removals.records.abs_diff(self.removals.records) > self.live_records / 8
            || removals != self.removals && self.taken.elapsed() > AGE_MAX
            || self.least_stored_bytes < self.stored_bytes - drift
            || stored_bytes > self.stored_bytes + drift && self.weights.is_some();
        let has_crossed = self.live_bytes_at(stored_bytes) > split_bytes && self.weights.is_none();
        match urgency {
            // Overwrites would have a shard just under the threshold cross it in every round.
            Urgency::InItsTurn
                if has_crossed && stored_bytes > self.least_stored_bytes + split_bytes / 32 =>
            {
                true
            }
            Urgency::InItsTurn => (has_crossed || outdated) && Instant::now() >= self.next_turn,
            Urgency::Now => has_crossed || outdated,
            Urgency::BeforeAJob => has_crossed || outdated || shard.origin.log.committed() != self.offset,
        }
    }
}
