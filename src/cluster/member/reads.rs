//! Linearizable reads, on any node.
//!
//! A read asks the leader how far the log is committed, and waits until this replica has applied that
//! much. If the shard has stopped by then, its children may have newer writes, so it asks again of them.
//! What the node does not hold, it has a holder read in the same way. `choose_reader` also
//! picks another holder if the local replica has failed, or has delayed a read beyond the failover time.

use std::collections::BTreeMap;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout, timeout_at};

use super::Cluster;
use super::keeper::outdated;
use crate::cluster::peer::Lane;
use crate::cluster::wire::peer::Table;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::reply::Say;
use crate::cluster::{PATIENCE, RETRY_INTERVAL, patiently, unavailable};
use crate::layout::{Layout, shares};
use crate::ring::{Atlas, Plot};
use crate::{ErrorKind, HashRange, NodeId, Part, Result, ShardId};

/// Where to read some hashes.
pub struct Route {
    /// Its shards of `here` hold every write that had been acknowledged.
    pub layout: Arc<Layout>,
    pub here: Vec<HashRange>,
    /// The rest, by a node that is taken to hold them.
    pub far: BTreeMap<NodeId, Vec<HashRange>>,
}

/// What a read does if the local replica has failed or lags.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    OtherReplica,
    WaitForLocal,
}

/// Tries again while the call is unavailable, as when a shard has just moved.
pub(super) async fn persist<T, F: Future<Output = Result<T>>>(call: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(error) if error.kind() == ErrorKind::Unavailable && Instant::now() < deadline => {
                sleep(RETRY_INTERVAL).await
            }
            outcome => return outcome,
        }
    }
}

impl Cluster {
    pub async fn locate(&self, hashes: &[HashRange], fallback: Fallback) -> Result<Route> {
        patiently(async {
            let mut tables = self.metadata.watch();
            let lag_deadline = (fallback == Fallback::OtherReplica)
                .then(|| tokio::time::Instant::now() + self.get_failover_time_max());
            loop {
                let rerouted = self.core.commons.rerouted.listen();
                let table = tables.borrow_and_update().clone();
                let route = self.plan_route(&table.atlas, hashes, fallback);
                let shards = route.layout.shards()?;
                let mut replicas: Vec<_> = route
                    .here
                    .iter()
                    .flat_map(|&hashes| shares(shards, hashes))
                    .map(|(shard, _)| shard.part())
                    .collect();
                replicas.sort_unstable_by_key(|shard| shard.id);
                replicas.dedup();
                let catch_up = async |shard: Part| {
                    let mut caught_up = pin!(self.catch_up_with(shard.id, &table));
                    if let Some(deadline) = lag_deadline {
                        if timeout_at(deadline, &mut caught_up).await.is_ok() {
                            return;
                        }
                        // If another replica can take the read, this fires `rerouted`.
                        self.mark_lagging(shard.hashes);
                    }
                    caught_up.await
                };
                tokio::select! {
                    biased;
                    _ = join_all(replicas.into_iter().map(&catch_up)) => {
                        if Arc::ptr_eq(&route.layout, &self.core.layout.load()) {
                            return Ok(route);
                        }
                    }
                    () = rerouted => {}
                    _ = tables.changed() => {}
                }
            }
        })
        .await
    }

    fn plan_route(&self, atlas: &Atlas, hashes: &[HashRange], fallback: Fallback) -> Route {
        let mut route =
            Route { layout: self.core.layout.load_full(), here: Vec::new(), far: BTreeMap::new() };
        for &hashes in hashes {
            for plot in atlas.plots_in(hashes) {
                let must_wait = fallback == Fallback::WaitForLocal && plot.is_on(self.id);
                let reader = if must_wait { self.id } else { self.choose_reader(plot) };
                let ranges =
                    if reader == self.id { &mut route.here } else { route.far.entry(reader).or_default() };
                ranges.extend(plot.hashes.intersection(hashes));
            }
        }
        route
    }

    pub fn locate_blocking(self: &Arc<Self>, hashes: HashRange, fallback: Fallback) -> Result<Route> {
        let cluster = self.clone();
        self.wait_for(async move { cluster.locate(&[hashes], fallback).await })
    }

    /// The layout to read `hashes` from. It fails unless this node holds them all.
    pub async fn catch_up(&self, hashes: &[HashRange]) -> Result<Arc<Layout>> {
        let Route { layout, far, .. } = self.locate(hashes, Fallback::WaitForLocal).await?;
        far.is_empty().then_some(layout).ok_or_else(|| self.not_held())
    }

    pub(super) fn not_held(&self) -> crate::Error {
        unavailable(format_args!("node {} has no replica of that shard", self.id))
    }

