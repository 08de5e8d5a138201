//! What the services of one server share.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{Authority, Readiness, ServerOptions};
use crate::async_store::embedded::{Embedded, TaskClass};
use crate::cluster::member::{self, Footing, Joiner};
use crate::cluster::oxia::OxiaState;
use crate::cluster::wire::peer::probe_response::State;
use crate::cluster::wire::{error, peer};
use crate::cluster::{Cluster, unavailable};
use crate::error::refused;
use crate::{Part, ShardId, Store};

/// The messages of a streamed response.
pub type Streamed<T> = BoxStream<'static, Result<T, Status>>;

pub struct Node {
    pub embedded: Embedded,
    pub options: ServerOptions,
    pub stopping: CancellationToken,
    pub footing: Footing,
    pub readiness: Arc<Readiness>,
    pub oxia: OxiaState,
}

impl Node {
    pub fn new(store: &Store, options: ServerOptions, bound: SocketAddr) -> Self {
        let embedded = Embedded::new(store.clone(), options.queue_bytes);
        let footing = Footing {
            dispatcher: store.dispatcher().clone(),
            steward: store.steward().clone(),
            address: options.address_for_peers(bound),
            options: options.clone(),
            cut_off: Arc::default(),
        };
        let readiness = Arc::new(Readiness::new(&options, member::is_new_store(store.core())));
        Self {
            embedded,
            options,
            footing,
            readiness,
            stopping: CancellationToken::new(),
            oxia: OxiaState::default(),
        }
    }

