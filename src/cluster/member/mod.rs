//! One node's part in a cluster.
//!
//! The metadata group keeps a *table* of the nodes, the shards and the jobs, and its leader is the
//! *coordinator*. No node is told to do anything that the table can say: each one's *keeper* brings
//! its store into line with the table, and *reports* how far it is. So every step can be repeated,
//! and whoever is coordinator next goes on from the same facts.

mod audit;
mod blanks;
mod coordinator;
mod discovery;
mod enrol;
mod errands;
mod far_feed;
mod faults;
mod gather;
mod gossip;
mod history;
mod hosting;
mod jobs;
mod joining;
mod keeper;
mod membership;
mod metadata;
mod placing;
mod reads;
mod request_dedup;
mod room;
mod status;
mod table;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use event_listener::Event;
use futures_util::future::{OptionFuture, join_all};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::enrol::read_member;
pub(super) use self::enrol::{found, is_new_store};
pub(crate) use self::far_feed::FarLog;
use self::faults::Faults;
pub(super) use self::joining::Joiner;
use self::metadata::Metadata;
pub(crate) use self::reads::Fallback;
use super::ServerOptions;
use super::peer::Peers;
use super::raft::{Group, METADATA};
use super::replica::{Caller, Hosted};
use super::wire::peer::{self, Table};
use crate::async_store::embedded::blocking;
use crate::core::{Core, offline};
use crate::dispatch::Dispatcher;
use crate::policy::Steward;
use crate::{Error, ErrorKind, HashRange, Job, NodeId, Result, ShardId};

/// A stopping node gives the writes that it has taken so long to commit.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(2);

/// What a node needs of its server.
#[derive(Clone)]
pub(super) struct Footing {
    pub dispatcher: Arc<Dispatcher>,
    pub steward: Arc<Steward>,
    pub options: ServerOptions,
    /// Where the other nodes reach it.
    pub address: Result<String>,
    /// Fires now and then while it hears from no quorum.
    pub cut_off: Arc<Event>,
}

pub(crate) struct Cluster {
    pub id: NodeId,
    pub(super) core: Arc<Core>,
    pub(super) peers: Arc<Peers>,
    pub(super) metadata_group: Arc<Group>,
    pub(super) stopping: CancellationToken,
    pub(super) faults: Faults,
    footing: Footing,
    runtime: Handle,
    tasks: TaskTracker,
    metadata: Arc<Metadata>,
    /// Gives ids to the writes that it relays.
    caller: Arc<Caller>,
    hosted: RwLock<HashMap<ShardId, Arc<Hosted>>>,
    hosted_changed: Event,
    /// Held while groups start or stop. It has the shards whose groups must not start.
    halted: tokio::sync::Mutex<HashSet<ShardId>>,
    /// Held by whatever replaces shards or starts local jobs.
    reshaping: tokio::sync::Mutex<()>,
    /// Held while this node, as the coordinator, appends to the metadata.
    amending: tokio::sync::Mutex<()>,
    /// The last report of each node, this one included, and when it came.
    reports: RwLock<HashMap<NodeId, (Instant, Arc<peer::Report>)>>,
    /// What the keeper last found.
    own_jobs: Mutex<Vec<peer::report::Job>>,
    /// Has a report go out before the next beat.
    has_news: Notify,
    report_came: Notify,
    /// Users' handles on the table's jobs.
    mirrors: Mutex<Vec<Job>>,
    /// The last size that each shard's leader has given.
    sizes: Mutex<HashMap<ShardId, u64>>,
    /// The free bytes of its disk, beyond its reserve.
    room: AtomicU64,
    /// The free bytes of its disk, including the reserve.
    free_bytes: AtomicU64,
    /// The most log that one pin keeps here.
    pinned_bytes: AtomicU64,
    /// The hashes that take no puts, each with a holder that is full.
    full: ArcSwap<Vec<(HashRange, NodeId)>>,
    /// The hashes for which a live node, this one included, cannot run a replica.
    failed_ranges: ArcSwap<Vec<(HashRange, NodeId)>>,
    /// The hashes of local replicas that have kept a read waiting, until they have caught up.
    lagging_ranges: ArcSwap<Vec<HashRange>>,
    replica_lagged: Notify,
    /// Held while logs are copied from other nodes.
    fetching_history: tokio::sync::Mutex<()>,
    /// By handoff.
    inflows: Mutex<HashMap<u64, room::Inflow>>,
    /// As the coordinator of a ring, by node.
    depths: Mutex<HashMap<NodeId, f64>>,
    started: Instant,
}

