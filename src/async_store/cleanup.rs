//! The cleanup of linked children.

use std::time::Duration;

use futures_util::{Stream, stream};

use super::jobs::PATIENCE;
use super::request::{CleanupState, Steer};
use super::{AsyncStore, either};
use crate::{CleanupProgress, Error, Result};

impl AsyncStore {
    /// The background work that rids linked children of their siblings' records.
    pub fn cleanup(&self) -> AsyncCleanup<'_> {
        AsyncCleanup(self)
    }
}

/// A handle on a store's [`Cleanup`](crate::Cleanup).
#[derive(Clone, Copy, Debug)]
pub struct AsyncCleanup<'a>(&'a AsyncStore);

impl<'a> AsyncCleanup<'a> {
    /// Of all shards together, or `None` if all are clean.
    pub async fn progress(self) -> Result<Option<CleanupProgress>> {
        Ok(self.state(Duration::ZERO).await?.progress)
    }

    /// Why it is not getting on: it is paused, short of space, or has met a fault.
    pub async fn hindrance(self) -> Result<Option<Error>> {
        Ok(self.state(Duration::ZERO).await?.hindrance)
    }

    /// Its progress after each `interval`, or sooner, until every shard is clean or there is a hindrance.
    pub fn watch(self, interval: Duration) -> impl Stream<Item = Result<CleanupProgress>> + Unpin + 'a {
        Box::pin(stream::try_unfold((), move |()| async move {
            let CleanupState { progress, hindrance } = self.state(interval.min(PATIENCE)).await?;
            Ok(progress.filter(|_| hindrance.is_none()).map(|progress| (progress, ())))
        }))
    }

    /// Waits until every shard is clean, or fails with the [hindrance](Self::hindrance).
    pub async fn wait(self) -> Result<()> {
        while let CleanupState { progress: Some(_), hindrance } = self.state(PATIENCE).await? {
            hindrance.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Stops it until [`Self::resume`] or the next open, and waits for the table that it is at.
    pub async fn pause(self) -> Result<()> {
        self.steer(Steer::Pause).await
    }

    /// Makes it go on now.
    pub async fn resume(self) -> Result<()> {
        self.steer(Steer::Resume).await
    }

    /// Limits the table bytes that the present cleanups write in a second, or lifts the limit.
    pub async fn set_max_rate(self, bytes_per_second: Option<u64>) -> Result<()> {
        self.steer(Steer::MaxRate(bytes_per_second)).await
    }

    async fn state(self, patience: Duration) -> Result<CleanupState> {
        either!(self.0, backend => backend.watch_cleanup(patience).await)
    }

    async fn steer(self, steer: Steer) -> Result<()> {
        either!(self.0, backend => backend.steer_cleanup(steer).await)
    }
}
