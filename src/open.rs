//! Creating a store, and bringing one back from wherever its last run ended.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use shardsplit_split::{At, Settings, Site, Source, Splitter, check_descriptors};
use shardsplit_storage::{Config, DESCRIPTORS_PER_SHARD, Engine, Role};
use shardsplit_wal::{Wal, sync_dir};

use crate::catalog::{COMPRESSIONS, Catalog, CatalogFile, ShardRecord};
use crate::core::Core;
use crate::dispatch::Dispatcher;
use crate::layout::{Layout, Origin};
use crate::lock::DirLock;
use crate::shard::{Commons, Shard};
use crate::{Builder, Error, ErrorKind, HashRange, Result, Retention, ShardId, Store, parallel};

/// More than a compaction takes.
const ROOMY_BYTES: u64 = 1 << 30;

pub(crate) fn open(builder: Builder) -> Result<Store> {
    let dir = std::path::absolute(&builder.dir).at(&builder.dir)?;
    // Nothing is created in a directory that will be refused.
    let shards = find_catalog(&builder, &dir)?.map(|catalog| catalog.shards.len() as u64);
    let wanted_shards = shards.unwrap_or(builder.initial_shards as u64);
    check_descriptors(wanted_shards * DESCRIPTORS_PER_SHARD as u64, "the store")?;
    if shards.is_none() {
        create_durably(&dir)?;
    }
    let lock = Arc::new(DirLock::acquire(&dir)?);
    // A killed process may have renamed the catalog and not synced that.
    sync_dir(&dir).at(&dir)?;
    let stored = find_catalog(&builder, &dir)?;
    let mut wanted = stored.clone().unwrap_or_else(|| new_catalog(builder.initial_shards));
    if let Some(compression) = builder.compression {
        wanted.compression = COMPRESSIONS.iter().take_while(|listed| **listed != compression).count() as u32;
    }
    if let Some(retention) = builder.retention.or(stored.is_none().then(Retention::default)) {
        wanted.retention_ms = retention.age.as_millis().try_into().unwrap_or(u64::MAX);
        wanted.retention_bytes = retention.bytes;
    }
    wanted.policy = builder.policy.map(Into::into).or(wanted.policy);

    let is_member = wanted.member.is_some();
    if is_member && !cfg!(feature = "cluster") {
        let message = format!("{} is a node of a cluster, which takes the feature `cluster`", dir.display());
        return Err(Error::new(ErrorKind::Refused, message));
    }

    let tuning = builder.tuning;
    let compression = COMPRESSIONS[wanted.compression as usize];
    let site = Arc::new(Site {
        dir,
        engine: Engine::new(Config { compression, memtable_bytes: tuning.memtable_bytes, ..builder.engine })?,
        log_options: Mutex::new(shardsplit_wal::Options {
            segment_bytes_min: tuning.segment_bytes_min,
            segment_bytes_max: tuning.segment_bytes_max,
        }),
        failpoints: builder.failpoints.clone(),
    });
    let core = Arc::new(Core {
        store_id: if wanted.is_new_copy { fastrand::u64(..) } else { wanted.store_id }.into(),
        tuning,
        commons: Arc::new(Commons::new(builder.durability, builder.failpoints, is_member)),
        layout: Default::default(),
        catalog: CatalogFile::new(site.clone(), stored.unwrap_or_default(), lock.clone()),
        trimming: Mutex::default(),
        parents: Mutex::default(),
        doomed: Mutex::default(),
        fenced: Mutex::default(),
        #[cfg(feature = "cluster")]
        cluster: Default::default(),
        lock: Arc::downgrade(&lock),
        site: site.clone(),
    });
    core.catalog.update(|catalog| Ok(std::mem::replace(catalog, wanted)))?;
    core.share_budgets()?;
    open_shards(&core, &lock)?;

    let settings = Settings {
        workers: builder.copy_workers,
        chunk_bytes: tuning.chunk_bytes,
        record_interval: tuning.record_interval,
        pinned_log_bytes: tuning.pinned_log_bytes,
        brief_job_bytes: tuning.brief_job_bytes,
    };
    let splitter = Arc::new(Splitter::new(site, core.clone(), settings));
    recover_jobs(&core, &splitter)?;
    remove_orphans(&core)?;
    crate::epoch::enter(&core)?;
    // A node's jobs go on when its cluster says so.
    if builder.resume_jobs && !is_member {
        splitter.jobs().iter().for_each(|job| splitter.resume(job));
    }
    let has_cleanup = core.layout.load().shards.iter().any(|shard| shard.cleanup().is_some());
    Store::start(Dispatcher::new(core, splitter), has_cleanup && !builder.resume_jobs, builder.follow_policy)
}

