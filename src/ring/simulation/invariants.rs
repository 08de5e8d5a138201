//! What must hold after every step, judged by the groups and the disks as well as the atlas.

use super::{FLOOR, World};
use crate::ring::atlas::Plot;
use crate::{HashRange, NodeId};

impl World {
    /// Checks the shards that have some of `hashes`.
    pub(super) fn check(&mut self, hashes: HashRange) {
        let (atlas, plots) = (&self.atlas, self.atlas.plots_in(hashes));
        for plot in plots {
            let group = self.groups.get_mut(&plot.shard).expect("a listed shard has a group");
            assert!(plot.holders.len() >= group.floor_reached, "I1: {plot:?} has fallen below the floor");
            group.floor_reached = plot.holders.len().min(FLOOR as usize);
            let is_sound = |node| group.members.voters.contains(node) && group.copies.contains_key(node);
            assert!(plot.holders.iter().all(is_sound), "I2: {plot:?} has {:?}", group.members);
        }
        if atlas.is_ring {
            let mut replicas = 0;
            for host in &atlas.hosts {
                let Some((slice, part)) =
                    host.slice().and_then(|slice| Some((slice, slice.intersection(hashes)?)))
                else {
                    continue;
                };
                let is_held =
                    |plot: &Plot| plot.is_on(host.id) && plot.hashes.intersection(slice) == Some(plot.hashes);
                assert!(atlas.plots_in(part).iter().all(is_held), "I3: {host:?} lacks some of its slice");
                replicas += atlas.plots_in(part).len();
            }
            assert_eq!(
                replicas,
                plots.iter().map(|plot| plot.holders.len()).sum::<usize>(),
                "I3: a node holds more than its slice"
            );
        }
        let mut reserved: Vec<_> = atlas.shifts.iter().map(|shift| shift.hashes).collect();
        reserved.sort_by_key(|hashes| hashes.min);
        assert!(reserved.is_sorted_by(|one, next| one.max < next.min), "I4: shifts overlap in {reserved:?}");
    }

    /// Unless it is about to get a new copy, a floor of holders must have all that `node` ever voted on.
    pub(super) fn check_deletion(&self, node: NodeId, plot: &Plot) {
        let group = &self.groups[&plot.shard];
        let has_regained = || {
            let gains =
                self.atlas.shifts.iter().chain(&self.atlas.ended).filter(|shift| shift.gainer == Some(node));
            gains
                .into_iter()
                .any(|shift| shift.hashes.overlaps(plot.hashes) && (shift.is_open() || shift.abort.is_some()))
        };
        if let Some(end) =
            group.removed_at.get(&node).filter(|_| group.copies.contains_key(&node) && !has_regained())
        {
            let whole = group.copies.iter().filter(|(other, own)| **other != node && *own >= end);
            assert!(whole.count() >= FLOOR as usize, "node {node} deletes {plot:?} too soon");
        }
    }

    /// Brings every node back, and checks that all comes to rest with every write on every holder.
    pub(super) fn heal(&mut self) {
        (self.has_metadata, self.trouble) = (true, 0.0);
        self.away.clear();
        self.full.clear();
        self.damaged.clear();
        self.starved.clear();
        self.run(60);
        self.run_until(|world| {
            world.is_at_rest() && world.groups.values().all(|group| group.members.learners.is_empty())
        });
        for plot in self.atlas.plots.clone() {
            assert_eq!(self.reach(plot.shard, &plot.holders).as_ref(), Some(&plot.holders));
            assert_eq!(
                self.groups[&plot.shard].members.voters.len(),
                plot.holders.len(),
                "{plot:?} has a stray voter"
            );
        }
    }
}
