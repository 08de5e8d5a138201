use shardsplit::Failpoint;

use super::campaign::{LINK_POINTS, MERGE_POINTS, Series};
use super::victim::Fault;
use crate::support::steering::Jobs;

#[test]
fn at_every_failpoint() {
    Series {
        fault: Fault::Kill,
        buffered: false,
        jobs: Jobs::Any,
        points: Failpoint::ALL,
        random_moments: 0,
    }
    .run();
}

#[test]
fn at_random_moments() {
    Series { fault: Fault::Kill, buffered: false, jobs: Jobs::Any, points: &[], random_moments: 14 }.run();
}

#[test]
fn buffered_writes_survive_it_too() {
    let points = &[Failpoint::WriteLogged, Failpoint::FenceLogged, Failpoint::HandedOver];
    Series { fault: Fault::Kill, buffered: true, jobs: Jobs::Any, points, random_moments: 4 }.run();
}

#[test]
fn in_merges() {
    Series {
        fault: Fault::Kill,
        buffered: false,
        jobs: Jobs::Merges,
        points: MERGE_POINTS,
        random_moments: 0,
    }
    .run();
}

#[test]
fn in_links() {
    Series { fault: Fault::Kill, buffered: false, jobs: Jobs::Links, points: LINK_POINTS, random_moments: 0 }
        .run();
}
