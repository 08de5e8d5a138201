//! What every call passes on its way to a service: the checks of its token and its store id, the
//! limits, and the clock.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{Request, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic_health::server::HealthReporter;

use super::Node;
use super::intake::{Charge, Intake};
use crate::cluster::wire::own::admin_server::AdminServer;
use crate::cluster::wire::own::data_server::{self, DataServer};
use crate::cluster::wire::oxia::oxia_admin_server::OxiaAdminServer;
use crate::cluster::wire::oxia::oxia_client_server::{self, OxiaClientServer};
use crate::cluster::wire::peer::peer_server::{self, PeerServer};
use crate::cluster::wire::{MESSAGE_BYTES_MAX, PEER_MESSAGE_BYTES_MAX, StoreId, error};

const HEALTH_SERVICE: &str = "grpc.health.v1.Health";
/// Health checks need no token, so they have places of their own.
const HEALTH_CALLS_MAX: usize = 1024;
const HEALTH_MESSAGE_BYTES_MAX: usize = 1024;
/// Any other service takes the admin token.
const DATA_SERVICES: [&str; 2] = [data_server::SERVICE_NAME, oxia_client_server::SERVICE_NAME];
/// The other calls last as long as their clients like, or are not about records.
const TIMED_CALLS: [&str; 7] = ["Read", "Get", "Write", "DeleteRange", "Scan", "List", "RangeScan"];

/// The `host:port` that a client has dialled.
#[derive(Clone)]
pub struct Authority(pub hyper::http::uri::Authority);

/// What is known of the other end of a connection.
#[derive(Default)]
pub struct Visitor {
    /// It has shown a certificate of the peers' authority.
    pub is_certified: bool,
    /// Set once it has made a call that it may.
    pub is_known: OnceLock<()>,
}

pub struct Gate {
    pub node: Arc<Node>,
    routes: Routes,
    places: Arc<Semaphore>,
    health_places: Arc<Semaphore>,
    intake: Arc<Intake>,
    /// Health watches end without it.
    _health: HealthReporter,
}

/// Lasts until the last of a call's response has been taken.
struct Visit {
    timed_as: Option<(&'static str, Instant)>,
    _place: OwnedSemaphorePermit,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.timed_as.inspect(|(call, started)| observe(call, *started));
    }
}

/// Records the latency of a request.
pub fn observe(call: &'static str, started: Instant) {
    metrics::histogram!("shardsplit_request_seconds", "call" => call).record(started.elapsed());
}

/// The service and the call.
fn names_of<T>(request: &Request<T>) -> (&str, &str) {
    request.uri().path().trim_start_matches('/').split_once('/').unwrap_or_default()
}

fn authorization<T>(request: &Request<T>) -> &[u8] {
    request.headers().get(AUTHORIZATION).map_or(&[], |header| header.as_bytes())
}

