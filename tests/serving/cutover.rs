//! Clients that are in the middle of something when their shard is replaced.

use futures_util::{StreamExt, TryStreamExt};
use shardsplit::{Failpoint, Key, ServerOptions};
use tonic::Code;

use crate::support::serving::oxia::KeyComparisonType::{Ceiling, Floor};
use crate::support::serving::oxia::oxia_admin_client::OxiaAdminClient;
use crate::support::serving::oxia::{self, Status};
use crate::support::serving::{
    Oxia, delete, delete_range, dial, on_any_port, put, put_in, puts, reason, serve,
};
use crate::support::{
    NO_RETENTION, Traps, builder, eventually, left, load, numbered, open, records, right, temp_dir,
};

#[tokio::test(flavor = "multi_thread")]
async fn pipelined_batches_reach_the_children_in_order() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let (server, keys) = (serve(&store), [left("k"), right("k")]);
    let (batches, responses) = Oxia::of(&server).await.write_stream(0).await;
    let send = |numbers: std::ops::Range<i64>| {
        numbers.for_each(|number| {
            batches.send(puts(keys.iter().map(|key| put(key, &number.to_string())))).unwrap()
        });
    };
    send(0..100);
    let stop = traps.stop_at(Failpoint::FenceLogged);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    send(100..200);
    drop(stop);
    send(200..300);
    job.wait().unwrap();
    send(300..400);

    let counts = |response: oxia::WriteResponse| {
        [0, 1].map(|put| response.puts[put].version.unwrap().modifications_count)
    };
    let counts: Vec<_> = responses.take(400).map_ok(counts).try_collect().await.unwrap();
    assert_eq!(counts, (0..400).map(|number| [number; 2]).collect::<Vec<_>>());
    assert_eq!(store.verify().unwrap().digest.records, 2);
    assert!(records(&store).iter().all(|record| record.value == b"399"));
}

