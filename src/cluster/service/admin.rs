//! The calls that look at the store as a whole, or change its layout.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use futures_util::TryFutureExt;
use tonic::Request;

use super::{Answer, answer};
use crate::Result;
use crate::async_store::BackupLocation;
use crate::async_store::embedded::blocking;
use crate::backup::resolve;
use crate::cluster::server::Node;
use crate::cluster::wire::all;
use crate::cluster::wire::error::failed;
use crate::cluster::wire::own::{self, admin_server};
use crate::error::refused;
use crate::policy::PolicyRecord;

fn parse<T, U: TryFrom<T, Error = crate::Error>>(
    request: Request<T>,
) -> std::result::Result<U, tonic::Status> {
    request.into_inner().try_into().map_err(failed)
}

#[tonic::async_trait]
impl admin_server::Admin for Arc<Node> {
    async fn get_status(&self, _: Request<()>) -> Answer<own::Status> {
        answer(self.embedded.status()).await
    }

    async fn verify(&self, _: Request<()>) -> Answer<own::Verification> {
        answer(self.embedded.verify()).await
    }

    async fn compact(&self, _: Request<()>) -> Answer<()> {
        answer(self.embedded.compact()).await
    }

    async fn backup(&self, request: Request<own::BackupRequest>) -> Answer<()> {
        self.create_backup(request).await.map(|response| response.map(drop))
    }

    async fn create_backup(&self, request: Request<own::BackupRequest>) -> Answer<own::BackupLocation> {
        let address = self.choose_own_address(&self.address_for(&request)?);
        let (backup_dir, path) = (self.options.backup_dir.clone(), request.into_inner().path);
        answer(async {
            let directory = blocking(move || confine(backup_dir, OsStr::from_bytes(&path).as_ref())).await?;
            let BackupLocation { directory, node, .. } = self.embedded.create_backup(directory).await?;
            Ok(own::BackupLocation { directory: directory.into_os_string().into_vec(), node, address })
        })
        .await
    }

    async fn get_policy(&self, _: Request<()>) -> Answer<PolicyRecord> {
        answer(self.embedded.policy()).await
    }

    async fn set_policy(&self, request: Request<PolicyRecord>) -> Answer<()> {
        answer(self.embedded.set_policy(request.into_inner().into())).await
    }

    async fn plan_split(&self, request: Request<own::Split>) -> Answer<own::SplitPlan> {
        answer(self.embedded.plan_split(parse(request)?)).await
    }

    async fn plan_reshard(&self, request: Request<own::Reshard>) -> Answer<own::ReshardPlan> {
        answer(self.embedded.plan_reshard(parse(request)?)).await
    }

    async fn check_reshard(&self, request: Request<own::Reshard>) -> Answer<()> {
        answer(self.embedded.check_reshard(parse(request)?)).await
    }

    async fn start_job(&self, request: Request<own::StartJobRequest>) -> Answer<own::Jobs> {
        answer(
            self.embedded
                .start_job(parse(request)?)
                .map_ok(|job| own::Jobs { jobs: all(Vec::from_iter(job)) }),
        )
        .await
    }

    async fn list_jobs(&self, _: Request<()>) -> Answer<own::Jobs> {
        answer(self.embedded.jobs().map_ok(|jobs| own::Jobs { jobs: all(jobs) })).await
    }

    async fn watch_job(&self, request: Request<own::WatchJobRequest>) -> Answer<own::JobState> {
        let own::WatchJobRequest { id, patience } = request.into_inner();
        answer(self.embedded.watch_job(id, patience.unwrap_or_default().into())).await
    }

    async fn steer_job(&self, request: Request<own::SteerJobRequest>) -> Answer<()> {
        let own::SteerJobRequest { id, steer } = request.into_inner();
        answer(self.embedded.steer_job(id, steer.unwrap_or_default().try_into().map_err(failed)?)).await
    }

    async fn watch_cleanup(&self, request: Request<own::Patience>) -> Answer<own::CleanupState> {
        answer(self.embedded.watch_cleanup(request.into_inner().into())).await
    }

    async fn steer_cleanup(&self, request: Request<own::Steer>) -> Answer<()> {
        answer(self.embedded.steer_cleanup(parse(request)?)).await
    }

    async fn get_distribution(&self, _: Request<()>) -> Answer<crate::Distribution> {
        answer(self.embedded.distribution()).await
    }

    async fn relocate(&self, request: Request<own::Relocation>) -> Answer<own::Relocated> {
        let relocate = self.embedded.run(|store| store.own_cluster()?.relocate(request.into_inner()));
        answer(relocate.map_ok(|handoff| own::Relocated { handoff })).await
    }
}

/// `path` as a place inside `folder`, with every link on the way followed.
fn confine(folder: Option<PathBuf>, path: &Path) -> Result<PathBuf> {
    let folder =
        folder.ok_or_else(|| refused("the server has no backup folder; start it with --backup-dir"))?;
    let outside = || {
        refused(format!(
            "{path:?} is not a place in the server's backup folder; give a name, such as `monday`"
        ))
    };
    if path.components().any(|part| part == Component::ParentDir) || path.as_os_str().len() > 4096 {
        return Err(outside());
    }
    let folder = resolve(&folder)?;
    resolve(&folder.join(path))
        .ok()
        .filter(|dest| dest.starts_with(&folder) && *dest != folder)
        .ok_or_else(outside)
}
