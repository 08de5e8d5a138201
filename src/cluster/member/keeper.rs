//! Bringing this node's store into line with the table and with its shards' logs.
//!
//! A replica meets a job in one of three ways:
//!
//! - *In time.* It finds the job in the table, prepares, and hands over when it applies the fence.
//! - *Unprepared.* It applies the fence first. It then links the children of a split, and copies
//!   those of a merge. Either way the data comes from its own disk.
//! - *Too late.* The job has left the table, and the parents' groups are gone. It replaces its
//!   parents by blank children, which have never voted, and their leaders send them snapshots.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::slice::from_ref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardsplit_split::{Failpoint, JobRecord, Standing};

use super::Cluster;
use super::blanks::is_used;
use super::faults::FAULT_RETRY_INTERVAL;
use super::table::status_of;
use crate::async_store::request::JobState;
use crate::catalog::ShardRecord;
use crate::cluster::wire::peer::replica_state::Stop;
use crate::cluster::wire::peer::{Table, report};
use crate::core::Core;
use crate::shard::Shard;
use crate::{Error, ErrorKind, HashRange, Job, Part, Phase, Progress, Result, Strategy};

/// How often it looks while there is a job. The coordinator waits for what it finds.
const BUSY_INTERVAL: Duration = Duration::from_millis(10);

struct Keeper {
    cluster: Arc<Cluster>,
    /// The local jobs that it has run, until it has seen how they ended.
    running: Vec<Job>,
    failures: HashMap<u64, (Instant, Error)>,
}

fn is_handed_over(job: &Job) -> bool {
    job.progress().phase >= Phase::Fence
}

impl Cluster {
    pub(super) async fn keep(self: Arc<Self>) {
        let mut tables = self.metadata.watch();
        let mut keeper = Keeper { cluster: self.clone(), running: Vec::new(), failures: HashMap::new() };
        // A round is never cut short: it stops groups and swaps shards.
        while !self.stopping.is_cancelled() {
            let table = tables.borrow_and_update().clone();
            let round = tokio::task::spawn_blocking(move || (keeper.round(&table), keeper)).await;
            let is_busy;
            (is_busy, keeper) = round.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            let rest = if is_busy { BUSY_INTERVAL } else { self.peers.options.beat() };
            self.stopping.run_until_cancelled(tokio::time::timeout(rest, tables.changed())).await;
        }
    }
}

impl Keeper {
    /// Whether a job is under way.
    fn round(&mut self, table: &Table) -> bool {
        let cluster = self.cluster.clone();
        let error = {
            let _reshaping = cluster.reshaping.blocking_lock();
            let started = cluster.core.site.failpoints.reach(Failpoint::ReconcileStarted);
            self.note_failures(table);
            let ended = self.end_jobs(table);
            self.give_up_outdated_shards(table);
            let outcomes =
                [started, ended, self.give_up_shed_shards(table), cluster.reclaim(), self.run_job(table)];
            outcomes.into_iter().find_map(Result::err)
        };
        if let Some(error) = &error {
            cluster.faults.record_for_task("reconciler", error);
        }
        self.report(table);
        let has_mirrors = cluster.jobs().iter().any(|job| !job.progress().paused);
        error.is_none() && (has_mirrors || self.local_jobs().iter().any(|job| !job.progress().paused))
    }

    fn core(&self) -> &Core {
        &self.cluster.core
    }

    fn local_jobs(&self) -> Vec<Job> {
        self.cluster.footing.dispatcher.splitter.jobs()
    }

