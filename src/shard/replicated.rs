//! A shard as a replica: the sequencer's end of its queue.

use std::sync::Arc;

use event_listener::EventListener;
use shardsplit_storage::{Db, Receipt};

use super::commit::Gate;
use super::ticket::{Answer, Reply};
use super::{Commons, Operation, Shard};
use crate::catalog::CleanupRecord;
use crate::cluster::{Replica, Visa};
use crate::{Error, Result};

/// An operation that the sequencer has taken from the queue.
pub(crate) struct Request {
    pub operation: Operation,
    reply: Reply,
}

impl Request {
    pub fn visa(&self) -> &Visa {
        &self.reply.papers.visa
    }

    pub fn visa_mut(&mut self) -> &mut Visa {
        &mut self.reply.papers.visa
    }

    pub fn answer(self, receipts: Result<Vec<Receipt>>) {
        if receipts.is_err() {
            self.visa().note_failure();
        }
        self.reply.send(Answer::Done(receipts));
    }
}

impl Shard {
    /// What it keeps beside its records. That is read from the database when it is first asked for.
    pub fn replica(&self) -> Result<Arc<Replica>> {
        let mut replica = self.replica.lock();
        match &*replica {
            Some(replica) => Ok(replica.clone()),
            None => Ok(replica.insert(Arc::new(Replica::load(&self.db)?)).clone()),
        }
    }

    pub fn commons(&self) -> &Commons {
        &self.commons
    }

    /// The same shard, with the same log and queue, on another database.
    pub fn with_db(&self, db: Arc<Db>, cleanup: Option<CleanupRecord>) -> Arc<Self> {
        Self::assemble(
            cleanup,
            self.origin.clone(),
            self.line.clone(),
            db,
            self.commons.clone(),
            self.lock.clone(),
        )
    }

    /// Fires when a request is queued, or the gate opens.
    pub fn doorbell(&self) -> EventListener {
        self.line.doorbell.listen()
    }

    pub fn has_requests(&self) -> bool {
        let queue = self.line.queue.lock();
        queue.committing || !queue.requests.is_empty()
    }

    /// The next group, if the gate is open. No hand-over happens from then until [`Self::end_turn`].
    pub fn take_requests(&self) -> Vec<Request> {
        let mut queue = self.line.queue.lock();
        if !matches!(queue.gate, Gate::Open) || queue.requests.is_empty() {
            return Vec::new();
        }
        queue.committing = true;
        queue.take_group().map(|(operation, reply)| Request { operation, reply }).collect()
    }

    /// Every request that was taken has been answered, or is among those that are `returned`.
    pub fn end_turn(&self, returned: Vec<Request>) {
        let mut queue = self.line.queue.lock();
        for Request { operation, reply } in returned.into_iter().rev() {
            queue.requests.push_front((operation, reply));
        }
        queue.committing = false;
        drop(queue);
        self.line.commit_ended.notify_all();
    }

    /// Fails all that wait.
    pub fn fail_requests(&self, error: impl Fn(&Visa) -> Error) {
        let waiting = std::mem::take(&mut self.line.queue.lock().requests);
        for (operation, reply) in waiting {
            let error = error(&reply.papers.visa);
            Request { operation, reply }.answer(Err(error));
        }
    }

    /// How much a job on this replica wants the writers slowed.
    pub fn rest_ratio(&self) -> f64 {
        self.line.queue.lock().rest_ratio
    }
}
