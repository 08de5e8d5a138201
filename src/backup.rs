//! Backups, and restoring from them. A backup is itself a store.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use shardsplit_split::{At, Failpoint, Failpoints, Site};
use shardsplit_wal::sync_dir;

use crate::catalog::{Catalog, ShardRecord};
use crate::core::Core;
use crate::layout::{Layout, Origin};
use crate::lock::DirLock;
use crate::open::create_durably;
use crate::shard::Shard;
use crate::store::status::OfflineNode;
use crate::{Builder, Error, ErrorKind, HashRange, Result, ShardId, Store, parallel};

impl Store {
    /// Makes `dest`, which must be new or empty, a durable copy with every write that was
    /// acknowledged before this call. Reads, writes and jobs go on meanwhile.
    ///
    /// Each shard is copied at one instant, by hard links if `dest` is on the same file system. The
    /// copy has the feed and the pins, and no jobs. It opens like any store, and writing to either
    /// never changes the other; to keep it as it is, use [`Builder::restore`].
    pub fn backup(&self, dest: impl AsRef<Path>) -> Result<()> {
        let (core, dest) = (self.core(), dest.as_ref());
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = core.cluster() {
            let copy = || fill(dest, &core.site.failpoints, |dest| cluster.copy_shards(dest));
            // A shard may have been merged or moved between the copies of two nodes.
            return copy()
                .or_else(|error| if error.kind() == ErrorKind::Unavailable { copy() } else { Err(error) });
        }
        // A node that is not running is copied as it stands. That is the way back from a lost quorum.
        if let Some(node) = OfflineNode::inspect(core)?.filter(|node| !node.missing_shards.is_empty()) {
            return Err(refusal(
                self.dir(),
                &format!("is {node}; back up a running node, or one that has every shard"),
            ));
        }
        fill(dest, &core.site.failpoints, |dest| copy_shards(core, &[HashRange::ALL], &[], dest))
    }
}

/// Copies the shards and the histories that have some of `hashes`, but for those that are `copied`
/// already. Returns a catalog that lists them.
pub(crate) fn copy_shards(
    core: &Core,
    hashes: &[HashRange],
    copied: &[ShardId],
    dest: &Path,
) -> Result<Catalog> {
    // No log is trimmed, and no pin is set past what is copied.
    let _trimming = core.trimming.lock();
    let layout = core.layout.load_full();
    let is_wanted = |origin: &Origin| {
        !copied.contains(&origin.id) && hashes.iter().any(|range| range.overlaps(origin.hashes))
    };
    // First, so that no part of a shard's log is copied from beyond where its database is.
    let remnants = copy_remnants(&layout, hashes, dest)?;
    let shards: Vec<_> = layout.shards()?.iter().filter(|shard| is_wanted(&shard.origin)).collect();
    let shards = parallel::map(&shards, |shard| {
        let record = copy_shard(shard, dest)?;
        core.site.failpoints.reach(Failpoint::ShardBackedUp).map(|()| record)
    })?;
    let histories: Vec<_> = layout.histories.iter().filter(|history| is_wanted(history)).collect();
    let histories = parallel::map(&histories, |history| {
        let end = *history.end.wait();
        let record = ShardRecord { end: Some(end), ..history.to_record() };
        history.log.checkpoint(&record.log_path_in(dest), end.max(history.log.start()))?;
        Ok(record)
    })?;
    let (catalog, (jobs, spares)) = (Catalog::clone(&*core.catalog.read()?), Default::default());
    Ok(Catalog { shards, histories, jobs, remnants, spares, member: None, ..catalog })
}

pub(crate) fn create_folders(dest: &Path) -> Result<()> {
    Site::FOLDERS.into_iter().try_for_each(|folder| fs::create_dir_all(dest.join(folder)).at(dest))
}

impl Builder {
    /// Fills the store's directory, which must be new or empty, from `source`, and opens it.
    /// `source` is a backup or a closed store, and is left as it is.
    ///
    /// The new store takes the cursors from before the backup and refuses later ones. Its versions
    /// jump ahead, so that none which the original gave out is given again.
    pub fn restore(self, source: impl AsRef<Path>) -> Result<Store> {
        let (source, dest) = (source.as_ref(), self.dir.clone());
        self.check()?;
        refuse_if_unfinished(source)?;
        let no_backup = || refusal(source, "holds no backup");
        let load = || Catalog::load(source)?.filter(|catalog| !catalog.creating).ok_or_else(no_backup);
        if source.is_dir().then(load).ok_or_else(no_backup)??.member.is_some() {
            return Err(refusal(source, "is a node of a cluster; make a backup of it, and restore that"));
        }
        let _lock = DirLock::share(source)?;
        fill(&dest, &self.failpoints, |dest| {
            Site::FOLDERS
                .into_iter()
                .try_for_each(|folder| copy_tree(&source.join(folder), &dest.join(folder)))?;
            load()
        })?;
        Self { error_if_exists: false, ..self }.open().map_err(|error| {
            // Someone else may have opened it first, and written to it.
            if let Ok(_lock) = DirLock::acquire(&dest)
                && Catalog::load(&dest)
                    .is_ok_and(|catalog| catalog.is_some_and(|catalog| catalog.is_new_copy))
            {
                let _ = mark_unfinished(&dest).and_then(|()| discard(&dest));
            }
            Error::new(error.kind(), format_args!("the copy of {} does not open: {error}", source.display()))
        })
    }
}

