//! A store for async code, whether it is in this process or behind a server. The handle's methods are
//! spread over this folder by topic, and each passes its request to one of two backends.

mod admin;
mod cleanup;
pub(crate) mod embedded;
pub(crate) mod events;
mod feed;
mod jobs;
#[cfg(feature = "cluster")]
mod placement;
mod read;
pub(crate) mod request;
mod write;

use std::fmt;
use std::sync::Arc;

pub use self::admin::BackupLocation;
pub use self::cleanup::AsyncCleanup;
use self::embedded::Embedded;
pub use self::feed::AsyncFeed;
pub use self::jobs::AsyncJob;
pub use self::read::{AsyncPartition, AsyncScan};
use crate::{Result, Store};

pub(crate) const QUEUE_BYTES_DEFAULT: usize = 64 << 20;

/// A [`Store`] for tokio services. Clones are cheap and share it.
///
/// ```
/// # #[tokio::main] async fn main() -> shardsplit::Result<()> {
/// use futures_util::TryStreamExt;
/// use shardsplit::{AsyncStore, Store};
/// # let dir = tempfile::tempdir().unwrap();
///
/// let store = AsyncStore::new(Store::open(dir.path())?);
/// // Or, with all else the same: AsyncStore::connect("127.0.0.1:6648").await?
///
/// store.put("order/17", "paid").await?;
/// store.split(0).await?;
/// let orders: Vec<_> = store.scan("order/".."order0").try_collect().await?;
/// assert_eq!(orders[0].value, b"paid");
/// store.close().await
/// # }
/// ```
///
/// No call blocks the thread that polls it, and a waiting write takes no thread. Storage calls run
/// in the runtime's blocking pool: one thread for each shard that is committing, one visit for
/// each batch of reads that the cache cannot answer, and one thread for each wait on a job.
///
/// # Cancellation
///
/// A call does nothing until it is first polled. After that, dropping its future stops only the wait:
/// a write or an admin call may still take effect, whole, and a job goes on. Of a bulk
/// [write](Self::write), some may be done. Dropping the `next()` of a stream loses no item.
#[derive(Clone)]
pub struct AsyncStore(pub(crate) Backend);

#[derive(Clone)]
pub(crate) enum Backend {
    Embedded(Arc<Embedded>),
    #[cfg(feature = "cluster")]
    Remote(Arc<crate::cluster::Client>),
}

/// Makes one call, which has the same name and types on both backends.
macro_rules! either {
    ($store:expr, $backend:ident => $call:expr) => {
        match &$store.0 {
            $crate::async_store::Backend::Embedded($backend) => $call,
            #[cfg(feature = "cluster")]
            $crate::async_store::Backend::Remote($backend) => $call,
        }
    };
}
use either;

impl AsyncStore {
    /// Wraps `store`, with room for 64 MiB of waiting writes. Other clones of `store` work as before.
    pub fn new(store: Store) -> Self {
        Self::with_queue_bytes(store, QUEUE_BYTES_DEFAULT)
    }

    /// Like [`Self::new`]. While `bytes` of its writes are waiting, more fail as
    /// [`Busy`](crate::ErrorKind::Busy). A write that is larger than that needs the whole queue.
    pub fn with_queue_bytes(store: Store, bytes: usize) -> Self {
        Self(Backend::Embedded(Arc::new(Embedded::new(store, bytes))))
    }

    /// The store itself, if it is in this process. Its calls block.
    pub fn embedded(&self) -> Option<&Store> {
        match &self.0 {
            Backend::Embedded(embedded) => Some(&embedded.store),
            #[cfg(feature = "cluster")]
            Backend::Remote(_) => None,
        }
    }

    /// [Closes](Store::close) an embedded store; a server's stays open. Dropping the last handle
    /// would close it too, but would block that thread.
    pub async fn close(self) -> Result<()> {
        match self.embedded().cloned() {
            Some(store) => embedded::blocking(move || store.close()).await,
            None => Ok(()),
        }
    }
}

impl fmt::Debug for AsyncStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        either!(self, backend => f.debug_tuple("AsyncStore").field(backend).finish())
    }
}
