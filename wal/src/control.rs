//! The control file: what the segments cannot say about themselves, such as which of them exist.
//!
//! It has two checksummed slots on separate pages. A save overwrites the older one, so a torn save
//! leaves the state before it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use prost::Message;

use crate::FORMAT_VERSION;
use crate::error::{At, Error, Result};

const MAGIC: &[u8; 8] = b"SSPLTCTL";
const SLOT_BYTES: usize = 4096;
pub(crate) const OWNER_STATE_BYTES_MAX: usize = 2048;

#[derive(Clone, Message)]
pub(crate) struct Control {
    #[prost(uint64, tag = "1")]
    generation: u64,
    #[prost(uint64, tag = "2")]
    pub first_segment: u64,
    #[prost(uint64, tag = "3")]
    pub last_segment: u64,
    /// The last segment is at least this long; a shorter one is damaged.
    #[prost(uint64, tag = "4")]
    pub last_segment_bytes: u64,
    /// Records below this offset are hidden, even where their segment remains.
    #[prost(uint64, tag = "5")]
    pub start: u64,
    #[prost(uint64, tag = "6")]
    pub synced: u64,
    #[prost(uint64, tag = "7")]
    pub committed: u64,
    /// Set while the log is known to end at `synced`: that record's position in the last segment.
    #[prost(uint64, optional, tag = "8")]
    pub end_position: Option<u64>,
    /// A truncation has yet to zero what lies past `end_position`.
    #[prost(bool, tag = "9")]
    pub truncating: bool,
    #[prost(bytes = "vec", tag = "10")]
    pub owner_state: Vec<u8>,
}

impl Control {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("CONTROL")
    }

    /// Writes both slots of a new file.
    pub fn create(&self, dir: &Path) -> Result<()> {
        let path = Self::path(dir);
        let mut file = File::create_new(&path).at(&path)?;
        file.write_all(&self.slot().repeat(2)).and_then(|()| file.sync_all()).at(&path)
    }

    /// The newest intact slot, and whether the other one is intact too.
    pub fn load(dir: &Path) -> Result<(Self, bool)> {
        let path = Self::path(dir);
        let bytes = fs::read(&path).at(&path)?;
        let mut slots = Vec::new();
        for slot in bytes.as_chunks::<SLOT_BYTES>().0.iter().take(2) {
            slots.extend(Self::parse(slot, &path)?);
        }
        let both_intact = slots.len() == 2;
        let newest = slots.into_iter().max_by_key(|slot| slot.generation);
        Ok((newest.ok_or_else(|| Error::damaged(&path, "both slots fail their checksums"))?, both_intact))
    }

    /// Opens the file for [`Self::save`], which is the step that cannot be undone.
    pub fn open(dir: &Path) -> Result<File> {
        let path = Self::path(dir);
        File::options().write(true).open(&path).at(&path)
    }

    pub fn save(&mut self, file: &File) -> std::io::Result<()> {
        self.generation += 1;
        file.write_all_at(&self.slot(), self.generation % 2 * SLOT_BYTES as u64)?;
        file.sync_data()
    }

    fn slot(&self) -> Vec<u8> {
        let mut slot = MAGIC.to_vec();
        slot.put_u32_le(FORMAT_VERSION);
        slot.extend(self.encode_length_delimited_to_vec());
        slot.resize(SLOT_BYTES - 4, 0);
        slot.put_u32_le(crc32fast::hash(&slot));
        slot
    }

    fn parse(slot: &[u8], path: &Path) -> Result<Option<Self>> {
        let (fields, mut crc) = slot.split_at(SLOT_BYTES - 4);
        let intact = crc32fast::hash(fields) == crc.get_u32_le();
        let Some(mut fields) = fields.strip_prefix(MAGIC).filter(|_| intact) else {
            return Ok(None);
        };
        match fields.get_u32_le() {
            FORMAT_VERSION => Ok(Self::decode_length_delimited(fields).ok()),
            version => Err(Error::UnknownFormat { path: path.to_owned(), version }),
        }
    }
}
