//! The compaction filter. It drops what a linked child still holds of its siblings, and it is the
//! only place from which a compaction can be made to give way to callers.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rocksdb::compaction_filter::{CompactionFilter, Decision};
use rocksdb::compaction_filter_factory::{CompactionFilterContext, CompactionFilterFactory};

use crate::gentle::Pacer;
use crate::hash::HashRange;
use crate::key::{RECORD_PREFIX, StoredKey};

/// The name of the compaction filter in the OPTIONS file of every shard.
pub const COMPACTION_FILTER_NAME: &CStr = c"shardsplit.sieve";

/// What a database tells its compactions.
#[derive(Default)]
pub(crate) struct Switches {
    pub leftovers: AtomicBool,
    pub gently: AtomicBool,
}

pub(crate) struct Sieves {
    pub hashes: HashRange,
    pub switches: Arc<Switches>,
}

/// The filter of one compaction.
pub(crate) struct Sieve {
    kept: HashRange,
    pacer: Option<Pacer>,
}

impl CompactionFilterFactory for Sieves {
    type Filter = Sieve;

    fn create(&mut self, context: CompactionFilterContext) -> Sieve {
        let is_gentle = context.is_manual_compaction && self.switches.gently.load(SeqCst);
        Sieve {
            // In a clean shard a foreign record is damage, for `verify` to find.
            kept: if self.switches.leftovers.load(SeqCst) { self.hashes } else { HashRange::ALL },
            pacer: is_gentle.then(Pacer::new),
        }
    }

    fn name(&self) -> &CStr {
        COMPACTION_FILTER_NAME
    }
}

impl CompactionFilter for Sieve {
    fn filter(&mut self, _level: u32, key: &[u8], value: &[u8]) -> Decision {
        if let Some(pacer) = &mut self.pacer {
            pacer.count(key.len() + value.len());
        }
        let foreign = key.starts_with(&[RECORD_PREFIX]) && !self.kept.contains(StoredKey(key).hash());
        if foreign { Decision::Remove } else { Decision::Keep }
    }

    fn name(&self) -> &CStr {
        COMPACTION_FILTER_NAME
    }
}
