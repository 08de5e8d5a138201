//! Accepting connections, and closing them.

use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::Node;
use super::gate::{Gate, Visitor};

/// For the calls under way when the server stops.
const GRACE: Duration = Duration::from_secs(5);
/// A connection that has carried no accepted call by then is closed, so that strangers keep no place.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that vanishes without a word is noticed after twice this.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// What a client may send ahead of the server's reading.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;

/// Returns once the server has been stopped, and its calls have ended or had their time.
pub async fn accept_all(listener: TcpListener, tls: Option<TlsAcceptor>, node: Arc<Node>) {
    let (gate, connections) = (Arc::new(Gate::new(node.clone())), TaskTracker::new());
    let places = Arc::new(Semaphore::new(node.options.connections_max));
    let accept = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let served = greet(socket, tls.clone(), gate.clone());
                    connections.spawn(async move {
                        if let Err(error) = served.await {
                            tracing::debug!(%peer, %error, "a connection failed");
                        }
                        drop(place);
                    });
                }
                Err(error) => {
                    // Most often the process is out of descriptors, which trying at once would not cure.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    node.stopping.run_until_cancelled(accept).await;
    drop(listener);
    connections.close();
    let _ = timeout(GRACE, connections.wait()).await;
}

async fn greet(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    gate: Arc<Gate>,
) -> Result<(), tonic::codegen::StdError> {
    socket.set_nodelay(true)?;
    match tls {
        Some(tls) => {
            let stream = timeout(FIRST_CALL_TIMEOUT, tls.accept(socket)).await??;
            let is_certified = stream.get_ref().1.peer_certificates().is_some();
            Ok(serve(stream, gate, Visitor { is_certified, ..Visitor::default() }).await?)
        }
        None => Ok(serve(socket, gate, Visitor::default()).await?),
    }
}

async fn serve(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    gate: Arc<Gate>,
    visitor: Visitor,
) -> hyper::Result<()> {
    let (node, visitor) = (gate.node.clone(), Arc::new(visitor));
    let (known, late_claim) = (visitor.clone(), node.readiness.late_claim.listen());
    let service = hyper::service::service_fn(move |request| gate.clone().pass(request, known.clone()));
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // A client that is at this limit waits, so it is above the server's own, which answers.
        .max_concurrent_streams(node.options.streams_max.saturating_add(1).min(u32::MAX as usize) as u32)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(io), service);
    let stays_unknown = async {
        sleep(FIRST_CALL_TIMEOUT).await;
        if visitor.is_known.get().is_some() {
            std::future::pending().await
        }
    };
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        ended = &mut connection => return ended,
        // Its open streams are on a store that its client takes for another, so they get no grace.
        () = late_claim => return Ok(()),
        () = stays_unknown => {}
        () = node.stopping.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    timeout(GRACE, connection).await.unwrap_or(Ok(()))
}
