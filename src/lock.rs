//! Keeping a second process, or a second `open`, out of a store.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::Path;

use shardsplit_split::At;

use crate::{Error, ErrorKind, Result};

const ADDRESS_BYTES_MAX: u64 = 300;

/// Held by whatever can still touch the store's files. The file holds the address of the store's
/// server, while it has one.
pub(crate) struct DirLock(File);

impl DirLock {
    pub fn acquire(dir: &Path) -> Result<Self> {
        let path = dir.join("LOCK");
        let file = File::options().read(true).append(true).create(true).open(&path).at(&path)?;
        let lock = Self::take(file, File::try_lock, dir)?;
        // A server that was killed has left its address.
        if lock.0.metadata().at(&path)?.len() > 0 {
            lock.0.set_len(0).at(&path)?;
        }
        Ok(lock)
    }

    /// Keeps the store from being opened, and writes nothing. Without a lock file it is not open.
    pub fn share(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join("LOCK");
        path.exists()
            .then(|| Self::take(File::open(&path).at(&path)?, File::try_lock_shared, dir))
            .transpose()
    }

    /// Tells those who find the store locked where it is served. An empty `address` withdraws that.
    #[cfg(feature = "cluster")]
    pub fn post(&self, address: &str) -> std::io::Result<()> {
        self.0.set_len(0)?;
        std::io::Write::write_all(&mut &self.0, address.as_bytes())
    }

    fn take(
        file: File,
        lock: fn(&File) -> std::result::Result<(), TryLockError>,
        dir: &Path,
    ) -> Result<Self> {
        match lock(&file) {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::Error(error)) => Err(error).at(dir),
            Err(TryLockError::WouldBlock) => {
                let address = std::io::read_to_string(file.take(ADDRESS_BYTES_MAX)).unwrap_or_default();
                let advice = match address.escape_debug().to_string().as_str() {
                    "" => "the store is open elsewhere; close it there and try again".into(),
                    address => format!("the store is being served; reach it with --server {address}"),
                };
                Err(Error::new(ErrorKind::Unavailable, format_args!("{} is locked: {advice}", dir.display())))
            }
        }
    }
}

impl Drop for DirLock {
    /// Closing alone would not do while a forked child still shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
