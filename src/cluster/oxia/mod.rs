//! Oxia's protocol.
//!
//! Its requests name a shard, and here a shard id stands only for that shard's range of hashes. A
//! request is served by whichever shards own those hashes now, so one that names a retired parent
//! needs no path of its own. Only a subscription ends, when a split divides its hashes. The ids are
//! those of the [clients' map](crate::oxia_map), which has no merges.

mod assignments;
mod lease;
mod notifications;
mod read;
mod write;

use std::sync::Arc;

use shardsplit_storage::Stamp;
use tonic::{Code, Request, Response, Status, Streaming};

pub(super) use self::lease::maintain_lease;
use super::server::{Node, Streamed};
use super::wire::error;
use super::wire::oxia::{self, oxia_admin_server, oxia_client_server};
use crate::async_store::request::Start;
use crate::error::invalid;
use crate::{Error, ErrorKind, HashRange, ShardId, Split, Store};

const NAMESPACE: &str = "default";

type Result<T> = std::result::Result<T, Status>;

/// What one server keeps for Oxia's clients.
#[derive(Default)]
pub struct OxiaState {
    hash_ranges: assignments::HashRangeCache,
    lease: lease::Lease,
}

#[tonic::async_trait]
impl oxia_client_server::OxiaClient for Arc<Node> {
    type GetShardAssignmentsStream = Streamed<oxia::ShardAssignments>;
    type WriteStreamStream = Streamed<oxia::WriteResponse>;
    type ReadStream = Streamed<oxia::ReadResponse>;
    type ListStream = Streamed<oxia::ListResponse>;
    type RangeScanStream = Streamed<oxia::RangeScanResponse>;
    type GetNotificationsStream = Streamed<oxia::NotificationBatch>;

    async fn get_shard_assignments(
        &self,
        request: Request<oxia::ShardAssignmentsRequest>,
    ) -> Result<Response<Self::GetShardAssignmentsStream>> {
        check_namespace(&request.get_ref().namespace)?;
        Ok(self.endless(assignments::watch(self.clone(), self.address_for(&request)?).await?))
    }

    async fn write(&self, request: Request<oxia::WriteRequest>) -> Result<Response<oxia::WriteResponse>> {
        let hashes = self.led_hashes_of(request.get_ref().shard)?;
        write::submit(self, hashes, request.into_inner()).await?.answer().await.map(Response::new)
    }

    async fn write_stream(
        &self,
        request: Request<Streaming<oxia::WriteRequest>>,
    ) -> Result<Response<Self::WriteStreamStream>> {
        let field = |name| {
            let text = request.metadata().get(name).and_then(|value| value.to_str().ok());
            text.ok_or_else(|| {
                Status::invalid_argument(format!("a write stream needs the metadata `{name}`"))
            })
        };
        check_namespace(field("namespace")?)?;
        let shard =
            field("shard-id")?.parse().map_err(|_| Status::invalid_argument("`shard-id` is not a number"))?;
        let hashes = self.led_hashes_of(Some(shard))?;
        Ok(Response::new(write::stream(self.clone(), shard, hashes, request.into_inner())))
    }

    async fn read(&self, request: Request<oxia::ReadRequest>) -> Result<Response<Self::ReadStream>> {
        read::get(self, request.into_inner()).map(Response::new)
    }

    async fn list(&self, request: Request<oxia::ListRequest>) -> Result<Response<Self::ListStream>> {
        Ok(self.scanned(read::list(self, request.into_inner())?))
    }

    async fn range_scan(
        &self,
        request: Request<oxia::RangeScanRequest>,
    ) -> Result<Response<Self::RangeScanStream>> {
        Ok(self.scanned(read::range_scan(self, request.into_inner())?))
    }

    async fn get_notifications(
        &self,
        request: Request<oxia::NotificationsRequest>,
    ) -> Result<Response<Self::GetNotificationsStream>> {
        Ok(self.endless(notifications::subscribe(self, request.into_inner())?))
    }
}

#[tonic::async_trait]
impl oxia_admin_server::OxiaAdmin for Arc<Node> {
    async fn split_shard(
        &self,
        request: Request<oxia::SplitShardRequest>,
    ) -> Result<Response<oxia::SplitShardResponse>> {
        let oxia::SplitShardRequest { namespace, shard, split_point } = request.into_inner();
        check_namespace(&namespace)?;
        let id = shard_id(Some(shard))?;
        let split =
            self.embedded.run(move |store| create_split(store, id, split_point)).await.map_err(failed)?;
        let job = self.embedded.start_job(Start::Split(split)).await.map_err(failed)?;
        let children = job.expect("a split is a job").children;
        let catalog = self.embedded.run(|store| store.core().catalog.read()).await.map_err(failed)?;
        // The map entries on both sides of the split point.
        let [left, right] = [0, 1].map(|index| catalog.oxia_map.list_entries([children[index]]));
        Ok(Response::new(oxia::SplitShardResponse {
            left_child_shard: left[left.len() - 1].id as i64,
            right_child_shard: right[0].id as i64,
        }))
    }
}

/// The split of the shard `id`, or of the shard that contains the map entry `id`. The default
/// `split_point` is the middle of the hashes of `id`.
fn create_split(store: &Store, id: ShardId, split_point: Option<u32>) -> crate::Result<Split> {
    let entries = assignments::read_latest_entries(store.core())?;
    let hashes = entries.iter().find(|entry| entry.id == id).map(|entry| entry.hashes);
    let shards = store.shards()?;
    let find_merged_owner = |hashes: HashRange| {
        let owner = shards.iter().find(|shard| shard.hashes.intersection(hashes) == Some(hashes))?;
        (owner.id != id).then_some((owner.id, hashes))
    };
    let Some((owner_id, hashes)) = hashes.and_then(find_merged_owner) else {
        return Ok(split_point.into_iter().fold(Split::of(id), Split::at));
    };
    let point = split_point.unwrap_or(hashes.min.midpoint(hashes.max));
    if !(hashes.min..hashes.max).contains(&point) {
        return Err(invalid(format!("shard {id} owns {hashes}, which split_point {point} does not divide")));
    }
    Ok(Split::of(owner_id).at(point))
}

fn check_namespace(namespace: &str) -> Result<()> {
    match namespace {
        "" | NAMESPACE => Ok(()),
        _ => Err(error::oxia(Code::NotFound, "NAMESPACE_NOT_FOUND", "the only namespace is `default`")),
    }
}

fn shard_id(shard: Option<i64>) -> Result<u64> {
    shard
        .and_then(|shard| shard.try_into().ok())
        .ok_or_else(|| Status::invalid_argument("the request names no shard"))
}

/// Clients try again, and go to the children once they have the new assignments.
fn retired(shard: u64) -> Status {
    error::oxia(Code::Aborted, "NODE_IS_NOT_LEADER", &format!("shard {shard} has been replaced"))
}

fn unsupported(feature: &str) -> Status {
    Status::unimplemented(format!("shardsplit has no {feature}"))
}

/// For a request that has changed nothing.
fn failed(error: Error) -> Status {
    if error.kind() == ErrorKind::Unavailable {
        error::turned_away(&error.to_string())
    } else {
        error::failed(error)
    }
}

impl From<Stamp> for oxia::Version {
    fn from(stamp: Stamp) -> Self {
        Self {
            version_id: stamp.version as i64,
            modifications_count: stamp.modifications as i64,
            created_timestamp: stamp.created_ms,
            modified_timestamp: stamp.modified_ms(),
        }
    }
}
