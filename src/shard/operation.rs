//! What a shard is asked to write, and the checks that come before it is queued.

use crate::{ATOMIC_BYTES_MAX, Error, ErrorKind, HashRange, Key, KeyRange, Result, Write};

/// A bulk write is submitted in rounds of this size, so that other writers get turns.
const ROUND_BYTES: usize = 4 << 20;
/// About what a write takes beside its key and value.
const OVERHEAD_BYTES: usize = 32;

#[derive(Clone)]
pub(crate) enum Operation {
    /// If `atomic`, they have one hash.
    Writes {
        writes: Vec<Write>,
        atomic: bool,
    },
    /// Each removes the records of a key in `hashes`, whatever their partition keys.
    #[cfg(feature = "cluster")]
    DeleteKeys {
        deletes: Vec<(bytes::Bytes, Option<crate::Condition>)>,
        hashes: HashRange,
    },
    DeleteRange {
        keys: KeyRange,
        hashes: HashRange,
    },
}

impl Operation {
    pub fn single(write: Write) -> Result<Self> {
        write.check()?;
        Ok(Self::Writes { writes: vec![write], atomic: false })
    }

    #[cfg(feature = "cluster")]
    pub fn bulk(writes: Vec<Write>) -> Result<Self> {
        writes.iter().try_for_each(Write::check)?;
        Ok(Self::Writes { writes, atomic: false })
    }

    /// The rounds of a bulk write.
    pub fn rounds(writes: Vec<Write>) -> Result<impl Iterator<Item = Self>> {
        writes.iter().try_for_each(Write::check)?;
        let mut writes = writes.into_iter();
        Ok(std::iter::from_fn(move || {
            let count = front_len(writes.as_slice(), ROUND_BYTES, |write| write.bytes() + OVERHEAD_BYTES);
            // Collecting all that is left reuses its buffer.
            let round = match count {
                0 => return None,
                _ if count == writes.len() => std::mem::take(&mut writes).collect(),
                _ => writes.by_ref().take(count).collect(),
            };
            Some(Self::Writes { writes: round, atomic: false })
        }))
    }

    /// It stops taking `writes` once they are past the limit.
    pub fn atomic(writes: impl IntoIterator<Item = Write>) -> Result<Self> {
        let mut bytes = 0;
        let within_limit = |write: &Write| {
            let taken = bytes;
            bytes += write.bytes();
            taken <= ATOMIC_BYTES_MAX
        };
        let writes: Vec<_> = writes.into_iter().take_while(within_limit).collect();
        Write::check_atomic(&writes)?;
        Ok(Self::Writes { writes, atomic: true })
    }

    pub fn delete_range(keys: KeyRange, hashes: HashRange) -> Result<Self> {
        // An inclusive end has gained a zero byte.
        let bounds =
            keys.end.iter().chain([&keys.start]).map(|bound| bound.strip_suffix(&[0]).unwrap_or(bound));
        bounds.map(Key::new).try_for_each(Key::check)?;
        match &keys.end {
            Some(end) if *end < keys.start => {
                Err(Error::new(ErrorKind::Invalid, "the range ends before it starts"))
            }
            Some(end) if *end == keys.start => Ok(Self::nothing()),
            _ => Ok(Self::DeleteRange { keys, hashes }),
        }
    }

    /// The part of an operation that spans hashes which is for `part` of them.
    #[cfg(feature = "cluster")]
    pub fn within(mut self, part: HashRange) -> Self {
        if let Self::DeleteKeys { hashes, .. } | Self::DeleteRange { hashes, .. } = &mut self {
            *hashes = part;
        }
        self
    }

    pub fn nothing() -> Self {
        Self::Writes { writes: Vec::new(), atomic: false }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Writes { writes, .. } => writes.iter().map(|write| write.bytes() + OVERHEAD_BYTES).sum(),
            #[cfg(feature = "cluster")]
            Self::DeleteKeys { deletes, .. } => {
                deletes.iter().map(|(key, _)| key.len() + OVERHEAD_BYTES).sum()
            }
            Self::DeleteRange { keys, .. } => {
                keys.start.len() + keys.end.as_ref().map_or(0, Vec::len) + OVERHEAD_BYTES
            }
        }
    }
}

/// How many of the first `items` it takes to reach `bytes_wanted`.
pub(crate) fn front_len<T>(
    items: impl IntoIterator<Item = T>,
    bytes_wanted: usize,
    bytes_of: impl Fn(T) -> usize,
) -> usize {
    let bytes_before =
        items.into_iter().scan(0, |bytes, item| Some(std::mem::replace(bytes, *bytes + bytes_of(item))));
    bytes_before.take_while(|bytes| *bytes < bytes_wanted).count()
}
