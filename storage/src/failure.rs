//! A database that a failed flush or compaction has stopped.

use std::path::Path;

use rocksdb::WriteBatch;
use rocksdb::checkpoint::Checkpoint;

use crate::db::Db;
use crate::error::{At, Error, Result};

impl Db {
    /// Whether it refuses writes after an I/O error from which RocksDB does not resume by itself. That
    /// is every one but `ENOSPC`. Corruption does not count, since it would outlast a reopen.
    pub fn needs_reopen(&self) -> bool {
        let error_count = self.rocks.property_int_value(rocksdb::properties::BACKGROUND_ERRORS);
        // An empty write returns the background error, which the C API gives only as text.
        error_count.is_ok_and(|count| count > Some(0))
            && matches!(self.check_writable(), Err(Error::Io { cause, .. }) if !cause.contains("No space left on device"))
    }

    /// Fails if RocksDB has stopped. A compaction would then fail and hold a background thread for a
    /// second, and RocksDB resumes after `ENOSPC` only while it has no background work.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.write(&mut self.state.lock(), WriteBatch::default(), None)
    }

    /// Like [`Self::checkpoint`], as of the last flush that succeeded.
    pub fn checkpoint_flushed(&self, path: &Path) -> Result<()> {
        const NEVER_FLUSH: u64 = u64::MAX;
        let checkpoint = Checkpoint::new(&self.rocks).at(path)?;
        checkpoint.create_checkpoint_with_log_size(path, NEVER_FLUSH).at(path)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rocksdb::properties::BACKGROUND_ERRORS;

    use super::*;
    use crate::{Config, Engine, HashRange, Role};

    #[test]
    fn compaction_of_a_stopped_database_starts_no_background_work() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("database");
        let db =
            Engine::new(Config::default()).unwrap().create(&path, HashRange::ALL, Role::Serving).unwrap();
        let put_and_flush = |key: &str| {
            let mut batch = WriteBatch::default();
            batch.put(key, "");
            db.write(&mut db.state.lock(), batch, None)?;
            db.flush()
        };
        put_and_flush("a").unwrap();
        fs::rename(&path, path.with_extension("moved")).unwrap();
        put_and_flush("z").unwrap_err();
        // The flush thread counts its error after it has reported it.
        while db.property(BACKGROUND_ERRORS).unwrap() == 0 {
            std::thread::yield_now();
        }
        db.compact_keys(b"a", b"b").unwrap_err();
        assert_eq!(db.property(BACKGROUND_ERRORS).unwrap(), 1);
    }
}
