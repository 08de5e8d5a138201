use std::fs;

use crate::*;

/// Flips a byte of the record at `offset`, and returns its file.
fn spoil(dir: &Path, offset: u64) -> PathBuf {
    let payload = payload(offset);
    for path in segment_files(dir) {
        let mut bytes = fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(payload.len()).position(|window| window == payload) {
            bytes[at] ^= 1;
            fs::write(&path, bytes).unwrap();
            return path;
        }
    }
    panic!("no record {offset}");
}

fn assert_names(dir: &Path, file: &Path) {
    match Wal::open(dir, SMALL).and_then(|log| read_all(&log)) {
        Err(Error::Damaged { path, .. }) => assert_eq!(path, file),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_torn_tail_is_cut_and_what_followed_never_returns() {
    let (_temp, dir, log) = new_log(Options::default());
    fill(&log, 5);
    for offset in 5..9 {
        log.append(&[Entry::data(&payload(offset))]).unwrap();
    }
    drop(log);
    spoil(&dir, 6);

    let log = Wal::open(&dir, SMALL).unwrap();
    assert_eq!(read_all(&log).unwrap(), payloads(0..6));
    // This record ends just where the old record 7 began.
    fill(&log, 1);
    drop(log);
    assert_eq!(read_all(&Wal::open(&dir, SMALL).unwrap()).unwrap(), payloads(0..7));
}

#[test]
fn a_bad_synced_record_is_damage() {
    for (offset, clean_close) in [(0, false), (30, false), (58, false), (59, true)] {
        let (_temp, dir, log) = new_log(SMALL);
        fill(&log, 60);
        if clean_close {
            log.close().unwrap();
        }
        drop(log);
        assert_names(&dir, &spoil(&dir, offset));
    }
}

#[test]
fn a_payload_that_holds_a_log_is_not_taken_for_this_one() {
    let (_other_temp, other_dir, other) = new_log(Options::default());
    fill(&other, 20);
    let (_temp, dir, log) = new_log(Options::default());
    let nested = [payload(100), fs::read(&segment_files(&other_dir)[0]).unwrap()].concat();
    log.append(&[Entry::data(&nested)]).unwrap();
    drop(log);
    spoil(&dir, 100);
    assert_eq!(Wal::open(&dir, SMALL).unwrap().end(), 0);
}

#[test]
fn a_missing_or_short_segment_is_damage() {
    for (index, remove, clean_close) in (0..20).map(|case| (case / 4, case & 1 == 0, case & 2 == 0)) {
        let (_temp, dir, log) = new_log(SMALL);
        fill(&log, 60);
        if clean_close {
            log.close().unwrap();
        }
        drop(log);
        let path = &segment_files(&dir)[index];
        if remove {
            fs::remove_file(path).unwrap();
        } else {
            fs::File::options().write(true).open(path).unwrap().set_len(113).unwrap();
        }
        assert_names(&dir, path);
    }
}

#[test]
fn either_control_slot_may_be_lost() {
    for (slot, appends) in (0..2).flat_map(|slot| (1..30).map(move |appends| (slot, appends))) {
        let (_temp, dir, log) = new_log(SMALL);
        fill(&log, 10);
        log.seal().unwrap();
        fill(&log, appends);
        drop(log);
        let mut control = fs::read(dir.join("CONTROL")).unwrap();
        control[slot * 4096 + 20] ^= 1;
        fs::write(dir.join("CONTROL"), control).unwrap();
        assert_eq!(read_all(&Wal::open(&dir, SMALL).unwrap()).unwrap(), payloads(0..10 + appends));
    }
}

#[test]
fn an_unknown_format_is_refused() {
    let (_temp, dir, log) = new_log(SMALL);
    drop(log);
    let path = &segment_files(&dir)[0];
    let mut bytes = fs::read(path).unwrap();
    bytes[8] = 2;
    let crc = crc32fast::hash(&bytes[..24]);
    bytes[24..28].copy_from_slice(&crc.to_le_bytes());
    fs::write(path, bytes).unwrap();
    std::assert_matches!(Wal::open(&dir, SMALL).map(drop), Err(Error::UnknownFormat { version: 2, .. }));
}
