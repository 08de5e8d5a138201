//! One file of the log.

use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use bytes::{Buf, BufMut};
use memmap2::{Advice, Mmap, MmapOptions};
use rustix::fs::{FallocateFlags, fallocate};

use crate::FORMAT_VERSION;
use crate::error::{At, Error, Result};

const MAGIC: &[u8; 8] = b"SSPLTLOG";
pub(crate) const HEADER_BYTES: u64 = 28;
/// A seek walks at most this far from the nearest landmark.
const LANDMARK_SPACING_BYTES: u64 = 64 << 10;

const STEP_BYTES: u64 = 1 << 20;

/// Where a record starts in its segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub offset: u64,
    pub position: u64,
}

pub(crate) struct Segment {
    /// Files are named by number, not by offset: a child's log exists before its first offset is known.
    pub number: u64,
    pub path: PathBuf,
    pub base: u64,
    pub salt: u32,
    pub capacity: u64,
    /// No record lies beyond this position.
    pub used: u64,
    pub written_at: SystemTime,
    pub unchanged_since: Instant,
    /// A sparse index, filled in by whoever passes: the writer, recovery or a reader.
    landmarks: Vec<Place>,
}

impl Segment {
    pub fn path(dir: &Path, number: u64) -> PathBuf {
        dir.join(format!("{number:010}.log"))
    }

    /// The numbers of the segment files in `dir`, ascending.
    pub fn list(dir: &Path) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(dir).at(dir)? {
            let name = entry.at(dir)?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.strip_suffix(".log")?.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Durably removes the segments in `dir` that an interrupted roll, trim or truncation left outside
    /// `listed`. Each side is removed from the outside in, so the remaining numbers stay consecutive.
    pub fn remove_unlisted(dir: &Path, listed: RangeInclusive<u64>) -> Result<()> {
        let numbers = Self::list(dir)?;
        let older = numbers.iter().filter(|&number| number < listed.start());
        let newer = numbers.iter().rev().filter(|&number| number > listed.end());
        older.chain(newer).try_for_each(|&number| remove_file(&Self::path(dir, number)))?;
        sync_dir(dir).at(dir)
    }

    /// Creates an empty, preallocated, durable segment. On failure it leaves no file.
    pub fn create(dir: &Path, number: u64, base: u64, capacity: u64) -> Result<(Self, File)> {
        let path = Self::path(dir, number);
        let segment = Self {
            number,
            path: path.clone(),
            base,
            salt: fastrand::u32(..),
            capacity,
            used: HEADER_BYTES,
            written_at: SystemTime::now(),
            unchanged_since: Instant::now(),
            landmarks: Vec::new(),
        };
        let create = || -> io::Result<File> {
            let file = File::create_new(&path)?;
            match fallocate(&file, FallocateFlags::empty(), 0, capacity) {
                Err(rustix::io::Errno::OPNOTSUPP) => file.set_len(capacity)?,
                other => other?,
            }
            segment.write_header(&file)?;
            file.sync_all()?;
            sync_dir(dir)?;
            Ok(file)
        };
        let file = create().inspect_err(|_| drop(fs::remove_file(&path))).at(&path)?;
        Ok((segment, file))
    }

    /// Reads the header only, and takes the whole file as used.
    pub fn open(dir: &Path, number: u64) -> Result<Self> {
        let path = Self::path(dir, number);
        let file = File::open(&path).at(&path)?;
        let mut header = [0; HEADER_BYTES as usize];
        file.read_exact_at(&mut header, 0).at(&path)?;
        let (fields, mut crc) = header.split_at(header.len() - 4);
        let mut fields = fields
            .strip_prefix(MAGIC)
            .filter(|_| crc32fast::hash(fields) == crc.get_u32_le())
            .ok_or_else(|| Error::damaged(&path, "its header fails its checksum"))?;
        let version = fields.get_u32_le();
        if version != FORMAT_VERSION {
            return Err(Error::UnknownFormat { path, version });
        }
        let metadata = file.metadata().at(&path)?;
        Ok(Self {
            number,
            salt: fields.get_u32_le(),
            base: fields.get_u64_le(),
            capacity: metadata.len(),
            used: metadata.len(),
            written_at: metadata.modified().at(&path)?,
            unchanged_since: Instant::now(),
            landmarks: Vec::new(),
            path,
        })
    }

    pub fn write_header(&self, file: &File) -> io::Result<()> {
        let mut header = MAGIC.to_vec();
        header.put_u32_le(FORMAT_VERSION);
        header.put_u32_le(self.salt);
        header.put_u64_le(self.base);
        header.put_u32_le(crc32fast::hash(&header));
        file.write_all_at(&header, 0)
    }

    pub fn open_for_writing(&self) -> Result<File> {
        File::options().read(true).write(true).open(&self.path).at(&self.path)
    }

    /// Whether `bytes` more fit. Only the first append may take it past `segment_bytes_max`.
    pub fn has_room_for(&self, bytes: u64, segment_bytes_max: u64) -> bool {
        let is_empty = self.used == HEADER_BYTES;
        self.used + bytes <= self.capacity && (is_empty || self.used + bytes <= segment_bytes_max)
    }

    /// Writes `frames` after the last record. An error comes with the position that the write reached.
    pub fn write_frames(&self, file: &File, frames: &[u8]) -> std::result::Result<(), (u64, Error)> {
        let mut written_bytes = 0;
        while written_bytes < frames.len() {
            let position = self.used + written_bytes as u64;
            let result = match file.write_at(&frames[written_bytes..], position) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
                result => result,
            };
            written_bytes += result.at(&self.path).map_err(|error| (position, error))?;
        }
        Ok(())
    }

