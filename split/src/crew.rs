//! Worker threads that use only the processor time that nothing else wants.
//!
//! Linux lets any thread drop to `SCHED_IDLE`, and only a privileged one come back. So a worker
//! keeps its normal priority, and lends its work to an idle thread, slice by slice. If that thread
//! starves, the worker takes the work back for a while.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use rustix::time::{ClockId, clock_gettime};

use crate::Settings;
use crate::error::{Result, contain_panic, no_thread};

/// A slice should take some tens of microseconds: that is how long a waking caller may wait.
pub(crate) const RECORDS_PER_SLICE: usize = 64;
pub(crate) const BYTES_PER_SLICE: usize = 32 << 10;
/// An idle thread that ran for less than a tenth of this window is starved.
const STARVATION_WINDOW: Duration = Duration::from_millis(500);
const BOOST: Duration = Duration::from_secs(2);
/// The processor time after which a worker of a brief job gives way too, as where its tables
/// compress very well.
const BRIEF_TIME_MAX_US: u64 = 50_000;

/// What a slice asks for: to end, or to go on after a rest.
pub(crate) type Slice = ControlFlow<(), Duration>;
pub(crate) const GO_ON: Slice = ControlFlow::Continue(Duration::ZERO);
pub(crate) const DONE: Slice = ControlFlow::Break(());

/// The workers of one step. Dropping it interrupts them and waits for them.
pub(crate) struct Crew<T> {
    shift: Arc<Shift>,
    threads: Vec<JoinHandle<()>>,
    sender: Sender<Result<T>>,
    results: Receiver<Result<T>>,
}

/// What the workers of a crew share.
pub(crate) struct Shift {
    is_brief: bool,
    interrupted: AtomicBool,
    /// Rises while any of them gets on.
    pulse: AtomicU64,
    /// How many more may work at normal priority. Half the cores stay with the callers.
    boosts_left: AtomicUsize,
}

impl<T: Send + 'static> Crew<T> {
    /// For a job on so many `bytes`.
    pub fn new(settings: &Settings, bytes: u64) -> Self {
        let (sender, results) = crossbeam_channel::unbounded();
        let boosts = thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let shift = Shift {
            is_brief: bytes < settings.brief_job_bytes,
            interrupted: false.into(),
            pulse: 0.into(),
            boosts_left: boosts.into(),
        };
        Self { shift: Arc::new(shift), threads: Vec::new(), sender, results }
    }

    pub fn spawn(&mut self, task: impl FnOnce(&Shift) -> Result<T> + Send + 'static) -> Result<()> {
        let (shift, sender) = (self.shift.clone(), self.sender.clone());
        let work = move || drop(sender.send(contain_panic(|| task(&shift))));
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(thread::Builder::new().name("split-worker".into()).spawn(work).map_err(no_thread)?);
        Ok(())
    }

    /// The result of a task, if one ends within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<T>> {
        self.results.recv_timeout(timeout).ok().transpose()
    }

    pub fn pulse(&self) -> u64 {
        self.shift.pulse.load(Relaxed)
    }
}

impl Crew<()> {
    /// Runs `task` on one worker, and waits for it.
    pub fn run(mut self, task: impl FnOnce(&Shift) -> Result<()> + Send + 'static) -> Result<()> {
        self.spawn(task)?;
        self.next(Duration::MAX).map(drop)
    }
}

impl<T> Crew<T> {
    /// Makes every [`Shift::work`] return early.
    pub fn interrupt(&self) {
        self.shift.interrupted.store(true, Relaxed);
    }
}

