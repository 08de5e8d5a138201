//! Carrying the policy out.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardsplit_split::check_descriptors_to_split;

use super::decide::{Action, History, Sample};
use super::gauge::{Gauge, Urgency, is_hot};
use super::{Policy, Restraint};
use crate::core::{Core, in_a_cluster};
use crate::dispatch::{Dispatcher, Manner, Order};
use crate::shard::Shard;
use crate::weights::align_cuts;
use crate::{Error, ErrorKind, HashRange, Job, Result, ShardId, Strategy};

pub(crate) struct Steward {
    dispatcher: Arc<Dispatcher>,
    /// Held for a whole round.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    gauge: Gauge,
    history: History,
    /// The last job that it started, until its outcome is known.
    job: Option<Job>,
    failures: HashMap<ShardId, Error>,
}

impl Steward {
    pub fn new(dispatcher: Arc<Dispatcher>) -> Self {
        Self { dispatcher, state: Mutex::default() }
    }

    /// No round that began under the old policy starts a job after this.
    pub fn set_policy(&self, policy: Policy) -> Result<()> {
        let _round = self.state.lock();
        in_a_cluster!(self.dispatcher.core, cluster => return cluster.set_policy(policy));
        self.dispatcher.core.catalog.edit(|catalog| {
            catalog.policy = Some(policy.into());
        })
    }

    /// Samples the shards, and starts a job if one is due.
    pub fn tick(&self) {
        if let Err(error) = self.round(Urgency::InItsTurn) {
            tracing::warn!(%error, "the policy cannot act");
        }
    }

    pub fn apply_now(&self) -> Result<Option<Job>> {
        self.round(Urgency::Now)
    }

    /// What keeps the policy from acting on `shard`, which is one of so many `shards`.
    pub fn restraint(&self, policy: &Policy, shard: &Shard, shards: usize) -> Option<Restraint> {
        let state = &mut *(policy.is_on() && !shard.db.is_blank()).then(|| self.state.lock())?;
        let mut lasting = || {
            if !is_hot(policy, shard) && shard.db.bytes()? <= policy.split_bytes.unwrap_or(u64::MAX) {
                return Ok(None);
            }
            Ok(policy.restraint(&state.gauge.sample(policy, shard, shards, Urgency::Now)?, shards))
        };
        let lasting = lasting().unwrap_or_else(|error| Some(Restraint::Failed(error)));
        lasting.or(state.failures.get(&shard.origin.id).cloned().map(Restraint::Failed))
    }

    fn round(&self, urgency: Urgency) -> Result<Option<Job>> {
        let (core, state) = (&self.dispatcher.core, &mut *self.state.lock());
        let mut policy = core.catalog.read()?.policy();
        if !(policy.is_on() || is_short_of_room(core)) || core.commons.offline.load(SeqCst) {
            *state = State::default();
            return Ok(None);
        }
        // In this order, the children of a job that has ended are in the layout.
        let (jobs, layout) = (self.dispatcher.jobs(), core.layout.load_full());
        let shards = layout.shards()?;
        state.review(&jobs, shards);

        let parts = jobs.iter().flat_map(|job| job.parents().iter().chain(job.children()));
        let (taken, began): (HashSet<_>, _) = (parts.map(|part| part.id).collect(), Instant::now());
        let mut samples = Vec::new();
        for shard in shards {
            // The first surveys of many shards take several rounds, so that a status or a close gets its turn.
            if urgency == Urgency::InItsTurn
                && !shard.db.is_blank()
                && !state.gauge.knows(shard)
                && began.elapsed() > core.tuning.upkeep_interval / 2
            {
                return Ok(None);
            }
            let sample = self.sample(state, &policy, shard, shards.len(), urgency)?;
            let is_apart = is_apart(core, shard);
            samples.push(Sample { taken: sample.taken || taken.contains(&sample.id), is_apart, ..sample });
        }
        if urgency == Urgency::Now {
            (policy.hold, policy.cooldown) = (Duration::ZERO, Duration::ZERO);
            // The rate of one moment is no reason to split.
            samples.iter_mut().for_each(|sample| sample.request_weights = Arc::default());
        }
        if jobs.iter().any(|job| !job.progress().paused) {
            state.history.observe(&policy, &samples, Instant::now());
            return Ok(None);
        }
        self.act(state, &policy, shards, samples, urgency)
    }

    /// A shard that is on other nodes goes by its leader's figures. They are enough to merge it, and
    /// give no points to split it at.
    fn sample(
        &self,
        state: &mut State,
        policy: &Policy,
        shard: &Shard,
        shards: usize,
        urgency: Urgency,
    ) -> Result<Sample> {
        in_a_cluster!(self.dispatcher.core, cluster => if shard.db.is_blank() {
            let (id, requests_per_second) = (shard.origin.id, shard.traffic.rates().keyed());
            let bytes = cluster.reported_bytes(id);
            state.gauge.forget(id);
            return Ok(Sample { id, live_bytes: bytes.unwrap_or(0), requests_per_second, taken: bytes.is_none(), ..Sample::default() });
        });
        state.gauge.sample(policy, shard, shards, urgency)
    }

