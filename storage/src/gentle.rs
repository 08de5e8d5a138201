//! Making a compaction give way to callers.
//!
//! A compaction cannot be stopped or handed to another thread, so it must never starve. On a thread
//! of its own it runs at a low priority, and yields. RocksDB's threads are shared, and could not come
//! back from a low priority, so there it sleeps instead.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{io, thread};

/// About a tenth of a millisecond of a compaction.
const BYTES_PER_SLICE: usize = 32 << 10;
/// It gets a sixteenth of a core that something else wants.
const NICENESS: i32 = 12;
/// After a yield it works for at least this share of the time that it lost.
const WORK_PER_YIELD: u32 = 16;
/// It sleeps this many times as long as it works.
const SLEEP_RATIO: u32 = 3;
/// A slice that took longer was waiting for the disk or for a core.
const SLICE_TIME_MAX: Duration = Duration::from_micros(250);

thread_local!(static IS_LOW: Cell<bool> = const { Cell::new(false) });

/// Runs `work` on a new thread of low priority.
pub(crate) fn at_low_priority<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let lowered = || {
        // On Linux this is the calling thread's alone.
        IS_LOW.set(rustix::process::nice(NICENESS).is_ok());
        work()
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("rewrite".into()).spawn_scoped(scope, lowered)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Cuts one compaction into slices.
pub(crate) struct Pacer {
    /// No slice ends before this.
    began: Instant,
    bytes: usize,
}

impl Pacer {
    pub fn new() -> Self {
        Self { began: Instant::now(), bytes: 0 }
    }

    pub fn count(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes < BYTES_PER_SLICE {
            return;
        }
        let now = Instant::now();
        self.bytes = 0;
        if !IS_LOW.get() {
            thread::sleep((now - self.began).min(SLICE_TIME_MAX) * SLEEP_RATIO);
            self.began = Instant::now();
        } else if now >= self.began {
            thread::yield_now();
            self.began = Instant::now() + now.elapsed() / WORK_PER_YIELD;
        }
    }
}
