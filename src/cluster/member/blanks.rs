//! Giving a replica up.
//!
//! A node has a *blank* for each shard that it does not hold. That has no records, relays its writes,
//! and is what a snapshot fills. Of a replica that it replaces, the log stays as a *remnant* for the
//! feed, and the database as a *spare* until the table allows its deletion.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use prost::Message;
use shardsplit_split::{At, Failpoint, Site, check_descriptors};
use shardsplit_storage::{DESCRIPTORS_PER_SHARD, Db, Role};
use shardsplit_wal::{Wal, sync_dir};

use super::Cluster;
use crate::catalog::{Catalog, ShardRecord};
use crate::cluster::peer::snapshot;
use crate::cluster::wire::peer::amendment::{Change, Reclaimed};
use crate::core::Core;
use crate::layout::{Origin, shares};
use crate::shard::Shard;
use crate::{HashRange, Result, parallel};

/// Left for connections and flushes.
const RESERVED_DESCRIPTORS: u64 = 16;

pub fn is_used(shard: &Shard) -> bool {
    !shard.db.is_blank() || shard.origin.log.end() > 0
}

/// Puts blank replicas of `listed` in the place of the `old` shards, which have the same hashes and
/// no groups. One save of the catalog does that, and `also`.
pub fn replace_with_blanks(
    core: &Core,
    old: &[Arc<Shard>],
    listed: &[ShardRecord],
    must_keep: impl Fn(HashRange) -> bool,
    also: impl FnOnce(&mut Catalog),
) -> Result<()> {
    let (site, _trimming, catalog) = (&core.site, core.trimming.lock(), core.catalog.read()?);
    let first =
        catalog.shards.iter().position(|shard| shard.id == old[0].origin.id).expect("no job has them");
    let former: Vec<_> = old.iter().zip(&catalog.shards[first..]).collect();
    let (records, blanks): (Vec<_>, Vec<_>) = parallel::map(listed, |listed| {
        let namesake = former.iter().find(|(shard, _)| shard.origin.id == listed.id);
        let generation = namesake.map_or(1, |(_, former)| former.generation.wrapping_add(1).max(1));
        let mut record = ShardRecord { generation, ..listed.clone() };
        let log = new_log(site, &mut record, namesake.copied())?;
        // An earlier try may have left one.
        Site::remove(&record.db_path(site))?;
        let db = site.engine.create(&record.db_path(site), record.hashes, Role::Serving)?;
        db.mark_blank();
        Ok((record.clone(), Shard::held(record, log, db, core.commons.clone(), old[0].lock.clone())))
    })?
    .into_iter()
    .unzip();
    sync_dir(&site.databases()).at(&site.databases())?;

    let is_spare = |shard: &Shard| !shard.db.is_blank() && must_keep(shard.hashes);
    let has_events = |shard: &Shard| shard.origin.log.committed() > shard.origin.log.start();
    let remnants: Vec<_> = former
        .iter()
        .filter(|(shard, _)| has_events(shard))
        .map(|(shard, record)| {
            (
                ShardRecord { end: Some(shard.origin.log.committed()), ..(*record).clone() },
                shard.origin.log.clone(),
            )
        })
        .collect();
    let spares: Vec<_> =
        former.iter().filter(|(shard, _)| is_spare(shard)).map(|(_, record)| (*record).clone()).collect();
    core.catalog.edit(|catalog| {
        catalog.shards.splice(first..first + old.len(), records);
        catalog.remnants.extend(remnants.iter().map(|(record, _)| record.clone()));
        catalog.spares.extend_from_slice(&spares);
        also(catalog);
    })?;
    site.failpoints.pass(Failpoint::ReplicaGivenUp);

    let remnants: Vec<_> = remnants.into_iter().map(|(record, log)| Origin::remnant(record, log)).collect();
    Db::disown_cache(old.iter().map(|shard| &*shard.db), blanks.iter().map(|shard| &*shard.db));
    core.reroute(old, &blanks[..].into(), |layout| layout.remnants.extend_from_slice(&remnants));
    for shard in old {
        shard.origin.dropped.store(true, SeqCst);
        let is_spare = spares.iter().any(|spare| spare.id == shard.origin.id);
        core.parents.lock().push((shard.origin.id, shard.db.clone(), !is_spare));
    }
    core.commons.announce_layout();
    let is_reused = |log: &Wal| blanks.iter().any(|blank| blank.origin.log.dir() == log.dir());
    let mut unused = old.iter().filter(|shard| !has_events(shard) && !is_reused(&shard.origin.log));
    unused.try_for_each(|shard| Site::remove(shard.origin.log.dir()))?;
    core.share_budgets()
}

