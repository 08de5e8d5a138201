//! A cluster finds its nodes by identity after their addresses have changed.

use super::processes::{ALL, Cluster};

fn assert_recovered(cluster: &Cluster) {
    assert_eq!(cluster.run(cluster.client.get("before")).unwrap(), b"value");
    cluster.run(cluster.client.put("after", ""));
    assert_eq!(cluster.verify(), 2);
    let nodes: Vec<_> = cluster.status().nodes.into_iter().map(|node| (node.id, node.address)).collect();
    assert_eq!(nodes, ALL.map(|index| (index as u64 + 1, cluster.address(index).to_owned())));
}

fn start_cluster() -> Cluster {
    let cluster = Cluster::start();
    cluster.run(cluster.client.put("before", "value"));
    cluster
}

#[test]
fn cluster_recovers_after_all_addresses_change() {
    let mut cluster = start_cluster();
    cluster.restart_at_new_addresses(&ALL);
    assert_recovered(&cluster);
}

#[test]
fn nodes_find_each_other_through_a_common_seed() {
    let mut cluster = start_cluster();
    cluster.assign_new_addresses(&ALL);
    for index in [1, 2] {
        cluster.restart_with_join(index, cluster.address(0).into());
    }
    cluster.restart(0);
    cluster.reconnect();
    assert_recovered(&cluster);

    // The other two have each other's addresses too.
    cluster.kill(0);
    cluster.run(cluster.client.put("after", ""));
}

#[test]
fn nodes_that_swap_addresses_need_no_seed() {
    let mut cluster = start_cluster();
    let addresses = ALL.map(|index| cluster.address(index).to_owned());
    ALL.into_iter().for_each(|index| cluster.kill(index));
    for index in ALL {
        cluster.setup(index).address.clone_from(&addresses[(index + 1) % 3]);
        cluster.restart(index);
    }
    assert_recovered(&cluster);
}
