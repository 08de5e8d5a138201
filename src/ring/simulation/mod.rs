//! The production driver, atlas and admission, in a simulated cluster. Raft is modelled only by what
//! it promises: an entry commits once a majority of the voters has it.

mod balancing;
mod invariants;
mod scenarios;
mod schedules;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::admission::{Change, Members, next_change};
use super::atlas::Shift;
use super::*;
use crate::{Digest, HashRange, NodeId, Part, ShardId};

const STEP: Duration = Duration::from_secs(1);
const FLOOR: u32 = 3;
/// A capacity that no scenario fills.
const AMPLE: u64 = 1 << 40;

#[derive(Clone)]
struct Group {
    hashes: HashRange,
    bytes: u64,
    members: Members,
    /// Stands for the log id of the membership.
    members_since: u64,
    leader: Option<NodeId>,
    /// How many entries are committed.
    end: u64,
    /// How many of them each node has on its disk.
    copies: BTreeMap<NodeId, u64>,
    /// Where the log stood when each former member was removed.
    removed_at: BTreeMap<NodeId, u64>,
    /// The most holders that it has had, up to the floor.
    floor_reached: usize,
}

#[derive(Clone)]
enum Message {
    /// From the coordinator of this term.
    Action(u64, Action),
    Answer(u64, Inquiry, Option<Finding>),
    /// A leader has read the atlas, and proposes this if its members are still those.
    Change(ShardId, u64, Change),
    JobDone(u64),
}

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    NoReservation,
    ReleaseBeforeConfirm,
}

struct World {
    rng: Rng,
    now: Duration,
    options: PlacementOptions,
    atlas: Atlas,
    driver: Driver,
    term: u64,
    has_metadata: bool,
    /// Each node that has crashed or is cut off, and since when.
    away: BTreeMap<NodeId, Duration>,
    full: BTreeSet<NodeId>,
    /// Nodes whose copies differ from the others'.
    damaged: BTreeSet<NodeId>,
    /// Learners that get nothing.
    starved: BTreeSet<NodeId>,
    groups: BTreeMap<ShardId, Group>,
    jobs: BTreeMap<u64, Vec<HashRange>>,
    last_id: u64,
    mail: Vec<(Duration, Message)>,
    /// The share of messages that are lost, and as many are repeated or come very late.
    trouble: f64,
    defect: Option<Defect>,
    /// The commands that have changed the atlas.
    history: Vec<Command>,
}

fn options() -> PlacementOptions {
    let seconds = Duration::from_secs;
    PlacementOptions {
        calm: seconds(3),
        replace_after: seconds(80),
        handoff_stall: seconds(40),
        selector: SelectorOptions { tick: seconds(2), dwell: seconds(20), ..SelectorOptions::default() },
        ..PlacementOptions::default()
    }
}

