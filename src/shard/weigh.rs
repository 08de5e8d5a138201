//! Where in its hashes a shard's bytes and requests lie.

use shardsplit_split::decode_batch;
use shardsplit_storage::{Change, Size};

use super::Shard;
use crate::Result;
use crate::weights::{Tally, Weights};

/// How much of the log's end stands for the recent writes.
const RECENT_LOG_BYTES: u64 = 4 << 20;

impl Shard {
    /// Its live records, by a sample taken at `probes` places.
    pub fn weigh_records(&self, probes: u64) -> Result<(Size, Weights)> {
        // A survey finds its way by the tables.
        if self.db.memtable_bytes()? > (self.db.bytes()? / 16).max(1 << 20) {
            self.flush()?;
        }
        let mut tally = Tally::default();
        let size = self.db.survey(probes, |key, bytes| tally.add(key.hash(), bytes, || key.routed_by()))?;
        Ok((size, tally.finish()))
    }

    /// Its latest requests. In a process that has served none, the last writes in its log stand in.
    pub fn weigh_requests(&self) -> Result<Weights> {
        let (served, log) = (self.traffic.weights(), &self.origin.log);
        if served.hashes() > 0 {
            return Ok(served);
        }
        let (anchor, end) = (log.anchor(), log.committed());
        let mut entries = 1;
        while entries < end - anchor.offset().min(end) && log.bytes_from(end - entries) < RECENT_LOG_BYTES {
            entries *= 2;
        }
        let (mut reader, mut tally) =
            (log.read_from(end.saturating_sub(entries).max(anchor.offset())), Tally::default());
        while let Some(record) = reader.next_below(end)? {
            for effect in decode_batch(record, log)?.effects {
                if let Change::Put(key, ..) | Change::Delete(key) = effect.change() {
                    tally.add(key.hash(), 1.0, || key.routed_by());
                }
            }
        }
        Ok(tally.finish())
    }
}
