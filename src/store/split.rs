//! Requests to split a shard.

use std::sync::Arc;

use shardsplit_storage::{Direction, ReadMode, Span};

use crate::core::{Core, in_a_cluster};
use crate::dispatch::{Manner, Order, manner_options};
use crate::error::{invalid, refused};
use crate::shard::Shard;
use crate::weights::align_cuts;
use crate::{CHILDREN_MAX, HashRange, Job, Report, Result, ShardId, Store, Strategy};

/// A partition's records often lie side by side, so a fair sample of partitions takes many probes.
const BALANCE_PROBES: u64 = 512;

/// What a [balanced](Split::balanced) split gives each child as much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    /// Live bytes.
    Bytes,
    /// Recent requests. In a process that has served none, the last writes in the shard's log.
    Load,
}

/// A request to split a shard. A bare shard id converts into one with the defaults.
///
/// ```
/// # use shardsplit::{Balance, Split, Store, Strategy};
/// # let dir = tempfile::tempdir().unwrap();
/// # let store = Store::open(dir.path())?;
/// store.split(Split::of(0).parts(4).balanced(Balance::Bytes))?;
/// store.split(Split::of(1).at(1000).at(2000).strategy(Strategy::Link))?;
/// assert_eq!(store.shards()?.len(), 6);
/// # Ok::<(), shardsplit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Split {
    pub(crate) shard: ShardId,
    pub(crate) points: Vec<u32>,
    pub(crate) parts: Option<usize>,
    pub(crate) balance: Option<Balance>,
    pub(crate) manner: Manner,
}

impl Split {
    /// Halves the hash range of `shard`, by copying as fast as the idle cores allow.
    pub fn of(shard: ShardId) -> Self {
        Self { shard, points: Vec::new(), parts: None, balance: None, manner: Manner::default() }
    }

    /// Makes `hash` the last hash of a child. Each further call adds a child, and needs a higher hash.
    pub fn at(mut self, hash: u32) -> Self {
        self.points.push(hash);
        self
    }

    /// Makes so many children, up to 256, in one pass over the parent.
    pub fn parts(self, children: usize) -> Self {
        Self { parts: Some(children), ..self }
    }

    /// Samples the shard, and gives the children equal weights, not equal widths.
    pub fn balanced(self, balance: Balance) -> Self {
        Self { balance: Some(balance), ..self }
    }

    /// How the children are made. With [`Strategy::Link`], the rate limit is that of their cleanup.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.manner.strategy = strategy;
        self
    }

    manner_options!();

    /// In a balanced cluster, has the children moved apart afterwards, as far as there are nodes.
    pub fn spread(mut self, spread: bool) -> Self {
        self.manner.spread = spread;
        self
    }

    fn parent(&self, core: &Core) -> Result<Arc<Shard>> {
        self.manner.check()?;
        core.catch_up()?;
        core.layout.load().shard(self.shard).cloned()
    }

    fn order(&self, core: &Core) -> Result<Order> {
        let parent = self.parent(core)?;
        let order = |children| Order { children, parents: vec![parent.clone()], manner: self.manner };
        in_a_cluster!(core, cluster => if self.balance.is_some() && !cluster.holds(parent.hashes) {
            return cluster.cut_far(self).map(order);
        });
        self.ranges(core, &parent).map(order)
    }

    pub(crate) fn ranges(&self, core: &Core, parent: &Shard) -> Result<Vec<HashRange>> {
        let (id, hashes) = (self.shard, parent.hashes);
        if !self.points.is_empty() && (self.parts.is_some() || self.balance.is_some()) {
            return Err(invalid(
                "a split at given points cannot also be balanced, or have a number of parts",
            ));
        }
        let parts = self.parts.unwrap_or(self.points.len().max(1) + 1);
        if !(2..=CHILDREN_MAX).contains(&parts) {
            return Err(invalid(format!("a split makes from 2 to {CHILDREN_MAX} children, not {parts}")));
        }
        if hashes.width() < parts as u64 {
            return Err(refused(format!(
                "shard {id} owns only {hashes}: too few hashes for {parts} children"
            )));
        }
        let points = match self.balance {
            Some(balance) => &balanced_points(core, parent, balance, parts)?,
            None => &self.points,
        };
        if points.is_empty() {
            return Ok(hashes.divide(parts as u32).collect());
        }
        hashes.split_at(points).ok_or_else(|| {
            let (first, last) = (hashes.min, hashes.max - 1);
            invalid(format!("shard {id} owns {hashes}, so the split points must be from {first} to {last}, each above the one before"))
        })
    }
}