/// The catalog of the store to open, or `None` if one is to be created.
fn find_catalog(builder: &Builder, dir: &Path) -> Result<Option<Catalog>> {
    let refuse = |why: &str| Err(Error::new(ErrorKind::Refused, format_args!("{} {why}", dir.display())));
    if dir.exists() && !dir.is_dir() {
        return refuse("is not a directory");
    }
    crate::backup::refuse_if_unfinished(dir)?;
    // Looked at first: a store that is being created gets its catalog before these.
    let [shards, logs, scratch, rocksdb] =
        ["shards", "logs", "scratch", "CURRENT"].map(|name| dir.join(name).exists());
    match Catalog::load(dir)? {
        Some(catalog) if !catalog.creating && builder.error_if_exists => refuse("already holds a store"),
        Some(catalog) if !catalog.creating => Ok(Some(catalog)),
        None if shards => Err(Error::damaged(&Catalog::path(dir), "it is missing")),
        None if rocksdb && crate::import::is_shard_directory(dir) => {
            refuse("holds one shard of a store; use the store's directory, which contains `shards`")
        }
        None if rocksdb => refuse("holds a plain RocksDB; import it into a store in another directory"),
        _ if !builder.create_if_missing => refuse("holds no store; create one first"),
        None if logs || scratch => {
            refuse("has a `logs` or `scratch` folder of its own; choose another directory")
        }
        _ => Ok(None),
    }
}

pub(crate) fn create_durably(dir: &Path) -> Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
    fs::create_dir_all(dir).at(dir)?;
    missing.into_iter().filter_map(Path::parent).try_for_each(|parent| sync_dir(parent).at(parent))
}

fn new_catalog(shards: usize) -> Catalog {
    let shard = |(hashes, id)| ShardRecord { id, hashes, ..ShardRecord::default() };
    Catalog {
        store_id: fastrand::u64(..),
        creating: true,
        next_shard: shards as ShardId,
        shards: HashRange::ALL.divide(shards as u32).zip(0..).map(shard).collect(),
        ..Catalog::default()
    }
}