impl<T> Drop for Crew<T> {
    fn drop(&mut self) {
        self.interrupt();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shift {
    /// Calls `slice` until it is done or the crew is interrupted.
    pub fn work(&self, mut slice: impl FnMut() -> Result<Slice> + Send) -> Result<()> {
        let is_brief = || self.is_brief && thread_time_us() < BRIEF_TIME_MAX_US;
        if self.work_while(&mut slice, &AtomicU64::new(0), is_brief)?.is_break() {
            return Ok(());
        }
        while self.work_idly(&mut slice)?.is_continue() {
            let until = Instant::now() + BOOST;
            let boosted = self.work_while(&mut slice, &AtomicU64::new(0), || Instant::now() < until);
            self.boosts_left.fetch_add(1, Relaxed);
            if boosted?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Runs `step` on each item in a slice of its own, even if the crew is interrupted.
    pub fn each<T>(
        &self,
        items: impl IntoIterator<Item = T, IntoIter: Send>,
        mut step: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let mut items = items.into_iter();
        self.work(|| items.next().map_or(Ok(DONE), |item| step(item).map(|()| GO_ON)))?;
        items.try_for_each(step)
    }

    /// Waits for work that is done elsewhere, until it ends or the crew is interrupted.
    pub fn wait_while(&self, mut busy: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut slice = || Ok(if busy()? { ControlFlow::Continue(Duration::from_millis(5)) } else { DONE });
        self.work_while(&mut slice, &AtomicU64::new(0), || true).map(drop)
    }

    /// `Continue` means that it starved, and has taken a boost.
    fn work_idly(&self, slice: &mut (impl FnMut() -> Result<Slice> + Send)) -> Result<ControlFlow<()>> {
        let (served_us, boosted) = (AtomicU64::new(0), AtomicBool::new(false));
        let (sender, ended) = crossbeam_channel::bounded(1);
        let outcome = thread::scope(|scope| {
            let idler = || {
                become_idle();
                shardsplit_storage::stop_counting();
                let _ = sender
                    .send(contain_panic(|| self.work_while(slice, &served_us, || !boosted.load(Relaxed))));
            };
            thread::Builder::new().name("split-idle".into()).spawn_scoped(scope, idler).map_err(no_thread)?;
            loop {
                match ended.recv_timeout(STARVATION_WINDOW) {
                    Ok(outcome) => return outcome,
                    Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
                }
                let starved = Duration::from_micros(served_us.swap(0, Relaxed)) < STARVATION_WINDOW / 10;
                let take_boost =
                    || self.boosts_left.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
                if starved && !boosted.load(Relaxed) && take_boost() {
                    boosted.store(true, Relaxed);
                }
            }
        });
        if boosted.into_inner() && !matches!(outcome, Ok(ControlFlow::Continue(()))) {
            self.boosts_left.fetch_add(1, Relaxed);
        }
        outcome
    }

    /// Adds the time that it ran, or chose to rest, to `served_us`.
    fn work_while(
        &self,
        slice: &mut impl FnMut() -> Result<Slice>,
        served_us: &AtomicU64,
        go_on: impl Fn() -> bool,
    ) -> Result<ControlFlow<()>> {
        let (mut slices, mut counted, mut contended) = (0u64, (thread_time_us(), Instant::now()), true);
        while go_on() {
            let next = if self.interrupted.load(Relaxed) { DONE } else { slice()? };
            let ControlFlow::Continue(rest) = next else { return Ok(ControlFlow::Break(())) };
            slices += 1;
            if slices % 64 == 1 || !rest.is_zero() {
                let before = std::mem::replace(&mut counted, (thread_time_us(), Instant::now()));
                let (ran_us, passed_us) = (counted.0 - before.0, (counted.1 - before.1).as_micros() as u64);
                // Yields cost a twentieth of a copy, and help no one on a core that is all ours.
                contended = slices == 1 || ran_us < passed_us - passed_us / 16;
                served_us.fetch_add(ran_us + rest.as_micros() as u64, Relaxed);
                self.pulse.fetch_add(1, Relaxed);
            }
            if !rest.is_zero() {
                thread::sleep(rest);
            } else if contended && !self.is_brief {
                thread::yield_now();
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Where a sandbox forbids it, the thread just keeps its priority.
fn become_idle() {
    // SAFETY: `sched_param` is plain integers, for which zero is valid, and the call only reads it.
    unsafe { libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_IDLE, &std::mem::zeroed()) };
}

fn thread_time_us() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
