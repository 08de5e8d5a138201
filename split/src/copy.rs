//! The copy: handing out chunks, and landing what comes back.

use std::time::Instant;

use shardsplit_storage::Span;

use crate::chunk::{Chunk, Copied};
use crate::crew::Crew;
use crate::error::{ErrorKind, Result};
use crate::failpoint::Failpoint;
use crate::site::space_needed;
use crate::staging;
use crate::transfer::{POLL, Transfer};

impl Transfer<'_> {
    /// Returns once every span has landed.
    pub fn copy(&mut self) -> Result<()> {
        staging::clear_scratch(&self.context.site, &self.assignment.record)?;
        let mut crew = Crew::new(&self.context.settings, self.assignment.source_bytes()?);
        let copied = self.copy_with(&mut crew);
        // A pause keeps what the workers have read so far.
        if copied.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            crew.interrupt();
            while self.ledger.in_flight() > 0 {
                self.land_next(&crew)?;
            }
        }
        self.timeline.copied = Instant::now();
        copied
    }

    fn copy_with(&mut self, crew: &mut Crew<Copied>) -> Result<()> {
        self.estimate_total()?;
        let mut chunks = 0;
        while !self.ledger.is_complete() {
            while self.ledger.in_flight() < self.context.settings.workers
                && let Some(chunk) = self.next_chunk(chunks)?
            {
                crew.spawn(|shift| chunk.copy(shift))?;
                chunks += 1;
            }
            self.land_next(crew)?;
            self.keep_up(crew.pulse())?;
        }
        Ok(())
    }

    fn next_chunk(&mut self, number: u64) -> Result<Option<Chunk>> {
        let unclaimed = self.ledger.unclaimed();
        let Some(gap) = unclaimed.first() else { return Ok(None) };
        let (site, settings) = (&self.context.site, &self.context.settings);

        // Chunks shrink towards the end, so that the workers finish together.
        let bytes_max = settings.chunk_bytes * self.targets.len().div_ceil(2) as u64;
        let left = self.table_bytes_in(&unclaimed);
        // Each costs a file and a few syncs for every child.
        let bytes_min = settings.chunk_bytes / 16 * self.targets.len().div_ceil(8) as u64;
        let bytes = (left / (2 * settings.workers as u64)).clamp(bytes_min, bytes_max);
        // The job gives up before it has filled the disk, so that the parent's writes go on.
        site.check_space(space_needed(left.min(bytes * settings.workers as u64), 0))?;

        let sources = &self.assignment.sources;
        let share = bytes / sources.len() as u64;
        let span = sources.iter().fold(gap.clone(), |span, source| source.db().front_of(&span, share));
        let views: Vec<_> = sources.iter().map(|source| source.db().view()).collect();
        self.ledger.launch(span.clone(), self.offsets_of(&views));
        Ok(Some(Chunk {
            site: site.clone(),
            meter: self.job.0.meter.clone(),
            span,
            views,
            targets: self.assignment.record.targets.clone(),
            dbs: self.targets.clone(),
            stem: staging::scratch(site, &self.assignment.record).join(number.to_string()),
            bytes_max: bytes_max * 2,
        }))
    }

    fn land_next(&mut self, crew: &Crew<Copied>) -> Result<()> {
        let Some(copied) = crew.next(POLL)? else { return Ok(()) };
        self.reach(Failpoint::ChunkIngested)?;
        self.ledger.land(copied.span);
        self.landed_bytes += copied.bytes;
        self.estimate_total()
    }

    fn estimate_total(&self) -> Result<()> {
        let gaps = self.ledger.gaps();
        let mut total_bytes = self.landed_bytes + self.table_bytes_in(&gaps);
        for source in self.assignment.sources.iter().filter(|_| !gaps.is_empty()) {
            total_bytes += source.db().memtable_bytes()? / 2;
        }
        self.job.0.status.lock().total_bytes = total_bytes;
        Ok(())
    }

    fn table_bytes_in(&self, spans: &[Span]) -> u64 {
        let sources = self.assignment.sources.iter();
        sources.flat_map(|source| spans.iter().map(|span| source.db().table_bytes_in(span))).sum()
    }
}
