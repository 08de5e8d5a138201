//! The changes of one entry of the clients' shard map, a batch for each log entry.
//!
//! Clients resume after the offset of the last batch that they received, on the same map entry or on
//! those that replaced it, and Java drops a batch whose offset is not above the last. So an offset
//! depends on the log alone, and not on the hashes that a subscription filters by.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{Stream, TryStreamExt, stream};
use tonic::Status;

use super::assignments::read_latest_entries;
use super::{Result, failed, retired, shard_id};
use crate::async_store::embedded::{CHUNK_BYTES_MAX, Follow};
use crate::cluster::server::Node;
use crate::cluster::wire::error;
use crate::cluster::wire::oxia::{self, NotificationType as Type};
use crate::core::Core;
use crate::error::refused;
use crate::feed::Lineage;
use crate::{Error, ErrorKind, Event, Key, Part};

/// A log entry is cut into pieces of this size, which keeps a batch under the 4 MiB that clients accept.
const PIECE_BYTES: usize = 3 << 20;
/// More than a notification takes on the wire beside its keys.
const EVENT_OVERHEAD_BYTES: usize = 28;

/// The largest log entry, 1 GiB of deletes of the shortest keys, has under 2,000 pieces.
const PIECE_BITS: u32 = 12;
const LOG_OFFSET_BITS: u32 = 44;
const EPOCH_MAX: u64 = i64::MAX as u64 >> (LOG_OFFSET_BITS + PIECE_BITS);

/// The first piece that a subscriber has not received.
#[derive(Clone, Copy)]
struct Position {
    /// One more than the number of restores that the store descends from. A restored store uses the
    /// original's log offsets again, for other events.
    epoch: u64,
    log_offset: u64,
    piece_index: u64,
}

impl Position {
    /// The position after the batch with `offset`, which is not negative.
    fn from_offset(offset: i64) -> Self {
        let packed = offset as u64 + 1;
        Self {
            epoch: packed >> (LOG_OFFSET_BITS + PIECE_BITS),
            log_offset: (packed >> PIECE_BITS) % (1 << LOG_OFFSET_BITS),
            piece_index: packed % (1 << PIECE_BITS),
        }
    }

    /// The offset of a batch that ends at this position.
    fn to_offset(self) -> i64 {
        (((self.epoch << LOG_OFFSET_BITS | self.log_offset) << PIECE_BITS | self.piece_index) - 1) as i64
    }
}

struct Subscription {
    shard: Part,
    /// `None` if `shard` has left the map, and has no events for this subscriber.
    lineage: Option<Lineage>,
    /// Of the next piece that `lineage` gives.
    position: Position,
    /// The offset that the subscriber resumes after. No piece up to it is sent.
    sent_offset: i64,
    is_confirmed: bool,
}

pub fn subscribe(
    node: &Node,
    request: oxia::NotificationsRequest,
) -> Result<impl Stream<Item = Result<oxia::NotificationBatch>> + use<>> {
    let shard = Part { id: shard_id(Some(request.shard))?, hashes: node.led_hashes_of(Some(request.shard))? };
    let batches = node
        .embedded
        .follow(move |store| Subscription::open(store.core(), shard, request.start_offset_exclusive));
    Ok(batches.map_err(to_status).map_ok(stream::iter).try_flatten())
}

/// A subscriber that has fallen behind the retention subscribes again, and its first batch reports the gap.
fn to_status(error: Error) -> Status {
    match error.kind() {
        ErrorKind::Expired => error::turned_away("the subscriber has fallen behind the retention"),
        _ => failed(error),
    }
}

impl Subscription {
    /// Starts after the batch with `start_offset`, or else after the last acknowledged write. If events
    /// after `start_offset` are lost, it starts at a higher offset, which is how clients learn of a gap.
    fn open(core: &Arc<Core>, shard: Part, start_offset: Option<i64>) -> crate::Result<Self> {
        let epoch = (core.catalog.read()?.epochs.len() as u64 + 1).min(EPOCH_MAX);
        let log_start = Position { epoch, log_offset: 0, piece_index: 0 };
        let create = |lineage: Option<Lineage>, sent_offset: Option<i64>| {
            let position = Position { log_offset: lineage.as_ref().map_or(0, Lineage::offset), ..log_start };
            let sent_offset = sent_offset.unwrap_or(position.to_offset());
            Self { shard, lineage, position, sent_offset, is_confirmed: false }
        };
        let Some(start_offset) = start_offset else {
            return Ok(create(Lineage::open_at_latest(core, shard.hashes)?, None));
        };
        let requested = if start_offset < 0 { log_start } else { Position::from_offset(start_offset) };
        let lineage = if requested.epoch == epoch {
            match Lineage::open_at(core, shard.hashes, requested.log_offset) {
                Err(error) if error.kind() == ErrorKind::Expired => {
                    Lineage::open_at_oldest(core, shard.hashes)?
                }
                lineage => return Ok(create(lineage?, Some(start_offset))),
            }
        } else {
            Lineage::open_at_latest(core, shard.hashes)?
        };
        // If `shard` has been replaced, its successors may have the events that it cannot give.
        let is_listed = read_latest_entries(core)?.contains(&shard);
        let subscription = create(lineage.filter(|_| is_listed), None);
        if subscription.lineage.is_some() {
            let offset = subscription.sent_offset;
            if offset <= start_offset {
                let id = shard.id;
                return Err(refused(format!(
                    "offset {start_offset} is ahead of shard {id}; subscribe again"
                )));
            }
            tracing::warn!(shard = shard.id, start_offset, offset, "a subscriber has missed notifications");
        }
        Ok(subscription)
    }

