//! A key-value store on RocksDB whose shards split and merge while they serve.
//!
//! ```
//! use shardsplit::Store;
//! # let dir = tempfile::tempdir().unwrap();
//!
//! let store = Store::open(dir.path())?;
//! store.put("order/17", "paid")?;
//!
//! let split = store.start_split(store.shard_for("order/17")?)?;
//! store.put("order/18", "new")?; // Reads and writes carry on.
//! let report = split.wait()?;
//! println!("writes were held for {:?}", report.pause());
//!
//! assert_eq!(store.shards()?.len(), 2);
//! assert_eq!(store.scan("order/".."order0").count(), 2); // Key order, across shards.
//! store.close()?;
//! # Ok::<(), shardsplit::Error>(())
//! ```
//!
//! Start at [`Store`]. A split or a merge never changes an answer: any sequence of calls gives the results that
//! one unsplit shard would. Only the numbers of new versions, the list of shards and the order of
//! events for different records may differ.
//!
//! The feature `async` adds `AsyncStore`, for tokio. `cluster` adds `Store::serve` and `AsyncStore::connect`.

// openraft's futures nest deeply.
#![recursion_limit = "256"]

#[cfg(feature = "async")]
mod async_store;
mod backup;
mod builder;
mod catalog;
mod cleanup;
#[cfg(feature = "cluster")]
mod cluster;
mod core;
mod dispatch;
mod epoch;
mod error;
mod feed;
mod import;
mod janitor;
mod layout;
mod lock;
mod log_sync;
mod open;
mod oxia_map;
mod parallel;
mod policy;
mod reopen;
#[cfg(feature = "cluster")]
mod ring;
mod shard;
mod store;
mod telemetry;
mod tombstones;
mod weights;

#[cfg(feature = "async")]
pub use async_store::{
    AsyncCleanup, AsyncFeed, AsyncJob, AsyncPartition, AsyncScan, AsyncStore, BackupLocation,
};
pub use builder::{Builder, Durability, Tuning};
pub use cleanup::{Cleanup, CleanupProgress};
#[cfg(feature = "cluster")]
pub use cluster::{Remote, Server, ServerOptions, Token};
pub use feed::{Cursor, Event, Feed, Retention};
pub use import::{RocksDbImportOptions, RocksDbSource};
pub use policy::{Policy, Restraint};
#[cfg(feature = "cluster")]
pub use ring::{
    Distribution, Handoff, HandoffPhase, Move, NodeShare, NodeState, Obstacle, PlacementOptions,
    PlacementRule, Reason, SelectorOptions,
};
pub use rocksdb;
pub use shard::Rates;
#[cfg(debug_assertions)]
pub use shardsplit_split::Failpoint;
pub use shardsplit_split::{
    Error, ErrorKind, Job, JobKind, Part, Phase, Progress, Report, Result, ShardId, Strategy, Timeline,
};
pub use shardsplit_storage::{
    ATOMIC_BYTES_MAX, AsKey, Compression, Condition, Digest, HashRange, KEY_BYTES_MAX, Key, KeyRange,
    Outcome, Record, VALUE_BYTES_MAX, Write,
};
pub use store::{
    Balance, JobStatus, LogHolder, Merge, NodeId, NodeStatus, OfflineNode, Partition, Placement,
    PlannedChild, ReplicaStatus, Reshard, ReshardPlan, ReshardStep, Scan, ShardStatus, Snapshot, Split,
    SplitPlan, Status, Store, Verification,
};
pub use weights::HotKey;

/// The most shards in a store.
pub const SHARDS_MAX: usize = 4096;
/// The most shards that one job makes, and the most that it replaces.
pub const CHILDREN_MAX: usize = 256;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "cluster"))]
#[doc = include_str!("../docs/serving.md")]
struct ServingGuide;
