//! A shard's group on this node.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use shardsplit_split::{Failpoint, JobRecord, Site};
use shardsplit_storage::Db;
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::control::Order;
use super::sequencer::Sequencer;
use super::{Caller, Replica};
use crate::Result;
use crate::async_store::embedded::blocking;
use crate::catalog::Catalog;
use crate::cluster::peer::{Peers, snapshot};
use crate::cluster::raft::{Applied, Change, Entry, Group, Image, LogId, Subject, end_of};
use crate::cluster::wire::peer;
use crate::cluster::{patiently, unavailable};
use crate::core::Core;
use crate::shard::Shard;

pub struct Hosted {
    pub group: Arc<Group>,
    /// How much another replica's job wants the writers slowed, as the bits of a float.
    pub others_rest_ratio: AtomicU64,
    slot: Arc<Slot>,
    orders: mpsc::UnboundedSender<(Order, oneshot::Sender<Result<peer::Directed>>)>,
    stopping: CancellationToken,
    sequencer: Mutex<Option<JoinHandle<()>>>,
}

/// The shard as it is now: a snapshot replaces it.
pub(super) struct Slot {
    core: Arc<Core>,
    shard: ArcSwap<(Arc<Shard>, Arc<Replica>)>,
}

impl Hosted {
    pub async fn start(
        core: Arc<Core>,
        peers: &Arc<Peers>,
        caller: Arc<Caller>,
        shard: Arc<Shard>,
    ) -> Result<Arc<Self>> {
        let id = shard.origin.id;
        let (slot, log) = blocking(move || {
            let log = shard.replica()?.open_log(&shard)?;
            Ok((Slot::new(core, shard)?, log))
        })
        .await?;
        let (orders, inbox) = mpsc::unbounded_channel();
        let hosted = Arc::new(Self {
            group: Group::start(id, peers, log, slot.clone()).await?,
            others_rest_ratio: 0.into(),
            slot,
            orders,
            stopping: CancellationToken::new(),
            sequencer: Mutex::default(),
        });
        let sequencer = Sequencer::new(hosted.clone(), peers.clone(), caller, inbox);
        *hosted.sequencer.lock() = Some(tokio::spawn(sequencer.run(hosted.stopping.clone())));
        Ok(hosted)
    }

    /// The writes that it has not answered are back in the shard's queue after this.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let sequencer = self.sequencer.lock().take();
        if let Some(sequencer) = sequencer {
            let _ = sequencer.await;
        }
        self.group.stop().await;
    }

    pub fn shard(&self) -> Arc<Shard> {
        self.slot.shard.load().0.clone()
    }

    pub fn replica(&self) -> Arc<Replica> {
        self.slot.shard.load().1.clone()
    }

    /// Has the sequencer carry `directive` out between two writes. Only a leader does.
    pub async fn direct(&self, directive: peer::Directive) -> Result<peer::Directed> {
        self.order(Order::Direct(directive.into())).await
    }

    pub async fn change_members(&self, change: Change, since: Option<LogId>) -> Result<()> {
        self.order(Order::ChangeMembers(change, since)).await.map(drop)
    }

    async fn order(&self, order: Order) -> Result<peer::Directed> {
        let (reply, answer) = oneshot::channel();
        let _ = self.orders.send((order, reply));
        patiently(async { answer.await.map_err(|_| self.group.leaderless())? }).await
    }
}

impl Slot {
    pub fn new(core: Arc<Core>, shard: Arc<Shard>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { core, shard: ArcSwap::from_pointee((shard.clone(), shard.replica()?)) }))
    }

    /// Replaces a database that RocksDB has stopped for good by a checkpoint of its last flush, with
    /// the same entries applied.
    fn reopen_database(&self) -> Result<()> {
        let (site, (old, old_replica)) = (&self.core.site, (**self.shard.load()).clone());
        let has_shard =
            |job: &JobRecord| job.sources.iter().chain(&job.targets).any(|part| *part == old.part());
        if self.core.catalog.read()?.jobs.iter().any(has_shard) {
            return Err(unavailable(format_args!(
                "a job still uses the database of shard {}",
                old.origin.id
            )));
        }
        let (directory, cleanup) = (snapshot::new_folder(site, old.part())?, old.cleanup());
        // RocksDB creates the directory of a checkpoint itself.
        Site::remove(directory.path())?;
        old.db.checkpoint_flushed(directory.path())?;
        let new = old.with_db(snapshot::open_database(site, old.part(), directory.path(), cleanup)?, cleanup);
        let applied_end = end_of(old_replica.applied(&old.db).last_log_id);
        new.replica()?.replay_while(&new, |offset| offset < applied_end)?;
        self.replace_database(new, directory, |_| {})
    }

    /// Switches to `new`, whose database is in `directory`, with one save of the catalog that also
    /// makes `change`. The old database stays where it is, for its readers. No job has the shard.
    fn replace_database(
        &self,
        new: Arc<Shard>,
        directory: TempDir,
        change: impl FnOnce(&mut Catalog),
    ) -> Result<()> {
        let (core, old) = (&self.core, self.shard.load().0.clone());
        let (replica, generation) = (new.replica()?, snapshot::generation_of(directory.path()));
        let trimming = core.trimming.lock();
        core.catalog.adopt_directory(directory, |catalog| {
            let listed = catalog.shards.iter_mut().find(|listed| listed.id == old.origin.id);
            let listed = listed.ok_or_else(|| unavailable("the shard has been replaced"))?;
            (listed.generation, listed.cleanup) = (generation, new.cleanup());
            change(catalog);
            Ok(())
        })?;
        core.site.failpoints.pass(Failpoint::SnapshotInstalled);
        Db::disown_cache([&*old.db].into_iter(), [&*new.db].into_iter());
        core.change_layout(|layout| layout.replace(1, std::slice::from_ref(&new)));
        drop(trimming);
        self.shard.store(Arc::new((new, replica)));
        core.parents.lock().push((old.origin.id, old.db.clone(), true));
        core.commons.announce_layout();
        Ok(())
    }
}

impl Subject for Slot {
    fn applied(&self) -> Result<Applied> {
        let (shard, replica) = &**self.shard.load();
        Ok(replica.applied(&shard.db))
    }

    fn apply(&self, entry: Entry) -> Result<()> {
        if matches!(entry.payload, openraft::EntryPayload::Blank) {
            self.core.site.failpoints.pass(Failpoint::TermOpened);
        }
        let (shard, replica) = &**self.shard.load();
        replica.apply(shard, entry)
    }

    fn recover(&self) -> Result<()> {
        if self.shard.load().0.db.needs_reopen() {
            self.reopen_database()?;
        }
        let shard = self.shard.load().0.clone();
        shard.flush()?;
        shard.replay()
    }

    fn image(&self) -> Image {
        Image::Promised(self.shard.load().0.clone())
    }

    fn install(&self, image: Image) -> Result<()> {
        #[cfg(test)]
        if let Image::Promised(other) = &image {
            return self.install(super::conformance::deliver(&self.core.site, other)?);
        }
        let Image::Received { db, cleanup, folder } = image else {
            return Err(unavailable("a shard takes only a snapshot that has been received"));
        };
        let new = self.shard.load().0.with_db(db, cleanup);
        self.replace_database(new.clone(), folder, |catalog| {
            let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            catalog.history_gap_ms = now_ms.max(catalog.history_gap_ms + 1);
        })?;
        tracing::info!(shard = new.origin.id, "took a snapshot from the leader");
        Ok(())
    }
}
