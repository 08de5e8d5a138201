//! What a store holds, by estimate and by reading it all.

mod offline;

use std::sync::Arc;

use shardsplit_split::decode_batch;
use shardsplit_storage::{Direction, ReadMode, Span, View};

pub use self::offline::OfflineNode;
use crate::catalog::Catalog;
use crate::core::Core;
use crate::layout::Origin;
use crate::policy::Steward;
use crate::shard::Shard;
use crate::{
    CleanupProgress, Digest, Error, HashRange, HotKey, JobStatus, Part, Policy, Rates, Restraint, Result,
    ShardId, Store, feed, parallel,
};

/// Names a node of a cluster. The first is 1, and none is ever reused.
pub type NodeId = u64;

/// A store at a glance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// In hash order.
    pub shards: Vec<ShardStatus>,
    /// The unfinished jobs, oldest first.
    pub jobs: Vec<JobStatus>,
    /// When it splits and merges by itself.
    pub policy: Policy,
    /// The bytes of the records in all logs.
    pub log_bytes: u64,
    /// How much of the log the feed keeps by itself.
    pub retention: crate::Retention,
    /// Who else keeps some of it, and how many bytes.
    pub log_holders: Vec<(LogHolder, u64)>,
    /// None, unless the store is a cluster. The log is then that of the node that was asked.
    pub nodes: Vec<NodeStatus>,
    /// Set in a cluster.
    #[cfg(feature = "cluster")]
    pub distribution: Option<crate::Distribution>,
    /// Set for a node that is not running. The sizes of its missing shards are then unknown, whatever
    /// `shards` says of them.
    pub offline_node: Option<OfflineNode>,
}

/// One node in a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id.
    pub id: NodeId,
    /// As `host:port`.
    pub address: String,
    /// Whether the node that was asked has heard from it lately.
    pub is_live: bool,
    /// Whether it runs the jobs and admits new nodes.
    pub is_coordinator: bool,
    /// What has failed there, and why. The node retries each by itself.
    pub faults: Vec<String>,
}

/// Where a shard of a cluster is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// `None` during an election.
    pub leader: Option<NodeId>,
    /// It grows with each election.
    pub term: u64,
    /// By node.
    pub replicas: Vec<ReplicaStatus>,
}

/// One replica in a [`Placement`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// Where it is.
    pub node: NodeId,
    /// A new replica counts towards the quorum only once it has caught up.
    pub is_voter: bool,
    /// Whether it has failed, or its node is silent.
    pub is_stopped: bool,
    /// How many of its leader's entries it has yet to store. `None` if the leader does not know.
    pub lag: Option<u64>,
}

/// One shard in a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShardStatus {
    /// Its id.
    pub id: ShardId,
    /// The hashes that it owns.
    pub hashes: HashRange,
    /// An estimate. Below 1,000 it is exact, unless the shard still shares large tables.
    pub records: u64,
    /// Its table files and memtables; of tables that it shares, its own part.
    pub bytes: u64,
    /// Its requests in this process.
    pub rates: Rates,
    /// Up to five partition keys with the most of its latest requests, the hottest first.
    pub hot_keys: Vec<HotKey>,
    /// Set until its [cleanup](Store::cleanup) has ended.
    pub cleanup: Option<CleanupProgress>,
    /// Why the policy leaves it as it is, if it is past a threshold.
    pub restraint: Option<Restraint>,
    /// Set in a cluster.
    pub placement: Option<Placement>,
}

#[cfg(feature = "cluster")]
impl ShardStatus {
    /// For a shard of which nothing else is known.
    pub(crate) fn from_part(Part { id, hashes }: Part) -> Self {
        let (rates, hot_keys) = Default::default();
        Self {
            id,
            hashes,
            records: 0,
            bytes: 0,
            rates,
            hot_keys,
            cleanup: None,
            restraint: None,
            placement: None,
        }
    }
}

/// What keeps a log from being trimmed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogHolder {
    /// The job with this id, which has yet to replay it.
    Job(u64),
    /// The pin with this name.
    Pin(String),
    /// A pin that has passed its cap, or whose events are gone. It holds nothing.
    LapsedPin(String),
}

/// The exact contents of a store that has been read through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// Of all records. Its `contents` do not depend on the layout or on versions.
    pub digest: Digest,
    /// Of each shard's records, in hash order.
    pub shards: Vec<(Part, Digest)>,
    /// How many log entries were checked.
    pub log_entries: u64,
    /// In a cluster, the nodes on which every shard had this digest.
    pub compared_nodes: Vec<NodeId>,
    /// The nodes that could not be compared, for some shards at least.
    pub unreached_nodes: Vec<NodeId>,
    /// Set for a node that is not running. Its missing shards are then in neither `shards` nor `digest`.
    pub offline_node: Option<OfflineNode>,
}

