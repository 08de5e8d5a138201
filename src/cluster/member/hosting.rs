//! Running one group for each of the store's shards, and for each parent that others may still need.
//!
//! No message ever creates a group, so none can bring a deleted parent back.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::faults::FAULT_RETRY_INTERVAL;
use crate::async_store::embedded::blocking;
use crate::cluster::peer::{Lane, said};
use crate::cluster::raft::Image;
use crate::cluster::replica::{Hosted, Replica, given_up};
use crate::cluster::wire::peer;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::reply::Say;
use crate::cluster::{patiently, unavailable};
use crate::shard::Shard;
use crate::{NodeId, Result, ShardId};

impl Cluster {
    pub(super) fn hosted(&self, shard: ShardId) -> Result<Arc<Hosted>> {
        let hosted = self.hosted.read().get(&shard).cloned();
        hosted.ok_or_else(|| unavailable(format_args!("node {} has no shard {shard}", self.id)))
    }

    pub(super) fn all_hosted(&self) -> Vec<Arc<Hosted>> {
        self.hosted.read().values().cloned().collect()
    }

    /// It waits for as long as it is polled.
    pub(super) async fn hosted_at_last(&self, shard: ShardId) -> Arc<Hosted> {
        if let Some(hosted) = self.hosted.read().get(&shard) {
            return hosted.clone();
        }
        loop {
            let changed = self.hosted_changed.listen();
            match self.hosted(shard) {
                Ok(hosted) => return hosted,
                Err(_) => changed.await,
            }
        }
    }

    /// Waits a little for a shard that is about to be born: its first votes can outrun this replica's
    /// fence, and they are not sent again.
    pub(super) async fn hosted_soon(&self, shard: ShardId) -> Result<Arc<Hosted>> {
        match self.hosted(shard) {
            Err(error)
                if self
                    .table()
                    .jobs()
                    .any(|(job, _)| job.targets.iter().any(|target| target.id == shard)) =>
            {
                timeout(self.peers.options.election_timeout, self.hosted_at_last(shard))
                    .await
                    .map_err(|_| error)
            }
            hosted => hosted,
        }
    }

    /// `None` during an election.
    pub fn leader_of(&self, shard: ShardId) -> Option<NodeId> {
        let known_locally = self.hosted.read().get(&shard).map(|hosted| hosted.group.leader().node);
        known_locally.unwrap_or_else(|| self.leaders_report(shard).map(|(leader, _)| leader))
    }

    /// Has the leader of `shard` carry `directive` out.
    pub(super) async fn direct(
        self: &Arc<Self>,
        shard: ShardId,
        directive: peer::Directive,
    ) -> Result<peer::Directed> {
        said!(self.ask_leader_of(shard, Ask::Direct(directive)).await, Directed)
    }

    /// Asks the leader of `shard`, wherever that is. It is tried once.
    pub(super) async fn ask_leader_of(self: &Arc<Self>, shard: ShardId, ask: Ask) -> Result<Say> {
        match self.hosted(shard) {
            Ok(hosted) if hosted.group.leads() => self.answer(shard, ask).await,
            Ok(hosted) => patiently(hosted.group.ask_leader(Lane::Pulse, ask)).await,
            // This replica is behind.
            Err(error) => {
                let (leader, _) =
                    self.leaders_report(shard).filter(|(leader, _)| *leader != self.id).ok_or(error)?;
                patiently(self.peers.call(leader, Lane::Pulse, shard, ask)).await
            }
        }
    }

    /// A node takes entries and snapshots only while its own table says so. A leader may be ahead of
    /// that, and then tries again; or it may be deposed, and must not fill what has been given up.
    pub(super) fn check_involved(&self, shard: &Shard) -> Result<()> {
        self.table().atlas.involves(self.id, shard.hashes).then_some(()).ok_or_else(|| self.not_held())
    }

