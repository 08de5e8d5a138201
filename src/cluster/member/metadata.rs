//! The metadata group's state machine, and changing it.
//!
//! A node keeps its copy of the table in its own catalog, so one atomic save stores the table, how
//! far it is, and what the store takes from it: the policy, the pins and the counters.

use std::path::PathBuf;
use std::sync::Arc;

use openraft::EntryPayload;
use parking_lot::Mutex;
use prost::Message;
use shardsplit_split::Site;
use shardsplit_wal::{Kind, Wal};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Cluster;
use crate::catalog::{Catalog, PinRecord};
use crate::cluster::peer::{Lane, said};
use crate::cluster::raft::{self, Applied, Entry, Fate, Image, Proposal, RaftLog, Subject, decode, end_of};
use crate::cluster::wire::own::RequestId;
use crate::cluster::wire::peer::amendment::Change;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::{Amended, Amendment, Member, Table};
use crate::cluster::{RETRY_INTERVAL, patiently, unavailable};
use crate::core::Core;
use crate::{Error, ErrorKind, NodeId, Policy, Result};

pub struct Metadata {
    core: Arc<Core>,
    log: Wal,
    member: Mutex<Member>,
    table: watch::Sender<Arc<Table>>,
}

pub fn log_path(site: &Site) -> PathBuf {
    site.dir.join("cluster-log")
}

/// Makes `catalog` that of `member`.
pub fn enter(catalog: &mut Catalog, member: &Member) {
    let shared = &member.table.catalog;
    catalog.member = Some(member.encode_to_vec().into());
    (catalog.policy, catalog.pins) = (shared.policy, shared.pins.clone());
    catalog.oxia_map.clone_from(&shared.oxia_map);
    catalog.next_shard = catalog.next_shard.max(shared.next_shard);
    catalog.last_job = catalog.last_job.max(shared.last_job);
}

impl Metadata {
    pub fn open(core: Arc<Core>) -> Result<(Arc<Self>, RaftLog)> {
        let member: Member = decode(core.catalog.read()?.member.clone().unwrap_or_default())?;
        let log = Wal::open(log_path(&core.site), Default::default())?;
        let table = watch::Sender::new(Arc::new(member.table.clone()));
        Ok((
            Arc::new(Self { core, log: log.clone(), member: member.into(), table }),
            RaftLog::open(log, None)?,
        ))
    }

    /// The ids of the node and of its cluster.
    pub fn identity(&self) -> (NodeId, u64) {
        let member = self.member.lock();
        (member.node, member.cluster)
    }

    pub fn table(&self) -> Arc<Table> {
        self.table.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Table>> {
        self.table.subscribe()
    }

    /// A node has a table from its joining, and then replays older ones. It never goes back to those.
    fn advance(&self, applied: &Applied, table: Option<Table>) -> Result<()> {
        let mut next = Member { applied: applied.into(), ..self.member.lock().clone() };
        if let Some(table) = table.filter(|table| table.version > next.table.version) {
            next.table = table;
        }
        self.core.catalog.edit(|catalog| enter(catalog, &next))?;
        self.table.send_replace(Arc::new(next.table.clone()));
        *self.member.lock() = next;
        Ok(())
    }
}

impl Subject for Metadata {
    fn applied(&self) -> Result<Applied> {
        Ok((&self.member.lock().applied).into())
    }

    fn apply(&self, entry: Entry) -> Result<()> {
        let mut applied = self.applied()?;
        raft::advance(&mut applied, &entry);
        let table = if let EntryPayload::Normal(proposal) = entry.payload {
            Some(decode(proposal.payload)?)
        } else {
            None
        };
        self.advance(&applied, table)?;
        self.log.commit(end_of(applied.last_log_id));
        Ok(())
    }

    fn recover(&self) -> Result<()> {
        // This rewrites the catalog if its last save has failed.
        self.core.catalog.edit(|_| ())
    }

    fn image(&self) -> Image {
        Image::Metadata(self.member.lock().clone().into())
    }