impl Gate {
    pub fn new(node: Arc<Node>) -> Self {
        let (reporter, health) = tonic_health::server::health_reporter();
        let routes = Routes::new(health.max_decoding_message_size(HEALTH_MESSAGE_BYTES_MAX))
            .add_service(OxiaClientServer::new(node.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX))
            .add_service(DataServer::new(node.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX))
            .add_service(OxiaAdminServer::new(node.clone()))
            .add_service(AdminServer::new(node.clone()))
            .add_service(PeerServer::new(node.clone()).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX))
            .prepare();
        Self {
            places: Arc::new(Semaphore::new(node.options.streams_max)),
            health_places: Arc::new(Semaphore::new(HEALTH_CALLS_MAX)),
            intake: Intake::new(node.options.stall_timeout),
            node,
            routes,
            _health: reporter,
        }
    }

    pub async fn pass(
        self: Arc<Self>,
        request: Request<Incoming>,
        visitor: Arc<Visitor>,
    ) -> Result<Response<Body>, Infallible> {
        // The limits are for clients. Replication must go on however busy they keep the node.
        if names_of(&request).0 == peer_server::SERVICE_NAME {
            return match self.admit_peer(&request, &visitor) {
                Ok(()) => self.routes.clone().call(request).await,
                Err(status) => Ok(status.into_http()),
            };
        }
        let visit = self.admit(&request, &visitor.is_known);
        // A server that is not ready has no store to name: it may yet take its cluster's id.
        if visit.is_ok()
            && let Err(error) = self.node.readiness.wait_until_ready().await
        {
            return Ok(error::turned_away(&error.to_string()).into_http());
        }
        if let (Err(status), false) = (&visit, self.node.readiness.is_ready()) {
            return Ok(status.clone().into_http());
        }
        // This comes first, so that a client never takes another store's refusal for its own store's.
        let store_id = StoreId(self.node.store().core().store_id());
        let checked = store_id.check_request(request.headers()).map_err(|cause| error::turned_away(&cause));
        let mut response = match checked.and(visit) {
            Ok(visit) => self.call_service(request, visit).await?,
            Err(status) => status.into_http(),
        };
        store_id.insert_into(response.headers_mut());
        Ok(response)
    }

    async fn call_service(
        &self,
        mut request: Request<Incoming>,
        visit: Visit,
    ) -> Result<Response<Body>, Infallible> {
        if let Some(authority) = request.uri().authority().cloned() {
            request.extensions_mut().insert(Authority(authority));
        }
        let (charge, is_stream) = (Charge::default(), request.uri().path().ends_with("/WriteStream"));
        let request = request.map(|body| self.intake.meter(body, charge.clone(), is_stream));
        let response = self.routes.clone().call(request).await?;
        drop(charge);
        let with_visit = move |error| {
            let _lasts_as_long_as_the_body = &visit;
            error
        };
        Ok(response.map(|body| Body::new(body.map_err(with_visit))))
    }

    fn is_admin(&self, request: &Request<Incoming>) -> bool {
        let options = &self.node.options;
        options
            .admin_token
            .as_ref()
            .or(options.token.as_ref())
            .is_none_or(|token| token.is_in(authorization(request)))
    }

    /// A peer can read and write everything. Only on loopback will the admin token do for a certificate.
    fn admit_peer(&self, request: &Request<Incoming>, visitor: &Visitor) -> Result<(), Status> {
        self.node.footing.address.as_ref().map_err(|error| error::failed(error.clone()))?;
        match self.node.options.peer_ca {
            Some(_) if !visitor.is_certified => {
                Err(Status::unauthenticated("a node needs a certificate of the peers' authority"))
            }
            None if !self.is_admin(request) => {
                Err(Status::unauthenticated("a node needs the server's admin token"))
            }
            _ => Ok(_ = visitor.is_known.set(())),
        }
    }

    fn admit(&self, request: &Request<Incoming>, is_known: &OnceLock<()>) -> Result<Visit, Status> {
        let ((service, call), header, is_admin) =
            (names_of(request), authorization(request), self.is_admin(request));
        if self.node.options.token.as_ref().is_none_or(|token| token.is_in(header)) || is_admin {
            let _ = is_known.set(());
        } else if service != HEALTH_SERVICE {
            let why = if header.is_empty() { "the server needs a token" } else { "the token is wrong" };
            return Err(Status::unauthenticated(why));
        }
        if !is_admin && service != HEALTH_SERVICE && !DATA_SERVICES.contains(&service) {
            return Err(Status::permission_denied("this call needs the server's admin token"));
        }
        self.node.check_running()?;
        let places = if service == HEALTH_SERVICE { &self.health_places } else { &self.places };
        let place = places.clone().try_acquire_owned();
        let place = place.map_err(|_| error::turned_away("the server has too many open calls"))?;
        let call = call.strip_suffix("Each").unwrap_or(call);
        let timed_as =
            TIMED_CALLS.into_iter().find(|timed| *timed == call).map(|call| (call, Instant::now()));
        Ok(Visit { timed_as, _place: place })
    }
}
