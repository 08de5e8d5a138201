//! Removing records from either end. The control file changes first; the files then follow, here
//! or in recovery.

use std::sync::atomic::Ordering::SeqCst;

use crate::error::{Error, Result};
use crate::log::Wal;
use crate::segment::{Segment, remove_file};

impl Wal {
    /// Drops the records below `start`, or below the lowest anchor if that is lower, and removes
    /// the segments that hold no others. A start past the end makes the log continue from there.
    pub fn trim(&self, start: u64) -> Result<()> {
        let mut state = self.lock_for_writing()?;
        let start = state.anchors.lowest().map_or(start, |anchored| anchored.min(start));
        if start <= state.start() {
            return Ok(());
        }
        if start >= state.end && start > state.last().base {
            self.roll(&mut state, start, 0, 0)?;
        }
        self.sync_locked(&mut state)?;
        let first = state.index_of(start);
        let first_number = state.segments[first].number;
        self.commit(start);
        self.save_control(&mut state, |control| {
            control.start = start;
            control.first_segment = first_number;
        })?;
        let removed: Vec<Segment> = state.segments.drain(..first).collect();
        drop(state);
        removed.iter().try_for_each(|segment| remove_file(&segment.path))
    }

    /// Durably drops the records from `end` on. Committed records are refused. It must not run
    /// beside an append.
    pub fn truncate(&self, end: u64) -> Result<()> {
        if end < self.committed() {
            return Err(Error::Invalid(format!("offset {end} is committed, so it cannot be truncated")));
        }
        if end >= self.end() {
            return Ok(());
        }
        let place = self.locate(end)?;
        let _turn = self.0.sync_turn.lock();
        let mut state = self.lock_for_writing()?;
        self.sync_locked(&mut state)?;
        let index = state.index_of(end);
        let Segment { number, capacity, used, .. } = state.segments[index];
        self.save_control(&mut state, |control| {
            control.last_segment = number;
            control.last_segment_bytes = capacity;
            control.synced = end;
            control.end_position = Some(place.position);
            control.truncating = true;
        })?;

        self.0.truncations.fetch_add(1, SeqCst);
        self.0.synced.store(end, SeqCst);
        state.end = end;
        state.file = None;
        state.garbage_end = used;
        state.segments.truncate(index + 1);
        state.last_mut().forget_from(place);
        let mut follow = || {
            Segment::remove_unlisted(&self.0.dir, state.control.first_segment..=number)?;
            let file = state.writable_file()?;
            state.last().scrub(&file, used)?;
            state.garbage_end = 0;
            self.save_control(&mut state, |control| control.truncating = false)
        };
        follow().inspect_err(|error| self.stop(error))
    }
}
