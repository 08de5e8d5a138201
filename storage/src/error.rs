use std::io;
use std::path::{Path, PathBuf};

/// The result of a storage operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a storage operation failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: String },
    #[error("{} is damaged: {what}", path.display())]
    Damaged { path: PathBuf, what: String },
    #[error("{0}")]
    Invalid(String),
    #[error("this replica has yet to get its shard's records")]
    Blank,
}

impl Error {
    pub(crate) fn damaged(path: &Path, what: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), what: what.into() }
    }

    /// Classifies an error of the RocksDB at `path`.
    pub fn from_rocksdb(error: rocksdb::Error, path: &Path) -> Self {
        match error.kind() {
            rocksdb::ErrorKind::Corruption | rocksdb::ErrorKind::NotFound => Self::damaged(path, error),
            // The binding hides RocksDB's code for this.
            rocksdb::ErrorKind::IOError if error.as_ref().contains("No such file or directory") => {
                Self::damaged(path, error)
            }
            _ => Self::Io { path: path.to_owned(), cause: error.into() },
        }
    }
}

/// Names the file or database in an error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for std::result::Result<T, rocksdb::Error> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::from_rocksdb(error, path))
    }
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::damaged(path, "it is missing"),
            _ => Error::Io { path: path.to_owned(), cause: error.to_string() },
        })
    }
}
