//! Changing a group's members, one safe step at a time.

use std::collections::BTreeSet;

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, EmptyNode, Precondition};

use super::{Group, LogId, METADATA, Members};
use crate::cluster::{patiently, unavailable};
use crate::{NodeId, Result};

/// A learner may vote once it is within so many entries of the leader.
const CAUGHT_UP_LAG: u64 = 64;

pub type Change = ChangeMembers<NodeId, EmptyNode>;

impl Group {
    /// The next step towards these `voters`, among these `nodes`. `None` unless it leads, and can take one now.
    pub fn next_change(&self, voters: &[NodeId], nodes: &[NodeId]) -> Option<(Change, Option<LogId>)> {
        let metrics = Some(self.raft().metrics().borrow_watched().clone())
            .filter(|metrics| metrics.replication.is_some())?;
        let (members, since) = (metrics.membership_config.membership(), *metrics.membership_config.log_id());
        Some((self.step_from(members, voters, nodes)?, since))
    }

    fn step_from(&self, members: &Members, voters: &[NodeId], nodes: &[NodeId]) -> Option<Change> {
        let current = match &members.get_joint_config()[..] {
            [only] => only,
            // A leader was lost in the middle of a change.
            joint => return joint.last().cloned().map(Change::ReplaceAllVoters),
        };
        let missing: Vec<_> = nodes.iter().filter(|node| members.get_node(node).is_none()).collect();
        if !missing.is_empty() {
            return Some(Change::AddNodes(missing.into_iter().map(|node| (*node, EmptyNode {})).collect()));
        }
        let fit: BTreeSet<_> = voters
            .iter()
            .copied()
            .filter(|&node| current.contains(&node) || self.has_caught_up(node))
            .collect();
        if fit != *current && fit.len() >= current.len().min(voters.len()) {
            return Some(Change::ReplaceAllVoters(fit));
        }
        let strays: BTreeSet<_> =
            members.non_write_voter_ids().filter(|node| !nodes.contains(node)).collect();
        (!strays.is_empty()).then_some(Change::RemoveNodes(strays))
    }

    /// As its leader knows.
    pub fn has_caught_up(&self, node: NodeId) -> bool {
        self.lags().into_iter().flatten().any(|(member, lag)| member == node && lag < CAUGHT_UP_LAG)
    }

    /// It appends entries, so nothing else may be proposing. It fails unless the present members are
    /// those of the entry `since`. A voter that is removed stays as a learner only in the metadata.
    pub async fn change_members(&self, change: Change, since: Option<LogId>) -> Result<()> {
        let only_if = [Precondition::LastMembershipLogId { last_membership_log_id: since }];
        let raft = self.raft();
        let changed = raft.change_membership_if(change, self.id == METADATA, only_if);
        patiently(async { changed.await.map(drop).map_err(unavailable) }).await
    }
}
