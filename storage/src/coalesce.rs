//! Coalesces the range deletes of one batch.
//!
//! RocksDB limits the range tombstones of a memtable only between batches, and the cost of
//! overlapping ones is quadratic. A job's tail applies thousands of log entries as one batch.

use bytes::Bytes;
use rangemap::RangeSet;

use crate::effect::{Change, Effect};
use crate::hash::HashRange;
use crate::key::StoredKey;
use crate::range::Span;

/// Removes from `effects` the range deletes and every effect that a later range delete covers.
///
/// Returns the deleted spans, which are disjoint for each hash range. Applying them before the
/// remaining effects gives the same records as the original order.
pub(crate) fn extract_range_deletes(effects: &mut Vec<&Effect>) -> Vec<(Span, HashRange)> {
    // A batch has one hash range for each parent shard at most.
    let mut deleted_keys: Vec<(HashRange, RangeSet<Bytes>)> = Vec::new();
    effects.reverse();
    effects.retain(|effect| {
        let Change::DeleteRange(keys, hashes) = effect.change() else {
            let hash = StoredKey(&effect.key).hash();
            return !deleted_keys
                .iter()
                .any(|(hashes, keys)| hashes.contains(hash) && keys.contains(&effect.key));
        };
        let index =
            deleted_keys.iter().position(|(known_hashes, _)| *known_hashes == hashes).unwrap_or_else(|| {
                deleted_keys.push((hashes, RangeSet::new()));
                deleted_keys.len() - 1
            });
        let Span { start, end } = keys.span();
        if start < end {
            deleted_keys[index].1.insert(start.into()..end.into());
        }
        false
    });
    effects.reverse();

    let mut spans = Vec::new();
    for (hashes, keys) in deleted_keys {
        spans.extend(
            keys.into_iter().map(|keys| (Span { start: keys.start.into(), end: keys.end.into() }, hashes)),
        );
    }
    spans
}
