//! The beat: heartbeats, trimming, and the report that each node sends to every other.
//!
//! Reports say who is alive, who leads, and how far each replica's job is. A stale or a lost one can
//! delay a job, and never decides one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::MissedTickBehavior;

use super::Cluster;
use crate::cluster::peer::Lane;
use crate::cluster::raft::{Leader, METADATA, end_of};
use crate::cluster::replica::Hosted;
use crate::cluster::wire::peer::Report;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::report::{Job, Led};
use crate::{NodeId, Rates, ShardId};

/// The metadata's log keeps so many tables, for a node that is briefly away.
const METADATA_ENTRIES_KEPT: u64 = 32;
/// Elections come in bursts, and one report tells of all.
const ELECTION_NEWS_DELAY: Duration = Duration::from_millis(10);

impl Cluster {
    pub(super) fn led(&self, hosted: &Hosted) -> Option<Led> {
        let (group, term) = (&hosted.group, hosted.group.led_term()?);
        let Rates { reads, writes, spanning } = hosted.shard().traffic.rates();
        Some(Led {
            shard: group.id,
            term,
            lags: group.lags()?.into_iter().collect(),
            members: group.members(),
            rates: [reads, writes, spanning].map(|rate| rate as f32).into(),
            bytes: self.reported_bytes(group.id),
        })
    }

    pub(super) async fn beat(self: Arc<Self>) {
        let mut beats = tokio::time::interval(self.peers.options.beat());
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut in_touch_at = Instant::now();
        loop {
            tokio::select! {
                _ = beats.tick() => self.tend_groups().await,
                () = self.has_news.notified() => {}
                // A node that has no replica learns of leaders only by reports.
                () = self.peers.elections.listen() => tokio::time::sleep(ELECTION_NEWS_DELAY).await,
            }
            self.report();
            if self.is_in_touch() {
                in_touch_at = Instant::now();
            } else if in_touch_at.elapsed() > self.silence_max() {
                self.footing.cut_off.notify(usize::MAX);
            }
        }
    }

    async fn tend_groups(&self) {
        let (all, metadata) = (self.all_hosted(), &self.metadata_group);
        let applied_end = end_of(*metadata.applied().borrow());
        let metadata_start = (applied_end / METADATA_ENTRIES_KEPT).saturating_sub(1) * METADATA_ENTRIES_KEPT;
        let mut trims = vec![(metadata.clone(), metadata_start)];
        self.record_group_faults();
        metadata.beat(|node| self.is_live(node)).await;
        for hosted in all {
            let hashes = hosted.shard().hashes;
            hosted.group.beat(|node| self.is_running(node, hashes)).await;
            hosted.drop_old_views();
            trims.push((hosted.group.clone(), hosted.shard().wanted_log_start()));
        }
        // A trim syncs, and no heartbeat may wait for that.
        for (group, start) in trims.into_iter().filter(|(group, start)| *start > group.trimmed_to()) {
            self.spawn(async move {
                if let Err(error) = group.trim(start).await {
                    tracing::debug!(group = group.id, %error, "cannot trim a log");
                }
            });
        }
    }

    fn report(&self) {
        let all = self.all_hosted();
        let (faults, failed_ranges) = self.faults.summarize();
        let report = Report {
            node: self.id,
            address: self.peers.address_of(self.id).unwrap_or_default(),
            faults,
            failed_ranges,
            led: all.iter().filter_map(|hosted| self.led(hosted)).collect(),
            jobs: self.own_jobs.lock().clone(),
            room: self.room.load(Relaxed),
            free_bytes: self.free_bytes.load(Relaxed),
            pinned_bytes: self.pinned_bytes.load(Relaxed),
            capacity: self.peers.options.placement.capacity,
            received: self.inflows.lock().iter().map(|(shift, inflow)| (*shift, inflow.bytes)).collect(),
            depths: self.depths.lock().clone(),
        };
        for node in self.table().nodes.iter().filter(|node| node.id != self.id) {
            self.peers.learn_address(node.id, &node.address, false);
            drop(self.peers.call(node.id, Lane::Pulse, METADATA, Ask::Report(report.clone())));
        }
        self.hear(report);
    }

