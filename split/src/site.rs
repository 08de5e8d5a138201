//! Where shards live on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use shardsplit_storage::{Db, Engine};
use shardsplit_wal::Wal;

use crate::error::{At, Error, ErrorKind, Result};
use crate::failpoint::Failpoints;
use crate::host::ShardId;
use crate::record::Strategy;

/// Manifests, options files and first log segments.
const BYTES_PER_CHILD: u64 = 512 << 10;
/// Left for the parent's own writes.
const SPARE_BYTES: u64 = 4 << 20;
const DESCRIPTORS_PER_CHILD: u64 = 24;
const SPARE_DESCRIPTORS: u64 = 40;

/// A store's directory, and what its shards are opened with.
pub struct Site {
    /// The store's directory.
    pub dir: PathBuf,
    /// Opens the databases.
    pub engine: Arc<Engine>,
    /// Sizes the logs that are opened from now on.
    pub log_options: Mutex<shardsplit_wal::Options>,
    /// The store's own.
    pub failpoints: Failpoints,
}

/// The free space that copying `bytes` into `children` calls for.
pub fn space_needed(bytes: u64, children: usize) -> u64 {
    bytes + bytes / 10 + children as u64 * BYTES_PER_CHILD + SPARE_BYTES
}

/// The free space that making `children` out of `parents` calls for, up to the fence.
pub fn space_to_start(parents: &[Arc<Db>], children: usize, strategy: Strategy) -> Result<u64> {
    let written = |parent: &Arc<Db>| match strategy {
        Strategy::Copy => Ok(parent.own_bytes()?),
        Strategy::Link => Ok(parent.memtable_bytes()?),
    };
    Ok(space_needed(parents.iter().map(written).sum::<Result<_>>()?, children))
}

/// Refuses unless the process can open `children` more shards, with room to spare: RocksDB stops a
/// shard's writes if a flush finds no descriptor.
pub fn check_descriptors_to_split(children: usize) -> Result<()> {
    check_descriptors(children as u64 * DESCRIPTORS_PER_CHILD + SPARE_DESCRIPTORS, "the job")
}

/// Refuses unless the process can open `needed` more files for `what`.
pub fn check_descriptors(needed: u64, what: &str) -> Result<()> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    if open + needed <= limit {
        return Ok(());
    }
    let message = format!(
        "{what} needs {needed} file descriptors, and the process has {open} of its {limit} in use; raise `ulimit -n`"
    );
    Err(Error::new(ErrorKind::Refused, message))
}

impl Site {
    /// The folders of a store's directory that hold its databases and its logs.
    pub const FOLDERS: [&str; 2] = ["shards", "logs"];

    /// The folder that is emptied at each open.
    pub const SCRATCH: &str = "scratch";

    /// Holds one database for each shard.
    pub fn databases(&self) -> PathBuf {
        self.dir.join(Self::FOLDERS[0])
    }

    /// Holds one log for each shard, and for each ancestor whose events are retained.
    pub fn logs(&self) -> PathBuf {
        self.dir.join(Self::FOLDERS[1])
    }

    /// Holds files that no restart needs.
    pub fn scratch(&self) -> PathBuf {
        self.dir.join(Self::SCRATCH)
    }

    /// The database of `shard`.
    pub fn db_path(&self, shard: ShardId) -> PathBuf {
        Self::db_path_in(&self.dir, shard)
    }

    /// The log of `shard`.
    pub fn log_path(&self, shard: ShardId) -> PathBuf {
        Self::log_path_in(&self.dir, shard)
    }

    /// The database of `shard`, for a store in `dir`.
    pub fn db_path_in(dir: &Path, shard: ShardId) -> PathBuf {
        dir.join(Self::FOLDERS[0]).join(shard.to_string())
    }

    /// The log of `shard`, for a store in `dir`.
    pub fn log_path_in(dir: &Path, shard: ShardId) -> PathBuf {
        dir.join(Self::FOLDERS[1]).join(shard.to_string())
    }

    /// Opens the log of `shard`.
    pub fn open_log(&self, shard: ShardId) -> Result<Wal> {
        let options = *self.log_options.lock();
        Ok(Wal::open(self.log_path(shard), options)?)
    }

    /// Gives `shard` a new, empty log that has room for about `bytes`.
    pub fn create_log(&self, shard: ShardId, bytes: u64) -> Result<Wal> {
        let options = *self.log_options.lock();
        Self::remove(&self.log_path(shard))?;
        Ok(Wal::create_with_room(self.log_path(shard), options, bytes)?)
    }

    /// Removes a directory and all in it, if it is there.
    pub fn remove(path: &Path) -> Result<()> {
        match fs::remove_dir_all(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.at(path),
        }
    }

    /// The bytes that the store's file system has left.
    pub fn free_bytes(&self) -> Result<u64> {
        self.volume().map(|volume| volume.f_bavail * volume.f_frsize)
    }

    /// The size of that file system.
    pub fn total_bytes(&self) -> Result<u64> {
        self.volume().map(|volume| volume.f_blocks * volume.f_frsize)
    }

    fn volume(&self) -> Result<rustix::fs::StatVfs> {
        rustix::fs::statvfs(&self.dir).map_err(io::Error::from).at(&self.dir)
    }

    /// Refuses unless `needed` bytes are free.
    pub fn check_space(&self, needed: u64) -> Result<()> {
        check_free_bytes(needed, self.free_bytes()?, self.dir.display())
    }
}

/// Refuses unless the `free_bytes` of the disk at `location` cover `needed_bytes`.
pub fn check_free_bytes(needed_bytes: u64, free_bytes: u64, location: impl std::fmt::Display) -> Result<()> {
    if free_bytes >= needed_bytes {
        return Ok(());
    }
    let (needed, free) = (needed_bytes.div_ceil(1 << 20), free_bytes >> 20);
    let message = format!(
        "it needs {needed} MiB of free space, and {location} has {free} MiB; free some and try again"
    );
    Err(Error::new(ErrorKind::Refused, message))
}
