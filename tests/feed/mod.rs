//! The change feed.

mod across_splits;
mod bad_cursors;
mod future_timestamps;
mod retention;
#[cfg(all(debug_assertions, feature = "cli"))]
mod segment_sizes;
mod waiting;