impl Cluster {
    /// Starts the node that the store's catalog says it is.
    pub(super) async fn start(footing: Footing) -> Result<Arc<Self>> {
        let (core, address) = (footing.dispatcher.core.clone(), footing.address.clone()?);
        let opening = core.clone();
        let (metadata, log) = blocking(move || Metadata::open(opening)).await?;
        let (id, cluster_id) = metadata.identity();
        let peers = Arc::new(Peers::new(id, cluster_id, footing.options.clone(), core.site.clone()));
        peers.learn_address(id, &address, true);
        metadata.table().nodes.iter().for_each(|node| peers.learn_address(node.id, &node.address, false));
        let cluster = Arc::new(Self {
            metadata_group: Group::start(METADATA, &peers, log, metadata.clone()).await?,
            id,
            free_bytes: core.site.free_bytes()?.into(),
            core,
            faults: Faults::default(),
            peers,
            footing,
            metadata,
            stopping: CancellationToken::new(),
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            caller: Caller::new(),
            hosted: RwLock::default(),
            hosted_changed: Event::new(),
            halted: Default::default(),
            reshaping: Default::default(),
            amending: Default::default(),
            reports: RwLock::default(),
            own_jobs: Mutex::default(),
            has_news: Notify::new(),
            report_came: Notify::new(),
            mirrors: Mutex::default(),
            sizes: Mutex::default(),
            room: u64::MAX.into(),
            pinned_bytes: 0.into(),
            full: ArcSwap::default(),
            failed_ranges: ArcSwap::default(),
            lagging_ranges: ArcSwap::default(),
            replica_lagged: Notify::new(),
            fetching_history: Default::default(),
            inflows: Mutex::default(),
            depths: Mutex::default(),
            started: Instant::now(),
        });
        let commons = &cluster.core.commons;
        cluster.core.cluster.store(Some(cluster.clone()));
        commons.offline.store(false, SeqCst);
        commons.replicated.store(true, SeqCst);
        commons.announce_layout();
        // These three stop groups or swap shards, so they must not be cancelled mid-operation.
        cluster.supervise("replica startup", Self::host);
        cluster.supervise("replica recovery", Self::restart_failed_groups);
        cluster.supervise("reconciler", Self::keep);
        cluster.supervise_until_stopped("heartbeat", Self::beat);
        cluster.supervise_until_stopped("disk usage", Self::measure);
        cluster.supervise_until_stopped("membership", Self::remove_strays);
        cluster.supervise_until_stopped("placement", Self::place);
        cluster.supervise_until_stopped("coordinator", Self::coordinate);
        cluster.supervise_until_stopped("address discovery", Self::discover_addresses);
        cluster.supervise_until_stopped("history", Self::backfill_history);
        cluster.supervise_until_stopped("replica lag", Self::monitor_lagging_replicas);
        tracing::info!(node = id, "is a node of a cluster");
        Ok(cluster)
    }

    /// Passes the lead of its groups to other nodes, so that they need not wait for an election.
    pub(super) async fn step_down(&self) {
        let shards = join_all(self.all_hosted().into_iter().map(async |hosted| {
            let yield_to = Some(self.successor(&hosted.group, |_| true)?);
            hosted.direct(peer::Directive { yield_to, ..Default::default() }).await.ok()
        }));
        let metadata = OptionFuture::from(
            self.successor(&self.metadata_group, |_| true).map(|node| self.metadata_group.yield_to(node)),
        );
        let _ = tokio::time::timeout(DRAIN_TIME_MAX, async { tokio::join!(shards, metadata) }).await;
    }

    /// The store stays open, and refuses reads and writes until it is served again.
    pub(super) async fn stop(&self) {
        let deadline = Instant::now() + DRAIN_TIME_MAX;
        while self.core.layout.load().shards.iter().any(|shard| shard.has_requests())
            && Instant::now() < deadline
        {
            tokio::time::sleep(super::RETRY_INTERVAL).await;
        }
        self.core.commons.offline.store(true, SeqCst);
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let hosted = std::mem::take(&mut *self.hosted.write());
        join_all(hosted.values().map(|hosted| hosted.stop())).await;
        self.metadata_group.stop().await;
        let stopped = || {
            Error::new(ErrorKind::Io, "the node has stopped, and the write may or may not have been stored")
        };
        self.core.layout.load().shards.iter().for_each(|shard| shard.fail_requests(|_| stopped()));
        self.mirrors.lock().drain(..).for_each(|job| job.show(job.progress(), Some(Err(offline()))));
        self.core.cluster.store(None);
        self.core.commons.wake_feeds();
    }

    pub(super) fn is_run_by(&self, footing: &Footing) -> bool {
        Arc::ptr_eq(&self.footing.cut_off, &footing.cut_off)
    }

    pub(super) fn table(&self) -> Arc<Table> {
        self.metadata.table()
    }

    /// Whether it has a replica of all of `hashes`, as far as it knows.
    pub fn holds(&self, hashes: HashRange) -> bool {
        self.table().atlas.holds(self.id, hashes)
    }

    /// Within this a group that has lost its leader has another.
    pub fn get_failover_time_max(&self) -> Duration {
        2 * self.peers.options.election_timeout
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(self.stopping.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    /// Makes a call for a thread that may block.
    fn wait_for<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.runtime.spawn(
            self.stopping.clone().run_until_cancelled_owned(async move { sender.send(call.await).is_ok() }),
        );
        receiver.recv().unwrap_or_else(|_| Err(offline()))
    }
}
