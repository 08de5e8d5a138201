//! One store that suffers fault after fault, and is compared with a model after each.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use shardsplit::{ErrorKind, Failpoint, Store};

use super::checks::{Testimony, check_for_orphans};
use super::victim::{self, Fault, LANES, Moment, Plan};
use crate::support::model::{assert_same, contents};
use crate::support::replay::{Replica, drain};
use crate::support::steering::{Jobs, finish_jobs};
use crate::support::volume::{self, Volume};
use crate::support::*;

/// The steps at which a merge differs from a split.
pub const MERGE_POINTS: &[Failpoint] = {
    use Failpoint::*;
    &[ChunkIngested, TailApplied, Drained, FenceLogged, FenceSynced, FenceReplayed, HandedOver]
};
/// The steps at which a link differs from a copy, other than its own.
pub const LINK_POINTS: &[Failpoint] = {
    use Failpoint::*;
    &[ChildrenFlushed, Ready, FenceSynced, FenceReplayed, ChildSettled, Retired, ParentDeleted]
};

/// After this many the shards are too small for a split to take several chunks.
const ROUNDS_PER_STORE: usize = 7;
const PIN: &str = "replica";

/// Strikes with `fault` at each of `points` and at `random_moments`, for each seed.
pub struct Series<'a> {
    pub fault: Fault,
    pub buffered: bool,
    pub jobs: Jobs,
    pub points: &'a [Failpoint],
    pub random_moments: usize,
}

impl Series<'_> {
    pub fn run(&self) {
        victim::serve_if_called();
        let mut strikes = 0;
        for_seeds(1, |seed| {
            let mut rng = Rng::with_seed(seed);
            let mut points: Vec<_> =
                self.points.iter().copied().map(Some).chain(vec![None; self.random_moments]).collect();
            rng.shuffle(&mut points);
            for points in points.chunks(ROUNDS_PER_STORE) {
                let Some(mut campaign) = Campaign::new(self, rng.fork()) else { return };
                points.iter().for_each(|&point| campaign.round(point));
                strikes += campaign.finish();
            }
        });
        if setting("SEEDS").is_some() && strikes > 0 {
            announce(format!("{:?}: {strikes} strikes, nothing lost", self.fault));
        }
    }
}

struct Campaign {
    fault: Fault,
    buffered: bool,
    jobs: Jobs,
    rng: Rng,
    /// What the store held at the last check.
    replica: Replica,
    strikes: usize,
    root: PathBuf,
    volume: Option<Volume>,
    _dir: TempDir,
}

impl Campaign {
    fn new(&Series { fault, buffered, jobs, .. }: &Series, rng: Rng) -> Option<Self> {
        let dir = temp_dir();
        let volume =
            if matches!(fault, Fault::PowerCut | Fault::FullDisk) { Some(Volume::new(256)?) } else { None };
        let root = volume.as_ref().map_or(dir.path().into(), Volume::root);
        let shards = if jobs == Jobs::Merges { 9 } else { 1 };
        let store =
            builder(root.join("store")).initial_shards(shards).feed_retention(NO_RETENTION).open().unwrap();
        load(&store, 1000 * shards.div_ceil(3));
        let mut replica = Replica::default();
        replica.contents = contents(&store).unwrap();
        Some(Self { fault, buffered, jobs, rng, replica, strikes: 0, root, volume, _dir: dir })
    }

    fn open(&self) -> Store {
        builder(self.root.join("store"))
            .create_if_missing(false)
            .resume_jobs(false)
            .follow_policy(false)
            .open()
            .unwrap()
    }

    /// One fault at `point` or at a random moment, perhaps more during recovery, then the checks.
    fn round(&mut self, point: Option<Failpoint>) {
        println!("{:?} at {point:?}", self.fault);
        // Without a pin the logs are trimmed all the time, and with one the feed can be checked.
        let pinned = self.rng.bool() && point != Some(Failpoint::LogTrimmed);
        if pinned {
            let store = self.open();
            store.pin(PIN, &store.cursor().unwrap(), u64::MAX).unwrap();
        }
        let testimony = match point {
            // Only a restart comes here.
            Some(Failpoint::FenceReplayed) => {
                let kind = if self.fault == Fault::PowerCut { Fault::PowerCut } else { Fault::Kill };
                let testimony = self.strike(kind, at(Failpoint::FenceSynced, 1), false);
                let strikes = self.strikes;
                self.strike(self.fault, at(Failpoint::FenceReplayed, 1), true);
                assert!(self.strikes > strikes, "the restart never replayed the fence");
                testimony
            }
            Some(point) => {
                let hit = self.rng.u32(1..=hits_max(point));
                self.strike(self.fault, at(point, hit), false)
            }
            None => {
                let delay = Duration::from_micros(self.rng.u64(..600_000));
                self.strike(self.fault, Moment::After(delay), false)
            }
        };
        while self.rng.bool() {
            let moment = match self.rng.bool() {
                true => Moment::At { point: None, hit: self.rng.u32(1..10) },
                false => Moment::After(Duration::from_micros(self.rng.u64(..40_000))),
            };
            self.strike(self.fault, moment, true);
        }
        self.check(&testimony, pinned);
    }