    fn install(&self, image: Image) -> Result<()> {
        let Image::Metadata(other) = image else {
            return Err(unavailable("the metadata cannot take a shard's snapshot"));
        };
        self.advance(&(&other.applied).into(), Some(other.table))
    }
}

impl Cluster {
    /// As the coordinator: applies `change` to the latest table, and commits the result directly
    /// after that table. So no change can undo another, even one by a deposed coordinator.
    pub(super) async fn amend<T>(&self, change: impl FnOnce(&mut Table) -> Result<T>) -> Result<(T, u64)> {
        let group = &self.metadata_group;
        patiently(async {
            let _amending = self.amending.lock().await;
            group.reach(group.read_end(false).await?).await;
            let previous = group.applied().borrow().ok_or_else(|| group.leaderless())?;
            let latest = self.table();
            let mut next = Table::clone(&latest);
            let result = change(&mut next)?;
            if next != *latest {
                next.version += 1;
                let (_, fate) =
                    group.propose(Proposal::new(Kind::Data, &next), group.leader().term, previous).await;
                if fate.await != Fate::Applied {
                    return Err(group.leaderless());
                }
            }
            Ok((result, next.version))
        })
        .await
    }

    /// Like [`Self::amend`], for a change that cannot be refused.
    pub(super) async fn edit(&self, change: impl FnOnce(&mut Table)) -> Result<()> {
        let infallibly = |table: &mut Table| {
            change(table);
            Ok(())
        };
        self.amend(infallibly).await.map(drop)
    }

    pub(super) async fn amend_as_asked(&self, amendment: Amendment) -> Result<Amended> {
        let change = amendment.change.ok_or_else(|| unavailable("the change is of no known kind"))?;
        let apply = |table: &mut Table| table.amend_once(amendment.id, change, |node| self.is_live(node));
        let (outcome, version) = self.amend(apply).await?;
        Ok(Amended { result: outcome?, version })
    }

    /// Has the coordinator make `change` once, and waits until this node's table shows it.
    pub(super) async fn request(&self, change: Change) -> Result<u64> {
        let visa = self.caller.issue();
        let id = match &change {
            // Every round of the keeper may send this again, and a late copy changes nothing.
            Change::Reclaimed(_) => None,
            // The client may send it to other nodes too.
            Change::Relocate(request) if request.nonce != 0 => {
                Some(RequestId { caller: request.nonce, number: 1, ended_below: 1 })
            }
            _ => visa.id(),
        };
        let amendment = Amendment { change: Some(change), id };
        let mut hindrance = None;
        let requested = patiently(async {
            loop {
                let amended = match self.metadata_group.leads() {
                    true => self.amend_as_asked(amendment.clone()).await,
                    false => {
                        let ask = Ask::Amend(amendment.clone());
                        said!(self.metadata_group.ask_leader(Lane::Pulse, ask).await, Amended)
                    }
                };
                match amended {
                    Err(error) if error.kind() == ErrorKind::Unavailable => hindrance = Some(error),
                    amended => {
                        let Amended { result, version } = amended?;
                        let _ = self.metadata.watch().wait_for(|table| table.version >= version).await;
                        return Ok(result);
                    }
                }
                sleep(RETRY_INTERVAL).await;
            }
        });
        requested.await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => {
                let cause = hindrance.unwrap_or(error);
                Error::new(ErrorKind::Io, format_args!("the change may or may not have been made: {cause}"))
            }
            _ => error,
        })
    }

    pub(in crate::cluster) fn request_blocking(self: &Arc<Self>, change: Change) -> Result<u64> {
        let cluster = self.clone();
        self.wait_for(async move { cluster.request(change).await })
    }

    /// This node's copy of the table, and each later one.
    pub(in crate::cluster) fn watch_table(&self) -> watch::Receiver<Arc<Table>> {
        self.metadata.watch()
    }

    /// Returns once this node's table has every change that has been acknowledged.
    pub fn catch_up_with_table(&self) -> Result<()> {
        let group = self.metadata_group.clone();
        self.wait_for(patiently(async move {
            group.catch_up().await;
            Ok(())
        }))
    }

    pub fn set_policy(self: &Arc<Self>, policy: Policy) -> Result<()> {
        self.request_blocking(Change::Policy(policy.into())).map(drop)
    }

    pub fn set_pin(self: &Arc<Self>, pin: PinRecord) -> Result<()> {
        self.request_blocking(Change::Pin(pin)).map(drop)
    }

    pub fn remove_pin(self: &Arc<Self>, name: &str) -> Result<bool> {
        Ok(self.request_blocking(Change::Unpin(name.into()))? > 0)
    }
}
