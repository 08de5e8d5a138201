//! Which events there are, and where.
//!
//! A store that stands alone has all its logs. In a cluster a node has those of its own shards, and
//! for a while those of the shards that it has handed off. A replica that takes a snapshot copies the
//! earlier entries afterwards. So the events of one origin may lie on several nodes.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use crate::catalog::Parent;
use crate::core::{Core, in_a_cluster};
use crate::layout::{Layout, Origin};
use crate::{HashRange, Result, ShardId};

/// An origin, and a run of its log.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Extent {
    #[prost(uint64, tag = "1")]
    pub id: ShardId,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    #[prost(message, repeated, tag = "3")]
    pub parents: Vec<Parent>,
    #[prost(uint64, tag = "4")]
    pub first_offset: u64,
    /// The offset after the origin's last write, if it has retired.
    #[prost(uint64, optional, tag = "5")]
    pub end: Option<u64>,
    /// The run is from `start` up to `committed`.
    #[prost(uint64, tag = "6")]
    pub start: u64,
    #[prost(uint64, tag = "7")]
    pub committed: u64,
    /// It will get the later entries too.
    #[prost(bool, tag = "8")]
    pub is_growing: bool,
    /// It is growing, on a node that has every retained event of its hashes.
    #[prost(bool, tag = "9")]
    pub has_history: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Near(Arc<Origin>),
    #[cfg(feature = "cluster")]
    Far(Arc<crate::cluster::Cluster>, crate::NodeId),
}

pub(crate) struct Survey {
    /// By id, each with the longest run without a gap that reaches its last entry.
    pub origins: Vec<Extent>,
    /// By id.
    runs: Vec<(Extent, Source)>,
    /// No node that may yet return has been left out.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    pub is_whole: bool,
}

/// How much a survey must show.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// What there is now, from this node if that will do.
    Known,
    /// The same, with every write that has been acknowledged.
    Latest,
    /// Also the oldest events of any node.
    Oldest,
    /// Those, and only what no node is about to trim for want of a pin that has been set.
    #[cfg(feature = "cluster")]
    Settled,
}

/// The runs that `layout` has. `holds` says whether a shard that serves will get its next entries.
pub(crate) fn runs_of(
    layout: &Layout,
    holds: impl Fn(HashRange) -> bool,
) -> Result<Vec<(Extent, Arc<Origin>)>> {
    let run = |origin: &Arc<Origin>, is_blank: bool| {
        let Origin { id, hashes, first_offset, .. } = **origin;
        // The end comes first: it is set only once the log has all that it will have.
        let end = origin.end.get().copied();
        let (start, committed) = if is_blank {
            (first_offset, first_offset)
        } else {
            (origin.log.start(), origin.log.committed())
        };
        let is_growing = !is_blank && end.is_none() && !origin.expects_no_entries() && holds(hashes);
        let parents = origin.parents.clone();
        (
            Extent {
                id,
                hashes,
                parents,
                first_offset,
                end,
                start,
                committed,
                is_growing,
                has_history: false,
            },
            origin.clone(),
        )
    };
    let serving = layout.shards()?.iter().map(|shard| {
        let (mut run, origin) = run(&shard.origin, shard.db.is_blank());
        // A replica's log is trimmed a little after that has been decided.
        run.start = run.start.max(shard.wanted_log_start());
        (run, origin)
    });
    Ok(layout
        .histories
        .iter()
        .chain(&layout.remnants)
        .map(|origin| run(origin, false))
        .chain(serving)
        .collect())
}

/// Like [`runs_of`] the store's layout, with the children of every origin that has ended.
pub(crate) fn own_runs(core: &Core, holds: impl Fn(HashRange) -> bool) -> Result<Vec<(Extent, Source)>> {
    loop {
        let layout = core.layout.load_full();
        let runs = runs_of(&layout, &holds)?;
        if Arc::ptr_eq(&layout, &core.layout.load()) {
            return Ok(runs.into_iter().map(|(run, origin)| (run, Source::Near(origin))).collect());
        }
    }
}

/// Calls `read` with a survey that covers `hashes`. If that finds something to have expired on this
/// node, it is called again with what all nodes have.
pub(crate) fn with_survey<T>(
    core: &Core,
    _hashes: HashRange,
    _reach: Reach,
    mut read: impl FnMut(&Survey) -> Result<T>,
) -> Result<T> {
    in_a_cluster!(core, cluster => {
        let is_here = match _reach {
            Reach::Known => cluster.holds(_hashes),
            Reach::Latest => cluster.locate_blocking(_hashes, crate::cluster::Fallback::OtherReplica)?.far.is_empty(),
            Reach::Oldest | Reach::Settled => false,
        };
        let has_expired = |read: &Result<T>| read.as_ref().is_err_and(|error| error.kind() == crate::ErrorKind::Expired);
        if let Some(read) = is_here.then(|| read(&Survey::of(cluster.own_runs()?, false))).filter(|read| !has_expired(read)) {
            return read;
        }
        let survey = cluster.survey(_hashes, _reach == Reach::Settled)?;
        if _reach == Reach::Oldest && !survey.is_whole && survey.leaves().any(|leaf| !leaf.has_history) {
            return Err(crate::Error::new(crate::ErrorKind::Unavailable, "a silent node may have older events than any live one"));
        }
        return match read(&survey) {
            read if has_expired(&read) && !survey.is_whole => {
                Err(crate::Error::new(crate::ErrorKind::Unavailable, "no live node has those events, and a silent one may"))
            }
            read => read,
        }
    });
    read(&Survey::of(own_runs(core, |_| true)?, true))
}

