//! A place in the feed that stays good across splits.
//!
//! Each shard's log holds the events of its own hashes, so a cursor has one place for each *origin*
//! that it is reading, and together they cover every hash. At the end of a retired origin its
//! children take its place. That is all a split means to the feed. The child of a merge also waits
//! until every parent has been read.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;

use super::survey::{Extent, Survey};
use crate::{Error, ErrorKind, HashRange, Result, ShardId};

const FORMAT_VERSION: u8 = 1;
/// Several times what the most shards take.
const TEXT_BYTES_MAX: usize = 1 << 20;

/// A place between two events of one store's feed. It prints as opaque text, and parses from that.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Cursor {
    #[prost(fixed64, tag = "1")]
    pub(crate) store_id: u64,
    #[prost(message, repeated, tag = "2")]
    pub(crate) places: Vec<Place>,
}

/// The next event of one origin.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct Place {
    #[prost(uint64, tag = "1")]
    pub origin: ShardId,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// Among the effects of the entry at `offset`.
    #[prost(uint32, tag = "3")]
    pub index: u32,
}

impl Place {
    pub fn at(origin: ShardId, offset: u64) -> Self {
        Self { origin, offset, index: 0 }
    }
}

pub(crate) fn expired() -> Error {
    Error::new(ErrorKind::Expired, "the cursor has expired: the feed no longer has all the events after it")
}

/// Whether an ancestor among `reading` has earlier events for some hashes of `origin`.
pub(crate) fn waits(origin: &Extent, reading: &[(&Extent, Place)]) -> bool {
    let mut older = reading.iter().map(|(older, _)| older).take_while(|older| older.id < origin.id);
    older.any(|older| older.hashes.intersection(origin.hashes).is_some())
}

/// Matches `places` with their origins, and moves on from those that have ended.
/// The result is by id, covers every hash, and has only places that can be read.
pub(crate) fn resolve<'a>(places: &[Place], survey: &'a Survey) -> Result<Vec<(&'a Extent, Place)>> {
    let mut pending: BTreeMap<_, _> = places.iter().map(|place| (place.origin, *place)).collect();
    let mut resolved = Vec::new();
    while let Some((id, place)) = pending.pop_first() {
        let origin = survey.origin(id);
        // Children remember where their parents ended, even after those logs are gone.
        // After a merge a child is reached once from each parent, so it is not passed before the last.
        if origin.is_none_or(|origin| origin.end.is_some() && !waits(origin, &resolved)) {
            let mut unclaimed_hashes = None;
            for child in survey.origins.iter().filter(|child| child.id > id) {
                let Some(parent) =
                    child.parents.iter().find(|parent| (parent.id, parent.end) == (id, place.offset))
                else {
                    continue;
                };
                pending.entry(child.id).or_insert(Place::at(child.id, child.first_offset));
                let own = parent.hashes.intersection(child.hashes).map_or(0, HashRange::width);
                unclaimed_hashes =
                    Some(unclaimed_hashes.unwrap_or(parent.hashes.width()).saturating_sub(own));
            }
            match unclaimed_hashes {
                Some(0) => continue,
                // A child's events are gone, though a merge may have covered its hashes again.
                Some(_) => return Err(expired()),
                None if origin.is_some_and(|origin| origin.end == Some(place.offset)) => {
                    return Err(expired());
                }
                None => {}
            }
        }
        match origin {
            Some(origin) if place.offset > origin.committed.max(origin.first_offset) => {
                return Err(Error::new(
                    ErrorKind::Expired,
                    "the cursor is ahead of the store, which must be an older copy",
                ));
            }
            Some(origin) if place.offset >= origin.start => resolved.push((origin, place)),
            _ => return Err(expired()),
        }
    }

    let mut ranges: Vec<_> = resolved.iter().map(|(origin, _)| origin.hashes).collect();
    ranges.sort_by_key(|hashes| hashes.min);
    let covered = ranges.iter().try_fold(0, |next: u64, hashes| {
        (u64::from(hashes.min) <= next).then(|| next.max(u64::from(hashes.max) + 1))
    });
    if covered == Some(1 << 32) { Ok(resolved) } else { Err(expired()) }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut bytes = Vec::with_capacity(self.encoded_len() + 5);
        bytes.push(FORMAT_VERSION);
        self.encode(&mut bytes).map_err(|_| fmt::Error)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let bytes = BASE64_URL_SAFE_NO_PAD
                .decode(Some(text.trim()).filter(|text| text.len() <= TEXT_BYTES_MAX)?)
                .ok()?;
            let (fields, crc) = bytes.split_last_chunk()?;
            let message = fields
                .strip_prefix(&[FORMAT_VERSION])
                .filter(|_| crc32fast::hash(fields).to_le_bytes() == *crc)?;
            Self::decode(message).ok()
        };
        parse().ok_or_else(|| Error::new(ErrorKind::Invalid, "that is not a cursor, or not a whole one"))
    }
}
