//! Creating a log, and opening one after a clean close or a crash.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use crate::control::Control;
use crate::error::{At, Error, Result};
use crate::log::{Options, Shared, State, Wal};
use crate::record::Header;
use crate::segment::{self, Place, Segment, sync_dir};

impl Wal {
    /// Creates an empty log in the new directory `dir`. Its first record will have offset 0.
    pub fn create(dir: impl Into<PathBuf>, options: Options) -> Result<Self> {
        Self::create_with_room(dir, options, 0)
    }

    /// Like [`Self::create`], for a log that will soon take about `bytes`: it skips the small segments.
    pub fn create_with_room(dir: impl Into<PathBuf>, options: Options, bytes: u64) -> Result<Self> {
        let dir = dir.into();
        fs::create_dir(&dir).at(&dir)?;
        let capacity =
            bytes.min(options.segment_bytes_max).max(options.segment_bytes_min).max(segment::HEADER_BYTES);
        let (segment, file) = Segment::create(&dir, 0, 0, capacity)?;
        let mut control = Control::default();
        control.last_segment_bytes = capacity;
        finish_directory(&dir, &control)?;
        let log = Self::assemble(dir, options, control, [segment].into(), 0);
        log.0.state.lock().file = Some(Arc::new(file));
        Ok(log)
    }

    /// Opens the log in `dir`, and makes all that it holds durable.
    ///
    /// After a crash it scans the last segment and cuts a torn tail. A bad record that is known to
    /// have been synced is damage instead: an error, here or when it is read.
    pub fn open(dir: impl Into<PathBuf>, options: Options) -> Result<Self> {
        let dir = dir.into();
        let (mut control, control_intact) = Control::load(&dir)?;
        let numbers = Segment::list(&dir)?;
        if !control_intact {
            believe_the_segments(&mut control, &numbers);
        }
        let listed = control.first_segment..=control.last_segment;
        let mut segments: VecDeque<_> =
            listed.clone().map(|number| Segment::open(&dir, number)).collect::<Result<_>>()?;
        let last =
            segments.back_mut().ok_or_else(|| Error::damaged(&Control::path(&dir), "it lists no segment"))?;
        if last.capacity < control.last_segment_bytes {
            return Err(Error::damaged(&last.path, "it is cut short"));
        }

        let sealed = control.end_position.is_some() && !control.truncating;
        let map = (!sealed).then(|| last.map_resident()).transpose()?;
        let bytes = map.as_deref().unwrap_or_default();
        let (end, synced) = match control.end_position {
            Some(position) => (Place { offset: control.synced, position }, control.synced),
            None => find_end(last, bytes, control.synced)?,
        };
        let written = written_bytes(bytes);
        drop(map);
        last.forget_from(end);
        if !sealed {
            let file = last.open_for_writing()?;
            if synced < end.offset {
                last.write_again(&file, last.landmark(synced).position)?;
            }
            last.scrub(&file, written as u64)?;
        }
        if numbers.iter().any(|number| !listed.contains(number)) {
            Segment::remove_unlisted(&dir, listed)?;
        }

        let log = Self::assemble(dir, options, control, segments, end.offset);
        if !sealed {
            log.save_control(&mut log.0.state.lock(), |control| {
                control.end_position = Some(end.position);
                control.last_segment_bytes = end.position;
                control.truncating = false;
            })?;
        }
        Ok(log)
    }

    fn assemble(
        dir: PathBuf,
        options: Options,
        control: Control,
        segments: VecDeque<Segment>,
        end: u64,
    ) -> Self {
        let state = State {
            segments,
            file: None,
            control,
            end,
            anchors: Default::default(),
            options,
            unsynced: Default::default(),
            garbage_end: 0,
            append_refusal: None,
        };
        Self(Arc::new(Shared {
            dir,
            sync_turn: Mutex::new(()),
            sync_call: Mutex::new(()),
            synced: AtomicU64::new(end),
            committed: AtomicU64::new(state.control.committed.clamp(state.start().min(end), end)),
            state: Mutex::new(state),
            truncations: AtomicU64::new(0),
            stop: Default::default(),
        }))
    }
}

/// Writes the control file of a new log, and makes the directory durable.
pub(crate) fn finish_directory(dir: &Path, control: &Control) -> Result<()> {
    control.create(dir)?;
    [dir, &dir.join("..")].into_iter().try_for_each(|dir| sync_dir(dir).at(dir))
}

/// With one slot lost, the other may be a save behind. Whatever that save said, the files still show.
fn believe_the_segments(control: &mut Control, numbers: &[u64]) {
    if let (Some(&first), Some(&last)) = (numbers.first(), numbers.last()) {
        control.first_segment = control.first_segment.max(first);
        if !control.truncating {
            control.last_segment = control.last_segment.max(last);
            control.last_segment_bytes = 0;
            control.end_position = None;
        }
    }
}

/// Walks the `bytes` of `segment` to its first bad record, and checks that no sync had covered that
/// record. It also returns the highest offset that is known to have been synced.
fn find_end(segment: &mut Segment, bytes: &[u8], mut synced: u64) -> Result<(Place, u64)> {
    let mut end = segment.landmark(segment.base);
    let mut rest = &bytes[end.position as usize..];
    while let Some(header) = Header::parse(rest, segment.salt)
        && header.offset == end.offset
        && header.covers_intact_payload(rest)
    {
        segment.mark(end);
        synced = synced.max(header.synced);
        rest = &rest[header.framed_bytes()..];
        end = Place { offset: end.offset + 1, position: end.position + header.framed_bytes() as u64 };
    }

    // Unsynced pages reach the disk in any order, so intact records may follow a torn one.
    // They prove damage only if they were written after a sync that covered it.
    let mut later = (0..written_bytes(rest)).filter_map(|at| Header::parse(&rest[at..], segment.salt));
    if synced > end.offset || later.any(|header| header.synced > end.offset && header.offset > end.offset) {
        let what = format!(
            "the record at offset {} (byte {}) is bad, and it had been synced",
            end.offset, end.position
        );
        return Err(Error::damaged(&segment.path, what));
    }
    Ok((end, synced))
}

/// The length of `bytes` without its trailing zeros.
fn written_bytes(bytes: &[u8]) -> usize {
    static ZEROS: [u8; 4096] = [0; 4096];
    let blank = bytes.rchunks(ZEROS.len()).take_while(|page| **page == ZEROS[..page.len()]);
    let written = &bytes[..bytes.len() - blank.map(<[u8]>::len).sum::<usize>()];
    written.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
}