impl Survey {
    pub fn of(mut runs: Vec<(Extent, Source)>, is_whole: bool) -> Self {
        runs.sort_by_key(|(run, _)| (run.id, std::cmp::Reverse(run.committed)));
        let parents = runs.iter().flat_map(|(run, _)| &run.parents);
        let ends: HashMap<_, _> = parents.map(|parent| (parent.id, parent.end)).collect();
        let join = |same: &[(Extent, Source)]| {
            let (same, latest) = (same.iter().map(|(run, _)| run), &same[0].0);
            let end = same.clone().find_map(|run| run.end).or(ends.get(&latest.id).copied());
            let committed = end.unwrap_or(latest.committed);
            let reach_back =
                |start: u64, run: &Extent| if run.committed >= start { start.min(run.start) } else { start };
            let is_growing = same.clone().any(|run| run.is_growing);
            let has_history = same.clone().any(|run| run.has_history);
            Extent {
                end,
                committed,
                is_growing,
                has_history,
                start: same.fold(committed, reach_back),
                ..latest.clone()
            }
        };
        let mut origins: Vec<_> = runs.chunk_by(|one, next| one.0.id == next.0.id).map(join).collect();

        // A node that is behind may list a shard whose children have come and gone.
        let mut open: Vec<_> = origins
            .iter()
            .filter(|origin| origin.end.is_none())
            .map(|origin| (origin.id, origin.hashes))
            .collect();
        open.sort_by_key(|(_, hashes)| hashes.min);
        if !HashRange::ALL.is_tiled_by(open.iter().map(|(_, hashes)| *hashes)) {
            let has_heir = |origin: &Extent| {
                open.iter().any(|(id, hashes)| *id > origin.id && hashes.overlaps(origin.hashes))
            };
            origins.retain(|origin| origin.end.is_some() || !has_heir(origin));
        }
        Self { origins, runs, is_whole }
    }

    pub fn origin(&self, id: ShardId) -> Option<&Extent> {
        self.origins.binary_search_by_key(&id, |origin| origin.id).ok().map(|index| &self.origins[index])
    }

    /// The shards that serve.
    pub fn leaves(&self) -> impl Iterator<Item = &Extent> {
        self.origins.iter().filter(|origin| origin.end.is_none())
    }

    pub fn runs_of(&self, id: ShardId) -> impl Iterator<Item = &(Extent, Source)> {
        self.runs[self.runs.partition_point(|(run, _)| run.id < id)..]
            .iter()
            .take_while(move |(run, _)| run.id == id)
    }

    /// The best place to read the entry at `offset` from: this node, or else the one that has most.
    pub(super) fn source(&self, id: ShardId, offset: u64) -> Option<&Source> {
        let fit = self
            .runs_of(id)
            .filter(|(run, _)| run.start <= offset && (offset < run.committed || run.is_growing));
        fit.min_by_key(|(run, source)| (!matches!(source, Source::Near(_)), !run.is_growing))
            .map(|(_, source)| source)
    }

    /// Makes what it shows of `origin` durable, so that a power cut leaves no reader ahead of the log.
    pub(super) fn sync(&self, origin: ShardId) -> Result<()> {
        self.runs_of(origin).try_for_each(|(run, source)| match source {
            Source::Near(origin) if run.is_growing => Ok(origin.log.sync(run.committed)?),
            _ => Ok(()),
        })
    }

    /// The origins whose events, and all later ones of their hashes, are retained; but for those
    /// that are reached from all their parents.
    pub(super) fn oldest(&self) -> impl Iterator<Item = &Extent> {
        // How many hashes of each parent go on without a gap.
        let (mut continued, mut usable) = (HashMap::<ShardId, u64>::new(), HashMap::new());
        for origin in self.origins.iter().rev() {
            let is_usable = origin.end.is_none() || continued.get(&origin.id) == Some(&origin.hashes.width());
            usable.insert(origin.id, is_usable);
            for parent in origin.parents.iter().filter(|_| is_usable && origin.start <= origin.first_offset) {
                *continued.entry(parent.id).or_default() +=
                    parent.hashes.intersection(origin.hashes).map_or(0, HashRange::width);
            }
        }
        let is_usable = move |id| usable.get(&id) == Some(&true);
        self.origins.iter().filter(move |origin| {
            is_usable(origin.id)
                && (origin.parents.is_empty() || !origin.parents.iter().all(|parent| is_usable(parent.id)))
        })
    }
}
