//! Placement in a running cluster: the coordinator does what the [`Driver`] says, and any node takes
//! operators' requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use shardsplit_split::Failpoint;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Cluster;
use crate::cluster::peer::said;
use crate::cluster::wire::own::Relocation;
use crate::cluster::wire::peer::amendment::Change;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::control::Step;
use crate::cluster::wire::peer::{Control, Directive, Table, Tend};
use crate::ring::admission::Members;
use crate::ring::{Action, Driver, Finding, Inquiry, Question, Sight, Vitals};
use crate::{Distribution, HandoffPhase, NodeState, Result};

impl Cluster {
    pub(super) async fn place(self: Arc<Self>) {
        let mut leader = self.metadata_group.log.leader();
        loop {
            leader.mark_unchanged();
            tokio::select! {
                () = self.drive(), if self.metadata_group.leads() => {}
                _ = leader.changed() => self.depths.lock().clear(),
            }
        }
    }

    /// For one term as the coordinator.
    async fn drive(self: &Arc<Self>) {
        let (mut driver, began) = (Driver::new(self.peers.options.placement.clone()), Instant::now());
        let (mut tables, mut inquiries) = (self.metadata.watch(), JoinSet::new());
        let mut before: Arc<Table> = self.table();
        loop {
            let (table, mut changes) = (tables.borrow_and_update().clone(), Vec::new());
            self.pass_phases(&before, &table).await;
            before = table.clone();
            // It may have been cut off itself, so no silence counts from before its term.
            for action in driver.tick(&table.atlas, &self.sight(began.elapsed()), began.elapsed()) {
                let cluster = self.clone();
                match action {
                    Action::Ask(inquiry) => {
                        _ = inquiries.spawn(async move { (cluster.inquire(&inquiry).await, inquiry) })
                    }
                    Action::Yield { shard, to } => self.spawn(async move {
                        let _ = cluster
                            .direct(shard, Directive { yield_to: Some(to), ..Directive::default() })
                            .await;
                    }),
                    change => changes.push(change),
                }
            }
            *self.depths.lock() = driver.depths();
            if !changes.is_empty() {
                // Failures are not lost: the driver asks again for whatever the table does not show.
                tracing::debug!(?changes, "placing");
                let _ = self.edit(|table| changes.into_iter().for_each(|change| table.place(change))).await;
            }
            let mut answered = tokio::select! {
                Some(answered) = inquiries.join_next() => Some(answered),
                _ = tables.changed() => None,
                () = sleep(self.peers.options.beat()) => None,
            };
            while let Some(Ok((finding, inquiry))) = answered.take().or_else(|| inquiries.try_join_next()) {
                driver.hear(&self.table().atlas, &inquiry, finding, began.elapsed());
            }
        }
    }

    /// No node's silence counts for more than `silence_max`.
    pub(super) fn sight(&self, silence_max: Duration) -> Sight {
        let (table, reports) = (self.table(), self.live_reports());
        let silent = |node| (node, Vitals::Silent(self.silence_of(node).min(silence_max)));
        let mut sight = Sight {
            nodes: table.nodes.iter().map(|node| silent(node.id)).collect(),
            bytes: self.sizes.lock().clone(),
            ..Sight::default()
        };
        for report in reports.iter().filter(|report| table.nodes.iter().any(|node| node.id == report.node)) {
            sight.nodes.insert(report.node, Vitals::Live(report.room));
            sight.leaders.extend(report.led.iter().map(|led| (led.shard, report.node)));
            sight.received.extend(&report.received);
            for range in &report.failed_ranges {
                let failure = (range.hashes, Duration::from_millis(range.duration_ms));
                sight.failed_ranges.entry(report.node).or_default().push(failure);
            }
        }
        sight
    }

    /// A failure comes after a pause, since the driver then asks again.
    async fn inquire(self: &Arc<Self>, inquiry: &Inquiry) -> Option<Finding> {
        let finding = self.find_out(inquiry).await;
        let is_whole = match (&finding, &inquiry.question) {
            (Ok(Finding::Digests(found)), Question::Digest(asked)) => found.len() == asked.len(),
            (Ok(Finding::Witnesses(found)), Question::Witness(asked)) => found.len() == asked.len(),
            (finding, _) => finding.is_ok(),
        };
        if !is_whole {
            tracing::debug!(?inquiry, ?finding, "an inquiry has no full answer");
            sleep(self.peers.options.beat() / if finding.is_ok() { 1 } else { 16 }).await;
        }
        finding.ok()
    }

