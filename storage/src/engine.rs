//! What all the databases of a store share: their options and their memory.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DBCompressionType, InfoLogger, LogLevel, Options,
    WriteBufferManager,
};

use crate::error::{At, Result};
use crate::hot;

/// Pinned, so that upgrading RocksDB does not change what is written.
const TABLE_FORMAT_VERSION: i32 = 6;
const ARENA_BLOCK_BYTES: usize = 256 << 10;
const ARENA_BLOCK_BYTES_MIN: usize = 8 << 10;
/// About 12 bits for each record of 100 bytes.
const MEMTABLE_FILTER_RATIO: f64 = 0.01;
/// Of all the children of a job together.
const STAGING_MEMTABLE_BYTES: usize = 16 << 20;
/// RocksDB cuts its files so that each compaction takes about this much, and so needs no more free
/// space. Its default is 1.6 GB.
pub(crate) const COMPACTION_BYTES_MAX: u64 = 128 << 20;
/// The first read after each range delete fragments all range tombstones of the memtable, which takes
/// time and memory quadratic in their number if they overlap. A memtable with this many is flushed.
const MEMTABLE_RANGE_DELETES_MAX: u32 = 128;
/// A shard's descriptors other than its tables: RocksDB's lock, manifest, log and directories, and our log.
pub const DESCRIPTORS_PER_SHARD: usize = 6;

/// Changes RocksDB's options for every shard.
pub type OptionsHook = Arc<dyn Fn(&mut Options) + Send + Sync>;

/// How table files are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Fast.
    #[default]
    Lz4,
    /// Smaller and slower.
    Zstd,
    /// Not at all.
    None,
}

/// The budgets and options of an [`Engine`].
#[derive(Clone)]
pub struct Config {
    /// A quarter is for hot records, and the rest for blocks, indexes and filters.
    pub cache_bytes: usize,
    /// All memtables together.
    pub write_buffer_bytes: usize,
    /// One memtable.
    pub memtable_bytes: usize,
    /// The descriptors to divide among the shards.
    pub open_files: usize,
    /// For new table files.
    pub compression: Compression,
    /// Runs last.
    pub hook: Option<OptionsHook>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cache_bytes: 256 << 20,
            write_buffer_bytes: 256 << 20,
            memtable_bytes: 64 << 20,
            open_files: 768,
            compression: Compression::default(),
            hook: None,
        }
    }
}

/// What a database is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// To serve reads and writes.
    Serving,
    /// To serve, with no compaction until [`Db::release_compactions`](crate::Db::release_compactions).
    Held,
    /// To be filled by a job: small memtables, and no compaction or the stalls that wait for it.
    Staging {
        /// How many databases the job fills. They share a budget of memory.
        children: usize,
    },
}

/// Opens databases that share a block cache, a write-buffer budget and RocksDB's thread pools.
pub struct Engine {
    options: Options,
    write_buffers: WriteBufferManager,
    pub(crate) hot_records: Arc<hot::Pool>,
    config: Config,
    shards: AtomicUsize,
}

/// Turns off RocksDB's performance counters on this thread. They cost a copy a few percent.
pub fn stop_counting() {
    rocksdb::perf::set_perf_stats(rocksdb::PerfStatsLevel::Disable);
}

