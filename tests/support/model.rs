//! Operations that run on a store and on a map, and must give the same answer on both.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use shardsplit::{Condition, ErrorKind, Key, Outcome, Record, Result, Store, Write};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub key: Vec<u8>,
    pub partition_key: Option<Vec<u8>>,
}

/// What of a record does not depend on the layout or the clock.
#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    pub value: Vec<u8>,
    pub modifications: u64,
}

pub type Contents = BTreeMap<Id, Entry>;

/// A condition, without the version numbers that differ between layouts.
#[derive(Clone, Copy, Debug)]
pub enum Guard {
    None,
    Absent,
    /// The version that the record had before the operation.
    Current,
    Stale,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub id: Id,
    /// `None` to delete.
    pub value: Option<Vec<u8>>,
    pub guard: Guard,
}

#[derive(Clone, Debug)]
pub enum Op {
    Bulk(Vec<Change>),
    Atomic(Vec<Change>),
    DeleteRange(Vec<u8>, Vec<u8>),
    Get(Id),
    Scan { from: Vec<u8>, to: Vec<u8>, partition_key: Option<Vec<u8>>, reverse: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Did {
    Store,
    Delete,
    Nothing,
    Conflict,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Wrote(Vec<Did>),
    Refused,
    Read(Vec<(Id, Entry)>),
}

impl Id {
    pub fn as_key(&self) -> Key<'_> {
        Key { key: &self.key, partition_key: self.partition_key.as_deref() }
    }
}

pub fn entry(Record { key, partition_key, value, modifications, .. }: Record) -> (Id, Entry) {
    (Id { key, partition_key }, Entry { value, modifications })
}

pub fn contents(store: &Store) -> Result<Contents> {
    store.scan(..).map(|record| record.map(entry)).collect()
}

#[track_caller]
pub fn assert_same(found: &Contents, expected: &Contents) {
    if let Some(id) = found.keys().chain(expected.keys()).find(|id| found.get(id) != expected.get(id)) {
        panic!("{id:?} is {:?}, and should be {:?}", found.get(id), expected.get(id));
    }
}

impl Op {
    pub fn run(&self, store: &Store) -> Result<Answer> {
        let writes =
            |changes: &[Change]| changes.iter().map(|change| change.write(store)).collect::<Result<Vec<_>>>();
        let wrote = |outcomes: Vec<_>| Answer::Wrote(outcomes.into_iter().map(did).collect());
        Ok(match self {
            Self::Bulk(changes) => wrote(store.write(writes(changes)?)?),
            Self::Atomic(changes) => match store.write_atomic(writes(changes)?) {
                Err(error) if error.kind() == ErrorKind::Conflict => Answer::Refused,
                outcomes => wrote(outcomes?),
            },
            Self::DeleteRange(from, to) => store.delete_range(from..to).map(|()| wrote(Vec::new()))?,
            Self::Get(id) => Answer::Read(store.get_record(id.as_key())?.map(entry).into_iter().collect()),
            Self::Scan { from, to, partition_key, reverse } => {
                let scan = match (partition_key, reverse) {
                    (None, false) => store.scan(from..to),
                    (None, true) => store.scan_reverse(from..to),
                    (Some(partition_key), false) => store.partition(partition_key).scan(from..to),
                    (Some(partition_key), true) => {
                        store.partition(partition_key).snapshot()?.scan_reverse(from..to)
                    }
                };
                Answer::Read(scan.map(|record| record.map(entry)).collect::<Result<_>>()?)
            }
        })
    }

    pub fn apply(&self, contents: &mut Contents) -> Answer {
        let apply_all = |changes: &[Change], contents: &mut Contents| {
            let mut touched = BTreeSet::new();
            changes.iter().map(|change| change.apply(contents, &mut touched)).collect::<Vec<_>>()
        };
        let pair = |(id, entry): (&Id, &Entry)| (id.clone(), entry.clone());
        match self {
            Self::Bulk(changes) => Answer::Wrote(apply_all(changes, contents)),
            Self::Atomic(changes) => {
                let mut trial = changes
                    .iter()
                    .filter_map(|change| contents.get_key_value(&change.id))
                    .map(pair)
                    .collect();
                if apply_all(changes, &mut trial).contains(&Did::Conflict) {
                    return Answer::Refused;
                }
                Answer::Wrote(apply_all(changes, contents))
            }
            Self::DeleteRange(from, to) => {
                contents.retain(|id, _| !(from..to).contains(&&id.key));
                Answer::Wrote(Vec::new())
            }
            Self::Get(id) => Answer::Read(contents.get_key_value(id).map(pair).into_iter().collect()),
            Self::Scan { from, to, partition_key, reverse } => {
                let within = |(id, _): &(&Id, _)| {
                    (from..to).contains(&&id.key)
                        && (partition_key.is_none() || id.partition_key == *partition_key)
                };
                let mut found: Vec<_> = contents.iter().filter(within).map(pair).collect();
                if *reverse {
                    found.reverse();
                }
                Answer::Read(found)
            }
        }
    }
}

impl Change {
    fn write(&self, store: &Store) -> Result<Write> {
        let key = self.id.as_key();
        let write = self.value.as_ref().map_or_else(|| Write::delete(key), |value| Write::put(key, value));
        let version = || store.get_record(key).map(|record| record.map_or(u64::MAX, |record| record.version));
        Ok(match self.guard {
            Guard::None => write,
            Guard::Absent => write.only_if(Condition::Absent),
            Guard::Current => write.only_if(Condition::Version(version()?)),
            Guard::Stale => write.only_if(Condition::Version(version()? - 1)),
        })
    }

    /// `touched` has the records that the same operation has already changed.
    fn apply(&self, contents: &mut Contents, touched: &mut BTreeSet<Id>) -> Did {
        let before = contents.get(&self.id).map(|entry| entry.modifications);
        let holds = match self.guard {
            Guard::None => true,
            Guard::Absent => before.is_none(),
            Guard::Current => before.is_some() && !touched.contains(&self.id),
            Guard::Stale => false,
        };
        if !holds {
            return Did::Conflict;
        }
        touched.insert(self.id.clone());
        let Some(value) = self.value.clone() else {
            return contents.remove(&self.id).map_or(Did::Nothing, |_| Did::Delete);
        };
        contents.insert(self.id.clone(), Entry { value, modifications: before.map_or(0, |count| count + 1) });
        Did::Store
    }
}

fn did(outcome: Outcome) -> Did {
    match outcome {
        Outcome::Stored(_) => Did::Store,
        Outcome::Deleted => Did::Delete,
        Outcome::Absent => Did::Nothing,
        Outcome::Conflict(_) => Did::Conflict,
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\"{}\"", self.key.escape_ascii())?;
        self.partition_key.iter().try_for_each(|own| write!(f, " in \"{}\"", own.escape_ascii()))
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let front = &self.value[..self.value.len().min(16)];
        write!(
            f,
            "\"{}\" ({} bytes, {} modifications)",
            front.escape_ascii(),
            self.value.len(),
            self.modifications
        )
    }
}
