//! The steps of a shift, as changes to the atlas.
//!
//! 1. `Advertise` reserves the range. Shards that straddle its ends are split there.
//! 2. After `Prepared` a gainer copies each shard as a learner, the replicas compare digests, and the
//!    gainer begins to vote.
//! 3. `Commit` changes the holders, and is the only commit point. Before it, `Abort` may come instead.
//! 4. The shedder leaves the groups, or after an abort the gainer does. `Finish` ends the reservation.
//! 5. A shed range is `Secured` once a floor of holders has logged an entry since. Only then does its
//!    old holder delete it, and say that it is `Reclaimed`.
//!
//! A command that does not fit the atlas changes nothing, so each may come late, or twice.

use super::atlas::{Plot, Shift};
use super::slice::outside;
use super::{Atlas, HandoffPhase as Phase, Obstacle, Reason, Retired};
use crate::{HashRange, NodeId, ShardId};

/// How many ended shifts can still be asked about.
const ENDED_SHIFTS_MAX: usize = 64;

#[derive(Clone, Debug)]
pub enum Command {
    /// Its id must be the next.
    Advertise(Shift),
    Prepared(u64),
    /// With each shard of the range, and the replicas of it that agreed.
    Commit(u64, Vec<(ShardId, Vec<NodeId>)>),
    Abort(u64, Obstacle),
    Finish(u64, Phase),
    Secured(NodeId, Retired),
    Reclaimed(NodeId, Retired),
    Block(NodeId, Option<Obstacle>),
    /// Lets a job run.
    Admit(u64),
    /// For a node that has left, and is not heard from.
    Forget(NodeId),
}

impl Atlas {
    pub fn apply(&mut self, command: &Command) {
        self.try_to_apply(command);
    }

    fn try_to_apply(&mut self, command: &Command) -> Option<()> {
        match *command {
            Command::Advertise(shift) => (shift.id == self.last_shift + 1
                && self.obstacle(&shift, |_| true).is_none())
            .then(|| self.advertise(shift))?,
            Command::Prepared(id) => {
                self.is_prepared(self.shift(id)?).then_some(())?;
                self.shift_in(id, Phase::Advertised)?.set_phase(Phase::Confirming);
            }
            Command::Commit(id, ref witnesses) => self.commit(id, witnesses)?,
            Command::Abort(id, obstacle) => {
                let shift = self.shifts.iter_mut().find(|shift| shift.id == id && shift.is_open())?;
                shift.abort = Some(obstacle);
                shift.set_phase(Phase::Aborting);
            }
            Command::Finish(id, phase) => self.finish(id, phase)?,
            Command::Secured(node, retired) => {
                self.host_mut(node)?.retired.iter_mut().find(|own| **own == retired)?.is_safe = true;
            }
            Command::Reclaimed(node, retired) => {
                self.host_mut(node)?.retired.retain(|own| !(own.is_safe && *own == retired));
            }
            Command::Block(node, obstacle) => self.host_mut(node)?.blocked = obstacle,
            Command::Admit(job) => self.admit(job),
            Command::Forget(node) => {
                self.has_left(node).then(|| self.hosts.retain(|host| host.id != node))?
            }
        }
        Some(())
    }

    /// Why `shift` cannot start now.
    pub fn obstacle(&self, shift: &Shift, is_live: impl Fn(NodeId) -> bool) -> Option<Obstacle> {
        if !self.is_possible(shift) || self.is_reserved(shift.hashes) {
            return Some(Reason::Busy.into());
        }
        let lack = |reason, counts: &dyn Fn(NodeId) -> bool| {
            self.plots_in(shift.hashes).iter().find_map(|plot| {
                Some(Obstacle::short_of(reason, Some(plot.shard), shift.shortfall(self.floor, plot, counts)?))
            })
        };
        lack(Reason::NoHolder, &|_| true).or_else(|| lack(Reason::HoldersDown, &is_live))
    }

    /// A split for another shift is no obstacle, since both wait for it before they go on.
    pub fn is_reserved(&self, hashes: HashRange) -> bool {
        self.shifts_over(hashes).next().is_some()
            || self.reshapes_over(hashes).any(|reshape| reshape.is_admitted && !reshape.is_for_shift)
    }

