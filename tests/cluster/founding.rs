//! From one store to a cluster, and from a cluster's backup to another.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use shardsplit::{Condition, ErrorKind, Failpoint, Split, Store};

use super::in_process::{Member, three};
use crate::support::replay::events_after;
use crate::support::{Traps, builder, eventually, key, kind, load, open, records, temp_dir};

#[test]
fn a_store_founds_a_cluster_while_it_takes_writes_and_its_cursors_stay_good() {
    let dir = temp_dir();
    let store = open(dir.path().join("first"));
    load(&store, 1000);
    store.split(Split::of(0).strategy(shardsplit::Strategy::Link)).unwrap();
    let (cursor, first, is_done) =
        (store.cursor().unwrap(), Member::first(store.clone()), AtomicBool::new(false));
    let (written, others) = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write =
                |number: &usize| _ = store.put_if(format!("live/{number}"), "", Condition::Absent).unwrap();
            (0..).take_while(|_| !is_done.load(Relaxed)).inspect(write).count()
        });
        let others = first.grow(dir.path(), 2);
        is_done.store(true, Relaxed);
        (writer.join().unwrap(), others)
    });
    assert_eq!(events_after(&store, &cursor).len(), written);
    let (verification, later) = (store.verify().unwrap(), store.cursor().unwrap());
    assert_eq!(
        (verification.digest.records, verification.compared_nodes),
        (1000 + written as u64, vec![1, 2, 3])
    );

    drop(first);
    assert_eq!(kind(store.get(key(0))), ErrorKind::Unavailable);
    others[0].store.put("after", "the founder has left").unwrap();
    assert_eq!(records(&others[1].store).len(), 1001 + written);
    assert_eq!(events_after(&others[1].store, &later).len(), 1);
}

#[test]
fn a_store_that_has_its_whole_log_passes_its_feed_on() {
    let dir = temp_dir();
    let first = Member::first(builder(dir.path().join("first")).initial_shards(2).open().unwrap());
    let cursor = first.store.cursor().unwrap();
    load(&first.store, 100);
    assert_eq!(events_after(&first.grow(dir.path(), 1)[0].store, &cursor).len(), 100);
}

#[test]
fn a_founding_that_fails_leaves_the_store_as_it_was() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(dir.path().join("first"));
    let version = store.put("before", "").unwrap();
    let (first, copy, killed) = (Member::first(store), dir.path().join("first"), dir.path().join("killed"));
    traps.run_at(Failpoint::LogsEnrolled, move || {
        crate::support::copy_as_if_killed(copy, killed);
        Err(std::io::Error::other("a planned fault"))
    });
    // The newcomer tries again.
    let second = first.grow(dir.path(), 1);
    assert_eq!(records(&second[0].store).len(), 1);
    assert_eq!(open(dir.path().join("killed")).put("after", "").unwrap(), version + 1);
}

#[test]
fn a_backup_of_a_cluster_founds_a_new_one() {
    let dir = temp_dir();
    let old = three(dir.path());
    load(&old[0].store, 500);
    old[1].store.split(0).unwrap();
    let cursor = old[0].store.cursor().unwrap();
    old[0].store.put("acknowledged", "just before").unwrap();
    old[2].store.backup(dir.path().join("backup")).unwrap();
    let expected = records(&old[0].store);

    let first =
        Member::first(builder(dir.path().join("restored")).restore(dir.path().join("backup")).unwrap());
    first.store.put("alone", "").unwrap();
    let others = first.grow(dir.path(), 2);
    assert_eq!(events_after(&first.store, &cursor).len(), 2);
    others[0].store.delete("alone").unwrap();
    others[0].store.merge([1, 2]).unwrap();
    assert_eq!(records(&others[1].store), expected);
    assert_eq!(others[1].store.verify().unwrap().compared_nodes, [1, 2, 3]);
}

#[test]
fn the_last_node_of_a_lost_cluster_serves_nothing_and_can_be_backed_up() {
    let dir = temp_dir();
    let mut members = three(dir.path());
    load(&members[0].store, 100);
    let last = members.remove(2);
    eventually("it has them", || records(&last.store).len() == 100);
    let path = last.store.dir().to_owned();
    drop((last, members));

    let store = open(&path);
    assert_eq!(
        [kind(store.get("a")), kind(store.put("a", "")), kind(store.split(0))],
        [ErrorKind::Unavailable; 3]
    );
    store.backup(dir.path().join("backup")).unwrap();
    drop(store);
    assert_eq!(kind(Store::builder(dir.path().join("refused")).restore(&path)), ErrorKind::Refused);
    assert_eq!(records(&open(dir.path().join("backup"))).len(), 100);
}
