//! Replacing a database whose flush or compaction has failed.
//!
//! RocksDB resumes by itself only after `ENOSPC`. After any other I/O error, such as `EIO`, `EDQUOT` or
//! `EMFILE`, it refuses writes until it is opened again. Readers may still use the failed instance, so
//! the new one is a hard-linked checkpoint in the next generation's directory, brought up to date from
//! the log. One save of the catalog commits it.

use std::fs;
use std::sync::Arc;

use shardsplit_split::{At, Site, Source};
use shardsplit_storage::{Db, Role};
use shardsplit_wal::sync_dir;

use crate::catalog::ShardRecord;
use crate::core::Core;
use crate::dispatch::Dispatcher;
use crate::shard::Shard;
use crate::{Job, Result};

/// A reopen replays the unflushed log, so a disk that keeps failing gets one in this many upkeep intervals.
pub(crate) const UPKEEP_INTERVALS_PER_ATTEMPT: u32 = 5;

/// Reopens the failed databases of a standalone store, except those that a job holds.
pub(crate) fn reopen_failed_databases(dispatcher: &Dispatcher) -> Result<()> {
    let core = &*dispatcher.core;
    let layout = core.layout.load_full();
    let failed: Vec<_> = layout.shards.iter().filter(|shard| shard.db.needs_reopen()).collect();
    if failed.is_empty() {
        return Ok(());
    }
    // No job may start on a shard that is being replaced, and no backup may be copying it.
    let (Some(_starting), Some(_trimming)) = (dispatcher.starting.try_lock(), core.trimming.try_lock())
    else {
        return Ok(());
    };
    let (jobs, layout) = (dispatcher.splitter.jobs(), core.layout.load_full());
    let is_replaceable = |shard: &&Arc<Shard>| {
        let is_in = |job: &Job| job.parents().iter().chain(job.children()).any(|part| *part == shard.part());
        !core.commons.is_replicated() && !jobs.iter().any(is_in) && layout.shard(shard.origin.id).is_ok()
    };
    let reopen = |shard: &Arc<Shard>| {
        shard.hold();
        reopen_database(core, shard).inspect_err(|_| shard.release())
    };
    failed.into_iter().filter(is_replaceable).map(reopen).fold(Ok(()), Result::and)
}

/// `old` is held, so its log does not grow.
fn reopen_database(core: &Core, old: &Arc<Shard>) -> Result<()> {
    let (site, id, cleanup) = (&core.site, old.origin.id, old.cleanup());
    old.origin.log.resume()?;
    // After a failed save the catalog on disk may name a later generation, so none is overwritten.
    let catalog = core.catalog.read()?;
    let mut record: ShardRecord = catalog
        .shards
        .iter()
        .find(|listed| listed.id == id)
        .expect("the catalog lists every shard in the layout")
        .clone();
    while record.db_path(site).try_exists().at(&site.databases())? {
        record.generation += 1;
    }
    let (staged, path) = (site.scratch().join(format!("reopen-{id}")), record.db_path(site));
    let open = || -> Result<Arc<Shard>> {
        fs::create_dir_all(site.scratch()).at(&site.scratch())?;
        Site::remove(&staged)?;
        old.db.checkpoint_flushed(&staged)?;
        fs::rename(&staged, &path).and_then(|()| sync_dir(&site.databases())).at(&path)?;
        let db = match cleanup.is_some_and(|cleanup| cleanup.sharers > 1) {
            true => site.engine.open_linked(&path, old.hashes, Role::Serving),
            false => site.engine.open(&path, old.hashes, Role::Held),
        }?;
        let new = old.with_reopened_db(db, cleanup);
        // The next commit applies any later entry, so the feed does not get ahead of reads.
        new.replay_below(old.origin.log.committed()).map(|()| new)
    };
    let new = open().inspect_err(|_| drop(Site::remove(&path)))?;
    core.catalog.edit(|catalog| {
        for listed in catalog.shards.iter_mut().filter(|listed| listed.id == id) {
            (listed.generation, listed.cleanup) = (record.generation, cleanup);
        }
    })?;
    Db::disown_cache([&*old.db].into_iter(), [&*new.db].into_iter());
    core.reroute(std::slice::from_ref(old), &[new].into(), |_| {});
    core.parents.lock().push((id, old.db.clone(), true));
    core.commons.announce_layout();
    tracing::info!(shard = id, "reopened a database after an I/O error");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::{Manner, Order};
    use crate::{HashRange, Store};

    #[test]
    fn job_ordered_before_a_reopen_copies_the_reopened_database() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        store.put("before", "").unwrap();
        let old = store.core().layout.load().shards[0].clone();
        old.hold();
        reopen_database(store.core(), &old).unwrap();
        store.put("after", "").unwrap();

        let children = HashRange::ALL.divide(2).collect();
        let order = Order { parents: vec![old], children, manner: Manner::default() };
        store.dispatcher().start(order).unwrap().wait().unwrap();
        assert_eq!(store.scan(..).count(), 2);
    }
}
