//! Balanced placement. In order of urgency it mends shards that lack a replica, gathers those of a
//! merge, spreads the children of a split, relieves a full disk, and evens out the load.
//!
//! It comes to rest: each move for evenness lowers the sum of the squared loads by a margin.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::atlas::{Plot, Shift};
use super::driver::Turn;
use super::{Action, Atlas, Obstacle, Reason, Sight};
use crate::{HashRange, NodeId};

/// A move must be smaller than the gap between its nodes by this factor.
const MARGIN: f64 = 1.25;
/// A gap of this share of the mean load is left as it is.
const TOLERANCE: f64 = 0.1;
/// Shards that have only one place to go travel together, up to this.
const CONVOY_BYTES_MAX: u64 = 1 << 30;

#[derive(Default)]
pub struct Balancer {
    uneven_since: Option<Duration>,
    leads_uneven_since: Option<Duration>,
}

/// The load of each node that is staying, as it will be when the shifts have ended.
struct Loads {
    by_node: BTreeMap<NodeId, f64>,
    /// What a replica weighs beside its bytes, so that their numbers even out too.
    tare: f64,
}

impl Balancer {
    pub fn place(&mut self, turn: &mut Turn) {
        let loads = &mut Loads::of(turn);
        mend(loads, turn);
        let waiting = turn.atlas.reshapes.iter().filter(|job| !job.is_admitted && !job.is_paused);
        let wanted: Vec<_> = waiting.filter_map(|job| gathering(job.hashes, turn)).collect();
        for shift in wanted.into_iter().chain(spreading(&turn.atlas, turn.sight)) {
            let _ = loads.start(shift, turn);
        }
        if !turn.options.rebalance || !turn.atlas.shifts.is_empty() || !turn.scale.is_complete {
            return;
        }
        // A node that is briefly away would get its share back.
        let is_whole = loads.by_node.keys().all(|&node| turn.sight.is_live(node));
        let wanted = loads.relief(turn).or_else(|| loads.evening(turn).filter(|_| is_whole));
        if has_lasted(&mut self.uneven_since, wanted.is_some(), turn) {
            wanted.into_iter().for_each(|shift| _ = loads.start(shift, turn));
        }
    }

    /// Passes leads on until no holder has two more than another of the same shard.
    pub fn share_leads(&mut self, turn: &mut Turn) {
        let (atlas, sight, mut counts) = (&*turn.atlas, turn.sight, HashMap::<NodeId, usize>::new());
        if !turn.options.rebalance || !atlas.shifts.is_empty() {
            return;
        }
        let led = atlas.plots.iter().filter_map(|plot| Some((plot, *sight.leaders.get(&plot.shard)?)));
        led.clone().for_each(|(_, leader)| *counts.entry(leader).or_default() += 1);
        let mut yields = Vec::new();
        for (plot, leader) in led.filter(|(plot, _)| !atlas.is_reserved(plot.hashes)) {
            let count = |node: NodeId| counts.get(&node).copied().unwrap_or(0);
            let idlest = plot
                .holders
                .iter()
                .copied()
                .filter(|&node| sight.is_running(node, plot.hashes))
                .min_by_key(|&node| count(node));
            if let Some(to) = idlest.filter(|&node| count(node) + 2 <= count(leader)) {
                *counts.entry(leader).or_default() -= 1;
                *counts.entry(to).or_default() += 1;
                yields.push(Action::Yield { shard: plot.shard, to });
            }
        }
        if has_lasted(&mut self.leads_uneven_since, !yields.is_empty(), turn) {
            self.leads_uneven_since = None;
            turn.actions.extend(yields);
        }
    }
}

fn has_lasted(since: &mut Option<Duration>, holds: bool, turn: &Turn) -> bool {
    *since = holds.then(|| since.unwrap_or(turn.now));
    since.is_some_and(|since| turn.now - since >= turn.options.calm)
}

fn handoff(hashes: HashRange, shedder: Option<NodeId>, gainer: Option<NodeId>) -> Shift {
    Shift { hashes, shedder, gainer, ..Shift::default() }
}

/// Gives each shard a floor of holders that are staying, and no others.
fn mend(loads: &mut Loads, turn: &mut Turn) {
    let (floor, mut obstacles) = (turn.atlas.floor as usize, HashMap::<NodeId, Obstacle>::new());
    for place in 0..turn.atlas.plots.len() {
        let plot = &turn.atlas.plots[place];
        let stays = |node: &NodeId| loads.keeps_replica(*node, plot, turn);
        let staying = plot.holders.iter().filter(|node| stays(node)).count();
        if (staying, plot.holders.len()) == (floor, floor) || turn.atlas.is_reserved(plot.hashes) {
            continue;
        }
        // The dead go first, since the others may be needed as witnesses.
        let departing = plot
            .holders
            .iter()
            .copied()
            .filter(|node| !stays(node))
            .min_by_key(|&node| turn.sight.is_running(node, plot.hashes));
        let shift = if staying >= floor {
            let heaviest = || loads.ascending().into_iter().rfind(|&node| plot.is_on(node));
            Ok(handoff(plot.hashes, departing.or_else(heaviest), None))
        } else {
            loads.replacement(place, floor - staying, departing, turn)
        };
        if let (Err(obstacle), Some(node)) = (shift.and_then(|shift| loads.start(shift, turn)), departing)
            && obstacle.reason() != Reason::Busy
        {
            obstacles.entry(node).or_insert(obstacle);
        }
    }
    for node in turn.atlas.hosts.iter().map(|host| host.id).collect::<Vec<_>>() {
        if !turn.atlas.is_shifting(node) && !turn.is_resting(node) {
            turn.block(node, obstacles.get(&node).copied());
        }
    }
}

