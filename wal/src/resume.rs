//! Stopping a log after an I/O error, and resuming it once the disk works again.

use std::io;
use std::path::Path;

use crate::error::{At, Error, Result};
use crate::log::{State, Wal};
use crate::segment::Segment;

/// Why a log refuses changes.
pub(crate) enum Stop {
    /// A write or sync failed with this error. The kernel may have dropped dirty pages, so a later
    /// sync proves nothing until they have been rewritten.
    Failed(String),
    Closed,
}

impl Wal {
    /// Whether a failed write or sync, or [`Self::close`], has ended all writing. If so, the last
    /// records may or may not be there when the log is reopened.
    pub fn is_stopped(&self) -> bool {
        self.0.stop.read().is_some()
    }

    /// Makes a log that an I/O error has [stopped](Self::is_stopped) writable again. It does nothing
    /// to a log that is not stopped.
    ///
    /// On success every record below [`Self::end`] is durable: those that no sync had covered are
    /// rewritten from memory, and none is dropped. A failed append or [`Self::save_owner_state`] has
    /// durably had no effect, and a truncation that had lowered the end is complete.
    ///
    /// It fails, and the log stays stopped, if the disk still fails or the log was closed.
    pub fn resume(&self) -> Result<()> {
        if !self.is_stopped() {
            return Ok(());
        }
        let _turn = self.0.sync_turn.lock();
        let mut state = self.0.state.lock();
        if !matches!(*self.0.stop.read(), Some(Stop::Failed(_))) {
            return self.check_running();
        }
        self.repair_files(&mut state)?;
        *self.0.stop.write() = None;
        Ok(())
    }

    /// Brings the files in line with `state`. Every step can be repeated, and a crash between two
    /// leaves a log that opens.
    fn repair_files(&self, state: &mut State) -> Result<()> {
        // A failed save may have reached the disk, and may list a segment that is removed next.
        self.save_control(state, |_| {})?;
        let listed = state.control.first_segment..=state.control.last_segment;
        state.segments.retain(|segment| listed.contains(&segment.number));
        Segment::remove_unlisted(&self.0.dir, listed)?;

        let (file, last) = (state.writable_file()?, state.last());
        // Only `begin_at` leaves a header unsynced.
        if self.synced() < last.base {
            last.write_header(&file).at(&last.path)?;
        }
        state.unsynced.rewrite_to(&file).at(&last.path)?;
        last.scrub(&file, state.garbage_end)?;
        state.garbage_end = 0;
        self.mark_synced(state, state.end);

        if state.control.truncating {
            self.save_control(state, |control| control.truncating = false)?;
        }
        Ok(())
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        match &*self.0.stop.read() {
            None => Ok(()),
            Some(Stop::Failed(cause)) => Err(Error::Stopped { cause: cause.clone() }),
            Some(Stop::Closed) => Err(Error::Stopped { cause: "it was closed".into() }),
        }
    }

    pub(crate) fn stop_on_error(&self, result: io::Result<()>, path: &Path) -> Result<()> {
        result.at(path).inspect_err(|error| self.stop(error))
    }

    pub(crate) fn stop(&self, cause: &Error) {
        self.0.stop.write().get_or_insert_with(|| Stop::Failed(cause.to_string()));
    }
}
