//! Keeps an import from replacing records, such as those of another column family with the same keys.
//!
//! A put of the value that a record already has is allowed, so an interrupted import can be rerun.

use std::borrow::Cow;

use bytes::Bytes;

use crate::{Error, ErrorKind, Key, Record, Result, Store, Write};

/// Bounds the memory for the existing values.
const KEYS_PER_READ: usize = 1024;

/// An unconditional put of an import.
struct Put<'a> {
    key: Cow<'a, [u8]>,
    partition_key: Option<Cow<'a, [u8]>>,
    value: Bytes,
}

impl Put<'_> {
    fn key(&self) -> Key<'_> {
        Key { key: &self.key, partition_key: self.partition_key.as_deref() }
    }
}

fn decode_puts(writes: &[Write]) -> Vec<Put<'_>> {
    let unconditional_writes = writes.iter().filter(|write| write.condition().is_none());
    let puts = unconditional_writes.filter_map(|write| {
        let (key, partition_key) = write.stored_key().decode()?;
        Some(Put { key, partition_key, value: write.value()? })
    });
    puts.collect()
}

fn compare_values(puts: &[Put], records: &[Option<Record>]) -> Result<()> {
    for (put, record) in puts.iter().zip(records) {
        if record.as_ref().is_some_and(|record| record.value != put.value) {
            let message = format!(
                "the store already has the key \"{}\" with a different value; keep both with --key-prefix, \
                 or replace it with --overwrite (`overwrite` in the library)",
                put.key.escape_ascii()
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
    }
    Ok(())
}

impl Store {
    /// Refuses `writes` if an unconditional put among them would change the value of a record.
    pub(super) fn check_no_overwrite(&self, writes: &[Write]) -> Result<()> {
        for puts in decode_puts(writes).chunks(KEYS_PER_READ) {
            compare_values(puts, &self.multi_get(puts.iter().map(Put::key))?)?;
        }
        Ok(())
    }
}

#[cfg(feature = "async")]
impl crate::AsyncStore {
    /// [Refuses](ErrorKind::Refused) `writes` if an unconditional put among them would change the value
    /// of a record. It stores nothing: call it on the [batches](crate::RocksDbSource::batches) of an import.
    pub async fn check_no_overwrite(&self, writes: &[Write]) -> Result<()> {
        for puts in decode_puts(writes).chunks(KEYS_PER_READ) {
            let keys: Vec<_> = puts.iter().map(Put::key).collect();
            compare_values(puts, &self.multi_get(keys).await?)?;
        }
        Ok(())
    }
}
