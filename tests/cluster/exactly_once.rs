//! A request that is sent again with its id is answered as before, whatever has become of its shards.

use prost::Message;
use shardsplit::{Split, Store};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Request, Status};

use super::in_process::{Member, three};
use super::node::options;
use crate::support::serving::dial_address;
use crate::support::{key, open, records, temp_dir};

/// These are parts of `shardsplit.proto`, as another client would have them.
#[derive(Clone, Message)]
struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    writes: Vec<Put>,
    #[prost(message, optional, tag = "4")]
    id: Option<Id>,
}

#[derive(Clone, Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, optional, tag = "3")]
    value: Option<String>,
}

#[derive(Clone, Message)]
struct DeleteEverything {
    #[prost(message, optional, tag = "1")]
    keys: Option<()>,
    #[prost(message, optional, tag = "3")]
    id: Option<Id>,
}

#[derive(Clone, Copy, Message)]
struct Id {
    #[prost(fixed64, tag = "1")]
    caller: u64,
    #[prost(uint64, tag = "2")]
    number: u64,
    #[prost(uint64, tag = "3")]
    ended_below: u64,
}

#[derive(Clone, PartialEq, Message)]
struct Outcomes {
    #[prost(bytes = "vec", repeated, tag = "1")]
    each: Vec<Vec<u8>>,
}

pub async fn raw_call<T: Message + 'static, U: Message + Default + 'static>(
    address: &str,
    path: &'static str,
    request: Request<T>,
) -> Result<U, Status> {
    let mut client = tonic::client::Grpc::new(dial_address(address).await);
    client.ready().await.unwrap();
    Ok(client
        .unary(request, PathAndQuery::from_static(path), tonic_prost::ProstCodec::default())
        .await?
        .into_inner())
}

async fn write(member: &Member, request: &WriteRequest) -> Result<Outcomes, Status> {
    raw_call(&member.address(), "/shardsplit.v1.Data/Write", Request::new(request.clone())).await
}

async fn delete_everything(member: &Member) {
    let request = DeleteEverything { keys: Some(()), id: Some(Id { caller: 7, number: 1, ended_below: 1 }) };
    raw_call(&member.address(), "/shardsplit.v1.Data/DeleteRange", Request::new(request)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn across_nodes_splits_merges_and_restarts() {
    let dir = temp_dir();
    let mut members = three(dir.path());
    members[0].store.split(0).unwrap();
    delete_everything(&members[0]).await;
    let writes = (0..40).map(|number| Put { key: key(number % 30), value: Some(number.to_string()) });
    let request =
        WriteRequest { writes: writes.collect(), id: Some(Id { caller: 7, number: 2, ended_below: 1 }) };
    let (outcomes, stored) = (write(&members[1], &request).await.unwrap(), records(&members[0].store));
    assert_eq!((outcomes.each.len(), stored.len()), (40, 30));

    let reshapes: [fn(&Store); 4] = [
        |_| {},
        |store| drop(store.split(Split::of(1).parts(3).strategy(shardsplit::Strategy::Link)).unwrap()),
        |store| drop(store.merge([5, 2]).unwrap()),
        |store| drop(store.merge([3, 4, 6]).unwrap()),
    ];
    for (round, reshape) in reshapes.into_iter().enumerate() {
        reshape(&members[0].store);
        if round == 2 {
            let places: Vec<_> =
                members.drain(..).map(|member| (member.store.dir().to_owned(), member.address())).collect();
            members.extend(
                places.into_iter().map(|(dir, address)| Member::serve(open(dir), options(&address, None))),
            );
        }
        delete_everything(&members[round % 3]).await;
        assert_eq!(write(&members[round % 3], &request).await.unwrap(), outcomes);
        assert_eq!(records(&members[0].store), stored);
    }

    // Once its caller has moved on, a stray copy is refused.
    let next = WriteRequest {
        writes: request.writes[..1].into(),
        id: Some(Id { caller: 7, number: 3, ended_below: 3 }),
    };
    write(&members[0], &next).await.unwrap();
    assert_eq!(write(&members[1], &request).await.unwrap_err().code(), tonic::Code::FailedPrecondition);
}
