//! Inspects another program's RocksDB for the state that the `rocksdb` crate does not show.

use std::collections::BTreeSet;
use std::ffi::{OsStr, c_char, c_int, c_ulonglong, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::slice;

use librocksdb_sys as ffi;
use rocksdb::{AsColumnFamilyRef, AsRawPtr, ColumnFamily, DB, Options};

use crate::error::{Error, Result};
use crate::raw::checked;

type MarkerCallback = unsafe extern "C" fn(*mut c_void, bool, *const c_char, usize);

// Defined in `inspect.cc`.
unsafe extern "C" {
    safe fn shardsplit_headers_match_library() -> bool;
    fn shardsplit_iter_has_named_columns(iterator: *const ffi::rocksdb_iterator_t) -> bool;
    fn shardsplit_writebatch_visit_markers(
        batch: *const ffi::rocksdb_writebatch_t,
        state: *mut c_void,
        callback: MarkerCallback,
    ) -> u64;
}

fn check_abi() -> Result<()> {
    if shardsplit_headers_match_library() {
        return Ok(());
    }
    Err(Error::Invalid("an import needs the version of librocksdb that librocksdb-sys bundles".into()))
}

/// The result of [`scan_column_family`].
#[derive(Debug, Default)]
pub struct ColumnFamilySummary {
    /// The length of the longest key.
    pub key_bytes_max: usize,
    /// The length of the longest value.
    pub value_bytes_max: usize,
    /// The length of the shortest value, if there is an entry.
    pub value_bytes_min: Option<usize>,
    /// The first key with named columns, which a plain iterator omits. The scan ends there.
    pub wide_column_key: Option<Vec<u8>>,
}

/// Reads every entry of `column_family`, and so also fails if a file is missing or corrupt.
pub fn scan_column_family(db: &DB, column_family: &ColumnFamily) -> Result<ColumnFamilySummary> {
    check_abi()?;
    let mut summary = ColumnFamilySummary::default();
    // SAFETY: `db` and `column_family` outlive the iterator, which is destroyed before its options.
    // An entry is accessed only while the iterator is valid, and `check_abi` has passed.
    unsafe {
        let options = ffi::rocksdb_readoptions_create();
        ffi::rocksdb_readoptions_set_total_order_seek(options, 1);
        ffi::rocksdb_readoptions_set_fill_cache(options, 0);
        ffi::rocksdb_readoptions_set_readahead_size(options, crate::cursor::BULK_READ_BYTES);
        let iterator = ffi::rocksdb_create_iterator_cf(db.as_raw_ptr(), options, column_family.inner());
        ffi::rocksdb_iter_seek_to_first(iterator);
        while ffi::rocksdb_iter_valid(iterator) != 0 {
            let key = ffi::rocksdb_iter_key_slice(iterator);
            if shardsplit_iter_has_named_columns(iterator) {
                summary.wide_column_key = Some(slice::from_raw_parts(key.data.cast(), key.size).to_vec());
                break;
            }
            summary.key_bytes_max = summary.key_bytes_max.max(key.size);
            let value_bytes = ffi::rocksdb_iter_value_slice(iterator).size;
            summary.value_bytes_max = summary.value_bytes_max.max(value_bytes);
            summary.value_bytes_min = Some(summary.value_bytes_min.unwrap_or(usize::MAX).min(value_bytes));
            ffi::rocksdb_iter_next(iterator);
        }
        let status = checked(db.path(), |error| ffi::rocksdb_iter_get_error(iterator, error));
        ffi::rocksdb_iter_destroy(iterator);
        ffi::rocksdb_readoptions_destroy(options);
        status.map(|()| summary)
    }
}

/// The `wal_dir` of `options`, unless it is unset.
pub fn get_wal_dir(options: &Options) -> Option<PathBuf> {
    let mut length = 0;
    // SAFETY: the call returns `length` bytes of a string in `options`, which outlives the slice.
    let bytes = unsafe {
        let data = ffi::rocksdb_options_get_wal_dir(options.as_raw_ptr(), &raw mut length);
        slice::from_raw_parts(data.cast::<u8>(), length)
    };
    (!bytes.is_empty()).then(|| OsStr::from_bytes(bytes).into())
}

/// What the WAL of a `TransactionDB` holds.
#[derive(Debug, Default)]
pub struct TransactionSummary {
    /// The names of the prepared transactions that have no commit or rollback.
    pub prepared_names: BTreeSet<Vec<u8>>,
    /// Whether a batch reuses a sequence number of its predecessor, as under the write policies
    /// `WRITE_PREPARED` and `WRITE_UNPREPARED`. A plain open replays such batches out of order.
    pub has_overlapping_sequences: bool,
    next_sequence: u64,
}

/// Calls `open_read_only` with a copy of `options` that observes the WAL recovery.
///
/// # Safety
///
/// `open_read_only` uses its argument only to open one database read-only. That database keeps a
/// pointer to the WAL filter, which it reads only during recovery.
pub unsafe fn observe_transactions<T>(
    options: &Options,
    open_read_only: impl FnOnce(&Options) -> T,
) -> Result<(T, TransactionSummary)> {
    check_abi()?;
    let (options, mut summary) = (options.clone(), TransactionSummary::default());
    // SAFETY: recovery runs on this thread, and ends before the filter is destroyed. `summary` is
    // accessed only through the filter until then.
    let result = unsafe {
        let state = (&raw mut summary).cast();
        let filter = ffi::rocksdb_walfilter_create(state, None, None, Some(observe_batch), Some(get_name));
        ffi::rocksdb_options_set_wal_filter(options.as_raw_ptr(), filter);
        let result = open_read_only(&options);
        ffi::rocksdb_walfilter_destroy(filter);
        result
    };
    Ok((result, summary))
}

extern "C" fn get_name(_state: *mut c_void) -> *const c_char {
    c"shardsplit.transaction_observer".as_ptr()
}

unsafe extern "C" fn observe_batch(
    state: *mut c_void,
    _log_number: c_ulonglong,
    _log_file_name: *const c_char,
    _log_file_name_length: usize,
    batch: *const ffi::rocksdb_writebatch_t,
    _new_batch: *mut ffi::rocksdb_writebatch_t,
    _is_batch_changed: *mut u8,
) -> c_int {
    // SAFETY: `state` is the summary of `observe_transactions`, which has checked the ABI. `batch` is
    // valid during this call, and its header starts with the 8-byte sequence number.
    let (write_count, sequence, summary) = unsafe {
        let write_count = shardsplit_writebatch_visit_markers(batch, state, observe_marker);
        let header = ffi::rocksdb_writebatch_data(batch.cast_mut(), &mut 0);
        (write_count, u64::from_le_bytes(*header.cast()), &mut *state.cast::<TransactionSummary>())
    };
    if write_count > 0 {
        summary.has_overlapping_sequences |= sequence < summary.next_sequence;
        summary.next_sequence = sequence + write_count;
    }
    ffi::rocksdb_wal_filter_continue_processing as c_int
}

unsafe extern "C" fn observe_marker(
    state: *mut c_void,
    is_prepare: bool,
    name: *const c_char,
    length: usize,
) {
    // SAFETY: `state` is the summary of `observe_transactions`, and `name` has `length` bytes.
    let (summary, name) = unsafe {
        (&mut *state.cast::<TransactionSummary>(), slice::from_raw_parts(name.cast::<u8>(), length))
    };
    if is_prepare {
        summary.prepared_names.insert(name.to_vec());
    } else {
        summary.prepared_names.remove(name);
    }
}
