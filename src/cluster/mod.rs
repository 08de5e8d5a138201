//! The store over gRPC, alone or replicated: a server that speaks Oxia's protocol and our own, a
//! client of our own, and the cluster that servers form.
//!
//! From the bottom: `raft` runs one openraft group on our log, `replica` makes a shard its state
//! machine, `peer` carries the calls of all groups, and `member` is one node's part in the whole.

mod client;
mod member;
mod oxia;
mod peer;
mod raft;
mod replica;
mod server;
mod service;
mod token;
mod wire;

use std::time::Duration;

pub(crate) use self::client::Client;
pub use self::client::Remote;
pub(crate) use self::member::{Cluster, Fallback, FarLog, read_member};
pub(crate) use self::replica::{Replica, Visa, await_service, bequest, replay_to_fence};
pub use self::server::{Server, ServerOptions};
pub use self::token::Token;
use crate::{Error, ErrorKind};

/// How long a node keeps a call waiting for a leader or a quorum.
const PATIENCE: Duration = Duration::from_secs(10);
/// Between two tries of such a call.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Another try, here or on another node, may succeed.
fn unavailable(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// Gives `call` the node's patience.
async fn patiently<T>(call: impl Future<Output = crate::Result<T>>) -> crate::Result<T> {
    tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(|_| Err(no_quorum()))
}

fn no_quorum() -> Error {
    unavailable("no quorum of the replicas has answered for 10 seconds")
}
