//! What a balanced cluster does by itself.

use std::time::Duration;

use shardsplit::{ErrorKind, Failpoint, Move, Write};

use super::load::{Load, fill};
use super::node::Order;
use super::observer::Observer;
use super::processes::Cluster;
use crate::support::{eventually, files, noise};

#[test]
fn a_fourth_node_gets_its_share_and_a_dead_one_is_replaced() {
    let mut cluster = Cluster::start_of(3, |_, setup| setup.rebalances = true);
    let load = Load::start(&cluster, 0, true);
    cluster.run(
        cluster.client.write((0..4000).map(|number| Write::put(format!("bulk/{number}"), noise(1 << 10)))),
    );
    cluster.run(cluster.client.reshard(8));
    cluster.add();
    let observer = Observer::start(&cluster);
    eventually("replicas and leaders are even", || {
        std::thread::sleep(Duration::from_millis(50));
        let status = cluster.status();
        let leads = |node| {
            status
                .shards
                .iter()
                .filter(|shard| shard.placement.as_ref().unwrap().leader == Some(node))
                .count()
        };
        let nodes = &status.distribution.as_ref().unwrap().nodes;
        nodes.len() == 4 && nodes.iter().all(|node| node.shards == 6 && leads(node.id) > 0)
    });
    cluster.kill(0);
    eventually("the others have every shard", || {
        std::thread::sleep(Duration::from_millis(50));
        cluster.distribution().nodes.iter().map(|node| node.shards).eq([0, 8, 8, 8])
    });
    // The metadata has new voters too, or this would leave it one of three.
    cluster.kill(1);
    cluster.run(cluster.client.unpin("none"));
    [0, 1].into_iter().for_each(|place| cluster.restart(place));
    load.finish(&cluster);
    observer.finish();
}

#[test]
fn a_move_whose_gainer_is_killed_goes_on_with_the_tables_that_are_missing() {
    let mut cluster = Cluster::start_of(4, |_, _| {});
    let records = fill(&cluster);
    cluster.run(cluster.client.split(0));
    cluster.stop_at(3, Failpoint::TableReceived);
    let handoff = cluster.run(cluster.client.start_move(Move::of(1, 1, 4)));
    cluster.await_a_stop();
    cluster.kill(3);
    let incoming = format!("{}/incoming", cluster.dir(3));
    let (kept, witness) = (files(&incoming).remove(0), format!("{}.table", cluster.dir(3)));
    std::fs::hard_link(&kept, &witness).unwrap();

    cluster.setup(3).stop_at = Some(format!("{:?}", Failpoint::SnapshotReceived));
    cluster.restart(3);
    cluster.await_a_stop();
    let inode = |path: &std::path::Path| std::os::unix::fs::MetadataExt::ino(&path.metadata().unwrap());
    assert!(
        files(format!("{}/shards", cluster.dir(3)))
            .iter()
            .any(|table| inode(table) == inode(witness.as_ref()))
    );
    cluster.order(3, Order::Relent);
    eventually("it has moved", || cluster.distribution().outcome_of(handoff) == Some(Ok(())));
    assert_eq!((cluster.verify(), files(&incoming)), (records, Vec::new()));
}

#[test]
fn the_old_replica_is_kept_until_a_floor_of_holders_responds() {
    let mut cluster = Cluster::start_of(4, |_, _| {});
    let records = fill(&cluster);
    let databases =
        |cluster: &Cluster| std::fs::read_dir(format!("{}/shards", cluster.dir(2))).unwrap().count();
    cluster.stop_all_at(Failpoint::HandoffCommitted);
    let handoff = cluster.run(cluster.client.start_move(Move::of(0, 3, 4)));
    cluster.await_a_stop();
    assert_eq!(
        cluster.runtime.block_on(cluster.client.cancel_handoff(handoff)).unwrap_err().kind(),
        ErrorKind::Refused
    );
    super::fault_rounds::Strike::Kill.deal(&mut cluster, &[3]);
    eventually("it has given its replica up", || cluster.has_passed(2, Failpoint::ReplicaGivenUp));
    cluster.kill(2);
    cluster.restart(2);
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!((databases(&cluster), cluster.distribution().nodes[2].retired.len()), (2, 1));
    cluster.restart(3);
    assert_eq!((cluster.verify(), databases(&cluster)), (records, 1));
}

#[test]
fn a_node_that_returns_to_a_fence_gives_up_a_merge_whose_child_has_moved_away() {
    let mut cluster = Cluster::start_of(4, |_, _| {});
    let records = fill(&cluster);
    cluster.run(cluster.client.split(0));
    cluster.stop_at(2, Failpoint::ChildCreated);
    cluster.run(cluster.client.merge([1, 2]));
    cluster.kill(2);
    cluster.run(cluster.client.move_shard(Move::of(3, 3, 4)));
    cluster.restart(2);
    cluster.order(2, Order::Dawdle);
    assert_eq!(cluster.verify(), records);
}
