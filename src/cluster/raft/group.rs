//! A running group: proposing to it, reading from it, and trimming its log.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use openraft::raft::WriteOption;
use openraft::{Raft, ReadPolicy};
use tokio::sync::{Mutex, watch};

use super::instance::Instance;
use super::machine::Machine;
use super::network::{CatchUpAnchor, Network};
use super::{
    Applied, Image, Leader, LogId, Proposal, RaftLog, Subject, Types, Vote, end_of, log_id, term_of,
};
use crate::async_store::embedded::blocking;
use crate::cluster::peer::{Lane, Peers, said};
use crate::cluster::wire::peer;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::{PATIENCE, RETRY_INTERVAL, unavailable};
use crate::{Error, NodeId, Result};

pub struct Group {
    pub id: u64,
    pub log: RaftLog,
    instance: ArcSwap<Instance>,
    /// Held across a restart or a stop.
    is_stopped: Mutex<bool>,
    network: Network,
    peers: Arc<Peers>,
    trimmed_to: AtomicU64,
    /// Reads share a round of confirmation if they came before it began.
    read_rounds_begun: AtomicU64,
    last_read_round: Mutex<(u64, Result<u64>)>,
}

/// What became of a proposal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Applied,
    /// It is not committed, and never will be.
    Void,
    Unknown,
}

impl Group {
    /// `subject` has applied nothing that `log` lacks.
    pub async fn start(
        id: u64,
        peers: &Arc<Peers>,
        log: RaftLog,
        subject: Arc<dyn Subject>,
    ) -> Result<Arc<Self>> {
        // A node that led campaigns again, and the others wait for it.
        if let Some(vote) = log.vote() {
            let node = Some(vote.node).filter(|&node| vote.is_committed && node != peers.own);
            log.note_leader(Leader { term: vote.term, node });
        }
        let network = Network { peers: peers.clone(), group: id, log: log.clone(), anchors: Arc::default() };
        let instance = Instance::start(network.clone(), Machine::new(subject, log.clone())?).await?;
        Ok(Arc::new(Self {
            id,
            log,
            instance: ArcSwap::from_pointee(instance),
            is_stopped: false.into(),
            network,
            peers: peers.clone(),
            trimmed_to: 0.into(),
            read_rounds_begun: 0.into(),
            last_read_round: Mutex::new((0, Ok(0))),
        }))
    }

    /// Nothing of it changes after this.
    pub async fn stop(&self) {
        let mut is_stopped = self.is_stopped.lock().await;
        *is_stopped = true;
        self.instance.load_full().shut_down().await;
    }

    /// Starts it again after a [fault](Self::fault), from what is durable. It fails while storage does.
    pub async fn restart(&self) -> Result<()> {
        let is_stopped = self.is_stopped.lock().await;
        if *is_stopped {
            return Err(crate::core::offline());
        }
        let failed = self.instance.load_full();
        failed.shut_down().await;
        self.log.clear_leader(self.peers.own);
        self.network.anchors.lock().clear();
        let machine = crate::async_store::embedded::blocking(move || failed.machine.reopen()).await?;
        self.instance.store(Arc::new(Instance::start(self.network.clone(), machine).await?));
        Ok(())
    }

    pub(super) fn raft(&self) -> Raft<Types, Machine> {
        self.instance.load().raft.clone()
    }

    pub fn applied(&self) -> watch::Receiver<Option<LogId>> {
        self.instance.load().machine.watch()
    }

    pub fn leader(&self) -> Leader {
        *self.log.leader().borrow()
    }

    pub fn leads(&self) -> bool {
        self.led_term().is_some()
    }

    /// The latest term, if this node has won it.
    pub fn led_term(&self) -> Option<u64> {
        Some(self.leader()).filter(|leader| leader.node == Some(self.peers.own)).map(|leader| leader.term)
    }

    /// The storage error or the panic that has stopped it, if one has.
    pub fn fault(&self) -> Option<String> {
        self.instance.load().get_fault()
    }

    /// Who it takes its members to be.
    pub fn members(&self) -> peer::Members {
        self.raft().metrics().borrow_watched().membership_config.membership().into()
    }

