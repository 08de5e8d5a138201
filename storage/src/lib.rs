//! One shard's records in one RocksDB.
//!
//! A write takes two steps. A [`Resolver`] checks conditions and assigns versions, which gives a
//! [`Batch`] of effects. [`Db::apply`] stores them. The caller logs the batch in between: RocksDB's
//! own write-ahead log is off, so a crash puts a database back to its last flush.

mod apply;
mod coalesce;
mod cursor;
mod db;
mod digest;
mod effect;
mod engine;
mod error;
mod failure;
mod gentle;
mod hash;
mod hot;
pub mod inspect;
mod key;
mod levels;
mod lookup;
mod merged;
mod notes;
mod range;
mod raw;
mod record;
mod resolve;
mod rewrite;
mod sample;
mod sieve;
mod size;
mod survey;
mod table;
mod table_writer;
mod tombstones;
mod write;

pub use cursor::{Cursor, Direction, ReadMode, View};
pub use db::{Db, Position};
pub use digest::Digest;
pub use effect::{Batch, Change, Effect};
pub use engine::{Compression, Config, DESCRIPTORS_PER_SHARD, Engine, OptionsHook, Role, stop_counting};
pub use error::{Error, Result};
pub use hash::{HashRange, routing_hash};
pub use key::{AsKey, KEY_BYTES_MAX, Key, StoredKey};
pub use levels::{Levels, Table};
pub use merged::Merged;
pub use notes::Note;
pub use range::{KeyRange, Span};
pub use record::{Record, Stamp};
pub use resolve::{Resolved, Resolver};
pub use rewrite::Rewrite;
pub use sample::{Sample, Sampling};
pub use sieve::COMPACTION_FILTER_NAME;
pub use size::{Removals, Size};
pub use table_writer::TableWriter;
pub use write::{ATOMIC_BYTES_MAX, Condition, Outcome, Receipt, VALUE_BYTES_MAX, Write, pack};
