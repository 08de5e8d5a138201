//! The metrics that a store emits through the `metrics` crate. Without a recorder they cost next to nothing.

use std::time::Duration;

use metrics::{gauge, histogram};

use crate::core::Core;
use crate::{Job, Phase, Result};

/// In order.
pub(crate) const PHASES: [Phase; 7] =
    [Phase::Queued, Phase::Copy, Phase::Verify, Phase::Ready, Phase::Fence, Phase::Retire, Phase::Done];

pub(crate) fn commit(took: Duration) {
    histogram!("shardsplit_commit_seconds").record(took);
}

/// A shard took no write for this long. With the cause `fence` it is a job's pause.
pub(crate) fn write_stall(cause: &'static str, took: Duration) {
    histogram!("shardsplit_write_stall_seconds", "cause" => cause).record(took);
}

/// Sets the gauges. Those of a retired shard are no longer set, and it is for the recorder to drop them.
pub(crate) fn sample(core: &Core, jobs: &[Job]) -> Result<()> {
    let (layout, mut stalled) = (core.layout.load_full(), 0);
    gauge!("shardsplit_shards").set(layout.shards()?.len() as f64);
    for shard in &layout.shards {
        let labels = [("shard", shard.origin.id.to_string())];
        gauge!("shardsplit_shard_bytes", &labels).set(shard.db.bytes()? as f64);
        gauge!("shardsplit_shard_requests_per_second", &labels).set(shard.traffic.rates().keyed());
        stalled += u32::from(shard.db.is_stalled()?);
    }
    gauge!("shardsplit_stalled_shards").set(stalled);
    gauge!("shardsplit_retained_log_bytes").set(layout.log_bytes() as f64);

    let progress: Vec<_> = jobs.iter().map(Job::progress).collect();
    for phase in PHASES.into_iter().filter(|phase| *phase != Phase::Done) {
        let running = progress.iter().filter(|job| job.phase == phase && !job.paused);
        gauge!("shardsplit_jobs", "phase" => phase.to_string()).set(running.count() as f64);
    }
    gauge!("shardsplit_jobs", "phase" => "paused")
        .set(progress.iter().filter(|job| job.paused).count() as f64);
    gauge!("shardsplit_tail_lag_bytes").set(progress.iter().map(|job| job.lag_bytes).sum::<u64>() as f64);
    Ok(())
}
