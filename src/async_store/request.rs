//! The requests and answers that both backends deal in.

use futures_util::stream::BoxStream;

pub(crate) use crate::dispatch::Steer;
pub(crate) use crate::store::read::{ScanRequest, Scope};
use crate::{AsKey, CleanupProgress, Error, JobStatus, Key, Merge, Report, Reshard, Result, Split};

/// Items in batches of bounded size. An error is the last.
pub(crate) type Chunks<T> = BoxStream<'static, Result<Vec<T>>>;

/// What a write does if the queue is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Refuse,
    Wait,
}

#[derive(Clone)]
pub(crate) struct OwnedKey {
    pub key: Vec<u8>,
    pub partition_key: Option<Vec<u8>>,
}

impl OwnedKey {
    pub fn checked(key: impl AsKey) -> Result<Self> {
        let key = key.as_key();
        key.check()?;
        Ok(Self { key: key.key.into(), partition_key: key.partition_key.map(Vec::from) })
    }
}

#[cfg(feature = "cluster")]
impl OwnedKey {
    pub fn hashes(&self) -> crate::HashRange {
        crate::HashRange::only(self.as_key().hash())
    }
}

impl AsKey for OwnedKey {
    fn as_key(&self) -> Key<'_> {
        Key { key: &self.key, partition_key: self.partition_key.as_deref() }
    }
}

/// A job to start.
#[derive(Clone)]
pub(crate) enum Start {
    Split(Split),
    Merge(Merge),
    ReshardStep(Reshard),
    /// Whichever the policy calls for.
    Policy,
}

pub(crate) struct JobState {
    pub status: JobStatus,
    /// Set once it has ended, and while it is paused.
    pub outcome: Option<Result<Report>>,
}

pub(crate) struct CleanupState {
    pub progress: Option<CleanupProgress>,
    pub hindrance: Option<Error>,
}
