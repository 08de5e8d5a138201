//! Requests that are malformed, too large, or for what there is not.

use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyExt, Full};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::codegen::Service;
use tonic::codegen::http::Request;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::support::serving::{Oxia, delete, delete_range, dial, oxia, put, puts, reason, serve};
use crate::support::{open, records, temp_dir};

const WRITE: &str = "/io.oxia.proto.v1.OxiaClient/Write";

/// Sends `message` as it is, behind a header that says it has `claimed` bytes.
async fn call(mut channel: Channel, path: &str, claimed: usize, message: &[u8]) -> Code {
    let body = Full::new(Bytes::from([&[0], &(claimed as u32).to_be_bytes()[..], message].concat()));
    let request =
        Request::post(path).header("content-type", "application/grpc").body(tonic::body::Body::new(body));
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let (head, body) = channel.call(request.unwrap()).await.unwrap().into_parts();
    match Status::from_header_map(&head.headers) {
        Some(status) => status.code(),
        None => Status::from_header_map(body.collect().await.unwrap().trailers().unwrap()).unwrap().code(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn malformed_and_oversized_messages_change_nothing() {
    let dir = temp_dir();
    let store = open(&dir);
    store.put("k", "v").unwrap();
    let (server, before) = (serve(&store), records(&store));
    let (channel, empty_puts) =
        (dial(&server).await, [[0x08, 0].to_vec(), [0x12, 0].repeat(2 << 20)].concat());
    for (path, claimed, message, code) in [
        (WRITE, 3, &[0xFF; 3][..], Code::InvalidArgument),
        (WRITE, 0, &[], Code::InvalidArgument),
        (WRITE, 100, &[0x08, 0], Code::Internal),
        (WRITE, 200 << 20, &[], Code::OutOfRange),
        (WRITE, empty_puts.len(), &empty_puts, Code::InvalidArgument),
        ("/io.oxia.proto.v1.OxiaClient/WriteStream", 0, &[], Code::InvalidArgument),
        ("/io.oxia.proto.v1.OxiaClient/CreateSession", 0, &[], Code::Unimplemented),
        ("/io.oxia.proto.v1.OxiaClient/GetSequenceUpdates", 0, &[], Code::Unimplemented),
        ("/shardsplit.v1.Data/DeleteRange", 0, &[], Code::InvalidArgument),
        ("/shardsplit.v1.Data/Watch", 0, &[], Code::InvalidArgument),
        ("/shardsplit.v1.Admin/StartJob", 0, &[], Code::InvalidArgument),
        ("/shardsplit.v1.Admin/SetPolicy", 0, &[], Code::InvalidArgument),
        ("/nothing", 0, &[], Code::Unimplemented),
    ] {
        assert_eq!(call(channel.clone(), path, claimed, message).await, code, "{path} {claimed}");
    }
    let mut socket = tokio::net::TcpStream::connect(server.address()).await.unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
    let _closed = socket.read_to_end(&mut Vec::new()).await;
    assert_eq!(Oxia::of(&server).await.get(0, "k").await.unwrap(), "v");
    assert_eq!(records(&store), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_answers_what_came_before_a_refused_batch_and_applies_nothing_after() {
    let dir = temp_dir();
    let store = open(&dir);
    let (server, long) = (serve(&store), "k".repeat(70_000));
    let mut client = Oxia::of(&server).await;
    let beside = |bad| puts([put("beside", ""), bad]);
    for (bad, code) in [
        (beside(oxia::PutRequest { session_id: Some(1), ..put("k", "") }), Code::Unimplemented),
        (
            beside(oxia::PutRequest { sequence_key_delta: Some(vec![1].into()), ..put("k", "") }),
            Code::Unimplemented,
        ),
        (
            beside(oxia::PutRequest { secondary_indexes: Some(Bytes::new()), ..put("k", "") }),
            Code::Unimplemented,
        ),
        (beside(oxia::PutRequest { override_version_id: Some(1), ..put("k", "") }), Code::Unimplemented),
        (beside(put(&long, "")), Code::InvalidArgument),
        (delete(&long, None), Code::InvalidArgument),
        (delete_range("", &long), Code::InvalidArgument),
        (oxia::WriteRequest { shard: Some(5), ..beside(put("k", "")) }, Code::InvalidArgument),
    ] {
        let (batches, responses) = client.write_stream(0).await;
        for batch in [puts([put("before", "")]), bad, puts([put("after", "")])] {
            let _ = batches.send(batch);
        }
        let codes: Vec<_> = responses
            .map(|response| response.map_or_else(|status| status.code(), |_| Code::Ok))
            .collect()
            .await;
        assert_eq!(codes, [Code::Ok, code]);
        assert_eq!(client.list(0).await.unwrap(), ["before"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_of_what_there_is_not() {
    let dir = temp_dir();
    let server = serve(&open(&dir));
    let mut client = Oxia::of(&server).await;
    let unknown = oxia::GetRequest { comparison_type: 9, ..Default::default() };
    assert_eq!(client.read(0, vec![unknown]).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(client.list(-1).await.unwrap_err().code(), Code::InvalidArgument);
    let request = oxia::ShardAssignmentsRequest { namespace: "other".into() };
    assert_eq!(reason(&client.0.get_shard_assignments(request).await.unwrap_err()), "NAMESPACE_NOT_FOUND");
}
