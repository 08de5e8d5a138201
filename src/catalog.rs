//! The catalog: which shards, histories, jobs and pins a store has. It is one small file, replaced
//! whole, so a crash leaves the old one or the new one.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use shardsplit_split::{At, COUNTER_MAX, Failpoint, Failpoints, Inheritance, JobRecord, Site};
use shardsplit_storage::Table;
use shardsplit_wal::{Wal, sync_dir};

use crate::dispatch::Manner;
use crate::epoch::Epoch;
use crate::error::refused;
use crate::lock::DirLock;
use crate::oxia_map::OxiaMap;
use crate::policy::PolicyRecord;
use crate::{
    CHILDREN_MAX, Compression, Cursor, Error, ErrorKind, HashRange, JobKind, Part, Policy, Result,
    SHARDS_MAX, ShardId,
};

const MAGIC: &[u8; 8] = b"SSPLTCAT";
/// Covers the catalog, the directory layout, stored keys and values, and log payloads.
const FORMAT_VERSION: u32 = 1;
/// In the order of their stored numbers.
pub(crate) const COMPRESSIONS: [Compression; 3] = [Compression::Lz4, Compression::Zstd, Compression::None];

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Catalog {
    /// Random. It keeps one store's cursors from being used on another.
    #[prost(fixed64, tag = "1")]
    pub store_id: u64,
    /// The first shards are not all there yet, and no write has been taken.
    #[prost(bool, tag = "2")]
    pub creating: bool,
    #[prost(uint64, tag = "3")]
    pub next_shard: ShardId,
    #[prost(uint64, tag = "4")]
    pub last_job: u64,
    /// In hash order. A parent stays here until its job retires, even past the fence.
    #[prost(message, repeated, tag = "5")]
    pub shards: Vec<ShardRecord>,
    /// Retired shards whose logs are kept for the feed.
    #[prost(message, repeated, tag = "6")]
    pub histories: Vec<ShardRecord>,
    #[prost(message, repeated, tag = "7")]
    pub jobs: Vec<JobRecord>,
    #[prost(message, repeated, tag = "8")]
    pub pins: Vec<PinRecord>,
    #[prost(uint32, tag = "9")]
    pub compression: u32,
    #[prost(uint64, tag = "10")]
    pub retention_ms: u64,
    #[prost(uint64, tag = "11")]
    pub retention_bytes: u64,
    /// It is a backup or a restore that has not been opened, so its id is still the original's.
    #[prost(bool, tag = "12")]
    pub is_new_copy: bool,
    #[prost(message, repeated, tag = "13")]
    pub epochs: Vec<Epoch>,
    /// No shard gives out a lower version.
    #[prost(uint64, tag = "14")]
    pub version_floor: u64,
    #[prost(message, optional, tag = "15")]
    pub policy: Option<PolicyRecord>,
    /// Set if the store is a node of a cluster: who it is, and what it knows of the others.
    #[prost(bytes = "bytes", optional, tag = "16")]
    pub member: Option<bytes::Bytes>,
    /// When this node last took a snapshot in place of some events, in Unix milliseconds; it rises
    /// with each. It is 0 once the node has copied those events from others.
    #[prost(uint64, tag = "17")]
    pub history_gap_ms: u64,
    /// Logs that are kept for the feed up to their `end`: of replicas that this node has given up, and
    /// those that it has copied from other nodes.
    #[prost(message, repeated, tag = "18")]
    pub remnants: Vec<ShardRecord>,
    /// Those whose databases are kept, until enough other nodes are known to have all of them.
    #[prost(message, repeated, tag = "19")]
    pub spares: Vec<ShardRecord>,
    /// Pins that have passed their caps on this node.
    #[prost(message, repeated, tag = "20")]
    pub lapsed_pins: Vec<PinRecord>,
    #[prost(message, required, tag = "21")]
    pub oxia_map: OxiaMap,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ShardRecord {
    #[prost(uint64, tag = "1")]
    pub id: ShardId,
    #[prost(message, required, tag = "2")]
    pub hashes: HashRange,
    /// Those that had some of its hashes.
    #[prost(message, repeated, tag = "3")]
    pub parents: Vec<Parent>,
    /// For a history, the offset after its last write.
    #[prost(uint64, optional, tag = "4")]
    pub end: Option<u64>,
    #[prost(message, optional, tag = "5")]
    pub cleanup: Option<CleanupRecord>,
    /// The offset of its first write: after the end of every source of its job, and after the fence.
    #[prost(uint64, tag = "6")]
    pub first_offset: u64,
    /// Tells its database from an earlier one of this replica, which may still have readers.
    #[prost(uint64, tag = "7")]
    pub generation: u64,
    /// The same for its log.
    #[prost(uint64, tag = "8")]
    pub log_generation: u64,
}

/// Tables of a shard that are to be rewritten.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct CleanupRecord {
    #[prost(message, required, tag = "1")]
    pub tables: Inheritance,
    /// How many siblings were given them. With 1 they hold only dead records, and no foreign ones.
    #[prost(uint32, tag = "2")]
    pub sharers: u32,
    #[prost(uint64, optional, tag = "3")]
    pub bytes_per_second_max: Option<u64>,
}