impl World {
    /// Node 1 has `shards` even shards, with so many `bytes` in all.
    fn new(seed: u64, is_ring: bool, shards: u32, bytes: u64) -> Self {
        let parts: Vec<_> =
            HashRange::ALL.divide(shards).zip(0..).map(|(hashes, id)| Part { id, hashes }).collect();
        let group = |part: &Part| Group {
            hashes: part.hashes,
            bytes: bytes / u64::from(shards),
            members: Members { voters: vec![1], learners: Vec::new() },
            members_since: 0,
            leader: Some(1),
            end: 1,
            copies: [(1, 1)].into(),
            removed_at: BTreeMap::new(),
            floor_reached: 1,
        };
        let founder = Host { id: 1, capacity: Some(AMPLE), coordinate: Some(0), ..Host::default() };
        Self {
            rng: Rng::with_seed(seed),
            now: Duration::ZERO,
            options: options(),
            groups: parts.iter().map(|part| (part.id, group(part))).collect(),
            atlas: Atlas::found(FLOOR, is_ring, founder, parts),
            driver: Driver::new(options()),
            term: 0,
            has_metadata: true,
            away: BTreeMap::new(),
            full: BTreeSet::new(),
            damaged: BTreeSet::new(),
            starved: BTreeSet::new(),
            jobs: BTreeMap::new(),
            last_id: 10_000,
            mail: Vec::new(),
            trouble: 0.0,
            defect: None,
            history: Vec::new(),
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn join(&mut self, host: Host) {
        self.atlas.add_host(Host { capacity: host.capacity.or(Some(AMPLE)), ..host }, None).unwrap();
    }

    fn is_up(&self, node: NodeId) -> bool {
        !self.away.contains_key(&node) && self.atlas.host(node).is_some()
    }

    fn take_down(&mut self, node: NodeId) {
        self.away.entry(node).or_insert(self.now);
    }

    fn replace_coordinator(&mut self) {
        (self.driver, self.term) = (Driver::new(self.options.clone()), self.term + 1);
    }

    fn relocate(&mut self, request: Relocation) -> crate::Result<u64> {
        self.atlas.relocate(request, |node| !self.away.contains_key(&node))
    }

    fn start_job(&mut self, children: Vec<HashRange>, purpose: Purpose) -> crate::Result<()> {
        let (job, hashes) =
            (self.new_id(), HashRange { min: children[0].min, max: children[children.len() - 1].max });
        if self.atlas.reshapes_over(hashes).next().is_some() {
            return Err(crate::error::refused("the shard is in a job"));
        }
        self.atlas.add_job(job, hashes, purpose)?;
        self.jobs.insert(job, children);
        self.send(Message::JobDone(job));
        Ok(())
    }

    fn delay(&mut self) -> Duration {
        STEP * if self.rng.f64() < self.trouble { self.rng.u32(..60) } else { self.rng.u32(..2) }
    }

    fn send(&mut self, message: Message) {
        let due = self.now + self.delay();
        self.mail.push((due, message));
    }

    /// A call that is lost fails, as one over a broken connection does. It may be carried out all the same.
    fn send_unreliably(&mut self, action: Action) {
        let is_lost = self.rng.f64() < self.trouble;
        if let (true, Action::Ask(inquiry)) = (is_lost, &action) {
            self.send(Message::Answer(self.term, inquiry.clone(), None));
        }
        for _ in 0..u8::from(!is_lost) + u8::from(self.rng.f64() < self.trouble) {
            self.send(Message::Action(self.term, action.clone()));
        }
    }

    fn sight(&self) -> Sight {
        // A node that has just gone is still taken to be live.
        let vitals = |node| match self.away.get(&node).map(|since| self.now - *since) {
            Some(silence) if silence >= 2 * STEP => Vitals::Silent(silence),
            _ => Vitals::Live(if self.full.contains(&node) { 0 } else { AMPLE }),
        };
        Sight {
            nodes: self.atlas.hosts.iter().map(|host| (host.id, vitals(host.id))).collect(),
            bytes: self.groups.iter().map(|(shard, group)| (*shard, group.bytes)).collect(),
            leaders: self.groups.iter().filter_map(|(shard, group)| Some((*shard, group.leader?))).collect(),
            ..Sight::default()
        }
    }

    /// One second: clients write, nodes follow the atlas, the coordinator acts, and messages arrive.
    fn step(&mut self) {
        self.now += STEP;
        for shard in self.groups.keys().copied().collect::<Vec<_>>() {
            self.append(shard, None);
            self.remove_strays(shard);
        }
        if self.has_metadata {
            self.reclaim();
            for action in self.driver.tick(&self.atlas, &self.sight(), self.now) {
                self.send_unreliably(action);
            }
        }
        self.rng.shuffle(&mut self.mail);
        let now = self.now;
        for (_, message) in self.mail.extract_if(.., |(due, _)| *due <= now).collect::<Vec<_>>() {
            self.deliver(message);
        }
        self.check(HashRange::ALL);
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.step());
    }

    #[track_caller]
    fn run_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now + STEP * 2000.max(5 * self.atlas.hosts.len() as u32);
        while !holds(self) {
            assert!(self.now < deadline, "it never came to pass: {:#?}", self.atlas);
            self.step();
        }
    }

    fn is_at_rest(&self) -> bool {
        let Atlas { shifts, reshapes, hosts, .. } = &self.atlas;
        shifts.is_empty() && reshapes.is_empty() && hosts.iter().all(|host| host.retired.is_empty())
    }

