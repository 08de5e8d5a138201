//! The `link` strategy: in place of the copy, each child shares the parent's table files.
//!
//! Such a child is one chunk that covers every key, so the tail and the fence go as for a copy.

use std::fs::{self, File};
use std::sync::Arc;

use shardsplit_storage::Db;
use shardsplit_wal::sync_dir;

use crate::error::{At, Result};
use crate::failpoint::Failpoint;
use crate::record::{Inheritance, JobRecord};
use crate::site::Site;
use crate::staging;

/// Children that hold all that `parent` holds now, and none of its metadata.
pub(crate) fn create(site: &Site, job: &JobRecord, parent: &Db) -> Result<(Vec<Arc<Db>>, Inheritance)> {
    staging::clear_scratch(site, job)?;
    let mut children: Vec<Arc<Db>> = Vec::new();
    for target in &job.targets {
        // A checkpoint that is cut short leaves a folder beside its own.
        let (made, path) = (staging::scratch(site, job).join("child"), site.db_path(target.id));
        // The parent is flushed only once, and all the siblings get the same files.
        children.first().map_or(parent, Arc::as_ref).checkpoint(&made)?;
        fs::rename(&made, &path).at(&path)?;
        children.push(staging::open(site, job, target)?);
        site.failpoints.reach(Failpoint::ChildLinked)?;
    }
    sync_dir(&site.databases()).at(&site.databases())?;

    let levels = children[0].levels()?;
    for table in levels.tables.iter().map(|table| children[0].path_of(table)) {
        // Some file systems do not persist a link count with the directory.
        File::open(&table).and_then(|file| file.sync_all()).at(&table)?;
    }
    children.iter().try_for_each(|child| child.forget_position())?;
    Ok((children, Inheritance::of(&levels)))
}