/// Leaves every shard of the catalog in the layout, with its log applied up to any fence.
fn open_shards(core: &Core, lock: &Arc<DirLock>) -> Result<()> {
    let (site, catalog) = (&core.site, core.catalog.read()?);
    if catalog.creating {
        for dir in [site.databases(), site.logs()] {
            Site::remove(&dir)?;
            create_durably(&dir)?;
        }
    }
    // RocksDB would start a compaction that cannot fit, and fill the disk to find that out.
    let role = if site.free_bytes()? < ROOMY_BYTES { Role::Held } else { Role::Serving };
    let shards = parallel::map(&catalog.shards, |record| {
        let (path, hashes) = (record.db_path(site), record.hashes);
        let db = match record.cleanup {
            _ if catalog.creating => site.engine.create(&path, hashes, Role::Serving),
            Some(cleanup) if cleanup.sharers > 1 => site.engine.open_linked(&path, hashes, Role::Serving),
            _ => site.engine.open(&path, hashes, role),
        }?;
        let log = if catalog.creating { site.create_log(record.id, 0) } else { record.open_log(site) }?;
        let shard = Shard::held(record.clone(), log, db, core.commons.clone(), lock.clone());
        shard.replay()?;
        shard.release();
        Ok(shard)
    })?;
    let open_kept = |records, origin: fn(ShardRecord, Wal) -> Arc<Origin>| {
        parallel::map(records, |record: &ShardRecord| {
            let log = record.open_log(site)?;
            if Some(log.end()) < record.end {
                return Err(Error::damaged(log.dir(), "it has lost its last records"));
            }
            Ok(origin(record.clone(), log))
        })
    };
    let histories = open_kept(&catalog.histories, Origin::new)?;
    let remnants = open_kept(&catalog.remnants, Origin::remnant)?;
    core.layout.store(Arc::new(Layout { shards, histories, remnants }));
    if catalog.creating {
        sync_dir(&site.databases()).at(&site.databases())?;
    }
    core.catalog.edit(|catalog| {
        catalog.creating = false;
    })
}

fn recover_jobs(core: &Core, splitter: &Splitter) -> Result<()> {
    let (catalog, layout) = (core.catalog.read()?, core.layout.load_full());
    for job in &catalog.jobs {
        #[cfg(feature = "cluster")]
        if core.commons.is_replicated() {
            crate::cluster::replay_to_fence(&core.site, &layout, job)?;
        }
        let source = |source: &crate::Part| Ok(layout.shard(source.id)?.clone() as Arc<dyn Source>);
        splitter.recover(job.clone(), job.sources.iter().map(source).collect::<Result<_>>()?)?;
    }
    drop(layout);
    // Children that took over just now have their own logs to replay.
    for shard in &core.layout.load().shards {
        shard.replay()?;
        if !core.commons.is_replicated() && shard.is_fenced() {
            return Err(Error::damaged(&Catalog::path(&core.site.dir), "it is older than the logs"));
        }
    }
    splitter.tend();
    core.delete_parents()
}

/// Removes what a crash left of cancelled children, retired parents and trimmed histories.
fn remove_orphans(core: &Core) -> Result<()> {
    let (site, catalog) = (&core.site, core.catalog.read()?);
    let targets = catalog.jobs.iter().flat_map(|job| &job.targets).map(|target| target.id);
    let mut used: HashSet<_> = targets.flat_map(|id| [site.db_path(id), site.log_path(id)]).collect();
    used.extend(catalog.shards.iter().chain(&catalog.spares).map(|shard| shard.db_path(site)));
    let logs = catalog.shards.iter().chain(&catalog.histories).chain(&catalog.remnants);
    used.extend(logs.map(|origin| origin.log_path(site)));
    let found = [list_shards(&site.databases())?, list_shards(&site.logs())?].concat();
    // Ids are handed out before their files are made.
    if found.iter().any(|(id, _)| *id >= catalog.next_shard) {
        return Err(Error::damaged(&Catalog::path(&site.dir), "it is older than the shards"));
    }
    found.iter().filter(|(_, path)| !used.contains(path)).try_for_each(|(_, path)| Site::remove(path))?;
    let _ = fs::remove_file(Catalog::staged_path(&site.dir));
    Site::remove(&site.scratch())
}

/// The entries of `dir` that are named for a shard, with or without a generation.
fn list_shards(dir: &Path) -> Result<Vec<(ShardId, PathBuf)>> {
    let (mut found, number) = (Vec::new(), |text: &OsStr| text.to_str()?.parse::<u64>().ok());
    for entry in fs::read_dir(dir).at(dir)? {
        let path = entry.at(dir)?.path();
        let id = path
            .file_stem()
            .and_then(number)
            .filter(|_| path.extension().is_none_or(|text| number(text).is_some()));
        found.extend(id.map(|id| (id, path)));
    }
    Ok(found)
}