    /// Returns once this node lists the shards of every job that has ended. It needs no shard's quorum.
    pub(super) async fn catch_up_with_layout(&self) -> Result<()> {
        patiently(async {
            self.metadata_group.catch_up().await;
            let table = self.table();
            // Another node may have shown the caller the children of a job that is about to end.
            if let Some((job, _)) = table.running_job().filter(|(_, steering)| steering.is_committing()) {
                let sources: Vec<_> = job.sources.iter().map(|source| source.hashes).collect();
                let _ = timeout(self.get_failover_time_max(), self.locate(&sources, Fallback::WaitForLocal))
                    .await;
            }
            loop {
                let rerouted = self.core.commons.rerouted.listen();
                if outdated(self.core.layout.load().shards()?, &table.catalog.shards).is_empty() {
                    return Ok(());
                }
                rerouted.await;
            }
        })
        .await
    }

    pub fn catch_up_with_layout_blocking(self: &Arc<Self>) -> Result<()> {
        let cluster = self.clone();
        self.wait_for(async move { cluster.catch_up_with_layout().await })
    }

    /// Returns once the local replica of `shard` has every write to its hashes that had been
    /// acknowledged. It never returns for a shard whose job is fenced.
    async fn catch_up_with(&self, shard: ShardId, table: &Table) {
        let hosted = self.hosted_at_last(shard).await;
        hosted.group.catch_up().await;
        let Some(stop) = hosted.replica().stop() else { return };
        let mut applied = hosted.group.applied();
        let resumed = applied.wait_for(|_| !hosted.replica().is_stopped()).map(drop);
        // A source that is only held stays current until the fence commits in the job's last source.
        let confirmed = async {
            let job = table.jobs().find(|(job, _)| job.id == stop.job && stop.fence.is_none());
            if let Some(last_source) = job.and_then(|(job, _)| job.sources.last()) {
                let last_source = self.hosted_at_last(last_source.id).await;
                last_source.group.catch_up().await;
                if !last_source.replica().is_stopped() {
                    return;
                }
            }
            pending().await
        };
        tokio::select! {
            () = resumed => {}
            () = confirmed => {}
        }
    }

    /// This node if its replica is usable, else the leader, which needs one round trip less than others.
    pub(super) fn choose_reader(&self, plot: &Plot) -> NodeId {
        let is_held = plot.is_on(self.id);
        if is_held && !self.has_failed(self.id, plot.hashes) && !self.is_lagging(plot.hashes) {
            return self.id;
        }
        let mut holders = self.leader_of(plot.shard).into_iter().chain(plot.holders.iter().copied());
        let running =
            holders.find(|&node| node != self.id && plot.is_on(node) && self.is_running(node, plot.hashes));
        running.unwrap_or(if is_held { self.id } else { plot.holders[0] })
    }

    fn is_lagging(&self, hashes: HashRange) -> bool {
        self.lagging_ranges.load().iter().any(|lagging| lagging.overlaps(hashes))
    }

    fn mark_lagging(&self, hashes: HashRange) {
        self.lagging_ranges.rcu(|ranges| {
            Vec::from_iter(ranges.iter().copied().filter(|range| *range != hashes).chain([hashes]))
        });
        self.redirect_feeds();
        self.replica_lagged.notify_one();
    }

    /// Takes reads back to each lagging replica once it has caught up.
    pub(super) async fn monitor_lagging_replicas(self: Arc<Self>) {
        loop {
            let ranges = self.lagging_ranges.load_full();
            if ranges.is_empty() {
                self.replica_lagged.notified().await;
            }
            join_all(ranges.iter().map(async |&hashes| {
                if self.locate(&[hashes], Fallback::WaitForLocal).await.is_err() {
                    return sleep(RETRY_INTERVAL).await;
                }
                self.lagging_ranges
                    .rcu(|ranges| Vec::from_iter(ranges.iter().copied().filter(|range| *range != hashes)));
                self.redirect_feeds();
            }))
            .await;
        }
    }

    /// Sets `is_stalled` on each local log whose reads go to another holder, so that its feeds do too.
    pub(super) fn redirect_feeds(&self) {
        let (table, mut has_changed) = (self.table(), false);
        for shard in &self.core.layout.load().shards {
            let mut plots = table.atlas.plots_in(shard.hashes).iter();
            let is_stalled = plots.any(|plot| plot.is_on(self.id) && self.choose_reader(plot) != self.id);
            has_changed |= shard.origin.is_stalled.swap(is_stalled, SeqCst) != is_stalled;
        }
        if has_changed {
            self.core.commons.announce_layout();
        }
    }

    /// Gives up on `call` once `node` falls silent. One that is frozen keeps its connections open.
    pub(super) async fn while_live<T>(
        &self,
        node: NodeId,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silence = async {
            sleep(self.peers.options.beat()).await;
            while self.is_live(node) {
                sleep(self.peers.options.beat()).await;
            }
        };
        tokio::select! {
            biased;
            answer = call => answer,
            () = silence => Err(unavailable(format_args!("node {node} is silent"))),
        }
    }

    /// Has `node`, which may be this one, answer a call that may be large or slow.
    pub(super) async fn errand(self: &Arc<Self>, node: NodeId, shard: ShardId, ask: Ask) -> Result<Say> {
        match node == self.id {
            true => self.answer(shard, ask).await,
            false => self.while_live(node, self.peers.call(node, Lane::Errand, shard, ask)).await,
        }
    }
}
