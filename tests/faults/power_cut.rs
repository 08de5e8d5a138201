//! Unlike a kill, this loses the page cache.

use shardsplit::Failpoint;

use super::campaign::{LINK_POINTS, MERGE_POINTS, Series};
use super::victim::Fault;
use crate::support::steering::Jobs;

#[test]
fn synced_writes_survive() {
    Series {
        fault: Fault::PowerCut,
        buffered: false,
        jobs: Jobs::Any,
        points: Failpoint::ALL,
        random_moments: 4,
    }
    .run();
}

#[test]
fn buffered_writes_lose_at_most_a_suffix() {
    use Failpoint::*;
    let points = &[
        ChunkIngested,
        ChildrenFlushed,
        ProgressRecorded,
        FenceLogged,
        FenceSynced,
        HandedOver,
        ChildSettled,
        Retired,
        LogTrimmed,
    ];
    Series { fault: Fault::PowerCut, buffered: true, jobs: Jobs::Any, points, random_moments: 5 }.run();
}

#[test]
fn in_merges() {
    Series {
        fault: Fault::PowerCut,
        buffered: false,
        jobs: Jobs::Merges,
        points: MERGE_POINTS,
        random_moments: 0,
    }
    .run();
}

#[test]
fn in_links() {
    Series {
        fault: Fault::PowerCut,
        buffered: false,
        jobs: Jobs::Links,
        points: LINK_POINTS,
        random_moments: 0,
    }
    .run();
}
