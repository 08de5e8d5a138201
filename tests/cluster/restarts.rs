//! Nodes that stop, lose their disks, or lose touch, outside any job.

use std::time::Duration;

use super::load::{Load, fill};
use super::node::Order;
use super::processes::{ALL, Cluster};
use crate::support::serving::{Oxia, oxia};

#[test]
fn a_rolling_restart_under_load_gives_no_error() {
    let mut cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.run(cluster.client.reshard(3));
    for place in ALL {
        cluster.quit(place);
        load.await_progress();
        cluster.restart(place);
        cluster.settle();
    }
    load.finish(&cluster);
}

#[test]
fn a_node_with_a_new_disk_takes_the_old_ones_place_under_a_new_id() {
    let mut cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.run(cluster.client.split(0));
    cluster.replace(0);
    load.finish(&cluster);
    assert_eq!(cluster.status().nodes.iter().map(|node| node.id).collect::<Vec<_>>(), [2, 3, 4]);

    // It counts towards every quorum.
    cluster.kill(1);
    cluster.run(cluster.client.merge([1, 2]));
}

#[test]
fn a_leader_that_is_cut_off_gives_no_stale_answer() {
    let cluster = Cluster::start();
    cluster.run(cluster.client.put("key", "old"));
    let leader = cluster.leader_of(0);
    let mut pinned = cluster.runtime.block_on(Oxia::at(cluster.address(leader)));
    cluster.order(leader, Order::CutOff);
    cluster.run(cluster.client.put("key", "new"));

    let get = oxia::GetRequest { key: "key".into(), include_value: true, ..Default::default() };
    let read = cluster
        .runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(1), pinned.read(0, vec![get])).await });
    assert!(!matches!(read, Ok(Ok(_))), "{read:?}");
    cluster.order(leader, Order::Relent);
    assert_eq!(cluster.verify(), 1);
    assert_eq!(cluster.run(cluster.client.get_record("key")).unwrap().modifications, 1);
}
