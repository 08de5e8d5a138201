//! Servers in this process, and raw calls in Oxia's protocol.

use futures_util::{TryStreamExt, stream};
use shardsplit::{Server, ServerOptions, Store};
use tokio::sync::mpsc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_types::StatusExt;

use self::oxia::oxia_client_client::OxiaClientClient;

#[allow(clippy::enum_variant_names)]
pub mod oxia {
    use tonic_prost::ProstCodec as Codec;

    tonic::include_proto!("io.oxia.proto.v1");
}

pub fn on_any_port() -> ServerOptions {
    ServerOptions { listen: "127.0.0.1:0".into(), ..ServerOptions::default() }
}

pub fn serve(store: &Store) -> Server {
    store.serve(on_any_port()).unwrap()
}

/// Its streams have small windows, so one that is not read soon holds the server up.
pub async fn dial(server: &Server) -> Channel {
    dial_address(&server.address().to_string()).await
}

pub async fn dial_address(address: &str) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    endpoint.initial_stream_window_size(64 << 10).connect().await.unwrap()
}

/// The reason by which Oxia's clients know an error.
#[track_caller]
pub fn reason(status: &Status) -> String {
    let info = status.get_details_error_info().filter(|info| info.domain == "oxia.io");
    info.unwrap_or_else(|| panic!("{status:?} has no reason")).reason
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

pub fn put(key: &str, value: &str) -> oxia::PutRequest {
    oxia::PutRequest { key: key.to_owned().into(), value: value.to_owned().into(), ..Default::default() }
}

pub fn put_in(partition_key: &str, key: &str, value: &str) -> oxia::PutRequest {
    oxia::PutRequest { partition_key: Some(partition_key.to_owned().into()), ..put(key, value) }
}

pub fn puts(puts: impl IntoIterator<Item = oxia::PutRequest>) -> oxia::WriteRequest {
    oxia::WriteRequest { puts: puts.into_iter().collect(), ..Default::default() }
}

pub fn delete(key: &str, expected_version_id: Option<i64>) -> oxia::WriteRequest {
    let delete =
        oxia::DeleteRequest { key: key.to_owned().into(), expected_version_id, ..Default::default() };
    oxia::WriteRequest { deletes: vec![delete], ..Default::default() }
}

pub fn delete_range(start: &str, end: &str) -> oxia::WriteRequest {
    let range =
        oxia::DeleteRangeRequest { start_inclusive: start.into(), end_exclusive: end.into(), op_index: 0 };
    oxia::WriteRequest { delete_ranges: vec![range], ..Default::default() }
}

#[derive(Clone)]
pub struct Oxia(pub OxiaClientClient<Channel>);

impl Oxia {
    pub async fn of(server: &Server) -> Self {
        Self(OxiaClientClient::new(dial(server).await))
    }

    pub async fn at(address: &str) -> Self {
        Self(OxiaClientClient::new(dial_address(address).await))
    }

    pub async fn write(
        &mut self,
        shard: i64,
        request: oxia::WriteRequest,
    ) -> Result<oxia::WriteResponse, Status> {
        Ok(self.0.write(oxia::WriteRequest { shard: Some(shard), ..request }).await?.into_inner())
    }

    pub async fn write_stream(
        &mut self,
        shard: i64,
    ) -> (mpsc::UnboundedSender<oxia::WriteRequest>, Streaming<oxia::WriteResponse>) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let mut request = Request::new(stream::poll_fn(move |context| receiver.poll_recv(context)));
        request.metadata_mut().insert("namespace", "default".parse().unwrap());
        request.metadata_mut().insert("shard-id", shard.into());
        (sender, self.0.write_stream(request).await.unwrap().into_inner())
    }

    pub async fn read(
        &mut self,
        shard: i64,
        gets: Vec<oxia::GetRequest>,
    ) -> Result<Vec<oxia::GetResponse>, Status> {
        let responses = self.0.read(oxia::ReadRequest { shard: Some(shard), gets }).await?.into_inner();
        responses.map_ok(|response| response.gets).try_concat().await
    }

    pub async fn find(
        &mut self,
        shard: i64,
        comparison: oxia::KeyComparisonType,
        key: &str,
    ) -> Option<String> {
        let (key, comparison_type) = (key.to_owned().into(), comparison.into());
        let get = oxia::GetRequest { key, include_value: true, comparison_type, secondary_index_name: None };
        self.read(shard, vec![get]).await.unwrap()[0].value.as_deref().map(text)
    }

    pub async fn get(&mut self, shard: i64, key: &str) -> Option<String> {
        self.find(shard, oxia::KeyComparisonType::Equal, key).await
    }

    pub async fn list(&mut self, shard: i64) -> Result<Vec<String>, Status> {
        let responses =
            self.0.list(oxia::ListRequest { shard: Some(shard), ..Default::default() }).await?.into_inner();
        Ok(responses
            .map_ok(|response| response.keys)
            .try_concat()
            .await?
            .iter()
            .map(|key| text(key))
            .collect())
    }

    pub async fn scan(&mut self, shard: i64) -> Streaming<oxia::RangeScanResponse> {
        self.0
            .range_scan(oxia::RangeScanRequest { shard: Some(shard), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn subscribe(
        &mut self,
        shard: i64,
        after: Option<i64>,
    ) -> Result<Streaming<oxia::NotificationBatch>, Status> {
        Ok(self
            .0
            .get_notifications(oxia::NotificationsRequest { shard, start_offset_exclusive: after })
            .await?
            .into_inner())
    }
}
