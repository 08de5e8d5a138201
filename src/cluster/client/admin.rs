//! The calls that look at the store as a whole, or change its layout.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use super::{Client, Target};
use crate::async_store::BackupLocation;
use crate::async_store::request::{CleanupState, JobState, Start, Steer};
use crate::cluster::wire::{all, own};
use crate::policy::PolicyRecord;
use crate::{JobStatus, Part, Policy, Reshard, ReshardPlan, Result, Split, SplitPlan, Status, Verification};

impl Client {
    pub async fn shards(&self) -> Result<Vec<Part>> {
        let assignments = call!(self.router, 0, Harmless, data.get_assignments(()))?.assignments;
        Ok(assignments.into_iter().filter_map(|assignment| assignment.shard).collect())
    }

    pub async fn status(&self) -> Result<Status> {
        call!(self.router, 0, Harmless, admin.get_status(()))?.try_into()
    }

    pub async fn verify(&self) -> Result<Verification> {
        call!(self.router, 0, Harmless, admin.verify(()))?.try_into()
    }

    pub async fn compact(&self) -> Result<()> {
        call!(self.router, 0, Harmless, admin.compact(()))
    }

    pub async fn create_backup(&self, dest: PathBuf) -> Result<BackupLocation> {
        let request = own::BackupRequest { path: dest.into_os_string().into_vec() };
        let own::BackupLocation { directory, node, address } =
            call!(self.router, Target::Seed, Never, admin.create_backup(request))?;
        Ok(BackupLocation { directory: OsString::from_vec(directory).into(), node, address: Some(address) })
    }

    pub async fn policy(&self) -> Result<Policy> {
        call!(self.router, 0, Harmless, admin.get_policy(())).map(Into::into)
    }

    pub async fn set_policy(&self, policy: Policy) -> Result<()> {
        call!(self.router, 0, Never, admin.set_policy(PolicyRecord::from(policy)))
    }

    pub async fn plan_split(&self, split: Split) -> Result<SplitPlan> {
        call!(self.router, 0, Harmless, admin.plan_split(own::Split::from(split))).map(Into::into)
    }

    pub async fn plan_reshard(&self, reshard: Reshard) -> Result<ReshardPlan> {
        call!(self.router, 0, Harmless, admin.plan_reshard(own::Reshard::from(reshard))).map(Into::into)
    }

    pub async fn check_reshard(&self, reshard: Reshard) -> Result<()> {
        call!(self.router, 0, Harmless, admin.check_reshard(own::Reshard::from(reshard)))
    }

    pub async fn start_job(&self, start: Start) -> Result<Option<JobStatus>> {
        Ok(call!(self.router, 0, Never, admin.start_job(own::StartJobRequest::from(start)))?
            .jobs
            .pop()
            .map(Into::into))
    }

    pub async fn jobs(&self) -> Result<Vec<JobStatus>> {
        Ok(all(call!(self.router, 0, Harmless, admin.list_jobs(()))?.jobs))
    }

    pub async fn watch_job(&self, id: u64, patience: Duration) -> Result<JobState> {
        call!(
            self.router,
            0,
            Harmless,
            admin.watch_job(own::WatchJobRequest { id, patience: Some(patience.into()) })
        )?
        .try_into()
    }

    pub async fn steer_job(&self, id: u64, steer: Steer) -> Result<()> {
        let request = own::SteerJobRequest { id, steer: Some(steer.into()) };
        match steer {
            // A cancel that comes late undoes no later call, and any node knows how the job ended.
            Steer::Cancel if self.router.is_cluster() => {
                call!(self.router, 0, Idempotent, admin.steer_job(request))
            }
            _ => call!(self.router, 0, Never, admin.steer_job(request)),
        }
    }

    pub async fn distribution(&self) -> Result<crate::Distribution> {
        call!(self.router, 0, Harmless, admin.get_distribution(()))
    }

    pub async fn relocate(&self, request: crate::ring::Relocation) -> Result<u64> {
        // Every copy of the request has the same nonce.
        let request = own::Relocation::from(request);
        Ok(call!(self.router, 0, Idempotent, admin.relocate(request))?.handoff)
    }

    pub async fn watch_cleanup(&self, patience: Duration) -> Result<CleanupState> {
        call!(self.router, 0, Harmless, admin.watch_cleanup(own::Patience::from(patience))).map(Into::into)
    }

    pub async fn steer_cleanup(&self, steer: Steer) -> Result<()> {
        call!(self.router, 0, Never, admin.steer_cleanup(own::Steer::from(steer)))
    }
}
