//! The connections between nodes. All groups share four to each peer, so that no snapshot, read
//! or large entry delays a heartbeat.

mod exchange;
pub mod files;
mod service;
pub mod snapshot;

use std::collections::HashMap;
use std::sync::Arc;

use event_listener::Event;
use futures_util::future::{Either, ready};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::RwLock;
use shardsplit_split::{Failpoint, Site};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};

use self::exchange::Exchange;
use self::files::Pieces;
use super::client::Link;
use super::wire::error::Fate;
use super::wire::peer::call::Ask;
use super::wire::peer::reply::Say;
use super::wire::peer::{CopyPiece, CopyRequest, FarScan};
use super::wire::try_all;
use super::{ServerOptions, unavailable};
use crate::async_store::request::Chunks;
use crate::{Error, NodeId, Record, Result};

/// It changes with every message that an older node would misread.
const PROTOCOL_VERSION: u64 = 2;
const PROTOCOL_HEADER: &str = "shardsplit-protocol";
const CLUSTER_HEADER: &str = "shardsplit-cluster";
/// The node that the call is for. Another may have taken its address.
const NODE_HEADER: &str = "shardsplit-node";
/// Snapshots that one node sends to another at once.
const SNAPSHOTS_MAX: usize = 2;

/// The reply of the kind that its call asks for.
macro_rules! said {
    ($say:expr, $kind:ident) => {
        $say.and_then(|say| match say {
            $crate::cluster::wire::peer::reply::Say::$kind(reply) => Ok(reply),
            _ => Err($crate::cluster::unavailable("a node has answered another question")),
        })
    };
}
pub(super) use said;

#[derive(Clone, Copy)]
pub enum Lane {
    /// Entries and relayed writes.
    Log,
    /// Whatever is small and urgent.
    Pulse,
    /// Whatever may be large or slow, and can wait.
    Errand,
}

pub struct Peers {
    pub own: NodeId,
    pub cluster: u64,
    pub options: ServerOptions,
    /// Fires when a shard's leader changes.
    pub elections: Event,
    site: Arc<Site>,
    known: RwLock<HashMap<NodeId, Arc<Peer>>>,
}

struct Peer {
    address: String,
    /// It has given this address itself, so a table that has another is out of date.
    is_firsthand: bool,
    lanes: Result<([Exchange; 3], Link)>,
    snapshot_places: Arc<Semaphore>,
}

/// A request with the version of this build.
pub fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(PROTOCOL_HEADER, PROTOCOL_VERSION.into());
    request
}

/// Who a call is for.
#[derive(Clone, Copy, PartialEq)]
struct Addressee {
    cluster: u64,
    node: NodeId,
}

impl Addressee {
    fn request<T>(self, message: T) -> Request<T> {
        let mut request = request(message);
        request.metadata_mut().insert(CLUSTER_HEADER, self.cluster.into());
        request.metadata_mut().insert(NODE_HEADER, self.node.into());
        request
    }
}

/// A node's own answer keeps its kind.
pub fn failure(address: &str, status: Status) -> Error {
    match Fate::from(status) {
        Fate::Answered(error) => Error::new(error.kind(), format_args!("{address}: {error}")),
        Fate::Undelivered(cause) | Fate::Unknown(cause) => {
            unavailable(format_args!("cannot reach {address}: {cause}"))
        }
    }
}

fn streamed<T: 'static>(
    link: &Link,
    response: std::result::Result<Response<Streaming<T>>, Status>,
) -> Result<Pieces<T>> {
    let address = link.address.clone();
    let pieces = response.map_err(|status| failure(&address, status))?.into_inner();
    Ok(pieces.map_err(move |status| failure(&address, status)).boxed())
}

impl Peers {
    pub fn new(own: NodeId, cluster: u64, options: ServerOptions, site: Arc<Site>) -> Self {
        Self { own, cluster, options, site, elections: Event::new(), known: RwLock::default() }
    }

    pub fn address_of(&self, node: NodeId) -> Option<String> {
        self.known.read().get(&node).map(|peer| peer.address.clone())
    }

    pub fn learn_address(&self, node: NodeId, address: &str, is_firsthand: bool) {
        let is_known = |peer: &Arc<Peer>| peer.address == address || peer.is_firsthand && !is_firsthand;
        if self.known.read().get(&node).is_some_and(is_known) {
            return;
        }
        let (dial, addressee) = (|| self.options.dial_peer(address), self.addressee(node));
        let exchange = || dial().map(|link| Exchange::new(link, addressee, self.site.clone()));
        let lanes = exchange().and_then(|log| Ok(([log, exchange()?, exchange()?], dial()?)));
        if let Err(error) = &lanes {
            tracing::error!(node, %error, "cannot call a node");
        }
        let snapshot_places = Arc::new(Semaphore::new(SNAPSHOTS_MAX));
        self.known
            .write()
            .insert(node, Arc::new(Peer { address: address.into(), is_firsthand, lanes, snapshot_places }));
    }

    /// The call is sent, in order with others of its lane, before this returns. An error of the
    /// connection is [`Unavailable`](crate::ErrorKind::Unavailable), and the call may have been done.
    pub fn call(
        &self,
        node: NodeId,
        lane: Lane,
        group: u64,
        ask: Ask,
    ) -> impl Future<Output = Result<Say>> + use<> {
        match self.with(node, |(lanes, _)| lanes[lane as usize].send(group, ask)) {
            Ok(reply) => Either::Left(reply.map(|reply| match reply {
                Ok(Say::Failure(failure)) => Err(failure.into()),
                reply => reply,
            })),
            Err(error) => Either::Right(ready(Err(error))),
        }
    }

    /// It has opened its cursors when this returns.
    pub async fn scan(&self, node: NodeId, scan: FarScan) -> Result<Chunks<Record>> {
        let link = self.link(node)?;
        let responses = streamed(&link, link.peer().scan(self.addressee(node).request(scan)).await)?;
        Ok(responses.map(|response| try_all(response?.records)).boxed())
    }

    pub async fn copy(&self, node: NodeId, request: CopyRequest) -> Result<Pieces<CopyPiece>> {
        let link = self.link(node)?;
        streamed(&link, link.peer().copy(self.addressee(node).request(request)).await)
    }

    fn addressee(&self, node: NodeId) -> Addressee {
        Addressee { cluster: self.cluster, node }
    }

    /// The connection for streams.
    fn link(&self, node: NodeId) -> Result<Link> {
        self.with(node, |(_, link)| link.clone())
    }

    fn with<T>(&self, node: NodeId, call: impl FnOnce(&([Exchange; 3], Link)) -> T) -> Result<T> {
        self.site.failpoints.reach(Failpoint::PeerContacted).map_err(unavailable)?;
        let known = self.known.read();
        let peer =
            known.get(&node).ok_or_else(|| unavailable(format_args!("node {node} has no known address")))?;
        peer.lanes.as_ref().map(call).map_err(unavailable)
    }
}
