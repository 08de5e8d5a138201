//! Stopping or failing a store at its failpoints.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender};
use shardsplit::{Builder, Failpoint, Job, Split, Store};

use super::PATIENCE;

type Action = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// Actions that each run once, at the next time that a store reaches their failpoint, and the
/// failpoints that fail every time.
#[derive(Clone, Default)]
pub struct Traps(Arc<Mutex<Vec<(Failpoint, Action)>>>, Arc<Mutex<HashSet<Failpoint>>>);

/// Keeps the thread that reaches a failpoint there, until it is dropped.
pub struct Stop {
    arrived: Receiver<()>,
    _release: Sender<()>,
}

impl Traps {
    pub fn open(dir: impl AsRef<Path>) -> (Store, Self) {
        Self::open_with(super::builder(dir))
    }

    pub fn open_with(builder: Builder) -> (Store, Self) {
        let traps = Self::default();
        let set = traps.clone();
        let hook = move |point| {
            if set.1.lock().unwrap().contains(&point) {
                return Err(io::Error::other("a planned fault"));
            }
            let sprung = set.0.lock().unwrap().extract_if(.., |(own, _)| *own == point).next();
            sprung.map_or(Ok(()), |(_, action)| action())
        };
        (builder.failpoints(hook).open().unwrap(), traps)
    }

    pub fn run_at(&self, point: Failpoint, action: impl FnOnce() -> io::Result<()> + Send + 'static) {
        self.0.lock().unwrap().push((point, Box::new(action)));
    }

    pub fn fail_at(&self, point: Failpoint) {
        self.run_at(point, || Err(io::Error::other("a planned fault")));
    }

    /// Fails `point` every time, until the result is dropped.
    pub fn fail_repeatedly_at(&self, point: Failpoint) -> impl Sized + use<> {
        self.1.lock().unwrap().insert(point);
        scopeguard::guard(self.1.clone(), move |failing| _ = failing.lock().unwrap().remove(&point))
    }

    pub fn stop_at(&self, point: Failpoint) -> Stop {
        let ((arrive, arrived), (release, released)) =
            (crossbeam_channel::bounded(1), crossbeam_channel::bounded(0));
        self.run_at(point, move || {
            let _ = arrive.send(());
            let _ = released.recv();
            Ok(())
        });
        Stop { arrived, _release: release }
    }
}

impl Traps {
    /// Starts `split`, and leaves it paused soon after `point`, before its fence.
    pub fn pause_split_at(&self, store: &Store, split: Split, point: Failpoint) -> Job {
        let stop = self.stop_at(point);
        let (job, stop) = (store.start_split(split).unwrap(), stop.reached());
        // At this rate it cannot end before the pause takes hold.
        job.set_max_rate(Some(1));
        drop(stop);
        store.pause(&job).unwrap();
        job.set_max_rate(None);
        assert!(job.progress().paused);
        job
    }
}

impl Stop {
    pub fn is_reached(&self) -> bool {
        !self.arrived.is_empty()
    }

    #[track_caller]
    pub fn reached(self) -> Self {
        self.arrived.recv_timeout(PATIENCE).expect("the failpoint was never reached");
        self
    }
}
