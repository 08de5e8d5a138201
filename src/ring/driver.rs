//! The coordinator's part in placement. It keeps nothing that a successor cannot find out again.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::admission::Members;
use super::atlas::Shift;
use super::balancer::Balancer;
use super::roaming::Roaming;
use super::run::Run;
use super::sight::Scale;
use super::{Atlas, Command, HandoffPhase, Obstacle, PlacementOptions, Sight};
use crate::{Digest, HashRange, NodeId, ShardId};

/// How many shards of one range are worked on at once.
pub(super) const INQUIRIES_MAX: usize = 16;

#[derive(Clone, Debug)]
pub enum Action {
    Propose(Command),
    /// Split `shard` for `shift`, by linking.
    Split {
        shift: u64,
        shard: ShardId,
        children: Vec<HashRange>,
    },
    /// Each must be answered through [`Driver::hear`], if only with a failure.
    Ask(Inquiry),
    Yield {
        shard: ShardId,
        to: NodeId,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Inquiry {
    pub shift: u64,
    pub shard: ShardId,
    pub question: Question,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// Has the leader make the changes of members that are due in this phase, and say what it has then.
    Tend { phase: HandoffPhase, is_vouched: bool },
    /// What are these replicas' digests, at one new offset?
    Digest(Vec<NodeId>),
    /// Which of these replicas have stored a new entry?
    Witness(Vec<NodeId>),
}

#[derive(Clone, Debug)]
pub enum Finding {
    /// They are committed. The flag says that every learner has caught up.
    Members(Members, bool),
    /// Of those that answered.
    Digests(Vec<(NodeId, Digest)>),
    Witnesses(Vec<NodeId>),
}

pub struct Driver {
    options: PlacementOptions,
    runs: BTreeMap<u64, Run>,
    /// By the shift that has retired a range: whether each shard there is secured, or only asked about.
    securing: HashMap<(u64, ShardId), bool>,
    /// Until when each node whose last shift failed is left alone.
    rests: HashMap<NodeId, Duration>,
    roaming: Roaming,
    balancer: Balancer,
}

/// One tick's work. Its atlas has the commands that it has proposed so far.
pub(super) struct Turn<'a> {
    pub atlas: Cow<'a, Atlas>,
    pub scale: Scale<'a>,
    pub sight: &'a Sight,
    pub options: &'a PlacementOptions,
    pub now: Duration,
    rests: &'a HashMap<NodeId, Duration>,
    pub actions: Vec<Action>,
}

impl Turn<'_> {
    pub fn propose(&mut self, command: Command) {
        self.atlas.to_mut().apply(&command);
        self.actions.push(Action::Propose(command));
    }

    pub fn obstacle(&self, shift: &Shift) -> Option<Obstacle> {
        self.atlas.obstacle(shift, |node| self.sight.is_running(node, shift.hashes))
    }

    pub fn start(&mut self, shift: Shift) -> Result<(), Obstacle> {
        self.obstacle(&shift).map_or(Ok(()), Err)?;
        let (id, bytes_per_second_max) = (self.atlas.last_shift + 1, self.options.move_rate);
        self.propose(Command::Advertise(Shift { id, bytes_per_second_max, ..shift }));
        Ok(())
    }

    pub fn block(&mut self, node: NodeId, obstacle: Option<Obstacle>) {
        if self.atlas.host(node).is_some_and(|host| host.blocked != obstacle) {
            self.propose(Command::Block(node, obstacle));
        }
    }

    pub fn is_resting(&self, node: NodeId) -> bool {
        self.rests.contains_key(&node)
    }

    /// Whether a node on a ring has room for `hashes` beside its slice.
    pub fn fits_on_ring(&self, node: NodeId, hashes: HashRange) -> bool {
        self.atlas.host(node).is_some_and(|host| {
            let used = host.slice().map_or(0, |slice| self.scale.bytes_in(slice));
            self.options.selector.fits(used + self.scale.bytes_in(hashes), host.capacity())
        })
    }
}

impl Driver {
    pub fn new(options: PlacementOptions) -> Self {
        Self {
            options,
            runs: BTreeMap::new(),
            securing: HashMap::new(),
            rests: HashMap::new(),
            roaming: Roaming::default(),
            balancer: Balancer::default(),
        }
    }

