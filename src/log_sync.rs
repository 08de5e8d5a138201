//! The background sync of the logs. It has a thread of its own, so that no flush, deletion or trim
//! widens the window in which a power cut loses buffered writes.

use std::time::Duration;

use shardsplit_wal::Wal;

use crate::core::Core;
use crate::{Tuning, parallel};

/// The window that [`Durability::Buffered`](crate::Durability::Buffered) documents.
const SYNC_INTERVAL_MAX: Duration = Duration::from_secs(1);

pub(crate) fn get_interval(tuning: &Tuning) -> Duration {
    tuning.upkeep_interval.min(SYNC_INTERVAL_MAX)
}

/// Makes buffered writes durable, and resumes the logs that an I/O error has stopped. On a cluster's
/// node, where Raft syncs and resumes the logs, it saves their commit offsets instead.
pub(crate) fn sync_logs(core: &Core) {
    // The layout is not kept, since it would keep retired databases open.
    let logs: Vec<_> = core.layout.load().shards.iter().map(|shard| shard.origin.log.clone()).collect();
    let report = |result: shardsplit_wal::Result<()>| {
        if let Err(error) = result {
            tracing::warn!(%error, "cannot sync a log");
        }
    };
    if core.commons.is_replicated() {
        return logs.iter().filter(|log| !log.is_stopped()).map(Wal::save_commit).for_each(report);
    }
    let is_due = |log: &Wal| log.is_stopped() || log.synced() < log.committed();
    let due: Vec<_> = logs.into_iter().filter(is_due).collect();
    parallel::for_each(due.iter(), |log| report(log.resume().and_then(|()| log.sync(log.committed()))));
}