/// If the node has been in the shard's group, the new log has what it must still know to vote there.
fn new_log(
    site: &Site,
    record: &mut ShardRecord,
    namesake: Option<(&Arc<Shard>, &ShardRecord)>,
) -> Result<Wal> {
    let Some((old, former)) = namesake else { return site.create_log(record.id, 0) };
    let is_empty = old.origin.log.end() == 0;
    record.log_generation = former.log_generation + u64::from(!is_empty);
    if is_empty {
        return Ok(old.origin.log.clone());
    }
    Site::remove(&record.log_path(site))?;
    let log = Wal::create(record.log_path(site), *site.log_options.lock())?;
    log.save_owner_state(&old.replica()?.open_log(old)?.state_once_forgotten().encode_to_vec())?;
    Ok(log)
}

impl Cluster {
    /// Replaces `old`, if `is_due` still holds once their groups have stopped.
    pub(super) fn give_up(
        &self,
        old: &[Arc<Shard>],
        listed: &[ShardRecord],
        is_due: impl Fn() -> bool,
    ) -> Result<()> {
        if !is_due() {
            return Ok(());
        }
        // Running out of descriptors midway would stop the node's other replicas too.
        check_descriptors((listed.len() * DESCRIPTORS_PER_SHARD) as u64 + RESERVED_DESCRIPTORS, "the node")?;
        self.without_groups(&old.iter().map(|shard| shard.origin.id).collect::<Vec<_>>(), || {
            let must_keep = |hashes| self.table().atlas.must_keep(self.id, hashes);
            if is_due() { replace_with_blanks(&self.core, old, listed, must_keep, |_| {}) } else { Ok(()) }
        })
    }

    /// Deletes what the table allows, and has the table say so.
    pub(super) fn reclaim(self: &Arc<Self>) -> Result<()> {
        let (core, table) = (&self.core, self.table());
        let is_free = |spare: &ShardRecord| !table.atlas.must_keep(self.id, spare.hashes);
        if core.catalog.read()?.spares.iter().any(is_free) {
            let freed: Vec<_> = core
                .catalog
                .edit(|catalog| catalog.spares.extract_if(.., |spare| is_free(spare)).collect())?;
            for path in freed.iter().map(|spare| spare.db_path(&core.site)) {
                let is_open = core
                    .parents
                    .lock()
                    .iter_mut()
                    .find(|(_, db, _)| db.path() == path)
                    .map(|(.., is_free)| *is_free = true);
                core.doomed.lock().extend(is_open.is_none().then_some(path));
            }
        }
        snapshot::sweep_incoming(&core.site, |shard| {
            table.atlas.plot(shard).is_some_and(|plot| table.atlas.involves(self.id, plot.hashes))
        })?;

        let retired = table.atlas.host(self.id).into_iter().flat_map(|host| &host.retired);
        for &retired in retired.filter(|retired| retired.is_safe) {
            if shares(core.layout.load().shards()?, retired.hashes).all(|(shard, _)| !is_used(shard)) {
                core.delete_parents()?;
                let (cluster, change) =
                    (self.clone(), Change::Reclaimed(Reclaimed { node: self.id, retired }));
                self.spawn(async move { _ = cluster.request(change).await });
            }
        }
        Ok(())
    }
}
