//! The cluster's side of `status`, and where clients are sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Cluster;
use crate::cluster::peer::said;
use crate::cluster::wire::peer::call::Ask;
use crate::ring::admission::Members;
use crate::{
    HashRange, JobStatus, NodeStatus, Part, Placement, ReplicaStatus, Result, ShardId, ShardStatus, Status,
};

impl Cluster {
    /// Where a client had best send the requests for `shard`. `None` if that is here, or not known.
    pub(in crate::cluster) fn better_address(&self, shard: ShardId) -> Option<String> {
        let table = self.table();
        let holder = || table.atlas.plot(shard).map(|plot| self.choose_reader(plot));
        self.peers.address_of(self.leader_of(shard).or_else(holder).filter(|node| *node != self.id)?)
    }

    /// `local_shards`, with the table's in place of those that this node has failed to replace.
    pub fn list_current_shards(&self, local_shards: impl IntoIterator<Item = Part>) -> Vec<Part> {
        let (table, mut shards) = (self.table(), Vec::new());
        for shard in local_shards {
            // A descendant has a higher id than any ancestor.
            let plots = table.atlas.plots_in(shard.hashes);
            if plots[0].shard > shard.id && plots.iter().any(|plot| self.has_failed(self.id, plot.hashes)) {
                shards.extend(plots.iter().map(|plot| Part { id: plot.shard, hashes: plot.hashes }));
            } else {
                shards.push(shard);
            }
        }
        shards.dedup();
        shards
    }

    fn has_running_replica(&self, hashes: HashRange) -> bool {
        self.holds(hashes) && !self.has_failed(self.id, hashes)
    }

    pub(in crate::cluster) fn nodes(&self) -> Vec<NodeStatus> {
        let (reports, coordinator) = (self.live_reports(), self.metadata_group.leader().node);
        let status = |node: &crate::cluster::wire::peer::table::Node| NodeStatus {
            id: node.id,
            address: self.peers.address_of(node.id).unwrap_or_else(|| node.address.clone()),
            is_live: self.is_live(node.id),
            is_coordinator: coordinator == Some(node.id) && self.is_live(node.id),
            faults: reports
                .iter()
                .filter(|report| report.node == node.id)
                .flat_map(|report| report.faults.clone())
                .collect(),
        };
        self.table().nodes.iter().map(status).collect()
    }

    /// Of the shards that do not run on this node, the leaders' figures; from those that answer soon.
    fn far_statuses(self: &Arc<Self>) -> Result<HashMap<ShardId, ShardStatus>> {
        let (cluster, table) = (self.clone(), self.table());
        let far = table.atlas.plots.iter().filter(|plot| !self.has_running_replica(plot.hashes));
        let leaders: BTreeSet<_> =
            far.filter_map(|plot| self.leader_of(plot.shard)).filter(|&node| self.is_live(node)).collect();
        if leaders.is_empty() {
            return Ok(HashMap::new());
        }
        self.wait_for(async move {
            let ask = |node| {
                timeout(cluster.peers.options.election_timeout, cluster.errand(node, 0, Ask::Status(())))
            };
            let answers = join_all(leaders.into_iter().map(ask)).await;
            let shards = answers
                .into_iter()
                .flatten()
                .filter_map(|say| said!(say, Status).ok())
                .flat_map(|status| status.shards);
            shards.map(|shard| Ok((shard.id, shard.try_into()?))).collect()
        })
    }

    /// It answers even without a quorum.
    pub fn describe(self: &Arc<Self>, mut status: Status) -> Result<Status> {
        let (mut far, reports, table) = (self.far_statuses()?, self.live_reports(), self.table());
        let claims =
            reports.iter().flat_map(|report| report.led.iter().map(|led| ((report.node, led.shard), led)));
        let claims: HashMap<_, _> = claims.collect();
        let parts = status.shards.iter().map(|shard| Part { id: shard.id, hashes: shard.hashes });
        let parts = self.list_current_shards(parts);
        let mut local: HashMap<_, _> = status.shards.drain(..).map(|shard| (shard.id, shard)).collect();
        let to_status = |part: Part| local.remove(&part.id).unwrap_or_else(|| ShardStatus::from_part(part));
        status.shards = parts.into_iter().map(to_status).collect();
        for shard in &mut status.shards {
            let (id, is_held) = (shard.id, self.has_running_replica(shard.hashes));
            if !is_held {
                shard.bytes = self.reported_bytes(id).unwrap_or(0);
                far.remove(&id).into_iter().for_each(|leaders| *shard = leaders);
            }
            // A shard has no group here for a moment, when it is born or given up.
            let hosted = self.hosted(id).ok();
            let leader = hosted.as_ref().map(|hosted| hosted.group.leader()).unwrap_or_default();
            let node = self.leader_of(id).filter(|&node| self.is_live(node));
            let led = hosted.as_ref().and_then(|hosted| self.led(hosted));
            let led = led.or_else(|| claims.get(&(node?, id)).copied().cloned()).unwrap_or_default();
            let members =
                hosted.map(|hosted| hosted.group.members()).filter(|own| is_held && !own.nodes.is_empty());
            let mut members = Members::from(members.as_ref().unwrap_or(&led.members));
            // What was gossiped during a handoff may be older than its end.
            if members.voters.is_empty() || !(is_held || table.atlas.is_reserved(shard.hashes)) {
                let voters = table.atlas.plots_in(shard.hashes)[0].holders.clone();
                members = Members { voters, learners: Vec::new() };
            }
            let (voters, nodes) = (
                &members.voters,
                members.voters.iter().chain(&members.learners).copied().collect::<BTreeSet<_>>(),
            );
            let replica = |node| ReplicaStatus {
                node,
                is_voter: voters.contains(&node),
                is_stopped: !self.is_running(node, shard.hashes),
                lag: led.lags.get(&node).copied(),
            };
            shard.placement = Some(Placement {
                leader: node,
                term: leader.term.max(led.term),
                replicas: nodes.into_iter().map(replica).collect(),
            });
        }
        for job in &mut status.jobs {
            let reports = self.job_reports(job.id).into_iter();
            job.replicas = reports
                .filter_map(|(node, report)| Some((node, JobStatus::from(report.state.job?).progress.phase)))
                .collect();
        }
        Ok(Status { nodes: self.nodes(), distribution: Some(self.distribution()), ..status })
    }
}
