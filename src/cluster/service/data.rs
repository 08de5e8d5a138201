//! Records and the feed.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use tonic::{Request, Response};

use super::{Answer, answer};
use crate::async_store::request::{OwnedKey, WhenFull};
use crate::cluster::Visa;
use crate::cluster::server::{Node, Streamed};
use crate::cluster::wire::error::failed;
use crate::cluster::wire::own::assignments::Assignment;
use crate::cluster::wire::own::{self, data_server};
use crate::cluster::wire::{all, try_all};
use crate::error::invalid;
use crate::shard::{Operation, Papers};
use crate::{HashRange, Record, Result};

#[tonic::async_trait]
impl data_server::Data for Arc<Node> {
    type GetStream = Streamed<own::GetResponse>;
    type WriteEachStream = Streamed<own::WriteEachResponse>;
    type GetEachStream = Streamed<own::GetEachResponse>;
    type ScanStream = Streamed<own::ScanResponse>;
    type WatchStream = Streamed<own::WatchResponse>;

    async fn get_assignments(&self, request: Request<()>) -> Answer<own::Assignments> {
        let (shards, cluster) =
            (self.assignments(&self.address_for(&request)?).map_err(failed)?, self.cluster());
        Ok(Response::new(own::Assignments {
            assignments: shards
                .into_iter()
                .map(|(shard, leader)| Assignment { shard: Some(shard), leader })
                .collect(),
            nodes: cluster.as_ref().map(|cluster| all(cluster.nodes())).unwrap_or_default(),
            is_cut_off: cluster.is_some_and(|cluster| !cluster.is_in_touch()),
        }))
    }

    async fn write(&self, request: Request<own::WriteRequest>) -> Answer<own::WriteResponse> {
        let own::WriteRequest { writes, atomic, wait, id } = request.into_inner();
        answer(async {
            let operations = match atomic {
                true => vec![Operation::atomic(all(writes))?],
                // An id names one operation.
                false if id.is_some() => vec![Operation::bulk(all(writes))?],
                false => {
                    Operation::rounds(shardsplit_storage::pack(writes.into_iter().map(Into::into)))?.collect()
                }
            };
            Ok(own::WriteResponse { outcomes: self.commit(operations, wait, id).await? })
        })
        .await
    }

    async fn delete_range(&self, request: Request<own::DeleteRangeRequest>) -> Answer<()> {
        let own::DeleteRangeRequest { keys, wait, id } = request.into_inner();
        answer(async {
            // An empty message must not mean everything.
            let keys = keys.ok_or_else(|| invalid("the request names no keys"))?;
            self.commit(vec![Operation::delete_range(keys.into(), HashRange::ALL)?], wait, id).await.map(drop)
        })
        .await
    }

    async fn get(&self, request: Request<own::GetRequest>) -> Answer<Self::GetStream> {
        let keys: Vec<OwnedKey> = try_all(request.into_inner().keys).map_err(failed)?;
        let answer = |found: Option<Record>| own::get_response::Answer { record: found.map(Into::into) };
        let respond =
            move |found: Vec<_>| own::GetResponse { answers: found.into_iter().map(answer).collect() };
        Ok(Response::new(self.embedded.get(keys).map_ok(respond).map_err(failed).boxed()))
    }

    async fn write_each(&self, request: Request<own::WriteEachRequest>) -> Answer<Self::WriteEachStream> {
        self.write_by_shard(request.into_inner()).await.map(Response::new).map_err(failed)
    }

    async fn get_each(&self, request: Request<own::GetRequest>) -> Answer<Self::GetEachStream> {
        self.get_by_shard(request.into_inner()).map(Response::new).map_err(failed)
    }

    async fn scan(&self, request: Request<own::ScanRequest>) -> Answer<Self::ScanStream> {
        let chunks = self.embedded.scan(request.into_inner().try_into().map_err(failed)?);
        Ok(self.scanned(chunks.map_ok(|records| own::ScanResponse { records: all(records) }).map_err(failed)))
    }

    async fn get_cursor(&self, request: Request<own::GetCursorRequest>) -> Answer<own::Cursor> {
        let cursor = match request.into_inner().oldest {
            true => self.embedded.oldest_cursor().await,
            false => self.embedded.cursor().await,
        };
        Ok(Response::new(own::Cursor { text: cursor.map_err(failed)?.to_string() }))
    }

    async fn watch(&self, request: Request<own::WatchRequest>) -> Answer<Self::WatchStream> {
        let own::WatchRequest { cursor, with_values } = request.into_inner();
        let batches = self.embedded.feed(cursor.parse().map_err(failed)?, with_values);
        Ok(self.endless(batches.map_ok(Into::into).map_err(failed)))
    }

    async fn pin(&self, request: Request<own::PinRequest>) -> Answer<()> {
        let own::PinRequest { name, cursor, bytes_max } = request.into_inner();
        answer(self.embedded.pin(name, cursor.parse().map_err(failed)?, bytes_max)).await
    }

    async fn get_pin(&self, request: Request<own::PinName>) -> Answer<own::GetPinResponse> {
        let cursor = self.embedded.pinned(request.into_inner().name).await.map_err(failed)?;
        Ok(Response::new(own::GetPinResponse { cursor: cursor.map(|cursor| cursor.to_string()) }))
    }

    async fn unpin(&self, request: Request<own::PinName>) -> Answer<own::UnpinResponse> {
        let existed = self.embedded.unpin(request.into_inner().name).await.map_err(failed)?;
        Ok(Response::new(own::UnpinResponse { existed }))
    }
}

impl Node {
    async fn commit(
        &self,
        operations: Vec<Operation>,
        wait: bool,
        id: Option<own::RequestId>,
    ) -> Result<Vec<own::Outcome>> {
        let (mut outcomes, when_full) = (Vec::new(), if wait { WhenFull::Wait } else { WhenFull::Refuse });
        let papers = Papers { visa: Visa::of(id, None), escort: None };
        for ticket in self.embedded.submit(operations, when_full, papers).await? {
            outcomes.extend(ticket.await?.into_iter().map(|(outcome, _)| own::Outcome::from(outcome)));
        }
        Ok(outcomes)
    }
}