    /// The smoothed depth of each node on a ring that has been sampled.
    pub fn depths(&self) -> HashMap<NodeId, f64> {
        self.roaming.depths()
    }

    /// What to do now. `now` is on any clock that never goes back. An action that is lost is given again.
    pub fn tick(&mut self, atlas: &Atlas, sight: &Sight, now: Duration) -> Vec<Action> {
        self.note_endings(atlas, now);
        let (scale, options, rests) = (Scale::new(atlas, sight), &self.options, &self.rests);
        let turn =
            &mut Turn { atlas: Cow::Borrowed(atlas), scale, sight, options, now, rests, actions: Vec::new() };
        for shift in &atlas.shifts {
            self.runs.entry(shift.id).or_insert_with(|| Run::new(*shift, now)).advance(shift, turn);
        }
        for reshape in atlas.reshapes.iter().filter(|reshape| atlas.may_admit(reshape)) {
            turn.propose(Command::Admit(reshape.job));
        }
        secure(atlas, &mut self.securing, turn);
        for host in &atlas.hosts {
            if (host.is_lost || sight.is_silent_for(host.id, options.replace_after))
                && atlas.has_left(host.id)
            {
                turn.propose(Command::Forget(host.id));
            }
        }
        if atlas.is_ring {
            self.roaming.steer(atlas, turn)
        } else {
            self.balancer.place(turn)
        }
        self.balancer.share_leads(turn);
        std::mem::take(&mut turn.actions)
    }

    fn note_endings(&mut self, atlas: &Atlas, now: Duration) {
        self.rests.retain(|_, until| *until > now);
        self.runs.retain(|&id, run| {
            let is_running = atlas.shift(id).is_some();
            for node in run.shift.movers().filter(|_| !is_running) {
                self.roaming.restart(node, now);
                if atlas.ended.iter().any(|ended| ended.id == id && ended.abort.is_some()) {
                    self.rests.insert(node, now + self.options.selector.tick);
                }
            }
            is_running
        });
    }

    /// Takes the answer to `inquiry`, or `None` if there will be none.
    pub fn hear(&mut self, atlas: &Atlas, inquiry: &Inquiry, finding: Option<Finding>, now: Duration) {
        let key = (inquiry.shift, inquiry.shard);
        match (&inquiry.question, finding) {
            (Question::Witness(_), Some(Finding::Witnesses(nodes)))
                if nodes.len() >= atlas.floor as usize =>
            {
                self.securing.insert(key, true);
            }
            (Question::Witness(_), _) => _ = self.securing.remove(&key),
            (_, finding) => self
                .runs
                .get_mut(&inquiry.shift)
                .into_iter()
                .for_each(|run| run.hear(atlas, inquiry, &finding, now)),
        }
    }
}

/// Lets nodes delete what they have shed, once a floor of holders is known to have every write.
fn secure(atlas: &Atlas, securing: &mut HashMap<(u64, ShardId), bool>, turn: &mut Turn) {
    let waiting = || {
        let retired =
            atlas.hosts.iter().flat_map(|host| host.retired.iter().map(|retired| (host.id, *retired)));
        retired.filter(|(_, retired)| !retired.is_safe)
    };
    securing.retain(|(shift, _), _| waiting().any(|(_, retired)| retired.shift == *shift));
    for (node, retired) in waiting() {
        let (shift, plots) = (retired.shift, atlas.plots_in(retired.hashes));
        let open: Vec<_> =
            plots.iter().filter(|plot| securing.get(&(shift, plot.shard)) != Some(&true)).collect();
        if open.is_empty() {
            turn.propose(Command::Secured(node, retired));
        }
        for plot in open.into_iter().take(INQUIRIES_MAX) {
            let live: Vec<_> = plot
                .holders
                .iter()
                .copied()
                .filter(|&node| turn.sight.is_running(node, plot.hashes))
                .collect();
            if live.len() >= atlas.floor as usize && securing.insert((shift, plot.shard), false).is_none() {
                turn.actions.push(Action::Ask(Inquiry {
                    shift,
                    shard: plot.shard,
                    question: Question::Witness(live),
                }));
            }
        }
    }
}
