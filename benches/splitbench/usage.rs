//! What a piece of work costs this process.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub bytes_written: f64,
    pub peak_rss_bytes: f64,
    /// The peak, less what the process held before the work.
    pub extra_rss_bytes: f64,
}

pub fn measure<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Usage)> {
    let cpu_seconds =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).map(|time| time.as_secs_f64());
    let (rss_before, written_before) = (field("status", "VmRSS:")?, field("io", "wchar:")?);
    let (cpu_before, started) = (cpu_seconds()?, Instant::now());
    let result = work()?;
    let (seconds, peak_kib) = (started.elapsed().as_secs_f64(), field("status", "VmHWM:")?);
    let usage = Usage {
        seconds,
        cpu_seconds: cpu_seconds()? - cpu_before,
        bytes_written: field("io", "wchar:")? - written_before,
        peak_rss_bytes: peak_kib * 1024.0,
        extra_rss_bytes: (peak_kib - rss_before) * 1024.0,
    };
    Ok((result, usage))
}

fn field(file: &str, name: &str) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/self/{file}"))?;
    let number =
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    number.with_context(|| format!("/proc/self/{file} has no {name}"))
}
