//! Moving a cluster's shards between its nodes.

use super::{AsyncStore, either};
use crate::ring::Relocation;
use crate::store::placement::POLL_INTERVAL;
use crate::{Distribution, Move, NodeId, Result};

/// # Placement
///
/// Each does what the [`Store`](crate::Store)'s method of the same name does.
impl AsyncStore {
    /// Which node holds what, and what is on its way.
    pub async fn distribution(&self) -> Result<Distribution> {
        either!(self, backend => backend.distribution().await)
    }

    /// Moves one replica, and waits until the old one has left the shard's group.
    pub async fn move_shard(&self, request: Move) -> Result<()> {
        let handoff = self.start_move(request).await?;
        self.await_outcome(|distribution| distribution.outcome_of(handoff)).await
    }

    /// Starts a move, and returns the id of its handoff.
    pub async fn start_move(&self, request: Move) -> Result<u64> {
        self.relocate(Relocation::of(request)).await
    }

    /// Hands off all that `node` holds, and waits for that.
    pub async fn drain(&self, node: NodeId) -> Result<()> {
        self.start_drain(node).await?;
        self.await_outcome(|distribution| distribution.outcome_of_drain(node)).await
    }

    /// Like [`Self::drain`], without the wait.
    pub async fn start_drain(&self, node: NodeId) -> Result<()> {
        self.relocate(Relocation::Drain(node)).await.map(drop)
    }

    /// Stops the drain of `node`, or ends its effect.
    pub async fn undrain(&self, node: NodeId) -> Result<()> {
        self.relocate(Relocation::Undrain(node)).await.map(drop)
    }

    /// Has a handoff undone, unless it has committed.
    pub async fn cancel_handoff(&self, handoff: u64) -> Result<()> {
        self.relocate(Relocation::Cancel(handoff)).await.map(drop)
    }

    /// Limits a handoff to so many bytes a second, or lifts the limit, from now on.
    pub async fn set_handoff_rate(&self, handoff: u64, bytes_per_second: Option<u64>) -> Result<()> {
        self.relocate(Relocation::MaxRate(handoff, bytes_per_second)).await.map(drop)
    }

    async fn relocate(&self, request: Relocation) -> Result<u64> {
        either!(self, backend => backend.relocate(request).await)
    }

    async fn await_outcome(&self, outcome: impl Fn(&Distribution) -> Option<Result<()>>) -> Result<()> {
        loop {
            match outcome(&self.distribution().await?) {
                Some(outcome) => return outcome,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }
}