#[tokio::test(flavor = "multi_thread")]
async fn new_assignments_are_pushed_at_the_cutover() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let mut updates =
        client.0.get_shard_assignments(oxia::ShardAssignmentsRequest::default()).await.unwrap().into_inner();
    let mut next = async || {
        let namespace = updates.message().await.unwrap().unwrap().namespaces.remove("default").unwrap();
        assert_eq!((namespace.shard_key_router, namespace.key_sorting), (1, 1));
        assert!(namespace.assignments.iter().all(|shard| shard.leader == server.address().to_string()));
        Vec::from_iter(
            namespace
                .assignments
                .iter()
                .map(|shard| (shard.shard, shard.int32_hash_range.unwrap().max_hash_inclusive)),
        )
    };
    assert_eq!(next().await, [(0, u32::MAX)]);

    let (fence, retired) = (traps.stop_at(Failpoint::FenceLogged), traps.stop_at(Failpoint::Retired));
    let request = oxia::SplitShardRequest { namespace: "default".into(), shard: 0, split_point: Some(99) };
    let children = OxiaAdminClient::new(dial(&server).await).split_shard(request).await.unwrap().into_inner();
    assert_eq!((children.left_child_shard, children.right_child_shard), (1, 2));
    let fence = fence.reached();
    assert_eq!(client.list(0).await.unwrap(), [""; 0]);
    assert_eq!(reason(&client.list(2).await.unwrap_err()), "NOT_INITIALIZED");
    drop(fence);
    assert_eq!(next().await, [(1, 99), (2, u32::MAX)]);
    drop(retired);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retired_parent_means_its_own_hashes_and_no_others() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let (server, ours, theirs) = (serve(&store), left("a"), right("b"));
    let mut client = Oxia::of(&server).await;
    store.put(&theirs, "theirs").unwrap();
    store.split(0).unwrap();
    store.merge([3, 1]).unwrap();

    // This record's key hashes to the other shard.
    let stray = right("c");
    client.write(0, puts([put(&ours, "ours"), put_in(&left("p"), &stray, "stray")])).await.unwrap();
    assert_eq!(client.list(0).await.unwrap(), [ours.as_str(), &stray]);
    assert_eq!(client.list(1).await.unwrap(), [theirs.as_str()]);
    assert_eq!(
        (client.get(0, &stray).await.unwrap().as_str(), client.get(0, &theirs).await),
        ("stray", None)
    );
    assert_eq!(
        [client.find(0, Floor, "bz").await.unwrap(), client.find(0, Ceiling, "b").await.unwrap()],
        ["ours", "stray"]
    );
    assert_eq!(
        client.write(0, puts([put(&theirs, "misrouted")])).await.unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_eq!(
        client.write(0, delete(&theirs, None)).await.unwrap().deletes[0].status(),
        Status::KeyNotFound
    );
    assert_eq!(
        client.write(0, delete(&stray, Some(1 << 40))).await.unwrap().deletes[0].status(),
        Status::UnexpectedVersionId
    );
    assert_eq!(client.write(0, delete(&stray, None)).await.unwrap().deletes[0].status(), Status::Ok);

    // The other shard has had its part of this range delete, and has taken a new put since.
    client.write(0, delete_range("a", "z")).await.unwrap();
    assert_eq!(records(&store).iter().map(|record| record.id()).collect::<Vec<_>>(), [Key::new(&theirs)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_that_is_long_gone_is_forwarded_or_retryable() {
    let dir = temp_dir();
    let store = builder(&dir).feed_retention(NO_RETENTION).open().unwrap();
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    client.write(0, puts([put("k", "v")])).await.unwrap();
    store.split(0).unwrap();
    store.merge([1, 2]).unwrap();
    eventually("the old logs are gone", || numbered(dir.path().join("logs")) == [3]);
    assert_eq!(client.get(0, "k").await.unwrap(), "v");

    let restarted = serve(&store);
    let mut client = Oxia::of(&restarted).await;
    let [gone, unknown] = [client.list(0).await.unwrap_err(), client.list(77).await.unwrap_err()];
    assert_eq!((gone.code(), reason(&gone).as_str()), (Code::Aborted, "NODE_IS_NOT_LEADER"));
    assert_eq!((unknown.code(), reason(&unknown).as_str()), (Code::NotFound, "SHARD_NOT_FOUND"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_outlasts_its_shard() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 50_000);
    // The scan is unread throughout the split, which has idle priority and can starve on a busy machine.
    let stall_timeout = std::time::Duration::from_secs(3600);
    let server = store.serve(ServerOptions { stall_timeout, ..on_any_port() }).unwrap();
    let mut scan = Oxia::of(&server).await.scan(0).await;
    let first = scan.message().await.unwrap().unwrap().records.len();
    store.split(0).unwrap();
    store.delete_range(..).unwrap();
    assert_eq!(first + scan.map_ok(|response| response.records).try_concat().await.unwrap().len(), 50_000);
    eventually("the parent is deleted", || numbered(dir.path().join("shards")) == [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_stops_answers_what_it_has_applied_and_no_more() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let (batches, responses) = client.write_stream(0).await;
    let mut updates =
        client.0.get_shard_assignments(oxia::ShardAssignmentsRequest::default()).await.unwrap().into_inner();
    let stop = traps.stop_at(Failpoint::WriteSynced);
    (0..50).for_each(|_| batches.send(puts([put("k", "v")])).unwrap());
    let (stop, stopping) = (stop.reached(), std::thread::spawn(|| server.stop()));
    while updates.message().await.is_ok() {}
    (0..50).for_each(|_| drop(batches.send(puts([put("k", "v")]))));
    drop(stop);

    let mut answers: Vec<_> = responses.collect().await;
    assert_eq!(reason(&answers.pop().unwrap().unwrap_err()), "RESOURCE_UNAVAILABLE");
    stopping.join().unwrap();
    assert_eq!(store.get_record("k").unwrap().unwrap().modifications + 1, answers.len() as u64);
}
