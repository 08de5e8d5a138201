//! The queue of jobs, and the thread that works through it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, ErrorKind, Result, no_thread};
use crate::host::{Host, Source};
use crate::job::{self, Job, Phase, Wish};
use crate::record::JobRecord;
use crate::run::{Ending, Work};
use crate::site::Site;
use crate::transfer::Assignment;

/// How jobs are run.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How many chunks are copied at once.
    pub workers: usize,
    /// About how many table bytes a worker copies from one snapshot, for two children.
    pub chunk_bytes: u64,
    /// The least time between two records of a job's progress.
    pub record_interval: Duration,
    /// A waiting job may pin this much log, or as much as its sources hold if that is more.
    pub pinned_log_bytes: u64,
    /// A job on less takes some milliseconds, and keeps its priority. On a busy machine it would
    /// otherwise starve for a while at each step.
    pub brief_job_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: thread::available_parallelism().map_or(2, usize::from).min(8),
            chunk_bytes: 64 << 20,
            record_interval: Duration::from_millis(500),
            pinned_log_bytes: 1 << 30,
            brief_job_bytes: 2 << 20,
        }
    }
}

pub(crate) struct Context {
    pub site: Arc<Site>,
    pub host: Arc<dyn Host>,
    pub settings: Settings,
}

/// Runs jobs one at a time, oldest first.
pub struct Splitter {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    context: Context,
    /// Taken before a job's status.
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// The unfinished jobs. One has no `Work` here while a thread works on it.
    slots: Vec<(Job, Option<Work>)>,
    stopping: bool,
}

impl Queue {
    fn slot(&mut self, job: &Job) -> Option<&mut Option<Work>> {
        self.slots.iter_mut().find(|(listed, _)| Arc::ptr_eq(&listed.0, &job.0)).map(|(_, work)| work)
    }
}

impl Splitter {
    /// Runs nothing until [`Self::start`].
    pub fn new(site: Arc<Site>, host: Arc<dyn Host>, settings: Settings) -> Self {
        let shared = Shared {
            context: Context { site, host, settings },
            queue: Mutex::default(),
            changed: Condvar::new(),
        };
        Self { shared: Arc::new(shared), thread: Mutex::new(None) }
    }

    /// Takes on, paused, a job that was in the catalog when the store opened. If it was past its
    /// fence, this hands over to its children; [`Self::tend`] then retires it.
    pub fn recover(&self, record: JobRecord, sources: Vec<Arc<dyn Source>>) -> Result<()> {
        let job = Job::new(&record, Wish::Pause);
        let mut work = Work::new(job.clone(), Assignment::new(record, sources));
        work.recover(&self.shared.context)?;
        self.shared.queue.lock().slots.push((job, Some(work)));
        Ok(())
    }

    /// Starts the thread.
    pub fn start(&self) -> Result<()> {
        let shared = self.shared.clone();
        let thread = thread::Builder::new().name("splitter".into()).spawn(move || shared.serve());
        *self.thread.lock() = Some(thread.map_err(no_thread)?);
        Ok(())
    }

    /// Queues a job that has just been put in the catalog.
    pub fn submit(&self, record: JobRecord, sources: Vec<Arc<dyn Source>>) -> Job {
        let mut queue = self.shared.queue.lock();
        let job = Job::new(&record, if queue.stopping { Wish::Pause } else { Wish::Run });
        if !queue.stopping {
            queue.slots.push((job.clone(), Some(Work::new(job.clone(), Assignment::new(record, sources)))));
            self.shared.changed.notify_all();
        }
        job
    }

    /// The unfinished jobs, oldest first.
    pub fn jobs(&self) -> Vec<Job> {
        self.shared.queue.lock().slots.iter().map(|(job, _)| job.clone()).collect()
    }

    /// Queues a paused job again. It does nothing to any other.
    pub fn resume(&self, job: &Job) {
        let mut queue = self.shared.queue.lock();
        let mut status = job.0.status.lock();
        if !queue.stopping && queue.slot(job).is_some() && status.wish == Wish::Pause {
            (status.wish, status.outcome) = (Wish::Run, None);
            self.shared.changed.notify_all();
        }
    }

    /// Stops a job where it can go on later, and waits for that. One past its fence ends instead.
    pub fn pause(&self, job: &Job) {
        let mut queue = self.shared.queue.lock();
        let mut status = job.0.status.lock();
        if status.wish == Wish::Run {
            status.wish = Wish::Pause;
        }
        drop(status);
        if let Some(work) = self.shared.claim(&mut queue, job) {
            let error = job.0.status.lock().outcome.clone().and_then(Result::err);
            self.shared.settle(
                &mut queue,
                work,
                Ending::Halted(error.unwrap_or_else(|| job::paused(job.id()))),
            );
        }
    }

