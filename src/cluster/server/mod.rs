//! Running a server: its threads, its listener and its stop.

mod connection;
mod gate;
mod intake;
mod node;
mod options;
mod readiness;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

pub(super) use self::gate::{Authority, observe};
pub(super) use self::node::{Node, Streamed};
pub use self::options::ServerOptions;
pub(super) use self::readiness::Readiness;
use super::member::Joiner;
use crate::{Error, ErrorKind, Result, Store};

const FOUNDING_TIME_MAX: std::time::Duration = std::time::Duration::from_secs(10);

/// A running server. It has threads of its own, so its program need not be async. Dropping it stops it.
///
/// ```
/// # use shardsplit::{ServerOptions, Store};
/// # let dir = tempfile::tempdir().unwrap();
/// let store = Store::open(dir.path())?;
/// let server = store.serve(ServerOptions { listen: "127.0.0.1:0".into(), ..ServerOptions::default() })?;
/// println!("try: shardsplit --server {} status", server.address());
/// store.put("key", "value")?; // The program goes on using the store itself.
/// server.stop();
/// store.close()?;
/// # Ok::<(), shardsplit::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it stops the server"]
pub struct Server {
    address: SocketAddr,
    stopping: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Store {
    /// Serves the store over gRPC, to Oxia's clients, to [`AsyncStore::connect`](crate::AsyncStore::connect)
    /// and to `shardsplit --server`. It is listening when this returns.
    ///
    /// It becomes a node of a cluster if it [joins](ServerOptions::join) one, or when another server
    /// first joins it. Every call on the store then goes through the cluster, and fails as
    /// [`Unavailable`](ErrorKind::Unavailable) while the store is not served. A server that is in its
    /// own `join` list does not wait here for the others to start: it joins in the background, and is
    /// `Unavailable` until then.
    pub fn serve(&self, options: ServerOptions) -> Result<Server> {
        self.shards()?;
        options.check()?;
        let (addresses, tls) = (options.checked_addresses()?, options.tls()?);
        let failed = |error| cannot_listen(&options, error);
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failed)?;
        let (posted, node) =
            (options.address_for_operators(address), Arc::new(Node::new(self, options.clone(), address)));
        let stopping = CancellationToken::new();
        let asked_to_stop = stopping.clone();

        // The runtime is made and dropped on its own thread, since neither may happen inside another.
        let (report, started) = crossbeam_channel::bounded(1);
        let run = move || {
            let prepare = || {
                let runtime = tokio::runtime::Builder::new_multi_thread()
                    .thread_name("server")
                    .on_thread_start(shardsplit_storage::stop_counting)
                    .max_blocking_threads(crate::async_store::embedded::get_pool_size())
                    .enable_all()
                    .build()?;
                let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
                node.post(&posted).map(|()| (runtime, listener))
            };
            let prepared = prepare().map_err(|error| cannot_listen(&node.options, error));
            match prepared {
                Ok((runtime, listener)) => {
                    // It answers other servers while it joins, since they may be starting too.
                    let accept = connection::accept_all(listener, tls, node.clone());
                    let lease = node.stopping.run_until_cancelled(super::oxia::maintain_lease(&node));
                    runtime.block_on(async {
                        tokio::join!(accept, lease, run_node(&node, asked_to_stop, report))
                    });
                }
                Err(error) => _ = report.send(Err(error)),
            }
            let _ = node.post("");
        };
        let thread = thread::Builder::new().name("listener".into()).spawn(run).map_err(failed)?;
        let server = Server { address, stopping, thread: Some(thread) };
        started.recv().map_err(|error| failed(std::io::Error::other(error)))??;
        tracing::info!(%address, "serving");
        Ok(server)
    }
}

fn cannot_listen(options: &ServerOptions, error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot listen on {}: {error}", options.listen))
}

/// Starts the node, sends the outcome of that to `report`, and returns once it has stopped.
async fn run_node(
    node: &Node,
    asked_to_stop: CancellationToken,
    report: crossbeam_channel::Sender<Result<()>>,
) {
    match node.enter_cluster(asked_to_stop.clone()).await {
        Ok(joiner) => {
            let _ = report.send(Ok(()));
            OptionFuture::from(joiner.map(Joiner::keep_joining)).await;
            stop_when(asked_to_stop, node).await;
        }
        Err(error) => {
            node.stopping.cancel();
            let _ = report.send(Err(error));
        }
    }
}

/// A node hands its leads on while it still serves. Its groups also stop if the store is closed.
async fn stop_when(asked: CancellationToken, node: &Node) {
    let core = node.store().core();
    let closed = async {
        loop {
            let rerouted = core.commons.rerouted.listen();
            if core.layout.load().shards().is_err() {
                return;
            }
            rerouted.await;
        }
    };
    // Of two servers on one store, only the one that runs the node stops it.
    let own_cluster = || node.cluster().filter(|cluster| cluster.is_run_by(&node.footing));
    if asked.run_until_cancelled(closed).await.is_none() {
        OptionFuture::from(own_cluster().map(async |cluster| cluster.step_down().await)).await;
        node.stopping.cancel();
    }
    let dispatcher = node.footing.dispatcher.clone();
    // A founding that is under way holds this.
    let _ =
        tokio::task::spawn_blocking(move || drop(dispatcher.starting.try_lock_for(FOUNDING_TIME_MAX))).await;
    OptionFuture::from(own_cluster().map(async |cluster| cluster.stop().await)).await;
    asked.cancelled().await;
    node.stopping.cancel();
}

impl Server {
    /// Where it listens. With port 0 in the options, this has the port that it was given.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Turns new requests away, answers the writes that it has taken, and closes every connection.
    /// It blocks for that, and gives slow clients 5 seconds; a backup, a verification or a compaction
    /// that has begun runs to its end. A node first passes the lead of its shards to others. The store
    /// stays open.
    pub fn stop(self) {}
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopping.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
