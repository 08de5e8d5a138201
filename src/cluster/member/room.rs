//! Sizes and free space: measuring them, refusing what does not fit, and pacing what a handoff brings.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::Cluster;
use crate::async_store::embedded::blocking;
use crate::error::refused;
use crate::shard::Operation;
use crate::{HashRange, Result, ShardId};

const RESERVE_BYTES_MAX: u64 = 1 << 30;
/// A shard that shares its tables is measured by a survey, so only in one beat of so many.
const BEATS_PER_SURVEY: u64 = 10;
/// A paced transfer looks at the table this often.
const PACES_PER_SECOND: u64 = 10;

/// What a handoff has brought to this node.
pub struct Inflow {
    pub bytes: u64,
    /// When those would have come at its rate.
    due: Instant,
}

impl Cluster {
    pub(super) async fn measure(self: Arc<Self>) {
        for beat in (0..BEATS_PER_SURVEY).cycle() {
            let cluster = self.clone();
            if let Err(error) = blocking(move || cluster.measure_once(beat == 0)).await {
                tracing::debug!(%error, "cannot measure the shards");
            }
            sleep(self.peers.options.beat()).await;
        }
    }

    pub(super) fn measure_once(&self, surveys: bool) -> Result<()> {
        let (site, table) = (&self.core.site, self.table());
        let by_default = || Ok(RESERVE_BYTES_MAX.min(site.total_bytes()? / 10));
        let reserve = self.peers.options.placement.disk_reserve.map_or_else(by_default, Result::Ok)?;
        let free_bytes = site.free_bytes()?;
        self.free_bytes.store(free_bytes, Relaxed);
        self.room.store(free_bytes.saturating_sub(reserve), Relaxed);
        let holds = crate::feed::holds_of(&*self.core.catalog.read()?, &self.core.layout.load_full())?;
        self.pinned_bytes.store(holds.iter().flatten().map(|hold| hold.bytes).max().unwrap_or(0), Relaxed);
        for shard in
            self.all_hosted().iter().filter(|hosted| hosted.group.leads()).map(|hosted| hosted.shard())
        {
            if surveys || !shard.db.has_leftovers() || !self.sizes.lock().contains_key(&shard.origin.id) {
                let bytes = shard.db.own_bytes()?;
                self.sizes.lock().insert(shard.origin.id, bytes);
            }
        }
        if surveys {
            let hosted = self.hosted.read();
            self.sizes
                .lock()
                .retain(|shard, _| hosted.contains_key(shard) || table.atlas.plot(*shard).is_some());
        }
        self.inflows.lock().retain(|&shift, _| table.atlas.shift(shift).is_some());
        Ok(())
    }

    /// The size that its leader has last given.
    pub fn reported_bytes(&self, shard: ShardId) -> Option<u64> {
        self.sizes.lock().get(&shard).copied()
    }

    /// The free bytes that a job on `hashes` can count on: what a quorum of each shard's live
    /// holders has at least. A job does without the other replicas.
    pub fn get_free_bytes(&self, hashes: HashRange) -> Result<u64> {
        let (table, local_free_bytes) = (self.table(), self.core.site.free_bytes()?);
        let mut by_node: HashMap<_, _> =
            self.live_reports().iter().map(|report| (report.node, report.free_bytes)).collect();
        by_node.insert(self.id, local_free_bytes);
        let by_shard = table.atlas.plots_in(hashes).iter().filter_map(|plot| {
            let mut free_bytes: Vec<_> = plot.holders.iter().filter_map(|node| by_node.get(node)).collect();
            free_bytes.sort_unstable_by_key(|&&bytes| Reverse(bytes));
            free_bytes.get(plot.holders.len() / 2).or(free_bytes.last()).map(|bytes| **bytes)
        });
        Ok(by_shard.min().unwrap_or(local_free_bytes))
    }

    /// Whether it has a capacity to keep to, or is full.
    pub fn is_short_of_room(&self) -> bool {
        self.peers.options.placement.capacity.is_some() || self.room.load(Relaxed) == 0
    }

    /// Notes the ranges of the live nodes that are full.
    pub(super) fn note_full_nodes(&self) {
        let (table, reports) = (self.table(), self.live_reports());
        let full = reports.iter().filter(|report| report.room == 0).flat_map(|report| {
            table
                .atlas
                .plots
                .iter()
                .filter(|plot| plot.is_on(report.node))
                .map(|plot| (plot.hashes, report.node))
        });
        self.full.store(Arc::new(full.collect()));
    }

    /// Every replica stores every put, so one that is full refuses it for all. This comes before any
    /// part of the operation is queued, so a refusal has changed nothing.
    pub fn check_room(&self, operation: &Operation) -> Result<()> {
        let (full, Operation::Writes { writes, .. }) = (self.full.load(), operation) else { return Ok(()) };
        let is_put_in = |hashes: &HashRange| {
            writes.iter().any(|write| write.value().is_some() && hashes.contains(write.hash()))
        };
        full.iter().find(|(hashes, _)| is_put_in(hashes)).map_or(Ok(()), |(_, node)| {
            Err(refused(format_args!(
                "node {node} is nearly out of disk, so its shards take no new data; delete some, free space there, or add a node"
            )))
        })
    }

    /// Lets so many `bytes` of a snapshot or a log in, at the rate of the handoff of `hashes`.
    pub(in crate::cluster) async fn let_in(&self, hashes: HashRange, mut bytes: u64) -> Result<()> {
        while bytes > 0 {
            let table = self.table();
            let shift = table.atlas.shifts_over(hashes).find(|shift| shift.gainer == Some(self.id));
            let Some(shift) = shift.filter(|shift| shift.is_open()) else {
                return table.atlas.holds(self.id, hashes).then_some(()).ok_or_else(|| self.not_held());
            };
            let rate = shift.bytes_per_second_max;
            let step = rate.map_or(bytes, |rate| rate.div_ceil(PACES_PER_SECOND).min(bytes));
            let due = {
                let (mut inflows, now) = (self.inflows.lock(), Instant::now());
                let inflow = inflows.entry(shift.id).or_insert(Inflow { bytes: 0, due: now });
                // Writing takes time too, so it may make up for a little.
                let since = inflow.due.max(now - Duration::from_secs(1) / PACES_PER_SECOND as u32);
                inflow.due =
                    rate.map_or(now, |rate| since + Duration::from_secs_f64(step as f64 / rate as f64));
                inflow.bytes += step;
                Some(inflow.due).filter(|due| *due > now)
            };
            if let Some(due) = due {
                sleep_until(due.into()).await;
            }
            bytes -= step;
        }
        Ok(())
    }
}
