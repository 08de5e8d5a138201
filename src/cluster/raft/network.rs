//! A group's messages, on both ends of the connections that all groups share.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use shardsplit_wal::{Anchor, Kind};

use super::{Group, Image, RaftLog, Types, Vote, flatten, unflatten};
use crate::cluster::peer::{Lane, Peers, said};
use crate::cluster::unavailable;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::reply::Say;
use crate::cluster::wire::{all, peer};
use crate::error::invalid;
use crate::{Error, NodeId, Result};

/// How many appends are on their way to one follower at once.
const APPENDS_IN_FLIGHT: usize = 8;

/// Lets the backlog of a member vary, beyond what had gathered during its snapshot.
const CATCH_UP_SLACK_BYTES: u64 = 256 << 20;

type Rpc<T> = std::result::Result<T, RPCError<Types>>;

#[derive(Clone)]
pub struct Network {
    pub peers: Arc<Peers>,
    pub group: u64,
    pub log: RaftLog,
    /// By member, the entries that it needs after the snapshot that it has been sent.
    pub anchors: Arc<Mutex<HashMap<NodeId, CatchUpAnchor>>>,
}

pub struct CatchUpAnchor {
    pub anchor: Anchor,
    /// A member that needs more log than this is falling behind, and must not fill the leader's disk.
    pub bytes_max: u64,
}

/// The way to one member.
pub struct Route {
    network: Network,
    node: NodeId,
    lane: Lane,
}

impl Network {
    fn route(&self, node: NodeId, lane: Lane) -> Route {
        Route { network: self.clone(), node, lane }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Route;

    async fn new_client(&mut self, node: NodeId, _: &EmptyNode) -> Route {
        self.route(node, Lane::Log)
    }

    async fn new_heartbeat_client(&mut self, node: NodeId, _: &EmptyNode) -> Route {
        self.route(node, Lane::Pulse)
    }
}

fn unreachable(error: Error) -> RPCError<Types> {
    Unreachable::new(&error).into()
}

impl Route {
    fn call(&self, lane: Lane, ask: Ask) -> impl Future<Output = Result<Say>> + use<> {
        self.network.peers.call(self.node, lane, self.network.group, ask)
    }

    /// It is sent before this returns, so appends keep their order.
    fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> impl Future<Output = Rpc<AppendResult<Types>>> + use<> {
        let entries = request.entries.iter().map(|entry| {
            let proposal = flatten(entry);
            peer::Entry { id: entry.log_id.into(), kind: proposal.kind as u32, payload: proposal.payload }
        });
        let append = peer::Append {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries: entries.collect(),
            committed: request.leader_commit.map(Into::into),
        };
        self.call(self.lane, Ask::Append(append)).map(|say| {
            Ok(match said!(say, Appended).map_err(unreachable)? {
                peer::Appended { higher_vote: Some(vote), .. } => Err(AppendError::HigherVote(vote.into())),
                peer::Appended { conflict: Some(id), conflict_hint, .. } => Err(AppendError::Conflict {
                    log_id: id.into(),
                    hint: (!conflict_hint.is_empty()).then(|| ConflictHint::new(all(conflict_hint))),
                }),
                peer::Appended { matched, .. } => Ok(matched.map(Into::into)),
            })
        })
    }