/// The next move that brings the shards of `hashes` to the holders of the largest.
fn gathering(hashes: HashRange, turn: &Turn) -> Option<Shift> {
    let plots = (!turn.atlas.is_reserved(hashes)).then(|| turn.atlas.plots_in(hashes))?;
    // Counting those that are there already keeps the choice from changing midway.
    let weight_with = |home: &Plot| -> u64 {
        let shared = |plot: &Plot| plot.holders.iter().filter(|&&node| home.is_on(node)).count() as u64;
        plots.iter().map(|plot| shared(plot) * (turn.scale.bytes_in(plot.hashes) + 1)).sum()
    };
    let home = plots.iter().max_by_key(|plot| (plot.holders.len(), weight_with(plot)))?;
    let away = plots.iter().find(|plot| plot.holders != home.holders)?;
    let only_in = |one: &Plot, other: &Plot| one.holders.iter().copied().find(|&node| !other.is_on(node));
    let shedder = only_in(away, home).filter(|_| away.holders.len() >= turn.atlas.floor as usize);
    Some(handoff(away.hashes, shedder, only_in(home, away)))
}

/// The next move that makes the children of a spread share fewer nodes.
pub(super) fn spreading(atlas: &Atlas, sight: &Sight) -> Option<Shift> {
    let mut families = BTreeMap::<u64, Vec<&Plot>>::new();
    for plot in atlas.plots.iter().filter(|plot| atlas.reshapes_over(plot.hashes).next().is_none()) {
        plot.spread.into_iter().for_each(|job| families.entry(job).or_default().push(plot));
    }
    families
        .into_values()
        .filter(|family| !family.iter().any(|plot| atlas.is_reserved(plot.hashes)))
        .find_map(|family| {
            let able = atlas.hosts.iter().filter(|host| !host.is_leaving && sight.room(host.id) > Some(0));
            let count =
                |plots: &mut dyn Iterator<Item = &Plot>, node| plots.filter(|plot| plot.is_on(node)).count();
            let ranks = able.map(|host| {
                (
                    count(&mut family.iter().copied(), host.id),
                    count(&mut atlas.plots.iter(), host.id),
                    host.id,
                )
            });
            let ((fewest, _, to), (most, _, from)) = ranks.clone().min().zip(ranks.max())?;
            let child = family
                .iter()
                .rfind(|plot| plot.is_on(from) && !plot.is_on(to))
                .filter(|_| fewest + 2 <= most)?;
            Some(handoff(child.hashes, Some(from), Some(to)))
        })
}

impl Loads {
    fn of(turn: &Turn) -> Self {
        let (atlas, replace_after) = (&*turn.atlas, turn.options.replace_after);
        let staying = atlas
            .hosts
            .iter()
            .filter(|host| !host.is_leaving && !turn.sight.is_silent_for(host.id, replace_after));
        let tare = turn.scale.bytes_in(HashRange::ALL) as f64 / atlas.plots.len() as f64 / 10.0 + 1.0;
        let mut loads = Self { by_node: staying.map(|host| (host.id, 0.0)).collect(), tare };
        for plot in &atlas.plots {
            let weight = loads.weight(plot.hashes, turn);
            plot.holders.iter().for_each(|&node| loads.add(Some(node), weight));
        }
        atlas.shifts.iter().filter(|shift| shift.is_open()).for_each(|shift| loads.count(shift, turn));
        loads
    }

    /// A replica that has failed is replaced as one on a silent node is.
    fn keeps_replica(&self, node: NodeId, plot: &Plot, turn: &Turn) -> bool {
        self.by_node.contains_key(&node)
            && !turn.sight.has_failed_for(node, plot.hashes, turn.options.replace_after)
    }

    fn weight(&self, hashes: HashRange, turn: &Turn) -> f64 {
        turn.scale.bytes_in(hashes) as f64 + self.tare * turn.atlas.plots_in(hashes).len() as f64
    }

    fn add(&mut self, node: Option<NodeId>, weight: f64) {
        node.and_then(|node| self.by_node.get_mut(&node)).into_iter().for_each(|load| *load += weight);
    }

    fn count(&mut self, shift: &Shift, turn: &Turn) {
        let weight = self.weight(shift.hashes, turn);
        self.add(shift.gainer, weight);
        self.add(shift.shedder, -weight);
    }

    fn ascending(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.by_node.keys().copied().collect();
        nodes.sort_by(|one, other| self.by_node[one].total_cmp(&self.by_node[other]));
        nodes
    }

