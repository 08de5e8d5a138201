//! A second log that shares the sealed segments of the first.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::control::Control;
use crate::error::{At, Error, Result};
use crate::log::Wal;
use crate::recovery::finish_directory;
use crate::segment::Segment;

impl Wal {
    /// Makes the new directory `dir` a durable log of the records below `end`, which must be
    /// committed. Writing to either log never changes the other: sealed segments are hard-linked
    /// (or copied, to another file system), and the one that `end` falls in is copied.
    pub fn checkpoint(&self, dir: &Path, end: u64) -> Result<()> {
        let anchor = self.anchor();
        if !(anchor.offset()..=self.committed()).contains(&end) {
            return Err(Error::Invalid(format!(
                "a checkpoint cannot end at offset {end}, outside the committed log"
            )));
        }
        let mut control = Control::default();
        let (place, last_segment) = loop {
            // A roll moves the log's end to the next segment.
            let number = || {
                let state = self.0.state.lock();
                state.segments[state.index_of(end)].number
            };
            let (before, place) = (number(), self.locate(end)?);
            if before == number() {
                break (place, before);
            }
        };
        control.first_segment = self.0.state.lock().segments[0].number;
        control.last_segment = last_segment;
        control.last_segment_bytes = place.position;
        control.end_position = Some(place.position);
        (control.start, control.synced, control.committed) = (anchor.offset(), end, end);

        fs::create_dir(dir).at(dir)?;
        for number in control.first_segment..=last_segment {
            let (from, to) = (Segment::path(self.dir(), number), Segment::path(dir, number));
            if number == last_segment {
                copy(&from, &to, place.position)?;
            } else if fs::hard_link(&from, &to).is_ok() {
                // Some file systems do not persist a link count with the directory.
                File::open(&to).and_then(|file| file.sync_all()).at(&to)?;
            } else {
                copy(&from, &to, u64::MAX)?;
            }
        }
        finish_directory(dir, &control)
    }
}

/// Copies up to `bytes`, and keeps the modification time, which retention goes by.
fn copy(from: &Path, to: &Path, bytes: u64) -> Result<()> {
    let source = File::open(from).at(from)?;
    let written_at = source.metadata().and_then(|metadata| metadata.modified()).at(from)?;
    let mut file = File::create_new(to).at(to)?;
    io::copy(&mut source.take(bytes), &mut file).at(to)?;
    file.set_modified(written_at).and_then(|()| file.sync_all()).at(to)
}