impl CleanupRecord {
    pub fn lists(&self, table: &Table) -> bool {
        table.number < self.tables.tables_below
    }

    fn is_sound(&self) -> bool {
        (1..=CHILDREN_MAX).contains(&(self.sharers as usize))
            && self.bytes_per_second_max != Some(0)
            && self.tables.is_sound()
    }
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Parent {
    #[prost(uint64, tag = "1")]
    pub id: ShardId,
    /// The offset after its last write.
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(message, required, tag = "3")]
    pub hashes: HashRange,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct PinRecord {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub cursor: Cursor,
    #[prost(uint64, tag = "3")]
    pub bytes_max: u64,
    /// Of the origin at each of the cursor's places.
    #[prost(message, repeated, tag = "4")]
    pub hashes: Vec<HashRange>,
}

fn of_generation(path: PathBuf, generation: u64) -> PathBuf {
    if generation == 0 { path } else { path.with_extension(generation.to_string()) }
}

impl ShardRecord {
    pub fn db_path(&self, site: &Site) -> PathBuf {
        of_generation(site.db_path(self.id), self.generation)
    }

    pub fn log_path(&self, site: &Site) -> PathBuf {
        self.log_path_in(&site.dir)
    }

    /// The same under a new, random log generation, so that its log has a directory of its own.
    pub fn with_new_log(self) -> Self {
        Self { log_generation: fastrand::u64(1 << 32..), ..self }
    }

    pub fn log_path_in(&self, dir: &Path) -> PathBuf {
        of_generation(Site::log_path_in(dir, self.id), self.log_generation)
    }

    pub fn open_log(&self, site: &Site) -> Result<Wal> {
        let options = *site.log_options.lock();
        Ok(Wal::open(self.log_path(site), options)?)
    }

    /// The targets of a job whose sources have ended at `ends`.
    pub fn children_of(job: &JobRecord, ends: &[u64]) -> Vec<Self> {
        let parents: Vec<_> = job
            .sources
            .iter()
            .zip(ends)
            .map(|(source, &end)| Parent { id: source.id, end, hashes: source.hashes })
            .collect();
        let child = |target: &Part| Self {
            id: target.id,
            hashes: target.hashes,
            parents: parents
                .iter()
                .filter(|parent| parent.hashes.intersection(target.hashes).is_some())
                .copied()
                .collect(),
            first_offset: ends.iter().max().map_or(0, |end| end + 1),
            end: None,
            generation: 0,
            log_generation: 0,
            cleanup: job.inheritance().map(|tables| CleanupRecord {
                tables,
                sharers: job.targets.len() as u32,
                bytes_per_second_max: job.bytes_per_second_max,
            }),
        };
        job.targets.iter().map(child).collect()
    }
}

impl Catalog {
    pub fn policy(&self) -> Policy {
        self.policy.map(Policy::from).unwrap_or_default()
    }

    /// The ids and hashes of `self.shards`.
    pub fn list_shards(&self) -> Vec<Part> {
        self.shards.iter().map(|shard| Part { id: shard.id, hashes: shard.hashes }).collect()
    }

    #[cfg(feature = "cluster")]
    pub fn renew_oxia_map(&mut self, timeout_ms: u64) {
        self.oxia_map.renew_lease(self.list_shards(), timeout_ms);
    }

