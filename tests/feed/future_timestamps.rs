//! Retention by age, for segments that were written while the system clock was ahead.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use shardsplit::{Retention, Store};

use crate::support::replay::events_after;
use crate::support::*;

const YEAR: Duration = Duration::from_hours(365 * 24);
const TWO_HOURS: Duration = Duration::from_hours(2);

fn put_records(store: &Store, count: usize) {
    (0..count).for_each(|number| _ = store.put(key(number), [7; 1024]).unwrap());
}

fn list_segments(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    files(dir)
        .into_iter()
        .filter(|path| path.extension().is_some_and(|extension| extension == "log"))
        .collect()
}

fn set_timestamps(segments: &[PathBuf], timestamp: SystemTime) {
    segments.iter().for_each(|path| File::open(path).unwrap().set_modified(timestamp).unwrap());
}

fn count_events_after_trim(store: &Store) -> usize {
    store.trim_feed().unwrap();
    events_after(store, &store.oldest_cursor().unwrap()).len()
}

#[test]
fn a_segment_dated_in_the_future_expires_with_the_next_one() {
    let dir = temp_dir();
    put_records(&open(&dir), 40);
    let segments = list_segments(dir.path().join("logs"));
    assert_eq!(segments.len(), 4);
    set_timestamps(&segments[..1], SystemTime::now() + YEAR);
    set_timestamps(&segments[1..3], SystemTime::now() - TWO_HOURS);

    assert!((1..40).contains(&count_events_after_trim(&open(&dir))));
    assert_eq!(list_segments(dir.path().join("logs")), segments[3..]);
}

#[test]
fn a_parent_dated_in_the_future_expires_with_its_children() {
    let dir = temp_dir();
    let store = open(&dir);
    put_records(&store, 10);
    store.split(0).unwrap();
    put_records(&store, 10);
    store.close().unwrap();
    set_timestamps(&list_segments(dir.path().join("logs")), SystemTime::now() - TWO_HOURS);
    set_timestamps(&list_segments(dir.path().join("logs/0")), SystemTime::now() + YEAR);

    assert_eq!(count_events_after_trim(&open(&dir)), 0);
}

#[test]
fn a_log_that_is_all_dated_in_the_future_is_kept_for_the_retention_and_then_expires() {
    let dir = temp_dir();
    put_records(&open(&dir), 20);
    set_timestamps(&list_segments(dir.path().join("logs")), SystemTime::now() + YEAR);
    assert_eq!(count_events_after_trim(&open(&dir)), 20);

    let retention = Retention { age: Duration::from_millis(50), ..Retention::default() };
    let store = builder(&dir).feed_retention(retention).open().unwrap();
    std::thread::sleep(retention.age);
    assert_eq!(count_events_after_trim(&store), 0);
}
