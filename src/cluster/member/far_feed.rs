//! The feed, where its events lie on other nodes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use event_listener::Listener;
use futures_util::FutureExt;
use futures_util::future::{select, try_join_all};
use shardsplit_storage::{Batch, Effect};
use shardsplit_wal::Kind;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::time::{Instant, timeout_at};

use super::Cluster;
use super::reads::{Fallback, persist};
use crate::async_store::embedded::TaskClass;
use crate::cluster::peer::said;
use crate::cluster::raft::decode;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::{Payloads, Runs, SurveyRequest};
use crate::cluster::{patiently, unavailable};
use crate::core::{Core, offline};
use crate::feed::{self, Extent, Source, Survey};
use crate::layout::Origin;
use crate::{ErrorKind, HashRange, NodeId, Result, ShardId};

/// About what one answer carries. A feed has up to three for each shard in memory.
const READ_BYTES: usize = 128 << 10;
const ENTRY_OVERHEAD_BYTES: usize = 16;

/// Another node's log, which a task reads ahead.
pub struct FarLog {
    core: Arc<Core>,
    answers: mpsc::Receiver<Result<Vec<Bytes>>>,
    payloads: VecDeque<Bytes>,
    /// The entries that are known to be there, and so are waited for.
    due: Range<u64>,
    /// The shard has retired, so there are no others.
    is_closed: bool,
}

impl FarLog {
    pub fn has_news(&self) -> bool {
        !(self.due.is_empty() && self.payloads.is_empty() && self.answers.is_empty())
            || self.is_closed
            || self.answers.is_closed()
    }

    /// It fails as expired once that node can give no more.
    pub fn next_entry(&mut self) -> Result<Option<Vec<Effect>>> {
        loop {
            if let Some(payload) = self.payloads.pop_front() {
                self.due.start += 1;
                return Ok(Some(decode::<Batch>(payload)?.effects));
            }
            if self.is_closed && self.due.is_empty() {
                return Err(feed::expired());
            }
            let news = self.core.commons.changed.listen();
            match self.answers.try_recv() {
                Ok(payloads) => self.payloads = payloads?.into(),
                Err(TryRecvError::Disconnected) => return Err(feed::expired()),
                Err(TryRecvError::Empty) if self.due.is_empty() => return Ok(None),
                Err(TryRecvError::Empty) if self.core.cluster()?.is_none() => return Err(offline()),
                Err(TryRecvError::Empty) => news.wait(),
            }
        }
    }
}

impl Cluster {
    pub fn own_runs(&self) -> Result<Vec<(Extent, Source)>> {
        let table = self.table();
        let has_no_gap = || self.core.catalog.read().map(|catalog| catalog.history_gap_ms == 0);
        let had_no_gap = has_no_gap()?;
        let mut runs = feed::own_runs(&self.core, |hashes| table.atlas.holds(self.id, hashes))?;
        // A snapshot records its gap before it cuts the log, and a backfill clears it after it adds logs.
        let has_history = had_no_gap && has_no_gap()?;
        runs.iter_mut().for_each(|(run, _)| run.has_history = run.is_growing && has_history);
        Ok(runs)
    }

    /// What all live nodes have of the logs, with every write to `hashes` that has been acknowledged.
    /// If it `is_settled`, each node has first taken in every pin, and ended any trim that knew less.
    pub fn survey(self: &Arc<Self>, hashes: HashRange, is_settled: bool) -> Result<Survey> {
        let cluster = self.clone();
        self.wait_for(async move { persist(|| cluster.try_survey(hashes, is_settled)).await })
    }

    async fn try_survey(self: &Arc<Self>, hashes: HashRange, is_settled: bool) -> Result<Survey> {
        let far = self.locate(&[hashes], Fallback::OtherReplica).await?.far;
        let survey = self.survey_live_nodes(&far, is_settled).await?;
        let is_followed = survey.leaves().all(|leaf| leaf.is_growing || !leaf.hashes.overlaps(hashes));
        is_followed.then_some(survey).ok_or_else(|| unavailable("a shard is being replaced"))
    }

