use shardsplit::{Failpoint, Split};

use crate::support::*;

#[test]
fn a_split_that_records_its_progress_often_does_not_rewrite_its_tables() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    load(&store, 5000);
    let (ingested, ready) = (traps.stop_at(Failpoint::ChunkIngested), traps.stop_at(Failpoint::Ready));
    let (_, ingested) = (store.start_split(Split::of(0).max_rate(500 << 10)).unwrap(), ingested.reached());
    let large = |table: &std::path::PathBuf| table.metadata().unwrap().len() > 4000;
    let first = tables(dir.path().join("shards/1")).into_iter().find(large).unwrap();
    drop(ingested);
    let _ready = ready.reached();
    assert!(first.exists());
}
