//! The children's databases before they serve: creating them, trusting them again after a
//! restart, and removing them.

use std::fs;
use std::sync::Arc;

use shardsplit_storage::{Db, Digest, Direction, Merged, ReadMode, Role, Span, View};
use shardsplit_wal::sync_dir;

use crate::crew::{BYTES_PER_SLICE, DONE, GO_ON, RECORDS_PER_SLICE, Shift};
use crate::error::{At, Error, Result};
use crate::failpoint::Failpoint;
use crate::record::{Checkpoint, JobRecord, Part, Strategy};
use crate::site::Site;

pub(crate) fn create(site: &Site, job: &JobRecord) -> Result<Vec<Arc<Db>>> {
    let create = |target: &Part| {
        let db = site.engine.create(&site.db_path(target.id), target.hashes, role(job))?;
        site.failpoints.reach(Failpoint::ChildCreated).map(|()| db)
    };
    let targets = job.targets.iter().map(create).collect::<Result<_>>()?;
    sync_dir(&site.databases()).at(&site.databases())?;
    Ok(targets)
}

fn role(job: &JobRecord) -> Role {
    Role::Staging { children: job.targets.len() }
}

pub(crate) fn open(site: &Site, job: &JobRecord, target: &Part) -> Result<Arc<Db>> {
    let path = site.db_path(target.id);
    Ok(match job.strategy() {
        Strategy::Copy => site.engine.open(&path, target.hashes, role(job))?,
        Strategy::Link => site.engine.open_linked(&path, target.hashes, role(job))?,
    })
}

/// Fails unless each child still has the flush that `checkpoint` rests on.
pub(crate) fn reopen(site: &Site, job: &JobRecord, checkpoint: &Checkpoint) -> Result<Vec<Arc<Db>>> {
    let reopen = |target: &Part| {
        let db = open(site, job, target)?;
        if db.staged()? < checkpoint.mark {
            return Err(Error::damaged(db.path(), "it has lost a flush that the catalog records"));
        }
        Ok(db)
    };
    job.targets.iter().map(reopen).collect()
}

/// Their databases must be closed.
pub(crate) fn remove(site: &Site, job: &JobRecord) -> Result<()> {
    let paths = job.targets.iter().flat_map(|target| [site.db_path(target.id), site.log_path(target.id)]);
    paths.chain([scratch(site, job)]).try_for_each(|path| Site::remove(&path))
}

/// Where the job writes table files before it ingests them.
pub(crate) fn scratch(site: &Site, job: &JobRecord) -> std::path::PathBuf {
    site.scratch().join(format!("job-{}", job.id))
}

pub(crate) fn clear_scratch(site: &Site, job: &JobRecord) -> Result<()> {
    let scratch = scratch(site, job);
    Site::remove(&scratch)?;
    fs::create_dir_all(&scratch).at(&scratch)
}

/// A task that reads all of `view`, and so checks the checksum of every block.
pub(crate) fn read_through(view: View) -> impl FnOnce(&Shift) -> Result<()> {
    move |shift| {
        let mut records = Merged::new([view.cursor(&Span::all(), Direction::Forward, ReadMode::Audit)])?;
        shift.work(|| {
            Ok(if records.visit(RECORDS_PER_SLICE, BYTES_PER_SLICE, |_, _| Ok(()))? { GO_ON } else { DONE })
        })
    }
}

/// A task that checks and sums every record of `view`.
pub(crate) fn digest(view: View) -> impl FnOnce(&Shift) -> Result<Digest> {
    move |shift| {
        let mut cursor = view.cursor(&Span::all(), Direction::Forward, ReadMode::Audit);
        let mut digest = Digest::default();
        shift.work(|| {
            for _ in 0..RECORDS_PER_SLICE {
                if !digest.add(&cursor)? {
                    return Ok(DONE);
                }
                cursor.advance();
            }
            Ok(GO_ON)
        })?;
        Ok(digest)
    }
}
