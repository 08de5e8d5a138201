//! Splitting and merging without being asked.

mod decide;
mod gauge;
mod settings;
mod steward;

pub use self::settings::Policy;
pub(crate) use self::settings::PolicyRecord;
pub(crate) use self::steward::Steward;
use crate::{Error, HotKey, Job, Result, Store};

/// Why the policy has left a shard as it is, although that is past a threshold.
#[derive(Clone, Debug, PartialEq)]
pub enum Restraint {
    /// One partition key, which no split can divide, has nearly all its bytes or requests.
    /// `None` if it is a single record.
    Dominated(Option<HotKey>),
    /// The store has as many shards as the policy allows.
    ShardCap,
    /// Its last job was refused or has failed. It is tried again after the cooldown.
    Failed(Error),
}

/// # The policy
impl Store {
    /// When the store splits and merges by itself.
    pub fn policy(&self) -> Result<Policy> {
        #[cfg(feature = "cluster")]
        if let Ok(Some(cluster)) = self.core().cluster() {
            cluster.catch_up_with_table()?;
        }
        Ok(self.core().catalog.read()?.policy())
    }

    /// Checks `policy`, stores it, and follows it from now on. A job under way goes on.
    pub fn set_policy(&self, policy: Policy) -> Result<()> {
        policy.check().and_then(|()| self.steward().set_policy(policy))
    }

    /// Starts the job that the shards' sizes call for, with no hold time or cooldown. `None` if they
    /// call for none, or a job is running. Shards that are mostly dead are left to the
    /// [cleanup](Self::cleanup).
    ///
    /// This is for a process that ends too soon for the policy, such as a bulk load.
    pub fn apply_policy(&self) -> Result<Option<Job>> {
        self.core().catch_up()?;
        self.steward().apply_now()
    }
}
