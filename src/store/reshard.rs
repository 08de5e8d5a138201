//! Reaching a number of even shards from any layout.
//!
//! Each step is one job, which replaces a run of shards. The next step depends only on the layout
//! and the free space, so nothing is stored, and a reshard that was cut short is simply run again.

use std::ops::Range;

use shardsplit_split::space_needed;

use crate::dispatch::{Manner, Order, manner_options};
use crate::error::{invalid, refused};
use crate::{CHILDREN_MAX, HashRange, Job, JobKind, Part, Report, Result, SHARDS_MAX, Store};

/// A request for a number of shards of one width. A bare number converts into one with the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reshard {
    pub(crate) shards: usize,
    pub(crate) manner: Manner,
}

impl Reshard {
    /// Asks for the layout of a new store with so many `shards`.
    pub fn to(shards: usize) -> Self {
        Self { shards, manner: Manner::default() }
    }

    manner_options!();

    /// The last hash of each shard that it asks for.
    fn ends(&self) -> Result<Vec<u32>> {
        self.manner.check()?;
        if !(1..=SHARDS_MAX).contains(&self.shards) {
            return Err(invalid("a store has from 1 to 4,096 shards"));
        }
        Ok(HashRange::ALL.divide(self.shards as u32).map(|hashes| hashes.max).collect())
    }
}

impl From<usize> for Reshard {
    fn from(shards: usize) -> Self {
        Self::to(shards)
    }
}

/// What a reshard would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReshardPlan {
    /// In order. There is none if the store has that layout.
    pub steps: Vec<ReshardStep>,
    /// The free space that there is.
    pub free_bytes: u64,
}

/// One job in a [`ReshardPlan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReshardStep {
    /// The shards that it replaces.
    pub parents: Vec<HashRange>,
    /// The shards that it makes.
    pub children: Vec<HashRange>,
    /// About how much it copies.
    pub bytes: u64,
    /// The free space that it calls for, and gives back.
    pub needed_bytes: u64,
}

impl ReshardStep {
    /// The kind of its job.
    pub fn kind(&self) -> JobKind {
        JobKind::of(self.parents.len(), self.children.len())
    }
}

/// # Resharding
impl Store {
    /// Reaches so many shards of one width, and waits for that. Shards that already have their place
    /// are left alone. After an error the steps that have ended stay done.
    pub fn reshard(&self, reshard: impl Into<Reshard>) -> Result<Vec<Report>> {
        let reshard = reshard.into();
        self.check_reshard(reshard)?;
        let steps = std::iter::from_fn(|| self.start_reshard_step(reshard).transpose());
        steps.map(|job| job?.wait()).collect()
    }

    /// Refuses a reshard if the disk lacks room for one of its steps.
    pub fn check_reshard(&self, reshard: impl Into<Reshard>) -> Result<()> {
        let plan = self.plan_reshard(reshard)?;
        // What paused jobs have copied is room that they already have.
        let copied: u64 = self.jobs().iter().map(|job| job.progress().copied_bytes).sum();
        let needed =
            plan.steps.iter().map(|step| step.needed_bytes.saturating_sub(copied)).max().unwrap_or(0);
        self.core()
            .check_space(HashRange::ALL, needed)
            .map_err(|error| refused(format!("the reshard cannot start: {error}")))
    }

    /// Starts the next job of a reshard, or resumes it. `None` if the store has that layout.
    pub fn start_reshard_step(&self, reshard: impl Into<Reshard>) -> Result<Option<Job>> {
        self.core().catch_up()?;
        let (reshard, layout) = (reshard.into(), self.core().layout.load_full());
        let ends = reshard.ends()?;
        // A paused step holds some of the free space, so planning afresh might not give it again.
        let is_a_step = |job: &Job| {
            let (children, ends_below) = (job.children(), |hash| ends.partition_point(|end| *end < hash));
            let is_whole = |child: &Part| ends_below(child.hashes.min) == ends_below(child.hashes.max);
            job.progress().paused
                && children[..children.len() - 1]
                    .iter()
                    .all(|child| ends.binary_search(&child.hashes.max).is_ok())
                && (children.len() > CHILDREN_MAX / 2 || children.iter().all(is_whole))
        };
        let (shards, free_bytes) = self.shards_and_free_bytes(&layout.shards)?;
        let Some((places, mut children)) = next_step(&shards, &ends, free_bytes) else { return Ok(None) };
        let mut parents = layout.shards[places].to_vec();
        if let Some(job) =
            self.jobs().into_iter().filter(is_a_step).find(|job| job.parents()[0] == parents[0].part())
        {
            parents =
                job.parents().iter().map(|parent| layout.shard(parent.id).cloned()).collect::<Result<_>>()?;
            children = job.children().iter().map(|child| child.hashes).collect();
        }
        self.dispatcher().start(Order { parents, children, manner: reshard.manner }).map(Some)
    }

    /// Says which jobs a reshard would run, by the shards' sizes. It changes nothing.
    pub fn plan_reshard(&self, reshard: impl Into<Reshard>) -> Result<ReshardPlan> {
        let ends = reshard.into().ends()?;
        self.core().catch_up()?;
        let (shards, free_bytes) = self.shards_and_free_bytes(self.core().layout.load_full().shards()?)?;
        Ok(ReshardPlan { steps: plan(shards, &ends, free_bytes), free_bytes })
    }

