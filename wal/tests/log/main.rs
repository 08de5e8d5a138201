//! The log, on real files.

mod checkpoint;
mod model;
mod recovery;

use std::path::{Path, PathBuf};

use shardsplit_wal::{Entry, Error, Options, Wal};

const SMALL: Options = Options { segment_bytes_min: 256, segment_bytes_max: 2048 };

fn payload(offset: u64) -> Vec<u8> {
    format!("record {offset:04} ").repeat(4).into_bytes()
}

/// Appends `count` records, each with a sync of its own.
fn fill(log: &Wal, count: u64) {
    for _ in 0..count {
        log.sync(log.append(&[Entry::data(&payload(log.end()))]).unwrap()).unwrap();
    }
}

fn read_all(log: &Wal) -> Result<Vec<Vec<u8>>, Error> {
    let mut reader = log.read_from(log.start());
    std::iter::from_fn(|| reader.next_below(u64::MAX).transpose())
        .map(|record| Ok(record?.payload.to_vec()))
        .collect()
}

fn payloads(offsets: std::ops::Range<u64>) -> Vec<Vec<u8>> {
    offsets.map(payload).collect()
}

fn segment_files(dir: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.filter(|path| path.extension().is_some()).collect();
    files.sort();
    files
}

fn new_log(options: Options) -> (tempfile::TempDir, PathBuf, Wal) {
    let temp = tempfile::tempdir().unwrap();
    let dir = temp.path().join("log");
    let log = Wal::create(&dir, options).unwrap();
    (temp, dir, log)
}
