//! Copying the feed's history to a replica that has taken a snapshot.
//!
//! A snapshot has a shard's records, and none of the events that led to them. So the node sets
//! `history_gap_ms` in its catalog, finds which retained entries of its shards and their ancestors only other nodes have,
//! and copies those logs as remnants. It clears the field once no node can have more. A handoff
//! counts a replica only after such a pass, so the history never stays behind on a node that leaves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardsplit_split::{At, Failpoint, Site};
use shardsplit_wal::{Options, Wal, sync_dir};
use tokio::time::sleep;

use super::Cluster;
use crate::async_store::embedded::{TaskClass, blocking};
use crate::catalog::{Catalog, ShardRecord};
use crate::cluster::unavailable;
use crate::cluster::wire::peer::{CopyRequest, LogRange};
use crate::core::Core;
use crate::feed::{self, Extent, Source, Survey};
use crate::layout::Origin;
use crate::{HashRange, NodeId, Part, Result, ShardId};

/// The interval between passes while the history is incomplete, in election timeouts.
const RETRY_ELECTION_TIMEOUTS: u32 = 3;

/// Entries that this node lacks, from `start` up to the record's `end`.
struct MissingRange {
    record: ShardRecord,
    start: u64,
    /// `None` if the range is empty. Such a log only links its parents to its children.
    source: Option<NodeId>,
    /// The hash range of the local shard that needs it, whose handoff limits the rate.
    shard_hashes: HashRange,
}

/// What a node must copy, by one survey.
struct Plan<'a> {
    survey: &'a Survey,
    missing: Vec<MissingRange>,
    /// By log that has been planned, whether the node will have it from its first offset.
    planned_logs: HashMap<ShardId, bool>,
    /// The local shards of which a node that is silent or behind may have more events.
    incomplete_shards: Vec<ShardId>,
    /// The logs that have a gap which only a replica that is behind will fill.
    delayed_logs: HashSet<ShardId>,
}

impl<'a> Plan<'a> {
    /// For the `local_shards`, each with the end of its log.
    fn new(survey: &'a Survey, local_shards: &[(Part, u64)]) -> Self {
        let mut plan = Self {
            survey,
            missing: Vec::new(),
            planned_logs: HashMap::new(),
            incomplete_shards: Vec::new(),
            delayed_logs: HashSet::new(),
        };
        for &(shard, end) in local_shards {
            let has_all_sources =
                survey.is_whole || survey.origin(shard.id).is_some_and(|log| log.has_history);
            let visited_logs = plan.add_shard(shard, end);
            if !has_all_sources || visited_logs.iter().any(|id| plan.delayed_logs.contains(id)) {
                plan.incomplete_shards.push(shard.id);
            }
        }
        plan
    }

    /// Plans the log of `shard`, and those of its ancestors with some of its hashes. It stops where
    /// entries have expired, since no cursor can pass that gap. Returns the logs that it has visited.
    fn add_shard(&mut self, shard: Part, end: u64) -> Vec<ShardId> {
        let mut visited_logs = Vec::new();
        // By id, so that an ancestor which is reached along several paths is visited once.
        let mut pending = BTreeMap::from([(shard.id, end)]);
        while let Some((id, end)) = pending.pop_last() {
            let Some((log, _)) = self.survey.runs_of(id).next() else { continue };
            let planned = self.planned_logs.get(&id).copied();
            let reaches_first_offset = planned.unwrap_or_else(|| self.add_log(log, end, shard.hashes));
            self.planned_logs.insert(id, reaches_first_offset);
            visited_logs.push(id);
            if reaches_first_offset {
                let parents = log.parents.iter().filter(|parent| parent.hashes.overlaps(shard.hashes));
                pending.extend(parents.map(|parent| (parent.id, parent.end)));
            }
        }
        visited_logs
    }

    /// Plans backwards from `end`, and returns whether that reaches the log's first offset.
    fn add_log(&mut self, log: &Extent, mut end: u64, shard_hashes: HashRange) -> bool {
        let (mut local_runs, mut remote_runs) = (Vec::new(), Vec::new());
        for (run, source) in self.survey.runs_of(log.id) {
            match source {
                Source::Near(_) => local_runs.push(run),
                Source::Far(_, node) => remote_runs.push((run, *node)),
            }
        }
        let mut add_range = |start, end, source| {
            let Extent { id, hashes, first_offset, .. } = *log;
            let parents = log.parents.clone();
            let record =
                ShardRecord { id, hashes, first_offset, parents, end: Some(end), ..Default::default() };
            self.missing.push(MissingRange { record: record.with_new_log(), start, source, shard_hashes });
        };
        if end == log.first_offset && local_runs.is_empty() {
            add_range(end, end, None);
        }
        while end > log.first_offset {
            let reaches_end = |run: &Extent| run.start < end && end <= run.committed;
            let remote =
                remote_runs.iter().filter(|(run, _)| reaches_end(run)).min_by_key(|(run, _)| run.start);
            if let Some(run) = local_runs.iter().find(|run| reaches_end(run)) {
                end = run.start;
            } else if let Some((run, node)) = remote {
                let local_ends =
                    local_runs.iter().map(|run| run.committed).filter(|local_end| *local_end < end);
                let start = local_ends.fold(run.start, u64::max);
                add_range(start, end, Some(*node));
                end = start;
            } else {
                if remote_runs.iter().any(|(run, _)| run.is_growing && run.start < end) {
                    self.delayed_logs.insert(log.id);
                }
                return false;
            }
        }
        true
    }
}

