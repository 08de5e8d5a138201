//! A copy in memory of the bytes that no sync has covered yet.
//!
//! After a failed write-back Linux marks the pages clean or discards them, so neither a retried
//! `fsync` nor reading the file back can recover them. [`Wal::resume`](crate::Wal::resume) rewrites
//! them from this copy. A roll syncs, so the copy is never larger than the last segment.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Small appends share a buffer of up to this size, so that a sync frees few allocations.
const SHARED_BUFFER_BYTES_MAX: usize = 256 << 10;

/// Consecutive framed records of the last segment.
struct Buffer {
    /// The file position of the first byte.
    position: u64,
    /// The offset after the last record.
    end: u64,
    frames: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct UnsyncedFrames(VecDeque<Buffer>);

impl UnsyncedFrames {
    /// Keeps `frames`, which were written at `position` and hold the records up to offset `end`.
    pub fn push(&mut self, position: u64, end: u64, frames: Vec<u8>) {
        match self.0.back_mut() {
            Some(last) if last.frames.len() + frames.len() <= SHARED_BUFFER_BYTES_MAX => {
                debug_assert_eq!(last.position + last.frames.len() as u64, position);
                last.frames.extend_from_slice(&frames);
                last.end = end;
            }
            _ => self.0.push_back(Buffer { position, end, frames }),
        }
    }

    /// Frees the buffers whose records are all below `synced`.
    pub fn discard_below(&mut self, synced: u64) {
        while self.0.pop_front_if(|buffer| buffer.end <= synced).is_some() {}
    }

    /// Writes every buffer to its position in `file`.
    pub fn rewrite_to(&self, file: &File) -> io::Result<()> {
        self.0.iter().try_for_each(|buffer| file.write_all_at(&buffer.frames, buffer.position))
    }
}
