//! A log that an I/O error has stopped resumes, with every record and nothing of the failed call.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;

use shardsplit_wal::{Entry, Error, Options, Wal};

use crate::support::volume::{self, Volume};
use crate::support::*;

const SMALL_SEGMENTS: Options = Options { segment_bytes_min: 4 << 10, segment_bytes_max: 4 << 10 };
const SYNCS: &[i64] = &[libc::SYS_fdatasync];
const WRITES: &[i64] = &[libc::SYS_pwrite64];

/// Runs `call` on a thread whose `system_calls` fail with `EIO`.
fn run_failing<T: Send>(system_calls: &[i64], call: impl FnOnce() -> T + Send) -> T {
    let filtered = || {
        seccompiler::apply_filter(&process::failing(system_calls)).unwrap();
        call()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

fn make_payload(offset: u64) -> Vec<u8> {
    format!("record {offset:04} ").repeat(20).into_bytes()
}

fn append_records(log: &Wal, count: u64) {
    for _ in 0..count {
        log.append(&[Entry::data(&make_payload(log.end()))]).unwrap();
    }
}

#[track_caller]
fn assert_records(log: &Wal, expected_end: u64) {
    let mut reader = log.read_from(0);
    let records = std::iter::from_fn(|| reader.next_below(u64::MAX).unwrap());
    let payloads: Vec<_> = records.map(|record| record.payload.to_vec()).collect();
    assert_eq!(payloads, (0..expected_end).map(make_payload).collect::<Vec<_>>());
}

fn reopen_after_kill(log: &Wal) -> (TempDir, Wal) {
    let copy = temp_dir();
    copy_as_if_killed(log.dir(), &copy);
    let reopened = Wal::open(copy.path(), SMALL_SEGMENTS).unwrap();
    (copy, reopened)
}

fn create_log() -> (TempDir, Wal) {
    let dir = temp_dir();
    let log = Wal::create(dir.path().join("log"), SMALL_SEGMENTS).unwrap();
    (dir, log)
}

fn get_first_segment(dir: &Path) -> PathBuf {
    dir.join("0000000000.log")
}

#[test]
fn records_that_the_kernel_dropped_after_a_failed_sync_are_rewritten() {
    let (_dir, log) = create_log();
    append_records(&log, 3);
    log.sync(3).unwrap();
    let synced_image = fs::read(get_first_segment(log.dir())).unwrap();
    append_records(&log, 4);
    run_failing(SYNCS, || log.sync(7)).unwrap_err();
    // The dirty pages are gone, as on btrfs, or on ext4 after an eviction.
    fs::write(get_first_segment(log.dir()), synced_image).unwrap();

    assert!(matches!(log.sync(7), Err(Error::Stopped { .. })));
    for system_calls in [SYNCS, WRITES] {
        run_failing(system_calls, || log.resume()).unwrap_err();
        assert_eq!((log.is_stopped(), log.synced()), (true, 3));
    }
    log.resume().unwrap();
    assert_eq!((log.is_stopped(), log.synced()), (false, 7));
    assert_records(&reopen_after_kill(&log).1, 7);
    append_records(&log, 30);
    assert_records(&log, 37);
}

#[test]
fn a_partial_append_on_a_full_disk_never_reappears() {
    let Some(volume) = Volume::without_preallocation(16) else { return };
    let options = Options { segment_bytes_min: 1 << 20, segment_bytes_max: 1 << 20 };
    let log = Wal::create(volume.root().join("log"), options).unwrap();
    append_records(&log, 2);
    log.sync(2).unwrap();
    volume::fill(&volume.root());
    // The first entries fit in the block that is already allocated.
    let payloads: Vec<_> = (2..2000).map(make_payload).collect();
    let entries: Vec<_> = payloads.iter().map(|payload| Entry::data(payload)).collect();
    assert!(log.append(&entries).unwrap_err().to_string().contains("No space left"));
    assert!(log.is_stopped());

    volume::free(&volume.root());
    log.resume().unwrap();
    append_records(&log, 1);
    log.sync(3).unwrap();
    volume::cut_power(&volume.root());
    drop(log);
    volume.remount();
    assert_records(&Wal::open(volume.root().join("log"), options).unwrap(), 3);
}

#[test]
fn a_failed_save_of_the_owner_state_is_rolled_back() {
    let (_dir, log) = create_log();
    log.save_owner_state(b"first vote").unwrap();
    let control_path = log.dir().join("CONTROL");
    let control_before = fs::read(&control_path).unwrap();
    run_failing(SYNCS, || log.save_owner_state(b"second vote")).unwrap_err();
    run_failing(SYNCS, || log.resume()).unwrap_err();
    // However often a save fails, the slot of the last successful one is not written.
    let control_after = fs::read(&control_path).unwrap();
    assert!(
        control_before.chunks(4096).zip(control_after.chunks(4096)).any(|(before, after)| before == after)
    );

    log.resume().unwrap();
    assert_eq!(log.owner_state(), b"first vote");
    assert_eq!(reopen_after_kill(&log).1.owner_state(), b"first vote");
    log.save_owner_state(b"third vote").unwrap();
    assert_eq!(reopen_after_kill(&log).1.owner_state(), b"third vote");
}

#[test]
fn a_failed_roll_leaves_no_segment_behind() {
    let (_dir, log) = create_log();
    append_records(&log, 14);
    log.sync(14).unwrap();
    // The new segment is synced with `fsync`, so only the control file's `fdatasync` fails.
    run_failing(SYNCS, || log.append(&[Entry::data(&make_payload(14))])).unwrap_err();
    assert_eq!((log.is_stopped(), files(log.dir()).len()), (true, 3));

    log.resume().unwrap();
    assert_eq!(files(log.dir()).len(), 2);
    append_records(&log, 5);
    assert_records(&reopen_after_kill(&log).1, 19);
}

#[test]
fn an_interrupted_truncation_is_completed() {
    let (_dir, log) = create_log();
    append_records(&log, 40);
    // Only the directory is synced with `fsync`, after the control file has the new end.
    run_failing(&[libc::SYS_fsync], || log.truncate(5)).unwrap_err();
    assert_eq!((log.is_stopped(), log.end()), (true, 5));

    log.resume().unwrap();
    append_records(&log, 1);
    assert_records(&reopen_after_kill(&log).1, 6);
}

#[test]
fn a_first_offset_survives_a_failed_header_write() {
    let (_dir, log) = create_log();
    run_failing(WRITES, || log.begin_at(90)).unwrap_err();
    log.resume().unwrap();
    assert_eq!(log.append(&[Entry::data(b"first")]).unwrap(), 91);
    let (_copy, reopened) = reopen_after_kill(&log);
    assert_eq!((reopened.start(), reopened.end()), (90, 91));
}

#[test]
fn resume_changes_neither_a_running_nor_a_closed_log() {
    let (_dir, log) = create_log();
    append_records(&log, 1);
    run_failing(&[libc::SYS_pwrite64, libc::SYS_fdatasync], || log.resume()).unwrap();
    log.close().unwrap();
    assert!(matches!(log.resume(), Err(Error::Stopped { .. })));
}

#[test]
fn close_rewrites_the_records_of_a_stopped_log() {
    let (_dir, log) = create_log();
    append_records(&log, 2);
    run_failing(SYNCS, || log.sync(2)).unwrap_err();
    let segment = File::options().write(true).open(get_first_segment(log.dir())).unwrap();
    segment.write_all_at(&[0; 200], 100).unwrap();
    log.close().unwrap();
    assert_records(&Wal::open(log.dir(), SMALL_SEGMENTS).unwrap(), 2);
}
