//! Appending and syncing.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::anchor::Anchors;
use crate::control::{Control, OWNER_STATE_BYTES_MAX};
use crate::error::{At, Error, Result};
use crate::record::{Entry, check_payload_bytes};
use crate::resume::Stop;
use crate::segment::{self, Place, Segment};
use crate::unsynced::UnsyncedFrames;

/// How large segments are. A record larger than a segment gets one of its own size.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The size of the first segment. It is small so that an idle log is cheap.
    pub segment_bytes_min: u64,
    /// Each segment is twice the size of the one before, up to this.
    pub segment_bytes_max: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { segment_bytes_min: 64 << 10, segment_bytes_max: 64 << 20 }
    }
}

/// What a retention policy needs to know of a segment.
#[derive(Clone, Copy, Debug)]
pub struct SegmentInfo {
    /// The offset after its last record.
    pub end: u64,
    /// The bytes that its records take.
    pub bytes: u64,
    /// When its last record was appended.
    pub written_at: SystemTime,
    /// When this process last appended to it, or opened it. Unlike `written_at`, no change of the
    /// system clock affects it.
    pub unchanged_since: Instant,
}

/// A log in one directory. Clones share it.
#[derive(Clone)]
pub struct Wal(pub(crate) Arc<Shared>);

/// Locks are taken in the order of these fields.
pub(crate) struct Shared {
    pub dir: PathBuf,
    /// Held across a sync, which runs without `state` so that appends and reads go on.
    pub sync_turn: Mutex<()>,
    pub state: Mutex<State>,
    /// Held from the start of an `fdatasync` until its failure has stopped the log. Linux reports a
    /// write-back error to one caller only, so a concurrent call could succeed without the data.
    pub sync_call: Mutex<()>,
    pub stop: RwLock<Option<Stop>>,
    pub synced: AtomicU64,
    pub committed: AtomicU64,
    /// Counts truncations, so that a reader knows when what it has buffered is stale.
    pub truncations: AtomicU64,
}

pub(crate) struct State {
    /// Never empty. All but the last are sealed: synced, and never written again.
    pub segments: VecDeque<Segment>,
    /// The last segment, once it has been written to.
    pub file: Option<Arc<File>>,
    pub control: Control,
    pub end: u64,
    pub anchors: Anchors,
    pub options: Options,
    pub unsynced: UnsyncedFrames,
    /// A failed append or an unfinished truncation has left bytes between the last record and this
    /// position of the last segment. It is 0 if there are none.
    pub garbage_end: u64,
    /// Why appends are refused, if they are.
    pub append_refusal: Option<String>,
}

impl State {
    pub fn start(&self) -> u64 {
        self.control.start.max(self.segments[0].base)
    }

    pub fn last(&self) -> &Segment {
        self.segments.back().expect("a log has a segment")
    }

    pub fn last_mut(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("a log has a segment")
    }

    /// The index of the segment that holds `offset`, or would get it next.
    pub fn index_of(&self, offset: u64) -> usize {
        self.segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)
    }

    pub fn end_of(&self, index: usize) -> u64 {
        self.segments.get(index + 1).map_or(self.end, |next| next.base)
    }

    pub fn writable_file(&mut self) -> Result<Arc<File>> {
        let file = match self.file.take() {
            Some(file) => file,
            None => Arc::new(self.last().open_for_writing()?),
        };
        Ok(self.file.insert(file).clone())
    }
}

impl Wal {
    /// The directory that holds the log.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// The offset of the oldest record that can be read.
    pub fn start(&self) -> u64 {
        self.0.state.lock().start()
    }

    /// The offset that the next record will get.
    pub fn end(&self) -> u64 {
        self.0.state.lock().end
    }

    /// Records below this offset survive a power cut.
    pub fn synced(&self) -> u64 {
        self.0.synced.load(SeqCst)
    }

    /// Records below this offset are never truncated.
    pub fn committed(&self) -> u64 {
        self.0.committed.load(SeqCst)
    }

    /// Raises [`Self::committed`]. It does no I/O, so after a crash the value may be an older one.
    pub fn commit(&self, end: u64) {
        self.0.committed.fetch_max(end, SeqCst);
    }

    /// Makes the log durable, and [`Self::committed`] with it.
    pub fn save_commit(&self) -> Result<()> {
        let mut state = self.lock_for_writing()?;
        self.sync_locked(&mut state)?;
        if state.control.committed < self.committed() {
            self.save_control(&mut state, |_| {})?;
        }
        Ok(())
    }

    /// Changes [`Options::segment_bytes_max`]. The last segment takes no records past the new limit.
    pub fn set_segment_bytes_max(&self, segment_bytes_max: u64) {
        self.0.state.lock().options.segment_bytes_max = segment_bytes_max;
    }

