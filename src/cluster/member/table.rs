//! The table, and the rules for changing it. All here is pure.

use std::sync::Arc;

use shardsplit_split::JobRecord;

use crate::async_store::request::{JobState, Steer};
use crate::cluster::unavailable;
use crate::cluster::wire::peer::amendment::{Change, Reclaimed, Start};
use crate::cluster::wire::peer::table::{Ended, Node, Steering};
use crate::cluster::wire::peer::{JoinRequest, Report, Table};
use crate::cluster::wire::{own, take_manner};
use crate::dispatch::Manner;
use crate::error::{invalid, refused};
use crate::ring::{Action, Command, Host, Purpose};
use crate::{Error, ErrorKind, HashRange, JobStatus, NodeId, Part, Progress, Result, Strategy};

/// How many ended jobs can still be asked about.
const ENDED_JOBS_MAX: usize = 16;
/// Each node reports to every other.
const NODES_MAX: usize = 64;
/// So many nodes vote on the metadata, or as many as the floor if that is more.
const VOTERS_MIN: usize = 3;

pub fn status_of(job: &JobRecord, progress: Progress) -> JobStatus {
    let (parents, children) = (job.sources.clone(), job.targets.clone());
    JobStatus { id: job.id, strategy: job.strategy(), parents, children, progress, replicas: Vec::new() }
}

impl Steering {
    /// A hold or a fence may be in a source's log.
    pub fn is_committing(&self) -> bool {
        !self.voters.is_empty()
    }
}

impl Ended {
    pub fn job(&self) -> u64 {
        self.state.job.as_ref().map_or(0, |job| job.id)
    }
}

impl Table {
    pub fn jobs(&self) -> impl Iterator<Item = (&JobRecord, &Steering)> + Clone {
        self.catalog.jobs.iter().zip(&self.steering)
    }

    /// The cluster runs one job at a time.
    pub fn running_job(&self) -> Option<(&JobRecord, &Steering)> {
        let committing = self.jobs().find(|(_, steering)| steering.is_committing());
        committing.or_else(|| {
            self.jobs().find(|(job, steering)| !steering.is_paused && self.atlas.is_admitted(job.id))
        })
    }

    /// Whether the job has been in a table, and is not in this one.
    pub fn has_ended(&self, job: u64) -> bool {
        job <= self.catalog.last_job && self.steering.iter().all(|steering| steering.job != job)
    }

    pub fn steering_mut(&mut self, job: u64) -> Option<&mut Steering> {
        self.steering.iter_mut().find(|steering| steering.job == job)
    }

    /// Makes `change`. See `Amended` for the result.
    pub fn amend(&mut self, change: Change, is_live: impl Fn(NodeId) -> bool) -> Result<u64> {
        match change {
            Change::Join(request) => return self.admit(request, is_live),
            Change::Start(start) => return self.start_job(start),
            Change::Steer(request) => {
                self.steer_job(request.id, request.steer.unwrap_or_default().try_into()?)
            }
            Change::Relocate(request) => return self.atlas.relocate(request.try_into()?, is_live),
            Change::Reclaimed(Reclaimed { node, retired }) => {
                self.atlas.apply(&Command::Reclaimed(node, retired))
            }
            Change::RenewOxiaMap(timeout_ms) => self.catalog.renew_oxia_map(timeout_ms),
            Change::ExpireOxiaMap(renewal_count) => self.catalog.oxia_map.expire_lease(renewal_count),
            Change::Policy(policy) => self.catalog.policy = Some(policy),
            Change::Pin(pin) => self.catalog.set_pin(pin),
            Change::Unpin(name) => return Ok(self.catalog.remove_pin(&name).into()),
        }
        Ok(0)
    }