    /// It leaves a node as much room again, for compactions.
    fn has_room(&self, node: NodeId, hashes: HashRange, turn: &Turn) -> bool {
        let (bytes, capacity) =
            (turn.scale.bytes_in(hashes), turn.atlas.host(node).and_then(|host| host.capacity));
        let is_within = |load: &f64| {
            capacity.is_none_or(|capacity| turn.options.selector.fits(*load as u64 + bytes, capacity))
        };
        turn.sight.room(node) > Some(2 * bytes) && self.by_node.get(&node).is_some_and(is_within)
    }

    /// A node gains one range at a time.
    fn start(&mut self, shift: Shift, turn: &mut Turn) -> Result<(), Obstacle> {
        let is_gaining =
            shift.gainer.is_some() && turn.atlas.shifts.iter().any(|other| other.gainer == shift.gainer);
        if is_gaining || shift.movers().any(|node| turn.is_resting(node)) {
            return Err(Reason::Busy.into());
        }
        turn.start(shift).map(|()| self.count(&shift, turn))
    }

    /// Gives the plot at `place` one of the holders that it is `missing`.
    fn replacement(
        &self,
        place: usize,
        missing: usize,
        departing: Option<NodeId>,
        turn: &Turn,
    ) -> Result<Shift, Obstacle> {
        let (plots, floor) = (&turn.atlas.plots[place..], turn.atlas.floor as usize);
        let mut candidates = self.ascending();
        candidates.retain(|&node| !plots[0].is_on(node) && turn.sight.is_running(node, HashRange::ALL));
        let fit = candidates.iter().copied().filter(|&node| self.has_room(node, plots[0].hashes, turn));
        let gainer = fit.min_by_key(|&node| turn.is_resting(node)).ok_or_else(|| match candidates[..] {
            [] => Obstacle::short_of(Reason::NoHolder, Some(plots[0].shard), (floor - missing, floor)),
            _ => Reason::NoCapacity.into(),
        })?;
        let reach = |plot: &Plot| HashRange { min: plots[0].hashes.min, max: plot.hashes.max };
        let convoy = plots.iter().take_while(|plot| {
            candidates.len() <= missing
                && plot.holders == plots[0].holders
                && departing.is_none_or(|node| !self.keeps_replica(node, plot, turn))
                && !turn.atlas.is_reserved(plot.hashes)
                && turn.scale.bytes_in(reach(plot)) <= CONVOY_BYTES_MAX
                && self.has_room(gainer, reach(plot), turn)
        });
        let hashes = convoy.last().map_or(plots[0].hashes, reach);
        // With too few witnesses to let the old replica go, the new one comes first.
        let whole = handoff(hashes, departing, Some(gainer));
        Ok(if missing == 1 && turn.obstacle(&whole).is_none() {
            whole
        } else {
            Shift { shedder: None, ..whole }
        })
    }

    /// The moves from `from` to `to` that nothing stands in the way of, each with its weight.
    fn moves<'a>(
        &'a self,
        from: NodeId,
        to: NodeId,
        turn: &'a Turn,
    ) -> impl Iterator<Item = (&'a Plot, f64)> {
        let is_free = move |plot: &&Plot| {
            plot.is_on(from)
                && !plot.is_on(to)
                && !turn.is_resting(from)
                && !turn.is_resting(to)
                && turn.sight.is_running(to, HashRange::ALL)
                && turn.atlas.reshapes_over(plot.hashes).next().is_none()
                && self.has_room(to, plot.hashes, turn)
        };
        turn.atlas.plots.iter().filter(is_free).map(|plot| (plot, self.weight(plot.hashes, turn)))
    }

    /// The largest move off a full node that has deleted all that it has shed.
    fn relief(&self, turn: &Turn) -> Option<Shift> {
        let full = turn
            .atlas
            .hosts
            .iter()
            .filter(|host| turn.sight.room(host.id) == Some(0) && host.retired.is_empty());
        full.flat_map(|host| self.ascending().into_iter().map(|to| (host.id, to))).find_map(|(from, to)| {
            let (plot, _) = self.moves(from, to, turn).max_by(|one, other| one.1.total_cmp(&other.1))?;
            Some(handoff(plot.hashes, Some(from), Some(to)))
        })
    }

    /// The move that comes nearest to closing the widest gap.
    fn evening(&self, turn: &Turn) -> Option<Shift> {
        let (nodes, mean) =
            (self.ascending(), self.by_node.values().sum::<f64>() / self.by_node.len() as f64);
        let gap = |from: NodeId, to: NodeId| self.by_node[&from] - self.by_node[&to];
        nodes.iter().find_map(|&to| {
            nodes.iter().rev().take_while(|&&from| gap(from, to) > TOLERANCE * mean).find_map(|&from| {
                let miss = |weight: f64| (gap(from, to) - 2.0 * weight).abs();
                let fit = self
                    .moves(from, to, turn)
                    .filter(|(plot, weight)| !plot.is_placed && MARGIN * weight < gap(from, to));
                let (plot, _) = fit.min_by(|one, other| miss(one.1).total_cmp(&miss(other.1)))?;
                Some(handoff(plot.hashes, Some(from), Some(to)))
            })
        })
    }
}
