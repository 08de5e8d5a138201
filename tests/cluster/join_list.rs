//! One `join` list for every node, which names the node itself too.

use std::path::Path;

use shardsplit::{AsyncStore, ErrorKind, Store};

use super::in_process::Member;
use super::node::options;
use super::processes::{ALL, Cluster, new_addresses};
use crate::support::{eventually, kind, open, temp_dir};

fn create_addresses() -> [String; 3] {
    ALL.map(new_addresses())
}

fn start_node(directory: &Path, address: &str, seeds: &[String]) -> Member {
    Member::serve(open(directory.join(address)), options(address, Some(seeds.join(","))))
}

/// Waits until `members` are the nodes of one cluster, and each has a replica.
fn wait_for_one_cluster(members: &[Member]) {
    eventually("every member lists all members", || {
        members.iter().all(|member| member.store.status().unwrap().nodes.len() == members.len())
    });
    members[0].await_voters(members.len());
}

fn assert_not_serving(store: &Store) {
    assert_eq!([kind(store.get("key")), kind(store.put("key", ""))], [ErrorKind::Unavailable; 2]);
}

#[test]
fn empty_nodes_form_one_cluster_in_any_order() {
    for start_order in [[0, 1, 2], [2, 0, 1]] {
        let (directory, addresses) = (temp_dir(), create_addresses());
        let mut members: Vec<Member> = Vec::new();
        for index in start_order {
            members.iter().for_each(|member| assert_not_serving(&member.store));
            let mut seeds = addresses.clone();
            seeds.rotate_left(index);
            members.push(start_node(directory.path(), &addresses[index], &seeds));
        }
        // A client that comes during the founding waits for it.
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let client = runtime.block_on(AsyncStore::connect(addresses.join(","))).unwrap();
        runtime.block_on(client.put("key", "value")).unwrap();
        wait_for_one_cluster(&members);
        assert!(members.iter().all(|member| member.store.get("key").unwrap().is_some()));
    }
}

#[test]
fn overlapping_lists_form_one_cluster() {
    let (directory, [a, b, c]) = (temp_dir(), create_addresses());
    // Each of the first two has the lowest address in its own list.
    let lists = [(&a, vec![&a, &c]), (&b, vec![&b, &c]), (&c, vec![&a, &b, &c])];
    let members = lists.map(|(address, seeds)| {
        start_node(directory.path(), address, &Vec::from_iter(seeds.into_iter().cloned()))
    });
    wait_for_one_cluster(&members);
}

#[test]
fn listed_store_with_records_founds_the_cluster() {
    let (directory, addresses) = (temp_dir(), create_addresses());
    open(directory.path().join(&addresses[2])).put("key", "value").unwrap();
    let members = ALL.map(|index| start_node(directory.path(), &addresses[index], &addresses));
    wait_for_one_cluster(&members);
    assert_eq!(members[0].store.get("key").unwrap().unwrap(), b"value");
}

#[test]
fn list_with_two_stores_is_refused() {
    let (directory, addresses) = (temp_dir(), create_addresses());
    let _servers = [0, 1].map(|index| {
        let store = open(directory.path().join(&addresses[index]));
        store.put("key", "").unwrap();
        Member::serve(store, options(&addresses[index], None))
    });
    let store = open(directory.path().join("new"));
    let join = |seeds: &[String]| store.serve(options(&addresses[2], Some(seeds.join(",")))).unwrap_err();
    let error = join(&addresses);
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    assert!(addresses[..2].iter().all(|address| error.to_string().contains(address)), "{error}");

    // The refusal has left the store usable, and now it has records that joining would discard.
    store.put("key", "").unwrap();
    assert!(join(&addresses[1..]).to_string().contains("has been written to"));
}

#[test]
fn wiped_nodes_wait_for_the_last_node_with_data() {
    let mut cluster = Cluster::start();
    cluster.run(cluster.client.put("key", "value"));
    cluster.kill(2);
    for index in [0, 1] {
        cluster.wipe(index);
    }
    for index in [0, 1] {
        cluster.restart_with_join(index, cluster.list_addresses());
    }
    let error = cluster.runtime.block_on(AsyncStore::connect(cluster.remote())).unwrap_err();
    assert!(error.to_string().contains("has not joined"), "{error}");
}

#[test]
fn wiped_node_that_lists_only_itself_joins_the_cluster_that_calls_it() {
    let mut cluster = Cluster::start();
    cluster.run(cluster.client.put("key", "value"));
    cluster.wipe(0);
    cluster.restart_with_join(0, cluster.address(0).into());
    eventually("the wiped node has a new id", || cluster.status().nodes.iter().any(|node| node.id == 4));
    assert_eq!(cluster.verify(), 1);
}

#[test]
fn wiped_first_node_rejoins_once_its_peers_return() {
    let mut cluster = Cluster::start();
    cluster.run(cluster.client.put("key", "value"));
    ALL.into_iter().for_each(|index| cluster.kill(index));
    cluster.wipe(0);
    ALL.into_iter().for_each(|index| cluster.restart_with_join(index, cluster.list_addresses()));
    eventually("the wiped node has a new id", || cluster.status().nodes.iter().any(|node| node.id == 4));
    assert_eq!(cluster.verify(), 1);
}

#[test]
fn wiped_node_that_lists_only_itself_founds_no_cluster_while_its_peers_are_down() {
    let mut cluster = Cluster::start();
    cluster.run(cluster.client.put("key", "value"));
    ALL.into_iter().for_each(|index| cluster.kill(index));
    cluster.wipe(0);
    cluster.restart_with_join(0, cluster.address(0).into());
    let client = cluster.run(AsyncStore::connect(cluster.address(0)));
    assert!(cluster.run(client.status()).nodes.is_empty());
    [1, 2].into_iter().for_each(|index| cluster.restart_with_join(index, cluster.address(0).into()));
    assert_eq!(cluster.run(cluster.client.get("key")).unwrap(), b"value");
}

#[test]
fn node_starts_though_a_seed_refuses_its_token() {
    let directory = temp_dir();
    let first = Member::first(open(directory.path().join("first")));
    let Member { server, store } = first.grow(directory.path(), 1).remove(0);
    let address = server.address().to_string();
    drop(server);
    let token = Some("another-token".parse().unwrap());
    let unrelated_options = shardsplit::ServerOptions { token, ..options("127.0.0.1:0", None) };
    let unrelated = Member::serve(open(directory.path().join("unrelated")), unrelated_options);
    let member = Member::serve(store, options(&address, Some(unrelated.address())));
    member.store.put("key", "value").unwrap();
}
