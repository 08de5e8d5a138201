//! Clients that stall, vanish, or are too many.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use shardsplit::ServerOptions;
use tonic::Code;

use crate::support::serving::{Oxia, on_any_port, put, puts, reason};
use crate::support::{PATIENCE, eventually, load, numbered, open, temp_dir};

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_scan_lets_its_parent_go_and_ends_in_an_error() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 100_000);
    let server =
        store.serve(ServerOptions { stall_timeout: Duration::from_millis(200), ..on_any_port() }).unwrap();
    let mut client = Oxia::of(&server).await;
    let (scan, _unread) = (client.scan(0).await, client.subscribe(0, Some(-1)).await.unwrap());
    store.split(0).unwrap();
    eventually("the parent is deleted", || numbered(dir.path().join("shards")) == [1, 2]);
    assert_eq!(scan.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_reads_no_answers_is_held_back_and_holds_up_no_other() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = store.serve(ServerOptions { queue_bytes: 1000, ..on_any_port() }).unwrap();
    let (batches, responses) = Oxia::of(&server).await.write_stream(0).await;
    (0..200).for_each(|_| batches.send(puts(vec![put("k", ""); 1000])).unwrap());
    let written = || store.get_record("k").unwrap().map_or(0, |record| record.modifications + 1);
    eventually("it has filled its window", || written() >= 65_000);
    let mut other = Oxia::of(&server).await;
    for _ in 0..100 {
        other.write(0, puts([put("other", "")])).await.unwrap();
    }
    store.split(0).unwrap();
    assert!(written() < 120_000);
    assert_eq!(responses.take(200).try_collect::<Vec<_>>().await.unwrap().len(), 200);
    assert_eq!(written(), 200_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_vanish_give_back_their_places_and_files() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 100_000);
    let server = store.serve(ServerOptions { streams_max: 3, ..on_any_port() }).unwrap();
    let (mut other, runtime) = (Oxia::of(&server).await, tokio::runtime::Runtime::new().unwrap());
    let address = format!("http://{}", server.address());
    let streams = runtime.spawn(async {
        let channel = tonic::transport::Endpoint::from_shared(address).unwrap().connect().await.unwrap();
        let mut client =
            Oxia(crate::support::serving::oxia::oxia_client_client::OxiaClientClient::new(channel));
        (client.scan(0).await, client.subscribe(0, None).await.unwrap(), client.write_stream(0).await)
    });
    let streams = streams.await.unwrap();
    assert_eq!(reason(&other.subscribe(0, None).await.unwrap_err()), "RESOURCE_UNAVAILABLE");
    store.split(0).unwrap();

    // Its socket closes with no word of HTTP/2.
    runtime.shutdown_background();
    eventually("the parent is deleted", || numbered(dir.path().join("shards")) == [1, 2]);
    let mut open = Vec::new();
    while open.len() < 3 {
        open.extend(other.subscribe(1, None).await);
    }
    drop(streams);
}

/// Begins a message of 150 MiB, sends no more of it, and gives the server's answer.
async fn half_send(server: &shardsplit::Server) -> tonic::Status {
    use tonic::codegen::{Service, http};
    let header =
        hyper::body::Frame::data(bytes::Bytes::from([&[0], &(150u32 << 20).to_be_bytes()[..]].concat()));
    let frames =
        futures_util::stream::iter([Ok::<_, tonic::Status>(header)]).chain(futures_util::stream::pending());
    let request = http::Request::post("/shardsplit.v1.Data/Write").header("content-type", "application/grpc");
    let request = request.body(tonic::body::Body::new(http_body_util::StreamBody::new(frames))).unwrap();
    let mut channel = crate::support::serving::dial(server).await;
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let response =
        tokio::time::timeout(PATIENCE, channel.call(request)).await.expect("the server waits for ever");
    tonic::Status::from_header_map(response.unwrap().headers()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_on_their_way_in_share_a_budget() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = store.serve(on_any_port()).unwrap();
    let (refused, _, _unfinished) =
        futures_util::future::select_all([0; 2].map(|_| Box::pin(half_send(&server)))).await;
    assert_eq!(reason(&refused), "RESOURCE_UNAVAILABLE");
    Oxia::of(&server).await.write(0, puts([put("k", &"v".repeat(1 << 20))])).await.unwrap();

    let impatient =
        store.serve(ServerOptions { stall_timeout: Duration::from_millis(50), ..on_any_port() }).unwrap();
    for _ in 0..3 {
        assert_eq!(half_send(&impatient).await.code(), Code::DeadlineExceeded);
    }
}
