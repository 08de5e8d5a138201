//! Moving a cluster's shards between its nodes.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::Cluster;
use crate::error::refused;
use crate::ring::Relocation;
use crate::{Distribution, Move, NodeId, Result, Store};

/// Between two looks at a handoff that is waited for.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// # Placement
///
/// These are for a cluster. Reads and writes go on through every handoff, and none leaves a shard
/// with fewer replicas than the floor: a request that would is [refused](crate::ErrorKind::Refused).
impl Store {
    /// Which node holds what, and what is on its way.
    pub fn distribution(&self) -> Result<Distribution> {
        let cluster = self.own_cluster()?;
        if cluster.is_in_touch() {
            cluster.catch_up_with_table()?;
        }
        Ok(cluster.distribution())
    }

    /// Moves one replica, and waits until the old one has left the shard's group.
    pub fn move_shard(&self, request: Move) -> Result<()> {
        let handoff = self.start_move(request)?;
        self.await_outcome(|distribution| distribution.outcome_of(handoff))
    }

    /// Starts a move, and returns the id of its handoff. The balancer then leaves that shard alone,
    /// until a node joins.
    pub fn start_move(&self, request: Move) -> Result<u64> {
        self.relocate(Relocation::of(request))
    }

    /// Hands off all that `node` holds, and waits for that. The node may be dead.
    pub fn drain(&self, node: NodeId) -> Result<()> {
        self.start_drain(node)?;
        self.await_outcome(|distribution| distribution.outcome_of_drain(node))
    }

    /// Like [`Self::drain`], without the wait.
    pub fn start_drain(&self, node: NodeId) -> Result<()> {
        self.relocate(Relocation::Drain(node)).map(drop)
    }

    /// Stops the drain of `node`, or ends its effect, so that the node gets shards again.
    pub fn undrain(&self, node: NodeId) -> Result<()> {
        self.relocate(Relocation::Undrain(node)).map(drop)
    }

    /// Has a handoff undone. It is refused once that has committed.
    pub fn cancel_handoff(&self, handoff: u64) -> Result<()> {
        self.relocate(Relocation::Cancel(handoff)).map(drop)
    }

    /// Limits a handoff to so many bytes a second, or lifts the limit, from now on.
    pub fn set_handoff_rate(&self, handoff: u64, bytes_per_second: Option<u64>) -> Result<()> {
        self.relocate(Relocation::MaxRate(handoff, bytes_per_second)).map(drop)
    }

    pub(crate) fn relocate(&self, request: Relocation) -> Result<u64> {
        self.own_cluster()?.relocate(request.into())
    }

    fn await_outcome(&self, outcome: impl Fn(&Distribution) -> Option<Result<()>>) -> Result<()> {
        loop {
            match outcome(&self.distribution()?) {
                Some(outcome) => return outcome,
                None => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    pub(crate) fn own_cluster(&self) -> Result<Arc<Cluster>> {
        self.core()
            .cluster()?
            .ok_or_else(|| refused("the store stands alone; have other nodes join it first"))
    }
}
