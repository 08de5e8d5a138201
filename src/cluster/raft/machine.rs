//! openraft's state machine, for a shard or for the metadata.
//!
//! A snapshot is only a promise until it is sent: openraft asks for one at every start and before
//! every purge, and reads nothing but its position. What is sent may be newer than was promised.
//! The receiver goes by the files, and skips the entries that they already hold.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use parking_lot::Mutex;
use shardsplit_storage::Db;
use tempfile::TempDir;
use tokio::sync::watch;

use super::{Applied, Entry, LogId, RaftLog, Types, end_of};
use crate::Result;
use crate::async_store::embedded::TaskClass;
use crate::catalog::CleanupRecord;
use crate::cluster::wire::peer;
use crate::shard::Shard;

/// How many entries one visit to the blocking pool applies.
const APPLIES_PER_VISIT_MAX: usize = 64;

/// What a group replicates. Its calls block, and come one at a time.
pub trait Subject: Send + Sync {
    fn applied(&self) -> Result<Applied>;
    /// The entry is committed, and durable here.
    fn apply(&self, entry: Entry) -> Result<()>;
    fn image(&self) -> Image;
    /// Durably becomes `image`.
    fn install(&self, image: Image) -> Result<()>;
    /// After a storage error: completes what that interrupted. It fails while storage still fails.
    fn recover(&self) -> Result<()>;
}

/// The contents of a snapshot.
pub enum Image {
    Metadata(Box<peer::Member>),
    /// A shard, as it will be when it is sent.
    Promised(Arc<Shard>),
    /// The folder is removed unless the database is installed.
    Received {
        db: Arc<Db>,
        cleanup: Option<CleanupRecord>,
        folder: TempDir,
    },
}

#[derive(Clone)]
pub struct Machine {
    subject: Arc<dyn Subject>,
    log: RaftLog,
    applied: Arc<watch::Sender<Option<LogId>>>,
    /// Held across each change. It is false once the group has stopped.
    is_open: Arc<Mutex<bool>>,
}

impl Machine {
    pub fn new(subject: Arc<dyn Subject>, log: RaftLog) -> Result<Self> {
        let applied = Arc::new(watch::Sender::new(subject.applied()?.last_log_id));
        Ok(Self { subject, log, applied, is_open: Arc::new(true.into()) })
    }

    pub fn watch(&self) -> watch::Receiver<Option<LogId>> {
        self.applied.subscribe()
    }

    /// Neither the subject nor the log changes after this.
    pub fn close(&self) {
        *self.is_open.lock() = false;
        self.log.close();
    }

    /// A state machine that replaces this closed one after a storage error. Watchers keep their
    /// channel, and calls that were queued for this one still fail.
    pub fn reopen(&self) -> Result<Self> {
        self.log.reopen(|| self.subject.recover())?;
        self.applied.send_replace(self.subject.applied()?.last_log_id);
        Ok(Self { is_open: Arc::new(true.into()), ..self.clone() })
    }

    async fn change(
        &self,
        class: TaskClass,
        change: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let machine = self.clone();
        class
            .run_blocking(move || {
                let is_open = machine.is_open.lock();
                if *is_open { change(&machine) } else { Err(crate::core::offline()) }
            })
            .await
            .map_err(io::Error::other)
    }

    fn snapshot(&self) -> io::Result<SnapshotOf<Types, Image>> {
        let meta = self.subject.applied().map_err(io::Error::other)?;
        Ok(openraft::Snapshot { meta, snapshot: self.subject.image() })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Image;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let applied = self.subject.applied().map_err(io::Error::other)?;
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut chunks = entries.ready_chunks(APPLIES_PER_VISIT_MAX);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.into_iter().collect::<io::Result<Vec<_>>>()?;
            self.change(TaskClass::Storage, |machine| {
                for (entry, responder) in chunk {
                    // Followers alone can commit an entry. The database must not outlast the log.
                    let id = entry.log_id;
                    machine.log.make_durable(id.index)?;
                    machine.subject.apply(entry)?;
                    machine.applied.send_replace(Some(id));
                    responder.into_iter().for_each(|responder| responder.send(()));
                }
                machine.log.shed(end_of(*machine.applied.borrow()), false);
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &Applied, image: Image) -> io::Result<()> {
        self.change(TaskClass::TrimLock, |machine| {
            machine.subject.install(image)?;
            // The log must not show its own uncommitted entries as those that the snapshot holds.
            let last = machine.subject.applied()?.last_log_id;
            last.map(|last| machine.log.raise_floor(last)).transpose()?;
            machine.applied.send_replace(last);
            Ok(())
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Image>>> {
        Ok(Some(self.snapshot()?).filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Image;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Image>> {
        self.snapshot()
    }
}