    /// Makes appends fail with `cause` until [`Self::allow_appends`]. All else keeps working.
    pub fn refuse_appends(&self, cause: &str) {
        self.0.state.lock().append_refusal = Some(cause.into());
    }

    /// Ends [`Self::refuse_appends`].
    pub fn allow_appends(&self) {
        self.0.state.lock().append_refusal = None;
    }

    /// Appends `entries` and returns the new end. Readers see them at once; they are durable after
    /// [`Self::sync`]. A failure appended nothing, though a log that it [stopped](Self::is_stopped)
    /// may show some of the entries if it is reopened before [`Self::resume`].
    pub fn append(&self, entries: &[Entry]) -> Result<u64> {
        entries.iter().try_for_each(|entry| check_payload_bytes(entry.payload.len()))?;
        let bytes: usize = entries.iter().map(Entry::framed_bytes).sum();
        if entries.is_empty() {
            return self.lock_for_writing().map(|state| state.end);
        }
        let mut state = self.lock_for_writing()?;
        if let Some(cause) = &state.append_refusal {
            return Err(Error::Stopped { cause: cause.clone() });
        }
        let segment_bytes_max = state.options.segment_bytes_max;
        if !state.last().has_room_for(bytes as u64, segment_bytes_max) {
            let doubled = (state.last().capacity * 2).min(segment_bytes_max);
            let base = state.end;
            self.roll(&mut state, base, doubled, bytes as u64)?;
        }
        let file = self.reopen_tail(&mut state)?;

        let (first, synced) = (state.end, self.synced());
        let segment = state.last_mut();
        let mut frames = Vec::with_capacity(bytes);
        for (entry, offset) in entries.iter().zip(first..) {
            entry.frame(offset, synced, segment.salt, &mut frames);
        }
        let position = segment.used;
        if let Err((written_end, error)) = segment.write_frames(&file, &frames) {
            state.garbage_end = written_end;
            self.stop(&error);
            return Err(error);
        }
        segment.mark(Place { offset: first, position });
        segment.used += bytes as u64;
        (segment.written_at, segment.unchanged_since) = (SystemTime::now(), Instant::now());
        state.end += entries.len() as u64;
        state.unsynced.push(position, first + entries.len() as u64, frames);
        Ok(state.end)
    }

    /// Returns once the records below `end` are durable. Concurrent callers share one sync.
    pub fn sync(&self, end: u64) -> Result<()> {
        if self.synced() >= end {
            return Ok(());
        }
        let _turn = self.0.sync_turn.lock();
        if self.synced() >= end {
            return Ok(());
        }
        let (file, path, end) = {
            let mut state = self.lock_for_writing()?;
            (state.writable_file()?, state.last().path.clone(), state.end)
        };
        self.sync_file(&file, &path)?;
        self.mark_synced(&mut self.0.state.lock(), end);
        Ok(())
    }

    /// Makes an unused log start at `offset`, without a sync. The start is durable with the first
    /// record; until then a crash may put it back to 0.
    ///
    /// After an I/O error the log starts at `offset` all the same, and is stopped.
    pub fn begin_at(&self, offset: u64) -> Result<()> {
        let mut state = self.0.state.lock();
        if state.end != 0 {
            return Err(Error::Invalid("only an unused log can choose its first offset".into()));
        }
        let file = self.check_running().and_then(|()| self.reopen_tail(&mut state));
        state.control.end_position = None;
        state.last_mut().base = offset;
        state.end = offset;
        self.commit(offset);
        let last = state.last();
        file.and_then(|file| last.write_header(&file).at(&last.path)).inspect_err(|error| self.stop(error))
    }

    /// What [`Self::save_owner_state`] last stored.
    pub fn owner_state(&self) -> Vec<u8> {
        self.0.state.lock().control.owner_state.clone()
    }

    /// Durably stores up to 2 KiB beside the log, such as a vote, after all earlier appends.
    pub fn save_owner_state(&self, owner_state: &[u8]) -> Result<()> {
        if owner_state.len() > OWNER_STATE_BYTES_MAX {
            return Err(Error::Invalid("a log's owner state takes at most 2 KiB".into()));
        }
        let mut state = self.lock_for_writing()?;
        self.sync_locked(&mut state)?;
        self.save_control(&mut state, |control| control.owner_state = owner_state.to_vec())
    }

    /// The segments that hold readable records, oldest first.
    pub fn segments(&self) -> Vec<SegmentInfo> {
        let state = self.0.state.lock();
        let all = state.segments.iter().enumerate().map(|(index, segment)| SegmentInfo {
            end: state.end_of(index),
            bytes: segment.used - segment::HEADER_BYTES,
            written_at: segment.written_at,
            unchanged_since: segment.unchanged_since,
        });
        all.filter(|info| info.bytes > 0 && info.end > state.start()).collect()
    }

