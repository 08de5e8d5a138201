//! `split`, `merge`, `reshard` and `config`.

use std::io::Write;

use bytesize::ByteSize;
use humantime::format_duration;
use serde_json::json;
use shardsplit::{AsyncStore, Policy, Strategy};

use crate::failure::{Result, note};
use crate::report::{self, Row, count};
use crate::{Out, args, jobs, placement};

pub async fn split(store: &AsyncStore, args: &args::Split, out: &mut Out) -> Result {
    if args.dry_run {
        return plan_split(store, args, out).await;
    }
    jobs::catch_interrupts()?;
    let job = store.start_split(args.request()).await?;
    jobs::finish(store, &job, out).await?;
    if args.spread && store.status().await?.distribution.is_some() {
        placement::await_spread(store, out).await?;
    }
    match job.strategy() {
        Strategy::Copy => Ok(()),
        Strategy::Link if args.no_cleanup && store.embedded().is_none() => {
            writeln!(out, "The children share files until the server has cleaned them up.")?;
            jobs::tell_hindrance(store, out).await
        }
        Strategy::Link if args.no_cleanup => {
            Ok(writeln!(out, "The children share files until `resume` cleans them up.")?)
        }
        Strategy::Link => jobs::clean_up(store, out).await,
    }
}

async fn plan_split(store: &AsyncStore, args: &args::Split, out: &mut Out) -> Result {
    let plan = store.plan_split(args.request()).await?;
    let rows = plan.children.iter().map(|child| Row {
        id: None,
        hashes: child.hashes,
        records: child.records,
        bytes: child.bytes,
    });
    report::table(rows, out)?;
    if let Some(bytes) = plan.cleanup_bytes {
        writeln!(out, "The cleanup then needs about {}.", ByteSize(bytes))?;
    }
    verdict("split", plan.needed_bytes, plan.free_bytes, out)
}

fn verdict(what: &str, needed_bytes: u64, free_bytes: u64, out: &mut Out) -> Result {
    let verdict = if needed_bytes > free_bytes { ", so it would be refused" } else { "" };
    let (needed, free) = (ByteSize(needed_bytes), ByteSize(free_bytes));
    Ok(writeln!(
        out,
        "The {what} needs {needed} of free space, and there is {free}{verdict}. Nothing was changed."
    )?)
}

pub async fn merge(store: &AsyncStore, args: &args::Merge, out: &mut Out) -> Result {
    jobs::catch_interrupts()?;
    jobs::finish(store, &store.start_merge(args.request()).await?, out).await
}

pub async fn reshard(store: &AsyncStore, args: &args::Reshard, out: &mut Out) -> Result {
    let plan = store.plan_reshard(args.request()).await?;
    let Some(needed_bytes) = plan.steps.iter().map(|step| step.needed_bytes).max() else {
        return Ok(writeln!(out, "The store already has {}.", count(args.shards as u64, "even shard"))?);
    };
    if store.policy().await?.is_on() {
        note("The store has a policy, which may change this layout again; see `config`.");
    }
    if args.dry_run {
        writeln!(out, " STEP  KIND       MIN HASH    MAX HASH  SHARDS  INTO      COPIES       NEEDS")?;
        for (step, number) in plan.steps.iter().zip(1..) {
            let (kind, parents, children) = (step.kind(), step.parents.len(), step.children.len());
            let (min, max) = (step.parents[0].min, step.parents[parents - 1].max);
            let [copies, needs] = [step.bytes, step.needed_bytes].map(|bytes| ByteSize(bytes).to_string());
            writeln!(
                out,
                "{number:>5}  {kind:<7}  {min:>10}  {max:>10}  {parents:>6}  {children:>4}  {copies:>10}  {needs:>10}"
            )?;
        }
        return verdict("largest step", needed_bytes, plan.free_bytes, out);
    }
    store.check_reshard(args.request()).await?;
    jobs::catch_interrupts()?;
    let mut done = 0;
    let run_steps = async {
        while let Some(job) = store.start_reshard_step(args.request()).await? {
            jobs::summarize(&job, &jobs::follow(store, &job).await?, out)?;
            done += 1;
        }
        Result::Ok(())
    };
    run_steps.await.map_err(|failure| {
        failure.adding(format!(". The reshard has done {}; run it again to go on", count(done, "step")))
    })?;
    report::layout(store, out).await
}

pub async fn config(store: &AsyncStore, args: &args::Config, out: &mut Out) -> Result {
    let policy = args.apply(store.policy().await?);
    if policy != store.policy().await? {
        store.set_policy(policy).await?;
    }
    let Policy { split_bytes, split_requests, hold, cooldown, shards_min, shards_max, .. } = policy;
    let merge_bytes = Some(policy.merge_threshold()).filter(|&bytes| bytes > 0);
    if args.json {
        let settings = json!({
            "split_size": split_bytes, "split_rate": split_requests, "merge_size": merge_bytes,
            "hold_seconds": hold.as_secs_f64(), "cooldown_seconds": cooldown.as_secs_f64(),
            "min_shards": shards_min, "max_shards": shards_max,
        });
        return Ok(writeln!(out, "{settings}")?);
    }
    let size = |bytes: Option<u64>| bytes.map(|bytes| ByteSize(bytes).to_string());
    for (name, value) in [
        ("split-size", size(split_bytes)),
        ("split-rate", split_requests.map(|rate| rate.to_string())),
        ("merge-size", size(merge_bytes)),
        ("hold", Some(format_duration(hold).to_string())),
        ("cooldown", Some(format_duration(cooldown).to_string())),
        ("min-shards", Some(shards_min.to_string())),
        ("max-shards", Some(shards_max.to_string())),
    ] {
        writeln!(out, "{name:<10}  {}", value.as_deref().unwrap_or("off"))?;
    }
    if policy.is_on() && store.embedded().is_some() {
        writeln!(
            out,
            "\nThe policy acts while a program has the store open, after `import`, and in `resume`."
        )?;
    }
    Ok(())
}