    fn note_failures(&mut self, table: &Table) {
        let unfinished = self.local_jobs();
        let has_ended = |job: &mut Job| unfinished.iter().all(|other| other.id() != job.id());
        for job in self.running.extract_if(.., has_ended).collect::<Vec<_>>() {
            if let Some(Err(error)) = job
                .outcome()
                .filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled))
            {
                // Past the fence a parent takes no writes, so the node has no replica until a retry succeeds.
                for &parent in job.parents().iter().filter(|parent| self.stop_of(parent, job.id()).is_some())
                {
                    self.cluster.faults.record_for_shard(parent, &error);
                }
                self.failures.insert(job.id(), (Instant::now(), error));
            }
        }
        self.failures.retain(|job, (failed_at, _)| {
            !table.has_ended(*job) || failed_at.elapsed() < FAULT_RETRY_INTERVAL
        });
    }

    /// How this replica of `source` has stopped for `job`, if it has.
    fn stop_of(&self, source: &Part, job: u64) -> Option<Stop> {
        let serving = self.core().layout.load().shard(source.id).ok().cloned();
        let shard = serving.or_else(|| {
            self.core().fenced.lock().iter().find(|parent| parent.origin.id == source.id).cloned()
        })?;
        shard.replica().ok()?.stop().filter(|stop| stop.job == job)
    }

    /// The jobs for which every source has stopped here, and which have yet to hand over. Oldest first.
    fn fenced_jobs(&self) -> Vec<JobRecord> {
        let layout = self.core().layout.load();
        let fences = layout.shards.iter().filter_map(|shard| shard.replica().ok()?.stop()?.fence);
        let is_complete = |job: &JobRecord| {
            job.sources
                .iter()
                .all(|source| self.stop_of(source, job.id).is_some() && !self.is_shed(source.hashes))
        };
        let mut jobs: Vec<_> = fences.map(|fence| fence.job).filter(is_complete).collect();
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    /// Retires or undoes the local jobs that have left the table.
    fn end_jobs(&self, table: &Table) -> Result<()> {
        let splitter = &self.cluster.footing.dispatcher.splitter;
        for job in self.local_jobs().into_iter().filter(|job| table.has_ended(job.id())) {
            if job.progress().phase == Phase::Retire {
                let parents: Vec<_> = job.parents().iter().map(|parent| parent.id).collect();
                let is_parent = |shard: &Arc<Shard>| parents.contains(&shard.origin.id);
                if self.core().fenced.lock().iter().any(is_parent) {
                    self.cluster.without_groups(&parents, || {
                        self.core().fenced.lock().retain(|shard| !is_parent(shard))
                    });
                }
                splitter.tend();
            } else if job.parents().iter().any(|parent| self.stop_of(parent, job.id()).is_none()) {
                splitter.cancel(&job)?;
            }
        }
        Ok(())
    }

    fn give_up_outdated_shards(&self, table: &Table) {
        let layout = self.core().layout.load_full();
        for (own, listed) in outdated(&layout.shards, &table.catalog.shards) {
            // It gets as far as it can by itself first. If that fails, blanks also free its space.
            let is_own = |part: &Part| own.iter().any(|shard| shard.origin.id == part.id);
            let can_go_on = || {
                let is_hopeful = |job: &&JobRecord| !self.failures.contains_key(&job.id);
                self.fenced_jobs().iter().filter(is_hopeful).any(|job| job.sources.iter().any(is_own))
                    || self
                        .local_jobs()
                        .iter()
                        .any(|job| job.parents().iter().chain(job.children()).any(is_own))
                    || own.iter().any(|shard| self.core().layout.load().shard(shard.origin.id).is_err())
            };
            if let Err(error) = self.cluster.give_up(own, listed, || !can_go_on()) {
                let cause = format!("cannot create the shards that replace it: {error}");
                own.iter().for_each(|shard| self.cluster.faults.record_for_shard(shard.part(), &cause));
            }
        }
    }

    /// Entries are let in by the latest table, so only that can say that none are.
    fn is_shed(&self, hashes: HashRange) -> bool {
        !self.cluster.table().atlas.involves(self.cluster.id, hashes)
    }

    /// Gives up the replicas whose groups no longer have this node.
    fn give_up_shed_shards(&self, table: &Table) -> Result<()> {
        let is_shed = |hashes| self.is_shed(hashes);
        for job in self.local_jobs().iter().filter(|job| !is_handed_over(job)) {
            if job.parents().iter().any(|parent| is_shed(parent.hashes)) {
                self.cluster.footing.dispatcher.splitter.cancel(job)?;
            }
        }
        for shard in self
            .core()
            .layout
            .load_full()
            .shards
            .iter()
            .filter(|shard| is_shed(shard.hashes) && is_used(shard))
        {
            let is_in =
                |job: &JobRecord| job.sources.iter().chain(&job.targets).any(|part| *part == shard.part());
            let listed = table.catalog.shards.iter().find(|listed| listed.id == shard.origin.id);
            if let Some(listed) =
                listed.filter(|_| self.core().catalog.read().is_ok_and(|own| !own.jobs.iter().any(is_in)))
            {
                self.cluster.give_up(from_ref(shard), from_ref(listed), || is_shed(shard.hashes))?;
            }
        }
        Ok(())
    }

    /// Runs a job that is fenced here, since its children may be waiting for this replica, or else the table's.
    fn run_job(&mut self, table: &Table) -> Result<()> {
        let (splitter, fenced) =
            (self.cluster.footing.dispatcher.splitter.clone(), self.fenced_jobs().into_iter().next());
        let listed =
            table.running_job().filter(|(job, _)| table.atlas.holds(self.cluster.id, job.sources[0].hashes));
        let (is_fenced, wanted) = (fenced.is_some(), fenced.or(listed.map(|(job, _)| job.clone())));
        let is_wanted = |job: &Job| wanted.as_ref().is_some_and(|wanted| wanted.id == job.id());
        let (mut own, others): (Vec<_>, Vec<_>) = self.local_jobs().into_iter().partition(is_wanted);
        others
            .iter()
            .filter(|job| !is_handed_over(job) && !job.progress().paused)
            .for_each(|job| splitter.pause(job));
        let Some(mut wanted) = wanted else { return Ok(()) };

        if is_fenced && wanted.sources.len() == 1 {
            let rate = wanted.bytes_per_second_max.filter(|_| wanted.strategy() == Strategy::Link);
            wanted = JobRecord::new(wanted.id, wanted.sources, wanted.targets, Strategy::Link);
            wanted.bytes_per_second_max = rate;
            let is_far =
                |job: &mut Job| job.strategy() == Strategy::Copy && job.progress().phase < Phase::Ready;
            own.pop_if(is_far).map(|job| splitter.cancel(&job)).transpose()?;
        }
        let has_failed = self
            .failures
            .get(&wanted.id)
            .is_some_and(|(at, _)| !is_fenced || at.elapsed() < FAULT_RETRY_INTERVAL);
        let job = match own.pop() {
            Some(job) if is_handed_over(&job) => return Ok(()),
            Some(job) => job,
            None if has_failed => return Ok(()),
            None => match self.submit(&wanted)? {
                Some(job) => job,
                None => return Ok(()),
            },
        };
        job.set_max_rate(wanted.bytes_per_second_max.filter(|_| !is_fenced));
        splitter.resume(&job);
        self.failures.remove(&job.id());
        self.running.retain(|other| other.id() != job.id());
        self.running.push(job);
        Ok(())
    }

    /// `None` if this replica does not have the job's sources, free and filled.
    fn submit(&self, job: &JobRecord) -> Result<Option<Job>> {
        let (layout, catalog) = (self.core().layout.load(), self.core().catalog.read()?);
        let parent = |source: &Part| {
            let is_free = catalog.shards.iter().any(|listed| listed.id == source.id)
                && catalog.jobs.iter().all(|other| !other.sources.contains(source));
            layout.shard(source.id).ok().filter(|shard| is_free && !shard.db.is_blank()).cloned()
        };
        let Some(parents) = job.sources.iter().map(parent).collect() else { return Ok(None) };
        self.core().catalog.edit(|catalog| {
            // A fence can come before the table that names its job.
            catalog.next_shard =
                job.targets.iter().map(|target| target.id + 1).fold(catalog.next_shard, u64::max);
            catalog.jobs.push(job.clone());
        })?;
        Ok(Some(self.cluster.footing.dispatcher.submit(job.clone(), parents)))
    }

    fn report(&self, table: &Table) {
        let local = self.local_jobs();
        let report_of = |(record, _): (&JobRecord, _)| {
            let job = local.iter().find(|job| job.id() == record.id);
            let stops: Vec<_> =
                record.sources.iter().filter_map(|source| self.stop_of(source, record.id)).collect();
            let failure = self.failures.get(&record.id).map(|(_, error)| error.clone());
            if job.is_none() && stops.is_empty() && failure.is_none() {
                return None;
            }
            let standing = job.map(Job::standing).unwrap_or_default();
            let sources: Vec<_> =
                record.sources.iter().filter_map(|source| self.cluster.hosted(source.id).ok()).collect();
            Some(report::Job {
                is_ready: matches!(standing, Standing::Ready),
                is_stopping: !stops.is_empty(),
                ends: if stops.len() == record.sources.len() {
                    stops.iter().map(|stop| stop.at.offset).collect()
                } else {
                    Vec::new()
                },
                has_led: sources.last().is_some_and(|last| last.replica().has_drained()),
                rest_ratio: sources.iter().map(|source| source.shard().rest_ratio()).fold(0.0, f64::max),
                state: JobState {
                    status: status_of(record, job.map_or_else(Progress::default, Job::progress)),
                    outcome: if let Standing::Settled(report) = standing {
                        Some(Ok(*report))
                    } else {
                        failure.map(Err)
                    },
                }
                .into(),
            })
        };
        let reports: Vec<_> = table.jobs().filter_map(report_of).collect();
        let gist = |reports: &[report::Job]| -> Vec<_> {
            reports
                .iter()
                .map(|job| (job.id(), job.is_ready, job.ends.len(), job.state.outcome.is_some()))
                .collect()
        };
        let before = std::mem::replace(&mut *self.cluster.own_jobs.lock(), reports.clone());
        if gist(&before) != gist(&reports) {
            self.cluster.has_news.notify_one();
        }
    }
}

/// The runs of `own` shards that the table has replaced, each with what it has in their place.
/// A descendant has a higher id than any ancestor.
pub fn outdated<'a>(
    mut own: &'a [Arc<Shard>],
    mut listed: &'a [ShardRecord],
) -> Vec<(&'a [Arc<Shard>], &'a [ShardRecord])> {
    let (mut runs, mut own_count, mut listed_count) = (Vec::new(), 1, 1);
    while let (Some(last_own), Some(last_listed)) = (own.get(own_count - 1), listed.get(listed_count - 1)) {
        match last_own.hashes.max.cmp(&last_listed.hashes.max) {
            Ordering::Less => own_count += 1,
            Ordering::Greater => listed_count += 1,
            Ordering::Equal => {
                runs.extend(
                    (own[0].origin.id < listed[0].id).then(|| (&own[..own_count], &listed[..listed_count])),
                );
                (own, listed, own_count, listed_count) = (&own[own_count..], &listed[listed_count..], 1, 1);
            }
        }
    }
    runs
}
