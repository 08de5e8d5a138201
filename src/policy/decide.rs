//! The policy itself: a pure function of samples and a clock.
//!
//! It cannot loop. A split leaves no child with less than a quarter of the threshold that called
//! for it, so two neighbours from one split have at least half of it between them. They merge only
//! below half of the size threshold, and below a quarter of the rate threshold.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::{Policy, Restraint};
use crate::weights::Weights;
use crate::{CHILDREN_MAX, ShardId};

/// A split aims at children with at most this share of the threshold.
const FILL: f64 = 0.75;
/// Less is not worth a rewrite.
const DEAD_BYTES_MIN: u64 = 256 << 10;

/// One shard at one instant.
#[derive(Clone, Debug, Default)]
pub(super) struct Sample {
    pub id: ShardId,
    pub live_bytes: u64,
    /// What a rewrite would free.
    pub dead_bytes: u64,
    pub requests_per_second: f64,
    /// These two are needed only past their thresholds.
    pub byte_weights: Arc<Weights>,
    pub request_weights: Arc<Weights>,
    /// It is in a paused job.
    pub taken: bool,
    /// A job on it has just been refused.
    pub refused: bool,
    /// It cannot be merged with the shard before it.
    pub is_apart: bool,
}

/// Shards are named by their places among the samples.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Split(usize, Vec<u32>),
    Merge(Range<usize>),
    Reclaim(usize),
}

impl Action {
    pub fn places(&self) -> Range<usize> {
        match self {
            Self::Split(place, _) | Self::Reclaim(place) => *place..place + 1,
            Self::Merge(places) => places.clone(),
        }
    }
}

/// Since when each condition has held of a shard.
#[derive(Clone, Copy, Default)]
struct Watch {
    large: Option<Instant>,
    hot: Option<Instant>,
    small: Option<Instant>,
    wasteful: Option<Instant>,
    /// It was made, or a job on it was tried.
    changed: Option<Instant>,
}

/// What the policy keeps of earlier samples.
#[derive(Default)]
pub(super) struct History(HashMap<ShardId, Watch>);

impl History {
    /// Takes in `samples`, which are of all shards in hash order.
    pub fn observe(&mut self, policy: &Policy, samples: &[Sample], now: Instant) {
        // The shards that the store was opened with are not new.
        let unseen = Watch { changed: (!self.0.is_empty()).then_some(now), ..Watch::default() };
        let watch = |sample: &Sample| {
            let before = self.0.get(&sample.id).copied().unwrap_or(unseen);
            let since = |earlier: Option<Instant>, holds: bool| holds.then_some(earlier.unwrap_or(now));
            let watch = Watch {
                large: since(before.large, policy.size_excess(sample) > 1.0),
                hot: since(before.hot, policy.rate_excess(sample) > 1.0),
                small: since(before.small, policy.is_small(sample.live_bytes, sample.requests_per_second)),
                wasteful: since(before.wasteful, sample.dead_bytes > sample.live_bytes.max(DEAD_BYTES_MIN)),
                ..before
            };
            (sample.id, watch)
        };
        self.0 = samples.iter().map(watch).collect();
    }

    /// Starts the cooldown of a shard.
    pub fn tried(&mut self, shard: ShardId, now: Instant) {
        self.0.entry(shard).or_default().changed = Some(now);
    }

    /// What to do about the `samples` that were last observed. Splits come first, and of them the
    /// shard that is furthest over a threshold.
    pub fn decide(&self, policy: &Policy, samples: &[Sample], now: Instant) -> Option<Action> {
        let held = |since: Option<Instant>| since.is_some_and(|since| now - since >= policy.hold);
        let watch = |sample: &Sample| self.0.get(&sample.id).copied().filter(|_| !sample.taken);
        let rested = |sample: &Sample| {
            watch(sample).filter(|watch| {
                !sample.refused && watch.changed.is_none_or(|then| now - then >= policy.cooldown)
            })
        };

        let mut excesses = Vec::new();
        for (place, sample) in samples.iter().enumerate() {
            let Some(watch) = rested(sample) else { continue };
            excesses
                .extend(held(watch.large).then(|| (policy.size_excess(sample), &sample.byte_weights, place)));
            excesses.extend(
                held(watch.hot).then(|| (policy.rate_excess(sample), &sample.request_weights, place)),
            );
        }
        excesses.sort_by(|one, other| other.0.total_cmp(&one.0));
        let split = excesses.into_iter().find_map(|(excess, weights, place)| {
            policy.cuts(excess, weights, samples.len()).ok().map(|cuts| Action::Split(place, cuts))
        });
        let merge =
            || policy.merge(samples, |place| rested(&samples[place]).is_some_and(|watch| held(watch.small)));
        let reclaim =
            || samples.iter().position(|sample| watch(sample).is_some_and(|watch| held(watch.wasteful)));
        split.or_else(merge).or_else(|| reclaim().map(Action::Reclaim))
    }
}

impl Policy {
    /// Why a shard that is past a threshold, in a store of so many `shards`, will not be split.
    pub(super) fn restraint(&self, sample: &Sample, shards: usize) -> Option<Restraint> {
        let both = [
            (self.size_excess(sample), &sample.byte_weights),
            (self.rate_excess(sample), &sample.request_weights),
        ];
        let exceeded = both.into_iter().filter(|(excess, _)| *excess > 1.0);
        let restraints = exceeded.map(|(excess, weights)| self.cuts(excess, weights, shards).err());
        restraints.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    fn size_excess(&self, sample: &Sample) -> f64 {
        self.split_bytes.map_or(0.0, |bytes| sample.live_bytes as f64 / bytes as f64)
    }

    fn rate_excess(&self, sample: &Sample) -> f64 {
        self.split_requests.map_or(0.0, |rate| sample.requests_per_second / rate as f64)
    }

    fn is_small(&self, bytes: u64, requests_per_second: f64) -> bool {
        bytes < self.merge_threshold()
            && self.split_requests.is_none_or(|rate| requests_per_second < rate as f64 / 4.0)
    }

    /// Where to cut a shard that has `excess` times its threshold.
    fn cuts(&self, excess: f64, weights: &Weights, shards: usize) -> Result<Vec<u32>, Restraint> {
        let room = self.shards_max.saturating_sub(shards);
        if room == 0 {
            return Err(Restraint::ShardCap);
        }
        let parts = ((excess / FILL).ceil() as usize).min(room + 1).min(CHILDREN_MAX);
        let cuts = weights.cuts(parts, 0.25 / excess);
        if cuts.is_empty() { Err(Restraint::Dominated(weights.dominant())) } else { Ok(cuts) }
    }

    /// The first run of `ready` shards that is small as a whole, as long as it can be.
    fn merge(&self, samples: &[Sample], ready: impl Fn(usize) -> bool) -> Option<Action> {
        let length_max = (samples.len().saturating_sub(self.shards_min) + 1).min(CHILDREN_MAX);
        (0..samples.len()).find_map(|first| {
            let (mut bytes, mut requests) = (0, 0.0);
            let fits = |&place: &usize| {
                bytes += samples[place].live_bytes;
                requests += samples[place].requests_per_second;
                ready(place) && self.is_small(bytes, requests) && (place == first || !samples[place].is_apart)
            };
            let length = (first..samples.len()).take(length_max).take_while(fits).count();
            (length > 1).then_some(Action::Merge(first..first + length))
        })
    }
}

#[cfg(test)]
mod tests;
