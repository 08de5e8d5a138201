//! A small client of Oxia's protocol, which treats every server alike.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use shardsplit::Key;
use tokio::sync::{mpsc, watch};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};

use self::oxia::oxia_admin_client::OxiaAdminClient;
use self::oxia::oxia_client_client::OxiaClientClient;

#[allow(clippy::enum_variant_names)]
pub mod oxia {
    use tonic_prost::ProstCodec as Codec;

    tonic::include_proto!("io.oxia.proto.v1");
}

const NAMESPACE: &str = "default";
/// Both as in Oxia's own clients.
const BACKOFF: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(30);

/// The newest assignments, in hash order.
pub type Assignments = watch::Receiver<Arc<[oxia::ShardAssignment]>>;

async fn dial(address: &str) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    endpoint.connect().await.with_context(|| format!("cannot reach {address}"))
}

pub async fn watch_assignments(address: &str) -> Result<Assignments> {
    let request = oxia::ShardAssignmentsRequest { namespace: NAMESPACE.into() };
    let mut updates =
        OxiaClientClient::new(dial(address).await?).get_shard_assignments(request).await?.into_inner();
    let sorted = |mut update: oxia::ShardAssignments| {
        let mut shards = update.namespaces.remove(NAMESPACE).unwrap_or_default().assignments;
        shards.sort_by_key(last_hash);
        Arc::<[_]>::from(shards)
    };
    let first = updates.message().await?.map(sorted).filter(|shards| !shards.is_empty());
    let (sender, receiver) = watch::channel(first.context("the server has no shards")?);
    tokio::spawn(async move {
        while let Ok(Some(update)) = updates.message().await {
            sender.send_replace(sorted(update));
        }
    });
    Ok(receiver)
}

/// False if the server has no such call.
pub async fn start_split(admin_address: &str, shard: i64) -> Result<bool> {
    let request = oxia::SplitShardRequest { namespace: NAMESPACE.into(), shard, split_point: None };
    match OxiaAdminClient::new(dial(admin_address).await?).split_shard(request).await {
        Err(status) if status.code() == Code::Unimplemented => Ok(false),
        started => Ok(started.map(|_| true)?),
    }
}

fn last_hash(shard: &oxia::ShardAssignment) -> u32 {
    shard.int32_hash_range.unwrap_or_default().max_hash_inclusive
}

pub enum Call {
    Put(oxia::PutRequest),
    Get(oxia::GetRequest),
}

/// A request that has been answered.
pub struct Answered {
    pub sent: Instant,
    pub done: Instant,
    pub puts: usize,
    /// The key and the value of each get.
    pub gets: Vec<(bytes::Bytes, Vec<u8>)>,
}

struct WriteStream {
    requests: mpsc::Sender<oxia::WriteRequest>,
    /// Some servers send no headers before their first response.
    responses: stream::BoxStream<'static, std::result::Result<oxia::WriteResponse, Status>>,
}

/// One client program: a connection to each leader, and a write stream for each shard.
pub struct Client {
    assignments: Assignments,
    leaders: HashMap<String, OxiaClientClient<Channel>>,
    streams: HashMap<i64, WriteStream>,
}

impl Client {
    pub fn new(assignments: Assignments) -> Self {
        Self { assignments, leaders: HashMap::new(), streams: HashMap::new() }
    }

    async fn leader(&mut self, shard: &oxia::ShardAssignment) -> Result<OxiaClientClient<Channel>> {
        if !self.leaders.contains_key(&shard.leader) {
            let client =
                OxiaClientClient::new(dial(&shard.leader).await?).max_decoding_message_size(usize::MAX);
            self.leaders.insert(shard.leader.clone(), client);
        }
        Ok(self.leaders[&shard.leader].clone())
    }

