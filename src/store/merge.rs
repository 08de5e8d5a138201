//! Requests to merge shards.

use crate::dispatch::{Manner, Order, manner_options};
use crate::error::{invalid, refused};
use crate::{CHILDREN_MAX, HashRange, Job, Report, Result, ShardId, Store};

/// A request to merge adjacent shards into one. An array of shard ids converts into one with the defaults.
///
/// ```
/// # use shardsplit::{Merge, Store};
/// # let dir = tempfile::tempdir().unwrap();
/// let store = Store::builder(dir.path()).initial_shards(4).open()?;
/// store.merge([0, 1])?;
/// store.merge(Merge::of([2, 3]).verify(true))?;
/// assert_eq!(store.shards()?.len(), 2);
/// # Ok::<(), shardsplit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Merge {
    pub(crate) shards: Vec<ShardId>,
    pub(crate) manner: Manner,
}

impl Merge {
    /// Merges from 2 to 256 `shards`, given in any order, as fast as the idle cores allow.
    pub fn of(shards: impl IntoIterator<Item = ShardId>) -> Self {
        Self { shards: shards.into_iter().take(CHILDREN_MAX + 1).collect(), manner: Manner::default() }
    }

    manner_options!();

    fn order(&self, store: &Store) -> Result<Order> {
        if !(2..=CHILDREN_MAX).contains(&self.shards.len()) {
            return Err(invalid(format!("a merge takes from 2 to {CHILDREN_MAX} shards")));
        }
        store.core().catch_up()?;
        let (manner, layout) = (self.manner.check()?, store.core().layout.load());
        let mut parents =
            self.shards.iter().map(|&id| layout.shard(id).cloned()).collect::<Result<Vec<_>>>()?;
        parents.sort_by_key(|parent| parent.hashes.min);
        for (one, next) in parents.iter().zip(&parents[1..]).map(|(one, next)| (one.part(), next.part())) {
            if one == next {
                return Err(invalid(format!("shard {} is named twice", one.id)));
            }
            if one.hashes.max + 1 != next.hashes.min {
                let (one, next, between) = (one.id, next.id, layout.owner_of(one.hashes.max + 1)?.origin.id);
                return Err(refused(format!(
                    "shards {one} and {next} are not adjacent: shard {between} lies between them"
                )));
            }
        }
        let child = HashRange { min: parents[0].hashes.min, max: parents[parents.len() - 1].hashes.max };
        Ok(Order { parents, children: vec![child], manner })
    }
}

impl<const N: usize> From<[ShardId; N]> for Merge {
    fn from(shards: [ShardId; N]) -> Self {
        Self::of(shards)
    }
}

/// # Merges
impl Store {
    /// Merges adjacent shards, and waits until the new one is durable.
    pub fn merge(&self, merge: impl Into<Merge>) -> Result<Report> {
        self.start_merge(merge)?.wait()
    }

    /// Records a merge and queues it. It is refused or resumed as a [split](Self::start_split) would be.
    pub fn start_merge(&self, merge: impl Into<Merge>) -> Result<Job> {
        self.dispatcher().start(merge.into().order(self)?)
    }
}
