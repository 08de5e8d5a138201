//! The commands that read and write records.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write as _};

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use shardsplit::{AsyncScan, AsyncStore, Condition, KeyRange, Outcome, ShardId, Write};

use crate::failure::{Failure, Result, note};
use crate::{Out, args, json};

const NO_RECORD: &str = "there is no such record";

/// It is checked before the store is opened, so that a bad one creates nothing.
pub fn checked_put(put: &args::Put) -> Result<Write> {
    let write = Write::put(put.id.key(), put.value.as_encoded_bytes());
    write.check().map_err(Failure::usage)?;
    Ok(conditional(
        write,
        put.if_version.map(Condition::Version).or(put.if_absent.then_some(Condition::Absent)),
    ))
}

pub fn deletion(delete: &args::Delete) -> Write {
    conditional(Write::delete(delete.id.key()), delete.if_version.map(Condition::Version))
}

fn conditional(write: Write, condition: Option<Condition>) -> Write {
    condition.into_iter().fold(write, Write::only_if)
}

pub async fn write(store: &AsyncStore, write: Write, out: &mut Out) -> Result {
    match store.write_when_free([write]).await?[0] {
        Outcome::Stored(version) => Ok(writeln!(out, "{version}")?),
        Outcome::Deleted => Ok(()),
        Outcome::Absent => Err(Failure::unmet(NO_RECORD)),
        Outcome::Conflict(None) => Err(Failure::unmet(format_args!("the condition failed: {NO_RECORD}"))),
        Outcome::Conflict(Some(version)) => {
            Err(Failure::unmet(format_args!("the condition failed: the record has version {version}")))
        }
    }
}

pub async fn get(store: &AsyncStore, get: &args::Get, out: &mut Out) -> Result {
    let key = get.id.key();
    let record = store.get_record(key).await?.ok_or_else(|| {
        let hint = if key.partition_key.is_none() {
            "; one that has a partition key needs --partition-key"
        } else {
            ""
        };
        Failure::unmet(format_args!("{NO_RECORD}{hint}"))
    })?;
    if get.json {
        return Ok(json::record(out, &record)?);
    }
    out.write_all(&record.value)?;
    Ok(out.write_all(b"\n")?)
}

pub async fn scan(store: &AsyncStore, scan: &args::Scan, out: &mut Out) -> Result {
    let bytes = |text: &Option<OsString>| text.as_ref().map(|text| text.as_encoded_bytes().to_vec());
    let bounded = KeyRange { start: bytes(&scan.from).unwrap_or_default(), end: bytes(&scan.to) };
    let keys = bounded.intersection(KeyRange::prefix(bytes(&scan.prefix).unwrap_or_default()));
    let records = match (bytes(&scan.partition_key), scan.reverse) {
        (None, false) => store.scan(keys),
        (None, true) => store.scan_reverse(keys),
        (Some(partition_key), false) => store.partition(partition_key).scan(keys),
        (Some(partition_key), true) => store.partition(partition_key).scan_reverse(keys),
    };
    print(scan.limit.into_iter().fold(records, AsyncScan::limit), out).await
}

pub async fn export(store: &AsyncStore, shard: Option<ShardId>, out: &mut Out) -> Result {
    print(shard.map_or_else(|| store.scan(..), |shard| store.scan_shard(shard, ..)), out).await
}

async fn print(records: AsyncScan, out: &mut Out) -> Result {
    // A task reads on while this thread prints.
    let ((sender, mut batches), mut ahead) = (tokio::sync::mpsc::channel(1), records.ready_chunks(1 << 14));
    let reader = tokio::spawn(async move {
        while let Some(batch) = ahead.next().await
            && sender.send(batch).await.is_ok()
        {}
    });
    while let Some(batch) = batches.recv().await {
        batch.into_iter().try_for_each(|record| Result::Ok(json::record(out, &record?)?))?;
    }
    reader.await.map_err(Failure::fault)
}

pub async fn watch(store: &AsyncStore, watch: &args::Watch, out: &mut Out) -> Result {
    let cursor = match watch.from.as_deref() {
        None => store.cursor().await?,
        Some("start") => store.oldest_cursor().await?,
        Some(text) => text.parse()?,
    };
    let mut feed = store.feed(&cursor);
    if watch.values {
        feed = feed.with_values();
    }
    if watch.no_follow {
        feed = feed.until_caught_up();
    } else if store.embedded().is_some() && io::stderr().is_terminal() {
        note("Watching. No other process can write while this one has the store; Ctrl-C ends it.");
    }
    loop {
        let next = match feed.try_next().now_or_never() {
            Some(next) => next,
            None => {
                out.flush()?;
                feed.try_next().await
            }
        };
        let Some(event) = next? else { return Ok(()) };
        json::event(out, &event, watch.values, &feed.cursor())?;
    }
}

pub async fn unpin(store: &AsyncStore, name: &str) -> Result {
    if store.unpin(name).await? {
        Ok(())
    } else {
        Err(Failure::unmet(format_args!("there is no pin {name:?}")))
    }
}
