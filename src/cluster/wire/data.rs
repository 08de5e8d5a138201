//! Records, writes, scans and events.

use bytes::Bytes;
use shardsplit_storage::Direction;

use super::own::event::{Change, RangeDeleted};
use super::own::outcome::Kind;
use super::{all, count, own, required, try_all};
use crate::async_store::events::{Advance, EventBatch};
use crate::async_store::request::{OwnedKey, ScanRequest, Scope};
use crate::error::invalid;
use crate::{Condition, Error, Event, Key, KeyRange, Outcome, Record, Result, Write};

impl From<OwnedKey> for own::Key {
    fn from(OwnedKey { key, partition_key }: OwnedKey) -> Self {
        Self { key, partition_key }
    }
}

impl TryFrom<own::Key> for OwnedKey {
    type Error = Error;

    fn try_from(own::Key { key, partition_key }: own::Key) -> Result<Self> {
        Key { key: &key, partition_key: partition_key.as_deref() }.check()?;
        Ok(Self { key, partition_key })
    }
}

impl From<KeyRange> for own::KeyRange {
    fn from(KeyRange { start, end }: KeyRange) -> Self {
        Self { start, end }
    }
}

impl From<own::KeyRange> for KeyRange {
    fn from(own::KeyRange { start, end }: own::KeyRange) -> Self {
        Self { start, end }
    }
}

impl From<Record> for own::Record {
    fn from(record: Record) -> Self {
        Self {
            stamp: Some(record.stamp()),
            key: record.key,
            partition_key: record.partition_key,
            value: record.value,
        }
    }
}

impl TryFrom<own::Record> for Record {
    type Error = Error;

    fn try_from(own::Record { key, partition_key, value, stamp }: own::Record) -> Result<Self> {
        required(stamp.and_then(|stamp| Self::from_parts(key, partition_key, stamp, value)), "stamp")
    }
}

impl From<Write> for own::Write {
    fn from(write: Write) -> Self {
        let (key, partition_key) = write.stored_key().decode().expect("the write has been checked");
        let condition = write.condition().map(|condition| match condition {
            Condition::Absent => own::write::Condition::IfAbsent(()),
            Condition::Version(version) => own::write::Condition::IfVersion(version),
        });
        let owned = |bytes: std::borrow::Cow<[u8]>| Bytes::from(bytes.into_owned());
        Self { key: owned(key), partition_key: partition_key.map(owned), value: write.value(), condition }
    }
}

impl From<own::Write> for Write {
    fn from(write: own::Write) -> Self {
        let key = Key { key: &write.key, partition_key: write.partition_key.as_deref() };
        let condition = write.condition.map(|condition| match condition {
            own::write::Condition::IfAbsent(()) => Condition::Absent,
            own::write::Condition::IfVersion(version) => Condition::Version(version),
        });
        let write = write.value.map_or_else(|| Self::delete(key), |value| Self::put(key, value));
        condition.into_iter().fold(write, Self::only_if)
    }
}

impl From<Outcome> for own::Outcome {
    fn from(outcome: Outcome) -> Self {
        let (kind, version) = match outcome {
            Outcome::Stored(version) => (Kind::Stored, Some(version)),
            Outcome::Deleted => (Kind::Deleted, None),
            Outcome::Absent => (Kind::Absent, None),
            Outcome::Conflict(version) => (Kind::Conflict, version),
        };
        Self { kind: kind.into(), version }
    }
}

impl From<own::Outcome> for Outcome {
    fn from(outcome: own::Outcome) -> Self {
        match outcome.kind() {
            Kind::Stored => Self::Stored(outcome.version()),
            Kind::Deleted => Self::Deleted,
            Kind::Absent => Self::Absent,
            Kind::Conflict => Self::Conflict(outcome.version),
        }
    }
}

impl From<ScanRequest> for own::ScanRequest {
    fn from(ScanRequest { scope, keys, direction, with_values, limit }: ScanRequest) -> Self {
        Self {
            keys: Some(keys.into()),
            scope: match scope {
                Scope::Store => None,
                Scope::Partition(partition_key) => {
                    Some(own::scan_request::Scope::PartitionKey(partition_key))
                }
                Scope::Shard(shard) => Some(own::scan_request::Scope::Shard(shard)),
            },
            reverse: direction == Direction::Reverse,
            without_values: !with_values,
            limit: limit.map(|limit| limit as u64),
        }
    }
}

impl TryFrom<own::ScanRequest> for ScanRequest {
    type Error = Error;

    fn try_from(
        own::ScanRequest { keys, scope, reverse, without_values, limit }: own::ScanRequest,
    ) -> Result<Self> {
        Ok(Self {
            scope: match scope {
                None => Scope::Store,
                Some(own::scan_request::Scope::PartitionKey(partition_key)) => {
                    Scope::Partition(partition_key)
                }
                Some(own::scan_request::Scope::Shard(_)) if reverse => {
                    return Err(invalid("a single shard is scanned forward only"));
                }
                Some(own::scan_request::Scope::Shard(shard)) => Scope::Shard(shard),
            },
            keys: keys.unwrap_or_default().into(),
            direction: if reverse { Direction::Reverse } else { Direction::Forward },
            with_values: !without_values,
            limit: limit.map(count),
        })
    }
}

impl From<(Event, Advance)> for own::Event {
    fn from((event, advance): (Event, Advance)) -> Self {
        let change = Some(match event {
            Event::Created(record) => Change::Created(record.into()),
            Event::Modified(record) => Change::Modified(record.into()),
            Event::Deleted { key, partition_key } => Change::Deleted(own::Key { key, partition_key }),
            Event::RangeDeleted { keys, hashes } => {
                Change::RangeDeleted(RangeDeleted { keys: Some(keys.into()), hashes: Some(hashes) })
            }
        });
        match advance {
            Advance::Moved(moved) => Self { change, moved, new_cursor: None },
            Advance::Replaced(cursor) => {
                Self { change, moved: Vec::new(), new_cursor: Some(cursor.to_string()) }
            }
        }
    }
}

impl TryFrom<own::Event> for (Event, Advance) {
    type Error = Error;

    fn try_from(own::Event { change, moved, new_cursor }: own::Event) -> Result<Self> {
        let event = match required(change, "change")? {
            Change::Created(record) => Event::Created(record.try_into()?),
            Change::Modified(record) => Event::Modified(record.try_into()?),
            Change::Deleted(own::Key { key, partition_key }) => Event::Deleted { key, partition_key },
            Change::RangeDeleted(RangeDeleted { keys, hashes }) => Event::RangeDeleted {
                keys: required(keys, "key range")?.into(),
                hashes: required(hashes, "hash range")?,
            },
        };
        let new_cursor = new_cursor.map(|text| text.parse()).transpose()?;
        Ok((event, new_cursor.map_or(Advance::Moved(moved), Advance::Replaced)))
    }
}

impl From<EventBatch> for own::WatchResponse {
    fn from(EventBatch { events, cursor, is_caught_up }: EventBatch) -> Self {
        Self { events: all(events), cursor: cursor.to_string(), is_caught_up }
    }
}

impl TryFrom<own::WatchResponse> for EventBatch {
    type Error = Error;

    fn try_from(response: own::WatchResponse) -> Result<Self> {
        Ok(Self {
            events: try_all(response.events)?,
            cursor: response.cursor.parse()?,
            is_caught_up: response.is_caught_up,
        })
    }
}
