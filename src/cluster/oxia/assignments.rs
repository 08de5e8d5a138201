//! Telling clients of the shards, and knowing those that they name.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use futures_util::{Stream, stream};
use parking_lot::RwLock;
use tonic::Code;

use super::lease::acquire_lease;
use super::{NAMESPACE, Result, failed, retired, shard_id};
use crate::async_store::embedded::blocking;
use crate::cluster::server::Node;
use crate::cluster::wire::{error, oxia};
use crate::core::{Core, in_a_cluster};
use crate::oxia_map::OxiaMap;
use crate::{HashRange, Part, SHARDS_MAX, ShardId};

/// Room for a whole map, and for as many ids that have left it.
const CACHED_IDS_MAX: usize = 2 * SHARDS_MAX;

/// The hashes of the ids that clients have been sent or have named, also after those have left the map.
#[derive(Default)]
pub struct HashRangeCache(RwLock<HashMap<ShardId, HashRange>>);

impl HashRangeCache {
    fn insert(&self, entries: &[Part]) {
        let mut cache = self.0.write();
        if cache.len() > CACHED_IDS_MAX {
            cache.clear();
        }
        cache.extend(entries.iter().map(|entry| (entry.id, entry.hashes)));
    }
}

/// The entries of the [clients' map](crate::oxia_map), in hash order.
///
/// In a cluster they come from the metadata alone. Nodes cut over at different times, so a map from a
/// node's own shards could be coarser than one that the client has had from another node.
pub fn read_entries(core: &Core) -> crate::Result<Vec<Part>> {
    in_a_cluster!(core, cluster => {
        let table = cluster.watch_table().borrow().clone();
        return Ok(table.catalog.oxia_map.list_entries(table.catalog.list_shards()))
    });
    loop {
        let (catalog, layout) = (core.catalog.read()?, core.layout.load_full());
        // The layout may be ahead of the catalog by a cutover, but must not be ahead by a whole job.
        if Arc::ptr_eq(&catalog, &core.catalog.read()?) {
            return Ok(catalog.oxia_map.list_entries(layout.shards()?.iter().map(|shard| shard.part())));
        }
    }
}

/// Like [`read_entries`], with every change that any node has sent to a client.
pub fn read_latest_entries(core: &Core) -> crate::Result<Vec<Part>> {
    in_a_cluster!(core, cluster => cluster.catch_up_with_table()?);
    read_entries(core)
}

/// The assignments now, and after each split and election. A slow client skips to the newest.
pub async fn watch(
    node: Arc<Node>,
    own_address: String,
) -> Result<impl Stream<Item = Result<oxia::ShardAssignments>> + use<>> {
    let lease = acquire_lease(&node).await.map_err(failed)?;
    let state = (node, own_address, lease, Vec::new());
    Ok(stream::try_unfold(state, |(node, own_address, lease, sent)| async move {
        loop {
            let cluster = node.cluster();
            let rerouted = node.store().core().commons.rerouted.listen();
            let elected =
                OptionFuture::from(cluster.as_ref().map(|cluster| cluster.peers.elections.listen()));
            let mut tables = cluster.map(|cluster| cluster.watch_table());
            let core = node.store().core().clone();
            let entries = blocking(move || read_entries(&core)).await.map_err(failed)?;
            let leaders = node.assignments(&own_address).map_err(failed)?;
            let assign = |&entry: &Part| {
                let index = leaders.partition_point(|(shard, _)| shard.hashes.max < entry.hashes.min);
                (entry, leaders[index].1.clone())
            };
            let assignments: Vec<_> = entries.iter().map(assign).collect();
            if assignments != sent {
                node.oxia.hash_ranges.insert(&entries);
                return Ok(Some((message(&assignments), (node, own_address, lease, assignments))));
            }
            tokio::select! {
                () = rerouted => {}
                Some(()) = elected => {}
                Some(Ok(())) = OptionFuture::from(tables.as_mut().map(|tables| tables.changed())) => {}
            }
        }
    }))
}

fn message(shards: &[(Part, String)]) -> oxia::ShardAssignments {
    let assignment = |(Part { id, hashes }, leader): &(Part, String)| oxia::ShardAssignment {
        shard: *id as i64,
        leader: leader.into(),
        int32_hash_range: Some(oxia::Int32HashRange {
            min_hash_inclusive: hashes.min,
            max_hash_inclusive: hashes.max,
        }),
    };
    let namespace = oxia::NamespaceShardsAssignment {
        assignments: shards.iter().map(assignment).collect(),
        shard_key_router: oxia::ShardKeyRouter::Xxhash3.into(),
        key_sorting: oxia::KeySorting::Natural.into(),
    };
    oxia::ShardAssignments { namespaces: [(NAMESPACE.into(), namespace)].into() }
}

impl Node {
    /// Like [`Self::hashes_of`], but sends the caller on if another node leads the shard. An id that is
    /// not a serving shard's is served by any replica, so that a split or a merge makes no client back off.
    pub(super) fn led_hashes_of(&self, shard: Option<i64>) -> Result<HashRange> {
        let (hashes, id) = (self.hashes_of(shard)?, shard_id(shard)?);
        let owner = self.store().core().layout.load().owner_of(hashes.min).map_err(failed)?.origin.id;
        match owner == id {
            true => self.check_leading(id).map(|()| hashes),
            false if self.cluster().is_some_and(|cluster| !cluster.holds(hashes)) => Err(retired(id)),
            false => Ok(hashes),
        }
    }

    /// The hashes of the shard that a request names, even if that has retired.
    pub(super) fn hashes_of(&self, shard: Option<i64>) -> Result<HashRange> {
        let id = shard_id(shard)?;
        if let Some(hashes) = self.oxia.hash_ranges.0.read().get(&id) {
            return Ok(*hashes);
        }
        let core = self.store().core();
        let origins = core.layout.load().origins().map_err(failed)?;
        let parents = origins.iter().flat_map(|origin| &origin.parents);
        let mut known = read_entries(core)
            .map_err(failed)?
            .into_iter()
            .chain(origins.iter().map(|origin| Part { id: origin.id, hashes: origin.hashes }))
            .chain(parents.map(|parent| Part { id: parent.id, hashes: parent.hashes }));
        let named_after = OxiaMap::to_shard_id(id);
        match known.find(|known| known.id == id) {
            Some(entry) => {
                self.oxia.hash_ranges.insert(&[entry]);
                Ok(entry.hashes)
            }
            None if origins.last().is_some_and(|newest| named_after <= newest.id) => Err(retired(id)),
            // `SplitShard` names the children before they serve.
            None if self
                .store()
                .jobs()
                .iter()
                .flat_map(|job| job.children())
                .any(|child| child.id == named_after) =>
            {
                Err(error::oxia(
                    Code::Unavailable,
                    "NOT_INITIALIZED",
                    &format!("shard {id} does not serve yet"),
                ))
            }
            // Another node has told the client of a shard that this one has yet to hear of.
            None if self.cluster().is_some() => {
                Err(error::turned_away(&format!("this node has no shard {id} yet")))
            }
            None => Err(error::oxia(Code::NotFound, "SHARD_NOT_FOUND", &format!("there is no shard {id}"))),
        }
    }
}