    /// An upper estimate of the bytes of the records from `offset` on.
    pub fn bytes_from(&self, offset: u64) -> u64 {
        let state = self.0.state.lock();
        if offset >= state.end {
            return 0;
        }
        let index = state.index_of(offset);
        let used: u64 = state.segments.range(index..).map(|segment| segment.used).sum();
        used - state.segments[index].landmark(offset).position
    }

    /// Syncs, and records where the log ends, so that the next open need not scan and any bad
    /// record is known to be damage. The log can still be read and trimmed.
    pub fn seal(&self) -> Result<()> {
        let mut state = self.lock_for_writing()?;
        if state.control.end_position.is_none() {
            self.sync_locked(&mut state)?;
            let used = state.last().used;
            self.save_control(&mut state, |control| {
                control.end_position = Some(used);
                control.last_segment_bytes = used;
            })?;
        }
        state.file = None;
        Ok(())
    }

    /// [Seals](Self::seal) a log that will not grow again, and frees its preallocated space.
    pub fn seal_and_shrink(&self) -> Result<()> {
        self.seal()?;
        let mut state = self.lock_for_writing()?;
        let sealed = state.control.end_position.is_some();
        if sealed { state.last_mut().shrink() } else { Ok(()) }
    }

    /// [Seals](Self::seal) the log, and refuses all later changes through any clone.
    pub fn close(&self) -> Result<()> {
        let sealed = self.resume().and_then(|()| self.seal());
        let _state = self.0.state.lock();
        *self.0.stop.write() = Some(Stop::Closed);
        sealed
    }

    pub(crate) fn lock_for_writing(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.0.state.lock();
        self.check_running().map(|()| state)
    }

    fn sync_file(&self, file: &File, path: &Path) -> Result<()> {
        let _sync_call = self.0.sync_call.lock();
        self.check_running()?;
        self.stop_on_error(file.sync_data(), path)
    }

    pub(crate) fn mark_synced(&self, state: &mut State, end: u64) {
        self.0.synced.fetch_max(end, SeqCst);
        state.unsynced.discard_below(end);
    }

    /// The last segment, after withdrawing the control file's word on where the log ends.
    fn reopen_tail(&self, state: &mut State) -> Result<Arc<File>> {
        if state.control.end_position.is_some() {
            let capacity = state.last().capacity;
            self.save_control(state, |control| {
                control.end_position = None;
                control.last_segment_bytes = capacity;
            })?;
        }
        state.writable_file()
    }

    pub(crate) fn sync_locked(&self, state: &mut State) -> Result<()> {
        if self.synced() < state.end {
            self.sync_file(&*state.writable_file()?, &state.last().path)?;
            self.mark_synced(state, state.end);
        }
        Ok(())
    }

    /// A failure leaves `state.control` as it was, so the next save overwrites the slot that is in
    /// doubt, and never the only intact one.
    pub(crate) fn save_control(&self, state: &mut State, change: impl FnOnce(&mut Control)) -> Result<()> {
        let file = Control::open(&self.0.dir)?;
        let mut control = state.control.clone();
        control.synced = self.synced();
        control.committed = self.committed();
        change(&mut control);
        self.stop_on_error(control.save(&file), &Control::path(&self.0.dir))?;
        state.control = control;
        Ok(())
    }

    /// Seals the last segment and starts one at `base`, with room for `needed_bytes`. A base past
    /// the end starts the log afresh, and leaves the older segments for the caller to remove.
    pub(crate) fn roll(&self, state: &mut State, base: u64, capacity: u64, needed_bytes: u64) -> Result<()> {
        self.sync_locked(state)?;
        let number = state.last().number + 1;
        let Options { segment_bytes_min, segment_bytes_max } = state.options;
        let least = segment_bytes_min.min(segment_bytes_max).max(segment::HEADER_BYTES + needed_bytes);
        let create = |capacity| Segment::create(&self.0.dir, number, base, capacity);
        let (segment, file) = match create(capacity.max(least)) {
            // A nearly full disk may still have room for this write.
            Err(_) if capacity > least => create(least),
            created => created,
        }?;
        let afresh = base > state.end;
        self.save_control(state, |control| {
            control.last_segment = number;
            control.last_segment_bytes = segment.capacity;
            control.end_position = None;
            control.synced = base;
            if afresh {
                (control.first_segment, control.start) = (number, base);
            }
        })
        .inspect_err(|_| {
            if !self.is_stopped() {
                let _ = std::fs::remove_file(&segment.path);
            }
        })?;
        if state.last().capacity > segment_bytes_max && !afresh {
            // If this fails, the unused space only stays allocated until the segment is trimmed.
            let _ = state.last_mut().shrink();
        }
        state.segments.push_back(segment);
        state.file = Some(Arc::new(file));
        state.end = base;
        self.0.synced.fetch_max(base, SeqCst);
        if afresh {
            self.commit(base);
        }
        Ok(())
    }
}
