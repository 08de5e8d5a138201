//! A log with overwritten bytes gives an error, or a prefix of its records that has all but the last
//! of the synced ones.

#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;

use shardsplit_wal::{Entry, Options, Wal};

/// The payloads, whether the log is closed, and patches: a file, a position and bytes.
type Input = (Vec<Vec<u8>>, bool, Vec<(u8, u16, Vec<u8>)>);

libfuzzer_sys::fuzz_target!(|input: Input| {
    let (payloads, closed, patches) = input;
    let (dir, options) =
        (tempfile::tempdir().unwrap(), Options { segment_bytes_min: 256, segment_bytes_max: 1024 });
    let path = dir.path().join("log");
    let log = Wal::create(&path, options).unwrap();
    for payload in &payloads {
        log.sync(log.append(&[Entry::data(payload)]).unwrap()).unwrap();
    }
    if closed {
        log.close().unwrap();
    }
    drop(log);

    let mut files: Vec<_> = path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    for (file, position, bytes) in &patches {
        let file = File::options().write(true).open(&files[usize::from(*file) % files.len()]).unwrap();
        file.write_all_at(bytes, u64::from(*position) % file.metadata().unwrap().len()).unwrap();
    }

    let Ok(log) = Wal::open(&path, options) else { return };
    let mut reader = log.read_from(0);
    for payload in &payloads[..log.end() as usize] {
        let Ok(record) = reader.next_below(u64::MAX) else { return };
        assert_eq!(record.unwrap().payload, payload);
    }
    // Several patches, or a long one, can wipe a record and all that vouch for it.
    if matches!(&patches[..], [(.., bytes)] if bytes.len() == 1) {
        assert!(log.end() as usize + usize::from(!closed) >= payloads.len());
    }
});
