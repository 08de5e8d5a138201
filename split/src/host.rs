//! What the engine needs of the store that it works in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use shardsplit_storage::{Batch, Db, Note};
use shardsplit_wal::{Kind, Record, Wal};

use crate::error::{Error, Result};
use crate::record::JobRecord;

/// Names a shard. The first is 0, and none is ever reused.
pub type ShardId = u64;

/// A serving shard that a job reads. Its log's commit offset is what its database has applied.
pub trait Source: Send + Sync {
    /// Its records.
    fn db(&self) -> &Arc<Db>;
    /// Its log.
    fn log(&self) -> &Wal;
    /// How many reads and writes it has had.
    fn requests(&self) -> u64;
    /// Makes it rest after each commit, for `rest_ratio` times as long as the commit took.
    fn slow_down(&self, rest_ratio: f64);
    /// Makes new writes wait, and returns once no commit is under way.
    fn hold(&self);
    /// Undoes [`Self::hold`].
    fn release(&self);

    /// Whether another instance of the shard takes its writes now, so that holding this one stops none.
    fn is_replaced(&self) -> bool;
    /// For a replica: waits up to `patience` until it has applied the hold or the fence of `job`, and
    /// says since when it has taken no write. Its position and its log's commit offset then stand still.
    fn await_stop(&self, job: u64, patience: Duration) -> Result<Option<Instant>>;
}

/// A child that is about to serve.
#[derive(Clone)]
pub struct Heir {
    /// Its id.
    pub id: ShardId,
    /// It holds all that its parents held of its hashes.
    pub db: Arc<Db>,
    /// It continues its parents' offsets.
    pub log: Wal,
}

/// The catalog and the routing.
pub trait Host: Send + Sync {
    /// Whether the sources are replicas. Their leaders then log the fence, and the engine waits for it.
    fn is_replicated(&self) -> bool;
    /// The notes that the targets start with. The sources have stopped.
    fn bequest(&self, job: &JobRecord) -> Result<Vec<Note>>;
    /// Waits, for a while at most, until `heirs` can commit writes.
    fn await_service(&self, heirs: &[Heir]);
    /// Whether the other replicas can do without the sources.
    fn may_retire(&self, job: &JobRecord) -> bool;
    /// Durably replaces the job's record.
    fn save_job(&self, job: &JobRecord) -> Result<()>;
    /// Durably removes the record of a job that has no fence.
    fn forget_job(&self, job: &JobRecord) -> Result<()>;
    /// Routes to `heirs`, and passes them the writes that the sources hold. Writers wait for this,
    /// so it does no I/O. `ends` has, for each source, the offset after its last write.
    fn hand_over(&self, job: &JobRecord, heirs: &[Heir], ends: &[u64]);
    /// Durably replaces the job and its sources by its targets.
    fn retire(&self, job: &JobRecord, ends: &[u64]) -> Result<()>;
}

/// The effects in a record of `log`. Only a data record has any.
pub fn decode_batch(record: Record, log: &Wal) -> Result<Batch> {
    if record.kind != Kind::Data {
        return Ok(Batch::default());
    }
    let malformed =
        |_| Error::damaged(log.dir(), format_args!("the record at offset {} is malformed", record.offset));
    Batch::decode(record.payload).map_err(malformed)
}
