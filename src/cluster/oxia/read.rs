//! Gets, lists and scans.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use shardsplit_storage::{Direction, ReadMode};
use tonic::Status;

use super::{Result, failed, unsupported};
use crate::async_store::embedded::{self, Lookup, chunks};
use crate::async_store::request::{Chunks, ScanRequest, Scope};
use crate::cluster::server::{Node, Streamed};
use crate::cluster::wire::oxia::{self, KeyComparisonType as Comparison};
use crate::layout::{Layout, shares};
use crate::shard::Shard;
use crate::{HashRange, Key, KeyRange, Record, Scan};

/// A get names no partition key, so it looks for its key under all of them.
struct Get {
    key: Bytes,
    comparison: Comparison,
    hashes: HashRange,
}

impl Get {
    /// The only shard that can have the record, if none has a partition key. A point read is then
    /// enough, and that has a Bloom filter to help it.
    fn sole_owner<'a>(&self, layout: &'a Layout) -> Option<&'a Shard> {
        let hash = Some(Key::new(&self.key).hash()).filter(|&hash| self.hashes.contains(hash))?;
        let mut shards = shares(layout.shards().ok()?, self.hashes);
        let is_plain =
            self.comparison == Comparison::Equal && shards.all(|(shard, _)| shard.db.is_unpartitioned());
        Some(&**layout.owner_of(hash).ok().filter(|_| is_plain)?)
    }

    /// A point read may have missed because the key has just moved under a partition key.
    fn settles(&self, found: &Option<Record>, layout: &Layout) -> bool {
        found.is_some() || self.sole_owner(layout).is_some()
    }
}

impl Lookup for Get {
    fn cached(&self, layout: &Layout) -> Option<Option<Record>> {
        self.sole_owner(layout)?.get_cached(Key::new(&self.key)).filter(|found| self.settles(found, layout))
    }

    fn read(&self, layout: &Layout) -> crate::Result<Option<Record>> {
        let key = &self.key;
        if let Some(shard) = self.sole_owner(layout) {
            let found = shard.read(Key::new(key)).get_record(Key::new(key))?;
            if self.settles(&found, layout) {
                return Ok(found);
            }
        }
        let (keys, direction) = match self.comparison {
            Comparison::Equal => (KeyRange::from(key..=key), Direction::Forward),
            Comparison::Floor => (KeyRange::from(..=key), Direction::Reverse),
            Comparison::Lower => (KeyRange::from(..key), Direction::Reverse),
            Comparison::Ceiling => (KeyRange::from(key..), Direction::Forward),
            Comparison::Higher => (KeyRange::after(key), Direction::Forward),
        };
        let (shards, span) = (layout.shards()?, keys.span());
        let cursors = shares(shards, self.hashes).map(|(shard, hashes)| {
            match self.comparison {
                Comparison::Equal => shard.traffic.count_lookup(key, hashes),
                _ => shard.traffic.count_spanning(),
            }
            shard.db.cursor(&span, direction, ReadMode::Serving).within(hashes)
        });
        let mut records = Scan::new(Ok((cursors.collect(), shards[0].lock.clone())), None);
        let Some(mut latest) = records.next().transpose()? else { return Ok(None) };
        while let Some(other) = records.next().transpose()?.filter(|other| other.key == latest.key) {
            latest = std::cmp::max_by_key(latest, other, |record| record.stamp().recency());
        }
        Ok(Some(latest))
    }
}

