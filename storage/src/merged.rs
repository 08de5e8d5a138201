//! Several databases read in order, as one.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use crate::cursor::{Cursor, Direction};
use crate::error::Result;
use crate::key::StoredKey;
use crate::record::{Record, Stamp};

/// Cursors of one direction over databases with disjoint hashes, as one.
pub struct Merged(BinaryHeap<Box<Head>>);

/// A cursor that is at a record. The one that comes first is the greatest.
struct Head {
    cursor: Cursor,
    /// A copy is quicker than calling into RocksDB for each comparison.
    key: Vec<u8>,
}

impl Head {
    /// Moves to the first record of its own from where the cursor stands. False at the end.
    #[inline]
    fn settle(&mut self) -> bool {
        while let Some(key) = self.cursor.key() {
            if self.cursor.hashes.contains(StoredKey(key).hash()) {
                key.clone_into(&mut self.key);
                return true;
            }
            self.cursor.step();
        }
        false
    }
}

impl Merged {
    /// Fails if one of the cursors has.
    pub fn new(cursors: impl IntoIterator<Item = Cursor>) -> Result<Self> {
        let mut heads = Vec::new();
        for cursor in cursors {
            let mut head = Box::new(Head { cursor, key: Vec::new() });
            if head.settle() { heads.push(head) } else { head.cursor.status()? }
        }
        Ok(Self(heads.into()))
    }

    /// The cursor that is at the next record, until all have ended.
    #[inline]
    pub fn first(&self) -> Option<&Cursor> {
        self.0.peek().map(|head| &head.cursor)
    }

    /// The next record, with an empty value unless `with_value`.
    #[inline]
    pub fn record(&self, with_value: bool) -> Result<Option<Record>> {
        let Some(Head { cursor, key }) = self.0.peek().map(Box::as_ref) else { return Ok(None) };
        let stored = cursor.value();
        fetch_what_follows(stored);
        let record = Stamp::split_from(stored).and_then(|(stamp, value)| {
            Record::new(StoredKey(key), stamp, if with_value { value } else { &[] })
        });
        record.map(Some).ok_or_else(|| cursor.db().malformed(key))
    }

    /// Moves to the next record. After an error, what follows is incomplete.
    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        let Some(mut head) = self.0.peek_mut() else { return Ok(()) };
        head.cursor.step();
        if head.settle() { Ok(()) } else { PeekMut::pop(head).cursor.status() }
    }

    /// Passes stored keys and values to `visit` and moves past them, until it has seen `records`
    /// of them or `bytes` of values. False once there are no more.
    pub fn visit(
        &mut self,
        records: usize,
        mut bytes: usize,
        mut visit: impl FnMut(StoredKey, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..records {
            let Some(head) = self.0.peek().filter(|_| bytes > 0) else { break };
            let value = head.cursor.value();
            visit(StoredKey(&head.key), value)?;
            bytes = bytes.saturating_sub(value.len());
            self.advance()?;
        }
        Ok(!self.0.is_empty())
    }
}

/// A block's next record follows this value. The processor does not foresee that for many cursors in turn.
#[inline]
fn fetch_what_follows(_value: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in 1..=4 {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch of any address is only a hint.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_value.as_ptr_range().end.wrapping_add(line * 64).cast()) };
    }
}

impl Ord for Head {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let order = self.key.cmp(&other.key);
        if self.cursor.direction == Direction::Forward { order.reverse() } else { order }
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Head {}
