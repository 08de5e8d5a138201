use shardsplit::{ErrorKind, Failpoint};

use crate::support::*;

const BEFORE_THE_FENCE: [Failpoint; 7] = [
    Failpoint::ChildCreated,
    Failpoint::ChunkWritten,
    Failpoint::ChunkIngested,
    Failpoint::ChildrenFlushed,
    Failpoint::ProgressRecorded,
    Failpoint::Ready,
    Failpoint::Drained,
];

#[test]
fn an_error_or_a_panic_before_the_fence_leaves_the_parent_serving() {
    let dir = temp_dir();
    let (store, traps) = Traps::open_with(builder(&dir).feed_retention(NO_RETENTION));
    load(&store, 500);
    for (point, panics) in BEFORE_THE_FENCE.into_iter().flat_map(|point| [(point, false), (point, true)]) {
        if panics {
            traps.run_at(point, || panic!("a planned panic"))
        } else {
            traps.fail_at(point)
        }
        let error = store.split(0).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("planned"), "{error}");
        store.put(format!("{point:?}"), "").unwrap();
        assert_eq!(["shards", "logs"].map(|name| numbered(dir.path().join(name))), [[0], [0]], "{point:?}");
        eventually("no anchor keeps the log", || store.status().unwrap().log_bytes == 0);
    }
    store.split(0).unwrap();
    assert_eq!(records(&store).len(), 500 + BEFORE_THE_FENCE.len());
}

#[test]
fn after_the_fence_the_job_only_goes_forward() {
    for point in [Failpoint::HandedOver, Failpoint::ChildSettled, Failpoint::CatalogStaged] {
        let dir = temp_dir();
        let (store, traps) = Traps::open(&dir);
        load(&store, 500);
        let later = traps.clone();
        traps.run_at(Failpoint::FenceSynced, move || Ok(()).map(|()| later.fail_at(point)));
        let outcome = store.split(0);
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.to_string().contains("past its fence")),
            "{outcome:?}"
        );
        store.put("after", "").unwrap();
        eventually("the job ends unaided", || store.jobs().is_empty());
        store.close().unwrap();
        let store = open(&dir);
        assert_eq!((shard_ids(&store), records(&store).len()), (vec![1, 2], 501));
    }
}
