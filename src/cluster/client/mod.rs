//! The backend for a store behind a server.

/// Makes a unary call through [`Router::call`].
macro_rules! call {
    ($router:expr, $target:expr, $repeat:ident, $service:ident.$method:ident($request:expr)) => {{
        let request = &$request;
        let send = |link: super::Link| async move { link.$service().$method(Clone::clone(request)).await };
        $router.call($target, super::Repeat::$repeat, send).await.map(tonic::Response::into_inner)
    }};
}

mod admin;
mod batch;
mod data;
mod pool;
mod remote;
mod router;
mod seeds;
mod store_channel;

use std::fmt;
use std::sync::Arc;

use self::pool::Pool;
pub(super) use self::remote::Link;
pub use self::remote::Remote;
use self::router::{Manner, Repeat, Router, Target};
use crate::async_store::Backend;
use crate::async_store::request::OwnedKey;
use crate::{AsyncStore, Result, Write};

pub(crate) struct Client {
    router: Arc<Router>,
    writes: Pool<Write>,
    gets: Pool<OwnedKey>,
}

impl AsyncStore {
    /// Connects to a server: `host:port`, several of those with commas between, or a [`Remote`].
    ///
    /// If the server goes away, calls wait for it to come back, for 30 seconds by default. Reads are
    /// sent again, and a feed resumes. On a cluster the client finds the other nodes by itself, and
    /// sends writes again too: each is done exactly once. On a server that stands alone, a write whose
    /// connection breaks fails as [`Io`](crate::ErrorKind::Io), and may or may not have been stored.
    ///
    /// The client keeps to the store that it finds now, and takes no answer from another. If the
    /// addresses are of different stores, it takes the cluster that has its nodes at all of them, and
    /// is otherwise [refused](crate::ErrorKind::Refused).
    ///
    /// Puts, deletes and gets that are under way together share requests, and each has its own outcome.
    pub async fn connect(remote: impl Into<Remote>) -> Result<Self> {
        let router = Router::connect(remote.into()).await?;
        let (writes, gets) = (Pool::start(&router), Pool::start(&router));
        Ok(Self(Backend::Remote(Arc::new(Client { router, writes, gets }))))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.router.remote.fmt(f)
    }
}