    /// Sends one request for each shard's puts and one for its gets, all at once, until all are answered.
    pub async fn send(&mut self, mut calls: Vec<Call>) -> Result<Vec<Answered>> {
        let (sent, mut answered) = (Instant::now(), Vec::new());
        loop {
            let shards = self.assignments.borrow().clone();
            let mut groups = vec![(Vec::new(), Vec::new()); shards.len()];
            let owner = |key: &[u8]| {
                let hash = Key::new(key).hash();
                shards.partition_point(|shard| last_hash(shard) < hash)
            };
            for call in calls.drain(..) {
                match call {
                    Call::Put(put) => groups[owner(&put.key)].0.push(put),
                    Call::Get(get) => groups[owner(&get.key)].1.push(get),
                }
            }
            let mut exchanges = Vec::new();
            for (shard, (puts, gets)) in shards.iter().zip(&groups) {
                let (leader, id) = (self.leader(shard).await?, shard.shard);
                let stream = self.streams.remove(&id);
                exchanges.push(async move {
                    let ((stream, wrote), read) =
                        tokio::join!(write(leader.clone(), stream, id, puts), read(leader, id, gets));
                    anyhow::Ok((id, stream, wrote, read))
                });
            }
            let outcomes = try_join_all(exchanges).await?;
            for ((id, stream, wrote, read), (puts, gets)) in outcomes.into_iter().zip(groups) {
                self.streams.extend(stream.map(|stream| (id, stream)));
                match retryable(wrote, sent)? {
                    Some(done) => answered.push(Answered { sent, done, puts: puts.len(), gets: Vec::new() }),
                    None => calls.extend(puts.into_iter().map(Call::Put)),
                }
                match retryable(read, sent)? {
                    Some((done, values)) => {
                        ensure!(values.len() == gets.len(), "a read had too few answers");
                        answered.push(Answered {
                            sent,
                            done,
                            puts: 0,
                            gets: gets.into_iter().map(|get| get.key).zip(values).collect(),
                        });
                    }
                    None => calls.extend(gets.into_iter().map(Call::Get)),
                }
            }
            if calls.is_empty() {
                return Ok(answered);
            }
            tokio::time::sleep(BACKOFF).await;
        }
    }

    /// Calls `visit` with every key that begins with `prefix`, and its value.
    pub async fn scan(&mut self, prefix: &[u8], mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let (shards, keys) = (self.assignments.borrow().clone(), shardsplit::KeyRange::prefix(prefix));
        for shard in shards.iter() {
            let (start_inclusive, end_exclusive) = (keys.start.clone(), keys.end.clone().unwrap_or_default());
            let request = oxia::RangeScanRequest {
                shard: Some(shard.shard),
                start_inclusive,
                end_exclusive,
                ..Default::default()
            };
            let mut responses = self.leader(shard).await?.range_scan(request).await?.into_inner();
            while let Some(response) = responses.message().await? {
                response.records.iter().for_each(|record| visit(record.key(), record.value()));
            }
        }
        Ok(())
    }
}

/// `None` if the request is to be sent again.
fn retryable<T>(outcome: std::result::Result<T, Status>, sent: Instant) -> Result<Option<T>> {
    let passes =
        |status: &Status| matches!(status.code(), Code::Aborted | Code::Unavailable | Code::NotFound);
    match outcome {
        Err(status) if passes(&status) && sent.elapsed() < TIMEOUT => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// Gives the stream back, unless it has failed.
async fn write(
    leader: OxiaClientClient<Channel>,
    stream: Option<WriteStream>,
    shard: i64,
    puts: &[oxia::PutRequest],
) -> (Option<WriteStream>, std::result::Result<Instant, Status>) {
    if puts.is_empty() {
        return (stream, Ok(Instant::now()));
    }
    let mut stream = stream.unwrap_or_else(|| open_stream(leader, shard));
    let _ = stream
        .requests
        .send(oxia::WriteRequest { shard: Some(shard), puts: puts.to_vec(), ..Default::default() })
        .await;
    match stream.responses.try_next().await {
        Ok(Some(response)) if response.puts.iter().filter(|put| put.status == 0).count() == puts.len() => {
            (Some(stream), Ok(Instant::now()))
        }
        Ok(Some(_)) => (None, Err(Status::internal("a put was not stored"))),
        Ok(None) => (None, Err(Status::unavailable("the write stream has ended"))),
        Err(status) => (None, Err(status)),
    }
}

fn open_stream(mut leader: OxiaClientClient<Channel>, shard: i64) -> WriteStream {
    let (requests, mut receiver) = mpsc::channel(1);
    let mut request = Request::new(stream::poll_fn(move |context| receiver.poll_recv(context)));
    request.metadata_mut().insert("namespace", tonic::metadata::MetadataValue::from_static(NAMESPACE));
    request.metadata_mut().insert("shard-id", shard.into());
    let opened = async move { Ok::<Streaming<_>, Status>(leader.write_stream(request).await?.into_inner()) };
    WriteStream { requests, responses: Box::pin(stream::once(opened).try_flatten()) }
}

async fn read(
    mut leader: OxiaClientClient<Channel>,
    shard: i64,
    gets: &[oxia::GetRequest],
) -> std::result::Result<(Instant, Vec<Vec<u8>>), Status> {
    let mut values = Vec::with_capacity(gets.len());
    if !gets.is_empty() {
        let mut responses =
            leader.read(oxia::ReadRequest { shard: Some(shard), gets: gets.to_vec() }).await?.into_inner();
        while let Some(response) = responses.message().await? {
            values.extend(response.gets.into_iter().map(|get| get.value.unwrap_or_default()));
        }
    }
    Ok((Instant::now(), values))
}
