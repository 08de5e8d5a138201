//! Filling the caches for the children, or the first reads after the fence would all miss.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};
use shardsplit_storage::{Db, Sample, Sampling};

use crate::crew::{DONE, GO_ON, Shift};
use crate::error::{At, Result};
use crate::transfer::{POLL, Transfer};

const READ_BYTES: usize = 128 << 10;
const SAMPLE_BYTES: usize = 4 << 20;
const SAMPLE_TIME_MAX: Duration = Duration::from_secs(1);
const LOOKUPS_PER_SLICE: usize = 8;

impl Transfer<'_> {
    /// Reads the children's tables back, and then repeats in them the lookups made meanwhile.
    pub fn warm(&mut self) -> Result<()> {
        let bytes = available_memory_bytes() / 2 / self.targets.len() as u64;
        let sources = &self.assignment.sources;
        let samplings: Vec<_> =
            sources.iter().map(|source| source.db().sample_lookups(SAMPLE_BYTES / sources.len())).collect();
        // Small children are read back too soon for a fair sample.
        let sampled_at = Instant::now() + (self.timeline.started.elapsed() / 2).min(SAMPLE_TIME_MAX);
        self.targets
            .clone()
            .into_iter()
            .try_for_each(|target| self.alongside([read_tables(target, bytes)]).map(drop))?;
        while Instant::now() < sampled_at && samplings.iter().any(Sampling::is_open) {
            std::thread::sleep(POLL);
            self.keep_up(0)?;
        }
        samplings.iter().try_for_each(|sampling| {
            self.alongside([look_up(sampling.take(), self.targets.clone())]).map(drop)
        })
    }
}

/// A task that reads up to `bytes` of tables into the page cache, from which RocksDB evicts them as
/// it writes them.
///
/// It keeps one small read in flight, for half of the time: a writer's sync waits behind whatever
/// the disk has queued, and read-ahead would queue megabytes.
fn read_tables(target: Arc<Db>, mut bytes: u64) -> impl FnOnce(&Shift) -> Result<()> {
    move |shift| {
        let mut tables = target.levels()?.tables.into_iter().map(|table| target.path_of(&table));
        let (mut open, mut buffer) = (None, vec![0; READ_BYTES]);
        shift.work(|| {
            let (path, file) = match &mut open {
                Some(open) => open,
                None => match tables.next() {
                    Some(path) => {
                        let file = match File::open(&path) {
                            // A compaction has replaced it.
                            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(GO_ON),
                            file => file.at(&path)?,
                        };
                        fadvise(&file, 0, None, Advice::Random).map_err(io::Error::from).at(&path)?;
                        open.insert((path, file))
                    }
                    None => return Ok(DONE),
                },
            };
            let started = Instant::now();
            match file.read(&mut buffer).at(path)? {
                0 => open = None,
                read => bytes = bytes.saturating_sub(read as u64),
            }
            Ok(if bytes == 0 { DONE } else { ControlFlow::Continue(started.elapsed().min(POLL)) })
        })
    }
}

/// A task that fills the block cache.
fn look_up(sample: Sample, targets: Vec<Arc<Db>>) -> impl FnOnce(&Shift) -> Result<()> {
    move |shift| {
        let mut remaining = None;
        shift.work(|| {
            let keys = remaining.get_or_insert_with(|| sample.keys().into_iter());
            for key in keys.by_ref().take(LOOKUPS_PER_SLICE) {
                targets.iter().try_for_each(|target| target.cache(key))?;
            }
            Ok(if keys.len() == 0 { DONE } else { GO_ON })
        })
    }
}

/// What the kernel could give to the page cache without swapping.
fn available_memory_bytes() -> u64 {
    let kib = |text: io::Result<String>| {
        text.ok()?
            .lines()
            .find_map(|line| line.strip_prefix("MemAvailable:"))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    kib(fs::read_to_string("/proc/meminfo")).unwrap_or(0u64) << 10
}
