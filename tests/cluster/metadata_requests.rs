//! A change to the cluster's metadata is made once, however often its request is sent.

use std::thread;

use shardsplit::{Failpoint, NodeState, Policy};

use super::local_cluster::LocalCluster;
use crate::support::eventually;

fn create_policy(split_gibibytes: u64) -> Policy {
    Policy { split_bytes: Some(split_gibibytes << 30), ..Policy::default() }
}

#[test]
fn resent_request_does_not_undo_a_later_change() {
    let cluster = LocalCluster::start(3, 3);
    cluster.get_store(1).set_policy(create_policy(1)).unwrap();
    let coordinator = cluster.find_coordinator(1);
    let (sender, third_node) = (coordinator % 3 + 1, (coordinator + 1) % 3 + 1);
    thread::scope(|scope| {
        // The sender is disconnected after its request has committed, and before the response.
        let stop = cluster.get_traps(coordinator).stop_at(Failpoint::CatalogStaged);
        let request = scope.spawn(|| cluster.get_store(sender).set_policy(create_policy(2)));
        let stop = stop.reached();
        let disconnection = cluster.get_traps(sender).fail_repeatedly_at(Failpoint::PeerContacted);
        drop(stop);
        let store = cluster.get_store(third_node);
        eventually("the first change is visible", || store.policy().unwrap() == create_policy(2));
        store.set_policy(create_policy(3)).unwrap();
        drop(disconnection);
        request.join().unwrap().unwrap();
    });
    assert_eq!(cluster.get_store(coordinator).policy().unwrap(), create_policy(3));
}

/// The fields of `shardsplit.v1.Relocation` that a drain uses.
#[derive(Clone, prost::Message)]
struct DrainRequest {
    #[prost(uint64, tag = "2")]
    node: u64,
    #[prost(fixed64, tag = "6")]
    nonce: u64,
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_copy_of_a_drain_does_not_undo_a_later_undrain() {
    let cluster = LocalCluster::start(2, 1);
    let send_drain =
        async |node| cluster.call_admin(node, "Relocate", DrainRequest { node: 2, nonce: 7 }).await.unwrap();
    let get_state = || cluster.get_store(1).distribution().unwrap().nodes[1].state();
    send_drain(1).await;
    assert_ne!(get_state(), NodeState::Active);
    cluster.get_store(1).undrain(2).unwrap();
    send_drain(2).await;
    assert_eq!(get_state(), NodeState::Active);
}