    /// Undoes a job, and waits for that. It is refused if the job has passed its fence.
    pub fn cancel(&self, job: &Job) -> Result<()> {
        let mut queue = self.shared.queue.lock();
        job.0.status.lock().wish = Wish::Cancel;
        if let Some(work) = self.shared.claim(&mut queue, job) {
            job.0.status.lock().wish = Wish::Cancel;
            self.shared.run(&mut queue, work);
        }
        let unfinished = job.0.status.lock().unfinished;
        drop(queue);
        match job.wait() {
            Ok(_) => Err(Error::new(
                ErrorKind::Refused,
                format_args!("job {} had passed its fence, and is done", job.id()),
            )),
            Err(error) if unfinished => Err(error),
            Err(_) => Ok(()),
        }
    }

    /// Looks after the jobs that are not running: it tries to end those whose outcome is fixed, and
    /// limits the log that the others pin.
    pub fn tend(&self) {
        for job in self.jobs() {
            let mut queue = self.shared.queue.lock();
            let Some(mut work) = queue.slot(&job).and_then(Option::take) else { continue };
            if work.is_decided() {
                self.shared.run(&mut queue, work);
                continue;
            }
            if let Err(error) =
                MutexGuard::unlocked(&mut queue, || work.limit_pinned_log(&self.shared.context))
            {
                tracing::warn!(job = job.id(), %error, "cannot drop the job's progress");
            }
            self.shared.put_back(&mut queue, work);
        }
    }

    /// Pauses every job, and ends the thread. The jobs keep their shards and their logs until the
    /// result is dropped.
    pub fn stop(&self) -> impl Sized + use<> {
        self.shared.queue.lock().stopping = true;
        self.shared.changed.notify_all();
        self.jobs().iter().for_each(|job| self.pause(job));
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        std::mem::take(&mut self.shared.queue.lock().slots)
    }
}

impl Drop for Splitter {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn serve(&self) {
        let mut queue = self.queue.lock();
        while !queue.stopping {
            let mut runnable = queue.slots.iter_mut().filter(|(job, _)| job.wish() == Wish::Run);
            match runnable.find_map(|(_, work)| work.take_if(|work| !work.is_waiting_for_peers)) {
                Some(work) => self.run(&mut queue, work),
                None => self.changed.wait(&mut queue),
            }
        }
    }

    /// Waits until no thread works on `job`, and takes its work, unless it has finished.
    fn claim(&self, queue: &mut MutexGuard<Queue>, job: &Job) -> Option<Work> {
        loop {
            match queue.slot(job)?.take() {
                Some(work) => return Some(work),
                None => self.changed.wait(queue),
            }
        }
    }

    fn run(&self, queue: &mut MutexGuard<Queue>, mut work: Work) {
        let ending = MutexGuard::unlocked(queue, || work.run(&self.context));
        self.settle(queue, work, ending);
    }

    fn settle(&self, queue: &mut Queue, mut work: Work, ending: Ending) {
        let job = work.job.clone();
        work.is_waiting_for_peers = matches!(ending, Ending::WaitingForPeers);
        let outcome = match ending {
            Ending::WaitingForPeers => {
                self.put_back(queue, work);
                // A caller that has paused or cancelled it is waiting for an outcome.
                let message = format!("job {} is past its fence, and waits for the other replicas", job.id());
                (job.wish() != Wish::Run).then(|| Err(Error::new(ErrorKind::Cancelled, message)))
            }
            Ending::Finished(outcome) => {
                // Its anchors and its hold on the parents go before anyone hears that it has ended.
                drop(work);
                queue.slots.retain(|(listed, _)| listed.id() != job.id());
                job.0.status.lock().unfinished = false;
                self.changed.notify_all();
                Some(outcome)
            }
            Ending::Halted(error) => {
                let mut status = job.0.status.lock();
                // It may have been resumed while it was stopping.
                let resumed = status.wish == Wish::Run && error.kind() == ErrorKind::Cancelled;
                if !resumed && (status.wish == Wish::Run || error.kind() != ErrorKind::Cancelled) {
                    status.wish = Wish::Pause;
                }
                if status.phase == Phase::Queued && !resumed {
                    status.phase = Phase::Copy;
                }
                drop(status);
                self.put_back(queue, work);
                (!resumed).then_some(Err(error))
            }
        };
        if let Some(Err(error)) =
            outcome.as_ref().filter(|outcome| !matches!(outcome, Err(e) if e.kind() == ErrorKind::Cancelled))
        {
            tracing::warn!(job = job.id(), %error, "a job failed");
        }
        job.0.status.lock().outcome = outcome;
        job.0.settled.notify_all();
    }

    fn put_back(&self, queue: &mut Queue, work: Work) {
        if let Some(slot) = queue.slot(&work.job.clone()) {
            *slot = Some(work);
        }
        self.changed.notify_all();
    }
}
