//! Point reads.

use rocksdb::ReadOptions;

use crate::db::Db;
use crate::error::{At, Error, Result};
use crate::key::{Key, StoredKey};
use crate::record::{Record, Stamp};

const TOMBSTONES_SKIPPED_MAX: u64 = 64;

/// Where a lookup may look.
#[derive(Clone, Copy)]
pub(crate) enum Reach<'a> {
    Latest,
    /// Like `Latest`, but it fails if it would have to read a file.
    Memory,
    Snapshot(&'a ReadOptions),
}

impl Db {
    /// The record's value.
    pub fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        self.read(&key.encode(0), Reach::Latest, |_, value| Some(value.to_vec()))
    }

    /// The whole record.
    pub fn get_record(&self, key: Key) -> Result<Option<Record>> {
        self.read_record(key, Reach::Latest)
    }

    /// Like [`Self::get_record`], from memory alone. `None` if that does not settle it.
    pub fn get_cached(&self, key: Key) -> Option<Option<Record>> {
        self.read_record(key, Reach::Memory).ok()
    }

    /// Whether it is quickly seen to have no stored key from `first` to `last`.
    pub(crate) fn is_vacant(&self, first: &[u8], last: &[u8]) -> bool {
        let mut options = ReadOptions::default();
        options.set_iterate_upper_bound([last, &[0]].concat());
        options.set_total_order_seek(true);
        options.set_max_skippable_internal_keys(TOMBSTONES_SKIPPED_MAX);
        let mut keys = self.rocks.raw_iterator_opt(options);
        keys.seek(first);
        !keys.valid() && keys.status().is_ok() && !self.is_blank()
    }

    pub(crate) fn read_record(&self, key: Key, reach: Reach) -> Result<Option<Record>> {
        let key = key.encode(0);
        self.read(&key, reach, |stamp, value| Record::new(StoredKey(&key), stamp, value))
    }

    pub(crate) fn read<T>(
        &self,
        stored_key: &[u8],
        reach: Reach,
        decode: impl Fn(Stamp, &[u8]) -> Option<T>,
    ) -> Result<Option<T>> {
        let decode = |stored: &[u8]| {
            let decoded = Stamp::split_from(stored).and_then(|(stamp, value)| decode(stamp, value));
            decoded.map(Some).ok_or_else(|| self.malformed(stored_key))
        };
        let (options, lease) = match reach {
            Reach::Snapshot(options) => (options, None),
            _ => match self.hot.get(stored_key, decode) {
                Some(found) => return found,
                None if matches!(reach, Reach::Memory) => (&self.from_memory, self.hot.lease()),
                None => (&self.latest, self.hot.lease()),
            },
        };
        if self.is_blank() {
            return Err(Error::Blank);
        }
        self.sampler.note(stored_key);
        let Some(stored) = self.rocks.get_pinned_opt(stored_key, options).at(self.path())? else {
            return Ok(None);
        };
        if let Some(lease) = lease
            && let Some(state) = self.state.try_lock()
            && state.position.applied > 0
        {
            self.hot.add(lease, stored_key, &stored);
        }
        decode(&stored)
    }
}