    async fn canvass(
        &self,
        ask: fn(peer::Ballot) -> Ask,
        request: VoteRequest<Types>,
    ) -> Rpc<VoteResponse<Types>> {
        let ballot = peer::Ballot {
            vote: request.vote.into(),
            last: request.last_log_id.map(Into::into),
            handed_over_by: request.leadership_transfer_from.map(Into::into),
        };
        let say = self.call(Lane::Pulse, ask(ballot)).await;
        let voted = said!(say, Voted).map_err(unreachable)?;
        Ok(VoteResponse::new(Vote::from(voted.vote), voted.last.map(Into::into), voted.is_granted))
    }
}

impl RaftNetworkV2<Types> for Route {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendResult<Types>> {
        self.append(request).await
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Rpc<BoxStream<'s, Rpc<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        ready(Ok(requests.map(|request| self.append(request)).buffered(APPENDS_IN_FLIGHT).boxed())).boxed()
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(Ask::Vote, request).await
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Rpc<VoteResponse<Types>> {
        self.canvass(Ask::PreVote, request).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Image>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> std::result::Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Network { peers, group, log, anchors } = &self.network;
        let anchor = log.anchor_at(snapshot.meta.last_log_id.map_or(0, |last| last.index));
        anchors.lock().remove(&self.node);
        let vote = tokio::select! {
            closed = cancel => return Err(closed.into()),
            vote = peers.send_snapshot(self.node, *group, vote.into(), snapshot.snapshot) => vote,
        };
        let vote = vote.map_err(unreachable)?;
        let bytes_max = 2 * log.count_bytes_from(anchor.offset()) + CATCH_UP_SLACK_BYTES;
        anchors.lock().insert(self.node, CatchUpAnchor { anchor, bytes_max });
        Ok(SnapshotResponse::new(vote.into()))
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        let (from, last) = ((*request.from_leader()).into(), request.last_log_id().copied().map(Into::into));
        let handover = peer::Handover { from, to: *request.to_node_id(), last };
        let say = self.call(Lane::Pulse, Ask::Handover(handover)).await;
        say.map(|_| Ok(())).map_err(unreachable)
    }
}

impl Group {
    pub async fn on_append(&self, append: peer::Append) -> Result<Say> {
        let entry = |entry: peer::Entry| {
            let kind = Kind::of(entry.kind).ok_or_else(|| invalid("an entry is of no known kind"))?;
            unflatten(entry.id.into(), kind, entry.payload)
        };
        let request = AppendEntriesRequest {
            vote: append.vote.into(),
            prev_log_id: append.previous.map(Into::into),
            entries: append.entries.into_iter().map(entry).collect::<Result<_>>()?,
            leader_commit: append.committed.map(Into::into),
        };
        let mut appended = peer::Appended::default();
        match self.raft().append_entries(request).await.map_err(unavailable)? {
            Ok(matched) => appended.matched = matched.map(Into::into),
            Err(AppendError::HigherVote(vote)) => appended.higher_vote = Some(vote.into()),
            Err(AppendError::Conflict { log_id, hint }) => {
                appended.conflict = Some(log_id.into());
                appended.conflict_hint = hint.map(|hint| all(hint.log_ids)).unwrap_or_default();
            }
        }
        Ok(Say::Appended(appended))
    }

    pub async fn on_ballot(&self, ballot: peer::Ballot, is_binding: bool) -> Result<Say> {
        let request = VoteRequest {
            vote: ballot.vote.into(),
            last_log_id: ballot.last.map(Into::into),
            leadership_transfer_from: ballot.handed_over_by.map(Into::into),
        };
        // A candidate that has missed this node's removal still counts on it, and must not win by that.
        if self.log.has_forgotten_more_than(request.last_log_id) {
            return Err(unavailable("the candidate is behind"));
        }
        let response =
            if is_binding { self.raft().vote(request).await } else { self.raft().pre_vote(request).await };
        let VoteResponse { vote, vote_granted, last_log_id } = response.map_err(unavailable)?;
        Ok(Say::Voted(peer::Voted {
            vote: vote.into(),
            last: last_log_id.map(Into::into),
            is_granted: vote_granted,
        }))
    }

    pub async fn on_handover(&self, handover: peer::Handover) -> Result<Say> {
        let request =
            TransferLeaderRequest::new(handover.from.into(), handover.to, handover.last.map(Into::into));
        self.raft().handle_transfer_leader(request).await.map_err(unavailable)?.map_err(unavailable)?;
        Ok(Say::Done(()))
    }
}