    /// `None` unless it is a running node of one.
    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        self.store().core().cluster().ok().flatten()
    }

    /// Joins the cluster that the options name, and starts the node that the store is, if it is one.
    /// Returns the joiner if that must go on in the background, which `stopping` ends.
    pub(super) async fn enter_cluster(&self, stopping: CancellationToken) -> crate::Result<Option<Joiner>> {
        if self.cluster().is_some() {
            return Err(refused("the store is a node of a cluster, and has a server already"));
        }
        let mut joiner = Joiner::new(self.footing.clone(), self.readiness.clone(), stopping);
        Ok((!joiner.start().await?).then_some(joiner))
    }

    /// Says what this server is, and learns where the sender of `request` is.
    pub fn answer_probe(&self, request: peer::ProbeRequest) -> crate::Result<peer::ProbeResponse> {
        let (core, address, cluster) = (self.store().core(), self.footing.address.clone()?, self.cluster());
        let state = match (&cluster, request.sender) {
            (Some(cluster), sender) => {
                sender.inspect(|sender| cluster.learn_identity(sender));
                State::Member(cluster.identity())
            }
            (None, sender) => {
                sender.into_iter().for_each(|sender| self.readiness.record_probe(sender));
                // Read first: a node is in the catalog before it stops joining.
                let is_joining = self.readiness.is_joining() && self.options.join.is_some();
                match member::read_member(core)? {
                    Some(own) => {
                        State::Member(peer::NodeIdentity { cluster: own.cluster, node: own.node, address })
                    }
                    None if is_joining => State::Joining(self.readiness.describe_joining(address)),
                    None => State::StandaloneStore(core.store_id()),
                }
            }
        };
        let live_addresses = cluster.map(|cluster| cluster.list_live_addresses()).unwrap_or_default();
        Ok(peer::ProbeResponse { server_id: self.readiness.server_id, state: Some(state), live_addresses })
    }

    /// The first node that asks to join a server makes that found a cluster.
    pub async fn admit(&self, request: peer::JoinRequest) -> crate::Result<peer::Member> {
        self.readiness.wait_until_ready().await?;
        let cluster = match (self.store().core().cluster()?, request.cluster) {
            (Some(cluster), _) => cluster,
            (None, Some(_)) => return Err(unavailable("it is no longer a node of a cluster")),
            (None, None) if self.stopping.is_cancelled() => {
                return Err(unavailable("the server is stopping"));
            }
            (None, None) => {
                let (footing, runtime) = (self.footing.clone(), tokio::runtime::Handle::current());
                TaskClass::Call.run_blocking(move || member::found(footing, &runtime)).await?
            }
        };
        cluster.admit(request).await
    }

    /// Sends the caller on if another node leads `shard`.
    pub fn check_leading(&self, shard: ShardId) -> Result<(), Status> {
        let leader = self.cluster().and_then(|cluster| cluster.better_address(shard));
        leader.map_or(Ok(()), |leader| Err(error::not_leader(shard, &leader)))
    }

    /// Each shard, and where its requests had best go. `dialed_address` is from [`Self::address_for`].
    pub fn assignments(&self, dialed_address: &str) -> crate::Result<Vec<(Part, String)>> {
        let (shards, cluster) = (self.store().shards()?, self.cluster());
        let own_address = self.choose_own_address(dialed_address);
        let leader = |shard: &Part| cluster.as_ref()?.better_address(shard.id);
        Ok(shards
            .into_iter()
            .map(|shard| (shard, leader(&shard).unwrap_or_else(|| own_address.clone())))
            .collect())
    }

    /// In a cluster the name that a client has dialed may stand for any node, or for a dead one.
    pub fn choose_own_address(&self, dialed_address: &str) -> String {
        let peer_address = self.footing.address.as_deref().ok().filter(|_| self.cluster().is_some());
        peer_address.unwrap_or(dialed_address).into()
    }

    pub fn store(&self) -> &Store {
        &self.embedded.store
    }

    pub(super) fn post(&self, address: &str) -> std::io::Result<()> {
        self.store().core().lock.upgrade().map_or(Ok(()), |lock| lock.post(address))
    }

    pub fn check_running(&self) -> Result<(), Status> {
        match self.stopping.is_cancelled() || self.store().core().layout.load().shards().is_err() {
            true => Err(Self::stopped()),
            false => Ok(()),
        }
    }

    pub fn stopped() -> Status {
        error::turned_away("the server is stopping")
    }

    /// The address at which the caller of `request` reaches this server, while that stands alone.
    pub fn address_for<T>(&self, request: &Request<T>) -> Result<String, Status> {
        let dialled = || Some(request.extensions().get::<Authority>()?.0.to_string());
        let address = self.options.advertise.clone().or_else(dialled);
        address.ok_or_else(|| Status::invalid_argument("the request has no authority"))
    }

    /// Sends a stream that has no end of its own, until the server stops, or is cut off from its
    /// cluster and so would have nothing more to send.
    pub fn endless<T: Send + 'static>(
        &self,
        messages: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Response<Streamed<T>> {
        let (stopping, cut_off) = (self.stopping.clone(), self.footing.cut_off.listen());
        let messages = messages.take_until(stopping.clone().run_until_cancelled_owned(cut_off));
        let why = async move {
            Err(if stopping.is_cancelled() {
                Self::stopped()
            } else {
                error::turned_away("the node hears from no quorum")
            })
        };
        Response::new(messages.chain(stream::once(why)).boxed())
    }

    /// Sends a scan. A task of its own reads one message ahead, and lets go of the scan's files if
    /// the client stalls. Whatever ends it early, the client gets an error, never a short result.
    pub fn scanned<T: Send + 'static>(
        self: &Arc<Self>,
        mut messages: impl Stream<Item = Result<T, Status>> + Send + Unpin + 'static,
    ) -> Response<Streamed<T>> {
        let ((sender, receiver), patience) = (mpsc::channel(1), self.options.stall_timeout);
        tokio::spawn(async move {
            while let Ok(Ok(room)) = timeout(patience, sender.reserve()).await {
                let message = messages.next().await;
                let is_last = !matches!(message, Some(Ok(_)));
                room.send(message);
                if is_last {
                    break;
                }
            }
        });
        let receive = |mut receiver: mpsc::Receiver<_>| async move {
            let stalled =
                || Some(Err(Status::deadline_exceeded("the client left the scan unread for too long")));
            Some((receiver.recv().await.unwrap_or_else(stalled)?, receiver))
        };
        Response::new(stream::unfold(receiver, receive).boxed())
    }
}
