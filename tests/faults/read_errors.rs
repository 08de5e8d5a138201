//! A log segment that cannot be read gives an error, and never a signal.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise};
use shardsplit::{Durability, ErrorKind, Store};
use shardsplit_wal::{Entry, Options, Wal};

use crate::support::volume::Volume;
use crate::support::*;

const RECORD_COUNT: usize = 300;

/// A store whose first segment is sealed, and is many times a reader's buffer.
fn open_with_sealed_segment(dir: impl AsRef<Path>) -> (Store, PathBuf) {
    let tuning = shardsplit::Tuning { segment_bytes_min: 1 << 20, ..Default::default() };
    let store = builder(&dir).tuning(tuning).durability(Durability::Buffered).open().unwrap();
    (0..RECORD_COUNT).for_each(|number| _ = store.put(key(number), noise(4096)).unwrap());
    (store, dir.as_ref().join("logs/0/0000000000.log"))
}

/// Drops the file's pages from the page cache, from `position` on.
fn evict_pages(path: &Path, position: u64) {
    let file = File::open(path).unwrap();
    file.sync_all().unwrap();
    fadvise(&file, position, None, Advice::DontNeed).unwrap();
}

#[test]
fn a_feed_reports_a_read_error_in_the_segment_that_it_is_reading() {
    process::isolated(|| {
        let Some(volume) = Volume::new(16) else { return };
        let (store, segment) = open_with_sealed_segment(volume.root().join("store"));
        let mut feed = store.feed(&store.oldest_cursor().unwrap()).unwrap();
        feed.try_next().unwrap().unwrap();
        evict_pages(&segment, 0);
        volume.fail_all_io();

        let error = std::iter::from_fn(|| feed.try_next().transpose()).find_map(Result::err).unwrap();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("0000000000.log"), "{error}");
    });
}

#[test]
fn a_feed_reports_a_segment_that_is_cut_short_while_it_reads() {
    process::isolated(|| {
        let dir = temp_dir();
        let (store, segment) = open_with_sealed_segment(&dir);
        let mut feed = store.feed(&store.oldest_cursor().unwrap()).unwrap();
        feed.try_next().unwrap().unwrap();
        File::options().write(true).open(segment).unwrap().set_len(0).unwrap();

        let error = std::iter::from_fn(|| feed.try_next().transpose()).find_map(Result::err).unwrap();
        assert!(
            error.kind() == ErrorKind::Corrupt && error.to_string().contains("0000000000.log"),
            "{error}"
        );
    });
}

#[test]
fn recovery_reports_a_read_error() {
    process::isolated(|| {
        let Some(volume) = Volume::new(16) else { return };
        let (dir, options) =
            (volume.root().join("log"), Options { segment_bytes_min: 8 << 20, ..Options::default() });
        let log = Wal::create(&dir, options).unwrap();
        (0..1500).for_each(|_| _ = log.append(&[Entry::data(&[7; 4096])]).unwrap());
        drop(log);
        // The directory and the header stay cached, so the first read to fail is that of the scan.
        files(&dir);
        evict_pages(&dir.join("0000000000.log"), 2 << 20);
        volume.fail_all_io();

        let error = Wal::open(&dir, options).err().unwrap().to_string();
        assert!(error.contains("0000000000.log: Input/output error"), "{error}");
    });
}

#[test]
fn recovery_works_where_memory_cannot_be_locked() {
    process::isolated(|| {
        let dir = temp_dir();
        let log = Wal::create(dir.path().join("log"), Options::default()).unwrap();
        (0..20).for_each(|_| _ = log.append(&[Entry::data(b"record")]).unwrap());
        drop(log);
        seccompiler::apply_filter(&process::failing(&[libc::SYS_mlock2])).unwrap();
        assert_eq!(Wal::open(dir.path().join("log"), Options::default()).unwrap().end(), 20);
    });
}
