//! A store's status, what a verification found, and requests to move shards.

use std::time::Duration;

use super::own::relocation::{Change, MaxRate};
use super::own::shard_status::{HotKey as OwnHotKey, Restraint as OwnRestraint};
use super::own::status::log_holder::Holder;
use super::own::verification::ShardDigest;
use super::{all, own, required, try_all};
use crate::ring::Relocation;
use crate::{
    CleanupProgress, Digest, Error, HotKey, LogHolder, NodeStatus, Part, Placement, Rates, ReplicaStatus,
    Restraint, Result, Retention, ShardStatus, Status, Verification,
};

impl From<Status> for own::Status {
    fn from(status: Status) -> Self {
        let holder = |(holder, bytes)| own::status::LogHolder {
            holder: Some(match holder {
                LogHolder::Job(id) => Holder::Job(id),
                LogHolder::Pin(name) => Holder::Pin(name),
                LogHolder::LapsedPin(name) => Holder::LapsedPin(name),
            }),
            bytes,
        };
        Self {
            shards: all(status.shards),
            jobs: all(status.jobs),
            policy: Some(status.policy.into()),
            nodes: all(status.nodes),
            distribution: status.distribution,
            log_bytes: status.log_bytes,
            retention_ms: status.retention.age.as_millis() as u64,
            retention_bytes: status.retention.bytes,
            log_holders: status.log_holders.into_iter().map(holder).collect(),
        }
    }
}

impl TryFrom<own::Status> for Status {
    type Error = Error;

    fn try_from(status: own::Status) -> Result<Self> {
        let holder = |own::status::LogHolder { holder, bytes }| match holder? {
            Holder::Job(id) => Some((LogHolder::Job(id), bytes)),
            Holder::Pin(name) => Some((LogHolder::Pin(name), bytes)),
            Holder::LapsedPin(name) => Some((LogHolder::LapsedPin(name), bytes)),
        };
        Ok(Self {
            shards: try_all(status.shards)?,
            jobs: all(status.jobs),
            policy: required(status.policy, "policy")?.into(),
            nodes: all(status.nodes),
            distribution: status.distribution,
            offline_node: None,
            log_bytes: status.log_bytes,
            retention: Retention {
                age: Duration::from_millis(status.retention_ms),
                bytes: status.retention_bytes,
            },
            log_holders: status.log_holders.into_iter().filter_map(holder).collect(),
        })
    }
}

impl From<ShardStatus> for own::ShardStatus {
    fn from(shard: ShardStatus) -> Self {
        let Rates { reads, writes, spanning } = shard.rates;
        Self {
            id: shard.id,
            hashes: Some(shard.hashes),
            records: shard.records,
            bytes: shard.bytes,
            reads,
            writes,
            spanning,
            hot_keys: all(shard.hot_keys),
            cleanup: shard.cleanup.map(Into::into),
            placement: shard.placement.map(Into::into),
            restraint: shard.restraint.map(|restraint| match restraint {
                Restraint::Dominated(Some(key)) => OwnRestraint::DominantKey(key.into()),
                Restraint::Dominated(None) => OwnRestraint::DominantRecord(()),
                Restraint::ShardCap => OwnRestraint::ShardCap(()),
                Restraint::Failed(error) => OwnRestraint::Failed(error.into()),
            }),
        }
    }
}

impl TryFrom<own::ShardStatus> for ShardStatus {
    type Error = Error;

    fn try_from(shard: own::ShardStatus) -> Result<Self> {
        Ok(Self {
            id: shard.id,
            hashes: required(shard.hashes, "hash range")?,
            records: shard.records,
            bytes: shard.bytes,
            rates: Rates { reads: shard.reads, writes: shard.writes, spanning: shard.spanning },
            hot_keys: all(shard.hot_keys),
            cleanup: shard.cleanup.map(Into::into),
            placement: shard.placement.map(Into::into),
            restraint: shard.restraint.map(|restraint| match restraint {
                OwnRestraint::DominantKey(key) => Restraint::Dominated(Some(key.into())),
                OwnRestraint::DominantRecord(()) => Restraint::Dominated(None),
                OwnRestraint::ShardCap(()) => Restraint::ShardCap,
                OwnRestraint::Failed(failure) => Restraint::Failed(failure.into()),
            }),
        })
    }
}