    /// On the leader: how many entries each member that it has heard from has yet to store.
    pub fn lags(&self) -> Option<Vec<(NodeId, u64)>> {
        let metrics = self.raft().metrics();
        let metrics = metrics.borrow_watched();
        let lag = |matched: LogId| metrics.last_log_index.unwrap_or(0).saturating_sub(matched.index);
        let members = metrics.replication.as_ref()?.iter();
        Some(members.filter_map(|(node, matched)| Some((*node, lag((*matched)?)))).collect())
    }

    /// Sends the heartbeats that are due, and frees the entries and anchors that it has done with.
    pub async fn beat(&self, is_live: impl Fn(NodeId) -> bool) {
        if self.leads() && self.raft().trigger().tick().await.is_err() {
            // It has failed, so requests must go to the leader that the others elect.
            self.log.clear_leader(self.peers.own);
        }
        self.advance_anchors(is_live);
        self.log.shed(end_of(*self.applied().borrow()), true);
    }

    /// The anchor of a member that has taken a snapshot follows its progress, until it votes and
    /// has caught up. Without that it could need one snapshot after another.
    fn advance_anchors(&self, is_live: impl Fn(NodeId) -> bool) {
        self.network.anchors.lock().retain(|&node, CatchUpAnchor { anchor, bytes_max }| {
            let (matched, is_voter) = {
                let metrics = self.raft().metrics();
                let metrics = metrics.borrow_watched();
                let matched = metrics.replication.as_ref().and_then(|members| members.get(&node).copied());
                (matched, metrics.membership_config.voter_ids().any(|voter| voter == node))
            };
            let Some(matched) = matched else { return false };
            anchor.advance(matched.map_or(0, |id| id.index));
            is_live(node)
                && self.log.count_bytes_from(anchor.offset()) <= *bytes_max
                && !(is_voter && self.has_caught_up(node))
        });
    }

    /// Appends `proposal` only if this node leads `term` and the log ends with `previous`. So it is
    /// never committed on any state but the one that it was made for.
    pub async fn propose(
        &self,
        proposal: Proposal,
        term: u64,
        previous: LogId,
    ) -> (LogId, BoxFuture<'static, Fate>) {
        let (id, (responder, outcome)) =
            (log_id(term, previous.index + 1), ProgressResponder::complete_only());
        let only_if = WriteOption::expect_last_log_id(previous).with_leader(id.leader_id);
        if self.raft().write_many([(proposal, Some(responder))]).with_option(only_if).await.is_err() {
            return (id, std::future::ready(Fate::Void).boxed());
        }
        let (log, mut applied) = (self.log.clone(), self.applied());
        let fate = async move {
            match outcome.await {
                Ok(Ok(_)) => return Some(Fate::Applied),
                Ok(Err(ClientWriteError::LogEntryDiscarded(_))) => {}
                Ok(Err(_)) => return Some(Fate::Void),
                Err(_) => return None,
            }
            // Another replica may still have it. Whatever is committed in its place settles that.
            let is_settled = |last: &Option<LogId>| {
                last.is_some_and(|last| last.index >= id.index || term_of(last) > term)
            };
            let last = *applied.wait_for(is_settled).await.ok()?;
            let is_applied = end_of(last) > id.index && log.term_at(id.index).await? == term;
            Some(if is_applied { Fate::Applied } else { Fate::Void })
        };
        (
            id,
            tokio::time::timeout(PATIENCE, fate)
                .map(|fate| fate.ok().flatten().unwrap_or(Fate::Unknown))
                .boxed(),
        )
    }

    /// Makes a call on its leader, which is another node. It fails if the leader changes meanwhile.
    pub async fn ask_leader(&self, lane: Lane, ask: Ask) -> Result<peer::reply::Say> {
        let mut leader = self.log.leader();
        let node = leader.borrow_and_update().node.filter(|node| *node != self.peers.own);
        tokio::select! {
            say = self.peers.call(node.ok_or_else(|| self.leaderless())?, lane, self.id, ask) => say,
            _ = leader.changed() => Err(self.leaderless()),
        }
    }

    pub fn leaderless(&self) -> Error {
        match self.id {
            super::METADATA => unavailable("the cluster is choosing a coordinator"),
            shard => unavailable(format_args!("shard {shard} is choosing a leader")),
        }
    }

