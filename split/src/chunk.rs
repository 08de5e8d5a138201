//! Copying one span of the sources into one table file for each target, which ingests it.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardsplit_storage::{Db, Direction, Merged, ReadMode, Role, Span, TableWriter, View};

use crate::crew::{BYTES_PER_SLICE, DONE, GO_ON, RECORDS_PER_SLICE, Shift};
use crate::error::Result;
use crate::failpoint::Failpoint;
use crate::record::Part;
use crate::site::Site;

/// A chunk ends early after this long, since it holds a snapshot and keeps the tail waiting.
const CHUNK_TIME_MAX: Duration = Duration::from_secs(4);
/// A rest is cut into naps, so that an interrupt or a new rate is soon noticed.
const NAP: Duration = Duration::from_millis(20);

/// Counts the table bytes that a job has copied, and holds them to its rate.
pub(crate) struct Meter {
    pub copied_bytes: AtomicU64,
    /// 0 for no limit.
    pub bytes_per_second_max: AtomicU64,
    /// Bytes that may be copied on top of the rate.
    exempt_bytes: AtomicU64,
    /// Bytes copied ahead of the rate, and when that was so.
    debt: Mutex<(f64, Instant)>,
}

impl Meter {
    pub fn new(copied_bytes: u64, bytes_per_second_max: Option<u64>) -> Self {
        Self {
            copied_bytes: copied_bytes.into(),
            bytes_per_second_max: bytes_per_second_max.unwrap_or(0).into(),
            exempt_bytes: 0.into(),
            debt: Mutex::new((0.0, Instant::now())),
        }
    }

    /// Lets the copy take `bytes` of new records on top of its rate, or a slow one would never end.
    pub fn exempt(&self, bytes: u64) {
        if self.bytes_per_second_max.load(Relaxed) > 0 {
            self.exempt_bytes.fetch_add(bytes, Relaxed);
        }
    }

    /// Counts `bytes`, and says how long to rest.
    fn charge(&self, bytes: u64) -> Duration {
        self.copied_bytes.fetch_add(bytes, Relaxed);
        let rate = self.bytes_per_second_max.load(Relaxed) as f64;
        if rate == 0.0 {
            return Duration::ZERO;
        }
        let (debt, since) = &mut *self.debt.lock();
        let now = Instant::now();
        let exempt = self.exempt_bytes.load(Relaxed).min(bytes);
        self.exempt_bytes.fetch_sub(exempt, Relaxed);
        // A little credit makes up for oversleeping.
        let credit_max = rate * NAP.as_secs_f64();
        *debt = (*debt - rate * (now - *since).as_secs_f64()).max(-credit_max) + (bytes - exempt) as f64;
        *since = now;
        Duration::from_secs_f64((*debt / rate).clamp(0.0, NAP.as_secs_f64()))
    }
}

pub(crate) struct Chunk {
    pub site: Arc<Site>,
    pub meter: Arc<Meter>,
    pub span: Span,
    /// One for each source.
    pub views: Vec<View>,
    pub targets: Vec<Part>,
    /// One for each target.
    pub dbs: Vec<Arc<Db>>,
    /// The files' paths, but for an extension.
    pub stem: PathBuf,
    /// The span was cut by an estimate, which does not see memtables.
    pub bytes_max: u64,
}

pub(crate) struct Copied {
    /// The front of the chunk's span, or all of it.
    pub span: Span,
    pub bytes: u64,
}

impl Chunk {
    pub fn copy(self, shift: &Shift) -> Result<Copied> {
        let options = self.site.engine.options(Role::Staging { children: self.targets.len() });
        let writer = |target: &Part| {
            TableWriter::new(
                &options,
                self.stem.with_extension(format!("{}.sst", target.id)),
                self.targets.len(),
            )
        };
        let mut writers: Vec<_> = self.targets.iter().map(writer).collect();
        let cursors =
            self.views.iter().map(|view| view.cursor(&self.span, Direction::Forward, ReadMode::Bulk));
        let mut records = Merged::new(cursors)?;

        let deadline = Instant::now() + CHUNK_TIME_MAX;
        let mut bytes = 0;
        shift.work(|| {
            let written: u64 = writers.iter().map(TableWriter::bytes).sum();
            let rest = self.meter.charge(written - std::mem::replace(&mut bytes, written));
            if bytes >= self.bytes_max || Instant::now() >= deadline {
                return Ok(DONE);
            }
            if !rest.is_zero() {
                return Ok(ControlFlow::Continue(rest));
            }
            let more = records.visit(RECORDS_PER_SLICE, BYTES_PER_SLICE, |key, value| {
                let hash = key.hash();
                writers[self.targets.partition_point(|target| target.hashes.max < hash)].add(key, value)
            })?;
            Ok(if more { GO_ON } else { DONE })
        })?;

        let next = records.first().and_then(|cursor| cursor.entry());
        let end = next.map_or(self.span.end, |(key, _)| key.0.to_vec());
        let written: u64 = writers.iter().map(TableWriter::bytes).sum();
        self.meter.charge(written - bytes);
        // The tail stays out of a span until it has landed, so the children can take it now.
        shift.each(writers.into_iter().zip(&self.dbs), |(writer, db)| {
            let Some(table) = writer.finish()? else { return Ok(()) };
            self.site.failpoints.reach(Failpoint::ChunkWritten)?;
            Ok(db.ingest(&table)?)
        })?;
        Ok(Copied { span: Span { start: self.span.start, end }, bytes: written })
    }
}
