//! How a store is opened.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardsplit_split::{Failpoints, Settings};
use shardsplit_storage::Config;

use crate::{Compression, Error, ErrorKind, Policy, Result, Retention, SHARDS_MAX, Store};

/// When a write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// Once it is synced to the disk. It survives a power cut.
    #[default]
    Sync,
    /// Once the kernel has it. It survives `kill -9`; a power cut may take each shard's last second.
    Buffered,
}

/// Sizes and intervals that rarely need changing. No value changes an answer.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// One memtable.
    pub memtable_bytes: usize,
    /// A log's first segment.
    pub segment_bytes_min: u64,
    /// A log's largest segment. It is less where the feed's retention would not span several of each shard's.
    pub segment_bytes_max: u64,
    /// About how much a split's worker copies from one snapshot.
    pub chunk_bytes: u64,
    /// The least time between two records of a split's progress.
    pub record_interval: Duration,
    /// A paused split that pins more log than this, and than its parent holds, copies afresh.
    pub pinned_log_bytes: u64,
    /// A job on less data than this runs at normal priority, and does not wait for an idle core.
    pub brief_job_bytes: u64,
    /// How often logs are trimmed, retired parents deleted, request rates updated and the policy
    /// consulted. Buffered writes are synced this often too, and at least once a second.
    pub upkeep_interval: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        let (log, jobs) = (shardsplit_wal::Options::default(), Settings::default());
        Self {
            memtable_bytes: Config::default().memtable_bytes,
            segment_bytes_min: log.segment_bytes_min,
            segment_bytes_max: log.segment_bytes_max,
            chunk_bytes: jobs.chunk_bytes,
            record_interval: jobs.record_interval,
            pinned_log_bytes: jobs.pinned_log_bytes,
            brief_job_bytes: jobs.brief_job_bytes,
            upkeep_interval: Duration::from_secs(1),
        }
    }
}

/// Options for opening a [`Store`].
///
/// The store remembers its compression, its feed retention and its policy. The other options hold until it closes.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) dir: PathBuf,
    pub(crate) create_if_missing: bool,
    pub(crate) error_if_exists: bool,
    pub(crate) initial_shards: usize,
    pub(crate) resume_jobs: bool,
    pub(crate) policy: Option<Policy>,
    pub(crate) follow_policy: bool,
    pub(crate) durability: Durability,
    pub(crate) compression: Option<Compression>,
    pub(crate) retention: Option<Retention>,
    pub(crate) copy_workers: usize,
    pub(crate) engine: Config,
    pub(crate) tuning: Tuning,
    pub(crate) failpoints: Failpoints,
}

impl Builder {
    pub(crate) fn new(dir: PathBuf) -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        Self {
            dir,
            create_if_missing: true,
            error_if_exists: false,
            initial_shards: 1,
            resume_jobs: true,
            policy: None,
            follow_policy: true,
            durability: Durability::default(),
            compression: None,
            retention: None,
            copy_workers: Settings::default().workers,
            engine: Config {
                open_files: descriptors.unwrap_or(u64::MAX) as usize / 4 * 3,
                ..Config::default()
            },
            tuning: Tuning::default(),
            failpoints: Failpoints::default(),
        }
    }

    /// Whether to create a store where there is none. The default is to.
    pub fn create_if_missing(self, create_if_missing: bool) -> Self {
        Self { create_if_missing, ..self }
    }

    /// Whether to refuse a store that exists. The default is not to.
    pub fn error_if_exists(self, error_if_exists: bool) -> Self {
        Self { error_if_exists, ..self }
    }

    /// How many shards a new store has. The default is 1.
    pub fn initial_shards(self, initial_shards: usize) -> Self {
        Self { initial_shards, ..self }
    }

    /// Whether unfinished jobs and cleanups go on in the background, which is the default, or stay
    /// paused. A job that is past its fence is always completed.
    pub fn resume_jobs(self, resume_jobs: bool) -> Self {
        Self { resume_jobs, ..self }
    }

    /// When the store splits and merges by itself. A new store never does.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Whether the policy acts in the background, which is the default, or only in [`Store::apply_policy`].
    pub fn follow_policy(self, follow_policy: bool) -> Self {
        Self { follow_policy, ..self }
    }

    /// When writes are acknowledged. The default is [`Durability::Sync`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// How new table files are compressed. A new store uses LZ4.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// How much of the change feed is kept. A new store keeps 1 hour or 1 GiB, whichever is less.
    pub fn feed_retention(self, retention: Retention) -> Self {
        Self { retention: Some(retention), ..self }
    }

    /// The cache that all shards share, for blocks and hot records. The default is 256 MiB.
    pub fn cache_bytes(mut self, bytes: usize) -> Self {
        self.engine.cache_bytes = bytes;
        self
    }

    /// The memtable budget that all shards share. The default is 256 MiB.
    pub fn write_buffer_bytes(mut self, bytes: usize) -> Self {
        self.engine.write_buffer_bytes = bytes;
        self
    }

    /// The file descriptors that all shards share. The default is three quarters of the process's
    /// limit. A shard needs 6, and may use 20 for its tables whatever this says.
    pub fn open_files(mut self, descriptors: usize) -> Self {
        self.engine.open_files = descriptors;
        self
    }

    /// How many threads copy for a job. The default is one for each core, up to 8.
    pub fn copy_workers(self, copy_workers: usize) -> Self {
        Self { copy_workers, ..self }
    }

    /// Changes RocksDB's options for every shard, after the store has set its own. It must leave
    /// the comparator and the paths alone, and set no merge operator or compaction filter.
    pub fn rocksdb_options(mut self, hook: impl Fn(&mut rocksdb::Options) + Send + Sync + 'static) -> Self {
        self.engine.hook = Some(Arc::new(hook));
        self
    }

    /// Changes the lesser sizes and intervals.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// Calls `hook` after each durable step. An error fails the step, where it can still fail.
    /// This exists only in builds with debug assertions.
    #[cfg(debug_assertions)]
    pub fn failpoints(
        mut self,
        hook: impl Fn(crate::Failpoint) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.failpoints.hook = Some(Arc::new(hook));
        self
    }

    /// Opens the store, after recovering from whatever ended its last run.
    pub fn open(self) -> Result<Store> {
        self.check()?;
        crate::open::open(self)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let tuning = &self.tuning;
        let rules = [
            ((1..=SHARDS_MAX).contains(&self.initial_shards), "a store has from 1 to 4,096 shards"),
            (self.copy_workers > 0, "a split needs a copy worker"),
            (self.engine.write_buffer_bytes >= 1 << 20, "the write buffer takes at least 1 MiB"),
            (tuning.memtable_bytes >= 64 << 10, "a memtable takes at least 64 KiB"),
            (
                tuning.segment_bytes_min <= tuning.segment_bytes_max,
                "the first segment is larger than the largest",
            ),
            (tuning.chunk_bytes > 0, "a chunk takes at least one byte"),
            (!tuning.upkeep_interval.is_zero(), "the upkeep interval must be above zero"),
            (!self.dir.as_os_str().is_empty(), "the store's directory has no name"),
        ];
        match rules.into_iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(Error::new(ErrorKind::Invalid, rule)),
            None => self.policy.iter().try_for_each(Policy::check),
        }
    }
}
