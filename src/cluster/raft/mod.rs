//! One openraft group, for a shard or for the metadata. A log index is an offset of our log.

mod group;
mod instance;
mod log;
mod machine;
mod members;
mod network;

use std::{fmt, io};

use bytes::Bytes;
use openraft::impls::leader_id_std;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{EmptyNode, EntryPayload};
use prost::Message;
use shardsplit_wal::Kind;

pub(super) use self::group::{Fate, Group};
pub(super) use self::log::{Leader, RaftLog};
#[cfg(test)]
pub(super) use self::machine::Machine;
pub(super) use self::machine::{Image, Subject};
pub(super) use self::members::Change;
use super::wire::peer;
use crate::{Error, ErrorKind, NodeId, Result};

openraft::declare_raft_types!(
    pub Types:
        D = Proposal,
        R = (),
        Node = EmptyNode,
        LeaderId = leader_id_std::LeaderId<u64, NodeId>,
);

pub type LogId = LogIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type Entry = EntryOf<Types>;
pub type Members = openraft::Membership<NodeId, EmptyNode>;
/// How far a state machine is, and who its members are there.
pub type Applied = SnapshotMetaOf<Types>;

/// The id of the metadata group. Every other group has its shard's.
pub const METADATA: u64 = u64::MAX;

/// An entry of ours: data, or control.
#[derive(Clone)]
pub struct Proposal {
    pub kind: Kind,
    pub payload: Bytes,
}

impl Proposal {
    pub fn new(kind: Kind, message: &impl Message) -> Self {
        Self { kind, payload: message.encode_to_vec().into() }
    }
}

/// Users' records stay out of openraft's messages.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} of {} bytes", self.kind, self.payload.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn log_id(term: u64, offset: u64) -> LogId {
    LogId::new_term_index(term, offset)
}

pub fn term_of(id: LogId) -> u64 {
    id.leader_id.term
}

/// The offset after `id`.
pub fn end_of(id: Option<LogId>) -> u64 {
    id.map_or(0, |id| id.index + 1)
}

/// Moves `applied` past `entry`.
pub fn advance(applied: &mut Applied, entry: &Entry) {
    applied.last_log_id = Some(entry.log_id);
    if let EntryPayload::Membership(members) = &entry.payload {
        applied.last_membership = StoredMembershipOf::<Types>::new(Some(entry.log_id), members.clone());
    }
}

/// An entry as the log and the wire have it.
pub fn flatten(entry: &Entry) -> Proposal {
    match &entry.payload {
        EntryPayload::Normal(proposal) => proposal.clone(),
        EntryPayload::Blank => Proposal { kind: Kind::Blank, payload: Bytes::new() },
        EntryPayload::Membership(members) => Proposal::new(Kind::Membership, &peer::Members::from(members)),
    }
}

pub fn unflatten(log_id: LogId, kind: Kind, payload: Bytes) -> Result<Entry> {
    let payload = match kind {
        Kind::Data | Kind::Control => EntryPayload::Normal(Proposal { kind, payload }),
        Kind::Blank => EntryPayload::Blank,
        Kind::Membership => EntryPayload::Membership((&decode::<peer::Members>(payload)?).into()),
    };
    Ok(Entry { log_id, payload })
}

/// For bytes that have passed a checksum.
pub fn decode<T: Message + Default>(bytes: impl bytes::Buf) -> Result<T> {
    T::decode(bytes).map_err(|error| {
        Error::new(ErrorKind::Corrupt, format_args!("a replica's state is malformed: {error}"))
    })
}

/// Makes a call on a log off the async threads. An error stops the group.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> io::Result<T> {
    crate::async_store::embedded::TaskClass::RaftLog.run_blocking(call).await.map_err(io::Error::other)
}

impl From<LogId> for peer::LogId {
    fn from(id: LogId) -> Self {
        Self { term: term_of(id), offset: id.index }
    }
}

impl From<peer::LogId> for LogId {
    fn from(id: peer::LogId) -> Self {
        log_id(id.term, id.offset)
    }
}

impl From<Vote> for peer::Vote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.voted_for, is_committed: vote.committed }
    }
}

impl From<peer::Vote> for Vote {
    fn from(vote: peer::Vote) -> Self {
        Self { committed: vote.is_committed, ..Self::new(vote.term, vote.node) }
    }
}

impl From<&Members> for peer::Members {
    fn from(members: &Members) -> Self {
        let configs = members.get_joint_config().iter();
        Self {
            configs: configs
                .map(|voters| peer::members::Voters { nodes: voters.iter().copied().collect() })
                .collect(),
            nodes: members.nodes().map(|(id, _)| *id).collect(),
        }
    }
}

impl From<&peer::Members> for Members {
    fn from(members: &peer::Members) -> Self {
        let configs = members.configs.iter().map(|voters| voters.nodes.iter().copied().collect());
        Self::new_with_defaults(configs.collect(), members.nodes.iter().copied())
    }
}

impl peer::Members {
    /// `None` during a change.
    pub fn voters(&self) -> Option<&[NodeId]> {
        if let [only] = &self.configs[..] { Some(&only.nodes) } else { None }
    }
}

impl From<&Applied> for peer::Applied {
    fn from(applied: &Applied) -> Self {
        Self {
            last: applied.last_log_id.map(Into::into),
            members_since: applied.last_membership.log_id().map(Into::into),
            members: applied.last_membership.membership().into(),
        }
    }
}

impl From<&peer::Applied> for Applied {
    fn from(applied: &peer::Applied) -> Self {
        let since = applied.members_since.map(Into::into);
        Self {
            last_log_id: applied.last.map(Into::into),
            last_membership: StoredMembershipOf::<Types>::new(since, (&applied.members).into()),
        }
    }
}
