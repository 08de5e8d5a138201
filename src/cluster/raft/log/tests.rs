use std::{fs, thread};

use super::*;

fn queue_entry(tail: &mut Tail, offset: u64) {
    let entry = Entry { log_id: log_id(1, offset), payload: EntryPayload::Blank };
    (tail.unwritten, tail.bytes) = (tail.unwritten + 1, tail.bytes + bytes_of(&entry));
    tail.last = Some(entry.log_id);
    tail.entries.push_back(entry);
    tail.callbacks.push(IOFlushed::noop());
}

/// Runs `task` on a thread, and returns once that is parked.
fn spawn_until_parked<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let handle = thread::spawn(move || {
        sender.send(fs::canonicalize("/proc/thread-self").unwrap().join("stat")).unwrap();
        task()
    });
    let status_path = receiver.recv().unwrap();
    let mut sleeping_samples = 0;
    while sleeping_samples < 10 {
        let is_sleeping = fs::read_to_string(&status_path).unwrap().contains(") S ");
        sleeping_samples = if is_sleeping { sleeping_samples + 1 } else { 0 };
        thread::sleep(Duration::from_millis(1));
    }
    handle
}

#[test]
fn waiting_trim_gets_the_lock_before_the_writer_takes_its_next_batch() {
    for _ in 0..5 {
        let directory = tempfile::tempdir().unwrap();
        let wal = Wal::create(directory.path().join("log"), Default::default()).unwrap();
        let log = RaftLog::open(wal.clone(), None).unwrap();
        let (writing_log, trimming_log) = (log.clone(), log.clone());
        // The writer takes `is_open` and waits for the tail. The trim waits for `is_open`.
        let mut tail = log.0.tail.lock();
        queue_entry(&mut tail, 0);
        let writer = spawn_until_parked(move || while writing_log.write_batch() {});
        let trim = spawn_until_parked(move || {
            let _is_open = trimming_log.0.is_open.lock();
            wal.end()
        });
        // The writer takes the first batch, and the second arrives while it syncs.
        MutexGuard::bump(&mut tail);
        queue_entry(&mut tail, 1);
        drop(tail);
        assert_eq!(trim.join().unwrap(), 1);
        writer.join().unwrap();
    }
}

#[test]
fn entry_whose_write_has_failed_is_not_durable() {
    let directory = tempfile::tempdir().unwrap();
    let wal = Wal::create(directory.path().join("log"), Default::default()).unwrap();
    let log = RaftLog::open(wal.clone(), None).unwrap();
    queue_entry(&mut log.0.tail.lock(), 0);
    wal.close().unwrap();
    log.write_batch();
    assert!(log.make_durable(0).is_err());
}
