//! What Oxia's protocol means here, where the Go client cannot show it.

use futures_util::TryStreamExt;
use shardsplit::{Key, Split, Strategy};
use tonic_health::pb::health_client::HealthClient;

use crate::support::serving::oxia::KeyComparisonType::{Ceiling, Floor};
use crate::support::serving::oxia::{self, Status};
use crate::support::serving::{Oxia, delete, delete_range, dial, put, put_in, puts, serve};
use crate::support::{left, open, records, right, temp_dir};

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_runs_by_op_index_and_else_puts_first() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let mut batch = oxia::WriteRequest {
        deletes: delete("a", None).deletes,
        delete_ranges: delete_range("b", "c").delete_ranges,
        ..puts([
            put("a", "1"),
            put("b", "1"),
            oxia::PutRequest { expected_version_id: Some(5), ..put("c", "1") },
        ])
    };
    let response = client.write(0, batch.clone()).await.unwrap();
    let statuses: Vec<_> =
        response.puts.iter().map(|put| put.status()).chain([response.deletes[0].status()]).collect();
    assert_eq!(statuses, [Status::Ok, Status::Ok, Status::UnexpectedVersionId, Status::Ok]);
    assert_eq!((response.delete_ranges.len(), records(&store).len()), (1, 0));

    (batch.puts[0].op_index, batch.puts[1].op_index) = (2, 1);
    let response = client.write(0, batch).await.unwrap();
    assert_eq!(response.deletes[0].status(), Status::KeyNotFound);
    let versions: Vec<_> =
        response.puts[..2].iter().map(|put| put.version.unwrap().version_id as u64).collect();
    assert_eq!(records(&store).iter().map(|record| record.version).collect::<Vec<_>>(), versions);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bare_key_means_its_records_under_every_partition_key() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    client.write(0, puts([put("k", "bare"), put_in("z", "k", "z"), put_in("m", "k", "last")])).await.unwrap();
    assert_eq!(client.get(0, "k").await.unwrap(), "last");
    assert_eq!(
        [client.find(0, Floor, "l").await.unwrap(), client.find(0, Ceiling, "j").await.unwrap()],
        ["last"; 2]
    );

    let mut one = delete("k", None);
    one.deletes[0].partition_key = Some("z".into());
    client.write(0, one).await.unwrap();
    assert_eq!(records(&store).len(), 2);
    client.write(0, delete("k", None)).await.unwrap();
    assert_eq!(records(&store), []);

    // The put is not in the database yet when the delete looks for it.
    client
        .write(0, oxia::WriteRequest { deletes: delete("k", None).deletes, ..puts([put_in("p", "k", "")]) })
        .await
        .unwrap();
    assert_eq!(records(&store), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_with_a_partition_key_is_found_after_every_kind_of_job_and_a_reopen() {
    let dir = temp_dir();
    let mut store = open(&dir);
    store.split(0).unwrap();
    // Its key alone would belong to the same shards, so a point read there would miss it.
    let (key, partition_key) = (left("key"), left("partition"));
    store.put(Key::new(&key).in_partition(&partition_key), "found").unwrap();
    for step in 0..4 {
        let first = store.shards().unwrap()[0].id;
        match step {
            0 => drop(store.merge([1, 2]).unwrap()),
            1 => drop(store.split(Split::of(first).at(u32::MAX - 1)).unwrap()),
            2 => drop(store.split(Split::of(first).at(u32::MAX - 2).strategy(Strategy::Link)).unwrap()),
            _ => store = store.close().map(|()| open(&dir)).unwrap(),
        }
        let (server, first) = (serve(&store), store.shards().unwrap()[0].id);
        assert_eq!(
            Oxia::of(&server).await.get(first as i64, &key).await.as_deref(),
            Some("found"),
            "step {step}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn range_ends() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    client.write(0, puts(["", "a", "b", "c"].map(|key| put(key, "")))).await.unwrap();
    for (start, end, count) in [("a", "b", 2), ("", "", 1), ("x", "y", 0)] {
        let (start_inclusive, end_exclusive) = (start.into(), end.into());
        let request = oxia::ListRequest {
            shard: Some(0),
            start_inclusive,
            end_exclusive,
            end_inclusive: true,
            ..Default::default()
        };
        let responses: Vec<_> =
            client.0.list(request).await.unwrap().into_inner().try_collect().await.unwrap();
        assert!(!responses.is_empty() && responses.iter().all(|response| response.end_inclusive));
        assert_eq!(responses.iter().map(|response| response.keys.len()).sum::<usize>(), count);
    }
    client.write(0, delete_range("c", "a")).await.unwrap();
    client.write(0, delete_range("b", "")).await.unwrap();
    assert_eq!(client.list(0).await.unwrap(), ["", "a"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn answers_come_in_messages_that_a_client_takes() {
    let dir = temp_dir();
    let store = open(&dir);
    let (server, key) = (serve(&store), right("k"));
    store.put(&key, vec![1; 900_000]).unwrap();
    let get = oxia::GetRequest { key: key.into(), include_value: true, ..Default::default() };
    let answers = Oxia::of(&server).await.read(0, vec![get; 12]).await.unwrap();
    assert_eq!(answers.iter().map(|answer| answer.value().len()).collect::<Vec<_>>(), [900_000; 12]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_is_healthy_until_its_store_closes() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut health = HealthClient::new(dial(&server).await);
    let request = tonic_health::pb::HealthCheckRequest::default;
    assert_eq!(health.check(request()).await.unwrap().into_inner().status().as_str_name(), "SERVING");
    store.close().unwrap();
    assert_eq!(health.check(request()).await.unwrap_err().code(), tonic::Code::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_that_expects_a_version_does_the_same_whether_or_not_its_shard_has_split() {
    for is_split in [false, true] {
        let dir = temp_dir();
        let store = open(&dir);
        let server = serve(&store);
        let mut client = Oxia::of(&server).await;
        let [older, newer] =
            [left("p"), right("p")].map(|name| store.put(Key::new("k").in_partition(&name), "").unwrap());
        is_split.then(|| store.split(0).unwrap());
        for (expected, status, left) in
            [(99, Status::UnexpectedVersionId, 2), (newer, Status::Ok, 1), (older, Status::Ok, 0)]
        {
            let response = client.write(0, delete("k", Some(expected as i64))).await.unwrap();
            assert_eq!((response.deletes[0].status(), records(&store).len()), (status, left));
        }
    }
}
