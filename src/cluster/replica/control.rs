//! What a leader does between two writes: logging a hold, a fence, an abort or an audit, changing
//! its members, or passing its lead on.
//!
//! A step is judged against the applied state, and is appended only directly after that. So every
//! control entry in a log is valid, and applying one needs no check.

use tokio::time::Instant;

use super::Hosted;
use crate::cluster::raft::{Change, Fate, LogId, Proposal, end_of};
use crate::cluster::unavailable;
use crate::cluster::wire::peer::control::Step;
use crate::cluster::wire::peer::{Control, Directed, Directive, ReplicaState};
use crate::error::refused;
use crate::{NodeId, Result};

pub enum Order {
    Direct(Box<Directive>),
    ChangeMembers(Change, Option<LogId>),
}

/// Whether `step` has yet to be logged, and may be. A no, or a refusal, rests on what no later entry
/// changes for this job, so even a leader that is deposed or behind judges rightly.
fn is_due(step: &Step, state: &ReplicaState) -> Result<bool> {
    let stop = state.stop.as_ref();
    let job = match step {
        Step::Audit(_) | Step::Mark(()) if stop.is_some() => {
            return Err(unavailable("the shard is being replaced"));
        }
        Step::Audit(_) | Step::Mark(()) => return Ok(true),
        Step::Abort(job) | Step::Hold(job) => *job,
        Step::Fence(fence) => fence.job.id,
    };
    match (step, stop) {
        (Step::Abort(_), _) if job <= state.aborted_job => Ok(false),
        _ if job <= state.aborted_job => Err(refused("its abort was logged before its fence")),
        // An abort of that job may follow in the log.
        (_, Some(stop)) if stop.job != job => Err(unavailable("the shard has stopped for another job")),
        (Step::Abort(_), Some(stop)) => Ok(stop.fence.is_none()),
        (_, stop) => Ok(stop.is_none()),
    }
}

/// No write is in flight. The last was taken before `drained_at`.
pub async fn carry_out(
    hosted: &Hosted,
    order: Order,
    own: NodeId,
    term: u64,
    drained_at: Instant,
) -> Result<Directed> {
    let (group, replica) = (&hosted.group, hosted.replica());
    let applied = *group.applied().borrow();
    let state = replica.state.lock().clone();
    let fenced_for = state.stop.as_ref().filter(|stop| stop.fence.is_some()).map(|stop| stop.job);
    let unchanged = Directed { fenced_for, end: end_of(applied) };
    let directive = match order {
        Order::Direct(directive) => *directive,
        Order::ChangeMembers(..) if state.stop.is_some() => {
            return Err(unavailable("the shard is being replaced"));
        }
        Order::ChangeMembers(change, since) => {
            return group.change_members(change, since).await.map(|()| unchanged);
        }
    };
    let (mut step, voters) = match directive {
        Directive { yield_to: Some(node), .. } => {
            group.yield_to(node).await;
            return Ok(unchanged);
        }
        Directive { control: Some(Control { step: Some(step) }), voters, .. } if is_due(&step, &state)? => {
            (step, voters)
        }
        _ => return Ok(unchanged),
    };
    if let Step::Hold(_) | Step::Fence(_) = step {
        if state.applied.members.voters() != Some(&voters) {
            // A new leader may not have applied all that its predecessor committed.
            group.reach(group.read_end(false).await?).await;
            let has_moved = *group.applied().borrow() != applied;
            return Err(if has_moved {
                group.leaderless()
            } else {
                refused("its shards' replicas have changed")
            });
        }
        replica.stop.lock().drained_at = Some(drained_at.into_std());
    }
    let mut fenced_for = None;
    if let Step::Fence(fence) = &mut step {
        (fence.proposer, fence.members, fenced_for) = (own, state.applied.members, Some(fence.job.id));
    }
    let proposal = Proposal::new(shardsplit_wal::Kind::Control, &Control { step: Some(step) });
    let (id, fate) = group.propose(proposal, term, applied.ok_or_else(|| group.leaderless())?).await;
    if fate.await == Fate::Applied {
        Ok(Directed { fenced_for, end: id.index + 1 })
    } else {
        Err(group.leaderless())
    }
}