impl Engine {
    /// Allocates nothing until a database needs it.
    pub fn new(config: Config) -> Result<Arc<Self>> {
        // The caller flushes what it wants to keep. A database that is dropped to be deleted must not.
        // Preallocating a table would take, for a while, space that it never needs.
        let unbound = Options::default().get_options_from_string(format!(
            "avoid_flush_during_shutdown=true;allow_fallocate=false;\
             memtable_max_range_deletions={MEMTABLE_RANGE_DELETES_MAX}"
        ));
        let mut options = unbound.at(Path::new("RocksDB's options"))?;

        let mut tables = BlockBasedOptions::default();
        tables.set_format_version(TABLE_FORMAT_VERSION);
        let hot_bytes = config.cache_bytes / 4;
        tables.set_block_cache(&Cache::new_hyper_clock_cache(config.cache_bytes - hot_bytes, 0));
        tables.set_bloom_filter(10.0, false);
        // Indexes and filters grow with the data, so they are read in pieces and charged to the cache.
        tables.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        tables.set_partition_filters(true);
        tables.set_cache_index_and_filter_blocks(true);
        tables.set_pin_top_level_index_and_filter(true);
        tables.set_pin_l0_filter_and_index_blocks_in_cache(true);
        options.set_block_based_table_factory(&tables);
        options.set_compression_type(match config.compression {
            Compression::Lz4 => DBCompressionType::Lz4,
            Compression::Zstd => DBCompressionType::Zstd,
            Compression::None => DBCompressionType::None,
        });

        let write_buffers = WriteBufferManager::new_write_buffer_manager(config.write_buffer_bytes, false);
        options.set_write_buffer_manager(&write_buffers);
        options.set_write_buffer_size(config.memtable_bytes);
        options.set_max_write_buffer_number(4);
        options.set_allow_concurrent_memtable_write(false);
        options.set_max_background_jobs(
            std::thread::available_parallelism().map_or(2, usize::from).max(2) as i32
        );
        // A compaction filter would otherwise have every table rewritten each month.
        options.set_periodic_compaction_seconds(0);
        options.set_max_compaction_bytes(COMPACTION_BYTES_MAX);
        // A compaction's reads and writes each keep a core from the callers for as long as they take.
        options.set_compaction_readahead_size(256 << 10);
        options.set_writable_file_max_buffer_size(256 << 10);
        options.set_bytes_per_sync(512 << 10);
        options.set_avoid_unnecessary_blocking_io(true);

        // An idle shard should cost next to nothing.
        options.set_max_file_opening_threads(1);
        options.set_stats_dump_period_sec(0);
        options.set_stats_persist_period_sec(0);
        options.set_info_logger(InfoLogger::new_callback_logger(
            LogLevel::Warn,
            |level, message| match level {
                LogLevel::Error | LogLevel::Fatal => tracing::error!(target: "rocksdb", "{message}"),
                // The table reader warns of routine things, for every file that a job ingests.
                LogLevel::Warn if message.starts_with("[table/") => {
                    tracing::debug!(target: "rocksdb", "{message}")
                }
                LogLevel::Warn => tracing::warn!(target: "rocksdb", "{message}"),
                _ => {}
            },
        ));
        Ok(Arc::new(Self {
            options,
            write_buffers,
            hot_records: hot::Pool::new(hot_bytes),
            config,
            shards: AtomicUsize::new(1),
        }))
    }

    /// Sets how many shards share the descriptors, for the databases opened from now on.
    pub fn expect_shards(&self, shards: usize) {
        self.shards.store(shards, Relaxed);
    }

    /// Whether memtables take so much of their budget that the largest should be flushed. RocksDB
    /// itself only ever flushes the database that is being written.
    pub fn memtables_are_crowded(&self) -> bool {
        self.write_buffers.get_usage() > self.config.write_buffer_bytes / 4 * 3
    }

    /// The options of a database in `role`.
    pub fn options(&self, role: Role) -> Options {
        let mut options = self.options.clone();
        let children = if let Role::Staging { children } = role { children.max(2) } else { 2 };
        let shards = self.shards.load(Relaxed) + children;
        let share = self.config.open_files / shards;
        options.set_max_open_files(share.saturating_sub(DESCRIPTORS_PER_SHARD).clamp(20, 1 << 16) as i32);
        // Every write first looks its key up, and searching a memtable in vain costs as much as the
        // insert. The filter is allocated whole, so it is sized for the shard's share of the budget.
        let share = self.config.write_buffer_bytes as f64 / shards as f64 / self.config.memtable_bytes as f64;
        options.set_memtable_prefix_bloom_ratio(MEMTABLE_FILTER_RATIO * share.min(1.0));
        options.set_memtable_whole_key_filtering(true);
        // The first write allocates a whole block, which counts against the budget of all memtables.
        let arena_block_bytes = (self.config.write_buffer_bytes / shards / 16).max(ARENA_BLOCK_BYTES_MIN);
        options.set_arena_block_size(
            arena_block_bytes.min(self.config.memtable_bytes / 8).min(ARENA_BLOCK_BYTES),
        );
        if let Some(hook) = &self.config.hook {
            hook(&mut options);
        }
        if role != Role::Serving {
            options.set_disable_auto_compactions(true);
        }
        if let Role::Staging { .. } = role {
            // A memtable of one arena block would be full at once.
            let share = (STAGING_MEMTABLE_BYTES / children).max(2 * ARENA_BLOCK_BYTES);
            options.set_write_buffer_size(self.config.memtable_bytes.min(share));
        }
        options
    }

    pub(crate) fn memtable_bytes(&self) -> usize {
        self.config.memtable_bytes
    }
}
