//! Named places at which a test can stop, fail or crash one store. Release builds have none.

use crate::error::Result;

macro_rules! failpoints {
    ($($(#[$doc:meta])* $name:ident,)*; $($(#[$cluster_doc:meta])* $in_a_cluster:ident,)*) => {
        /// The moment just after a durable step.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Failpoint {
            $($(#[$doc])* $name,)*
            $($(#[$cluster_doc])* $in_a_cluster,)*
        }

        impl Failpoint {
            /// Every one that a store reaches by itself.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

failpoints! {
    /// Writes are in the log, which is not synced.
    WriteLogged,
    /// Writes are as durable as they will be, and not applied.
    WriteSynced,
    /// The next catalog is written, and has not replaced the old one.
    CatalogStaged,
    /// The next catalog has replaced the old one, and the directory is not synced.
    CatalogRenamed,
    /// A job is in the catalog.
    JobRecorded,
    /// One child's database exists.
    ChildCreated,
    /// One child shares the parent's tables.
    ChildLinked,
    /// A resumed job has wiped what it had not recorded.
    GapsWiped,
    /// One of a chunk's table files is written.
    ChunkWritten,
    /// The children have ingested a chunk, which has not landed.
    ChunkIngested,
    /// The children hold more of the log.
    TailApplied,
    /// The children are flushed, and the catalog does not say so.
    ChildrenFlushed,
    /// The catalog holds the job's progress.
    ProgressRecorded,
    /// The children have logs, and only the fence is left.
    Ready,
    /// Writers are held and the tail is drained.
    Drained,
    /// The fence is in the log, which is not synced.
    FenceLogged,
    /// The job is committed.
    FenceSynced,
    /// A restart has brought the children up to the fence.
    FenceReplayed,
    /// Calls go to the children, and the feed does not know yet that the parents have ended.
    Rerouted,
    /// The children serve.
    HandedOver,
    /// One child no longer needs its parent's log.
    ChildSettled,
    /// The catalog lists the children.
    Retired,
    /// A retired parent's database is deleted.
    ParentDeleted,
    /// A cleanup has rewritten a table.
    TableRewritten,
    /// A shard's cleanup has nothing left to rewrite, and the catalog does not say so.
    ShardCleaned,
    /// A cancelled or failed job is out of the catalog, and its children are still on disk.
    JobForgotten,
    /// A log has been trimmed.
    LogTrimmed,
    /// A backup has one shard's database and log.
    ShardBackedUp,
    /// A backup or a restore is complete, and still marked as unfinished.
    BackupFilled,;
    /// A message is about to go to another node, or has come from one. An error loses it.
    PeerContacted,
    /// A replica is about to apply the entry with which a leader has opened its term.
    TermOpened,
    /// A store's logs name it as their only replica, and its catalog does not say so.
    LogsEnrolled,
    /// A coordinator has recorded that a job is to be fenced, and has logged nothing in its sources.
    FenceDecided,
    /// A coordinator has stopped all of a job's sources but the last.
    SourcesHeld,
    /// A replica has applied a fence, and has not handed over.
    FenceApplied,
    /// A replica has all the files of a snapshot, and does not use them yet.
    SnapshotReceived,
    /// The catalog names a snapshot's database, and the log is as it was.
    SnapshotInstalled,
    /// A replica has one more whole table of a snapshot.
    TableReceived,
    /// A coordinator has seen that a range is reserved for a handoff.
    HandoffAdvertised,
    /// A coordinator has seen that a handoff's shards are to be copied and compared.
    HandoffPrepared,
    /// A coordinator has seen that a handoff has committed.
    HandoffCommitted,
    /// A coordinator has seen that a handoff is being undone.
    HandoffAborted,
    /// The catalog has a blank in the place of a replica, and the old one still serves.
    ReplicaGivenUp,
    /// A node has the files of another node's log, and its catalog does not list them.
    HistoryReceived,
    /// A node is about to reconcile its shards with the cluster's metadata.
    ReconcileStarted,
    /// A leader has taken writes from its queue, and has not resolved them.
    WritesTaken,
}

/// Runs at each failpoint. An error fails the step, where it can still fail.
#[cfg(debug_assertions)]
pub type FailpointHook = std::sync::Arc<dyn Fn(Failpoint) -> std::io::Result<()> + Send + Sync>;

/// The hook of one store, if it has one.
#[derive(Clone, Default)]
pub struct Failpoints {
    /// Called by [`Self::reach`].
    #[cfg(debug_assertions)]
    pub hook: Option<FailpointHook>,
}

impl Failpoints {
    /// Runs the hook.
    #[inline]
    pub fn reach(&self, _point: Failpoint) -> Result<()> {
        #[cfg(debug_assertions)]
        if let Some(Err(error)) = self.hook.as_ref().map(|hook| hook(_point)) {
            return Err(crate::Error::new(crate::ErrorKind::Io, format_args!("{_point:?}: {error}")));
        }
        Ok(())
    }

    /// Runs the hook where the work must go on whatever it does.
    pub fn pass(&self, point: Failpoint) {
        let _ = crate::error::contain_panic(|| self.reach(point));
    }
}
