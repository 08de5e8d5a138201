//! A segmented write-ahead log.
//!
//! Records have consecutive offsets. Every position in this crate is an *end*: the offset of the
//! first record that it does not cover. A log holds `start()..end()`, of which those below
//! `synced()` survive a power cut and those below `committed()` are never truncated.
//!
//! ```
//! use shardsplit_wal::{Entry, Options, Wal};
//! # let dir = tempfile::tempdir()?;
//! let log = Wal::create(dir.path().join("log"), Options::default())?;
//! let end = log.append(&[Entry::data(b"hello")])?;
//! log.sync(end)?;
//! assert_eq!(log.read_from(0).next_below(end)?.unwrap().payload, "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod anchor;
mod checkpoint;
mod control;
mod cut;
mod error;
mod log;
mod reader;
mod record;
mod recovery;
mod resume;
mod segment;
mod unsynced;

pub use anchor::Anchor;
pub use error::{Error, Result};
pub use log::{Options, SegmentInfo, Wal};
pub use reader::Reader;
pub use record::{Entry, Kind, Record, check_payload_bytes};
pub use segment::sync_dir;

/// The version of the segment and control file formats.
const FORMAT_VERSION: u32 = 1;
