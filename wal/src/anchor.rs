//! Anchors keep records from being trimmed.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use crate::log::Wal;

/// Keeps the records from its offset on in the log, until it is dropped. It is not stored.
#[derive(Debug)]
pub struct Anchor(Arc<AtomicU64>);

impl Anchor {
    /// The oldest record that it keeps.
    pub fn offset(&self) -> u64 {
        self.0.load(SeqCst)
    }

    /// Lets go of the records below `offset`. An anchor never moves back.
    pub fn advance(&self, offset: u64) {
        self.0.fetch_max(offset, SeqCst);
    }
}

#[derive(Default)]
pub(crate) struct Anchors(Vec<Weak<AtomicU64>>);

impl Anchors {
    pub fn lowest(&mut self) -> Option<u64> {
        self.0.retain(|anchor| anchor.strong_count() > 0);
        self.0.iter().filter_map(Weak::upgrade).map(|offset| offset.load(SeqCst)).min()
    }
}

impl Wal {
    /// Anchors the log at its present start, which cannot race with a trim.
    pub fn anchor(&self) -> Anchor {
        let mut state = self.0.state.lock();
        let offset = Arc::new(AtomicU64::new(state.start()));
        state.anchors.0.push(Arc::downgrade(&offset));
        Anchor(offset)
    }

    /// The offset of the lowest anchor, if there is one.
    pub fn anchored(&self) -> Option<u64> {
        self.0.state.lock().anchors.lowest()
    }
}
