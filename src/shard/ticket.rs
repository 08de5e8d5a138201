//! A write between its submission and its completion. Submitting never waits for I/O, and fixes the
//! write's order; whoever completes it may do the I/O for others too.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::thread::{self, Thread};

use parking_lot::Mutex;
use shardsplit_storage::Receipt;

use super::{Helper, Operation, Shard};
use crate::layout::index_of;
use crate::{Error, ErrorKind, Result};

/// Goes with an async write, and is dropped when that has ended on every shard.
pub(crate) trait Escort: Send + Sync {
    /// Runs `helper` on a thread that may block.
    fn lend(&self, helper: Helper);
}

/// What goes with an operation to every shard that gets part of it.
#[derive(Clone, Default)]
pub(crate) struct Papers {
    pub escort: Option<Arc<dyn Escort>>,
    #[cfg(feature = "cluster")]
    pub visa: crate::cluster::Visa,
}

pub(super) enum Answer {
    Done(Result<Vec<Receipt>>),
    /// The shard has split, and its children have the operation.
    Forwarded(Ticket),
}

enum Waiter {
    Thread(Thread),
    Task(Waker),
}

#[derive(Default)]
struct Slot {
    answer: Option<Answer>,
    waiter: Option<Waiter>,
}

/// The shard's end of a slot. Dropped unanswered, as in a panic, it answers with an error.
pub(super) struct Reply {
    slot: Option<Arc<Mutex<Slot>>>,
    pub papers: Papers,
}

impl Reply {
    pub fn send(mut self, answer: Answer) {
        self.answer(answer);
    }

    pub fn escort(&self) -> Option<&Arc<dyn Escort>> {
        self.papers.escort.as_ref()
    }

    /// The thread that waits for it, if one does yet.
    pub fn thread(&self) -> Option<Thread> {
        match &self.slot.as_ref()?.lock().waiter {
            Some(Waiter::Thread(thread)) => Some(thread.clone()),
            _ => None,
        }
    }

    fn answer(&mut self, answer: Answer) {
        let Some(slot) = self.slot.take() else { return };
        // A caller that has its answer finds its room in the queue free again.
        self.papers = Papers::default();
        let waiter = {
            let mut slot = slot.lock();
            slot.answer = Some(answer);
            slot.waiter.take()
        };
        match waiter {
            Some(Waiter::Thread(thread)) => thread.unpark(),
            Some(Waiter::Task(task)) => task.wake(),
            None => {}
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if self.slot.is_some() {
            self.answer(Answer::Done(Err(Error::new(
                ErrorKind::Io,
                "the thread that committed this write has ended",
            ))));
        }
    }
}

/// An operation that is queued on one or more shards. With an [`Escort`] it is a future; without
/// one, a thread must [wait](Self::wait) for it. It ends with a receipt for each write, in order.
#[must_use]
pub(crate) struct Ticket {
    parts: Vec<Part>,
    /// For each write, the index of its part. It is empty if every part has every write.
    routes: Vec<usize>,
}

struct Part {
    /// Where its waiter may have to commit. An escorted write keeps no shard open.
    shard: Option<Arc<Shard>>,
    slot: Arc<Mutex<Slot>>,
    /// Once it has been taken from the slot.
    answer: Option<Answer>,
}

impl Ticket {
    /// Queues `operation` on those of `shards`, which are in hash order, that own some of it.
    pub fn submit(shards: &[Arc<Shard>], operation: Operation, papers: &Papers) -> Self {
        let (mut parts, mut routes) = (Vec::new(), Vec::new());
        let mut queue = |shard: &Arc<Shard>, operation| {
            let slot = Arc::new(Mutex::default());
            shard.enqueue(operation, Reply { slot: Some(Arc::clone(&slot)), papers: papers.clone() });
            parts.push(Part { shard: papers.escort.is_none().then(|| shard.clone()), slot, answer: None });
        };
        match operation {
            Operation::DeleteRange { keys, hashes } => {
                for (shard, hashes) in crate::layout::shares(shards, hashes) {
                    queue(shard, Operation::DeleteRange { keys: keys.clone(), hashes });
                }
            }
            #[cfg(feature = "cluster")]
            Operation::DeleteKeys { deletes, hashes } => {
                for (shard, hashes) in crate::layout::shares(shards, hashes) {
                    queue(shard, Operation::DeleteKeys { deletes: deletes.clone(), hashes });
                }
            }
            Operation::Writes { writes, .. } if writes.is_empty() => {}
            Operation::Writes { writes, atomic } => {
                let first = &shards[index_of(shards, writes[0].hash())];
                if writes.iter().all(|write| first.hashes.contains(write.hash())) {
                    queue(first, Operation::Writes { writes, atomic });
                    return Self { parts, routes };
                }
                let (mut part_of, mut groups) = (vec![None; shards.len()], Vec::new());
                let share = writes.len() / shards.len() * 9 / 8;
                routes.reserve(writes.len());
                for write in writes {
                    let owner = index_of(shards, write.hash());
                    let part = *part_of[owner].get_or_insert_with(|| {
                        groups.push((owner, Vec::with_capacity(share)));
                        groups.len() - 1
                    });
                    groups[part].1.push(write);
                    routes.push(part);
                }
                for (owner, writes) in groups {
                    queue(&shards[owner], Operation::Writes { writes, atomic });
                }
            }
        }
        Self { parts, routes }
    }

