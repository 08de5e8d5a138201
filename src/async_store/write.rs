//! Writes.

use shardsplit_storage::pack;

use super::request::WhenFull;
use super::{AsyncStore, either};
use crate::shard::Operation;
use crate::store::write::{all_or_conflict, version, was_deleted};
use crate::{AsKey, Condition, HashRange, KeyRange, Outcome, Result, Write};

/// # Writes
///
/// Each does what the [`Store`](crate::Store)'s method of the same name does, and fails as
/// [`Busy`](crate::ErrorKind::Busy), with nothing changed, if the queue is full. Writes that are
/// awaited together are committed together, in no promised order.
impl AsyncStore {
    /// Stores `value` under `key`, and returns the record's new version.
    pub async fn put(&self, key: impl AsKey, value: impl AsRef<[u8]>) -> Result<u64> {
        version(self.commit(Operation::single(Write::put(key, value))?).await?)
    }

    /// Like [`Self::put`], but fails as [`Conflict`](crate::ErrorKind::Conflict) unless `condition` holds.
    pub async fn put_if(
        &self,
        key: impl AsKey,
        value: impl AsRef<[u8]>,
        condition: Condition,
    ) -> Result<u64> {
        version(self.commit(Operation::single(Write::put(key, value).only_if(condition))?).await?)
    }

    /// Removes the record under `key`, and returns whether there was one.
    pub async fn delete(&self, key: impl AsKey) -> Result<bool> {
        was_deleted(self.commit(Operation::single(Write::delete(key))?).await?)
    }

    /// Like [`Self::delete`], but fails as [`Conflict`](crate::ErrorKind::Conflict) unless `condition` holds.
    pub async fn delete_if(&self, key: impl AsKey, condition: Condition) -> Result<bool> {
        was_deleted(self.commit(Operation::single(Write::delete(key).only_if(condition))?).await?)
    }

    /// Removes the records whose keys are in `keys`, under every partition key.
    pub async fn delete_range(&self, keys: impl Into<KeyRange>) -> Result<()> {
        self.commit(Operation::delete_range(keys.into(), HashRange::ALL)?).await.map(drop)
    }

    /// Does many writes, each on its own condition. They go in rounds of 4 MiB; once the first is
    /// taken, the others wait for room.
    pub async fn write(&self, writes: impl IntoIterator<Item = Write>) -> Result<Vec<Outcome>> {
        self.write_rounds(pack(writes), WhenFull::Refuse).await
    }

    /// Like [`Self::write`], but waits for room in the queue. This suits a loader that makes one call
    /// at a time; callers without number should take `Busy`, and shed load.
    pub async fn write_when_free(&self, writes: impl IntoIterator<Item = Write>) -> Result<Vec<Outcome>> {
        self.write_rounds(pack(writes), WhenFull::Wait).await
    }

    /// Does all of `writes` or none. They must share one partition key.
    pub async fn write_atomic(&self, writes: impl IntoIterator<Item = Write>) -> Result<Vec<Outcome>> {
        all_or_conflict(self.commit(Operation::atomic(writes)?).await?)
    }

    async fn write_rounds(&self, writes: Vec<Write>, mut when_full: WhenFull) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for round in Operation::rounds(writes)? {
            outcomes.extend(either!(self, backend => backend.write(round, when_full).await)?);
            when_full = WhenFull::Wait;
        }
        Ok(outcomes)
    }

    async fn commit(&self, operation: Operation) -> Result<Vec<Outcome>> {
        either!(self, backend => backend.write(operation, WhenFull::Refuse).await)
    }
}
