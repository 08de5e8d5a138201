//! Doing the same to every shard.

use std::thread;

use parking_lot::Mutex;

use crate::Result;

/// Such work mostly waits for the disk, so this need not follow the number of cores.
const THREADS_MAX: usize = 8;

/// The results of `work` on every item, in order, or the first error.
pub(crate) fn map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    for_each(items.iter().zip(&mut results), |(item, result)| *result = Some(work(item)));
    results.into_iter().flatten().collect()
}

pub(crate) fn for_each<T>(items: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let (threads, pending) = (items.len().min(THREADS_MAX), Mutex::new(items));
    let drain = || std::iter::from_fn(|| pending.lock().next()).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads {
            // Without a helper, this thread does the more.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
}