    /// Blocks until every part has ended.
    pub fn wait(mut self) -> Result<Vec<Receipt>> {
        let is_slow = |shard: &Shard| shard.commons.commits_slowly(self.routes.len());
        if matches!(&self.parts[..], [Part { shard: Some(shard), .. }, _, ..] if is_slow(shard)) {
            crate::parallel::for_each(self.parts.iter_mut(), Part::wait);
        } else {
            self.parts.iter_mut().for_each(Part::wait);
        }
        self.gather()
    }

    fn gather(&mut self) -> Result<Vec<Receipt>> {
        let mut parts = self.parts.drain(..).map(|part| match part.answer {
            Some(Answer::Done(receipts)) => receipts,
            _ => unreachable!("every part has ended"),
        });
        if self.routes.is_empty() {
            let first = parts.next().unwrap_or(Ok(Vec::new()))?;
            return parts.try_fold(first, |all, part| Ok(join_receipts(all, part?)));
        }
        let mut parts = parts.map(|part| part.map(Vec::into_iter)).collect::<Result<Vec<_>>>()?;
        Ok(self.routes.iter().filter_map(|&part| parts[part].next()).collect())
    }
}

/// The receipts of an operation that spans hashes, from those of two parts of its range.
pub(crate) fn join_receipts(one: Vec<Receipt>, other: Vec<Receipt>) -> Vec<Receipt> {
    one.into_iter().zip(other).map(|((one, _), (other, _))| (one.with(other), None)).collect()
}

impl Future for Ticket {
    type Output = Result<Vec<Receipt>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        for part in &mut self.parts {
            ready!(part.poll(context));
        }
        Poll::Ready(self.gather())
    }
}

impl Part {
    /// Takes the answer if it has come, and else leaves `waiter` to be woken.
    fn check(&mut self, waiter: impl FnOnce() -> Waiter) -> Option<Answer> {
        let mut slot = self.slot.lock();
        if slot.answer.is_none() {
            slot.waiter = Some(waiter());
        }
        slot.answer.take()
    }

    fn wait(&mut self) {
        let receipts = loop {
            match self.check(|| Waiter::Thread(thread::current())) {
                Some(Answer::Done(receipts)) => break receipts,
                Some(Answer::Forwarded(ticket)) => break ticket.wait(),
                None => self.shard.as_deref().map_or_else(thread::park, Shard::commit_or_park),
            }
        };
        self.answer = Some(Answer::Done(receipts));
    }

    fn poll(&mut self, context: &mut Context) -> Poll<()> {
        if self.answer.is_none() {
            self.answer = self.check(|| Waiter::Task(context.waker().clone()));
        }
        if let Some(Answer::Forwarded(ticket)) = &mut self.answer {
            self.answer = Some(Answer::Done(ready!(Pin::new(ticket).poll(context))));
        }
        if self.answer.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }
}
