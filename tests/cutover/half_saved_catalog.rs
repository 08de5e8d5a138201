use shardsplit::{Failpoint, Split};

use crate::support::steering::finish_jobs;
use crate::support::*;

/// The file then lists more progress than the process believes in, and the process wipes the rest.
#[test]
fn progress_that_was_reported_as_not_saved_is_not_trusted_after_a_crash() {
    let (dir, crashed) = (temp_dir(), temp_dir());
    let (store, traps) =
        Traps::open_with(builder(&dir).tuning(shardsplit::Tuning { record_interval: PATIENCE, ..tiny() }));
    load(&store, 5000);
    let job = traps.pause_split_at(&store, Split::of(0), Failpoint::ChunkIngested);

    let stop = traps.stop_at(Failpoint::ChunkIngested);
    store.resume(&job).unwrap();
    let stop = stop.reached();
    let later = traps.clone();
    traps.run_at(Failpoint::ChildrenFlushed, move || {
        later.fail_at(Failpoint::CatalogRenamed);
        Ok(())
    });
    job.set_max_rate(Some(1));
    drop(stop);
    store.pause(&job).unwrap();

    let stop = traps.stop_at(Failpoint::GapsWiped);
    store.resume(&job).unwrap();
    let _stop = stop.reached();
    copy_as_if_killed(&dir, &crashed);

    let store = open(&crashed);
    finish_jobs(&store);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![1, 2], 5000));
}
