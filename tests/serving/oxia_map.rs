//! The shard map of Oxia's clients, which only gets finer while any of them is connected.

use std::time::Duration;

use shardsplit::{Balance, Merge, Server, ServerOptions, Split, Write};
use tonic::{Code, Streaming};

use super::notifications::{Subscriber, get_latest_offset};
use crate::cluster::in_process::Member;
use crate::support::serving::oxia::oxia_admin_client::OxiaAdminClient;
use crate::support::serving::{Oxia, dial, on_any_port, oxia, serve};
use crate::support::{PATIENCE, builder, key, load, open, shard_ids, temp_dir};

const HALF: u32 = u32::MAX / 2;
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

async fn open_assignments(server: &Server) -> Streaming<oxia::ShardAssignments> {
    let request = oxia::ShardAssignmentsRequest::default();
    Oxia::of(server).await.0.get_shard_assignments(request).await.unwrap().into_inner()
}

/// The id and the last hash of each shard in the next message of `assignments`.
async fn receive_map(assignments: &mut Streaming<oxia::ShardAssignments>) -> Vec<(i64, u32)> {
    let message = assignments.message().await.unwrap().unwrap();
    let shards = message.namespaces["default"].assignments.iter();
    shards.map(|shard| (shard.shard, shard.int32_hash_range.unwrap().max_hash_inclusive)).collect()
}

/// The map that a client gets which connects now.
async fn get_map(server: &Server) -> Vec<(i64, u32)> {
    receive_map(&mut open_assignments(server).await).await
}

#[tokio::test(flavor = "multi_thread")]
async fn merge_before_first_client_is_visible() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = serve(&store);
    store.merge([0, 1]).unwrap();
    assert_eq!(get_map(&server).await, [(2, u32::MAX)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn map_keeps_boundaries_through_merge_and_restart() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = serve(&store);
    let initial_map = get_map(&server).await;
    let offset = get_latest_offset(&mut Oxia::of(&server).await, 1).await;
    load(&store, 100);
    store.merge([0, 1]).unwrap();
    assert_eq!(get_map(&server).await, initial_map);

    // The new boundary cuts shard 1. Its upper part is all of child 4, and so has that id.
    store.split(Split::of(2).at(HALF + HALF / 2)).unwrap();
    let map = get_map(&server).await;
    assert_eq!((map.len(), map[0], map[1].1, map[2]), (3, (0, HALF), HALF + HALF / 2, (4, u32::MAX)));
    store.merge([3, 4]).unwrap();
    drop(server);
    store.close().unwrap();

    let store = builder(&dir).open().unwrap();
    let server = serve(&store);
    assert_eq!(get_map(&server).await, map);
    let mut client = Oxia::of(&server).await;
    let mut listed_keys = Vec::new();
    for (index, &(shard, _)) in map.iter().enumerate() {
        let keys = client.list(shard).await.unwrap();
        if index > 0 {
            let last_key = keys.last().unwrap();
            let mut subscriber = Subscriber::resume(&mut client, shard, offset).await;
            assert_eq!(subscriber.read_until(last_key).await.len(), keys.len() - 1);
        }
        listed_keys.extend(keys);
    }
    listed_keys.sort();
    assert_eq!(listed_keys, Vec::from_iter((0..100).map(key)));
}

#[tokio::test(flavor = "multi_thread")]
async fn split_shard_accepts_part_of_merged_shard() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = serve(&store);
    let mut assignments = open_assignments(&server).await;
    receive_map(&mut assignments).await;
    store.merge([0, 1]).unwrap();

    let mut admin = OxiaAdminClient::new(dial(&server).await);
    let request = oxia::SplitShardRequest { shard: 0, split_point: Some(HALF + 5), ..Default::default() };
    assert_eq!(admin.split_shard(request.clone()).await.unwrap_err().code(), Code::InvalidArgument);
    let request = oxia::SplitShardRequest { split_point: None, ..request };
    let children = admin.split_shard(request).await.unwrap().into_inner();
    assert_eq!(
        receive_map(&mut assignments).await,
        [(children.left_child_shard, HALF / 2), (children.right_child_shard, HALF), (1, u32::MAX)]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn repeated_balanced_splits_reuse_boundaries() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    get_map(&server).await;
    for round in 0..12 {
        store.write((0..500).map(|number| Write::put(key(500 * round + number), ""))).unwrap();
        store.split(Split::of(shard_ids(&store)[0]).balanced(Balance::Bytes)).unwrap();
        store.merge(Merge::of(shard_ids(&store))).unwrap();
    }
    let shard_count = get_map(&server).await.len();
    assert!((2..=4).contains(&shard_count), "the map has {shard_count} shards");
}

/// Each check renews the lease, so the checks are further apart than the lease lasts.
async fn wait_until_map_is_reset(server: &Server) {
    let check_repeatedly = async {
        loop {
            tokio::time::sleep(2 * SHORT_TIMEOUT).await;
            if get_map(server).await == [(2, u32::MAX)] {
                return;
            }
        }
    };
    tokio::time::timeout(PATIENCE, check_repeatedly).await.expect("the map was never reset");
}

#[tokio::test(flavor = "multi_thread")]
async fn map_is_reset_only_after_last_client_disconnects() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = store.serve(ServerOptions { oxia_map_timeout: SHORT_TIMEOUT, ..on_any_port() }).unwrap();
    let mut assignments = open_assignments(&server).await;
    let initial_map = receive_map(&mut assignments).await;
    store.merge([0, 1]).unwrap();
    tokio::time::sleep(2 * SHORT_TIMEOUT).await;
    assert_eq!(get_map(&server).await, initial_map);
    drop(assignments);
    wait_until_map_is_reset(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_nodes_share_map_and_its_lease() {
    let dir = temp_dir();
    let first = Member::first(builder(dir.path().join("first")).initial_shards(2).open().unwrap());
    let options = ServerOptions { oxia_map_timeout: SHORT_TIMEOUT, ..first.options_to_join() };
    let second = Member::serve(open(dir.path().join("second")), options);
    first.await_voters(2);

    // The second node has no client and a shorter timeout, and must not end the first node's lease.
    let initial_map = get_map(&first.server).await;
    first.store.merge([0, 1]).unwrap();
    tokio::time::sleep(2 * SHORT_TIMEOUT).await;
    assert_eq!(get_map(&second.server).await, initial_map);
    wait_until_map_is_reset(&second.server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn range_delete_in_merged_shard_is_reported_by_every_entry() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = serve(&store);
    get_map(&server).await;
    store.merge([0, 1]).unwrap();
    for entry in [0, 1] {
        let mut batches = Oxia::of(&server).await.subscribe(entry, None).await.unwrap();
        batches.message().await.unwrap();
        store.delete_range("a".."b").unwrap();
        let batch = batches.message().await.unwrap().unwrap();
        assert_eq!(batch.notifications.len(), 1, "entry {entry}");
    }
}