/// Fails if `dir` holds a backup or a restore that never ended.
pub(crate) fn refuse_if_unfinished(dir: &Path) -> Result<()> {
    match marker(dir).exists() {
        true => Err(refusal(dir, "holds a backup or a restore that did not finish; run it again")),
        false => Ok(()),
    }
}

/// The database goes first, so that the log reaches at least as far as it.
fn copy_shard(shard: &Shard, dest: &Path) -> Result<ShardRecord> {
    if shard.db.is_blank() {
        return Err(shardsplit_storage::Error::Blank.into());
    }
    let cleanup = shard.checkpoint(&Site::db_path_in(dest, shard.origin.id))?;
    let end = shard.db.position().applied;
    // A power cut must not leave the original behind its backup.
    shard.origin.log.sync(end)?;
    shard.origin.log.commit(end);
    let record = ShardRecord { cleanup, ..shard.origin.to_record() };
    shard.origin.log.checkpoint(&record.log_path_in(dest), end)?;
    Ok(record)
}

fn copy_remnants(layout: &Layout, hashes: &[HashRange], dest: &Path) -> Result<Vec<ShardRecord>> {
    let mut records = Vec::new();
    for remnant in
        layout.remnants.iter().filter(|remnant| hashes.iter().any(|range| range.overlaps(remnant.hashes)))
    {
        let shard_end = layout.shard(remnant.id).map_or(u64::MAX, |shard| shard.origin.log.committed());
        let end = remnant.log.committed().min(shard_end);
        if end >= remnant.log.start() {
            let record = ShardRecord { end: Some(end), ..remnant.to_record() }.with_new_log();
            remnant.log.checkpoint(&record.log_path_in(dest), end)?;
            records.push(record);
        }
    }
    Ok(records)
}

/// Has `copy` put shards and logs in `dest`, and makes that a store with the catalog it returns.
/// Until all is durable a marker keeps anything from opening it. An error leaves no part of one.
fn fill(dest: &Path, failpoints: &Failpoints, copy: impl FnOnce(&Path) -> Result<Catalog>) -> Result<()> {
    let dest = &resolve(dest)?;
    let owned = |dir: &&Path| {
        Site::FOLDERS.iter().chain([&Site::SCRATCH]).any(|folder| dir.ends_with(folder))
            && dir.parent().is_some_and(|store| Catalog::path(store).exists())
    };
    if let Some(folder) = dest.ancestors().find(owned) {
        return Err(refusal(folder, "belongs to a store, which would delete the copy; choose another place"));
    }
    check_vacant(dest)?;
    create_durably(dest)?;
    let _lock = DirLock::acquire(dest)?;
    check_vacant(dest)?;
    let write = || {
        mark_unfinished(dest)?;
        clear(dest)?;
        create_folders(dest)?;
        let catalog = Catalog { is_new_copy: true, ..copy(dest)? };
        Site::FOLDERS.into_iter().try_for_each(|folder| sync_dir(&dest.join(folder)).at(dest))?;
        catalog.save(dest, failpoints)?;
        failpoints.reach(Failpoint::BackupFilled)
    };
    write().inspect_err(|_| drop(discard(dest)))?;
    fs::remove_file(marker(dest)).and_then(|()| sync_dir(dest)).at(dest)
}

/// `path` without links or dots, although its end may not exist yet.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf> {
    let path = &std::path::absolute(path).at(path)?;
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(_), Some((parent, name))) => Ok(resolve(parent)?.join(name)),
        (resolved, _) => resolved.at(path),
    }
}

/// What an earlier attempt left is ours to replace.
fn check_vacant(dest: &Path) -> Result<()> {
    if !dest.exists() || marker(dest).exists() {
        return Ok(());
    }
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| ["LOCK", "lost+found"].map(Some).contains(&entry.file_name().to_str()))
    };
    match dest.is_dir() && fs::read_dir(dest).at(dest)?.all(is_ours) {
        true => Ok(()),
        false => Err(refusal(dest, "is not an empty directory; choose a new one")),
    }
}

fn marker(dir: &Path) -> PathBuf {
    dir.join("UNFINISHED-COPY")
}

fn mark_unfinished(dest: &Path) -> Result<()> {
    File::create(marker(dest)).and_then(|_| sync_dir(dest)).at(dest)
}

fn clear(dest: &Path) -> Result<()> {
    for file in [Catalog::path(dest), Catalog::staged_path(dest)].iter().filter(|file| file.exists()) {
        fs::remove_file(file).at(file)?;
    }
    Site::FOLDERS.into_iter().try_for_each(|folder| Site::remove(&dest.join(folder)))
}

fn discard(dest: &Path) -> Result<()> {
    clear(dest)?;
    fs::remove_file(marker(dest)).at(dest)
}

/// Only table files are sure never to be written again, so only they are linked.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).at(to)?;
    for entry in fs::read_dir(from).at(from)? {
        let entry = entry.at(from)?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        let metadata = fs::metadata(&from).at(&from)?;
        if metadata.is_dir() {
            copy_tree(&from, &to)?;
        } else if from.extension().is_none_or(|extension| extension != "sst")
            || fs::hard_link(&from, &to).is_err()
        {
            let (mut original, mut copy) = (File::open(&from).at(&from)?, File::create_new(&to).at(&to)?);
            io::copy(&mut original, &mut copy).at(&to)?;
            // The feed's retention goes by this time.
            copy.set_modified(metadata.modified().at(&from)?).and_then(|()| copy.sync_all()).at(&to)?;
        }
    }
    sync_dir(to).at(to)
}

fn refusal(dir: &Path, why: &str) -> Error {
    Error::new(ErrorKind::Refused, format_args!("{} {why}", dir.display()))
}