    fn strike(&mut self, fault: Fault, moment: Moment, only_recovers: bool) -> Testimony {
        let plan = Plan {
            root: self.root.clone(),
            seed: self.rng.u64(..),
            buffered: self.buffered,
            only_recovers,
            jobs: jobs_that_reach(moment).unwrap_or(self.jobs),
            fault,
            moment,
        };
        let output = process::child(&serde_json::to_string(&plan).unwrap()).output().unwrap();
        let testimony = Testimony::read(&plan, &String::from_utf8_lossy(&output.stdout));
        let struck = testimony.struck;
        let ended_as_planned =
            output.status.success() || struck && output.status.signal() == Some(libc::SIGKILL);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(
            ended_as_planned && complaint.is_empty() && (struck || only_recovers),
            "{plan:?}: {}\n{complaint}",
            output.status
        );
        self.strikes += usize::from(struck);
        match (fault, &self.volume) {
            (Fault::PowerCut, Some(volume)) => volume.remount(),
            (Fault::FullDisk, _) if self.root.join("ballast").exists() => volume::free(&self.root),
            _ => {}
        }
        testimony
    }

    fn check(&mut self, testimony: &Testimony, pinned: bool) {
        let (store, before) = (self.open(), &self.replica.contents);
        let may_lose_a_suffix = self.buffered && self.fault == Fault::PowerCut;
        let kept_min = if may_lose_a_suffix { [0; LANES] } else { testimony.acknowledged };
        let found = testimony.check_contents(&store, before, kept_min);
        testimony.check_copies(&self.root, before);

        assert_eq!(store.pinned(PIN).unwrap().is_some(), pinned);
        match store.pinned(PIN).unwrap().map(|cursor| store.feed(&cursor)) {
            Some(Err(error)) if may_lose_a_suffix && error.kind() == ErrorKind::Expired => {}
            Some(feed) => {
                self.replica.follow(drain(&mut feed.unwrap().with_values()));
                assert_same(&self.replica.contents, &found);
            }
            None => {}
        }
        self.replica.contents = found;
        store.unpin(PIN).unwrap();
        check_for_orphans(&store);
        if self.rng.bool() {
            self.end_jobs(&store);
        }
    }

    fn end_jobs(&self, store: &Store) {
        finish_jobs(store);
        assert_same(&contents(store).unwrap(), &self.replica.contents);
    }

    /// How many faults struck.
    fn finish(self) -> usize {
        self.end_jobs(&self.open());
        self.strikes
    }
}

fn at(point: Failpoint, hit: u32) -> Moment {
    Moment::At { point: Failpoint::ALL.iter().position(|listed| *listed == point), hit }
}

/// For a moment that others reach seldom, or never.
fn jobs_that_reach(moment: Moment) -> Option<Jobs> {
    use Failpoint::*;
    let Moment::At { point: Some(point), .. } = moment else { return None };
    match Failpoint::ALL[point] {
        ChildLinked | TableRewritten | ShardCleaned => Some(Jobs::Links),
        GapsWiped => Some(Jobs::Paused),
        _ => None,
    }
}

/// About how often a round can wait for `point`.
fn hits_max(point: Failpoint) -> u32 {
    use Failpoint::*;
    match point {
        WriteLogged | WriteSynced => 200,
        CatalogStaged | CatalogRenamed | ChunkWritten | ChunkIngested | TailApplied | LogTrimmed => 15,
        BackupFilled | ChildCreated | ChildrenFlushed | ProgressRecorded | ChildSettled | ChildLinked
        | TableRewritten | ShardCleaned => 4,
        _ => 1,
    }
}