same_fields!(HotKey, OwnHotKey: partition_key, share);
same_fields!(CleanupProgress, own::CleanupProgress: left_bytes, total_bytes);

same_fields!(NodeStatus, own::Node: id, address, is_live, is_coordinator, faults);
same_fields!(ReplicaStatus, own::placement::Replica: node, is_voter, is_stopped, lag);

impl From<Placement> for own::Placement {
    fn from(Placement { leader, term, replicas }: Placement) -> Self {
        Self { leader, term, replicas: all(replicas) }
    }
}

impl From<own::Placement> for Placement {
    fn from(own::Placement { leader, term, replicas }: own::Placement) -> Self {
        Self { leader, term, replicas: all(replicas) }
    }
}

impl From<(Part, Digest)> for ShardDigest {
    fn from((shard, Digest { records, bytes, contents, stamps }): (Part, Digest)) -> Self {
        let [contents, stamps] = [contents, stamps].map(|number| number.to_be_bytes().into());
        Self { shard: Some(shard), records, bytes, contents, stamps }
    }
}

impl TryFrom<ShardDigest> for (Part, Digest) {
    type Error = Error;

    fn try_from(ShardDigest { shard, records, bytes, contents, stamps }: ShardDigest) -> Result<Self> {
        let number = |bytes: Vec<u8>| required(bytes.try_into().ok().map(u128::from_be_bytes), "digest");
        let digest = Digest { records, bytes, contents: number(contents)?, stamps: number(stamps)? };
        Ok((required(shard, "shard")?, digest))
    }
}

impl From<Verification> for own::Verification {
    fn from(Verification { shards, log_entries, compared_nodes, unreached_nodes, .. }: Verification) -> Self {
        Self { shards: all(shards), log_entries, compared_nodes, unreached_nodes }
    }
}

impl TryFrom<own::Verification> for Verification {
    type Error = Error;

    fn try_from(verification: own::Verification) -> Result<Self> {
        let own::Verification { shards, log_entries, compared_nodes, unreached_nodes } = verification;
        Ok(Self { log_entries, compared_nodes, unreached_nodes, ..Self::of(try_all(shards)?) })
    }
}

impl From<Relocation> for own::Relocation {
    fn from(request: Relocation) -> Self {
        let nonce = if let Relocation::Move(_, nonce) = request { nonce } else { fastrand::u64(1..) };
        let change = match request {
            Relocation::Move(request, _) => Change::Move(request),
            Relocation::Drain(node) => Change::Drain(node),
            Relocation::Undrain(node) => Change::Undrain(node),
            Relocation::Cancel(handoff) => Change::Cancel(handoff),
            Relocation::MaxRate(handoff, bytes_per_second) => {
                Change::MaxRate(MaxRate { handoff, bytes_per_second })
            }
        };
        Self { change: Some(change), nonce }
    }
}

impl TryFrom<own::Relocation> for Relocation {
    type Error = Error;

    fn try_from(own::Relocation { change, nonce }: own::Relocation) -> Result<Self> {
        Ok(match required(change, "change")? {
            Change::Move(request) if nonce == 0 => Self::of(request),
            Change::Move(request) => Self::Move(request, nonce),
            Change::Drain(node) => Self::Drain(node),
            Change::Undrain(node) => Self::Undrain(node),
            Change::Cancel(handoff) => Self::Cancel(handoff),
            Change::MaxRate(MaxRate { handoff, bytes_per_second }) => {
                Self::MaxRate(handoff, bytes_per_second)
            }
        })
    }
}