    /// Each node of `far` first catches up with its ranges there.
    pub(super) async fn survey_live_nodes(
        self: &Arc<Self>,
        far: &BTreeMap<NodeId, Vec<HashRange>>,
        is_settled: bool,
    ) -> Result<Survey> {
        let table = self.table();
        let others = table.nodes.iter().map(|node| node.id).filter(|&node| node != self.id);
        let (asked, silent): (Vec<_>, Vec<_>) =
            others.partition(|&node| self.is_live(node) || far.contains_key(&node));
        let ask = async |node| {
            let ask = Ask::Survey(SurveyRequest {
                hashes: far.get(&node).cloned().unwrap_or_default(),
                is_settled,
            });
            let runs = said!(self.errand(node, 0, ask).await, Runs)?.runs;
            Result::Ok(runs.into_iter().map(move |run| (run, Source::Far(self.clone(), node))))
        };
        let mut runs = self.settled_runs(is_settled).await?;
        runs.extend(try_join_all(asked.into_iter().map(ask)).await?.into_iter().flatten());
        let replace_after = self.peers.options.placement.replace_after;
        let is_replaced = |node| table.atlas.host(node).is_none_or(|host| host.is_lost);
        let is_gone =
            |node| table.atlas.has_left(node) || is_replaced(node) || self.silence_of(node) >= replace_after;
        Ok(Survey::of(runs, silent.into_iter().all(is_gone)))
    }

    pub(super) async fn runs_here(&self, request: SurveyRequest) -> Result<Runs> {
        self.catch_up(&request.hashes).await?;
        Ok(Runs {
            runs: self.settled_runs(request.is_settled).await?.into_iter().map(|(run, _)| run).collect(),
        })
    }

    async fn settled_runs(&self, is_settled: bool) -> Result<Vec<(Extent, Source)>> {
        if is_settled {
            let core = self.core.clone();
            patiently(self.metadata_group.catch_up().map(Ok)).await?;
            TaskClass::TrimLock
                .run_blocking(move || core.catalog.read().map(|_| drop(core.trimming.lock())))
                .await?;
        }
        self.own_runs()
    }

    /// Reads the log of `origin` on `node`, from `offset` on.
    pub fn follow_log(self: &Arc<Self>, node: NodeId, origin: &Extent, mut offset: u64) -> FarLog {
        let ((sender, answers), cluster) = (mpsc::channel(1), self.clone());
        let (shard, due, is_closed) = (origin.id, offset..origin.committed, origin.end.is_some());
        self.spawn(async move {
            while !sender.is_closed() {
                let answer = match said!(cluster.errand(node, shard, Ask::ReadLog(offset)).await, Payloads) {
                    Ok(Payloads { payloads }) if payloads.is_empty() => continue,
                    Ok(Payloads { payloads }) => Ok(payloads),
                    Err(error) if error.kind() == ErrorKind::Corrupt => Err(error),
                    // Whatever the cause, a new survey finds the way on, if there is one.
                    Err(_) => Err(feed::expired()),
                };
                let count = answer.as_ref().ok().map(Vec::len);
                let _ = sender.send(answer).await;
                cluster.core.commons.wake_feeds();
                let Some(count) = count else { return };
                offset += count as u64;
            }
        });
        FarLog { core: self.core.clone(), answers, payloads: VecDeque::new(), due, is_closed }
    }

    /// The entries from `offset` on, or none if there are none for a while. Those that are not data are empty.
    pub(super) async fn read_log(&self, shard: ShardId, offset: u64) -> Result<Payloads> {
        let origin = self.log_with(shard, offset).ok_or_else(feed::expired)?;
        let deadline = Instant::now() + 2 * self.peers.options.election_timeout;
        while origin.log.committed() <= offset {
            let rerouted = self.core.commons.rerouted.listen();
            if feed::is_spent(&origin, offset) || !self.holds(origin.hashes) || !self.is_in_touch() {
                return Err(feed::expired());
            }
            // Any shard's commit would wake every idle reader, so it waits for this shard's own.
            let mut applied = self.hosted(shard)?.group.applied();
            let news = applied.wait_for(|_| origin.log.committed() > offset).map(drop);
            if timeout_at(deadline, select(pin!(news), rerouted)).await.is_err() {
                return Ok(Payloads::default());
            }
        }
        TaskClass::Read
            .run_blocking(move || {
                let (mut reader, mut payloads, mut bytes) = (origin.log.read_from(offset), Vec::new(), 0);
                while bytes < READ_BYTES
                    && let Some(record) = reader.next_below(origin.log.committed())?
                {
                    bytes += record.payload.len() + ENTRY_OVERHEAD_BYTES;
                    payloads.push(if record.kind == Kind::Data { record.payload } else { Bytes::new() });
                }
                Ok(Payloads { payloads })
            })
            .await
    }

    /// The copy of that log which has the entry at `offset`, or else is to get it.
    fn log_with(&self, shard: ShardId, offset: u64) -> Option<Arc<Origin>> {
        let layout = self.core.layout.load();
        let serving = layout.shards.iter().filter(|shard| !shard.db.is_blank()).map(|shard| &shard.origin);
        let copies = serving.chain(&layout.histories).chain(&layout.remnants);
        let fit = copies.filter(|origin| origin.id == shard && origin.log.start() <= offset);
        fit.max_by_key(|origin| origin.log.committed()).cloned()
    }
}