    pub(super) fn hear(&self, report: Report) {
        let (node, report) = (report.node, Arc::new(report));
        let table = self.table();
        if node != self.id && node <= table.last_node && table.nodes.iter().all(|listed| listed.id != node) {
            return;
        }
        self.peers.learn_address(node, &report.address, true);
        self.reports.write().insert(node, (Instant::now(), report.clone()));
        for led in &report.led {
            self.sizes.lock().extend(led.bytes.filter(|_| node != self.id).map(|bytes| (led.shard, bytes)));
            let Ok(hosted) = self.hosted(led.shard) else { continue };
            hosted.group.log.note_leader(Leader { term: led.term, node: Some(node) });
            let rates = match led.rates[..] {
                [reads, writes, spanning] if !hosted.group.leads() => {
                    Some(Rates { reads: reads.into(), writes: writes.into(), spanning: spanning.into() })
                }
                _ => None,
            };
            hosted.shard().traffic.set_leaders_rates(rates);
        }
        if node == self.id {
            self.share_pressure();
            self.note_full_nodes();
            self.update_failed_ranges();
        }
        self.report_came.notify_one();
    }

    /// Only a leader can slow the writers, for the replica whose tail is furthest behind.
    fn share_pressure(&self) {
        let table = self.table();
        let running = table.running_job().map(|(job, _)| job);
        let reports = running.map(|job| self.job_reports(job.id)).unwrap_or_default();
        let ratio = reports.iter().map(|(_, report)| report.rest_ratio).fold(0.0, f64::max);
        for (id, hosted) in self.hosted.read().iter() {
            let is_source = running.is_some_and(|job| job.sources.iter().any(|source| source.id == *id));
            hosted.others_rest_ratio.store(if is_source { ratio.to_bits() } else { 0 }, Relaxed);
        }
    }

    /// A node counts as down after about one failover time.
    fn silence_max(&self) -> Duration {
        self.peers.options.election_timeout + self.peers.options.beat()
    }

    /// Since its last report, or else since this node started.
    pub(super) fn silence_of(&self, node: NodeId) -> Duration {
        self.reports.read().get(&node).map_or(self.started, |(heard, _)| *heard).elapsed()
    }

    pub(super) fn live_reports(&self) -> Vec<Arc<Report>> {
        let reports = self.reports.read();
        reports
            .values()
            .filter(|(heard, _)| heard.elapsed() < self.silence_max())
            .map(|(_, report)| report.clone())
            .collect()
    }

    pub(in crate::cluster) fn is_live(&self, node: NodeId) -> bool {
        node == self.id
            || self.reports.read().get(&node).is_some_and(|(heard, _)| heard.elapsed() < self.silence_max())
    }

    /// Whether it hears from a quorum, so that what it knows of leaders is likely to be current.
    pub fn is_in_touch(&self) -> bool {
        let voters = &self.table().voters;
        voters.iter().filter(|&&node| self.is_live(node)).count() > voters.len() / 2
    }

    /// The live node that leads `shard` in the latest term, and what it says of that.
    pub(super) fn leaders_report(&self, shard: ShardId) -> Option<(NodeId, Led)> {
        let reports = self.live_reports();
        let claims = reports
            .iter()
            .filter_map(|report| Some((report.node, report.led.iter().find(|led| led.shard == shard)?)));
        claims.max_by_key(|(_, led)| led.term).map(|(node, led)| (node, led.clone()))
    }

    /// By node.
    pub(super) fn job_reports(&self, job: u64) -> Vec<(NodeId, Job)> {
        let of_job = |report: &Arc<Report>| {
            Some((report.node, report.jobs.iter().find(|own| own.id() == job)?.clone()))
        };
        let mut reports: Vec<_> = self.live_reports().iter().filter_map(of_job).collect();
        reports.sort_by_key(|(node, _)| *node);
        reports
    }
}

impl Job {
    pub fn id(&self) -> u64 {
        self.state.job.as_ref().map_or(0, |job| job.id)
    }
}
