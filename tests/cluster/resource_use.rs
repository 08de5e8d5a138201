//! Jobs and handoffs use, and check, only the resources that they need.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, thread};

use shardsplit::{ErrorKind, Failpoint, Move, Write};

use super::local_cluster::LocalCluster;
use crate::support::volume::{self, Volume};
use crate::support::{NO_RETENTION, eventually, key, kind, load, noise};

#[test]
fn splitter_thread_sleeps_while_it_waits_for_other_replicas() {
    let cluster = LocalCluster::start(3, 3);
    let stops = [2, 3].map(|node| cluster.get_traps(node).stop_at(Failpoint::HandedOver));
    let (sender, receiver) = crossbeam_channel::bounded(1);
    cluster.get_traps(1).run_at(Failpoint::ChildSettled, move || {
        sender.send(fs::canonicalize("/proc/thread-self")?).map_err(std::io::Error::other)
    });
    let split = cluster.get_store(1).start_split(0).unwrap();
    let status_path = receiver.recv().unwrap().join("stat");
    let sample_is_sleeping = || {
        thread::sleep(Duration::from_millis(3));
        fs::read_to_string(&status_path).unwrap().contains(") S ")
    };
    // Each round of upkeep wakes it for a moment.
    eventually("the splitter thread sleeps", || (0..100).filter(|_| sample_is_sleeping()).count() > 75);
    assert!(split.outcome().is_none());
    drop(stops);
    split.wait().unwrap();
}

#[test]
fn move_under_writes_sends_one_snapshot_though_the_log_is_not_retained() {
    let cluster = LocalCluster::start_with_retention(2, 1, NO_RETENTION);
    let store = cluster.get_store(1);
    store.write((0..20).map(|number| Write::put(key(number), noise(64 << 10)))).unwrap();
    let has_second_snapshot = Arc::new(AtomicBool::new(false));
    let flag = has_second_snapshot.clone();
    cluster.get_traps(2).run_at(Failpoint::SnapshotReceived, || Ok(()));
    cluster.get_traps(2).run_at(Failpoint::SnapshotReceived, move || {
        flag.store(true, SeqCst);
        Ok(())
    });
    let handoff = store.start_move(Move::of(0, 1, 2).max_rate(1 << 20)).unwrap();
    eventually("the move has ended", || {
        store.put("overwritten", noise(4 << 10)).unwrap();
        assert!(!has_second_snapshot.load(SeqCst));
        store.distribution().unwrap().outcome_of(handoff) == Some(Ok(()))
    });
    eventually("no log is retained", || cluster.get_store(2).status().unwrap().log_bytes < 64 << 10);
}

#[test]
fn free_space_is_checked_on_the_nodes_that_hold_the_shard() {
    let Some(disk) = Volume::new(32) else { return };
    let mut cluster = LocalCluster::start(1, 1);
    load(cluster.get_store(1), 1000);
    cluster.add_node_in(&disk.root().join("store"));
    cluster.get_store(1).split(0).unwrap();
    cluster.get_store(1).move_shard(Move::of(2, 1, 2)).unwrap();
    // A split needs about 5 MiB, and this leaves 4.
    volume::fill_to(&disk.root(), 86);
    eventually("node 1 knows that node 2 lacks the space", || {
        cluster.get_store(1).plan_reshard(4).unwrap().free_bytes < 5 << 20
    });
    assert_eq!(kind(cluster.get_store(1).start_split(2)), ErrorKind::Refused);
    cluster.get_store(2).split(1).unwrap();
}
