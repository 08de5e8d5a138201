//! Large log entries that several feeds are reading.
//!
//! A feed keeps its current entry in memory until its consumer has taken the last event. With a copy
//! each, memory would follow the number of slow watchers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use shardsplit_split::decode_batch;
use shardsplit_storage::Effect;
use shardsplit_wal::{Record, Wal};

use crate::Result;

/// A smaller entry takes less than a watcher's other buffers.
const SHARED_PAYLOAD_BYTES_MIN: usize = 32 << 10;

pub(super) type SharedEffects = Arc<Vec<Effect>>;

/// The committed entries of one log that some feed holds, by offset.
#[derive(Default)]
pub(crate) struct EntryCache(Mutex<Vec<(u64, Weak<Vec<Effect>>)>>);

impl EntryCache {
    /// The effects of `record`, which is committed in `log`.
    pub(super) fn get_or_decode(&self, record: Record, log: &Wal) -> Result<SharedEffects> {
        let (offset, is_large) = (record.offset, record.payload.len() >= SHARED_PAYLOAD_BYTES_MIN);
        let decode = || decode_batch(record, log).map(|batch| Arc::new(batch.effects));
        if !is_large {
            return decode();
        }
        // The lock is held while decoding, since one commit wakes all watchers at once.
        let mut entries = self.0.lock();
        entries.retain(|(_, effects)| effects.strong_count() > 0);
        let mut cached = entries.iter().filter(|(cached_offset, _)| *cached_offset == offset);
        match cached.find_map(|(_, effects)| effects.upgrade()) {
            Some(effects) => Ok(effects),
            None => decode().inspect(|effects| entries.push((offset, Arc::downgrade(effects)))),
        }
    }
}