    /// Appends about `CHUNK_BYTES_MAX` of whole pieces to `batches`.
    fn read_pieces(&mut self, batches: &mut Vec<Result<oxia::NotificationBatch>>) -> crate::Result<()> {
        let (mut events, mut read_bytes, mut piece_bytes) = (Vec::new(), 0, 0);
        while read_bytes < CHUNK_BYTES_MAX
            && let Some(lineage) = &mut self.lineage
        {
            let event = lineage.try_next()?;
            self.position.log_offset = lineage.offset();
            let Some(event) = event else {
                self.lineage.take_if(|lineage| lineage.is_divided());
                break;
            };
            piece_bytes += event.bytes() + EVENT_OVERHEAD_BYTES;
            if is_reported_by(self.shard, &event, lineage.log_id()) {
                events.push(event);
            }
            self.position.piece_index = match lineage.is_inside_an_entry() {
                true if piece_bytes < PIECE_BYTES => continue,
                true => self.position.piece_index + 1,
                false => 0,
            };
            read_bytes += std::mem::take(&mut piece_bytes);
            if !events.is_empty() {
                batches.extend(self.create_batch(std::mem::take(&mut events)).map(Ok));
            }
        }
        // An empty batch moves the subscriber past entries that have none of its events. Otherwise
        // trimming those entries would look like a gap when it resumes.
        batches.extend(self.create_batch(Vec::new()).map(Ok));
        Ok(())
    }

    /// The batch that ends at `self.position`, unless the subscriber has received it before.
    fn create_batch(&mut self, events: Vec<Event>) -> Option<oxia::NotificationBatch> {
        let offset = Some(self.position.to_offset()).filter(|&offset| offset > self.sent_offset)?;
        self.sent_offset = offset;
        let written_ms = events.iter().find_map(|event| match event {
            Event::Created(record) | Event::Modified(record) => Some(record.stamp().modified_ms()),
            _ => None,
        });
        let timestamp = written_ms
            .unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
        let mut notifications: Vec<_> = events.into_iter().map(to_notification).collect();
        // Oxia sorts by key. That must not move a write across a range delete.
        let is_range = |entry: &oxia::NotificationEntry| {
            entry.value.as_ref().is_some_and(|value| value.key_range_last.is_some())
        };
        notifications.split_mut(is_range).for_each(|run| run.sort_by(|one, other| one.key.cmp(&other.key)));
        Some(oxia::NotificationBatch { shard: self.shard.id as i64, offset, timestamp, notifications })
    }
}

impl Follow for Subscription {
    type Batch = Vec<Result<oxia::NotificationBatch>>;

    fn has_news(&self) -> bool {
        self.lineage.as_ref().is_none_or(Lineage::has_news)
    }

    fn read(&mut self) -> crate::Result<Self::Batch> {
        let mut batches = Vec::new();
        if self.lineage.is_some() && !std::mem::replace(&mut self.is_confirmed, true) {
            // Clients know the confirmation by its timestamp of 0.
            let (shard, offset) = (self.shard.id as i64, self.sent_offset);
            batches.push(Ok(oxia::NotificationBatch { shard, offset, ..Default::default() }));
        } else if let Err(error) = self.read_pieces(&mut batches) {
            // The batches before the error are sent, or every retry could fail at the same entry.
            batches.push(Err(to_status(error)));
        } else if self.lineage.is_none() {
            batches.push(Err(retired(self.shard.id)));
        }
        Ok(batches)
    }
}

/// Whether the subscription to the map entry `entry` reports `event`, which is in the log of `log_id`.
///
/// An entry that is older than that log had its own subscription when a range delete was written, and
/// reports it in order with its other events. Of the entries that have replaced one since, only the
/// first does.
fn is_reported_by(entry: Part, event: &Event, log_id: u64) -> bool {
    let hash = match event {
        Event::Created(record) | Event::Modified(record) => record.id().hash(),
        Event::Deleted { key, partition_key } => Key { key, partition_key: partition_key.as_deref() }.hash(),
        Event::RangeDeleted { hashes, .. } if crate::oxia_map::to_shard_id(entry.id) < log_id => {
            return hashes.overlaps(entry.hashes);
        }
        Event::RangeDeleted { hashes, .. } => hashes.min,
    };
    entry.hashes.contains(hash)
}

fn to_notification(event: Event) -> oxia::NotificationEntry {
    let (kind, key, version, key_range_last) = match event {
        Event::Created(record) => (Type::KeyCreated, record.key, Some(record.version), None),
        Event::Modified(record) => (Type::KeyModified, record.key, Some(record.version), None),
        Event::Deleted { key, .. } => (Type::KeyDeleted, key, None, None),
        Event::RangeDeleted { keys, .. } => {
            (Type::KeyRangeDeleted, keys.start, None, Some(keys.end.unwrap_or_default()))
        }
    };
    let value = oxia::Notification {
        r#type: kind.into(),
        version_id: version.map(|version| version as i64),
        key_range_last,
    };
    oxia::NotificationEntry { key: Some(key), value: Some(value) }
}