    /// Lists a new job, and gives its `children` their ids.
    pub fn add_job(
        &mut self,
        sources: Vec<Part>,
        children: &[HashRange],
        manner: Manner,
    ) -> Result<JobRecord> {
        if let Some(gone) =
            sources.iter().find(|source| self.shards.iter().all(|shard| shard.id != source.id))
        {
            return Err(refused(format!("shard {} has just been replaced", gone.id)));
        }
        for job in &self.jobs {
            if let Some(taken) = job.sources.iter().find(|source| sources.contains(source)) {
                let (job, kind, shard) =
                    (job.id, JobKind::of(job.sources.len(), job.targets.len()), taken.id);
                return Err(refused(format!(
                    "shard {shard} is already in job {job}, a {kind}; let it end, or cancel it"
                )));
            }
        }
        let growth = |sources: &[Part], targets: usize| targets.saturating_sub(sources.len());
        let planned: usize = self.jobs.iter().map(|job| growth(&job.sources, job.targets.len())).sum();
        if self.shards.len() + planned + growth(&sources, children.len()) > SHARDS_MAX {
            return Err(refused("a store has at most 4,096 shards"));
        }
        let planned_children = self.jobs.iter().flat_map(|job| &job.targets).map(|target| target.hashes);
        self.oxia_map.check_capacity(planned_children, children)?;
        let targets = children.iter().zip(self.next_shard..).map(|(&hashes, id)| Part { id, hashes });
        self.next_shard += children.len() as u64;
        self.last_job += 1;
        let mut record = JobRecord::new(self.last_job, sources, targets.collect(), manner.strategy);
        (record.verify, record.bytes_per_second_max) = (manner.verify, manner.bytes_per_second_max);
        self.jobs.push(record.clone());
        Ok(record)
    }

    /// Puts a job's targets in the place of the job and its sources, and returns those as histories.
    pub fn end_job(&mut self, job: &JobRecord, ends: &[u64]) -> Vec<ShardRecord> {
        let Some(first) = self.shards.iter().position(|shard| shard.id == job.sources[0].id) else {
            return Vec::new();
        };
        self.jobs.retain(|listed| listed.id != job.id);
        let parents = self.shards.splice(first..first + ends.len(), ShardRecord::children_of(job, ends));
        let histories = parents
            .zip(ends)
            .map(|(parent, &end)| ShardRecord { end: Some(end), cleanup: None, ..parent })
            .collect();
        self.oxia_map.add_boundaries(self.list_shards());
        histories
    }

    pub fn set_pin(&mut self, pin: PinRecord) {
        self.remove_pin(&pin.name);
        self.pins.push(pin);
    }

    /// Whether there was one.
    pub fn remove_pin(&mut self, name: &str) -> bool {
        self.pins.extract_if(.., |pin| pin.name == name).count() > 0
    }

    pub fn path(dir: &Path) -> PathBuf {
        dir.join("CATALOG")
    }

    /// Where the next one is written before it replaces this one.
    pub fn staged_path(dir: &Path) -> PathBuf {
        dir.join("CATALOG.new")
    }