    /// A node that has lost its disk comes back under a new id, and takes the old one's place.
    fn admit(
        &mut self,
        JoinRequest { address, nonce, host, is_ring, .. }: JoinRequest,
        is_live: impl Fn(NodeId) -> bool,
    ) -> Result<NodeId> {
        if let Some(admitted) = self.nodes.iter().find(|node| node.join_nonce == nonce) {
            return Ok(admitted.id);
        }
        if is_ring.is_some_and(|is_ring| is_ring != self.atlas.is_ring) {
            return Err(refused(if self.atlas.is_ring {
                "the cluster is a ring"
            } else {
                "the cluster is balanced, and no ring"
            }));
        }
        let former = self.nodes.iter().find(|node| node.address == address).map(|node| node.id);
        if let Some(node) = former.filter(|&node| is_live(node)) {
            return Err(unavailable(format_args!("node {node} has the address {address}, and is running")));
        }
        self.nodes.retain(|node| Some(node.id) != former);
        self.voters.retain(|&node| Some(node) != former);
        if self.nodes.len() >= NODES_MAX {
            return Err(refused(format!("a cluster has at most {NODES_MAX} nodes")));
        }
        self.last_node += 1;
        self.nodes.push(Node { id: self.last_node, address, join_nonce: nonce });
        self.atlas.add_host(Host { id: self.last_node, ..host }, former)?;
        if self.voters.len() < self.voters_wanted() {
            self.voters.push(self.last_node);
        }
        Ok(self.last_node)
    }

    fn voters_wanted(&self) -> usize {
        VOTERS_MIN.max(self.atlas.floor as usize)
    }

    /// A voter that is leaving or `is_gone` stays one until a live node can take its place, or it has left.
    fn next_voters(&self, reports: &[Arc<Report>], is_gone: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let stays =
            |node: NodeId| self.atlas.host(node).is_some_and(|host| !host.is_leaving) && !is_gone(node);
        let (mut voters, mut departing): (Vec<_>, Vec<_>) =
            self.voters.iter().partition(|&&node| stays(node));
        departing.retain(|&node| !self.atlas.has_left(node));
        let live = self
            .nodes
            .iter()
            .map(|node| node.id)
            .filter(|&node| reports.iter().any(|report| report.node == node));
        voters.extend(live.filter(|&node| stays(node) && !self.voters.contains(&node)).chain(departing));
        voters.extend(self.voters.first().filter(|_| voters.is_empty()));
        voters.truncate(self.voters_wanted());
        voters.sort_unstable();
        voters
    }

    /// Whether [`Self::refresh_nodes`] would change it.
    pub fn is_out_of_date(&self, reports: &[Arc<Report>], is_gone: impl Fn(NodeId) -> bool) -> bool {
        let differs = |report: &Arc<Report>| {
            self.nodes.iter().any(|node| node.id == report.node && node.address != report.address)
                || self.atlas.host(report.node).is_some_and(|host| host.capacity != self.capacity_of(report))
        };
        reports.iter().any(differs) || self.next_voters(reports, is_gone) != self.voters
    }

    /// Takes in what the live nodes say of themselves, and chooses the voters.
    pub fn refresh_nodes(&mut self, reports: &[Arc<Report>], is_gone: impl Fn(NodeId) -> bool) {
        for report in reports {
            let (capacity, moved) =
                (self.capacity_of(report), self.nodes.iter_mut().find(|node| node.id == report.node));
            moved.into_iter().for_each(|node| node.address.clone_from(&report.address));
            self.atlas.host_mut(report.node).into_iter().for_each(|host| host.capacity = capacity);
        }
        self.voters = self.next_voters(reports, is_gone);
    }

    /// On a ring, a node that is restarted without a capacity keeps its last.
    fn capacity_of(&self, report: &Report) -> Option<u64> {
        report.capacity.or(self
            .atlas
            .host(report.node)
            .filter(|_| self.atlas.is_ring)
            .and_then(|host| host.capacity))
    }

    /// Makes a change that the driver has asked for, if it still fits.
    pub fn place(&mut self, change: Action) {
        match change {
            Action::Propose(command) => {
                self.atlas.apply(&command);
                self.nodes.retain(|node| self.atlas.host(node.id).is_some());
                self.voters.retain(|&node| self.atlas.host(node).is_some());
            }
            Action::Split { shift, shard, children } => {
                let hashes = HashRange { min: children[0].min, max: children[children.len() - 1].max };
                let (mut next, manner) =
                    (self.clone(), Manner { strategy: Strategy::Link, ..Manner::default() });
                if next
                    .add_job(vec![Part { id: shard, hashes }], &children, manner, Purpose::Shift(shift), 0)
                    .is_ok()
                {
                    *self = next;
                }
            }
            Action::Ask(_) | Action::Yield { .. } => {}
        }
    }

