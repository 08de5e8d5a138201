//! `verify`, `backup` and `compact`, and how figures are shown.

use std::io::Write;
use std::path::Path;

use bytesize::ByteSize;
use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::{Value, json};
use shardsplit::{AsyncStore, HashRange, NodeId, Part, ShardId, ShardStatus, Status};

use crate::Out;
use crate::failure::Result;

/// One line of a table of shards.
pub struct Row {
    /// `None` for a shard that is only planned.
    pub id: Option<ShardId>,
    pub hashes: HashRange,
    pub records: u64,
    pub bytes: u64,
}

impl From<&ShardStatus> for Row {
    fn from(shard: &ShardStatus) -> Self {
        Self { id: Some(shard.id), hashes: shard.hashes, records: shard.records, bytes: shard.bytes }
    }
}

impl Row {
    pub fn to_json(&self) -> Value {
        json!({"id": self.id, "min": self.hashes.min, "max": self.hashes.max, "keys": self.records, "bytes": self.bytes})
    }
}

pub fn table(rows: impl IntoIterator<Item = Row>, out: &mut Out) -> Result {
    let mut line = |[id, min, max, share, keys, size]: [&str; 6]| {
        writeln!(out, "{id:>5}  {min:>10}  {max:>10}  {share:>7}  {keys:>13}  {size:>10}")
    };
    line(["SHARD", "MIN HASH", "MAX HASH", "SHARE", "KEYS", "SIZE"])?;
    for Row { id, hashes, records, bytes } in rows {
        line([
            &id.map_or("new".into(), |id| id.to_string()),
            &hashes.min.to_string(),
            &hashes.max.to_string(),
            &format!("{:.2}%", 100.0 * hashes.width() as f64 / HashRange::ALL.width() as f64),
            &HumanCount(records).to_string(),
            &ByteSize(bytes).to_string(),
        ])?;
    }
    Ok(())
}

pub async fn layout(store: &AsyncStore, out: &mut Out) -> Result {
    write_shard_table(&store.status().await?, out)
}

/// Leaves out the shards that an offline node does not have, and says so.
pub fn write_shard_table(status: &Status, out: &mut Out) -> Result {
    let is_known =
        |shard: &&ShardStatus| status.offline_node.as_ref().is_none_or(|node| !node.lacks_shard(shard.id));
    table(status.shards.iter().filter(is_known).map(Row::from), out)?;
    status.offline_node.iter().try_for_each(|node| Ok(writeln!(out, "\n{}", describe_offline_node(node))?))
}

fn describe_offline_node(node: impl std::fmt::Display) -> String {
    format!("This is {node}. The figures are of its own replicas, which may lack the latest writes.")
}

pub fn offline_node_to_json(id: NodeId, missing_shards: &[Part]) -> Value {
    json!({"id": id, "missing_shards": missing_shards.iter().map(|shard| shard.id).collect::<Value>()})
}

pub async fn verify(store: &AsyncStore, json: bool, out: &mut Out) -> Result {
    let checked = store.verify().await?;
    let (records, digest) = (checked.digest.records, format!("{:032x}", checked.digest.contents));
    let (compared, unreached) = (&checked.compared_nodes, &checked.unreached_nodes);
    let missing_count = checked.offline_node.as_ref().map_or(0, |node| node.missing_shards.len());
    let rows = checked.shards.iter().map(|(shard, own)| Row {
        id: Some(shard.id),
        hashes: shard.hashes,
        records: own.records,
        bytes: own.bytes,
    });
    if json {
        let shards: Value = rows.map(|row| row.to_json()).collect();
        let mut fields =
            json!({"keys": records, "bytes": checked.digest.bytes, "digest": digest, "shards": shards});
        if !(compared.is_empty() && unreached.is_empty()) {
            (fields["compared_nodes"], fields["unreached_nodes"]) = (json!(compared), json!(unreached));
        }
        if let Some(node) = &checked.offline_node {
            fields["offline_node"] = offline_node_to_json(node.id, &node.missing_shards);
        }
        // The totals of some shards must not pass for those of the store.
        if missing_count > 0 {
            ["keys", "bytes", "digest"].into_iter().for_each(|total| fields[total] = Value::Null);
        }
        return Ok(writeln!(out, "{fields}")?);
    }
    table(rows, out)?;
    writeln!(out)?;
    let list = |nodes: &[u64]| nodes.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
    if !compared.is_empty() {
        writeln!(out, "Nodes whose replicas agree: {}", list(compared))?;
    }
    if !unreached.is_empty() {
        writeln!(out, "Nodes that could not be compared: {}", list(unreached))?;
    }
    if let Some(node) = &checked.offline_node {
        writeln!(out, "{}", describe_offline_node(node))?;
    }
    if missing_count > 0 {
        let (checked_count, records) = (checked.shards.len(), count(records, "record"));
        let all_shards = count((checked_count + missing_count) as u64, "shard");
        return Ok(writeln!(
            out,
            "Checked only {checked_count} of {all_shards}, with {records}, and found no damage."
        )?);
    }
    Ok(writeln!(out, "All is well: {records} records, digest {digest}")?)
}

pub async fn backup(store: &AsyncStore, dest: &Path, out: &mut Out) -> Result {
    let shards = count(store.shards().await?.len() as u64, "shard");
    let location = store.create_backup(dest).await?;
    let server = match (location.node, location.address) {
        (Some(node), Some(address)) => format!(" on node {node} ({})", address.escape_debug()),
        (None, Some(address)) => format!(" on {}", address.escape_debug()),
        (Some(node), None) => {
            format!(" from node {node}, which is not running and may lack the latest writes")
        }
        (None, None) => String::new(),
    };
    Ok(writeln!(out, "Backed up {shards} to {}{server}.", location.directory.display())?)
}

pub async fn compact(store: &AsyncStore, out: &mut Out) -> Result {
    store.compact().await?;
    layout(store, out).await
}

/// Such as "1, 2 and 5", or "3 to 10".
pub fn ids(parts: &[Part]) -> String {
    let consecutive = parts.windows(2).all(|pair| pair[0].id + 1 == pair[1].id);
    let ids: Vec<_> = parts.iter().map(|part| part.id.to_string()).collect();
    match &ids[..] {
        [first, _, _, .., last] if consecutive => format!("{first} to {last}"),
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => ids.concat(),
    }
}

/// Such as "shards 1 and 2".
pub fn shards(parts: &[Part]) -> String {
    format!("shard{} {}", if parts.len() == 1 { "" } else { "s" }, ids(parts))
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A bar that counts bytes on standard error, if that is a terminal.
pub fn progress_bar(total_bytes: Option<u64>) -> ProgressBar {
    let template = match total_bytes {
        Some(_) => "{msg:6} {wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left",
        None => "{spinner} {bytes}  {bytes_per_sec}",
    };
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    ProgressBar::with_draw_target(total_bytes, ProgressDrawTarget::stderr()).with_style(style)
}
