//! Slowing writers that outrun the tail.

use std::time::{Duration, Instant};

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
const REST_RATIO_MAX: f64 = 10_000.0;

/// While the backlog is too long, it keeps the writers between a quarter and three quarters of the
/// tail's speed.
#[derive(Default)]
pub(crate) struct Pressure {
    rest_ratio: f64,
    /// The time, the backlog and the bytes tailed so far, at the last review.
    reviewed: Option<(Instant, u64, u64)>,
    /// Since when writers have been slowed.
    pub since: Option<Instant>,
}

impl Pressure {
    /// The new rest ratio, if it changes.
    pub fn review(
        &mut self,
        now: Instant,
        backlog_bytes: u64,
        tailed_bytes: u64,
        allowed_bytes: u64,
    ) -> Option<f64> {
        let (then, backlog_before, tailed_before) =
            *self.reviewed.get_or_insert((now, backlog_bytes, tailed_bytes));
        if now - then < REVIEW_INTERVAL {
            return None;
        }
        self.reviewed = Some((now, backlog_bytes, tailed_bytes));
        let tailed = tailed_bytes - tailed_before;
        let written = (backlog_bytes + tailed).saturating_sub(backlog_before);
        let rest_ratio = if backlog_bytes <= allowed_bytes || written <= tailed / 4 {
            (self.rest_ratio / 1.5 - 0.1).max(0.0)
        } else if written > tailed / 4 * 3 {
            (self.rest_ratio * 1.5 + 0.1).min(REST_RATIO_MAX)
        } else {
            self.rest_ratio
        };
        self.since = (rest_ratio > 0.0).then(|| self.since.unwrap_or(now));
        (rest_ratio != std::mem::replace(&mut self.rest_ratio, rest_ratio)).then_some(rest_ratio)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writers that add `written` bytes per review when unhindered, against a tail that takes 1,000.
    fn reviews_to_converge(written: f64) -> (u32, f64) {
        let (mut pressure, start) = (Pressure::default(), Instant::now());
        let mut backlog = 20_000.0_f64;
        let reviews = (0..10_000).find(|&review| {
            pressure.review(start + REVIEW_INTERVAL * review, backlog as u64, u64::from(review) * 1000, 0);
            backlog += written / (1.0 + pressure.rest_ratio) - 1000.0;
            backlog <= 0.0
        });
        (reviews.expect("the backlog never ended"), pressure.rest_ratio)
    }

    #[test]
    fn slow_writers_are_left_alone_and_fast_ones_are_slowed_enough() {
        assert_eq!(reviews_to_converge(400.0).1, 0.0);
        for written in [1000.0, 3000.0, 50_000.0] {
            let (reviews, rest_ratio) = reviews_to_converge(written);
            assert!(
                reviews < 2000 && rest_ratio < written / 50.0,
                "{written}: {reviews} reviews at {rest_ratio}"
            );
        }
    }
}
