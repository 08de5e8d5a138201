//! Ranges of users' keys, and of stored keys.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use crate::key::{METADATA_PREFIX, RECORD_PREFIX, escape};

/// A range of keys. Any Rust range of strings or bytes converts into one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRange {
    /// The lowest key in the range.
    pub start: Vec<u8>,
    /// The lowest key above the range, if there is one.
    pub end: Option<Vec<u8>>,
}

impl KeyRange {
    /// The keys that begin with `prefix`.
    pub fn prefix(prefix: impl AsRef<[u8]>) -> Self {
        let start = prefix.as_ref().to_vec();
        let last = start.iter().rposition(|&byte| byte < u8::MAX);
        let end = last.map(|last| [&start[..last], &[start[last] + 1]].concat());
        Self { start, end }
    }

    /// The keys above `key`.
    pub fn after(key: impl AsRef<[u8]>) -> Self {
        Self { start: successor(key), end: None }
    }

    /// The keys in both ranges.
    pub fn intersection(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.into_iter().chain(other.end).min() }
    }

    /// The stored keys of its records, under every partition key.
    pub fn span(&self) -> Span {
        let bound = |key: &[u8]| {
            let mut bound = vec![RECORD_PREFIX];
            escape(key, &mut bound);
            bound
        };
        let start = bound(&self.start);
        let end = self.end.as_deref().map_or(vec![METADATA_PREFIX], bound);
        Span { end: if end < start { start.clone() } else { end }, start }
    }
}

fn successor(key: impl AsRef<[u8]>) -> Vec<u8> {
    [key.as_ref(), &[0]].concat()
}

impl From<RangeFull> for KeyRange {
    fn from(_: RangeFull) -> Self {
        Self::default()
    }
}

impl<K: AsRef<[u8]>> From<Range<K>> for KeyRange {
    fn from(range: Range<K>) -> Self {
        Self { start: range.start.as_ref().into(), end: Some(range.end.as_ref().into()) }
    }
}

impl<K: AsRef<[u8]>> From<RangeInclusive<K>> for KeyRange {
    fn from(range: RangeInclusive<K>) -> Self {
        Self { start: range.start().as_ref().into(), end: Some(successor(range.end())) }
    }
}

impl<K: AsRef<[u8]>> From<RangeFrom<K>> for KeyRange {
    fn from(range: RangeFrom<K>) -> Self {
        Self { start: range.start.as_ref().into(), end: None }
    }
}

impl<K: AsRef<[u8]>> From<RangeTo<K>> for KeyRange {
    fn from(range: RangeTo<K>) -> Self {
        Self { start: Vec::new(), end: Some(range.end.as_ref().into()) }
    }
}

impl<K: AsRef<[u8]>> From<RangeToInclusive<K>> for KeyRange {
    fn from(range: RangeToInclusive<K>) -> Self {
        Self { start: Vec::new(), end: Some(successor(range.end)) }
    }
}

/// The stored keys from `start` up to, but without, `end`.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Span {
    /// Inclusive.
    #[prost(bytes = "vec", tag = "1")]
    pub start: Vec<u8>,
    /// Exclusive.
    #[prost(bytes = "vec", tag = "2")]
    pub end: Vec<u8>,
}

impl Span {
    /// Every record, and no metadata.
    pub fn all() -> Self {
        KeyRange::default().span()
    }

    /// Whether `stored_key` lies in the span.
    pub fn contains(&self, stored_key: &[u8]) -> bool {
        *self.start <= *stored_key && *stored_key < *self.end
    }

    /// Whether one of `spans`, which are sorted and disjoint, holds `stored_key`.
    pub fn any_contains(spans: &[Self], stored_key: &[u8]) -> bool {
        let after = spans.partition_point(|span| *span.start <= *stored_key);
        spans[..after].last().is_some_and(|span| span.contains(stored_key))
    }

    /// The keys in both spans, if there can be any.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let (start, end) = ((&self.start).max(&other.start), (&self.end).min(&other.end));
        (start < end).then(|| Self { start: start.clone(), end: end.clone() })
    }
}
