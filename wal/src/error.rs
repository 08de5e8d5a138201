use std::io;
use std::path::{Path, PathBuf};

/// The result of a log operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a log operation failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is damaged: {what}", path.display())]
    Damaged { path: PathBuf, what: String },
    #[error("{} has format version {version}, which this build cannot read", path.display())]
    UnknownFormat { path: PathBuf, version: u32 },
    #[error("offset {offset} is no longer in the log, which starts at {start}")]
    Trimmed { offset: u64, start: u64 },
    #[error("the log has stopped taking writes: {cause}")]
    Stopped { cause: String },
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn damaged(path: &Path, what: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), what: what.into() }
    }
}

/// Names the file in an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|source| match source.kind() {
            io::ErrorKind::NotFound => Error::damaged(path, "it is missing"),
            io::ErrorKind::UnexpectedEof => Error::damaged(path, "it is cut short"),
            _ => Error::Io { path: path.to_owned(), source },
        })
    }
}