impl Store {
    /// Sizes, rates and jobs. It reads only a sample of the records.
    pub fn status(&self) -> Result<Status> {
        let (layout, catalog, jobs) =
            (self.core().layout.load_full(), self.core().catalog.read()?, self.jobs());
        let (policy, shards) = (catalog.policy(), shard_statuses(self.core(), self.steward(), |_| true)?);
        let origins = layout.origins()?;
        let mut log_holders = Vec::new();
        for job in &jobs {
            let parents =
                origins.iter().filter(|origin| job.parents().iter().any(|parent| parent.id == origin.id));
            let anchored = parents.filter_map(|origin| Some(origin.log.bytes_from(origin.log.anchored()?)));
            log_holders.push((LogHolder::Job(job.id()), anchored.sum()));
        }
        log_holders.extend(catalog.pins.iter().zip(feed::holds_of(&catalog, &layout)?).map(|(pin, hold)| {
            match hold {
                Some(hold) => (LogHolder::Pin(pin.name.clone()), hold.bytes),
                None => (LogHolder::LapsedPin(pin.name.clone()), 0),
            }
        }));
        let (jobs, log_bytes) = (jobs.iter().map(JobStatus::from).collect(), layout.log_bytes());
        let retention = crate::Retention::of(&catalog);
        let status = Status {
            shards,
            jobs,
            policy,
            log_bytes,
            retention,
            log_holders,
            nodes: Vec::new(),
            #[cfg(feature = "cluster")]
            distribution: None,
            offline_node: OfflineNode::inspect(self.core())?,
        };
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core().cluster() {
            return cluster.describe(status);
        }
        Ok(status)
    }

    /// Reads the catalog, every record and every log entry. It checks their checksums, that the shards
    /// cover every hash once, and that each holds only its own records, once its cleanup has ended.
    ///
    /// A running node also compares each shard's replicas at one offset, and fails if they differ. One that
    /// is not running has only its own replicas: see [`Verification::offline_node`].
    pub fn verify(&self) -> Result<Verification> {
        let core = self.core();
        Catalog::load(self.dir())?
            .ok_or_else(|| Error::damaged(&Catalog::path(self.dir()), "it is missing"))?;
        let verification = self.verify_records()?;
        let _trimming = core.trimming.lock();
        let log_entries =
            parallel::map(&core.layout.load().origins()?, |origin| check_log(origin))?.into_iter().sum();
        Ok(Verification { log_entries, ..verification })
    }

    fn verify_records(&self) -> Result<Verification> {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core().cluster() {
            return cluster.audit();
        }
        let (layout, offline_node) = (self.core().layout.load_full(), OfflineNode::inspect(self.core())?);
        let mut shards =
            parallel::map(layout.shards()?, |shard| Ok((shard.part(), digest_of(&shard.db.view())?)))?;
        shards.retain(|(shard, _)| offline_node.as_ref().is_none_or(|node| !node.lacks_shard(shard.id)));
        Ok(Verification { offline_node, ..Verification::of(shards) })
    }
}

pub(crate) fn shard_statuses(
    core: &Core,
    steward: &Steward,
    is_wanted: impl Fn(&Shard) -> bool,
) -> Result<Vec<ShardStatus>> {
    let (layout, policy) = (core.layout.load_full(), core.catalog.read()?.policy());
    let status = |shard: &Arc<Shard>| {
        let (restraint, size) = (steward.restraint(&policy, shard, layout.shards.len()), shard.db.size()?);
        Ok(ShardStatus {
            id: shard.origin.id,
            hashes: shard.hashes,
            records: size.records,
            bytes: size.bytes,
            rates: shard.traffic.rates(),
            hot_keys: shard.traffic.weights().heaviest,
            cleanup: CleanupProgress::of(shard)?,
            restraint,
            placement: None,
        })
    };
    layout.shards()?.iter().filter(|shard| is_wanted(shard)).map(status).collect()
}

impl Verification {
    pub(crate) fn of(shards: Vec<(Part, Digest)>) -> Self {
        let digest = shards.iter().map(|(_, digest)| *digest).sum();
        Self {
            digest,
            shards,
            log_entries: 0,
            compared_nodes: Vec::new(),
            unreached_nodes: Vec::new(),
            offline_node: None,
        }
    }
}

pub(crate) fn digest_of(view: &View) -> Result<Digest> {
    let (mut cursor, mut digest) =
        (view.cursor(&Span::all(), Direction::Forward, ReadMode::Audit), Digest::default());
    while digest.add(&cursor)? {
        cursor.advance();
    }
    Ok(digest)
}

fn check_log(origin: &Origin) -> Result<u64> {
    let (log, end) = (&origin.log, origin.log.end());
    let anchor = log.anchor();
    let (mut reader, mut entries) = (log.read_from(anchor.offset()), 0);
    while let Some(record) = reader.next_below(end)? {
        decode_batch(record, log)?;
        entries += 1;
    }
    Ok(entries)
}
