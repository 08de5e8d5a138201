//! Reading from any offset.
//!
//! Readers use `pread`, never a mapping: a payload lives as long as its caller likes, and a mapped page
//! that is evicted meanwhile and cannot be read again raises SIGBUS.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::{Buf, Bytes};

use crate::error::{At, Error, Result};
use crate::log::Wal;
use crate::record::{HEADER_BYTES, Header, Record};
use crate::segment::{Place, Segment};

const READ_AHEAD_BYTES_MAX: usize = 64 << 10;

/// Reads a log in order, while others append to it. It holds no file open and stops no trim.
pub struct Reader {
    log: Wal,
    offset: u64,
    read_ahead_bytes: usize,
    window: Option<Window>,
}

/// The bytes of one segment from the start of a record on.
struct Window {
    segment: u64,
    salt: u32,
    /// The offset after the segment's last record, when the window was filled.
    segment_end: u64,
    truncations: u64,
    place: Place,
    bytes: Bytes,
}

impl Wal {
    /// A reader whose first record is the one at `offset`.
    pub fn read_from(&self, offset: u64) -> Reader {
        Reader { log: self.clone(), offset, read_ahead_bytes: READ_AHEAD_BYTES_MAX, window: None }
    }

    /// Where the record at `offset` starts, or will start, in its segment.
    pub(crate) fn locate(&self, offset: u64) -> Result<Place> {
        let state = self.0.state.lock();
        if offset == state.end {
            return Ok(Place { offset, position: state.last().used });
        }
        drop(state);
        let mut reader = self.read_from(offset);
        let found = reader.seek()?.and(reader.window).map(|window| window.place);
        found.ok_or_else(|| Error::Invalid(format!("offset {offset} is past the end of the log")))
    }
}

impl Reader {
    /// The offset of the next record.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Buffers at most `bytes`, or one record if that is larger. The default and the maximum are 64 KiB.
    pub fn limit_read_ahead(&mut self, bytes: usize) {
        self.read_ahead_bytes = bytes.min(READ_AHEAD_BYTES_MAX);
    }

    /// The next record, if the log has it and its offset is below `end`.
    pub fn next_below(&mut self, end: u64) -> Result<Option<Record>> {
        if self.offset >= end {
            return Ok(None);
        }
        let (Some(header), Some(window)) = (self.seek()?, &mut self.window) else {
            return Ok(None);
        };
        let payload = window.bytes.slice(HEADER_BYTES..header.framed_bytes());
        window.pass(&header);
        self.offset += 1;
        Ok(Some(Record { offset: header.offset, term: header.term, kind: header.kind, payload }))
    }

    /// Brings the wanted record, whole and checked, to the front of the window.
    fn seek(&mut self) -> Result<Option<Header>> {
        let mut filled_for = None;
        loop {
            let truncations = self.log.0.truncations.load(SeqCst);
            self.window.take_if(|window| window.truncations != truncations);
            let mut needed = HEADER_BYTES;
            if let Some(window) =
                self.window.as_mut().filter(|window| window.place.offset < window.segment_end)
            {
                let offset = window.place.offset;
                let header =
                    Header::parse(&window.bytes, window.salt).filter(|header| header.offset == offset);
                needed = header.map_or(HEADER_BYTES, |header| header.framed_bytes());
                let whole = window.bytes.len() >= needed;
                match header.filter(|_| whole) {
                    Some(header) if offset < self.offset => {
                        window.pass(&header);
                        continue;
                    }
                    Some(header) if header.covers_intact_payload(&window.bytes) => return Ok(Some(header)),
                    _ if whole || filled_for.replace((offset, needed)) == Some((offset, needed)) => {
                        let path = Segment::path(self.log.dir(), window.segment);
                        let what =
                            format!("the record at offset {offset} (byte {}) is bad", window.place.position);
                        return Err(Error::damaged(&path, what));
                    }
                    _ => {}
                }
            }
            if !self.fill(needed)? {
                return Ok(None);
            }
        }
    }

    /// Refills the window with `needed` bytes or more, if the segment has them. False at the end.
    fn fill(&mut self, needed: usize) -> Result<bool> {
        let mut state = self.log.0.state.lock();
        if self.offset < state.start() {
            return Err(Error::Trimmed { offset: self.offset, start: state.start() });
        }
        if self.offset >= state.end {
            return Ok(false);
        }
        let truncations = self.log.0.truncations.load(SeqCst);
        let index = state.index_of(self.offset);
        let segment_end = state.end_of(index);
        let sealed = index + 1 < state.segments.len();
        let open_file = state.file.clone().filter(|_| !sealed);
        let segment = &mut state.segments[index];
        let place = match &self.window {
            Some(window) if (window.segment, window.truncations) == (segment.number, truncations) => {
                window.place
            }
            _ => segment.landmark(self.offset),
        };
        segment.mark(place);
        let Segment { number, salt, used, .. } = *segment;

        // The file is opened under the lock, before a trim can remove it.
        let path = segment.path.clone();
        let file = open_file.map_or_else(|| File::open(&path).map(Arc::new), Ok).at(&path)?;
        drop(state);
        let available = used.saturating_sub(place.position) as usize;
        let mut buffer = vec![0; needed.max(self.read_ahead_bytes).min(available)];
        file.read_exact_at(&mut buffer, place.position).at(&path)?;
        let bytes = Bytes::from(buffer);
        self.window = Some(Window { segment: number, salt, segment_end, truncations, place, bytes });
        Ok(true)
    }
}

impl Window {
    fn pass(&mut self, header: &Header) {
        self.bytes.advance(header.framed_bytes());
        if self.bytes.is_empty() {
            // An empty slice would still keep its buffer allocated.
            self.bytes = Bytes::new();
        }
        self.place.offset += 1;
        self.place.position += header.framed_bytes() as u64;
    }
}
