//! Every node sizes its log segments by the cluster's retention.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use shardsplit::{Retention, Store, Tuning};

use crate::cluster::in_process::Member;
use crate::support::*;

/// Writes `written_bytes` to two nodes, of which only the first was given the retention, and returns
/// the size of the largest segment on each.
fn measure_largest_segments(retention_bytes: u64, written_bytes: u64, value_bytes: u64) -> [u64; 2] {
    let dir = temp_dir();
    // No segment is trimmed before it is measured.
    let tuning = Tuning { upkeep_interval: Duration::from_hours(1), ..Tuning::default() };
    let make_builder = |name| Store::builder(dir.path().join(name)).tuning(tuning);
    let retention = Retention { bytes: retention_bytes, ..Retention::default() };
    let first = Member::first(make_builder("first").feed_retention(retention).open().unwrap());
    let joined = Member::serve(make_builder("joined").open().unwrap(), first.options_to_join());
    first.await_voters(2);
    for _ in 0..written_bytes / value_bytes {
        first.store.put("key", vec![7; value_bytes as usize]).unwrap();
    }
    [&first, &joined].map(|member| {
        let segments = files(member.store.dir().join("logs"));
        segments.iter().map(|path| path.metadata().unwrap().size()).max().unwrap()
    })
}

#[test]
fn a_joined_node_has_the_segment_size_of_the_first() {
    assert_eq!(measure_largest_segments(8 << 20, 5 << 20, 50 << 10), [1 << 20; 2]);
}

#[test]
fn a_small_retention_spans_several_segments() {
    assert_eq!(measure_largest_segments(256 << 10, 600 << 10, 10 << 10), [64 << 10; 2]);
}
