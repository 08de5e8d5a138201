use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::{fmt, io};

use shardsplit_storage as storage;
use shardsplit_wal as wal;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. The message names the cause; the [kind](Self::kind) says what to do next.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is malformed or past a limit. Nothing changed.
    Invalid,
    /// A write's condition failed. Nothing changed; read again and retry.
    Conflict,
    /// The request is sound, but not in the store's present state. Nothing changed.
    Refused,
    /// The feed no longer has the events after this cursor. Scan, then follow from a new one.
    Expired,
    /// The job was cancelled or paused.
    Cancelled,
    /// The queue of async writes is full. Nothing changed; wait, and retry.
    Busy,
    /// The store is closed, another process has it open, or its server cannot be reached.
    Unavailable,
    /// The operating system failed a call, or a connection broke. A write that ends so may or may not have been stored.
    Io,
    /// A file is damaged, missing, or of an unknown format. The message names it.
    Corrupt,
}

impl Error {
    /// An error of `kind`.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Says that the file at `path` is damaged.
    pub fn damaged(path: &Path, what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, format_args!("{} is damaged: {what}", path.display()))
    }

    /// What to do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<wal::Error> for Error {
    fn from(error: wal::Error) -> Self {
        let kind = match error {
            wal::Error::Io { .. } | wal::Error::Stopped { .. } => ErrorKind::Io,
            wal::Error::Damaged { .. } | wal::Error::UnknownFormat { .. } => ErrorKind::Corrupt,
            wal::Error::Trimmed { .. } => ErrorKind::Expired,
            wal::Error::Invalid(_) => ErrorKind::Invalid,
        };
        Self::new(kind, error)
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        let kind = match error {
            storage::Error::Io { .. } => ErrorKind::Io,
            storage::Error::Damaged { .. } => ErrorKind::Corrupt,
            storage::Error::Invalid(_) => ErrorKind::Invalid,
            storage::Error::Blank => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}

/// Names the file in an I/O error.
pub trait At<T> {
    /// The result, with `path` before an error's message.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::new(ErrorKind::Io, format_args!("{}: {error}", path.display())))
    }
}

/// Turns a panic in `work` into an error, so that a fault in a job ends only that job.
pub(crate) fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(ErrorKind::Io, format_args!("the job panicked: {}", message.unwrap_or("no message"))))
    })
}

pub(crate) fn no_thread(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot start a thread: {error}"))
}
