//! Answering other nodes. The gate has let in only those who may be one.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use shardsplit_split::Failpoint;
use tonic::{Request, Response, Status, Streaming};

use super::files::Pieces;
use super::{Addressee, CLUSTER_HEADER, NODE_HEADER, PROTOCOL_HEADER, PROTOCOL_VERSION, snapshot};
use crate::Result;
use crate::cluster::server::{Node, Streamed};
use crate::cluster::wire::error::failed;
use crate::cluster::wire::own;
use crate::cluster::wire::peer::reply::Say;
use crate::cluster::wire::peer::{self, peer_server};
use crate::cluster::{Cluster, unavailable};
use crate::error::{invalid, refused};

/// Far more than all groups have under way. A call that waits must never keep another from being read.
const CALLS_AT_ONCE_MAX: usize = 1 << 20;

fn header<T>(request: &Request<T>, name: &str) -> Option<u64> {
    request.metadata().get(name)?.to_str().ok()?.parse().ok()
}

fn check_version<T>(request: &Request<T>) -> Result<()> {
    match header(request, PROTOCOL_HEADER) {
        Some(PROTOCOL_VERSION) => Ok(()),
        version => Err(refused(format!(
            "this node speaks version {PROTOCOL_VERSION} of the peer protocol, and not {}",
            version.map_or("an unnamed one".into(), |version| format!("version {version}"))
        ))),
    }
}

fn respond<T: 'static>(pieces: Result<Pieces<T>>) -> std::result::Result<Response<Streamed<T>>, Status> {
    pieces.map(|pieces| Response::new(pieces.map_err(failed).boxed())).map_err(failed)
}

impl Node {
    /// Notes a call for a node that this server is not running, and waits one heartbeat interval for it.
    async fn record_claim_and_wait(&self, addressee: Option<(u64, u64)>) {
        if let Some((cluster_id, node_id)) = addressee
            && self.cluster().is_none()
        {
            if self.readiness.is_joining() || !self.store().core().commons.is_replicated() {
                self.readiness.record_claim(cluster_id, node_id);
            }
            self.readiness.wait_until_started(self.options.beat()).await;
        }
    }

    /// Refuses a call that is meant for any other node.
    fn addressed_by<T>(&self, request: &Request<T>) -> Result<Arc<Cluster>> {
        check_version(request)?;
        let named = header(request, CLUSTER_HEADER).zip(header(request, NODE_HEADER));
        let (cluster, named) =
            (self.store().core().cluster()?, named.map(|(cluster, node)| Addressee { cluster, node }));
        match cluster.zip(named).filter(|(own, named)| own.peers.cluster == named.cluster) {
            Some((own, named)) if own.id == named.node => Ok(own),
            Some((own, named)) => {
                Err(refused(format!("this is node {}, and not node {}", own.id, named.node)))
            }
            None => Err(refused("this node is not of the caller's cluster")),
        }
    }
}

#[tonic::async_trait]
impl peer_server::Peer for Arc<Node> {
    type ExchangeStream = Streamed<peer::Reply>;
    type ScanStream = Streamed<own::ScanResponse>;
    type CopyStream = Streamed<peer::CopyPiece>;

    async fn probe(
        &self,
        request: Request<peer::ProbeRequest>,
    ) -> std::result::Result<Response<peer::ProbeResponse>, Status> {
        check_version(&request).map_err(failed)?;
        self.answer_probe(request.into_inner()).map(Response::new).map_err(failed)
    }

    async fn join(
        &self,
        request: Request<peer::JoinRequest>,
    ) -> std::result::Result<Response<peer::Member>, Status> {
        check_version(&request).map_err(failed)?;
        self.admit(request.into_inner()).await.map(Response::new).map_err(failed)
    }

    async fn exchange(
        &self,
        request: Request<Streaming<peer::Call>>,
    ) -> std::result::Result<Response<Self::ExchangeStream>, Status> {
        self.record_claim_and_wait(header(&request, CLUSTER_HEADER).zip(header(&request, NODE_HEADER))).await;
        let cluster = self.addressed_by(&request).map_err(failed)?;
        let stopped = cluster.stopping.clone().cancelled_owned();
        // The calls are first polled in their order, which is when an append joins its group's queue.
        let answer = move |peer::Call { id, group, ask }| {
            let cluster = cluster.clone();
            async move {
                let contact = || {
                    cluster
                        .core
                        .site
                        .failpoints
                        .reach(Failpoint::PeerContacted)
                        .map_err(|error| failed(unavailable(error)))
                };
                contact()?;
                let say = match ask {
                    Some(ask) => cluster.answer(group, ask).await,
                    None => Err(invalid("the call is of no known kind")),
                };
                contact().map(|()| peer::Reply {
                    id,
                    say: Some(say.unwrap_or_else(|error| Say::Failure(error.into()))),
                })
            }
        };
        let replies = request.into_inner().map_ok(answer).try_buffer_unordered(CALLS_AT_ONCE_MAX);
        Ok(Response::new(replies.take_until(stopped).boxed()))
    }

    async fn scan(
        &self,
        request: Request<peer::FarScan>,
    ) -> std::result::Result<Response<Self::ScanStream>, Status> {
        let cluster = self.addressed_by(&request).map_err(failed)?;
        respond(cluster.scan_here(request.into_inner()).await)
    }

    async fn copy(
        &self,
        request: Request<peer::CopyRequest>,
    ) -> std::result::Result<Response<Self::CopyStream>, Status> {
        let cluster = self.addressed_by(&request).map_err(failed)?;
        respond(cluster.copy_here(request.into_inner()).await)
    }

    async fn install(
        &self,
        request: Request<Streaming<peer::SnapshotPiece>>,
    ) -> std::result::Result<Response<peer::Vote>, Status> {
        let cluster = self.addressed_by(&request).map_err(failed)?;
        let vote =
            cluster.stopping.run_until_cancelled(snapshot::receive(&cluster, request.into_inner())).await;
        vote.ok_or_else(Node::stopped)?.map(Response::new).map_err(failed)
    }
}
