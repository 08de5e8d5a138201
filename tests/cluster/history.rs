//! The retained events of a shard, and of its ancestors, move with its replicas.

use shardsplit::{Cursor, ErrorKind, Failpoint, Move, Retention, Store, Write};

use super::local_cluster::LocalCluster;
use crate::support::replay::{Replica, events_after};
use crate::support::{eventually, key, kind, noise, open, temp_dir};

fn write_records(store: &Store, record_count: usize) {
    store.write((0..record_count).map(|number| Write::put(key(number), ""))).unwrap();
}

#[track_caller]
fn assert_feed_is_complete(store: &Store, saved_cursor: &Cursor, expected_count: usize) {
    for cursor in [saved_cursor, &store.oldest_cursor().unwrap()] {
        let events = events_after(store, cursor);
        assert_eq!(events.len(), expected_count);
        Replica::default().follow(events);
    }
}

#[test]
fn feed_is_complete_after_every_node_is_replaced() {
    let mut cluster = LocalCluster::start(3, 3);
    let cursor = cluster.get_store(1).cursor().unwrap();
    write_records(cluster.get_store(1), 500);
    cluster.get_store(1).split(0).unwrap();
    write_records(cluster.get_store(1), 100);
    for old_node in 1..=3 {
        cluster.add_node();
        cluster.get_store(old_node + 3).drain(old_node).unwrap();
        cluster.stop_node(old_node);
    }
    assert_feed_is_complete(cluster.get_store(4), &cursor, 600);

    // The history is durable, and a backup has it too.
    cluster.stop_node(6);
    cluster.restart_node(6);
    let backup = temp_dir();
    cluster.get_store(6).backup(backup.path()).unwrap();
    assert_feed_is_complete(&open(backup.path()), &cursor, 600);

    // A node that joins the backup lists only the logs that it has.
    let mut restored = LocalCluster::start(0, 1);
    restored.add_node_in(backup.path());
    restored.add_node();
    restored.stop_node(2);
    restored.restart_node(2);
}

#[test]
fn history_from_before_the_cluster_survives_its_first_node() {
    let mut cluster = LocalCluster::start(1, 1);
    let store = cluster.get_store(1).clone();
    let cursor = store.cursor().unwrap();
    write_records(&store, 100);
    // Shards 1 and 2 have no events, and still link shard 0 to its descendants.
    store.split(0).unwrap();
    store.merge([1, 2]).unwrap();
    write_records(&store, 100);
    store.split(3).unwrap();
    drop(store);
    cluster.add_node();
    cluster.get_store(2).drain(1).unwrap();
    cluster.stop_node(1);
    cluster.get_store(2).trim_feed().unwrap();
    assert_feed_is_complete(cluster.get_store(2), &cursor, 200);
}

#[test]
fn handoff_does_not_commit_until_the_target_has_the_history() {
    let cluster = LocalCluster::start(2, 1);
    write_records(cluster.get_store(1), 100);
    cluster.get_store(1).split(0).unwrap();
    let stop = cluster.get_traps(2).stop_at(Failpoint::HistoryReceived);
    let handoff = cluster.get_store(1).start_move(Move::of(1, 1, 2)).unwrap();
    let get_outcome = || cluster.get_store(1).distribution().unwrap().outcome_of(handoff);
    eventually("the target has received a log", || stop.is_reached() || get_outcome().is_some());
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(get_outcome(), None);
    drop(stop);
    eventually("the handoff has committed", || get_outcome() == Some(Ok(())));
}

#[test]
fn backup_waits_for_the_history_that_its_replica_has_skipped() {
    let mut cluster = LocalCluster::start(3, 3);
    let cursor = cluster.get_store(1).cursor().unwrap();
    cluster.stop_node(3);
    write_records(cluster.get_store(1), 100);
    cluster.get_store(1).split(0).unwrap();
    let mut failure = None;
    cluster
        .restart_node_with(3, |traps| failure = Some(traps.fail_repeatedly_at(Failpoint::HistoryReceived)));
    let store = cluster.get_store(3);
    eventually("it has both shards", || store.local_shards().unwrap().len() == 2);
    let backup = temp_dir();
    assert_eq!(kind(store.backup(backup.path())), ErrorKind::Io);
    drop(failure);
    store.backup(backup.path()).unwrap();
    assert_feed_is_complete(&open(backup.path()), &cursor, 100);
}

#[test]
fn failed_catalog_save_leaves_no_copied_log_behind() {
    let mut cluster = LocalCluster::start(2, 1);
    write_records(cluster.get_store(1), 100);
    cluster.get_store(1).split(0).unwrap();
    let traps = cluster.get_traps(2).clone();
    cluster.get_traps(2).run_at(Failpoint::HistoryReceived, move || {
        traps.fail_at(Failpoint::CatalogStaged);
        Ok(())
    });
    cluster.get_store(1).move_shard(Move::of(1, 1, 2)).unwrap();
    let logs = cluster.get_store(2).dir().join("logs");
    cluster.stop_node(2);
    let log_count = std::fs::read_dir(&logs).unwrap().count();
    // An open removes the directories that the catalog does not list.
    cluster.restart_node(2);
    assert_eq!(std::fs::read_dir(&logs).unwrap().count(), log_count);
}

#[test]
fn copied_history_expires_by_the_segment() {
    let retention = Retention { bytes: 1 << 20, ..Retention::default() };
    let mut cluster = LocalCluster::start_with_retention(2, 1, retention);
    let write_kibibytes = |store: &Store, kibibytes: usize| {
        (0..kibibytes / 20).for_each(|number| _ = store.put(key(number), noise(20 << 10)).unwrap());
    };
    let first_cursor = cluster.get_store(1).cursor().unwrap();
    write_kibibytes(cluster.get_store(1), 600);
    let second_cursor = cluster.get_store(1).cursor().unwrap();
    write_kibibytes(cluster.get_store(1), 200);
    cluster.get_store(1).split(0).unwrap();
    cluster.get_store(2).drain(1).unwrap();
    cluster.stop_node(1);
    write_kibibytes(cluster.get_store(2), 400);
    cluster.get_store(2).trim_feed().unwrap();
    assert_eq!(events_after(cluster.get_store(2), &second_cursor).len(), 30);
    assert_eq!(kind(cluster.get_store(2).feed(&first_cursor)), ErrorKind::Expired);
}

#[test]
fn oldest_cursor_fails_while_only_a_stopped_node_has_all_the_history() {
    let mut cluster = LocalCluster::start(3, 3);
    let cursor = cluster.get_store(1).cursor().unwrap();
    cluster.get_store(1).split(0).unwrap();
    // Nodes 2 and 3 each miss a split, take snapshots, and cannot store the logs that those replace.
    let mut failures = Vec::new();
    for (node, shard) in [(2, 1), (3, 2)] {
        cluster.stop_node(node);
        write_records(cluster.get_store(1), 100);
        cluster.get_store(1).split(shard).unwrap();
        cluster.restart_node_with(node, |traps| {
            failures.push(traps.fail_repeatedly_at(Failpoint::HistoryReceived))
        });
        eventually("it has every shard", || {
            cluster.get_store(node).local_shards().unwrap() == cluster.get_store(1).shards().unwrap()
        });
    }
    cluster.stop_node(1);
    assert_eq!(kind(cluster.get_store(2).oldest_cursor()), ErrorKind::Unavailable);

    drop(failures);
    cluster.restart_node(1);
    eventually("node 1 is live", || cluster.get_store(2).status().unwrap().nodes[0].is_live);
    assert_feed_is_complete(cluster.get_store(2), &cursor, 200);
}
