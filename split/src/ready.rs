//! All that can be done before the fence, so that the fence need not.

use std::sync::Arc;

use shardsplit_storage::{Db, Digest};

use crate::crew::Shift;
use crate::error::{Error, ErrorKind, Result};
use crate::failpoint::Failpoint;
use crate::host::Heir;
use crate::record::Strategy;
use crate::staging;
use crate::transfer::Transfer;

/// Well below the 20 files in level 0 at which RocksDB starts to slow writes.
const OVERLAPPING_TABLES_MAX: u64 = 12;

impl Transfer<'_> {
    /// Compares the sources and the targets at one offset, and returns how many records they hold.
    pub fn verify(&mut self) -> Result<u64> {
        let mut views: Vec<_> = self.assignment.sources.iter().map(|source| source.db().view()).collect();
        let offsets = self.offsets_of(&views);
        self.tail_to(&offsets)?;
        views.extend(self.targets.iter().map(Db::view));
        let digests = self.alongside(views.into_iter().map(staging::digest))?;
        let (sources, targets) = digests.split_at(offsets.len());
        let [before, after] = [sources, targets].map(|digests| digests.iter().copied().sum::<Digest>());
        if before != after {
            let (before, after) = (before.records, after.records);
            let message =
                format!("the children's digest differs from the parent's ({after} and {before} records)");
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        Ok(before.records)
    }

    /// Leaves the children durable, quick to read, and with logs.
    pub fn make_ready(&mut self) -> Result<Vec<Heir>> {
        // Linked children have the parent's levels, and its very blocks in the caches.
        if self.job.strategy() == Strategy::Copy {
            self.alongside(self.targets.clone().into_iter().map(thin_out))?;
            if self.is_in_use() {
                self.warm()?;
            }
        }

        self.record_progress()?;
        let site = &self.context.site;
        // A busy child would otherwise stop to grow its log a dozen times in its first seconds.
        let room = self.tailed_bytes * 8 / self.targets.len() as u64;
        let heirs = self.assignment.record.targets.iter().zip(&self.targets).map(|(target, db)| {
            Ok(Heir { id: target.id, db: db.clone(), log: site.create_log(target.id, room)? })
        });
        let heirs = heirs.collect::<Result<_>>()?;
        if self.context.host.is_replicated() {
            self.assignment.record.has_logs = true;
            self.context.host.save_job(&self.assignment.record)?;
        }
        self.reach(Failpoint::Ready).map(|()| heirs)
    }
}

/// A task that lets RocksDB merge a crowded level 0, where each record of progress left a file.
/// Unlike a compaction of the whole range, that leaves the copied tables alone where it can.
fn thin_out(target: Arc<Db>) -> impl FnOnce(&Shift) -> Result<()> {
    move |shift| {
        let crowded = || target.overlapping_tables().map(|tables| tables > OVERLAPPING_TABLES_MAX);
        if !crowded()? {
            return Ok(());
        }
        target.start_serving()?;
        // Not on an idle thread: these calls take a lock that the tail needs.
        shift.wait_while(|| Ok(crowded()? && target.is_compacting()?))
    }
}
