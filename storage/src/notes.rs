//! Notes: what a replica keeps beside its records. They change atomically with the position and are
//! in every checkpoint, but no scan, copy or digest sees them.

use std::collections::BTreeMap;

use rocksdb::{IteratorMode, PrefixRange, ReadOptions, WriteBatch};

use crate::db::Db;
use crate::error::{At, Result};
use crate::key::METADATA_PREFIX;

const NOTE_PREFIX: [u8; 2] = [METADATA_PREFIX, b'n'];

/// A change to one note.
#[derive(Clone)]
pub struct Note {
    /// Which one.
    pub name: Vec<u8>,
    /// `None` removes it.
    pub text: Option<Vec<u8>>,
}

impl Note {
    pub(crate) fn add_to(&self, batch: &mut WriteBatch) {
        let key = [&NOTE_PREFIX[..], &self.name].concat();
        match &self.text {
            Some(text) => batch.put(key, text),
            None => batch.delete(key),
        }
    }
}

impl Db {
    /// The text of each note, by name.
    pub fn notes(&self) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let (state, mut options, mut notes) = (self.state.lock(), ReadOptions::default(), BTreeMap::new());
        options.set_iterate_range(PrefixRange(NOTE_PREFIX));
        options.set_total_order_seek(true);
        for stored in self.rocks.iterator_opt(IteratorMode::Start, options) {
            let (key, text) = stored.at(self.path())?;
            notes.insert(key[NOTE_PREFIX.len()..].to_vec(), text.into());
        }
        for Note { name, text } in state.notes.iter().cloned() {
            match text {
                Some(text) => notes.insert(name, text),
                None => notes.remove(&name),
            };
        }
        Ok(notes)
    }

    /// Removes every note, and returns whether there was one. The next flush makes that durable.
    pub fn clear_notes(&self) -> Result<bool> {
        let (notes, mut batch) = (self.notes()?, WriteBatch::default());
        let had_some = !notes.is_empty();
        notes.into_keys().for_each(|name| Note { name, text: None }.add_to(&mut batch));
        self.write(&mut self.state.lock(), batch, None).map(|()| had_some)
    }
}