    /// `None` if there is no such file.
    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let path = Self::path(dir);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Self::parse(&bytes.at(&path)?, &path).map(Some),
        }
    }

    fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let intact =
            bytes.split_last_chunk().filter(|(fields, crc)| crc32fast::hash(fields).to_le_bytes() == **crc);
        let fields = intact.and_then(|(fields, _)| fields.strip_prefix(MAGIC)?.split_first_chunk());
        let (version, message) = fields.ok_or_else(|| Error::damaged(path, "it fails its checksum"))?;
        let version = u32::from_le_bytes(*version);
        if version != FORMAT_VERSION {
            let message =
                format!("{} has format version {version}, which this build cannot read", path.display());
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        let catalog = Self::decode(message).ok().filter(Self::is_sound);
        catalog.ok_or_else(|| Error::damaged(path, "it contradicts itself"))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &self.encode_to_vec()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Durably replaces the catalog in `dir`. After an error that may be either one.
    pub fn save(&self, dir: &Path, failpoints: &Failpoints) -> Result<()> {
        let path = Self::path(dir);
        let staged = Self::staged_path(dir);
        let stage = || {
            let mut file = File::create(&staged)?;
            file.write_all(&self.to_bytes())?;
            file.sync_all()
        };
        stage().inspect_err(|_| drop(fs::remove_file(&staged))).at(&staged)?;
        failpoints.reach(Failpoint::CatalogStaged)?;
        fs::rename(&staged, &path).at(&path)?;
        failpoints.reach(Failpoint::CatalogRenamed)?;
        sync_dir(dir).at(&path)
    }

    pub fn is_sound(&self) -> bool {
        let (origins, targets) =
            (|| self.shards.iter().chain(&self.histories), self.jobs.iter().flat_map(|job| &job.targets));
        let (mut ids, mut job_ids) = (HashSet::new(), HashSet::new());
        let mut idle: HashMap<_, _> = self.shards.iter().map(|shard| (shard.id, shard.hashes)).collect();
        let job_is_sound = |job: &JobRecord| {
            job.is_sound()
                && job_ids.insert(job.id)
                && job.sources.iter().all(|source| idle.remove(&source.id) == Some(source.hashes))
        };
        let mut counters = origins().map(|origin| origin.first_offset).chain([
            self.next_shard,
            self.last_job,
            self.version_floor,
        ]);
        HashRange::ALL.is_tiled_by(self.shards.iter().map(|shard| shard.hashes))
            && self
                .shards
                .iter()
                .all(|shard| shard.end.is_none() && shard.cleanup.iter().all(CleanupRecord::is_sound))
            && self.policy().check().is_ok()
            && self.oxia_map.is_sound()
            && self.histories.iter().chain(&self.remnants).all(|history| history.end.is_some())
            && origins()
                .map(|origin| origin.id)
                .chain(targets.map(|target| target.id))
                .all(|id| id < self.next_shard && ids.insert(id))
            && self.jobs.iter().all(job_is_sound)
            && counters.all(|counter| counter < COUNTER_MAX)
            && (self.compression as usize) < COMPRESSIONS.len()
    }
}

/// The catalog of an open store.
pub(crate) struct CatalogFile {
    site: Arc<Site>,
    /// `None` once the store is closed.
    current: Mutex<Option<Current>>,
}

struct Current {
    catalog: Arc<Catalog>,
    /// A save has failed, so the file may hold the change that its caller was told had failed.
    in_doubt: bool,
    _lock: Arc<DirLock>,
}

impl CatalogFile {
    /// `stored` is what the file holds now.
    pub fn new(site: Arc<Site>, stored: Catalog, lock: Arc<DirLock>) -> Self {
        Self {
            site,
            current: Mutex::new(Some(Current { catalog: Arc::new(stored), in_doubt: false, _lock: lock })),
        }
    }

    pub fn read(&self) -> Result<Arc<Catalog>> {
        self.current.lock().as_ref().map(|current| current.catalog.clone()).ok_or_else(crate::core::closed)
    }

    /// Applies `change` to the latest catalog, so that no change can undo another, and stores that.
    /// After `Ok` the file holds it, even if the change was none.
    pub fn update<T>(&self, change: impl FnOnce(&mut Catalog) -> Result<T>) -> Result<T> {
        let mut current = self.current.lock();
        let Current { catalog, in_doubt, .. } = current.as_mut().ok_or_else(crate::core::closed)?;
        let mut next = Catalog::clone(catalog);
        let result = change(&mut next)?;
        if *in_doubt || next != **catalog {
            assert!(next.is_sound(), "a change broke the catalog: {next:?}");
            *in_doubt = true;
            next.save(&self.site.dir, &self.site.failpoints)?;
            *in_doubt = false;
            *catalog = Arc::new(next);
        }
        Ok(result)
    }

    /// Like [`Self::update`], for a change that cannot be refused.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Catalog) -> T) -> Result<T> {
        self.update(|catalog| Ok(change(catalog)))
    }

    /// Like [`Self::update`], for a change that lists a new `directory`. After an error that is removed,
    /// unless the file may list it. The next open then decides.
    #[cfg(feature = "cluster")]
    pub fn adopt_directory(
        &self,
        mut directory: tempfile::TempDir,
        change: impl FnOnce(&mut Catalog) -> Result<()>,
    ) -> Result<()> {
        let previous = self.read()?;
        let outcome = self.update(change);
        let is_unchanged =
            || Catalog::load(&self.site.dir).is_ok_and(|stored| stored.as_ref() == Some(&*previous));
        directory.disable_cleanup(outcome.is_ok() || !is_unchanged());
        outcome
    }

    pub fn close(&self) {
        self.current.lock().take();
    }
}