/// None for a shard with no records, where any points are as good.
fn balanced_points(core: &Core, parent: &Shard, balance: Balance, parts: usize) -> Result<Vec<u32>> {
    let (weights, what) = match balance {
        Balance::Bytes => (parent.weigh_records(BALANCE_PROBES)?.1, "records"),
        Balance::Load => (parent.weigh_requests()?, "recent requests"),
    };
    let id = parent.origin.id;
    match weights.hashes() {
        0 if balance == Balance::Load => {
            Err(refused(format!("shard {id} has had no recent requests to balance")))
        }
        seen if (1..parts).contains(&seen) => Err(refused(format!(
            "the {what} of shard {id} have too few partition keys to balance {parts} children: a sample found {seen}"
        ))),
        _ => {
            let boundaries = core.catalog.read()?.oxia_map.list_boundaries();
            Ok(align_cuts(weights.cuts(parts, 0.0), parent.hashes, &boundaries, &[&weights]))
        }
    }
}

impl From<ShardId> for Split {
    fn from(shard: ShardId) -> Self {
        Self::of(shard)
    }
}

/// What a split would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SplitPlan {
    /// In hash order.
    pub children: Vec<PlannedChild>,
    /// The free space that it calls for, to start.
    pub needed_bytes: u64,
    /// For [`Strategy::Link`], the free space that the cleanup calls for.
    pub cleanup_bytes: Option<u64>,
    /// The free space that there is.
    pub free_bytes: u64,
}

/// One child in a [`SplitPlan`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PlannedChild {
    /// The hashes that it would own.
    pub hashes: HashRange,
    /// The records that it would get.
    pub records: u64,
    /// Its share of the parent's size.
    pub bytes: u64,
}

/// # Splits
impl Store {
    /// Splits a shard, and waits until its children are durable.
    pub fn split(&self, split: impl Into<Split>) -> Result<Report> {
        self.start_split(split)?.wait()
    }

    /// Records a split and queues it.
    ///
    /// It is [refused](crate::ErrorKind::Refused) if the disk lacks room for a second copy of the shard, if
    /// the process is short of file descriptors, or if the shard is already in a job.
    /// If that same split is paused, this resumes it.
    pub fn start_split(&self, split: impl Into<Split>) -> Result<Job> {
        self.dispatcher().start(split.into().order(self.core())?)
    }

    /// Reads the shard through, and says what splitting it would give and need. It changes no record.
    pub fn plan_split(&self, split: impl Into<Split>) -> Result<SplitPlan> {
        let (split, core) = (split.into(), self.core());
        let parent = split.parent(core)?;
        in_a_cluster!(core, cluster => if !cluster.holds(parent.hashes) {
            return cluster.plan_far(&split);
        });
        split.plan(core, &parent)
    }
}

impl Split {
    pub(crate) fn plan(&self, core: &Core, parent: &Arc<Shard>) -> Result<SplitPlan> {
        let order = Order {
            children: self.ranges(core, parent)?,
            parents: vec![parent.clone()],
            manner: self.manner,
        };
        let parent = &parent.db;
        let mut children: Vec<_> =
            order.children.iter().map(|&hashes| PlannedChild { hashes, records: 0, bytes: 0 }).collect();
        let mut cursor = parent.cursor(&Span::all(), Direction::Forward, ReadMode::Bulk);
        while let Some((key, value)) = cursor.entry() {
            let child = &mut children[order.children.partition_point(|hashes| hashes.max < key.hash())];
            child.records += 1;
            child.bytes += (key.0.len() + value.len()) as u64;
            cursor.advance();
        }
        cursor.status()?;
        let (stored_bytes, raw_bytes) =
            (parent.own_bytes()?, children.iter().map(|child| child.bytes).sum::<u64>());
        for child in &mut children {
            child.bytes =
                (u128::from(stored_bytes) * u128::from(child.bytes) / u128::from(raw_bytes.max(1))) as u64;
        }
        Ok(SplitPlan {
            children,
            needed_bytes: order.needed_bytes(core)?,
            cleanup_bytes: (order.manner.strategy == Strategy::Link)
                .then(|| order.cleanup_bytes())
                .transpose()?,
            free_bytes: core.get_free_bytes(order.get_hash_range())?,
        })
    }
}
