//! `move`, `drain` and `ring`.

use std::io::Write;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use serde_json::{Value, json};
use shardsplit::{AsyncStore, Distribution, Handoff, HashRange, NodeShare, Obstacle, PlacementRule};

use crate::failure::{Failure, Result};
use crate::report::{count, progress_bar};
use crate::{Out, args, jobs};

const REFRESH_INTERVAL: Duration = Duration::from_millis(20);
/// How many characters stand for all hashes.
const CELLS: u32 = 32;

pub async fn move_shard(store: &AsyncStore, args: &args::Move, out: &mut Out) -> Result {
    jobs::catch_interrupts()?;
    let (started, id) = (Instant::now(), store.start_move(args.request()).await?);
    follow(store, |handoff| handoff.id == id, |now| now.outcome_of(id), "`cancel` undoes it").await?;
    let args::Move { shard, from, to, .. } = args;
    Ok(writeln!(out, "Moved shard {shard} from node {from} to node {to} in {:.2?}.", started.elapsed())?)
}

pub async fn drain(store: &AsyncStore, &args::Drain { node, undo }: &args::Drain, out: &mut Out) -> Result {
    if undo {
        store.undrain(node).await?;
        return Ok(writeln!(out, "Node {node} takes shards again.")?);
    }
    jobs::catch_interrupts()?;
    store.start_drain(node).await?;
    follow(
        store,
        |handoff| handoff.from == Some(node),
        |now| now.outcome_of_drain(node),
        "`drain --undo` stops it",
    )
    .await?;
    Ok(writeln!(out, "Node {node} holds no shards, and can be stopped.")?)
}

/// Waits until the children of a split are as far apart as they can be.
pub async fn await_spread(store: &AsyncStore, out: &mut Out) -> Result {
    follow(store, |_| true, |now| (!now.is_spreading).then_some(Ok(())), "`status` shows it").await?;
    writeln!(out)?;
    crate::status::replicas(&store.status().await?, out)
}

