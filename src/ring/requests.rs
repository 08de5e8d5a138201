//! What operators, jobs and joining nodes ask of the atlas. Each request can be made twice.

use super::atlas::{Plot, Reshape, Shift};
use super::{Atlas, Command, Host, Obstacle, Reason};
use crate::error::{invalid, refused};
use crate::{Error, HashRange, NodeId, Part, Result, ShardId};

/// A request to move one replica of a shard to another node.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
#[must_use]
pub struct Move {
    #[prost(uint64, tag = "1")]
    shard: ShardId,
    #[prost(uint64, tag = "2")]
    from: NodeId,
    #[prost(uint64, tag = "3")]
    to: NodeId,
    #[prost(uint64, optional, tag = "4")]
    rate: Option<u64>,
}

impl Move {
    /// Moves `shard` as fast as the network allows.
    pub fn of(shard: ShardId, from: NodeId, to: NodeId) -> Self {
        Self { shard, from, to, rate: None }
    }

    /// Limits the bytes that are copied in a second.
    pub fn max_rate(self, bytes_per_second: u64) -> Self {
        Self { rate: Some(bytes_per_second), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Relocation {
    /// With a nonce.
    Move(Move, u64),
    Drain(NodeId),
    Undrain(NodeId),
    Cancel(u64),
    MaxRate(u64, Option<u64>),
}

impl Relocation {
    pub fn of(request: Move) -> Self {
        Self::Move(request, fastrand::u64(..))
    }
}

/// Why a job is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Plain,
    /// Its children are to go to different nodes.
    Spread,
    /// The shift with this id needs it.
    Shift(u64),
}

fn refusal(what: impl std::fmt::Display, obstacle: impl Into<Obstacle>) -> Error {
    refused(format_args!("{what}: {}", obstacle.into()))
}

impl Atlas {
    /// Returns the id of a move's shift, and else 0.
    pub fn relocate(&mut self, request: Relocation, is_live: impl Fn(NodeId) -> bool) -> Result<u64> {
        match request {
            Relocation::Move(Move { rate: Some(0), .. }, _) | Relocation::MaxRate(_, Some(0)) => {
                return Err(invalid("the rate limit must be above zero"));
            }
            Relocation::Move(request, nonce) => return self.start_move(request, nonce, is_live),
            Relocation::Drain(node) => self.drain(node, is_live)?,
            Relocation::Undrain(node) => {
                self.known(node)?;
                let leaves =
                    self.shifts.iter().filter(|shift| shift.shedder == Some(node) && shift.ring.is_none());
                let aborts: Vec<_> =
                    leaves.map(|shift| Command::Abort(shift.id, Reason::Cancelled.into())).collect();
                if let Some(host) = self.host_mut(node).filter(|host| host.is_leaving && !host.is_lost) {
                    (host.is_leaving, host.blocked) = (false, None);
                    aborts.iter().for_each(|abort| self.apply(abort));
                }
            }
            Relocation::Cancel(id) => {
                self.apply(&Command::Abort(id, Reason::Cancelled.into()));
                match self.shifts.iter().chain(&self.ended).find(|shift| shift.id == id) {
                    Some(Shift { abort: Some(_), .. }) => {}
                    Some(_) => return Err(refused(format_args!("handoff {id} has committed"))),
                    None => return Err(refused(format_args!("there is no handoff {id}"))),
                }
            }
            Relocation::MaxRate(id, rate) => {
                self.shifts
                    .iter_mut()
                    .filter(|shift| shift.id == id)
                    .for_each(|shift| shift.bytes_per_second_max = rate);
            }
        }
        Ok(0)
    }

    fn known(&self, node: NodeId) -> Result<&Host> {
        self.host(node).ok_or_else(|| refused(format_args!("there is no node {node}; see `status`")))
    }

    fn start_move(&mut self, request: Move, nonce: u64, is_live: impl Fn(NodeId) -> bool) -> Result<u64> {
        if let Some(started) = self.shifts.iter().chain(&self.ended).find(|shift| shift.nonce == Some(nonce))
        {
            return Ok(started.id);
        }
        let Move { shard, from, to, rate } = request;
        let plot = self
            .plot(shard)
            .ok_or_else(|| refused(format_args!("there is no shard {shard}; see `status`")))?;
        let (_, gainer) = (self.known(from)?, self.known(to)?);
        let rules = [
            (!self.is_ring, "on a ring, each node holds its own slice, and no shard moves alone".into()),
            (plot.is_on(from), format!("node {from} has no replica of shard {shard}")),
            (!plot.is_on(to), format!("node {to} already has a replica of shard {shard}")),
            (!gainer.is_leaving, format!("node {to} is leaving")),
            (is_live(to), format!("node {to} is not running")),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(refused(rule)))?;
        let shift = Shift {
            hashes: plot.hashes,
            gainer: Some(to),
            shedder: Some(from),
            bytes_per_second_max: rate,
            nonce: Some(nonce),
            ..Shift::default()
        };
        self.start(shift, is_live)
            .map_err(|obstacle| refusal(format_args!("shard {shard} cannot move"), obstacle))
    }

    fn start(
        &mut self,
        shift: Shift,
        is_live: impl Fn(NodeId) -> bool,
    ) -> std::result::Result<u64, Obstacle> {
        self.obstacle(&shift, is_live).map_or(Ok(()), Err)?;
        self.advertise(Shift { id: self.last_shift + 1, ..shift });
        Ok(self.last_shift)
    }

    fn drain(&mut self, node: NodeId, is_live: impl Fn(NodeId) -> bool) -> Result<()> {
        let (host, cannot) =
            (self.known(node)?, |obstacle| refusal(format_args!("node {node} cannot leave"), obstacle));
        let others = self.hosts.iter().filter(|other| other.id != node && !other.is_leaving).count();
        // A node that holds nothing may always go, unless one that is leaving needs its place.
        let must_hand_off = |host: &Host| {
            (host.id == node || host.is_leaving && !self.is_ring)
                && (self.involves(host.id, HashRange::ALL) || self.is_shifting(host.id))
        };
        if host.is_leaving {
            return Ok(());
        } else if let Some(leave) = host.shift_to(None) {
            self.start(leave, is_live).map_err(cannot)?;
        } else if self.is_ring && self.is_shifting(node) {
            return Err(cannot(Reason::Busy.into()));
        } else if others < self.floor as usize && self.hosts.iter().any(must_hand_off) {
            return Err(cannot(Obstacle::short_of(Reason::NoHolder, None, (others, self.floor as usize))));
        }
        self.host_mut(node).into_iter().for_each(|host| (host.is_leaving, host.blocked) = (true, None));
        Ok(())
    }

    /// `host` has the highest id. If it takes the place of a `former` node, it takes its slice too.
    pub fn add_host(&mut self, mut host: Host, former: Option<NodeId>) -> Result<()> {
        if self.is_ring && host.capacity.is_none() {
            return Err(refused("the cluster is a ring, so a node needs a capacity"));
        }
        if let Some(former) = former.and_then(|node| self.host_mut(node)) {
            (former.is_leaving, former.is_lost) = (true, true);
            (host.coordinate, host.first_ring) =
                (host.coordinate.or(Some(former.place())), host.first_ring.or(former.ring));
        }
        let vain = self
            .shifts
            .iter()
            .filter(|shift| former.is_some() && shift.movers().any(|node| Some(node) == former));
        let aborts: Vec<_> = vain.map(|shift| Command::Abort(shift.id, Reason::HoldersDown.into())).collect();
        aborts.iter().for_each(|abort| self.apply(abort));
        self.plots.iter_mut().for_each(|plot| (plot.is_placed, plot.spread) = (false, None));
        self.hosts.push(host);
        Ok(())
    }

    /// A balanced cluster keeps the job waiting until its shards are together and still. A ring refuses it.
    pub fn add_job(&mut self, job: u64, hashes: HashRange, purpose: Purpose) -> Result<()> {
        let is_for_shift = matches!(purpose, Purpose::Shift(_));
        let reshape =
            Reshape { job, hashes, is_for_shift, spreads: purpose == Purpose::Spread, ..Reshape::default() };
        let is_admitted = match purpose {
            Purpose::Shift(id) if self.shift(id).is_some_and(Shift::is_open) => true,
            Purpose::Shift(id) => return Err(refused(format_args!("handoff {id} has ended"))),
            Purpose::Spread if self.is_ring => {
                return Err(refused("on a ring, the slices decide where children go"));
            }
            _ if self.may_admit(&reshape) => true,
            _ if !self.is_ring => false,
            _ if self.shifts_over(hashes).next().is_some() => {
                return Err(refusal("the job cannot start", Reason::Busy));
            }
            _ => return Err(refused("on a ring, shards that different nodes hold cannot be merged")),
        };
        self.reshapes.push(Reshape { is_admitted, ..reshape });
        Ok(())
    }

    pub(super) fn may_admit(&self, reshape: &Reshape) -> bool {
        !reshape.is_admitted
            && !reshape.is_paused
            && self.shifts_over(reshape.hashes).next().is_none()
            && self.plots_in(reshape.hashes).is_sorted_by(|one, next| one.holders == next.holders)
    }

    pub(super) fn admit(&mut self, job: u64) {
        let index = self.reshapes.iter().position(|reshape| reshape.job == job && self.may_admit(reshape));
        index.into_iter().for_each(|index| self.reshapes[index].is_admitted = true);
    }

    pub fn is_admitted(&self, job: u64) -> bool {
        self.reshapes.iter().any(|reshape| reshape.job == job && reshape.is_admitted)
    }

    /// In a balanced cluster a paused job gives up its range, so that lost replicas can be replaced.
    pub fn pause_job(&mut self, job: u64, is_paused: bool) {
        for reshape in self.reshapes.iter_mut().filter(|reshape| reshape.job == job) {
            reshape.is_paused = is_paused;
            reshape.is_admitted &= self.is_ring || !is_paused;
        }
        self.admit(job);
    }

    /// The `children`, if it has made any, stay with their parents' holders.
    pub fn end_job(&mut self, job: u64, children: &[Part]) {
        let reshape = self.reshapes.extract_if(.., |reshape| reshape.job == job).next();
        if let Some(Reshape { hashes, spreads, .. }) = reshape.filter(|_| !children.is_empty()) {
            let places = self.places_of(hashes);
            let holders = self.plots[places.start].holders.clone();
            let plot = |&Part { id, hashes }| Plot {
                shard: id,
                hashes,
                holders: holders.clone(),
                is_placed: spreads,
                spread: spreads.then_some(job),
            };
            self.plots.splice(places, children.iter().map(plot));
        }
    }
}