    fn start_job(&mut self, Start { nonce, sources, children, manner, only_if_idle }: Start) -> Result<u64> {
        let ended = self.ended.iter().map(|ended| (ended.nonce, ended.job()));
        let mut known = self.steering.iter().map(|steering| (steering.nonce, steering.job)).chain(ended);
        if let Some((_, job)) = known.find(|(known, _)| *known == nonce) {
            return Ok(job);
        }
        if only_if_idle && self.steering.iter().any(|steering| !steering.is_paused) {
            return Err(Error::new(ErrorKind::Cancelled, "another job has just started"));
        }
        let manner = Manner::check(take_manner(Some(manner)))?;
        self.add_job(
            sources,
            &children,
            manner,
            if manner.spread { Purpose::Spread } else { Purpose::Plain },
            nonce,
        )
    }

    /// After an error the table is of no use.
    fn add_job(
        &mut self,
        sources: Vec<Part>,
        children: &[HashRange],
        manner: Manner,
        purpose: Purpose,
        nonce: u64,
    ) -> Result<u64> {
        let job = self.catalog.add_job(sources, children, manner)?.id;
        self.steering.push(Steering { job, nonce, ..Steering::default() });
        if !self.catalog.is_sound() {
            return Err(invalid("the job's children do not cover its parents"));
        }
        let hashes = HashRange { min: children[0].min, max: children[children.len() - 1].max };
        self.atlas.add_job(job, hashes, purpose).map(|()| job)
    }

    /// A job that has ended is left as it is.
    fn steer_job(&mut self, job: u64, steer: Steer) {
        let Some(index) = self.steering.iter().position(|steering| steering.job == job) else { return };
        let steering = &mut self.steering[index];
        match steer {
            Steer::Pause | Steer::Resume => {
                steering.is_paused = matches!(steer, Steer::Pause) && !steering.is_committing();
                self.atlas.pause_job(job, steering.is_paused);
            }
            Steer::MaxRate(rate) => {
                self.catalog.jobs[index].bytes_per_second_max = rate.map(|rate| rate.max(1))
            }
            Steer::Cancel => {
                self.doom(job, Error::new(ErrorKind::Cancelled, format_args!("job {job} was cancelled")))
            }
        }
    }

    /// Ends a job at once if no log can hold a part of its fence, and else leaves that to the coordinator.
    pub fn doom(&mut self, job: u64, reason: Error) {
        match self.steering_mut(job) {
            Some(steering) if steering.is_committing() => _ = steering.doom.get_or_insert(reason.into()),
            _ => self.forget_job(job, reason),
        }
    }

    /// For a job that will never be fenced.
    pub fn forget_job(&mut self, job: u64, reason: Error) {
        let record = self.catalog.jobs.extract_if(.., |record| record.id == job).next();
        if let Some(record) = record {
            self.atlas.end_job(job, &[]);
            self.note_end(
                job,
                JobState { status: status_of(&record, Progress::default()), outcome: Some(Err(reason)) }
                    .into(),
            );
        }
    }

    /// For a job whose children are safe on a quorum. Every node then deletes the parents.
    pub fn complete_job(&mut self, job: &JobRecord, ends: &[u64], state: own::JobState) {
        self.catalog.end_job(job, ends);
        self.atlas.end_job(job.id, &job.targets);
        self.note_end(job.id, state);
    }

    fn note_end(&mut self, job: u64, state: own::JobState) {
        let steering = self.steering.extract_if(.., |steering| steering.job == job).next();
        if let Some(Steering { nonce, .. }) = steering {
            self.ended.push(Ended { nonce, state });
            self.ended.drain(..self.ended.len().saturating_sub(ENDED_JOBS_MAX));
        }
    }
}
