//! For the modules that call RocksDB's C API, where the crate lacks something.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr;

use crate::error::{Error, Result};

/// Runs a call on `path` that reports failure by storing a message.
///
/// # Safety
///
/// `call` stores nothing through its argument but a message that RocksDB has allocated.
#[inline]
pub(crate) unsafe fn checked(path: &Path, call: impl FnOnce(*mut *mut c_char)) -> Result<()> {
    let mut message = ptr::null_mut();
    call(&mut message);
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: RocksDB has allocated this C string for us, and it is not used after the free.
    let cause = unsafe {
        let cause = CStr::from_ptr(message).to_string_lossy().into_owned();
        librocksdb_sys::rocksdb_free(message.cast());
        cause
    };
    Err(if cause.starts_with("Corruption") {
        Error::damaged(path, cause)
    } else {
        Error::Io { path: path.into(), cause }
    })
}
