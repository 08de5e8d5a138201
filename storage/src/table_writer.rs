//! Writing a table file outside any database.
//!
//! This calls RocksDB's C API itself. The crate's writer always buffers 1 MiB, which for 256
//! children would be 256 MiB in each worker.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

use librocksdb_sys as ffi;
use rocksdb::{AsRawPtr, Options};

use crate::error::{Error, Result};
use crate::key::StoredKey;
use crate::raw::checked;

/// Of the files that one worker writes at once.
const BUFFER_BYTES: usize = 4 << 20;
/// The file grows a block at a time, so its size is not asked more often.
const BLOCK_BYTES: usize = 4 << 10;

/// Writes ascending records to one table file, which exists only once it has a record.
pub struct TableWriter<'a> {
    options: &'a Options,
    path: PathBuf,
    buffer_bytes: usize,
    writer: Option<NonNull<ffi::rocksdb_sstfilewriter_t>>,
    bytes: u64,
    /// Added since `bytes` was asked.
    uncounted_bytes: usize,
}

// SAFETY: RocksDB's writer is tied to no thread, and only this value points to it.
unsafe impl Send for TableWriter<'_> {}

impl<'a> TableWriter<'a> {
    /// One of so many `writers` that share a buffer. `options` are those of the database that will
    /// ingest the file.
    pub fn new(options: &'a Options, path: PathBuf, writers: usize) -> Self {
        let buffer_bytes = (BUFFER_BYTES / writers).clamp(32 << 10, 1 << 20);
        Self { options, path, buffer_bytes, writer: None, bytes: 0, uncounted_bytes: 0 }
    }

    /// Adds a stored key and its stored value.
    #[inline]
    pub fn add(&mut self, StoredKey(key): StoredKey, value: &[u8]) -> Result<()> {
        let writer = self.writer.map_or_else(|| self.open(), Ok)?.as_ptr();
        // SAFETY: the writer is live, and it copies both slices before it returns.
        unsafe {
            checked(&self.path, |error| {
                ffi::rocksdb_sstfilewriter_put(
                    writer,
                    key.as_ptr().cast(),
                    key.len(),
                    value.as_ptr().cast(),
                    value.len(),
                    error,
                )
            })
        }?;
        self.uncounted_bytes += key.len() + value.len();
        if self.uncounted_bytes >= BLOCK_BYTES {
            self.uncounted_bytes = 0;
            // SAFETY: the writer is live, and stores one `u64`.
            unsafe { ffi::rocksdb_sstfilewriter_file_size(writer, &mut self.bytes) };
        }
        Ok(())
    }

    /// About the bytes written so far.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Syncs the file and returns its path, if it has any record.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        let Some(writer) = self.writer else { return Ok(None) };
        // SAFETY: the writer is live until `self` is dropped.
        unsafe { checked(&self.path, |error| ffi::rocksdb_sstfilewriter_finish(writer.as_ptr(), error)) }?;
        Ok(Some(self.path.clone()))
    }

    #[cold]
    fn open(&mut self) -> Result<NonNull<ffi::rocksdb_sstfilewriter_t>> {
        let path = CString::new(self.path.as_os_str().as_bytes())
            .map_err(|error| Error::Invalid(error.to_string()))?;
        // SAFETY: the writer copies both sets of options, and `self.options` keeps alive what those point to.
        let writer = unsafe {
            let file_options = ffi::rocksdb_envoptions_create();
            ffi::rocksdb_envoptions_set_writable_file_max_buffer_size(file_options, self.buffer_bytes);
            let writer = ffi::rocksdb_sstfilewriter_create(file_options, self.options.as_raw_ptr());
            ffi::rocksdb_envoptions_destroy(file_options);
            *self.writer.insert(NonNull::new(writer).expect("C++ never allocates a null pointer"))
        };
        // SAFETY: the writer is live, and `path` ends in a zero byte.
        unsafe {
            checked(&self.path, |error| {
                ffi::rocksdb_sstfilewriter_open(writer.as_ptr(), path.as_ptr(), error)
            })
        }?;
        Ok(writer)
    }
}

impl Drop for TableWriter<'_> {
    fn drop(&mut self) {
        if let Some(writer) = self.writer {
            // SAFETY: the writer is live, and nothing uses it after this.
            unsafe { ffi::rocksdb_sstfilewriter_destroy(writer.as_ptr()) };
        }
    }
}
