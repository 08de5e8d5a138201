//! What must hold of a store after a fault, given what its process had reported.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use shardsplit::{ErrorKind, HashRange, Store};

use super::victim::{Fault, LANES, Plan};
use crate::support::model::{Contents, assert_same, contents};
use crate::support::workload::Lane;
use crate::support::*;

/// For each lane, a number of operations.
type Counts = [usize; LANES];

#[derive(Default)]
pub struct Testimony {
    seed: u64,
    pub struck: bool,
    /// These must have been kept.
    pub acknowledged: Counts,
    /// These, and one more each, may have been.
    answered: Counts,
    /// What was acknowledged when each backup began.
    backups: BTreeMap<u64, Counts>,
    finished_copies: BTreeSet<u64>,
    /// The last hash of each shard that took writes. Shards may keep different prefixes, and then merge.
    shard_ends: BTreeSet<u32>,
}

impl Testimony {
    pub fn read(plan: &Plan, output: &str) -> Self {
        let mut testimony = Self { seed: plan.seed, ..Self::default() };
        for line in output.lines() {
            // A machine whose power is cut says no more.
            let counts = !(testimony.struck && plan.fault == Fault::PowerCut);
            match line.split_once(' ').and_then(|(what, number)| Some((what, number.parse::<u64>().ok()?))) {
                Some(("@lane", lane)) => {
                    testimony.answered[lane as usize] += 1;
                    testimony.acknowledged[lane as usize] += usize::from(counts);
                }
                Some(("@end", hash)) => _ = testimony.shard_ends.insert(hash as u32),
                Some(("@copying", number)) => _ = testimony.backups.insert(number, testimony.acknowledged),
                Some(("@copied", number)) if counts => _ = testimony.finished_copies.insert(number),
                _ => testimony.struck |= line == "@struck",
            }
        }
        testimony
    }

    /// Returns the contents of `store`, which held `before` and then at least `kept_min` operations.
    pub fn check_contents(&self, store: &Store, before: &Contents, kept_min: Counts) -> Contents {
        let found = contents(store).unwrap();
        assert!(HashRange::ALL.is_tiled_by(store.shards().unwrap().iter().map(|shard| shard.hashes)));
        let shards =
            HashRange::ALL.split_at(&Vec::from_iter(self.shard_ends.range(..u32::MAX).copied())).unwrap();
        for (number, (kept_min, answered)) in kept_min.into_iter().zip(self.answered).enumerate() {
            let lane = Lane::new(self.seed, number);
            check_lane(
                lane.share_of(before),
                &lane.share_of(&found),
                lane,
                kept_min..=answered + 1,
                shards.clone(),
            );
        }
        let untouched =
            |all: &Contents| all.clone().into_iter().filter(|(id, _)| !id.key.starts_with(b"lane")).collect();
        assert_same(&untouched(&found), &untouched(before));
        assert_eq!(store.verify().unwrap().digest.records, found.len() as u64);
        found
    }

    /// A backup or restore that was acknowledged is whole. Any other is whole or refused.
    pub fn check_copies(&self, root: &Path, before: &Contents) {
        let latest =
            self.backups.iter().rev().flat_map(|(&number, &kept)| [(number + 1, kept), (number, kept)]);
        for (number, kept_min) in latest.take(4) {
            match builder(root.join(format!("backups/{number}"))).create_if_missing(false).open() {
                Ok(copy) => drop(self.check_contents(&copy, before, kept_min)),
                Err(error) => assert!(
                    error.kind() == ErrorKind::Refused && !self.finished_copies.contains(&number),
                    "{error}"
                ),
            }
        }
        if root.join("backups").exists() {
            fs::remove_dir_all(root.join("backups")).unwrap();
            rustix::fs::syncfs(fs::File::open(root).unwrap()).unwrap();
        }
    }
}

/// Each shard must hold what some whole number of the lane's operations made, within `kept`.
fn check_lane(
    mut model: Contents,
    found: &Contents,
    lane: Lane,
    kept: std::ops::RangeInclusive<usize>,
    mut shards: Vec<HashRange>,
) {
    let on = |contents: &Contents, hashes: HashRange| -> Contents {
        contents.clone().into_iter().filter(|(id, _)| hashes.contains(id.as_key().hash())).collect()
    };
    let mut acknowledged = Contents::new();
    for (done, op) in (0..=*kept.end()).zip(lane) {
        if kept.contains(&done) {
            let differing = model.keys().chain(found.keys()).filter(|id| model.get(id) != found.get(id));
            let hashes: Vec<_> = differing.map(|id| id.as_key().hash()).collect();
            shards.retain(|shard| hashes.iter().any(|&hash| shard.contains(hash)));
        }
        if done + 1 == *kept.end() {
            acknowledged = model.clone();
        }
        op.apply(&mut model);
    }
    if let Some(&shard) = shards.first() {
        println!("the shard of {shard} matches no prefix of {kept:?} operations");
        assert_same(&on(found, shard), &on(&acknowledged, shard));
        unreachable!("they differ");
    }
}

pub fn check_for_orphans(store: &Store) {
    let mut serving = shard_ids(store);
    serving.sort_unstable();
    let staged: Vec<_> =
        store.jobs().iter().flat_map(|job| job.children().to_vec()).map(|child| child.id).collect();
    let others = |folder| {
        numbered(store.dir().join(folder)).into_iter().filter(|id| !staged.contains(id)).collect::<Vec<_>>()
    };
    assert_eq!(others("shards"), serving);
    eventually("the retired logs are gone", || others("logs") == serving);
    // Once this returns, no trim has the catalog left to replace.
    store.trim_feed().unwrap();
    let names: BTreeSet<_> =
        fs::read_dir(store.dir()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(names.iter().eq(["CATALOG", "LOCK", "logs", "shards"]), "{names:?}");
}
