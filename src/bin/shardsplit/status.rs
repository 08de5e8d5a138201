//! `status`.

use std::borrow::Cow;
use std::io::Write;

use bytesize::ByteSize;
use indicatif::HumanDuration;
use serde_json::{Value, json};
use shardsplit::{
    AsyncStore, HotKey, JobStatus, LogHolder, NodeStatus, Part, Placement, ReplicaStatus, Restraint,
    ShardStatus, Status,
};

use crate::failure::Result;
use crate::report::{Row, ids, offline_node_to_json, shards, write_shard_table};
use crate::{Out, jobs, placement};

pub async fn run(store: &AsyncStore, json: bool, out: &mut Out) -> Result {
    // A command that opens the store itself has served no requests.
    let (status, is_served) = (store.status().await?, store.embedded().is_none());
    if json {
        return Ok(writeln!(out, "{}", to_json(&status, is_served))?);
    }
    write_shard_table(&status, out)?;
    writeln!(out)?;
    if is_served {
        traffic(&status.shards, out)?;
    }
    if !status.nodes.is_empty() {
        cluster(&status, out)?;
    }
    status.distribution.iter().flat_map(placement::notes).try_for_each(|line| writeln!(out, "{line}"))?;
    for job in &status.jobs {
        let (progress, parents, children) = (job.progress, shards(&job.parents), ids(&job.children));
        let (phase, percent) = (progress.phase, progress.fraction() * 100.0);
        let paused = if progress.paused { ", paused: run `resume` or `cancel`" } else { "" };
        let (id, kind) = (job.id, job.kind());
        writeln!(out, "Job {id}: {kind} of {parents} into {children}, {phase} at {percent:.0}%{paused}")?;
        for (node, phase) in &job.replicas {
            writeln!(out, "  On node {node}: {phase}")?;
        }
    }
    for shard in &status.shards {
        if let Some(cleanup) = shard.cleanup {
            let (percent, left) = (cleanup.fraction() * 100.0, ByteSize(cleanup.left_bytes));
            let advice = if is_served { "" } else { ": run `resume`" };
            writeln!(out, "Shard {}: cleanup at {percent:.0}%, with {left} to read{advice}", shard.id)?;
        }
        if let Some(restraint) = &shard.restraint {
            writeln!(out, "Shard {} is past a threshold, and stays: {}.", shard.id, explain(restraint))?;
        }
    }
    let is_cleaning = status.shards.iter().any(|shard| shard.cleanup.is_some());
    if is_served && is_cleaning {
        jobs::tell_hindrance(store, out).await?;
    }
    let (age, bytes) = (HumanDuration(status.retention.age), ByteSize(status.retention.bytes));
    writeln!(
        out,
        "Log: {}. The feed keeps {age} or {bytes}, whichever is less.",
        ByteSize(status.log_bytes)
    )?;
    for (holder, bytes) in &status.log_holders {
        match holder {
            LogHolder::Job(id) => writeln!(out, "  Job {id} holds {}.", ByteSize(*bytes))?,
            LogHolder::Pin(name) => writeln!(out, "  Pin {name:?} holds {}.", ByteSize(*bytes))?,
            LogHolder::LapsedPin(name) => {
                writeln!(out, "  Pin {name:?} has passed its cap, and holds nothing.")?
            }
        }
    }
    Ok(())
}

fn traffic(shards: &[ShardStatus], out: &mut Out) -> Result {
    writeln!(out, "SHARD     READS/S    WRITES/S     SCANS/S  HOTTEST PARTITION KEYS")?;
    for ShardStatus { id, rates, hot_keys, .. } in shards {
        let hot = |key: &HotKey| format!("  {:?} {:.0}%", name(key), key.share * 100.0);
        let hot: String = hot_keys.iter().take(3).map(hot).collect();
        writeln!(
            out,
            "{id:>5}  {:>10.0}  {:>10.0}  {:>10.0}{hot}",
            rates.reads, rates.writes, rates.spanning
        )?;
    }
    Ok(writeln!(out)?)
}

pub fn replicas(status: &Status, out: &mut Out) -> Result {
    writeln!(out, "SHARD  LEADER  REPLICAS")?;
    for (id, placement) in
        status.shards.iter().filter_map(|shard| Some((shard.id, shard.placement.as_ref()?)))
    {
        let replica =
            |&ReplicaStatus { node, is_voter, is_stopped, lag, .. }: &ReplicaStatus| match (is_voter, lag) {
                _ if is_stopped => format!("{node} (stopped)"),
                (false, _) => format!("{node} (joining)"),
                (true, Some(lag @ 1..)) => format!("{node} ({lag} behind)"),
                (true, _) => node.to_string(),
            };
        let replicas: Vec<_> = placement.replicas.iter().map(replica).collect();
        let leader = placement.leader.map_or("none".into(), |node| node.to_string());
        writeln!(out, "{id:>5}  {leader:>6}  {}", replicas.join(", "))?;
    }
    Ok(())
}