    /// Commits an entry on a majority of the voters, or of `new_voters`. Each other member may lag.
    fn append(&mut self, shard: ShardId, new_voters: Option<&[NodeId]>) -> bool {
        let Some(group) = self.groups.get(&shard) else { return false };
        let up =
            |nodes: &[NodeId]| nodes.iter().copied().filter(|&node| self.is_up(node)).collect::<Vec<_>>();
        let (electorate, voters) = (up(&group.members.voters), new_voters.unwrap_or(&group.members.voters));
        let (mut present, quorum, learners) = (up(voters), voters.len() / 2 + 1, up(&group.members.learners));
        let group = self.groups.get_mut(&shard).unwrap();
        let has_all = |node: &NodeId| group.copies.get(node) == Some(&group.end);
        let leader = group.leader.filter(|node| electorate.contains(node));
        group.leader = None;
        if electorate.len() <= group.members.voters.len() / 2 {
            return false;
        }
        group.leader = Some(leader.or(electorate.into_iter().find(has_all)).expect("a write is lost"));
        if present.len() < quorum {
            return false;
        }
        group.end += 1;
        self.rng.shuffle(&mut present);
        let learners = learners.into_iter().filter(|node| !self.starved.contains(node));
        for (rank, node) in present.into_iter().chain(learners).enumerate() {
            if rank < quorum || Some(node) == group.leader || self.rng.bool() {
                group.copies.insert(node, group.end);
            }
        }
        true
    }

    /// Those of `nodes` that get a new entry.
    fn reach(&mut self, shard: ShardId, nodes: &[NodeId]) -> Option<Vec<NodeId>> {
        self.append(shard, None).then_some(())?;
        let mut reached = nodes.to_vec();
        reached.retain(|&node| self.is_up(node) && self.groups[&shard].members.has(node));
        let group = self.groups.get_mut(&shard)?;
        reached.iter().for_each(|&node| _ = group.copies.insert(node, group.end));
        Some(reached)
    }

    fn remove_strays(&mut self, shard: ShardId) {
        let Group { members, members_since, .. } = &self.groups[&shard];
        if self.has_metadata
            && !members.learners.is_empty()
            && let Some(change @ Change::RemoveLearner(_)) = next_change(&self.atlas, shard, members, None)
        {
            self.send(Message::Change(shard, *members_since, change));
        }
    }

