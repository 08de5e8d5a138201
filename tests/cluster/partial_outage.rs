//! A shard or a replica that cannot serve does not hold up requests that do not need it.

use futures_util::TryStreamExt;
use shardsplit::{AsyncStore, Failpoint, Move};

use super::local_cluster::LocalCluster;
use crate::support::{eventually, left, load, right};

#[tokio::test(flavor = "multi_thread")]
async fn healthy_shard_is_scanned_and_split_while_another_has_no_quorum() {
    let mut cluster = LocalCluster::start(4, 2);
    cluster.get_store(1).put(right("key"), "value").unwrap();
    cluster.get_store(1).split(0).unwrap();
    cluster.get_store(1).move_shard(Move::of(1, 2, 4)).unwrap();
    cluster.stop_node(4);
    let store = cluster.get_store(1);
    assert_eq!(store.scan_shard(2, ..).map(Result::unwrap).count(), 1);
    store.split(2).unwrap();

    // The shard without a quorum has hash 0, to whose leader a client sends admin calls.
    let client = AsyncStore::connect(cluster.get_address(3)).await.unwrap();
    let merged_shard = client.merge([3, 4]).await.unwrap().children[0].id;
    assert_eq!(client.scan_shard(merged_shard, ..).try_collect::<Vec<_>>().await.unwrap().len(), 1);
}

#[test]
fn held_merge_source_is_read_while_the_coordinator_is_stuck() {
    let cluster = LocalCluster::start(3, 3);
    cluster.get_store(1).put(left("key"), "value").unwrap();
    cluster.get_store(1).split(0).unwrap();
    let stops = [1, 2, 3].map(|node| cluster.get_traps(node).stop_at(Failpoint::SourcesHeld));
    let merge = cluster.get_store(1).start_merge([1, 2]).unwrap();
    eventually("shard 1 is held", || stops.iter().any(|stop| stop.is_reached()));
    for node in 1..=3 {
        assert_eq!(cluster.get_store(node).get(left("key")).unwrap().unwrap(), b"value");
    }
    drop(stops);
    merge.wait().unwrap();
}

#[test]
fn read_goes_to_another_replica_while_the_local_one_is_stuck_at_a_fence() {
    let cluster = LocalCluster::start(3, 3);
    load(cluster.get_store(1), 10);
    cluster.get_store(1).split(0).unwrap();
    let stop = cluster.get_traps(3).stop_at(Failpoint::FenceApplied);
    cluster.get_store(1).start_merge([1, 2]).unwrap();
    let _stop = stop.reached();
    cluster.get_store(1).put("after the fence", "value").unwrap();
    assert_eq!(cluster.get_store(3).get("after the fence").unwrap().unwrap(), b"value");
    assert_eq!(cluster.get_store(3).scan(..).map(Result::unwrap).count(), 11);
}
