//! How a shard's bytes or requests are spread over its hashes, and where to cut them evenly.

use std::collections::HashMap;

use crate::HashRange;

/// Only so much of a hot key is kept.
pub(crate) const NAME_BYTES_MAX: usize = 128;

/// The most that aligning one cut may take from a child, as a fraction of that child's weight.
const ALIGNMENT_TOLERANCE: f64 = 0.125;

/// A partition key that has much of a shard's requests or bytes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HotKey {
    /// Its first 128 bytes. A record without a partition key is named by its key.
    pub partition_key: Vec<u8>,
    /// From 0 to 1, by a sample.
    pub share: f64,
}

/// A sample that is being taken.
#[derive(Default)]
pub(crate) struct Tally(HashMap<u32, (f64, Option<Vec<u8>>)>);

impl Tally {
    /// `name` is asked for only when a hash comes a second time, which most never do.
    pub fn add<N: AsRef<[u8]>>(&mut self, hash: u32, weight: f64, name: impl FnOnce() -> Option<N>) {
        let (total, known) = self.0.entry(hash).or_default();
        if *total > 0.0 && known.is_none() {
            *known = name().map(|name| name.as_ref().iter().copied().take(NAME_BYTES_MAX).collect());
        }
        *total += weight;
    }

    pub fn finish(self) -> Weights {
        let total: f64 = self.0.values().map(|(weight, _)| weight).sum();
        let mut shares: Vec<_> = self.0.iter().map(|(&hash, (weight, _))| (hash, weight / total)).collect();
        shares.sort_unstable_by_key(|(hash, _)| *hash);
        let named =
            |(weight, name): (f64, Option<_>)| Some(HotKey { partition_key: name?, share: weight / total });
        let mut heaviest: Vec<_> = self.0.into_values().filter_map(named).collect();
        heaviest.sort_by(|one, other| other.share.total_cmp(&one.share));
        heaviest.truncate(5);
        Weights { shares, heaviest }
    }
}

/// A sample, as shares of its whole.
#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    /// By hash.
    shares: Vec<(u32, f64)>,
    /// The heaviest first.
    pub heaviest: Vec<HotKey>,
}

impl Weights {
    /// How many different hashes were seen.
    pub fn hashes(&self) -> usize {
        self.shares.len()
    }

    /// The heaviest of all, unless that is a single record.
    pub fn dominant(&self) -> Option<HotKey> {
        self.heaviest.first().filter(|key| self.shares.iter().all(|(_, share)| *share <= key.share)).cloned()
    }

    /// The share of the hashes above `after`, up to and including `last`.
    fn sum_shares(&self, after: Option<u32>, last: u32) -> f64 {
        let count_up_to = |bound| self.shares.partition_point(|&(hash, _)| Some(hash) <= bound);
        self.shares[count_up_to(after)..count_up_to(Some(last))].iter().map(|(_, share)| share).sum()
    }

    /// The points that give up to `parts` ranges of about one weight, none with less than `share_min`.
    pub fn cuts(&self, parts: usize, share_min: f64) -> Vec<u32> {
        let (mut cuts, mut rest, mut rest_share) = (Vec::new(), &self.shares[..], 1.0);
        for parts_left in (2..=parts.min(rest.len())).rev() {
            let wanted = f64::max(rest_share / parts_left as f64, 2.0 * share_min);
            // Each later part keeps a hash.
            let fronts = rest[..=rest.len() - parts_left].iter().scan(0.0, |front, (_, share)| {
                *front += share;
                Some(*front)
            });
            let allowed = |&(_, front): &(usize, f64)| front.min(rest_share - front).max(0.0) >= share_min;
            let mut fronts = fronts.enumerate().filter(allowed);
            let Some(mut best) = fronts.next() else { continue };
            for next in fronts {
                if (next.1 - wanted).abs() >= (best.1 - wanted).abs() {
                    break;
                }
                best = next;
            }
            let (last, front) = best;
            cuts.push(rest[last].0.midpoint(rest[last + 1].0));
            (rest, rest_share) = (&rest[last + 1..], rest_share - front);
        }
        cuts
    }
}

/// Moves each of the `cuts` of `hashes` to the nearest of the ascending `boundaries`, if that is within
/// `ALIGNMENT_TOLERANCE` by all `samples`. Every sample gives slightly different cuts, so without this
/// each cycle of splits and merges would add entries to the [map of Oxia's clients](crate::oxia_map).
pub(crate) fn align_cuts(
    mut cuts: Vec<u32>,
    hashes: HashRange,
    boundaries: &[u32],
    samples: &[&Weights],
) -> Vec<u32> {
    for index in 0..cuts.len() {
        let (previous, cut) = (index.checked_sub(1).map(|index| cuts[index]), cuts[index]);
        let next = cuts.get(index + 1).copied().unwrap_or(hashes.max);
        let is_within_tolerance = |boundary: u32, sample: &Weights| {
            let moved = sample.sum_shares(Some(boundary.min(cut)), boundary.max(cut));
            moved
                <= ALIGNMENT_TOLERANCE
                    * sample.sum_shares(previous, cut).min(sample.sum_shares(Some(cut), next))
        };
        let (below, above) = boundaries.split_at(boundaries.partition_point(|&boundary| boundary < cut));
        let candidates = below.last().into_iter().chain(above.first()).copied();
        cuts[index] = candidates
            .filter(|&boundary| Some(boundary) > previous && (hashes.min..next).contains(&boundary))
            .filter(|&boundary| samples.iter().all(|sample| is_within_tolerance(boundary, sample)))
            .min_by_key(|boundary| boundary.abs_diff(cut))
            .unwrap_or(cut);
    }
    cuts
}

#[cfg(test)]
impl Weights {
    pub fn of(weights: impl IntoIterator<Item = (u32, f64)>) -> Self {
        let mut tally = Tally::default();
        weights.into_iter().for_each(|(hash, weight)| tally.add(hash, weight, || Some(hash.to_string())));
        tally.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_align_only_within_tolerance_of_every_sample() {
        let (uniform, hashes) =
            (Weights::of((0..100).map(|hash| (hash, 1.0))), HashRange { min: 0, max: 99 });
        assert_eq!(align_cuts(vec![49], hashes, &[10, 44, 53, 99], &[&uniform]), [53]);
        assert_eq!(align_cuts(vec![49], hashes, &[40, 60, 99], &[&uniform]), [49]);
        let skewed = Weights::of([(0, 1.0), (52, 1.0), (99, 1.0)]);
        assert_eq!(align_cuts(vec![49], hashes, &[44, 53], &[&uniform, &skewed]), [44]);
        assert_eq!(align_cuts(vec![30, 60], hashes, &[45, 99], &[&Weights::default()]), [45, 60]);
    }

    #[test]
    fn cuts_follow_the_weight_and_not_the_width() {
        let crowded = Weights::of((0..100).map(|hash| (hash * 2, 1.0)));
        assert_eq!(crowded.cuts(4, 0.0), [49, 99, 149]);
        let heavy_end = Weights::of([(0, 1.0), (2, 1.0), (4, 1.0), (u32::MAX, 1000.0)]);
        assert_eq!(heavy_end.cuts(3, 0.0), [3, u32::MAX / 2 + 2]);
        assert_eq!(heavy_end.cuts(9, 0.0).len(), 3);
        assert_eq!(heavy_end.cuts(2, 0.01), []);
        assert_eq!(Weights::of([(0, 0.1), (2, 2.0), (4, 2.0)]).cuts(6, 0.06), [3]);
        assert_eq!(Weights::default().cuts(2, 0.0), []);
    }
}
