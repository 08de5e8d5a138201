//! Which change of members a shard's leader may make.
//!
//! The leader notes its members, then reads the atlas linearizably, and proposes the change on the
//! condition that its members are still the ones that it noted. So no request that comes late can
//! undo a later one. A change concerns one node, and never takes a holder out.

use super::{Atlas, HandoffPhase as Phase};
use crate::{NodeId, ShardId};

/// Of a shard's group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    pub voters: Vec<NodeId>,
    pub learners: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    AddLearner(NodeId),
    Promote(NodeId),
    RemoveLearner(NodeId),
    RemoveVoter(NodeId),
}

impl Members {
    pub fn has(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }
}

/// `vouched` is the shift whose gainer has been found to agree with the holders, if one has.
pub fn next_change(atlas: &Atlas, shard: ShardId, members: &Members, vouched: Option<u64>) -> Option<Change> {
    let plot = atlas.plot(shard)?;
    let shift = atlas.shifts_over(plot.hashes).find(|shift| shift.phase() != Phase::Advertised);
    let (entering, exiting) = shift.map_or((None, None), |shift| match shift.phase() {
        Phase::Releasing => (None, shift.shedder),
        Phase::Aborting => (None, shift.gainer),
        _ => (shift.gainer, None),
    });
    if let Some(&stray) = members.learners.iter().find(|&&node| Some(node) != entering) {
        return Some(Change::RemoveLearner(stray));
    }
    match (entering, exiting) {
        (Some(node), _) if !members.has(node) => Some(Change::AddLearner(node)),
        (Some(node), _) if members.learners.contains(&node) && vouched == shift.map(|shift| shift.id) => {
            Some(Change::Promote(node))
        }
        (_, Some(node)) if members.voters.contains(&node) && !plot.is_on(node) => {
            Some(Change::RemoveVoter(node))
        }
        _ => None,
    }
}
