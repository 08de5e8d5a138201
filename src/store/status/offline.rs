//! What the directory of a cluster's node has while that node is not running.

use std::fmt;

use crate::core::Core;
use crate::{NodeId, Part, Result};

/// A node of a cluster that is not running. Whatever is read from it is of its own replicas alone, as
/// they were when it stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OfflineNode {
    /// Its id.
    pub id: NodeId,
    /// The shards of which it has no complete replica, in hash order.
    pub missing_shards: Vec<Part>,
}

impl OfflineNode {
    /// `None` if the store stands alone, or is a running node.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub(crate) fn inspect(core: &Core) -> Result<Option<Self>> {
        #[cfg(feature = "cluster")]
        if core.cluster().is_err()
            && let Some(member) = crate::cluster::read_member(core)?
        {
            // A replica that a handoff is still filling has only some of its shard's records.
            let is_complete = |shard: &crate::shard::Shard| {
                !shard.db.is_blank() && member.table.atlas.holds(member.node, shard.hashes)
            };
            let layout = core.layout.load();
            let missing = layout.shards()?.iter().filter(|shard| !is_complete(shard));
            return Ok(Some(Self {
                id: member.node,
                missing_shards: missing.map(|shard| shard.part()).collect(),
            }));
        }
        Ok(None)
    }

    /// Whether `shard_id` is among its missing shards.
    pub fn lacks_shard(&self, shard_id: crate::ShardId) -> bool {
        self.missing_shards.iter().any(|shard| shard.id == shard_id)
    }
}

impl fmt::Display for OfflineNode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "node {} of a cluster, which is not running", self.id)?;
        let ids: Vec<_> = self.missing_shards.iter().map(|shard| shard.id.to_string()).collect();
        match &ids[..] {
            [] => Ok(()),
            [id] => write!(f, " and does not have shard {id}"),
            _ => write!(f, " and does not have shards {}", ids.join(", ")),
        }
    }
}
