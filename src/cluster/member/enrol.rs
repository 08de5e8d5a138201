//! Becoming a node: founding a cluster with a store that is in use, or joining one with an empty store.
//!
//! Either way one save of the catalog is the commit point. Before it the store stands alone, and
//! nothing that was prepared is in its way.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use prost::Message;
use shardsplit_split::{Failpoint, Site, Source};
use shardsplit_wal::{Entry, Kind, Wal};
use tokio::runtime::Handle;

use super::blanks::replace_with_blanks;
use super::{Cluster, Footing, metadata};
use crate::catalog::{Catalog, ShardRecord};
use crate::cluster::raft::decode;
use crate::cluster::wire::peer::amendment::Change;
use crate::cluster::wire::peer::{self, JoinRequest, Member, Table};
use crate::core::{Core, offline};
use crate::error::refused;
use crate::ring::Atlas;
use crate::shard::Shard;
use crate::{Error, ErrorKind, NodeId, PlacementRule, Result, parallel};

const FOUNDER: NodeId = 1;

/// Keeps writers waiting until it is dropped.
struct Held(Vec<Arc<Shard>>);

impl Held {
    fn all(core: &Core) -> Result<Self> {
        let shards = core.layout.load().shards()?.to_vec();
        shards.iter().for_each(|shard| shard.hold());
        Ok(Self(shards))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.iter().for_each(|shard| shard.release());
    }
}

fn new_metadata_log(site: &Site) -> Result<Wal> {
    Site::remove(&metadata::log_path(site))?;
    Ok(Wal::create(metadata::log_path(site), Default::default())?)
}

/// Makes `log` that of a group whose only voter is the founder, which campaigns as soon as it starts.
/// If it `is_complete`, a new replica can replay it all, and so gets the feed too.
fn enrol(log: &Wal, is_complete: bool) -> Result<()> {
    let floor =
        log.end().checked_sub(1).filter(|_| !is_complete).map(|offset| peer::LogId { term: 0, offset });
    let members =
        peer::Members { configs: vec![peer::members::Voters { nodes: vec![FOUNDER] }], nodes: vec![FOUNDER] };
    log.append(&[Entry { term: 0, kind: Kind::Membership, payload: &members.encode_to_vec() }])?;
    let vote = Some(peer::Vote { term: 0, node: FOUNDER, is_committed: true });
    Ok(log.save_owner_state(&peer::LogState { vote, floor, forgotten: None }.encode_to_vec())?)
}

/// Makes a store that stands alone the first node of a cluster. Its writers wait for a few syncs.
pub fn found(footing: Footing, runtime: &Handle) -> Result<Arc<Cluster>> {
    let (dispatcher, address) = (footing.dispatcher.clone(), footing.address.clone()?);
    let (core, _starting) = (&dispatcher.core, dispatcher.starting.lock());
    if let Some(cluster) = core.cluster()? {
        return Ok(cluster);
    }
    if let Some(job) = dispatcher.splitter.jobs().first() {
        let kind = if job.progress().paused { ErrorKind::Refused } else { ErrorKind::Unavailable };
        return Err(Error::new(
            kind,
            format_args!("its store is in job {}; let that end, or cancel it", job.id()),
        ));
    }
    let _trimming = core.trimming.lock();
    enrol(&new_metadata_log(&core.site)?, true)?;
    // A backup has the notes of its cluster, and entries of that cluster's terms.
    let is_original = core.catalog.read()?.epochs.is_empty();
    parallel::map(core.layout.load().shards()?, |shard| {
        if shard.db.clear_notes()? { shard.flush() } else { Ok(()) }
    })?;

    let (held, placement) = (Held::all(core)?, &footing.options.placement);
    parallel::map(&held.0, |shard| {
        shard.replay()?;
        enrol(&shard.origin.log, is_original && shard.origin.log.start() == 0)
    })?;
    core.site.failpoints.reach(Failpoint::LogsEnrolled)?;
    core.catalog.edit(|catalog| {
        let shards =
            catalog.shards.iter().map(|shard| ShardRecord { cleanup: None, generation: 0, ..shard.clone() });
        let table = Table {
            version: 1,
            catalog: Catalog {
                shards: shards.collect(),
                histories: Vec::new(),
                remnants: Vec::new(),
                history_gap_ms: 0,
                ..catalog.clone()
            },
            nodes: vec![peer::table::Node { id: FOUNDER, address, join_nonce: fastrand::u64(..) }],
            last_node: FOUNDER,
            voters: vec![FOUNDER],
            atlas: Atlas::found(
                footing.options.replicas as u32,
                placement.rule == Some(PlacementRule::Ring),
                placement.host(FOUNDER),
                held.0.iter().map(|shard| shard.part()),
            ),
            ..Table::default()
        };
        metadata::enter(
            catalog,
            &Member { cluster: fastrand::u64(..), node: FOUNDER, table, ..Member::default() },
        );
    })?;
    runtime.block_on(Cluster::start(footing)).inspect_err(|_| {
        go_offline(core);
        held.0.iter().for_each(|shard| shard.fail_requests(|_| offline()));
    })
}

pub(super) fn go_offline(core: &Core) {
    core.commons.offline.store(true, SeqCst);
    core.commons.replicated.store(true, SeqCst);
}

/// The node that the store is, by its catalog.
pub fn read_member(core: &Core) -> Result<Option<Member>> {
    core.catalog.read()?.member.clone().map(decode).transpose()
}

/// Whether the store is no node and has never been written to, like that of a node that has lost its disk.
pub fn is_new_store(core: &Core) -> bool {
    check_empty(core).is_ok() && core.catalog.read().is_ok_and(|catalog| catalog.member.is_none())
}

pub(super) fn check_empty(core: &Core) -> Result<()> {
    let (layout, catalog) = (core.layout.load(), core.catalog.read()?);
    match catalog.last_job == 0 && layout.shards()?.iter().all(|shard| shard.origin.log.end() == 0) {
        true => Ok(()),
        false => Err(refused(format!(
            "{} has been written to, and joining would discard that; join with a new directory, or have others join this one",
            core.site.dir.display()
        ))),
    }
}

/// The store takes the cluster's id, so that a cursor is good on every node.
pub(super) fn adopt(core: &Core, member: &Member) -> Result<()> {
    let (held, shared) = (Held::all(core)?, &member.table.catalog);
    check_empty(core)?;
    new_metadata_log(&core.site)?;
    core.catalog.edit(|catalog| catalog.next_shard = catalog.next_shard.max(shared.next_shard))?;
    let become_member = |catalog: &mut Catalog| {
        *catalog = Catalog {
            shards: catalog.shards.clone(),
            jobs: Vec::new(),
            next_shard: catalog.next_shard,
            ..shared.clone()
        };
        metadata::enter(catalog, member);
        go_offline(core);
    };
    replace_with_blanks(core, &held.0, &shared.shards, |_| false, become_member)?;
    core.store_id.store(shared.store_id, SeqCst);
    Ok(())
}

impl Cluster {
    /// Answers a node that wants to join.
    pub(in crate::cluster) async fn admit(&self, request: JoinRequest) -> Result<Member> {
        if request.cluster.is_some_and(|cluster| cluster != self.peers.cluster) {
            return Err(refused("it has become a node of another cluster"));
        }
        let node = self.request(Change::Join(request)).await?;
        Ok(Member {
            cluster: self.peers.cluster,
            node,
            table: Table::clone(&self.table()),
            ..Member::default()
        })
    }
}