    /// Starts one job, or every rewrite that is due. It fails only if all that it tried was refused.
    fn act(
        &self,
        state: &mut State,
        policy: &Policy,
        shards: &[Arc<Shard>],
        mut samples: Vec<Sample>,
        urgency: Urgency,
    ) -> Result<Option<Job>> {
        let (mut is_fresh, mut outcome) = (vec![false; shards.len()], Ok(None));
        loop {
            let now = Instant::now();
            state.history.observe(policy, &samples, now);
            let Some(action) = state.history.decide(policy, &samples, now) else { return outcome };
            // Nothing starts on an old survey.
            let stale: Vec<_> =
                action.places().filter(|&place| !std::mem::replace(&mut is_fresh[place], true)).collect();
            for &place in &stale {
                let fresh = self.sample(state, policy, &shards[place], shards.len(), Urgency::BeforeAJob)?;
                samples[place] = Sample {
                    request_weights: samples[place].request_weights.clone(),
                    is_apart: samples[place].is_apart,
                    ..fresh
                };
            }
            let parents = &shards[action.places()];
            let started = match &action {
                _ if !stale.is_empty() => continue,
                Action::Reclaim(place) => {
                    crate::cleanup::reclaim(&self.dispatcher.core, &parents[0])?;
                    state.gauge.note_reclaim(&parents[0]);
                    (samples[*place].dead_bytes, outcome) = (0, Ok(None));
                    continue;
                }
                // Only a shard's leader sees its requests, so only that decides.
                _ if urgency == Urgency::InItsTurn
                    && !parents.iter().any(|parent| self.dispatcher.core.leads(parent)) =>
                {
                    samples[action.places()].iter_mut().for_each(|sample| sample.refused = true);
                    continue;
                }
                Action::Split(index, cuts) => {
                    let boundaries = self.dispatcher.core.catalog.read()?.oxia_map.list_boundaries();
                    let weights = [&*samples[*index].byte_weights, &*samples[*index].request_weights];
                    self.start(parents, align_cuts(cuts.clone(), parents[0].hashes, &boundaries, &weights))
                }
                Action::Merge(_) => self.start(parents, Vec::new()),
            };
            let ids = parents.iter().map(|parent| parent.origin.id);
            match started {
                Ok(job) => {
                    ids.for_each(|id| drop(state.failures.remove(&id)));
                    return Ok(Some(state.job.insert(job).clone()));
                }
                Err(error) => {
                    state.note_failure(ids, &error);
                    samples[action.places()].iter_mut().for_each(|sample| sample.refused = true);
                    outcome = Err(error);
                }
            }
        }
    }

    /// A split makes fewer children where descriptors are short, and links where there is no room to copy.
    fn start(&self, parents: &[Arc<Shard>], mut cuts: Vec<u32>) -> Result<Job> {
        while cuts.len() > 1 && check_descriptors_to_split(cuts.len() + 1).is_err() {
            cuts = cuts.into_iter().skip(1).step_by(2).collect();
        }
        let whole = HashRange { min: parents[0].hashes.min, max: parents[parents.len() - 1].hashes.max };
        let children = whole.split_at(&cuts).expect("the cuts lie between the shard's own hashes");
        let mut order = Order {
            parents: parents.to_vec(),
            children,
            manner: Manner { only_if_idle: true, ..Manner::default() },
        };
        self.dispatcher.core.delete_parents()?;
        let free_bytes = self.dispatcher.core.get_free_bytes(whole)?;
        if parents.len() == 1
            && order.needed_bytes(&self.dispatcher.core)? > free_bytes
            && order.cleanup_bytes()? <= free_bytes
        {
            order.manner.strategy = Strategy::Link;
        }
        self.dispatcher.start(order)
    }
}

/// Such a node rewrites shards that are mostly dead even without a policy, so that deletes make room.
fn is_short_of_room(_core: &Core) -> bool {
    #[cfg(feature = "cluster")]
    if let Ok(Some(cluster)) = _core.cluster() {
        return cluster.is_short_of_room();
    }
    false
}

fn is_apart(_core: &Core, _shard: &Shard) -> bool {
    #[cfg(feature = "cluster")]
    if let Ok(Some(cluster)) = _core.cluster() {
        return cluster.is_slice_edge(_shard.hashes.min);
    }
    false
}

impl State {
    /// Takes note of how the last job has ended, and forgets the shards that are gone.
    fn review(&mut self, jobs: &[Job], shards: &[Arc<Shard>]) {
        if let Some(job) = self.job.take_if(|own| jobs.iter().all(|job| job.id() != own.id()))
            && let Err(error) = job.wait()
        {
            self.note_failure(job.parents().iter().map(|parent| parent.id), &error);
        }
        self.gauge.keep(shards);
        self.failures.retain(|id, _| shards.iter().any(|shard| shard.origin.id == *id));
    }

    fn note_failure(&mut self, shards: impl Iterator<Item = ShardId>, error: &Error) {
        for shard in shards {
            self.history.tried(shard, Instant::now());
            if error.kind() != ErrorKind::Cancelled {
                self.failures.insert(shard, error.clone());
            }
        }
    }
}
