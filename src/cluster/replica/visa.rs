//! The ids by which a request that is sent twice is done once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::cluster::wire::own::RequestId;

/// One who may send requests again: a client, or a node that relays them.
pub struct Caller {
    id: u64,
    /// The last number that it gave out, and those of the requests that have not ended.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
}

/// Its request ends when it is dropped.
struct Claim {
    id: RequestId,
    caller: Option<Arc<Caller>>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.caller.iter().for_each(|caller| _ = caller.numbers.lock().1.remove(&self.id.number));
    }
}

/// What a cluster knows of where an operation came from.
#[derive(Clone, Default)]
pub struct Visa {
    claim: Option<Arc<Claim>>,
    /// Set for the operations that another node has relayed together, and raised once one has
    /// failed. The later ones then fail too, so that sending them all again keeps their order.
    relay_has_failed: Option<Arc<AtomicBool>>,
    /// That node has no replica, so a follower may relay them once more.
    pub(super) may_pass_on: bool,
}

impl Caller {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { id: fastrand::u64(..), numbers: Mutex::default() })
    }

    /// For a new request, which lasts as long as any clone of this.
    pub fn issue(self: &Arc<Self>) -> Visa {
        let (last, open) = &mut *self.numbers.lock();
        *last += 1;
        open.insert(*last);
        let id =
            RequestId { caller: self.id, number: *last, ended_below: open.first().copied().unwrap_or(*last) };
        Visa { claim: Some(Arc::new(Claim { id, caller: Some(self.clone()) })), ..Visa::default() }
    }
}

impl Visa {
    /// For a request that came with `id`.
    pub fn of(id: Option<RequestId>, relay_has_failed: Option<Arc<AtomicBool>>) -> Self {
        Self {
            claim: id.map(|id| Arc::new(Claim { id, caller: None })),
            relay_has_failed,
            may_pass_on: false,
        }
    }

    pub fn id(&self) -> Option<RequestId> {
        self.claim.as_ref().map(|claim| claim.id)
    }

    pub(super) fn is_relayed(&self) -> bool {
        self.relay_has_failed.is_some()
    }

    pub(super) fn follows_a_failure(&self) -> bool {
        self.relay_has_failed.as_ref().is_some_and(|has_failed| has_failed.load(SeqCst))
    }

    pub fn note_failure(&self) {
        self.relay_has_failed.iter().for_each(|has_failed| has_failed.store(true, SeqCst));
    }
}
