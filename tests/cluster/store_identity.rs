//! A client never reads or writes another store, whatever answers at its addresses.

use std::time::Duration;

use shardsplit::{AsyncStore, ErrorKind, Remote, ServerOptions};
use tonic::transport::Endpoint;

use super::in_process::{Member, three};
use super::node::options;
use super::processes::{ALL, Cluster, new_addresses};
use crate::support::serving::oxia::oxia_client_client::OxiaClientClient;
use crate::support::serving::{Oxia, on_any_port, oxia, put, puts, serve};
use crate::support::{key, kind, open, records, temp_dir};

/// Serves a store with one record at `address`, which a node has had.
fn serve_unrelated_store(directory: &std::path::Path, address: &str) -> Member {
    let store = open(directory);
    store.put("unrelated", "").unwrap();
    Member::serve(store, options(address, None))
}

#[test]
fn wiped_first_node_without_join_serves_no_client() {
    let mut cluster = Cluster::start();
    cluster.run(cluster.client.put("existing", "value"));
    cluster.wipe(0);
    cluster.restart(0);

    // These come before the former peers have noticed that the address answers again.
    cluster.runtime.block_on(async {
        let mut anonymous = Oxia::at(cluster.address(0)).await;
        let get = oxia::GetRequest { key: "existing".into(), ..Default::default() };
        let status = anonymous.read(0, vec![get]).await.unwrap_err();
        assert!(status.code() == tonic::Code::Unavailable && status.message().contains("--join"), "{status}");
        anonymous.write(0, puts([put("lost", "")])).await.unwrap_err();
        assert_eq!(kind(AsyncStore::connect(cluster.address(0)).await), ErrorKind::Unavailable);
    });
    for index in 0..10 {
        let client = cluster.run(AsyncStore::connect(cluster.remote()));
        assert_eq!(cluster.run(client.get("existing")).unwrap(), b"value");
        cluster.run(client.put(key(index), ""));
    }

    // The original command line of the second node names the wiped one.
    cluster.kill(1);
    cluster.restart_with_join(1, cluster.address(0).into());
    cluster.replace(0);
    assert_eq!(cluster.verify(), 11);
}

#[tokio::test(flavor = "multi_thread")]
async fn wiped_node_stops_serving_when_its_peers_return() {
    let directory = temp_dir();
    let mut members = three(directory.path());
    let (address, peer_address) = (members[0].address(), members[2].address());
    let peer_store = members.remove(2).store;
    drop(members);
    let _wiped = Member::serve(open(directory.path().join("wiped")), options(&address, None));
    let mut anonymous = Oxia::at(&address).await;
    let (requests, mut responses) = anonymous.write_stream(0).await;
    let mut notifications = anonymous.subscribe(0, None).await.unwrap();

    let _peer = Member::serve(peer_store, options(&peer_address, None));
    while let Ok(batch) = notifications.message().await {
        assert!(batch.is_some(), "the subscription has ended without an error");
    }
    let _ = requests.send(puts([put("lost", "")]));
    responses.message().await.unwrap_err();
    let status = Oxia::at(&address).await.list(0).await.unwrap_err();
    assert!(status.message().contains("--join"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn wiped_first_node_founds_no_second_cluster() {
    let directory = temp_dir();
    let mut members = three(directory.path());
    let address = members.remove(0).address();
    let wiped = Member::serve(open(directory.path().join("wiped")), options(&address, None));
    let error = open(directory.path().join("new")).serve(wiped.options_to_join()).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("--join"), "{error}");
    assert!(wiped.store.status().unwrap().nodes.is_empty());
}

#[test]
fn client_ignores_unrelated_store_at_former_node_address() {
    let (mut cluster, directory) = (Cluster::start(), temp_dir());
    cluster.run(cluster.client.put("existing", "value"));
    let leader = cluster.leader_of(0);
    let other_addresses: Vec<_> =
        ALL.into_iter().filter(|&index| index != leader).map(|index| cluster.address(index)).collect();
    let old_client = cluster.run(AsyncStore::connect(other_addresses.join(",")));
    cluster.kill(leader);
    let unrelated = serve_unrelated_store(directory.path(), cluster.address(leader));

    for index in 0..10 {
        let new_client = cluster.run(AsyncStore::connect(cluster.remote()));
        for client in [&old_client, &new_client] {
            assert_eq!(cluster.run(client.get("existing")).as_deref(), Some(&b"value"[..]));
            cluster.run(client.put(key(index), ""));
        }
    }
    assert_eq!(records(&unrelated.store).len(), 1);
    // It has records of its own, so the cluster's calls do not stop it.
    let own_client = cluster.run(AsyncStore::connect(unrelated.address()));
    assert!(cluster.run(own_client.get("unrelated")).is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn connect_fails_naming_both_stores_of_its_seeds() {
    let directory = temp_dir();
    let first = serve(&open(directory.path().join("first")));
    // A server that refuses the token still shows that it is another store.
    for token in [None, "secret".parse().ok()] {
        let store = open(directory.path().join("second"));
        let second = store.serve(ServerOptions { token, ..on_any_port() }).unwrap();
        let addresses = [&first, &second].map(|server| server.address().to_string());
        let error = AsyncStore::connect(addresses.join(",")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        assert!(addresses.iter().all(|address| error.to_string().contains(address)), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn client_fails_when_another_store_replaces_its_server() {
    let (directory, address) = (temp_dir(), new_addresses()(0));
    let original = serve_unrelated_store(&directory.path().join("original"), &address);
    let client = AsyncStore::connect(Remote::new(&address).patience(Duration::from_secs(5))).await.unwrap();
    let Member { server, store } = original;
    drop(server);

    let replacement = serve_unrelated_store(&directory.path().join("replacement"), &address);
    for error in [client.get("unrelated").await.unwrap_err(), client.put("key", "").await.unwrap_err()] {
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("not store"), "{error}");
    }
    assert_eq!(records(&replacement.store).len(), 1);

    drop(replacement);
    let _original = Member::serve(store, options(&address, None));
    assert!(client.get("unrelated").await.unwrap().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn node_announces_its_own_address_whatever_the_request_authority() {
    let directory = temp_dir();
    let first = Member::first(open(directory.path().join("first")));
    let endpoint = Endpoint::from_shared(format!("http://{}", first.address())).unwrap();
    let channel = endpoint.origin("http://service.invalid:1".parse().unwrap()).connect().await.unwrap();
    let request = oxia::ShardAssignmentsRequest { namespace: "default".into() };
    let mut client = OxiaClientClient::new(channel);
    let get_leader = |assignments: Option<oxia::ShardAssignments>| {
        assignments.unwrap().namespaces["default"].assignments[0].leader.clone()
    };

    // A server that stands alone may be behind a forwarded port.
    let mut early_stream = client.get_shard_assignments(request.clone()).await.unwrap().into_inner();
    assert_eq!(get_leader(early_stream.message().await.unwrap()), "service.invalid:1");

    let second = first.grow(directory.path(), 1).remove(0);
    let mut late_stream = client.get_shard_assignments(request).await.unwrap().into_inner();
    for stream in [&mut late_stream, &mut early_stream] {
        let leader = get_leader(stream.message().await.unwrap());
        assert!([first.address(), second.address()].contains(&leader), "{leader}");
    }
}
