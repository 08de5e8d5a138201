//! A replica that has failed is reported, is not counted, and is restarted or replaced.

use std::fs;

use shardsplit::{Failpoint, Policy, ShardStatus, Split, Write};

use super::load::fill;
use super::local_cluster::LocalCluster;
use super::node::Order;
use super::processes::Cluster;
use crate::support::volume::{self, Volume};
use crate::support::{eventually, key, load};

#[test]
fn replica_stopped_by_a_full_disk_is_reported_and_resumes() {
    let Some(disk) = Volume::new(160) else { return };
    let mut cluster = LocalCluster::start(2, 3);
    cluster.add_node_in(&disk.root().join("store"));
    let store = cluster.get_store(1);
    load(store, 5000);
    volume::fill(&disk.root());
    // Puts are refused by now, but deletes are logged too.
    let mut deleted_count = 0;
    eventually("the replica has stopped", || {
        store.write((deleted_count..deleted_count + 50).map(|number| Write::delete(key(number)))).unwrap();
        deleted_count += 50;
        cluster.get_faults(1, 3).contains("shard 0")
    });
    store.delete(key(4999)).unwrap();
    assert_eq!(cluster.get_store(3).get(key(4999)), Ok(None));
    assert_eq!(store.distribution().unwrap().under_replicated, [0]);
    let policy = Policy { split_bytes: Some(1 << 40), ..Policy::default() };
    store.set_policy(policy).unwrap();
    eventually("its metadata has stopped too", || cluster.get_faults(1, 3).contains("metadata"));

    volume::free(&disk.root());
    eventually("it has resumed", || cluster.get_faults(1, 3).is_empty());
    assert_eq!(cluster.get_store(3).policy().unwrap(), policy);
    assert_eq!(store.verify().unwrap().compared_nodes, [1, 2, 3]);
    cluster.stop_node(1);
    cluster.get_store(3).put("needs node 3", "").unwrap();
}

#[test]
fn node_without_descriptors_for_the_children_is_reported_and_replaced() {
    let mut cluster = Cluster::start_with(|setup| setup.rebalances = true);
    let record_count = fill(&cluster);
    let index = (cluster.leader_of(0) + 1) % 3;
    cluster.order(index, Order::LimitDescriptors(30));
    let children = cluster.run(cluster.client.split(Split::of(0).parts(4))).children;
    eventually("the children are under-replicated", || cluster.distribution().under_replicated.len() == 4);
    eventually("its status names the cause", || {
        let status = cluster.status();
        let is_stopped = |shard: &ShardStatus| shard.placement.as_ref().unwrap().replicas[index].is_stopped;
        status.nodes[index].faults.concat().contains("ulimit -n") && status.shards.iter().all(is_stopped)
    });
    cluster.assert_query(index, &format!("{} shards, {record_count} records", children.len()));

    cluster.add();
    eventually("its replicas are replaced", || {
        let distribution = cluster.distribution();
        distribution.handoffs.is_empty() && distribution.nodes[index].shards == 0
    });
    eventually("all run", || cluster.distribution().under_replicated.is_empty());
    cluster.kill((index + 1) % 3);
    fill(&cluster);
}

#[test]
fn replica_resumes_after_a_flush_that_failed_for_another_reason_than_space() {
    let cluster = LocalCluster::start(3, 3);
    let store = cluster.get_store(1);
    load(store, 100);
    store.put("unflushed", "").unwrap();
    cluster.get_store(3).get("unflushed").unwrap().unwrap();
    let databases = cluster.get_store(3).dir().join("shards");
    let moved_databases = databases.with_extension("moved");
    fs::rename(&databases, &moved_databases).unwrap();
    // A flush then fails with `ENOTDIR`.
    fs::write(&databases, "").unwrap();
    store.compact().unwrap_err();
    store.put("after the failure", "").unwrap();
    eventually("the replica has stopped", || cluster.get_faults(1, 3).contains("shard 0"));

    fs::remove_file(&databases).unwrap();
    fs::rename(&moved_databases, &databases).unwrap();
    eventually("it has resumed", || cluster.get_faults(1, 3).is_empty());
    let verification = store.verify().unwrap();
    assert_eq!((verification.compared_nodes, verification.digest.records), (vec![1, 2, 3], 102));
}

#[test]
fn write_is_committed_after_the_sequencer_panics() {
    let cluster = LocalCluster::start(2, 1);
    cluster.get_traps(1).run_at(Failpoint::WritesTaken, || panic!("a planned panic"));
    cluster.get_store(1).put("key", "value").unwrap();
    assert_eq!(cluster.get_store(2).get("key").unwrap().unwrap(), b"value");
}

#[test]
fn reconciler_panic_is_reported_and_the_reconciler_restarts() {
    let cluster = LocalCluster::start(3, 3);
    cluster.get_traps(3).run_at(Failpoint::ReconcileStarted, || panic!("a planned panic"));
    eventually("the panic is reported", || cluster.get_faults(1, 3).contains("a planned panic"));
    cluster.get_store(3).split(0).unwrap();
    eventually("the fault has cleared", || cluster.get_faults(1, 3).is_empty());
}

#[test]
fn shard_with_a_stopped_node_is_under_replicated() {
    let mut cluster = LocalCluster::start(3, 3);
    cluster.stop_node(3);
    eventually("it is not counted", || cluster.get_store(1).distribution().unwrap().under_replicated == [0]);
}
