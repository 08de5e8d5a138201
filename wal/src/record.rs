//! A record and its framing.

use bytes::{Buf, BufMut, Bytes};

pub(crate) const HEADER_BYTES: usize = 37;
pub(crate) const PAYLOAD_BYTES_MAX: usize = 1 << 30;

/// Refuses a payload that no record can hold.
pub fn check_payload_bytes(bytes: usize) -> crate::Result<()> {
    match bytes {
        ..=PAYLOAD_BYTES_MAX => Ok(()),
        _ => Err(crate::Error::Invalid("a log record takes at most 1 GiB".into())),
    }
}

/// What a record is for. The log stores it and gives it no meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Effects on the shard's records.
    Data = 1,
    /// Nothing; a leader opens its term with one.
    Blank = 2,
    /// A change of replicas.
    Membership = 3,
    /// A step of a job, such as its fence.
    Control = 4,
}

impl Kind {
    /// The kind that is stored as `number`.
    pub fn of(number: u32) -> Option<Self> {
        [Self::Data, Self::Blank, Self::Membership, Self::Control]
            .into_iter()
            .find(|kind| *kind as u32 == number)
    }
}

/// A record to append.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The leader's term; 0 without replication.
    pub term: u64,
    /// What the payload is.
    pub kind: Kind,
    /// At most 1 GiB.
    pub payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// A data entry of term 0.
    pub fn data(payload: &'a [u8]) -> Self {
        Self { term: 0, kind: Kind::Data, payload }
    }

    pub(crate) fn framed_bytes(&self) -> usize {
        HEADER_BYTES + self.payload.len()
    }

    pub(crate) fn frame(&self, offset: u64, synced: u64, salt: u32, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u8(self.kind as u8);
        out.put_u32_le(self.payload.len() as u32);
        out.put_u64_le(offset);
        out.put_u64_le(self.term);
        out.put_u64_le(synced);
        out.put_u32_le(crc32fast::hash(self.payload));
        out.put_u32_le(crc32fast::hash(&out[start..]) ^ salt);
        out.put_slice(self.payload);
    }
}

/// A record read from the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its place in the log.
    pub offset: u64,
    /// The term that it was appended with.
    pub term: u64,
    /// What the payload is.
    pub kind: Kind,
    /// Its checksum has been checked.
    pub payload: Bytes,
}

/// The frame before each payload.
///
/// Its checksum is salted per segment, so that a payload which itself contains log records is
/// never taken for the log's own.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub kind: Kind,
    payload_bytes: u32,
    pub offset: u64,
    pub term: u64,
    /// What was known to be synced when the record was written. It tells damage from a torn tail.
    pub synced: u64,
    payload_crc: u32,
}

impl Header {
    /// `None` unless `bytes` starts with an intact header.
    pub fn parse(bytes: &[u8], salt: u32) -> Option<Self> {
        let (mut fields, mut crc) = bytes.get(..HEADER_BYTES)?.split_at(HEADER_BYTES - 4);
        let kind = Kind::of(fields[0].into())?;
        if crc32fast::hash(fields) ^ salt != crc.get_u32_le() {
            return None;
        }
        fields.advance(1);
        let header = Self {
            kind,
            payload_bytes: fields.get_u32_le(),
            offset: fields.get_u64_le(),
            term: fields.get_u64_le(),
            synced: fields.get_u64_le(),
            payload_crc: fields.get_u32_le(),
        };
        (header.payload_bytes as usize <= PAYLOAD_BYTES_MAX).then_some(header)
    }

    pub fn framed_bytes(&self) -> usize {
        HEADER_BYTES + self.payload_bytes as usize
    }

    /// Whether `bytes`, which starts with this header, holds the whole payload intact.
    pub fn covers_intact_payload(&self, bytes: &[u8]) -> bool {
        let payload = bytes.get(HEADER_BYTES..self.framed_bytes());
        payload.is_some_and(|payload| crc32fast::hash(payload) == self.payload_crc)
    }
}
