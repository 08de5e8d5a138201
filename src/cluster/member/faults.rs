//! What has failed on this node, and restarting it.
//!
//! Whoever meets a fault records it again at each retry, and one that is not recorded again expires.
//! So a replica that fails again just after its restart counts as having failed all along.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Cluster;
use crate::async_store::embedded::blocking;
use crate::cluster::raft::Group;
use crate::cluster::wire::peer::report::FailedRange;
use crate::{HashRange, NodeId, Part, Result};

/// Between two attempts at whatever has failed.
pub const FAULT_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const FAULT_LIFETIME: Duration = FAULT_RETRY_INTERVAL.saturating_mul(3);
/// The maximum number of faults that a report names. It counts the others.
const REPORTED_FAULTS_MAX: usize = 4;
/// With less free space, a group that is restarted would fail again at once.
const RESTART_FREE_BYTES_MIN: u64 = 1 << 20;

/// By the name of what has failed.
#[derive(Default)]
pub struct Faults(Mutex<BTreeMap<String, Fault>>);

struct Fault {
    /// Set if it keeps the node from running a replica of these.
    hashes: Option<HashRange>,
    cause: String,
    first_recorded: Instant,
    last_recorded: Instant,
}

impl Faults {
    pub fn record_for_shard(&self, shard: Part, cause: impl Display) {
        self.record(format!("shard {}", shard.id), Some(shard.hashes), cause);
    }

    pub fn record_for_task(&self, task_name: &str, cause: impl Display) {
        self.record(format!("the {task_name} task"), None, cause);
    }

    fn record(&self, name: String, hashes: Option<HashRange>, cause: impl Display) {
        let (mut faults, cause, now) = (self.0.lock(), cause.to_string(), Instant::now());
        let first_recorded = faults.get(&name).map(|fault| fault.first_recorded).unwrap_or_else(|| {
            tracing::error!(%cause, "{name} has failed");
            now
        });
        faults.insert(name, Fault { hashes, cause, first_recorded, last_recorded: now });
    }

    /// The messages and the ranges for a report. It drops the faults that have expired.
    pub fn summarize(&self) -> (Vec<String>, Vec<FailedRange>) {
        let mut faults = self.0.lock();
        for (name, _) in faults.extract_if(.., |_, fault| fault.last_recorded.elapsed() > FAULT_LIFETIME) {
            tracing::info!("{name} has recovered");
        }
        let mut by_age: Vec<_> = faults.iter().collect();
        by_age.sort_by_key(|(_, fault)| fault.first_recorded);
        let reported = by_age.iter().take(REPORTED_FAULTS_MAX);
        let mut messages: Vec<_> = reported.map(|(name, fault)| format!("{name}: {}", fault.cause)).collect();
        if faults.len() > REPORTED_FAULTS_MAX {
            messages.push(format!("{} more: see the node's log", faults.len() - REPORTED_FAULTS_MAX));
        }
        let to_range = |fault: &Fault| {
            let duration_ms = fault.first_recorded.elapsed().as_millis() as u64;
            Some(FailedRange { hashes: fault.hashes?, duration_ms })
        };
        (messages, faults.values().filter_map(to_range).collect())
    }
}

impl Cluster {
    /// Runs `task`, and again whenever it panics. It must end by itself when the node stops.
    pub(super) fn supervise<F>(
        self: &Arc<Self>,
        name: &'static str,
        task: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let cluster = self.clone();
        self.tasks.spawn(async move {
            while let Err(panic) = tokio::spawn(task(cluster.clone())).await {
                cluster.faults.record_for_task(name, panic);
                if !cluster.wait_for_retry().await {
                    return;
                }
            }
        });
    }

    /// Like [`Self::supervise`], for a task that may be cancelled at any point.
    pub(super) fn supervise_until_stopped<F>(self: &Arc<Self>, name: &'static str, task: fn(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.supervise(name, move |cluster| {
            cluster.stopping.clone().run_until_cancelled_owned(task(cluster)).map(drop)
        });
    }

    /// False if the node is stopping.
    async fn wait_for_retry(&self) -> bool {
        self.stopping.run_until_cancelled(sleep(FAULT_RETRY_INTERVAL)).await.is_some()
    }

    /// Records the groups that a storage error has stopped.
    pub(super) fn record_group_faults(&self) {
        if let Some(cause) = self.metadata_group.fault() {
            self.faults.record("the metadata".into(), None, format_args!("its replica has stopped: {cause}"));
        }
        for hosted in self.all_hosted() {
            if let Some(cause) = hosted.group.fault() {
                let shard = hosted.shard().part();
                self.faults.record_for_shard(shard, format_args!("its replica has stopped: {cause}"));
            }
        }
    }

    pub(super) async fn restart_failed_groups(self: Arc<Self>) {
        while self.wait_for_retry().await {
            let mut groups: Vec<_> = self.all_hosted().iter().map(|hosted| hosted.group.clone()).collect();
            groups.push(self.metadata_group.clone());
            groups.retain(|group| group.fault().is_some());
            if groups.is_empty() {
                continue;
            }
            // The heartbeat may not have seen the fault yet.
            self.record_group_faults();
            if self.core.site.free_bytes().is_ok_and(|free_bytes| free_bytes >= RESTART_FREE_BYTES_MIN) {
                join_all(groups.iter().map(async |group| {
                    if let Err(error) = self.restart_group(group).await {
                        tracing::debug!(group = group.id, %error, "cannot restart a replica");
                    }
                }))
                .await;
            }
        }
    }

    async fn restart_group(&self, group: &Group) -> Result<()> {
        let database = self.hosted(group.id).ok().map(|hosted| hosted.shard().db.clone());
        if !blocking(move || Ok(database.is_some_and(|db| db.needs_reopen()))).await? {
            return group.restart().await;
        }
        let _reshaping = self.reshaping.lock().await;
        self.cancel_local_jobs(group.id).await?;
        group.restart().await
    }

    /// Takes the failed ranges from the live nodes' reports.
    pub(super) fn update_failed_ranges(&self) {
        let reports = self.live_reports();
        let ranges = reports
            .iter()
            .flat_map(|report| report.failed_ranges.iter().map(|range| (range.hashes, report.node)));
        self.failed_ranges.store(Arc::new(ranges.collect()));
        self.redirect_feeds();
    }

    /// Whether `node` has reported that it cannot run a replica of some of `hashes`.
    pub(super) fn has_failed(&self, node: NodeId, hashes: HashRange) -> bool {
        self.failed_ranges
            .load()
            .iter()
            .any(|(failed, reporter)| *reporter == node && failed.overlaps(hashes))
    }

    pub(super) fn is_running(&self, node: NodeId, hashes: HashRange) -> bool {
        self.is_live(node) && !self.has_failed(node, hashes)
    }
}