    fn shards_and_free_bytes(
        &self,
        shards: &[std::sync::Arc<crate::shard::Shard>],
    ) -> Result<(Vec<Sized>, u64)> {
        self.core().delete_parents()?;
        let sized = shards.iter().map(|shard| Ok((shard.hashes, self.core().bytes_of(shard)?)));
        Ok((sized.collect::<Result<_>>()?, self.core().get_free_bytes(HashRange::ALL)?))
    }
}

/// A shard's hashes and bytes.
type Sized = (HashRange, u64);

fn plan(mut shards: Vec<Sized>, ends: &[u32], free_bytes: u64) -> Vec<ReshardStep> {
    let mut steps = Vec::new();
    while let Some((places, children)) = next_step(&shards, ends, free_bytes) {
        let parents = shards[places.clone()].to_vec();
        let bytes_of = |child: HashRange| {
            let part = |&(hashes, bytes): &Sized| {
                Some(bytes as f64 * hashes.intersection(child)?.width() as f64 / hashes.width() as f64)
            };
            parents.iter().filter_map(part).sum::<f64>() as u64
        };
        shards.splice(places, children.iter().map(|&child| (child, bytes_of(child))));
        let bytes = parents.iter().map(|(_, bytes)| bytes).sum();
        let (parents, needed_bytes) =
            (parents.iter().map(|(hashes, _)| *hashes).collect(), space_needed(bytes, children.len()));
        steps.push(ReshardStep { parents, children, bytes, needed_bytes });
    }
    steps
}

/// Which shards to replace next, and by what.
///
/// A step runs on to where an old and a new shard end together, so that no byte is copied twice. If
/// space or the limit on a job ends it sooner, its last child is a remainder for the next step.
fn next_step(shards: &[Sized], ends: &[u32], free_bytes: u64) -> Option<(Range<usize>, Vec<HashRange>)> {
    let first = shards.iter().zip(ends).position(|((hashes, _), end)| hashes.max != *end)?;
    // The shards before the first have their places, so these begin inside it or at its end.
    let ends = &ends[first..];
    let cuts_below = |max: u32| &ends[..ends.partition_point(|end| *end < max)];
    let (mut last, mut bytes) = (first, shards[first].1);
    while ends.binary_search(&shards[last].0.max).is_err() && last - first + 1 < CHILDREN_MAX {
        let (next, next_bytes) = shards[last + 1];
        let children = cuts_below(next.max).len() + 1;
        let fits =
            children <= CHILDREN_MAX && space_needed(bytes + next_bytes, children) <= free_bytes / 10 * 9;
        if !fits && !cuts_below(shards[last].0.max).is_empty() {
            break;
        }
        (last, bytes) = (last + 1, bytes + next_bytes);
    }
    let whole = HashRange { min: shards[first].0.min, max: shards[last].0.max };
    // Too many children are made in groups first.
    let cuts = cuts_below(whole.max);
    let group = (cuts.len() + 1).div_ceil(CHILDREN_MAX);
    let cuts: Vec<_> = cuts.iter().copied().skip(group - 1).step_by(group).collect();
    Some((first..last + 1, whole.split_at(&cuts).expect("the cuts ascend within the range")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn even(shards: u32) -> Vec<Sized> {
        HashRange::ALL.divide(shards).map(|hashes| (hashes, (8 << 30) / u64::from(shards))).collect()
    }

    fn plan_for(shards: Vec<Sized>, wanted: usize, free_bytes: u64) -> Vec<ReshardStep> {
        plan(shards, &Reshard::to(wanted).ends().unwrap(), free_bytes)
    }

    #[test]
    fn any_layout_becomes_even_in_steps_that_a_job_can_take() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [before, after] = [0; 2].map(|_| 1 << rng.u32(0..=10)).map(|most| rng.usize(1..=most));
            let points: std::collections::BTreeSet<_> = (1..before).map(|_| rng.u32(..u32::MAX)).collect();
            let mut layout = HashRange::ALL.split_at(&Vec::from_iter(points)).unwrap();
            let shards = layout.iter().map(|&hashes| (hashes, hashes.width())).collect();
            for step in plan_for(shards, after, rng.u64(..8 << 30)) {
                assert!(
                    step.parents != step.children
                        && step.parents.len().max(step.children.len()) <= CHILDREN_MAX
                );
                let first = layout.iter().position(|hashes| *hashes == step.parents[0]).unwrap();
                assert!(layout.splice(first..first + step.parents.len(), step.children).eq(step.parents));
            }
            assert!(layout.into_iter().eq(HashRange::ALL.divide(after as u32)), "seed {seed}");
        }
    }

    #[test]
    fn with_room_no_byte_is_copied_twice_and_without_it_the_steps_are_smaller() {
        let shape = |steps: Vec<ReshardStep>| -> Vec<_> {
            steps.iter().map(|step| (step.parents.len(), step.children.len())).collect()
        };
        assert_eq!(shape(plan_for(even(4), 6, u64::MAX)), [(2, 3), (2, 3)]);
        assert_eq!(shape(plan_for(even(8), 2, u64::MAX)), [(4, 1), (4, 1)]);
        assert_eq!(shape(plan_for(even(5), 5, 0)), []);
        let steps = plan_for(even(16), 17, 2 << 30);
        assert!(steps.len() > 4 && steps.iter().all(|step| step.needed_bytes <= 2 << 30), "{steps:?}");
    }
}
