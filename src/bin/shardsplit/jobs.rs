//! Running jobs and cleanups in the foreground, `pause`, `resume` and `cancel`.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures_util::TryStreamExt;
use shardsplit::{AsyncJob, AsyncStore, ErrorKind, Handoff, HandoffPhase, JobKind, Report};

use crate::failure::{Failure, Result};
use crate::report::{self, Row, count, progress_bar};
use crate::{Out, placement};

const NO_JOBS: &str = "There are no unfinished jobs.";
const REFRESH_INTERVAL: Duration = Duration::from_millis(50);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub async fn resume(store: &AsyncStore, max_rate: Option<u64>, out: &mut Out) -> Result {
    let jobs = store.jobs().await?;
    if jobs.is_empty() {
        writeln!(out, "{NO_JOBS}")?;
    }
    catch_interrupts()?;
    for handoff in placement::handoffs(store).await?.iter().filter(|_| max_rate.is_some()) {
        store.set_handoff_rate(handoff.id, max_rate).await?;
    }
    // What is running on a server keeps its limit, unless another is given.
    for job in &jobs {
        if max_rate.is_some() || job.progress().await?.paused {
            job.set_max_rate(max_rate).await?;
        }
        store.resume(job).await?;
    }
    let was_paused = store.cleanup().hindrance().await?.is_some_and(|why| why.kind() == ErrorKind::Cancelled);
    if store.embedded().is_none() {
        store.cleanup().resume().await?;
    }
    for job in &jobs {
        finish(store, job, out).await?;
    }
    if max_rate.is_some() || was_paused {
        store.cleanup().set_max_rate(max_rate).await?;
    }
    clean_up(store, out).await?;
    settle(store, max_rate, out).await
}

/// Runs the jobs that the store's policy calls for. A server does that by itself.
pub async fn settle(store: &AsyncStore, max_rate: Option<u64>, out: &mut Out) -> Result {
    if store.embedded().is_none() || !store.policy().await?.is_on() {
        return Ok(());
    }
    loop {
        let job = store.apply_policy().await?;
        if let Some(job) = &job {
            job.set_max_rate(max_rate).await?;
            summarize(job, &follow(store, job).await?, out)?;
        }
        store.cleanup().set_max_rate(max_rate).await?;
        // What a cleanup frees may let a refused job start.
        let cleans = store.cleanup().progress().await?.is_some();
        clean_up(store, out).await?;
        if job.is_none() && !cleans {
            return Ok(());
        }
    }
}

pub async fn cancel(store: &AsyncStore, out: &mut Out) -> Result {
    let handoffs = placement::handoffs(store).await?;
    for Handoff { id, .. } in &handoffs {
        match store.cancel_handoff(*id).await {
            Err(error) if error.kind() == ErrorKind::Refused && has_committed(store, *id).await? => {
                writeln!(out, "Handoff {id} has committed, and goes on.")?
            }
            cancelled => cancelled.map(|()| writeln!(out, "Cancelled handoff {id}."))??,
        }
    }
    let jobs = store.jobs().await?;
    if jobs.is_empty() && handoffs.is_empty() {
        writeln!(out, "{NO_JOBS}")?;
    }
    // The newest first, or each would start when the one before it has gone.
    for job in jobs.iter().rev() {
        store.cancel(job).await?;
        writeln!(out, "Cancelled job {}, and left {} unchanged.", job.id(), report::shards(job.parents()))?;
    }
    Ok(())
}

async fn has_committed(store: &AsyncStore, handoff_id: u64) -> Result<bool> {
    let distribution = store.distribution().await?;
    let is_releasing =
        |handoff: &Handoff| handoff.id == handoff_id && handoff.phase() == HandoffPhase::Releasing;
    Ok(distribution.handoffs.iter().any(is_releasing) || distribution.outcome_of(handoff_id) == Some(Ok(())))
}

pub async fn pause(store: &AsyncStore, out: &mut Out) -> Result {
    let jobs = store.jobs().await?;
    if jobs.is_empty() {
        writeln!(out, "{NO_JOBS}")?;
    }
    for job in jobs.iter().rev() {
        store.pause(job).await?;
        match job.progress().await? {
            progress if progress.paused => {
                writeln!(out, "Paused job {} at {:.0}%.", job.id(), progress.fraction() * 100.0)?
            }
            _ => writeln!(out, "Job {} has ended.", job.id())?,
        }
    }
    if store.cleanup().progress().await?.is_some() {
        store.cleanup().pause().await?;
        writeln!(out, "Paused the cleanup.")?;
    }
    Ok(())
}

