//! Taking the cluster's running job to its end.
//!
//! 1. Wait until every replica is ready, or a quorum is and the grace has passed.
//! 2. Record that the job is committing. Until then a cancel only takes it out of the table.
//! 3. Log a hold in every source but the last, then the fence in the last.
//! 4. Wait until the children are durable on a quorum, and every replica knows of the fence or the
//!    grace has passed. Then put the children in the table, which lets each node delete the parents.
//!
//! The last source's log decides: of the job's fence and its abort, the first to commit wins, and the
//! other is never logged. Each step can be repeated, by this coordinator or by any other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use shardsplit_split::{Failpoint, JobRecord};
use tokio::time::timeout;

use super::Cluster;
use crate::async_store::request::JobState;
use crate::cluster::wire::own::job_state::Outcome;
use crate::cluster::wire::peer::control::{Fence, Step};
use crate::cluster::wire::peer::table::Steering;
use crate::cluster::wire::peer::{Control, Directive, report};
use crate::cluster::{RETRY_INTERVAL, unavailable};
use crate::{Error, ErrorKind, NodeId, Part, Phase, Result};

/// What a coordinator remembers of the running job. Losing it costs only time.
#[derive(Default)]
struct Memory {
    job: u64,
    /// It has begun to stop the sources, so writers may be waiting.
    is_stopping: bool,
    is_fenced: bool,
    /// Since when a quorum has been waiting for the rest.
    quorum_since: Option<Instant>,
}

type Reports = [(NodeId, report::Job)];

fn failure_of(report: &report::Job) -> Option<Error> {
    if let Some(Outcome::Halted(failure)) = &report.state.outcome {
        Some(failure.clone().into())
    } else {
        None
    }
}

fn is_settled(report: &report::Job) -> bool {
    is_fenced(report) && matches!(report.state.outcome, Some(Outcome::Done(_)))
}

fn is_fenced(report: &report::Job) -> bool {
    !report.ends.is_empty()
}

fn nodes_where(reports: &Reports, holds: impl Fn(&report::Job) -> bool) -> Vec<NodeId> {
    reports.iter().filter(|(_, report)| holds(report)).map(|(node, _)| *node).collect()
}

fn is_quorum(nodes: &[NodeId], voters: &[NodeId]) -> bool {
    voters.iter().filter(|voter| nodes.contains(voter)).count() > voters.len() / 2
}

fn undone(job: u64, cause: Error) -> Error {
    Error::new(cause.kind(), format_args!("job {job} was undone, and nothing was changed: {cause}"))
}

impl Cluster {
    pub(super) async fn coordinate(self: Arc<Self>) {
        let (mut memory, mut tables) = (Memory::default(), self.metadata.watch());
        let mut followed_at = Instant::now();
        loop {
            tables.mark_unchanged();
            let outcome = if self.metadata_group.leads() {
                self.tend_nodes(followed_at.elapsed()).await.and(self.tend_job(&mut memory).await)
            } else {
                (memory, followed_at) = (Memory::default(), Instant::now());
                Ok(())
            };
            let rest = match outcome {
                Ok(()) => self.peers.options.beat(),
                Err(error) => {
                    tracing::debug!(%error, "the coordinator must try again");
                    RETRY_INTERVAL
                }
            };
            tokio::select! {
                _ = timeout(rest, tables.changed()) => {}
                () = self.report_came.notified() => {}
            }
        }
    }

    /// Every node follows the metadata, and some vote on it. No silence counts for more than `term`.
    async fn tend_nodes(&self, term: Duration) -> Result<()> {
        let (table, group) = (self.table(), &self.metadata_group);
        let nodes: Vec<_> = table.nodes.iter().map(|node| node.id).collect();
        table.nodes.iter().for_each(|node| self.peers.learn_address(node.id, &node.address, false));
        if let Some(successor) = self
            .successor(group, |node| table.voters.contains(&node))
            .filter(|_| !table.voters.contains(&self.id))
        {
            group.yield_to(successor).await;
        } else if let Some((change, since)) = group.next_change(&table.voters, &nodes) {
            let _amending = self.amending.lock().await;
            group.change_members(change, since).await?;
        }
        let is_gone = |node| term.min(self.silence_of(node)) >= self.peers.options.placement.replace_after;
        let reports = self.live_reports();
        if table.is_out_of_date(&reports, is_gone) {
            self.edit(|table| table.refresh_nodes(&reports, is_gone)).await?;
        }
        Ok(())
    }

    async fn tend_job(self: &Arc<Self>, memory: &mut Memory) -> Result<()> {
        let table = self.table();
        let Some((job, steering)) = table.running_job() else { return Ok(()) };
        if memory.job != job.id {
            *memory = Memory { job: job.id, ..Memory::default() };
        }
        let reports = self.job_reports(job.id);
        if !memory.is_fenced && reports.iter().any(|(_, report)| is_fenced(report)) {
            (memory.is_fenced, memory.quorum_since) = (true, None);
        }
        if memory.is_fenced {
            return self.release(job, steering, &reports, memory).await;
        }
        if let Some(reason) = steering.doom.clone() {
            return self.abort(job, reason.into(), memory).await;
        }
        memory.is_stopping |= reports.iter().any(|(_, report)| report.is_stopping);
        if memory.is_stopping {
            return self.fence(job, steering, memory).await;
        }
        let Some(voters) = self.ready_voters(job, steering, &reports, memory).await? else { return Ok(()) };
        if steering.is_committing() {
            return self.fence(job, steering, memory).await;
        }
        self.edit(|table| {
            let is_running = table.running_job().is_some_and(|(running, _)| running.id == job.id)
                && table.atlas.plot(job.sources[0].id).is_some_and(|plot| plot.holders == voters);
            let steering =
                table.steering_mut(job.id).filter(|steering| is_running && !steering.is_committing());
            steering.into_iter().for_each(|steering| steering.voters.clone_from(&voters));
        })
        .await?;
        self.core.site.failpoints.pass(Failpoint::FenceDecided);
        Ok(())
    }