fn cluster(status: &Status, out: &mut Out) -> Result {
    replicas(status, out)?;
    writeln!(out, "\n NODE  STATE        ADDRESS")?;
    for NodeStatus { id, address, is_live, is_coordinator, faults, .. } in &status.nodes {
        let state = if *is_coordinator {
            "coordinator"
        } else if *is_live {
            "live"
        } else {
            "silent"
        };
        writeln!(out, "{id:>5}  {state:<11}  {}", address.escape_debug())?;
        faults.iter().try_for_each(|fault| writeln!(out, "       Fault in {fault}"))?;
    }
    Ok(writeln!(out)?)
}

fn name(key: &HotKey) -> Cow<'_, str> {
    String::from_utf8_lossy(&key.partition_key)
}

fn explain(restraint: &Restraint) -> String {
    match restraint {
        Restraint::Dominated(Some(key)) => {
            let (name, percent) = (name(key), key.share * 100.0);
            format!("partition key {name:?} has {percent:.0}% of it, and one partition key cannot be split")
        }
        Restraint::Dominated(None) => "one record has nearly all of it, and cannot be split".into(),
        Restraint::ShardCap => "the store has as many shards as `config --max-shards` allows".into(),
        Restraint::Failed(error) => error.to_string(),
    }
}

fn to_json(status: &Status, is_served: bool) -> Value {
    let shard = |shard: &ShardStatus| {
        let mut fields = Row::from(shard).to_json();
        if status.offline_node.as_ref().is_some_and(|node| node.lacks_shard(shard.id)) {
            (fields["keys"], fields["bytes"]) = (Value::Null, Value::Null);
        }
        if is_served {
            let (rates, hot) = (shard.rates, |key| json!({"partition_key": name(key), "share": key.share}));
            fields["rates"] = json!({"reads": rates.reads, "writes": rates.writes, "scans": rates.spanning});
            fields["hot_keys"] = shard.hot_keys.iter().map(hot).collect();
        }
        if let Some(cleanup) = shard.cleanup {
            fields["cleanup"] = json!({"progress": cleanup.fraction(), "left_bytes": cleanup.left_bytes});
        }
        if let Some(restraint) = &shard.restraint {
            fields["restraint"] = explain(restraint).into();
        }
        if let Some(Placement { leader, term, replicas, .. }) = &shard.placement {
            let nodes = |votes| {
                replicas.iter().filter(move |replica| replica.is_voter == votes).map(|replica| replica.node)
            };
            (fields["leader"], fields["term"]) = (json!(leader), json!(term));
            (fields["replicas"], fields["joining"]) = (nodes(true).collect(), nodes(false).collect());
            let stopped = replicas.iter().filter(|replica| replica.is_stopped);
            fields["stopped"] = stopped.map(|replica| replica.node).collect();
            fields["lag"] = replicas.iter().map(|replica| (replica.node.to_string(), replica.lag)).collect();
        }
        fields
    };
    let job = |job: &JobStatus| {
        let (progress, ids) =
            (job.progress, |parts: &[Part]| parts.iter().map(|part| part.id).collect::<Vec<_>>());
        let mut fields = json!({
            "id": job.id, "kind": job.kind().to_string(), "phase": progress.phase.to_string(),
            "progress": progress.fraction(), "paused": progress.paused,
            "parents": ids(&job.parents), "children": ids(&job.children),
        });
        if !status.nodes.is_empty() {
            fields["replicas"] =
                job.replicas.iter().map(|(node, phase)| (node.to_string(), phase.to_string())).collect();
        }
        fields
    };
    let holder = |(holder, bytes): &(LogHolder, u64)| match holder {
        LogHolder::Job(id) => json!({"job": id, "bytes": bytes}),
        LogHolder::Pin(name) => json!({"pin": name, "bytes": bytes}),
        LogHolder::LapsedPin(name) => json!({"pin": name, "bytes": bytes, "lapsed": true}),
    };
    let mut fields = json!({
        "shards": status.shards.iter().map(shard).collect::<Value>(),
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
        "log": {"bytes": status.log_bytes, "holders": status.log_holders.iter().map(holder).collect::<Value>()},
    });
    if let Some(node) = &status.offline_node {
        fields["offline_node"] = offline_node_to_json(node.id, &node.missing_shards);
    }
    if !status.nodes.is_empty() {
        let node = |NodeStatus { id, address, is_live, is_coordinator, faults, .. }: &NodeStatus| json!({"id": id, "address": address, "live": is_live, "coordinator": is_coordinator, "faults": faults});
        fields["nodes"] = status.nodes.iter().map(node).collect();
        fields["handoffs"] = status.distribution.as_ref().map(placement::handoffs_to_json).into();
    }
    fields
}
