//! The process lives on while the kernel fails its calls. It gives right answers or errors, and
//! nothing that it acknowledged is lost.

use shardsplit::Failpoint::{self, *};

use super::campaign::Series;
use super::victim::Fault;
use crate::support::steering::Jobs;

const POINTS: &[Failpoint] = &[
    WriteLogged,
    CatalogStaged,
    ChunkWritten,
    ChildrenFlushed,
    Drained,
    FenceLogged,
    HandedOver,
    BackupFilled,
    ChildLinked,
    TableRewritten,
];

fn suffer(fault: Fault) {
    let soaking = crate::support::setting("SEEDS").is_some();
    Series {
        fault,
        buffered: false,
        jobs: Jobs::Any,
        points: if soaking { Failpoint::ALL } else { POINTS },
        random_moments: 0,
    }
    .run();
}

#[test]
fn writes() {
    suffer(Fault::FailingWrites);
}

#[test]
fn syncs() {
    suffer(Fault::FailingSyncs);
}

#[test]
fn renames_and_removals() {
    suffer(Fault::FailingRenamesAndRemovals);
}

#[test]
fn opens_for_want_of_descriptors() {
    suffer(Fault::NoDescriptors);
}

#[test]
fn allocations_on_a_full_disk() {
    suffer(Fault::FullDisk);
}