/// Shows the progress of the handoffs that are `watched`, until there is an `outcome`.
async fn follow(
    store: &AsyncStore,
    watched: impl Fn(&Handoff) -> bool,
    outcome: impl Fn(&Distribution) -> Option<shardsplit::Result<()>>,
    advice: &str,
) -> Result {
    let bar = progress_bar(Some(0)).with_finish(indicatif::ProgressFinish::AndClear);
    while !jobs::was_interrupted() {
        let now = store.distribution().await?;
        if let Some(outcome) = outcome(&now) {
            return Ok(outcome?);
        }
        if let Some(handoff) = now.handoffs.iter().find(|handoff| watched(handoff)) {
            bar.set_message(handoff.phase().to_string());
            bar.set_length(handoff.total_bytes.max(handoff.copied_bytes));
            bar.set_position(handoff.copied_bytes);
        }
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
    Err(Failure::interrupted(format_args!("the cluster goes on with that by itself; {advice}")))
}

/// The handoffs of a cluster, and none of a store that stands alone.
pub async fn handoffs(store: &AsyncStore) -> Result<Vec<Handoff>> {
    match store.distribution().await {
        Err(_) if store.status().await?.nodes.is_empty() => Ok(Vec::new()),
        distribution => Ok(distribution?.handoffs),
    }
}

pub async fn ring(store: &AsyncStore, json: bool, out: &mut Out) -> Result {
    let now = store.distribution().await?;
    if json {
        return Ok(writeln!(out, "{}", to_json(&now))?);
    }
    writeln!(out, "Placement: {}, with a floor of {}.\n", now.rule(), count(now.floor.into(), "replica"))?;
    let is_ring = now.rule() == PlacementRule::Ring;
    let width = CELLS as usize + 2;
    writeln!(
        out,
        " NODE  {:width$}  SHARDS        SIZE  FILL  {}STATUS",
        "HASHES",
        if is_ring { "RING  DEPTH  " } else { "" }
    )?;
    for node in &now.nodes {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        let (size, fill) = (
            ByteSize(node.bytes).to_string(),
            or_dash(fill(node).map(|fill| format!("{:.0}%", fill * 100.0))),
        );
        write!(out, "{:>5}  |{}|  {:>6}  {size:>10}  {fill:>4}  ", node.id, draw(&node.hashes), node.shards)?;
        if is_ring {
            let (ring, depth) =
                (node.ring.map(|ring| ring.to_string()), node.depth.map(|depth| format!("{depth:.2}")));
            write!(out, "{:>4}  {:>5}  ", or_dash(ring), or_dash(depth))?;
        }
        writeln!(out, "{}{}", node.state(), if node.is_live { "" } else { ", silent" })?;
    }
    let lines = notes(&now);
    Ok(lines
        .iter()
        .enumerate()
        .try_for_each(|(index, line)| writeln!(out, "{}{line}", if index == 0 { "\n" } else { "" }))?)
}

fn fill(node: &NodeShare) -> Option<f64> {
    node.capacity.map(|capacity| node.bytes as f64 / capacity as f64)
}

/// A `#` where all hashes are held, and a `:` where some are.
fn draw(held: &[HashRange]) -> String {
    let cell = |cell: HashRange| match held
        .iter()
        .filter_map(|&range| range.intersection(cell))
        .map(HashRange::width)
        .sum::<u64>()
    {
        0 => '.',
        width if width == cell.width() => '#',
        _ => ':',
    };
    HashRange::ALL.divide(CELLS).map(cell).collect()
}

/// What is under way, and what is wrong.
pub fn notes(now: &Distribution) -> Vec<String> {
    let handoff = |handoff: &Handoff| {
        let side =
            |word, node: Option<u64>| node.map(|node| format!(" {word} node {node}")).unwrap_or_default();
        let (from, to, copied) =
            (side("from", handoff.from), side("to", handoff.to), ByteSize(handoff.copied_bytes));
        let copied =
            handoff.to.map(|_| format!(", with {copied} of about {} copied", ByteSize(handoff.total_bytes)));
        format!(
            "Handoff {}: hashes {}{from}{to}, {}{}",
            handoff.id,
            handoff.hashes,
            handoff.phase(),
            copied.unwrap_or_default()
        )
    };
    let mut lines: Vec<_> = now.handoffs.iter().map(handoff).collect();
    for NodeShare { id, blocked, is_full, retired, .. } in &now.nodes {
        lines.extend(blocked.map(|obstacle| format!("Node {id} is blocked by {obstacle}.")));
        lines.extend(
            is_full.then(|| format!("Node {id} is nearly out of disk, so its shards take no new data.")),
        );
        let ranges = count(retired.len() as u64, "range");
        lines.extend(
            (!retired.is_empty())
                .then(|| format!("Node {id} has yet to delete {ranges} that it no longer holds.")),
        );
    }
    let short = count(now.under_replicated.len() as u64, "shard");
    lines.extend(
        (!now.under_replicated.is_empty())
            .then(|| format!("Under-replicated: {short} with fewer than {} replicas.", now.floor)),
    );
    lines
}

pub fn handoffs_to_json(now: &Distribution) -> Value {
    let handoff = |handoff: &Handoff| {
        json!({
            "id": handoff.id, "min": handoff.hashes.min, "max": handoff.hashes.max, "from": handoff.from, "to": handoff.to,
            "phase": handoff.phase().to_string(), "copied_bytes": handoff.copied_bytes, "total_bytes": handoff.total_bytes,
        })
    };
    now.handoffs.iter().map(handoff).collect()
}

fn to_json(now: &Distribution) -> Value {
    let ranges = |ranges: &[HashRange]| -> Value {
        ranges.iter().map(|range| json!({"min": range.min, "max": range.max})).collect()
    };
    let blocked = |obstacle: Obstacle| json!({"reason": obstacle.reason().name(), "shard": obstacle.shard, "have": obstacle.have, "need": obstacle.need});
    let node = |node: &NodeShare| {
        json!({
            "id": node.id, "status": node.state().to_string(), "live": node.is_live, "full": node.is_full,
            "hashes": ranges(&node.hashes), "shards": node.shards, "bytes": node.bytes, "capacity": node.capacity,
            "fill": fill(node), "ring": node.ring, "depth": node.depth, "blocked": node.blocked.map(blocked),
            "retired": ranges(&node.retired), "pinned_bytes": node.pinned_bytes,
        })
    };
    json!({
        "placement": now.rule().to_string(), "floor": now.floor, "nodes": now.nodes.iter().map(node).collect::<Value>(),
        "handoffs": handoffs_to_json(now), "under_replicated": now.under_replicated,
    })
}