impl Cluster {
    pub(super) async fn backfill_history(self: Arc<Self>) {
        let options = &self.peers.options;
        loop {
            let delay = match self.fetch_history().await {
                Ok(incomplete_shards) if incomplete_shards.is_empty() => options.beat(),
                outcome => {
                    tracing::debug!(?outcome, "the feed's history is incomplete on this node");
                    RETRY_ELECTION_TIMEOUTS * options.election_timeout
                }
            };
            sleep(delay).await;
        }
    }

    /// Like [`Self::fetch_history`], and fails unless this node then has every retained event of `shard`.
    pub(super) async fn require_history(self: &Arc<Self>, shard: ShardId) -> Result<()> {
        match self.fetch_history().await?.contains(&shard) {
            true => Err(unavailable(format_args!(
                "a silent or lagging node may have more events of shard {shard}"
            ))),
            false => Ok(()),
        }
    }

    /// Copies what live nodes have of the events that this node's snapshots have skipped. Returns the
    /// shards of which a node that is silent or behind may have more.
    pub(super) async fn fetch_history(self: &Arc<Self>) -> Result<Vec<ShardId>> {
        let _fetching = self.fetching_history.lock().await;
        if self.core.catalog.read()?.history_gap_ms == 0 {
            return Ok(Vec::new());
        }
        // No snapshot is half installed under this lock, and any later one changes `history_gap_ms`.
        let reshaping = self.reshaping.lock().await;
        let (gap_ms, layout) = (self.core.catalog.read()?.history_gap_ms, self.core.layout.load_full());
        let replicas =
            layout.shards.iter().filter(|shard| !shard.db.is_blank() && self.check_involved(shard).is_ok());
        let local_shards: Vec<_> =
            replicas.map(|shard| (shard.part(), shard.origin.log.committed())).collect();
        drop((layout, reshaping));

        let survey = self.survey_live_nodes(&BTreeMap::new(), false).await?;
        let Plan { mut missing, incomplete_shards, .. } = Plan::new(&survey, &local_shards);
        drop(survey);
        // Oldest first: the retention drops an empty log unless its parent is there.
        missing.sort_by_key(|range| (range.record.id, range.start));
        for range in missing {
            self.copy_log(range).await?;
        }
        if incomplete_shards.is_empty() {
            let core = self.core.clone();
            let clear_gap = move |catalog: &mut Catalog| {
                if catalog.history_gap_ms == gap_ms {
                    catalog.history_gap_ms = 0;
                }
            };
            blocking(move || core.catalog.edit(clear_gap)).await?;
        }
        Ok(incomplete_shards)
    }

    async fn copy_log(
        &self,
        MissingRange { record, start, source, shard_hashes }: MissingRange,
    ) -> Result<()> {
        if self.room.load(Relaxed) == 0 {
            return Err(unavailable(format_args!("node {} has no disk space beyond its reserve", self.id)));
        }
        let (core, path) = (self.core.clone(), record.log_path(&self.core.site));
        // It removes the files unless they are kept below.
        let name = path.file_name().unwrap_or_default();
        let directory =
            tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in(core.site.logs()).at(&path)?;
        if let Some(node) = source {
            let log = Some(LogRange { shard: record.id, start, end: record.end.unwrap_or(start) });
            self.fetch_copy(node, CopyRequest { log, ..CopyRequest::default() }, &path, Some(shard_hashes))
                .await?;
        }
        TaskClass::TrimLock
            .run_blocking(move || {
                if source.is_none() {
                    Site::remove(&path)?;
                    Wal::create(&path, Options { segment_bytes_min: 0, segment_bytes_max: 0 })?
                        .trim(start)?;
                }
                sync_dir(&core.site.logs()).at(&path)?;
                let log = record.open_log(&core.site)?;
                core.site.failpoints.reach(Failpoint::HistoryReceived)?;
                let _trimming = core.trimming.lock();
                core.catalog.adopt_directory(directory, |catalog| {
                    catalog.remnants.push(record.clone());
                    Ok(())
                })?;
                let remnant = Origin::remnant(record, log);
                core.change_layout(|layout| layout.remnants.push(remnant.clone()));
                Ok(())
            })
            .await
    }
}

/// Makes the new `directory` a log of `range`, or of as much of its end as is retained.
pub(super) fn checkpoint_log(core: &Core, range: LogRange, directory: &Path) -> Result<()> {
    let runs = feed::own_runs(core, |_| false)?;
    let usable = runs
        .iter()
        .filter(|(run, _)| run.id == range.shard && run.start < range.end && range.end <= run.committed);
    let Some((_, Source::Near(origin))) = usable.min_by_key(|(run, _)| run.start) else {
        return Err(feed::expired());
    };
    origin.log.checkpoint(directory, range.end)?;
    Ok(Wal::open(directory, Options::default())?.trim(range.start)?)
}