    /// Starts groups as shards appear. A cutover waits for this, so it does nothing else.
    pub(super) async fn host(self: Arc<Self>) {
        while !self.stopping.is_cancelled() {
            let (halted, rerouted) = (self.halted.lock().await, self.core.commons.rerouted.listen());
            let mut shards = self.core.layout.load().shards.clone();
            shards.extend_from_slice(&self.core.fenced.lock());
            shards.sort_by_key(|shard| shard.origin.id);
            shards.dedup_by_key(|shard| shard.origin.id);
            shards
                .retain(|shard| !halted.contains(&shard.origin.id) && self.hosted(shard.origin.id).is_err());
            let outcomes = join_all(shards.into_iter().map(async |shard| {
                let id = shard.origin.id;
                let hosted =
                    Hosted::start(self.core.clone(), &self.peers, self.caller.clone(), shard.clone()).await;
                let hosted = hosted.inspect_err(|error| {
                    self.faults
                        .record_for_shard(shard.part(), format_args!("its replica cannot start: {error}"));
                    // No sequencer takes them, or times them out.
                    shard.fail_requests(given_up);
                })?;
                self.hosted.write().insert(id, hosted);
                self.hosted_changed.notify(usize::MAX);
                crate::Result::Ok(())
            }));
            let has_failed = outcomes.await.iter().any(Result::is_err);
            drop(halted);
            tokio::select! {
                () = rerouted => {}
                () = sleep(FAULT_RETRY_INTERVAL), if has_failed => {}
                () = self.stopping.cancelled() => {}
            }
        }
    }

    /// Runs `work` while the groups of `shards` are stopped. Those that the store still has start again.
    pub(super) fn without_groups<T>(&self, shards: &[ShardId], work: impl FnOnce() -> T) -> T {
        self.halted.blocking_lock().extend(shards);
        let stopped: Vec<_> = shards.iter().filter_map(|shard| self.hosted.write().remove(shard)).collect();
        self.runtime.block_on(join_all(stopped.iter().map(|hosted| hosted.stop())));
        drop(stopped);
        let result = catch_unwind(AssertUnwindSafe(work));
        self.halted.blocking_lock().retain(|shard| !shards.contains(shard));
        self.core.commons.announce_layout();
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Refuses a child whose job has yet to retire here: the catalog cannot name its database.
    pub(in crate::cluster) fn awaiting_snapshot(&self, shard: ShardId) -> Result<Arc<Hosted>> {
        let is_listed = self.core.catalog.read()?.shards.iter().any(|listed| listed.id == shard);
        match is_listed && self.core.layout.load().shard(shard).is_ok() {
            true => {
                self.hosted(shard).and_then(|hosted| self.check_involved(&hosted.shard()).map(|()| hosted))
            }
            false => Err(unavailable(format_args!("shard {shard} is in the middle of a cutover"))),
        }
    }

    /// Undoes the local jobs that read the database of `shard`, which is about to be replaced. The keeper
    /// starts them again once `reshaping` is released.
    pub(super) async fn cancel_local_jobs(&self, shard: ShardId) -> Result<()> {
        let splitter = self.footing.dispatcher.splitter.clone();
        blocking(move || {
            let mut jobs = splitter.jobs();
            jobs.retain(|job| job.parents().iter().any(|parent| parent.id == shard));
            jobs.iter().try_for_each(|job| splitter.cancel(job)).map_err(unavailable)
        })
        .await
    }

    pub(in crate::cluster) async fn install_snapshot(
        self: Arc<Self>,
        shard: ShardId,
        vote: peer::Vote,
        image: Image,
    ) -> Result<peer::Vote> {
        let _reshaping = self.reshaping.lock().await;
        let Image::Received { db, .. } = &image else { unreachable!("it came from another node") };
        let db = db.clone();
        self.cancel_local_jobs(shard).await?;
        let applied = blocking(move || Ok(Replica::load(&db)?.applied(&db))).await?;
        self.awaiting_snapshot(shard)?.group.install(vote, applied, image).await
    }
}
