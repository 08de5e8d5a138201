//! Writes.

use shardsplit_storage::{Receipt, pack};

use crate::shard::{Operation, Papers, Ticket};
use crate::{AsKey, Condition, Error, ErrorKind, HashRange, KeyRange, Outcome, Result, Store, Write};

/// # Writes
///
/// A write that returns `Ok` is as durable as the store's [`Durability`](crate::Durability) says,
/// and every later read sees it. One that fails as [`Io`](ErrorKind::Io) may or may not have been
/// stored. No write fails because of a split.
impl Store {
    /// Stores `value` under `key`, and returns the record's new version.
    pub fn put(&self, key: impl AsKey, value: impl AsRef<[u8]>) -> Result<u64> {
        version(self.commit(Operation::single(Write::put(key, value))?)?)
    }

    /// Like [`Self::put`], but fails as [`Conflict`](ErrorKind::Conflict) unless `condition` holds.
    pub fn put_if(&self, key: impl AsKey, value: impl AsRef<[u8]>, condition: Condition) -> Result<u64> {
        version(self.commit(Operation::single(Write::put(key, value).only_if(condition))?)?)
    }

    /// Removes the record under `key`, and returns whether there was one.
    pub fn delete(&self, key: impl AsKey) -> Result<bool> {
        was_deleted(self.commit(Operation::single(Write::delete(key))?)?)
    }

    /// Like [`Self::delete`], but fails as [`Conflict`](ErrorKind::Conflict) unless `condition` holds.
    pub fn delete_if(&self, key: impl AsKey, condition: Condition) -> Result<bool> {
        was_deleted(self.commit(Operation::single(Write::delete(key).only_if(condition))?)?)
    }

    /// Removes the records whose keys are in `keys`, under every partition key. It is atomic on each
    /// shard, not across them. A range that ends before it starts is refused.
    pub fn delete_range(&self, keys: impl Into<KeyRange>) -> Result<()> {
        self.commit(Operation::delete_range(keys.into(), HashRange::ALL)?).map(drop)
    }

    /// Does many writes, each on its own condition, far faster than one by one. Writes to one record
    /// keep their order. If one is past a limit, none is done; after any other error, some may be.
    pub fn write(&self, writes: impl IntoIterator<Item = Write>) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for round in Operation::rounds(pack(writes))? {
            outcomes.extend(self.commit(round)?);
        }
        Ok(outcomes)
    }

    /// Does all of `writes` or none, and no scan or snapshot sees some without the others. They must
    /// share one partition key. If a condition fails, so does the call, as [`Conflict`](ErrorKind::Conflict).
    pub fn write_atomic(&self, writes: impl IntoIterator<Item = Write>) -> Result<Vec<Outcome>> {
        all_or_conflict(self.commit(Operation::atomic(writes)?)?)
    }

    fn commit(&self, operation: Operation) -> Result<Vec<Outcome>> {
        self.core().check_room(&operation)?;
        let ticket = Ticket::submit(self.core().layout.load().shards()?, operation, &Papers::default());
        ticket.wait().map(outcomes)
    }
}

pub(crate) fn outcomes(receipts: Vec<Receipt>) -> Vec<Outcome> {
    receipts.into_iter().map(|(outcome, _)| outcome).collect()
}

/// The result of a single put.
pub(crate) fn version(outcomes: Vec<Outcome>) -> Result<u64> {
    match outcomes[0] {
        Outcome::Stored(version) => Ok(version),
        Outcome::Conflict(current) => Err(conflict("the record", current)),
        other => Err(Error::new(ErrorKind::Io, format_args!("a put was answered with {other:?}"))),
    }
}

/// The result of a single delete.
pub(crate) fn was_deleted(outcomes: Vec<Outcome>) -> Result<bool> {
    match outcomes[0] {
        Outcome::Conflict(current) => Err(conflict("the record", current)),
        outcome => Ok(outcome == Outcome::Deleted),
    }
}

/// The result of an atomic batch.
pub(crate) fn all_or_conflict(outcomes: Vec<Outcome>) -> Result<Vec<Outcome>> {
    match outcomes.last() {
        Some(&Outcome::Conflict(current)) => {
            Err(conflict(&format!("the record of write {}", outcomes.len() - 1), current))
        }
        _ => Ok(outcomes),
    }
}

fn conflict(record: &str, current: Option<u64>) -> Error {
    let state = current.map_or("does not exist".into(), |version| format!("has version {version}"));
    Error::new(ErrorKind::Conflict, format_args!("the condition failed: {record} {state}"))
}
