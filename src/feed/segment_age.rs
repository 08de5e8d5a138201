//! The ages of log segments, which retention goes by.
//!
//! A segment's timestamp comes from a system clock that may have been wrong. A timestamp in the
//! future is known to be false. Such a segment is at least as old as any that was written after it, in
//! its own log or a child's, and as the time for which this process has seen it unchanged.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::ShardId;
use crate::layout::Origin;

/// The unit that retention drops.
pub(super) struct AgedSegment {
    /// The offset after its last record.
    pub end: u64,
    pub bytes: u64,
    pub age: Duration,
}

/// The segments of `origins`, which are sorted by id, and of `remnants`. The segments of one log
/// keep their order.
pub(super) fn list_oldest_first<'a>(
    origins: &'a [Arc<Origin>],
    remnants: &'a [Arc<Origin>],
) -> Vec<(&'a Arc<Origin>, AgedSegment)> {
    let now = (SystemTime::now(), Instant::now());
    // A child has a higher id than its parents, so this pass sees it first.
    let mut oldest_child_ages: HashMap<ShardId, Duration> = HashMap::new();
    let mut all = Vec::new();
    for origin in origins.iter().rev() {
        let successor_age = oldest_child_ages.get(&origin.id).copied().unwrap_or_default();
        let mut segments = list_segments(origin, successor_age, now);
        let oldest_age = segments.first().map_or(successor_age, |segment| segment.age);
        for parent in &origin.parents {
            let age = oldest_child_ages.entry(parent.id).or_default();
            *age = oldest_age.max(*age);
        }
        // A backup has no fences, so there a history can be empty. It must still go, to let its children.
        if let (true, Some(&end)) = (segments.is_empty(), origin.end.get()) {
            segments.push(AgedSegment { end, bytes: 0, age: Duration::MAX });
        }
        all.extend(segments.into_iter().rev().map(|segment| (origin, segment)));
    }
    all.reverse();
    for remnant in remnants {
        let mut segments = list_segments(remnant, Duration::ZERO, now);
        if segments.is_empty() {
            segments.push(AgedSegment { end: remnant.log.committed(), bytes: 0, age: Duration::MAX });
        }
        all.extend(segments.into_iter().map(|segment| (remnant, segment)));
    }
    all.sort_by_key(|(_, segment)| Reverse(segment.age));
    all
}

/// The segments of one log in order, with ages that never increase. `successor_age` is the age of the
/// oldest write that is known to follow the log.
fn list_segments(
    origin: &Origin,
    mut successor_age: Duration,
    now: (SystemTime, Instant),
) -> Vec<AgedSegment> {
    let mut segments = Vec::new();
    for info in origin.log.segments().into_iter().rev() {
        let age = now.0.duration_since(info.written_at).unwrap_or(successor_age);
        successor_age = age.max(now.1.saturating_duration_since(info.unchanged_since));
        segments.push(AgedSegment { end: info.end, bytes: info.bytes, age: successor_age });
    }
    segments.reverse();
    // A timestamp that is too early must not expire the segments before it.
    let mut age_max = Duration::MAX;
    for segment in &mut segments {
        age_max = age_max.min(segment.age);
        segment.age = age_max;
    }
    segments
}
