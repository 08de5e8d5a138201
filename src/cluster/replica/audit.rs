//! A replica's part in a verification: the digest of its records at the offset of an audit entry.

use std::time::Duration;

use super::Hosted;
use crate::async_store::embedded::TaskClass;
use crate::cluster::wire::peer;
use crate::cluster::{patiently, unavailable};
use crate::store::status::digest_of;
use crate::{Digest, Result};

/// A view keeps its files, and is dropped if no one has asked for it by then.
const VIEW_LIFETIME: Duration = Duration::from_secs(30);

impl Hosted {
    pub async fn digest(&self, audit: peer::Audit) -> Result<Digest> {
        patiently(async {
            self.group.reach(audit.end).await;
            Ok(())
        })
        .await?;
        let found =
            self.replica().audits.lock().extract_if(.., |(number, ..)| *number == audit.number).next();
        let (.., view) = found.ok_or_else(|| unavailable("the replica has skipped that offset"))?;
        TaskClass::Maintenance.run_blocking(move || digest_of(&view)).await
    }

    pub fn drop_old_views(&self) {
        self.replica().audits.lock().retain(|(_, taken, _)| taken.elapsed() < VIEW_LIFETIME);
    }
}