    /// An offset below which lies every entry that was committed before this call.
    pub async fn read_end(&self, may_ask: bool) -> Result<u64> {
        let rounds_before = self.read_rounds_begun.load(SeqCst);
        // Two nodes that each took the other to lead would wait for each other's rounds.
        if !may_ask && !self.leads() {
            return Err(self.leaderless());
        }
        let mut last = self.last_read_round.lock().await;
        if last.0 <= rounds_before {
            let round = self.read_rounds_begun.fetch_add(1, SeqCst) + 1;
            *last = (round, self.confirm_end().await);
        }
        last.1.clone()
    }

    async fn confirm_end(&self) -> Result<u64> {
        if !self.leads() {
            return said!(self.ask_leader(Lane::Pulse, Ask::ReadEnd(())).await, ReadEnd);
        }
        let by_lease = self.peers.options.lease_reads.then_some(ReadPolicy::LeaseRead);
        for policy in by_lease.into_iter().chain([ReadPolicy::ReadIndex]) {
            if let Ok(linearizer) = self.raft().get_read_linearizer(policy).await {
                return Ok(linearizer.read_log_id().index() + 1);
            }
        }
        Err(self.leaderless())
    }

    /// Returns once this replica has applied every entry that was committed before this call. It
    /// tries for as long as it is polled.
    pub async fn catch_up(&self) {
        loop {
            let mut leader = self.log.leader();
            match self.read_end(true).await {
                Ok(end) => return self.reach(end).await,
                Err(_) => _ = tokio::time::timeout(RETRY_INTERVAL, leader.changed()).await,
            }
        }
    }

    /// Returns once the entries below `end` are applied.
    pub async fn reach(&self, end: u64) {
        let _ = self.applied().wait_for(|last| end_of(*last) >= end).await;
    }

    /// Asks `node` to lead, and gives that an election's time.
    pub async fn yield_to(&self, node: NodeId) {
        let mut leader = self.log.leader();
        if self.raft().trigger().transfer_leader(node).await.is_ok() {
            let has_passed = leader.wait_for(|leader| leader.node.is_some_and(|node| node != self.peers.own));
            let _ = tokio::time::timeout(self.peers.options.election_timeout, has_passed).await;
        }
    }

    /// Its log starts here, or later.
    pub fn trimmed_to(&self) -> u64 {
        self.trimmed_to.load(SeqCst)
    }

    /// Takes one step towards a log that begins at `start`, which the state machine has made durable.
    pub async fn trim(&self, start: u64) -> Result<()> {
        let log = self.log.clone();
        if start <= end_of(log.floor()) {
            let trimmed_to = blocking(move || log.trim_below_floor(start)).await?;
            self.trimmed_to.store(trimmed_to, SeqCst);
            return Ok(());
        }
        self.hide_below(start).await
    }

    /// Takes one step towards a log whose entries below `start` only the feed can see.
    pub async fn hide_below(&self, start: u64) -> Result<()> {
        // openraft purges only what a snapshot covers, and not while a follower is being sent it.
        let raft = self.raft();
        let (trigger, covered) = (raft.trigger(), end_of(raft.metrics().borrow_watched().snapshot));
        if covered < start {
            trigger.snapshot().await.map_err(unavailable)?;
        }
        if covered > end_of(self.log.floor()) {
            trigger.purge_log(start.min(covered) - 1).await.map_err(unavailable)?;
        }
        Ok(())
    }

    /// Returns this node's vote, by which the sender knows whether it still leads.
    pub async fn install(&self, vote: peer::Vote, applied: Applied, image: Image) -> Result<peer::Vote> {
        // It was cut after its sender had lost the lead, and had followed another.
        if applied.last_log_id.is_none_or(|last| term_of(last) > vote.term) {
            return Err(unavailable("the snapshot is not of its sender's term"));
        }
        let snapshot = openraft::Snapshot { meta: applied, snapshot: image };
        Ok(self
            .raft()
            .install_full_snapshot(Vote::from(vote), snapshot)
            .await
            .map_err(unavailable)?
            .vote
            .into())
    }
}