    /// Frees the preallocated space after the last record, and keeps the modification time.
    pub fn shrink(&mut self) -> Result<()> {
        if self.used < self.capacity {
            let file = self.open_for_writing()?;
            file.set_len(self.used).at(&self.path)?;
            self.capacity = self.used;
            file.set_modified(self.written_at).at(&self.path)?;
        }
        Ok(())
    }

    /// The whole file, in memory that can be read without disk I/O. Only recovery may call it, and
    /// must drop the result before it changes the file.
    ///
    /// A read error under a file mapping raises SIGBUS, so the mapping is used only if [`lock_pages`]
    /// succeeds. If it fails, for a read error or for `RLIMIT_MEMLOCK`, the file is read with `pread`.
    pub fn map_resident(&self) -> Result<Mmap> {
        let file = File::open(&self.path).at(&self.path)?;
        let mut options = MmapOptions::new();
        options.len(self.capacity as usize);
        // SAFETY: a mapping is sound while the file is neither written nor shrunk. Recovery has the log
        // to itself, and drops the mapping before it writes.
        if let Ok(map) = unsafe { options.map(&file) }
            && lock_pages(&map)
        {
            return Ok(map);
        }
        let mut copy = options.map_anon().at(&self.path)?;
        file.read_exact_at(&mut copy, 0).and_then(|()| copy.make_read_only()).at(&self.path)
    }

    /// Remembers `place` if it is far enough past the last landmark.
    pub fn mark(&mut self, place: Place) {
        let last = self.landmarks.last().map_or(HEADER_BYTES, |last| last.position);
        if place.position >= last + LANDMARK_SPACING_BYTES {
            self.landmarks.push(place);
        }
    }

    /// The nearest known place at or before `offset`.
    pub fn landmark(&self, offset: u64) -> Place {
        let after = self.landmarks.partition_point(|place| place.offset <= offset);
        let first = Place { offset: self.base, position: HEADER_BYTES };
        self.landmarks[..after].last().copied().unwrap_or(first)
    }

    /// Forgets the records from `end` on.
    pub fn forget_from(&mut self, end: Place) {
        self.used = end.position;
        self.landmarks.retain(|place| place.offset <= end.offset);
    }

    /// Writes `from..used` over itself. After a failed sync Linux keeps such pages, marked clean,
    /// and no later sync would take them to the disk.
    pub fn write_again(&self, file: &File, from: u64) -> Result<()> {
        for position in (from..self.used).step_by(STEP_BYTES as usize) {
            let mut bytes = vec![0; (self.used - position).min(STEP_BYTES) as usize];
            file.read_exact_at(&mut bytes, position)
                .and_then(|()| file.write_all_at(&bytes, position))
                .at(&self.path)?;
        }
        Ok(())
    }

    /// Zeroes `used..until` and syncs, so that no old record can reappear behind new ones.
    pub fn scrub(&self, file: &File, until: u64) -> Result<()> {
        let zeros = vec![0; until.saturating_sub(self.used).min(STEP_BYTES) as usize];
        for position in (self.used..until).step_by(STEP_BYTES as usize) {
            let bytes = (until - position).min(STEP_BYTES) as usize;
            file.write_all_at(&zeros[..bytes], position).at(&self.path)?;
        }
        file.sync_data().at(&self.path)
    }
}

/// Whether every page of `map` has been read, and stays in memory until it is unmapped.
///
/// Populating alone would let the kernel evict a page again before it is accessed. A plain `mlock`
/// populates too, but retries a page that cannot be read for ever.
fn lock_pages(map: &Mmap) -> bool {
    // SAFETY: the range is exactly that of a live mapping, and the call changes none of its bytes.
    let status = unsafe { libc::mlock2(map.as_ptr().cast(), map.len(), libc::MLOCK_ONFAULT) };
    status == 0 && map.advise(Advice::PopulateRead).is_ok()
}

/// Removes a segment's file, unless a concurrent trim or resume already has.
pub(crate) fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.at(path),
    }
}

/// Makes the creation, renaming or removal of the entries of `dir` durable.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}
