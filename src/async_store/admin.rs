//! Looking at a store as a whole, copying it, and its policy.

use std::path::{Path, PathBuf};

use super::{AsyncStore, either};
use crate::{AsKey, NodeId, Part, Policy, Result, ShardId, Status, Verification};

/// Where a [backup](AsyncStore::create_backup) is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackupLocation {
    /// An absolute path, on the machine that took the backup.
    pub directory: PathBuf,
    /// In a cluster, the node that took it.
    pub node: Option<NodeId>,
    /// The `host:port` of the server that took it. `None` for a store in this process.
    pub address: Option<String>,
}

/// # The store as a whole
///
/// Each does what the [`Store`](crate::Store)'s method of the same name does.
impl AsyncStore {
    /// The shards that serve now, in hash order.
    pub async fn shards(&self) -> Result<Vec<Part>> {
        either!(self, backend => backend.shards().await)
    }

    /// The shard that owns `key` now.
    pub async fn shard_for(&self, key: impl AsKey) -> Result<ShardId> {
        let hash = key.as_key().hash();
        let owner = self.shards().await?.into_iter().find(|shard| shard.hashes.contains(hash));
        owner.map(|shard| shard.id).ok_or_else(crate::core::closed)
    }

    /// Sizes, rates and jobs.
    pub async fn status(&self) -> Result<Status> {
        either!(self, backend => backend.status().await)
    }

    /// Reads and checks everything.
    pub async fn verify(&self) -> Result<Verification> {
        either!(self, backend => backend.verify().await)
    }

    /// Rewrites every shard's tables, so that no overwritten or deleted record takes space.
    pub async fn compact(&self) -> Result<()> {
        either!(self, backend => backend.compact().await)
    }

    /// Makes `dest` a durable copy. A server takes `dest` as a path in its own backup directory. Of several
    /// addresses, the backup is on the first that can be reached.
    pub async fn backup(&self, dest: impl AsRef<Path>) -> Result<()> {
        self.create_backup(dest).await.map(drop)
    }

    /// Like [`Self::backup`], and returns where the backup is.
    pub async fn create_backup(&self, dest: impl AsRef<Path>) -> Result<BackupLocation> {
        let dest = dest.as_ref().to_owned();
        either!(self, backend => backend.create_backup(dest).await)
    }

    /// When the store splits and merges by itself.
    pub async fn policy(&self) -> Result<Policy> {
        either!(self, backend => backend.policy().await)
    }

    /// Checks `policy`, stores it, and follows it from now on.
    pub async fn set_policy(&self, policy: Policy) -> Result<()> {
        policy.check()?;
        either!(self, backend => backend.set_policy(policy).await)
    }
}