    /// Whether the nodes are where `shift` takes them to be.
    fn is_possible(&self, shift: &Shift) -> bool {
        let plots = self.plots_in(shift.hashes);
        let may_gain = |node| {
            self.host(node).is_some_and(|host| !host.is_leaving) && plots.iter().all(|plot| !plot.is_on(node))
        };
        let is_a_step = |node| {
            let step = self.host(node).and_then(|host| host.shift_to(shift.ring));
            !self.is_shifting(node)
                && step.is_some_and(|step| (step.hashes, step.gainer) == (shift.hashes, shift.gainer))
        };
        shift.gainer.is_none_or(may_gain)
            && shift.shedder.is_none_or(|node| self.holds(node, shift.hashes))
            && if self.is_ring { shift.movers().all(is_a_step) } else { self.has_whole_plots(shift.hashes) }
    }

    fn has_whole_plots(&self, hashes: HashRange) -> bool {
        hashes.is_tiled_by(self.plots_in(hashes).iter().map(|plot| plot.hashes))
    }

    pub(super) fn advertise(&mut self, shift: Shift) {
        self.last_shift = shift.id;
        self.shifts.push(shift);
        for host in self.hosts.iter_mut().filter(|host| shift.movers().any(|mover| mover == host.id)) {
            host.blocked = None;
            // A gainer starts from nothing. It need not wait to delete its old copy, since it is getting a new one.
            let regained = |retired: Retired| {
                let Some(hashes) = retired.hashes.intersection(shift.hashes).filter(|_| !retired.is_safe)
                else {
                    return vec![retired];
                };
                let rest = outside(retired.hashes, hashes).map(|hashes| Retired { hashes, ..retired });
                rest.chain([Retired { hashes, is_safe: true, ..retired }]).collect()
            };
            if shift.gainer == Some(host.id) {
                host.retired = host.retired.iter().copied().flat_map(regained).collect();
            }
        }
    }

    pub(super) fn is_prepared(&self, shift: &Shift) -> bool {
        let mut leftovers =
            shift.gainer.and_then(|node| self.host(node)).into_iter().flat_map(|host| &host.retired);
        self.has_whole_plots(shift.hashes)
            && !self.reshapes_over(shift.hashes).any(|reshape| reshape.is_admitted)
            && !leftovers.any(|retired| retired.hashes.overlaps(shift.hashes))
    }

    fn shift_in(&mut self, id: u64, phase: Phase) -> Option<&mut Shift> {
        self.shifts.iter_mut().find(|shift| shift.id == id && shift.phase() == phase)
    }

    fn commit(&mut self, id: u64, witnesses: &[(ShardId, Vec<NodeId>)]) -> Option<()> {
        let shift = *self.shift(id)?;
        let (places, floor) = (self.places_of(shift.hashes), self.floor);
        let is_vouched_for = |(plot, (shard, nodes)): (&Plot, &(ShardId, Vec<NodeId>))| {
            plot.shard == *shard && shift.shortfall(floor, plot, |node| nodes.contains(&node)).is_none()
        };
        (places.len() == witnesses.len()
            && self.plots[places.clone()].iter().zip(witnesses).all(is_vouched_for))
        .then_some(())?;
        self.shift_in(id, Phase::Confirming)?.set_phase(Phase::Releasing);
        for plot in &mut self.plots[places] {
            plot.holders = shift.holders_after(plot);
            if shift.nonce.is_some() {
                (plot.is_placed, plot.spread) = (true, None);
            }
        }
        self.host_mut(shift.movers().next()?)?.ring = shift.ring;
        Some(())
    }

    fn finish(&mut self, id: u64, phase: Phase) -> Option<()> {
        let shift = *self.shift_in(id, phase).filter(|shift| !shift.is_open())?;
        self.shifts.retain(|other| other.id != id);
        self.ended.push(shift);
        self.ended.drain(..self.ended.len().saturating_sub(ENDED_SHIFTS_MAX));
        let (is_undone, is_ring) = (shift.abort.is_some(), self.is_ring);
        for node in shift.movers() {
            let host = self.host_mut(node)?;
            host.blocked = shift.abort;
            if Some(node) == if is_undone { shift.gainer } else { shift.shedder } {
                host.retired.push(Retired { shift: id, hashes: shift.hashes, is_safe: is_undone });
            }
            // A leave that fails is for the operator to ask for again.
            host.is_leaving &= host.is_lost || !(is_ring && is_undone && shift.ring.is_none());
        }
        Some(())
    }

    /// Whether `node` is leaving, and no group has it any more.
    pub fn has_left(&self, node: NodeId) -> bool {
        self.host(node).is_some_and(|host| host.is_leaving)
            && !self.is_shifting(node)
            && !self.involves(node, HashRange::ALL)
    }
}
