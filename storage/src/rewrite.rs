//! Rewriting a database's tables one at a time.

use std::ffi::CString;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use librocksdb_sys as ffi;
use rocksdb::AsRawPtr;

use crate::db::Db;
use crate::engine::Role;
use crate::error::{At, Error, Result};
use crate::gentle::at_low_priority;
use crate::levels::Table;
use crate::raw::checked;

/// Where the records of a table go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewrite {
    /// Into the same level, which takes no more space than the table itself.
    InPlace,
    /// Into the levels below, where they replace what they have overwritten or deleted.
    Down,
}

impl Db {
    /// Replaces `table`, and so drops its leftovers. If `gently`, it gives way to callers.
    /// False if RocksDB is compacting that table itself, or has.
    pub fn rewrite(&self, table: &Table, how: Rewrite, gently: bool) -> Result<bool> {
        self.check_writable()?;
        let last_level = self.levels()?.last_level();
        self.switches.gently.store(gently, SeqCst);
        let compact_into = |level| match gently {
            true => at_low_priority(|| self.compact_file(table, level)).at(self.path())?,
            false => self.compact_file(table, level),
        };
        let rewritten = match how {
            Rewrite::InPlace => compact_into(table.level),
            Rewrite::Down if table.level > 0 && table.level + 1 == last_level => compact_into(last_level),
            Rewrite::Down => self.push_down(table),
        };
        self.switches.gently.store(false, SeqCst);
        match (rewritten, self.has(table)?) {
            (Ok(()), false) => Ok(true),
            (Ok(()), true) => {
                Err(Error::Io { path: self.path_of(table), cause: "RocksDB did not compact it".into() })
            }
            (Err(_), false) => Ok(false),
            (Err(Error::Io { cause, .. }), true) if cause.starts_with("Operation aborted") => Ok(false),
            (Err(error), true) => Err(error),
        }
    }

    fn has(&self, table: &Table) -> Result<bool> {
        Ok(self.levels()?.tables.iter().any(|own| (own.number, own.level) == (table.number, table.level)))
    }

    /// RocksDB starts a range at the highest level that really holds one of its keys, so a range
    /// of one key leaves newer writes alone. It also cuts the new tables to fit the level below.
    fn push_down(&self, table: &Table) -> Result<()> {
        self.compact_keys(&table.first, &table.first)?;
        if self.has(table)? {
            self.compact_keys(&table.first, &table.last)?;
        }
        Ok(())
    }

    /// The crate has no call for this. It runs on the calling thread, not in RocksDB's pool.
    fn compact_file(&self, table: &Table, into_level: u64) -> Result<()> {
        let name = CString::new(table.file_name()).expect("it is digits and an extension");
        let (names, shared) = ([name.as_ptr()], self.engine.options(Role::Serving));
        // SAFETY: the database, the name and both sets of options outlive the calls that get them.
        // Null stands for each result that is not wanted.
        unsafe {
            let (db, options) = (self.rocks.as_raw_ptr(), ffi::rocksdb_compaction_options_create());
            let table_bytes = ffi::rocksdb_options_get_target_file_size_base(shared.as_raw_ptr());
            ffi::rocksdb_compaction_options_set_output_file_size_limit(options, table_bytes);
            let compacted = checked(&self.path_of(table), |error| {
                let (no_names, no_count, no_info) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
                ffi::rocksdb_compact_files(
                    db,
                    options,
                    names.as_ptr(),
                    1,
                    into_level as i32,
                    0,
                    no_names,
                    no_count,
                    no_info,
                    error,
                );
            });
            ffi::rocksdb_compaction_options_destroy(options);
            compacted
        }
    }
}