    /// Each node deletes what it is allowed to.
    fn reclaim(&mut self) {
        let hosts = self.atlas.hosts.iter().filter(|host| self.is_up(host.id));
        let retired = hosts.flat_map(|host| host.retired.iter().map(|retired| (host.id, *retired)));
        for (node, retired) in retired.filter(|(_, retired)| retired.is_safe).collect::<Vec<_>>() {
            for plot in self.atlas.plots_in(retired.hashes) {
                if !self.atlas.must_keep(node, plot.hashes) && !self.atlas.involves(node, plot.hashes) {
                    self.check_deletion(node, plot);
                    self.groups.get_mut(&plot.shard).unwrap().copies.remove(&node);
                }
            }
            self.send_unreliably(Action::Propose(Command::Reclaimed(node, retired)));
        }
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Action(_, Action::Propose(command)) if self.has_metadata => self.apply(command),
            Message::Action(_, Action::Split { shift, shard, children }) => {
                if self.has_metadata && self.groups.contains_key(&shard) {
                    let _ = self.start_job(children, Purpose::Shift(shift));
                }
            }
            Message::Action(term, Action::Ask(inquiry)) => {
                let finding = self.answer(&inquiry);
                self.send(Message::Answer(term, inquiry, finding));
            }
            Message::Action(_, Action::Yield { shard, to }) => {
                if self.reach(shard, &[to]).is_some_and(|reached| reached == [to]) {
                    self.groups.get_mut(&shard).unwrap().leader = Some(to);
                }
            }
            Message::Answer(term, inquiry, finding) if term == self.term => {
                self.driver.hear(&self.atlas, &inquiry, finding, self.now)
            }
            Message::Change(shard, since, change) => self.change_members(shard, since, change),
            Message::JobDone(job) => self.finish_job(job),
            Message::Action(..) | Message::Answer(..) => {}
        }
    }

    fn apply(&mut self, command: Command) {
        let hashes = match &command {
            Command::Advertise(Shift { hashes, .. }) => Some(*hashes),
            Command::Commit(id, _) | Command::Finish(id, _) => {
                self.atlas.shift(*id).map(|shift| shift.hashes)
            }
            _ => None,
        };
        let before = self.atlas.shifts.clone();
        self.atlas.apply(&command);
        if let (Some(Defect::NoReservation), Command::Block(node, Some(obstacle))) = (self.defect, &command)
            && obstacle.reason() == Reason::Busy
            && let Some(shift) = self.atlas.host(*node).and_then(|host| host.shift_to(Some(host.ring? + 1)))
            && (Atlas { shifts: Vec::new(), ..self.atlas.clone() }).obstacle(&shift, |_| true).is_none()
        {
            self.atlas.advertise(Shift { id: self.atlas.last_shift + 1, ..shift });
        }
        hashes.into_iter().for_each(|hashes| self.check(hashes));
        if before != self.atlas.shifts || matches!(command, Command::Block(..)) {
            self.history.push(command);
        }
    }

    fn answer(&mut self, &Inquiry { shift, shard, ref question }: &Inquiry) -> Option<Finding> {
        match question {
            Question::Tend { is_vouched, .. } => {
                (self.has_metadata && self.append(shard, None)).then_some(())?;
                let Group { members, members_since, copies, end, .. } = &self.groups[&shard];
                if let Some(change) = next_change(&self.atlas, shard, members, is_vouched.then_some(shift)) {
                    // The proposal goes on by itself, and may come after anything.
                    self.send(Message::Change(shard, *members_since, change));
                    return None;
                }
                let is_level = members.learners.iter().all(|node| copies.get(node) == Some(end));
                Some(Finding::Members(members.clone(), is_level))
            }
            Question::Digest(nodes) => {
                self.release_early(shift, shard);
                let digest = |node, damaged: &BTreeSet<_>| {
                    (
                        node,
                        Digest {
                            records: if damaged.contains(&node) { node } else { 0 },
                            ..Digest::default()
                        },
                    )
                };
                let reached = self.reach(shard, nodes)?;
                Some(Finding::Digests(reached.into_iter().map(|node| digest(node, &self.damaged)).collect()))
            }
            Question::Witness(nodes) => self.reach(shard, nodes).map(Finding::Witnesses),
        }
    }

    fn release_early(&mut self, shift: u64, shard: ShardId) {
        let shedder = self.atlas.shift(shift).and_then(|shift| shift.shedder);
        if let (Some(Defect::ReleaseBeforeConfirm), Some(node), Some(group)) =
            (self.defect, shedder, self.groups.get(&shard))
        {
            self.send(Message::Change(shard, group.members_since, Change::RemoveVoter(node)));
        }
    }

    fn change_members(&mut self, shard: ShardId, since: u64, change: Change) {
        let Some(group) = self.groups.get(&shard).filter(|group| group.members_since == since) else {
            return;
        };
        let (Change::AddLearner(node)
        | Change::Promote(node)
        | Change::RemoveLearner(node)
        | Change::RemoveVoter(node)) = change;
        let mut members = group.members.clone();
        members.voters.retain(|&other| other != node);
        members.learners.retain(|&other| other != node);
        members.learners.extend(matches!(change, Change::AddLearner(_)).then_some(node));
        members.voters.extend(matches!(change, Change::Promote(_)).then_some(node));
        if self.append(shard, Some(&members.voters)) {
            let group = self.groups.get_mut(&shard).unwrap();
            group.removed_at.extend(matches!(change, Change::RemoveVoter(_)).then_some((node, group.end)));
            (group.members, group.members_since) = (members, group.end);
            let hashes = group.hashes;
            self.check(hashes);
        }
    }

    fn finish_job(&mut self, job: u64) {
        let ranges = self.jobs[&job].clone();
        let hashes = HashRange { min: ranges[0].min, max: ranges[ranges.len() - 1].max };
        let parents: Vec<_> = self.atlas.plots_in(hashes).iter().map(|plot| plot.shard).collect();
        if !(self.has_metadata
            && self.atlas.is_admitted(job)
            && parents.iter().all(|&shard| self.append(shard, None)))
        {
            return self.mail.push((self.now + STEP, Message::JobDone(job)));
        }
        let mut parents: Vec<_> = parents.iter().map(|shard| self.groups.remove(shard).unwrap()).collect();
        parents.iter_mut().for_each(|parent| parent.members.voters.sort_unstable());
        assert!(
            parents.iter().all(|parent| parent.members.voters == parents[0].members.voters),
            "a job's voters differ"
        );
        let bytes: u64 = parents.iter().map(|parent| parent.bytes).sum();
        let children: Vec<_> = ranges.into_iter().map(|hashes| Part { id: self.new_id(), hashes }).collect();
        for child in &children {
            let bytes = (bytes as f64 * child.hashes.width() as f64 / hashes.width() as f64) as u64;
            let removed_at = if parents.len() == 1 { parents[0].removed_at.clone() } else { BTreeMap::new() };
            self.groups
                .insert(child.id, Group { hashes: child.hashes, bytes, removed_at, ..parents[0].clone() });
        }
        self.jobs.remove(&job);
        self.atlas.end_job(job, &children);
        self.check(hashes);
    }
}
