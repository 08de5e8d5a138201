//! Limits on the threads of a runtime's blocking pool.
//!
//! Each task has a class, and each class its own limit, so threads follow neither shards nor clients,
//! and no class can take the threads of another. Unless it has a timeout, a task may wait only for
//! tasks of a class that is declared before its own, on any node. That rules out a deadlock.

use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::Semaphore;

use crate::{Error, ErrorKind, Result};

/// For the tasks that have no class because a node has only one of each, such as its keeper.
#[cfg(feature = "cluster")]
const UNCLASSIFIED_THREADS_MAX: usize = 8;

/// What a blocking task does, and so what it may wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskClass {
    /// Reads, writes and syncs of Raft logs and votes.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    RaftLog,
    /// Commits, applies, and other short work on local files.
    Storage,
    /// Gets and scans of local databases.
    Read,
    /// Local work that may take minutes: compactions, digests and checkpoints.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    Maintenance,
    /// Reads of the feed, which may wait for other nodes.
    Feed,
    /// Administrative calls on the store, which may wait for other nodes and for jobs.
    Call,
    /// Work that needs the lock which a backup holds, such as installing a snapshot.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    TrimLock,
    /// Waits for the progress of a job or a cleanup.
    LongPoll,
}

impl TaskClass {
    #[cfg(feature = "cluster")]
    const ALL: [Self; 8] = [
        Self::RaftLog,
        Self::Storage,
        Self::Read,
        Self::Maintenance,
        Self::Feed,
        Self::Call,
        Self::TrimLock,
        Self::LongPoll,
    ];

    /// The tasks mostly wait for the disk, so a limit grows with the cores only beyond 8.
    fn get_thread_limit(self) -> usize {
        static SCALE: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from).div_ceil(8));
        *SCALE
            * match self {
                Self::RaftLog | Self::Storage | Self::Call => 32,
                Self::Read | Self::Feed => 16,
                Self::LongPoll => 8,
                Self::Maintenance | Self::TrimLock => 4,
            }
    }

    /// Its semaphore on `runtime`. That lives only while a task holds it or waits for it.
    fn get_semaphore(self, runtime: &Handle) -> Arc<Semaphore> {
        type Key = (runtime::Id, TaskClass);
        static SEMAPHORES: Mutex<Vec<(Key, Weak<Semaphore>)>> = Mutex::new(Vec::new());
        let (key, mut semaphores) = ((runtime.id(), self), SEMAPHORES.lock());
        let existing =
            semaphores.iter().find(|(listed, _)| *listed == key).and_then(|(_, weak)| weak.upgrade());
        existing.unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(self.get_thread_limit()));
            semaphores.retain(|(_, weak)| weak.strong_count() > 0);
            semaphores.push((key, Arc::downgrade(&semaphore)));
            semaphore
        })
    }

    /// Runs `call` in the blocking pool, after the earlier tasks of this class have started.
    pub async fn run_blocking<T: Send + 'static>(
        self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.get_semaphore(&Handle::current()).acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            call()
        });
        task.await.map_err(|error| Error::new(ErrorKind::Io, error))?
    }

    /// Like [`Self::run_blocking`], for a task that nothing awaits.
    pub fn spawn_blocking(self, runtime: &Handle, task: impl FnOnce() + Send + 'static) {
        match self.get_semaphore(runtime).try_acquire_owned() {
            Ok(permit) => drop(runtime.spawn_blocking(move || {
                let _permit = permit;
                task();
            })),
            Err(_) => drop(runtime.spawn(self.run_blocking(move || {
                task();
                Ok(())
            }))),
        }
    }
}

/// The size of a blocking pool in which every class can reach its limit. The pool needs a limit of its
/// own: while the cores are busy, tokio starts new threads before those that have finished become idle.
#[cfg(feature = "cluster")]
pub(crate) fn get_pool_size() -> usize {
    TaskClass::ALL.map(TaskClass::get_thread_limit).iter().sum::<usize>() + UNCLASSIFIED_THREADS_MAX
}

#[cfg(all(test, feature = "cluster"))]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn a_saturated_class_keeps_to_its_limit_and_delays_no_other() {
        let runtime =
            runtime::Builder::new_multi_thread().max_blocking_threads(get_pool_size()).build().unwrap();
        let (release, released) = crossbeam_channel::bounded::<()>(0);
        let (start, started) = crossbeam_channel::unbounded();
        let running = Arc::new(TaskClass::ALL.map(|_| AtomicUsize::new(0)));
        let task_count = 2 * get_pool_size();
        // Each class reaches its limit although all before it are blocked, with more tasks than the pool has threads.
        for (index, class) in TaskClass::ALL.into_iter().enumerate().rev() {
            for _ in 0..task_count {
                let (start, released, running) = (start.clone(), released.clone(), running.clone());
                class.spawn_blocking(runtime.handle(), move || {
                    start.send((class, running[index].fetch_add(1, SeqCst) + 1)).unwrap();
                    let _ = released.recv();
                    running[index].fetch_sub(1, SeqCst);
                });
            }
            assert!(
                started
                    .iter()
                    .take(class.get_thread_limit())
                    .all(|(started_class, _)| started_class == class)
            );
        }
        drop((release, start));

        let rest: Vec<_> = started.iter().collect();
        assert!(rest.iter().all(|(class, running)| *running <= class.get_thread_limit()));
        assert_eq!(
            rest.len() + get_pool_size() - UNCLASSIFIED_THREADS_MAX,
            TaskClass::ALL.len() * task_count
        );
    }
}
