use shardsplit::rocksdb::DB;
use shardsplit::{ErrorKind, Failpoint, Split};

use crate::support::*;

#[test]
fn a_child_that_differs_from_its_parent_never_serves() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    load(&store, 3000);
    traps.pause_split_at(&store, Split::of(0).verify(true), Failpoint::ChunkIngested);
    store.close().unwrap();

    let child = DB::open_default(dir.path().join("shards/1")).unwrap();
    let (first, _) = child.iterator(shardsplit::rocksdb::IteratorMode::Start).next().unwrap().unwrap();
    child.delete(first).and_then(|()| child.flush()).unwrap();
    drop(child);

    let store = builder(&dir).resume_jobs(false).open().unwrap();
    let job = store.jobs().remove(0);
    job.set_max_rate(None);
    store.resume(&job).unwrap();
    assert_eq!(kind(job.wait()), ErrorKind::Corrupt);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![0], 3000));
}