pub fn get(node: &Node, request: oxia::ReadRequest) -> Result<Streamed<oxia::ReadResponse>> {
    let hashes = node.led_hashes_of(request.shard)?;
    let (mut lookups, mut shapes) =
        (Vec::with_capacity(request.gets.len()), Vec::with_capacity(request.gets.len()));
    for oxia::GetRequest { key, include_value, comparison_type, secondary_index_name } in request.gets {
        refuse_index(secondary_index_name)?;
        Key::new(&key).check().map_err(|error| failed(error.into()))?;
        let comparison = Comparison::try_from(comparison_type);
        let comparison =
            comparison.map_err(|_| Status::invalid_argument("a get has an unknown comparison"))?;
        lookups.push(Get { key, comparison, hashes });
        shapes.push((comparison != Comparison::Equal, include_value));
    }
    let mut shapes = shapes.into_iter();
    let respond = move |chunk: Vec<Option<Record>>| {
        let answer = |(record, (with_key, with_value))| match record {
            Some(record) => found(record, with_key, with_value),
            None => oxia::GetResponse { status: oxia::Status::KeyNotFound.into(), ..Default::default() },
        };
        oxia::ReadResponse { gets: chunk.into_iter().zip(&mut shapes).map(answer).collect() }
    };
    Ok(read_here(node, hashes, |layout| embedded::get(move || layout.clone(), lookups))
        .map_ok(respond)
        .map_err(failed)
        .boxed())
}

pub fn list(node: &Node, request: oxia::ListRequest) -> Result<Streamed<oxia::ListResponse>> {
    let end_inclusive = request.end_inclusive;
    let respond = move |records: Vec<Record>| oxia::ListResponse {
        keys: records.into_iter().map(|record| record.key).collect(),
        end_inclusive,
    };
    Ok(scan(node, request, false)?.map_ok(respond).boxed())
}

pub fn range_scan(node: &Node, request: oxia::RangeScanRequest) -> Result<Streamed<oxia::RangeScanResponse>> {
    let oxia::RangeScanRequest { shard, start_inclusive, end_exclusive, secondary_index_name, end_inclusive } =
        request;
    let request =
        oxia::ListRequest { shard, start_inclusive, end_exclusive, secondary_index_name, end_inclusive };
    let respond = move |records: Vec<Record>| oxia::RangeScanResponse {
        records: records.into_iter().map(|record| found(record, true, true)).collect(),
        end_inclusive,
    };
    Ok(scan(node, request, true)?.map_ok(respond).boxed())
}

fn scan(node: &Node, request: oxia::ListRequest, with_values: bool) -> Result<Streamed<Vec<Record>>> {
    refuse_index(request.secondary_index_name)?;
    let hashes = node.led_hashes_of(request.shard)?;
    let (start, end) = (request.start_inclusive, request.end_exclusive);
    let keys = match request.end_inclusive {
        true => KeyRange::from(start..=end),
        false => KeyRange { start, end: Some(end).filter(|end| !end.is_empty()) },
    };
    let scan =
        ScanRequest { scope: Scope::Store, keys, direction: Direction::Forward, with_values, limit: None };
    // A client learns that the end was taken as inclusive from a response, so there must be one.
    let echo = stream::iter(request.end_inclusive.then(|| Ok(Vec::new())));
    let records = read_here(node, hashes, move |layout| {
        chunks(move || Scan::open(&layout, &[hashes], &scan), Record::bytes)
    });
    Ok(records.map_err(failed).chain(echo).boxed())
}

/// Has `read` open a layout that holds every acknowledged write to `hashes`.
fn read_here<T: Send + 'static>(
    node: &Node,
    hashes: HashRange,
    read: impl FnOnce(Arc<Layout>) -> Chunks<T> + Send + 'static,
) -> Chunks<T> {
    let core = node.store().core();
    match core.cluster().transpose() {
        None => read(core.layout.load_full()),
        Some(cluster) => {
            async move { cluster?.catch_up(&[hashes]).await.map(read) }.try_flatten_stream().boxed()
        }
    }
}

fn refuse_index(name: Option<impl Sized>) -> Result<()> {
    name.map_or(Ok(()), |_| Err(unsupported("secondary indexes")))
}

fn found(record: Record, with_key: bool, with_value: bool) -> oxia::GetResponse {
    oxia::GetResponse {
        status: oxia::Status::Ok.into(),
        version: Some(record.stamp().into()),
        value: with_value.then_some(record.value),
        key: with_key.then_some(record.key),
    }
}
