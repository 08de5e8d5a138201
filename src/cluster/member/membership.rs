//! A leader's changes to its group's members, as [`admission`] allows them.

use std::sync::Arc;
use std::time::Duration;

use openraft::EmptyNode;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::async_store::embedded::blocking;
use crate::cluster::raft::{Change as Edit, Group};
use crate::cluster::replica::Hosted;
use crate::cluster::wire::peer::{self, Directive, Tended};
use crate::cluster::{patiently, unavailable};
use crate::ring::admission::{self, Change, Members};
use crate::{HashRange, NodeId, Result, ShardId};

/// A new replica replays a log only if that is this short, and else gets a snapshot.
const REPLAYED_BYTES_MAX: u64 = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

impl From<&peer::Members> for Members {
    fn from(members: &peer::Members) -> Self {
        let votes = |node: &NodeId| members.configs.iter().any(|voters| voters.nodes.contains(node));
        let (voters, learners) = members.nodes.iter().partition(|node| votes(node));
        Self { voters, learners }
    }
}

impl Cluster {
    /// Makes the changes that are due, and says what is committed then. It gives a learner a beat to catch up.
    pub(super) async fn tend(&self, shard: ShardId, vouched: Option<u64>) -> Result<Tended> {
        let hosted = self.hosted(shard)?;
        let Members { voters, learners } = patiently(self.change_members(&hosted, vouched)).await?;
        let level = async {
            while !learners.iter().all(|&node| hosted.group.has_caught_up(node)) {
                sleep(POLL_INTERVAL).await;
            }
        };
        let is_level = timeout(self.peers.options.beat(), level).await.is_ok();
        Ok(Tended { voters, learners, is_level })
    }

    async fn change_members(&self, hosted: &Arc<Hosted>, vouched: Option<u64>) -> Result<Members> {
        let group = &hosted.group;
        loop {
            group.reach(group.read_end(false).await?).await;
            let own = hosted.clone();
            let applied =
                blocking(move || Ok(peer::Applied::from(&own.replica().applied(&own.shard().db)))).await?;
            let since = applied.members_since.map(Into::into);
            // A leader was lost in the middle of a change that had been admitted.
            if let [_, .., last] = &applied.members.configs[..] {
                hosted
                    .change_members(Edit::ReplaceAllVoters(last.nodes.iter().copied().collect()), since)
                    .await?;
                continue;
            }
            self.metadata_group.catch_up().await;
            let (members, table) = (Members::from(&applied.members), self.table());
            let edit = match admission::next_change(&table.atlas, group.id, &members, vouched) {
                None => return Ok(members),
                Some(Change::RemoveVoter(node)) if node == self.id => {
                    let yield_to = Some(
                        self.successor(group, |_| true)
                            .ok_or_else(|| unavailable("no other replica can lead"))?,
                    );
                    hosted.direct(Directive { yield_to, ..Directive::default() }).await?;
                    return Err(group.leaderless());
                }
                Some(Change::AddLearner(node)) => {
                    // The first replicas of a young cluster replay the whole log, which is the feed's history too.
                    if members.voters.len() >= table.atlas.floor as usize {
                        hide_long_log(hosted).await?;
                    }
                    Edit::AddNodes([(node, EmptyNode {})].into())
                }
                Some(Change::Promote(node)) => Edit::AddVoterIds([node].into()),
                Some(Change::RemoveLearner(node)) => Edit::RemoveNodes([node].into()),
                Some(Change::RemoveVoter(node)) => Edit::RemoveVoters([node].into()),
            };
            hosted.change_members(edit, since).await?;
        }
    }

    /// The running voter that `is_wanted` and furthest along, if this node leads `group`.
    pub(super) fn successor(&self, group: &Group, is_wanted: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let (voters, mut fit) = (group.members().voters()?.to_vec(), group.lags()?);
        let hashes = self.table().atlas.plot(group.id).map_or(HashRange::ALL, |plot| plot.hashes);
        fit.retain(|(node, _)| {
            *node != self.id && voters.contains(node) && self.is_running(*node, hashes) && is_wanted(*node)
        });
        fastrand::shuffle(&mut fit);
        fit.into_iter().min_by_key(|(_, lag)| *lag).map(|(node, _)| node)
    }

    /// Removes the learners that a request which came late has added.
    pub(super) async fn remove_strays(self: Arc<Self>) {
        loop {
            sleep(self.peers.options.election_timeout).await;
            for hosted in self.all_hosted().into_iter().filter(|hosted| hosted.group.leads()) {
                let (shard, members) = (hosted.group.id, Members::from(&hosted.group.members()));
                let due = || admission::next_change(&self.table().atlas, shard, &members, None);
                if !members.learners.is_empty() && matches!(due(), Some(Change::RemoveLearner(_))) {
                    let _ = self.tend(shard, None).await;
                }
            }
        }
    }
}

/// A snapshot is smaller than a long log, quicker to take in, and can be throttled.
async fn hide_long_log(hosted: &Hosted) -> Result<()> {
    let (log, shard) = (&hosted.group.log, hosted.shard());
    if log.floor().is_none() && shard.origin.log.bytes_from(0) > REPLAYED_BYTES_MAX {
        blocking(move || shard.flush()).await?;
        while log.floor().is_none() {
            hosted.group.hide_below(1).await?;
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}