/// From now on, Ctrl-C makes [`follow`] pause its job, and [`clean_up`] its cleanup.
pub fn catch_interrupts() -> Result {
    ctrlc::set_handler(|| INTERRUPTED.store(true, Relaxed)).map_err(Failure::fault)
}

pub fn was_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

/// Shows a job's progress until it ends.
pub async fn follow(store: &AsyncStore, job: &AsyncJob) -> Result<Report> {
    let bar = progress_bar(Some(0));
    if was_interrupted() {
        store.pause(job).await?;
    }
    let mut watch = job.watch(REFRESH_INTERVAL);
    while let Some(progress) = watch.try_next().await? {
        if was_interrupted() {
            store.pause(job).await?;
        }
        bar.set_message(progress.phase.to_string());
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.copied_bytes);
    }
    bar.finish_and_clear();
    let (outcome, progress) = (job.wait().await, job.progress().await?);
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Cancelled if was_interrupted() && progress.paused => Failure::interrupted(format_args!(
            "paused job {} at {:.0}%. The store is usable; `resume` finishes that job, and `cancel` undoes it",
            job.id(),
            progress.fraction() * 100.0,
        )),
        _ => error.into(),
    })
}

/// Follows a job, and prints what it made.
pub async fn finish(store: &AsyncStore, job: &AsyncJob, out: &mut Out) -> Result {
    let done = follow(store, job).await?;
    summarize(job, &done, out)?;
    let shards = store.status().await?.shards;
    report::table(
        shards.iter().filter(|shard| done.children.iter().any(|child| child.id == shard.id)).map(Row::from),
        out,
    )
}

pub fn summarize(job: &AsyncJob, done: &Report, out: &mut Out) -> Result {
    let verb = match job.kind() {
        JobKind::Split => "Split",
        JobKind::Merge => "Merged",
        _ => "Resharded",
    };
    let (parents, children) = (report::shards(job.parents()), report::ids(&done.children));
    let (elapsed, pause) = (done.elapsed(), done.pause());
    writeln!(out, "{verb} {parents} into {children} in {elapsed:.2?}, with a write pause of {pause:.2?}.")?;
    if let Some(records) = done.verified_records {
        writeln!(out, "The digests before and after agreed on {}.", count(records, "record"))?;
    }
    show(out);
    Ok(())
}

/// Shows the cleanup's progress until it ends, if there is one.
pub async fn clean_up(store: &AsyncStore, out: &mut Out) -> Result {
    let (cleanup, started) = (store.cleanup(), Instant::now());
    if cleanup.progress().await?.is_none() {
        return Ok(());
    }
    show(out);
    let bar = progress_bar(Some(0)).with_message("clean");
    cleanup.resume().await?;
    let mut watch = cleanup.watch(REFRESH_INTERVAL);
    while let Some(progress) = watch.try_next().await? {
        if was_interrupted() {
            cleanup.pause().await?;
        }
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.total_bytes.saturating_sub(progress.left_bytes));
    }
    bar.finish_and_clear();
    let ended = cleanup.wait().await.map_err(|error| match error.kind() {
        ErrorKind::Cancelled if was_interrupted() => Failure::interrupted(error),
        _ => error.into(),
    });
    if store.embedded().is_some() {
        cleanup.pause().await?;
    }
    ended.map_err(|failure| failure.adding(". The new shards serve; `resume` goes on with their cleanup"))?;
    let bytes = store.status().await?.shards.iter().map(|shard| shard.bytes).sum();
    Ok(writeln!(out, "Cleaned up in {:.2?}; the shards take {}.", started.elapsed(), ByteSize(bytes))?)
}

/// Says why a server's cleanup is not getting on, if it is not.
pub async fn tell_hindrance(store: &AsyncStore, out: &mut Out) -> Result {
    let Some(hindrance) = store.cleanup().hindrance().await? else { return Ok(()) };
    let advice = if hindrance.kind() == ErrorKind::Cancelled { "; run `resume`" } else { "" };
    Ok(writeln!(out, "Not getting on: {hindrance}{advice}.")?)
}

/// Shows what has been printed, before more work. A closed pipe must not end that work.
fn show(out: &mut Out) {
    let _ = out.flush();
}