    async fn find_out(
        self: &Arc<Self>,
        &Inquiry { shift, shard, ref question }: &Inquiry,
    ) -> Result<Finding> {
        Ok(match question {
            Question::Tend { is_vouched, .. } => {
                let ask = Ask::Tend(Tend { vouched: is_vouched.then_some(shift) });
                let tended = said!(self.ask_leader_of(shard, ask).await, Tended)?;
                Finding::Members(
                    Members { voters: tended.voters, learners: tended.learners },
                    tended.is_level,
                )
            }
            Question::Digest(nodes) => {
                // A replica counts only with the feed's history, since the shedder's copy may be the last.
                let fetch_history =
                    async |&node| self.errand(node, shard, Ask::FetchHistory(())).await.ok().map(|_| node);
                let nodes: Vec<_> =
                    join_all(nodes.iter().map(fetch_history)).await.into_iter().flatten().collect();
                let audit = self.log_audit(shard).await?;
                let digest = async |&node| Some((node, self.digest_on(node, shard, audit).await.ok()?));
                Finding::Digests(join_all(nodes.iter().map(digest)).await.into_iter().flatten().collect())
            }
            Question::Witness(nodes) => {
                let control = Some(Control { step: Some(Step::Mark(())) });
                let end = self.direct(shard, Directive { control, ..Directive::default() }).await?.end;
                let has_it = async |&node| self.errand(node, shard, Ask::Reach(end)).await.ok().map(|_| node);
                Finding::Witnesses(join_all(nodes.iter().map(has_it)).await.into_iter().flatten().collect())
            }
        })
    }

    /// Passes the failpoint of each phase that a handoff has reached since `before`.
    async fn pass_phases(&self, before: &Table, table: &Table) {
        let is_new = |id, phase| before.atlas.shift(id).is_none_or(|shift| shift.phase() != phase);
        for (id, phase) in table.atlas.shifts.iter().map(|shift| (shift.id, shift.phase())) {
            let (site, point) = (
                self.core.site.clone(),
                match phase {
                    HandoffPhase::Advertised => Failpoint::HandoffAdvertised,
                    HandoffPhase::Confirming => Failpoint::HandoffPrepared,
                    HandoffPhase::Releasing => Failpoint::HandoffCommitted,
                    HandoffPhase::Aborting => Failpoint::HandoffAborted,
                },
            );
            if is_new(id, phase) {
                tracing::info!(handoff = id, %phase, "a handoff has reached its next phase");
                let _ = tokio::task::spawn_blocking(move || site.failpoints.pass(point)).await;
            }
        }
    }

    /// Whether, on a ring, other nodes hold `hash` than the one before it.
    pub fn is_slice_edge(&self, hash: u32) -> bool {
        let atlas = &self.table().atlas;
        let sides = atlas.plots_in(crate::HashRange { min: hash.saturating_sub(1), max: hash });
        atlas.is_ring && matches!(sides, [one, next] if one.holders != next.holders)
    }

    /// As this node knows it.
    pub fn distribution(&self) -> Distribution {
        let reports = self.live_reports();
        let depths = reports.iter().flat_map(|report| report.depths.clone()).collect();
        let mut distribution = Distribution::of(&self.table().atlas, &self.sight(Duration::MAX), &depths);
        let voters = Members::from(&self.metadata_group.members()).voters;
        for node in &mut distribution.nodes {
            // It must not be stopped while the metadata's quorum counts on it.
            if node.state() == NodeState::Left && voters.contains(&node.id) {
                node.set_state(NodeState::Leaving);
            }
            node.pinned_bytes =
                reports.iter().find(|report| report.node == node.id).map_or(0, |report| report.pinned_bytes);
        }
        distribution
    }

    pub fn relocate(self: &Arc<Self>, request: Relocation) -> Result<u64> {
        self.request_blocking(Change::Relocate(request))
    }
}
