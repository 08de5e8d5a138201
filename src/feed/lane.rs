//! Reading the events of one origin, from one copy of its log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use shardsplit_storage::{Change, Effect};
use shardsplit_wal::Reader;

use super::cursor::{Place, expired};
use super::entry_cache::SharedEffects;
use super::survey::{Extent, Source, Survey};
use crate::layout::Origin;
use crate::{Error, ErrorKind, Event, Record, Result};

pub(super) struct Lane {
    pub place: Place,
    /// An ancestor has earlier events for some of its hashes.
    pub waits: bool,
    tap: Tap,
    /// The effects of the entry at `place`, once it has been read.
    effects: SharedEffects,
}

enum Tap {
    Near(Arc<Origin>, Reader),
    #[cfg(feature = "cluster")]
    Far(crate::cluster::FarLog),
    /// It has given all that it will.
    Dry,
}

impl Lane {
    /// It fails as expired if `origin` has more entries, and `survey` shows no way to the next.
    pub fn open(survey: &Survey, origin: &Extent, place: Place) -> Result<Self> {
        let tap = match survey.source(origin.id, place.offset) {
            _ if origin.end == Some(place.offset) => Tap::Dry,
            Some(Source::Near(origin)) => Tap::Near(origin.clone(), origin.log.read_from(place.offset)),
            #[cfg(feature = "cluster")]
            Some(Source::Far(cluster, node)) => Tap::Far(cluster.follow_log(*node, origin, place.offset)),
            None => return Err(expired()),
        };
        Ok(Self { place, waits: false, tap, effects: Arc::default() })
    }

    /// Buffers at most `bytes` of a local log.
    pub fn limit_read_ahead(&mut self, bytes: usize) {
        if let Tap::Near(_, reader) = &mut self.tap {
            reader.limit_read_ahead(bytes);
        }
    }

    pub fn is_dry(&self) -> bool {
        matches!(self.tap, Tap::Dry)
    }

    pub fn is_inside_an_entry(&self) -> bool {
        self.place.index > 0
    }

    /// Whether [`Self::next`] has anything to do. It never blocks.
    #[cfg(feature = "async")]
    pub fn has_news(&self) -> bool {
        match &self.tap {
            _ if !self.effects.is_empty() => true,
            Tap::Near(origin, _) => {
                origin.log.committed() > self.place.offset || is_spent(origin, self.place.offset)
            }
            #[cfg(feature = "cluster")]
            Tap::Far(log) => log.has_news(),
            Tap::Dry => true,
        }
    }

    /// `None` if there is no event now. If it [is dry](Self::is_dry) then, the next lies elsewhere:
    /// the origin has ended, or this copy has.
    pub fn next(&mut self, with_values: bool) -> Result<Option<Event>> {
        while self.effects.is_empty() {
            match self.read_entry() {
                Ok(Some(effects)) => self.effects = effects,
                Ok(None) => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Expired => {
                    self.tap = Tap::Dry;
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
            self.pass_finished_entry();
        }
        let malformed = || {
            let message = format!("the log of shard {} holds a malformed key", self.place.origin);
            Error::new(ErrorKind::Corrupt, message)
        };
        let event = event(&self.effects[self.place.index as usize], with_values).ok_or_else(malformed)?;
        self.place.index += 1;
        self.pass_finished_entry();
        Ok(Some(event))
    }

    fn read_entry(&mut self) -> Result<Option<SharedEffects>> {
        let offset = self.place.offset;
        match &mut self.tap {
            Tap::Near(origin, reader) => match read_near(origin, reader) {
                Ok(None) if is_spent(origin, offset) => Err(expired()),
                Err(error) => {
                    *reader = origin.log.read_from(offset);
                    Err(if origin.dropped.load(SeqCst) && error.kind() == ErrorKind::Io {
                        expired()
                    } else {
                        error
                    })
                }
                effects => effects,
            },
            #[cfg(feature = "cluster")]
            Tap::Far(log) => Ok(log.next_entry()?.map(Arc::new)),
            Tap::Dry => Ok(None),
        }
    }

    fn pass_finished_entry(&mut self) {
        if self.place.index as usize >= self.effects.len() {
            self.effects = Arc::default();
            self.place = Place::at(self.place.origin, self.place.offset + 1);
        }
    }
}

fn read_near(origin: &Origin, reader: &mut Reader) -> Result<Option<SharedEffects>> {
    let Some(record) = reader.next_below(origin.log.committed())? else { return Ok(None) };
    // No event is shown that a power cut could take back.
    origin.log.sync(record.offset + 1)?;
    origin.entry_cache.get_or_decode(record, &origin.log).map(Some)
}

/// Whether the entry at `offset` must not be waited for in this log.
pub(crate) fn is_spent(origin: &Origin, offset: u64) -> bool {
    origin.expects_no_entries() && offset >= origin.log.committed()
}

fn event(effect: &Effect, with_values: bool) -> Option<Event> {
    Some(match effect.change() {
        Change::Put(key, stamp, value) => {
            let record = Record::new(key, stamp, if with_values { value } else { &[] })?;
            if stamp.modifications == 0 { Event::Created(record) } else { Event::Modified(record) }
        }
        Change::Delete(key) => {
            let (key, partition_key) = key.decode()?;
            Event::Deleted { key: key.into(), partition_key: partition_key.map(Vec::from) }
        }
        Change::DeleteRange(keys, hashes) => Event::RangeDeleted { keys, hashes },
    })
}
