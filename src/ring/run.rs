//! Taking one shift to its end.

use std::collections::HashMap;
use std::time::Duration;

use super::atlas::{Plot, Shift};
use super::driver::{INQUIRIES_MAX, Turn};
use super::{Action, Atlas, Command, Finding, HandoffPhase as Phase, Inquiry, Obstacle, Question, Reason};
use crate::{Digest, NodeId, ShardId};

/// What a coordinator remembers of a shift. A successor compares the digests again.
pub struct Run {
    /// As it was last seen.
    pub shift: Shift,
    began: Duration,
    progressed: Duration,
    /// How many shards its range had then, and how many bytes had been copied.
    marks: (usize, u64),
    steps: HashMap<ShardId, Step>,
    asked: HashMap<ShardId, Question>,
    mismatch: Option<Obstacle>,
}

/// How far one shard is in the present phase. The lists are of the replicas that agreed.
#[derive(Clone, PartialEq)]
enum Step {
    /// Its gainer is catching up, or a node is being removed.
    Tend,
    Compare,
    Promote(Vec<NodeId>),
    Done(Vec<NodeId>),
}

impl Run {
    pub fn new(shift: Shift, now: Duration) -> Self {
        let (steps, asked) = Default::default();
        Self { shift, began: now, progressed: now, marks: (0, 0), steps, asked, mismatch: None }
    }

    pub fn advance(&mut self, shift: &Shift, turn: &mut Turn) {
        if std::mem::replace(&mut self.shift, *shift).phase != shift.phase {
            *self = Self { began: self.began, ..Self::new(*shift, turn.now) };
        }
        let plots = turn.atlas.plots_in(shift.hashes).to_vec();
        let received = turn.sight.received.get(&shift.id).copied().unwrap_or(self.marks.1);
        if std::mem::replace(&mut self.marks, (plots.len(), received)) != self.marks {
            self.progressed = turn.now;
        }
        let is_stalled = turn.now - self.progressed >= turn.options.handoff_stall;
        if !shift.is_open() {
            shift
                .movers()
                .filter(|_| is_stalled)
                .for_each(|node| turn.block(node, Some(Reason::Stalled.into())));
        } else if let Some(obstacle) = self.reason_to_abort(is_stalled, turn) {
            return turn.propose(Command::Abort(shift.id, obstacle));
        } else if is_stalled {
            return;
        }
        match shift.phase() {
            Phase::Advertised => self.prepare(&plots, turn),
            _ => self.work_through(&plots, turn),
        }
    }

    fn reason_to_abort(&self, is_stalled: bool, turn: &Turn) -> Option<Obstacle> {
        // A digest of a large shard says nothing until it is done.
        let is_digesting = self.asked.values().any(|question| matches!(question, Question::Digest(_)));
        let is_late = is_stalled && !is_digesting || turn.now - self.began >= turn.options.handoff_time_max;
        let is_overfull = self.shift.gainer.is_some_and(|node| {
            turn.sight.room(node) == Some(0)
                || turn.atlas.is_ring && !turn.fits_on_ring(node, self.shift.hashes)
        });
        let reason = is_overfull.then_some(Reason::NoCapacity).or(is_late.then_some(Reason::Timeout));
        self.mismatch.or(reason.map(Into::into))
    }

    fn prepare(&self, plots: &[Plot], turn: &mut Turn) {
        let Shift { id, hashes, .. } = self.shift;
        let cut = |plot: &Plot| {
            let ends = hashes.min.checked_sub(1).into_iter().chain([hashes.max]);
            let points: Vec<_> =
                ends.filter(|end| (plot.hashes.min..plot.hashes.max).contains(end)).collect();
            let children = plot.hashes.split_at(&points).filter(|children| children.len() > 1)?;
            Some(Action::Split { shift: id, shard: plot.shard, children })
        };
        if turn.atlas.is_prepared(&self.shift) {
            turn.propose(Command::Prepared(id));
        } else if turn.atlas.reshapes_over(hashes).next().is_none() {
            turn.actions.extend(plots.iter().find_map(cut));
        }
    }

