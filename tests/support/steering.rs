//! Seeded changes to a store's layout, to run beside a workload.

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use shardsplit::{Balance, ErrorKind, Merge, Policy, Reshard, Result, Split, Store, Strategy};

/// With more, each would be too small for a job to take several chunks.
const SHARDS_MAX: usize = 10;

/// Which jobs are started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Jobs {
    /// Splits of each kind, merges, reshards, and whatever a policy calls for.
    #[default]
    Any,
    Merges,
    Links,
    /// Copies, each of which is paused midway.
    Paused,
}

impl Jobs {
    /// Takes one step at random: it starts, cancels, pauses, resumes or waits for a job.
    pub fn steer(self, store: &Store, rng: &mut Rng) -> Result<()> {
        let Some(job) = rng.choice(store.jobs()) else { return self.start(store, rng) };
        match rng.u8(..10) {
            0 => self.start(store, rng)?,
            1 | 2 => allow(store.cancel(&job), ErrorKind::Refused)?,
            3 | 4 => store.pause(&job).unwrap(),
            5 | 6 => store.resume(&job).unwrap(),
            _ => {
                store.resume(&job).unwrap();
                allow(job.wait().map(drop), ErrorKind::Cancelled)?;
            }
        }
        Ok(())
    }

    /// It may be refused: its shards may be busy, or too narrow.
    fn start(self, store: &Store, rng: &mut Rng) -> Result<()> {
        let shards = store.shards()?.len();
        // Linked children are split, merged and backed up both before and during their cleanup.
        store.cleanup().resume();
        match rng.u8(..3) {
            0 => store.cleanup().pause(),
            1 => store.cleanup().wait()?,
            _ => {}
        }
        let started = match (self, rng.u8(..12)) {
            _ if shards >= SHARDS_MAX => merge(store, rng),
            (Self::Paused, _) => pause_midway(store, rng),
            (Self::Merges, _) | (Self::Any, 0..3) if shards > 1 => merge(store, rng),
            (Self::Links, _) | (Self::Any, 3..6) => split(store, rng, Strategy::Link),
            (Self::Any, 6) => {
                store.start_reshard_step(Reshard::to(rng.usize(1..6)).verify(rng.bool())).map(drop)
            }
            (Self::Any, 7) => store.set_policy(if store.policy()?.is_on() {
                Policy::default()
            } else {
                Policy { shards_max: SHARDS_MAX - 3, ..eager(64 << 10) }
            }),
            _ => split(store, rng, Strategy::Copy),
        };
        allow(started, ErrorKind::Refused)
    }
}

/// A policy that acts within a few rounds of upkeep.
pub fn eager(split_bytes: u64) -> Policy {
    let (hold, cooldown) = (Duration::from_millis(30), Duration::from_millis(50));
    Policy { split_bytes: Some(split_bytes), hold, cooldown, ..Policy::default() }
}

fn split(store: &Store, rng: &mut Rng, strategy: Strategy) -> Result<()> {
    let Some(shard) = rng.choice(store.shards()?).filter(|shard| shard.hashes.width() > 1) else {
        return Ok(());
    };
    let split = Split::of(shard.id).verify(rng.u8(..3) == 0).strategy(strategy);
    let points: std::collections::BTreeSet<_> =
        (0..rng.u8(1..4)).map(|_| rng.u32(shard.hashes.min..shard.hashes.max)).collect();
    let split = match rng.u8(..8) {
        0 | 1 => points.into_iter().fold(split, Split::at),
        2 => split.parts(rng.usize(3..=8)),
        3 => split.balanced(if rng.bool() { Balance::Bytes } else { Balance::Load }),
        _ => split,
    };
    store.start_split(split).map(drop)
}

fn pause_midway(store: &Store, rng: &mut Rng) -> Result<()> {
    let largest = store.status()?.shards.into_iter().max_by_key(|shard| shard.bytes).unwrap();
    let job = store.start_split(Split::of(largest.id).max_rate(64 << 10))?;
    std::thread::sleep(Duration::from_millis(rng.u64(20..200)));
    store.pause(&job)?;
    job.set_max_rate(None);
    store.resume(&job)
}

fn merge(store: &Store, rng: &mut Rng) -> Result<()> {
    let shards = store.shards()?;
    let Some(last_start) = shards.len().checked_sub(2) else { return Ok(()) };
    let ids = shards[rng.usize(..=last_start)..].iter().take(rng.usize(2..5)).map(|shard| shard.id);
    store.start_merge(Merge::of(ids).verify(rng.u8(..3) == 0)).map(drop)
}

fn allow(outcome: Result<()>, kind: ErrorKind) -> Result<()> {
    outcome.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

/// Leaves the store with no policy, job or cleanup.
pub fn finish_jobs(store: &Store) {
    store.set_policy(Policy::default()).unwrap();
    for job in store.jobs() {
        job.set_max_rate(None);
        store.resume(&job).unwrap();
        job.wait().unwrap();
    }
    store.cleanup().resume();
    store.cleanup().wait().unwrap();
}
