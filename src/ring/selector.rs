//! Choosing a node's ring from how full it is.
//!
//! Four things keep it from flapping. It acts on smoothed figures. The depth must pass a ring's edge
//! by a margin. It dwells after each shift. And it moves in only if what it would gain fits now.

use std::time::Duration;

use super::slice::RING_MAX;

/// When a node on a ring halves or doubles its slice. Each threshold is a share of its capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SelectorOptions {
    /// Between two samples, and before a failed handoff is tried again. The default is 1 minute.
    pub tick: Duration,
    /// The weight of each new sample. The default is 0.2.
    pub alpha: f64,
    /// How near to the next ring the depth must be, up to 0.5. The default is 0.25.
    pub reach: f64,
    /// How long a node stays after a handoff. The default is 10 minutes.
    pub dwell: Duration,
    /// Below this it may move in. The default is 0.40.
    pub move_in: f64,
    /// It takes no range that would fill it past this. The default is 0.80.
    pub max_projected: f64,
    /// Above this it may move out. The default is 0.85.
    pub move_out: f64,
    /// From this on it moves out, whatever its depth. The default is 0.95.
    pub urgent: f64,
}

impl Default for SelectorOptions {
    fn default() -> Self {
        Self {
            tick: Duration::from_mins(1),
            alpha: 0.2,
            reach: 0.25,
            dwell: Duration::from_mins(10),
            move_in: 0.40,
            max_projected: 0.80,
            move_out: 0.85,
            urgent: 0.95,
        }
    }
}

impl SelectorOptions {
    /// Whether a node of this `capacity` may come to hold so many `bytes`.
    pub(super) fn fits(&self, bytes: u64, capacity: u64) -> bool {
        bytes as f64 / capacity as f64 <= self.max_projected
    }
}

/// One node at one tick. The sizes are bytes.
#[derive(Clone, Copy)]
pub struct Sample {
    pub ring: u32,
    pub capacity: u64,
    pub used: u64,
    /// Of all shards, each counted once.
    pub total: u64,
    /// Of the range that moving in would add.
    pub gain: u64,
    pub is_shifting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Stay,
    Out,
    In,
}

pub struct Selector {
    /// The smoothed room of the node, and the smoothed total.
    averages: Option<(f64, f64)>,
    dwell_began: Duration,
}

impl Selector {
    /// It is made anew at the end of each shift.
    pub fn new(now: Duration) -> Self {
        Self { averages: None, dwell_began: now }
    }

    pub fn is_dwelling(&self, options: &SelectorOptions, now: Duration) -> bool {
        now - self.dwell_began < options.dwell
    }

    /// The ring whose slice would about fill the node's room. `None` before the first sample.
    pub fn depth(&self) -> Option<f64> {
        let (room, total) = self.averages?;
        Some(if total == 0.0 { 0.0 } else { (total / room).log2().clamp(0.0, RING_MAX.into()) })
    }

    fn fill(&self, capacity: u64) -> Option<f64> {
        self.averages.map(|(room, _)| (capacity as f64 - room) / capacity as f64)
    }

    pub fn decide(&mut self, options: &SelectorOptions, sample: Sample, now: Duration) -> Decision {
        let Sample { ring, capacity, used, total, gain, is_shifting } = sample;
        let (room, total) = (capacity.saturating_sub(used) as f64, total as f64);
        let smooth = |average: f64, latest: f64| average + options.alpha * (latest - average);
        let (mean_room, mean_total) = self.averages.unwrap_or((room, total));
        self.averages = Some((smooth(mean_room, room), smooth(mean_total, total)));
        let (depth, fill) = self.depth().zip(self.fill(capacity)).expect("it has just been sampled");

        // The depth goes by the cluster's total, so alone it could pin a node whose own slice is hot.
        let is_too_deep = depth >= f64::from(ring) + 1.0 - options.reach || fill >= options.urgent;
        let is_too_shallow = depth <= f64::from(ring) - 1.0 + options.reach;
        if is_shifting || self.is_dwelling(options, now) {
            Decision::Stay
        } else if ring < RING_MAX && fill > options.move_out && is_too_deep {
            Decision::Out
        } else if ring > 0 && fill < options.move_in && is_too_shallow && options.fits(used + gain, capacity)
        {
            Decision::In
        } else {
            Decision::Stay
        }
    }
}

#[cfg(test)]
mod tests;