    fn work_through(&mut self, plots: &[Plot], turn: &mut Turn) {
        let (shift, floor, sight) = (self.shift, turn.atlas.floor, turn.sight);
        let is_confirming = shift.phase() == Phase::Confirming;
        let is_needless = |plot: &Plot| !is_confirming && self.exiting().is_none_or(|node| plot.is_on(node));
        let first_step = |plot| match shift.gainer {
            _ if is_needless(plot) => Step::Done(Vec::new()),
            None if is_confirming => Step::Compare,
            _ => Step::Tend,
        };
        let first_steps: Vec<_> = plots.iter().map(first_step).collect();
        let (mut done, mut at_work) = (Vec::new(), 0);
        for (plot, first_step) in plots.iter().zip(first_steps) {
            let step = self.steps.entry(plot.shard).or_insert(first_step);
            let suffice = |nodes: &[NodeId]| {
                shift
                    .shortfall(floor, plot, |node| {
                        nodes.contains(&node) && sight.is_running(node, plot.hashes)
                    })
                    .is_none()
            };
            let question = match step {
                Step::Done(witnesses) if !is_confirming || suffice(witnesses) => {
                    done.push((plot.shard, witnesses.clone()));
                    continue;
                }
                // If a witness has fallen silent, others may stand in for it.
                Step::Compare | Step::Done(_) => {
                    let Some(nodes) = [shift.holders_after(plot), everyone(&shift, plot)]
                        .into_iter()
                        .find(|nodes| suffice(nodes))
                    else {
                        continue;
                    };
                    Question::Digest(nodes)
                }
                Step::Tend => Question::Tend { phase: shift.phase(), is_vouched: false },
                Step::Promote(_) => Question::Tend { phase: shift.phase(), is_vouched: true },
            };
            at_work += 1;
            if at_work <= INQUIRIES_MAX && !self.asked.contains_key(&plot.shard) {
                self.asked.insert(plot.shard, question.clone());
                turn.actions.push(Action::Ask(Inquiry { shift: shift.id, shard: plot.shard, question }));
            }
        }
        // A node that only moves out must be there to see it. One that leaves need not be.
        let is_awaited = shift.ring.is_some() && !shift.movers().all(|node| sight.is_live(node));
        if done.len() == plots.len() && !is_confirming {
            turn.propose(Command::Finish(shift.id, shift.phase()));
        } else if done.len() == plots.len() && !is_awaited {
            turn.propose(Command::Commit(shift.id, done));
        }
    }

    /// The node that is to leave the groups, once the shift is decided.
    fn exiting(&self) -> Option<NodeId> {
        if self.shift.abort.is_some() { self.shift.gainer } else { self.shift.shedder }
    }

    pub fn hear(&mut self, atlas: &Atlas, inquiry: &Inquiry, finding: &Option<Finding>, now: Duration) {
        let (shard, shift) = (inquiry.shard, self.shift);
        if self.asked.get(&shard) != Some(&inquiry.question) {
            return;
        }
        self.asked.remove(&shard);
        let next = match (finding, &inquiry.question, self.steps.get(&shard)) {
            (Some(Finding::Members(members, _)), ..) if !shift.is_open() => {
                self.exiting().is_some_and(|node| !members.has(node)).then(|| Step::Done(Vec::new()))
            }
            (Some(Finding::Members(members, _)), _, Some(Step::Promote(witnesses))) => shift
                .gainer
                .is_some_and(|node| members.voters.contains(&node))
                .then(|| Step::Done(witnesses.clone())),
            (Some(Finding::Members(members, is_level)), ..) => {
                shift.gainer.is_some_and(|node| members.has(node) && *is_level).then_some(Step::Compare)
            }
            (Some(Finding::Digests(digests)), Question::Digest(asked), _) => {
                atlas.plot(shard).and_then(|plot| self.compare(atlas.floor, plot, digests, asked.len()))
            }
            _ => None,
        };
        if let Some(next) = next {
            self.steps.insert(shard, next);
            self.progressed = now;
        }
    }

    fn compare(
        &mut self,
        floor: u32,
        plot: &Plot,
        digests: &[(NodeId, Digest)],
        asked: usize,
    ) -> Option<Step> {
        let mut camps: Vec<(Digest, Vec<NodeId>)> = Vec::new();
        for &(node, digest) in digests {
            match camps.iter_mut().find(|(shared, _)| *shared == digest) {
                Some((_, nodes)) => nodes.push(node),
                None => camps.push((digest, vec![node])),
            }
        }
        // Any camp that suffices has a majority, so it is the largest.
        let witnesses = camps.into_iter().map(|(_, nodes)| nodes).max_by_key(Vec::len)?;
        match self.shift.shortfall(floor, plot, |node| witnesses.contains(&node)) {
            None if self.shift.gainer.is_some() => return Some(Step::Promote(witnesses)),
            None => return Some(Step::Done(witnesses)),
            Some(counts) if digests.len() == asked => {
                self.mismatch = Some(Obstacle::short_of(Reason::DigestMismatch, Some(plot.shard), counts));
            }
            Some(_) => {}
        }
        None
    }
}

fn everyone(shift: &Shift, plot: &Plot) -> Vec<NodeId> {
    plot.holders.iter().copied().chain(shift.gainer).collect()
}