    /// Whether all `voters` are among `nodes`, but for those that have had their grace.
    fn is_done_waiting(&self, nodes: &[NodeId], voters: &[NodeId], memory: &mut Memory) -> bool {
        let grace = self.peers.options.grace;
        memory.quorum_since.get_or_insert_with(Instant::now).elapsed() >= grace
            || voters.iter().all(|voter| nodes.contains(voter) || self.silence_of(*voter) >= grace)
    }

    /// The sources' voters, if the job is to be fenced now.
    async fn ready_voters(
        self: &Arc<Self>,
        job: &JobRecord,
        steering: &Steering,
        reports: &Reports,
        memory: &mut Memory,
    ) -> Result<Option<Vec<NodeId>>> {
        let last = job.sources[job.sources.len() - 1].id;
        let Some((leader, _)) = self.leaders_report(last) else { return Ok(None) };
        // No handoff has the shards of a job that runs, so their holders are their voters.
        let voters = &self.table().atlas.plot(last).map(|plot| plot.holders.clone()).unwrap_or_default();
        // The job can do without a minority, unless that has found damage.
        let failures: Vec<_> =
            reports.iter().filter_map(|(node, report)| Some((*node, failure_of(report)?))).collect();
        let failed: Vec<_> = failures.iter().map(|(node, _)| *node).collect();
        let able: Vec<_> = voters.iter().filter(|voter| !failed.contains(voter)).copied().collect();
        if let Some((node, error)) = failures
            .into_iter()
            .find(|(_, error)| error.kind() == ErrorKind::Corrupt || !is_quorum(&able, voters))
        {
            let reason = Error::new(error.kind(), format_args!("on node {node}: {error}"));
            return self.edit(|table| table.doom(job.id, reason)).await.map(|()| None);
        }
        let ready = nodes_where(reports, |report| report.is_ready);
        if !is_quorum(&ready, voters) {
            memory.quorum_since = None;
            return Ok(None);
        }
        if !steering.is_committing() && !self.is_done_waiting(&ready, &able, memory) {
            return Ok(None);
        }
        // The last source's leader is the children's first, and writers would wait for it.
        if !ready.contains(&leader) {
            let yield_to = ready.iter().find(|node| voters.contains(node)).copied();
            self.direct(last, Directive { yield_to, ..Directive::default() }).await?;
            return Ok(None);
        }
        Ok(Some(voters.clone()))
    }

    /// The job that the source is fenced for, afterwards.
    async fn log_step(self: &Arc<Self>, source: &Part, step: Step, voters: &[NodeId]) -> Result<Option<u64>> {
        let directive =
            Directive { control: Some(Control { step: Some(step) }), voters: voters.into(), yield_to: None };
        Ok(self.direct(source.id, directive).await?.fenced_for)
    }

    async fn fence(
        self: &Arc<Self>,
        job: &JobRecord,
        steering: &Steering,
        memory: &mut Memory,
    ) -> Result<()> {
        let (last, others) = job
            .sources
            .split_last()
            .filter(|_| steering.is_committing())
            .ok_or_else(|| unavailable("the table is behind"))?;
        memory.is_stopping = true;
        let fenced = async {
            try_join_all(
                others.iter().map(|source| self.log_step(source, Step::Hold(job.id), &steering.voters)),
            )
            .await?;
            self.core.site.failpoints.pass(Failpoint::SourcesHeld);
            self.log_step(last, Step::Fence(Fence { job: job.clone(), ..Fence::default() }), &steering.voters)
                .await
        };
        match fenced.await {
            Err(refusal) if refusal.kind() == ErrorKind::Refused => {
                self.edit(|table| table.doom(job.id, undone(job.id, refusal))).await?;
            }
            fenced => (memory.is_fenced, memory.quorum_since) = (fenced? == Some(job.id), None),
        }
        Ok(())
    }

    /// A hold is lifted only once the last source's log has ruled the fence out.
    async fn abort(self: &Arc<Self>, job: &JobRecord, reason: Error, memory: &mut Memory) -> Result<()> {
        let (last, others) = job.sources.split_last().expect("a job has a source");
        if self.log_step(last, Step::Abort(job.id), &[]).await? == Some(job.id) {
            (memory.is_fenced, memory.quorum_since) = (true, None);
            return Ok(());
        }
        try_join_all(others.iter().map(|source| self.log_step(source, Step::Abort(job.id), &[]))).await?;
        self.edit(|table| table.forget_job(job.id, reason)).await
    }

    async fn release(
        &self,
        job: &JobRecord,
        steering: &Steering,
        reports: &Reports,
        memory: &mut Memory,
    ) -> Result<()> {
        if !is_quorum(&nodes_where(reports, is_settled), &steering.voters) {
            return Ok(());
        }
        // The first leader has seen the pause. A replica that knows of the fence can finish by itself.
        let is_heard = |report: &report::Job| is_settled(report) || is_fenced(report) && !report.has_led;
        if !self.is_done_waiting(&nodes_where(reports, is_heard), &steering.voters, memory) {
            return Ok(());
        }
        let settled = reports.iter().map(|(_, report)| report).filter(|report| is_settled(report));
        let witness = settled.max_by_key(|report| report.has_led).expect("a quorum has settled");
        let mut state = JobState::try_from(witness.state.clone())?;
        state.status.progress.phase = Phase::Done;
        self.edit(|table| table.complete_job(job, &witness.ends, state.into())).await
    }
}
