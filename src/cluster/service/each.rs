//! Requests whose operations are independent: each shard answers for its own, without waiting for others.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};

use crate::async_store::request::{OwnedKey, WhenFull};
use crate::cluster::Visa;
use crate::cluster::server::{Node, Streamed};
use crate::cluster::wire::{all, own, try_all};
use crate::layout::index_of;
use crate::shard::{Operation, Papers};
use crate::{AsKey, Result, Write};

impl Node {
    pub(super) async fn write_by_shard(
        &self,
        request: own::WriteEachRequest,
    ) -> Result<Streamed<own::WriteEachResponse>> {
        let responses = FuturesUnordered::new();
        for (indexes, writes) in self.group_by_shard(all(request.writes), Write::hash)? {
            let papers = Papers { visa: Visa::of(request.id, None), escort: None };
            let tickets =
                async { self.embedded.submit([Operation::bulk(writes)?], WhenFull::Refuse, papers).await };
            let tickets = tickets.await;
            responses.push(async move {
                let receipts = async { tickets?.pop().expect("the operation has a ticket").await };
                let (outcomes, failure) = match receipts.await {
                    Ok(receipts) => (receipts.into_iter().map(|(outcome, _)| outcome.into()).collect(), None),
                    Err(error) => (Vec::new(), Some(to_failure(error))),
                };
                Ok(own::WriteEachResponse { indexes, outcomes, failure })
            });
        }
        Ok(responses.boxed())
    }

    pub(super) fn get_by_shard(&self, request: own::GetRequest) -> Result<Streamed<own::GetEachResponse>> {
        let keys: Vec<OwnedKey> = try_all(request.keys)?;
        // Only in a cluster can one shard keep a read waiting, and each group may need a blocking thread.
        let is_cluster = self.cluster().is_some();
        let groups = self.group_by_shard(keys, |key| if is_cluster { key.as_key().hash() } else { 0 })?;
        let read_group = |(indexes, keys): (Vec<u32>, Vec<OwnedKey>)| {
            let mut indexes = indexes.into_iter();
            self.embedded.get(keys).map(move |chunk| {
                let (count, records, failure) = match chunk {
                    Ok(records) => (records.len(), records, None),
                    Err(error) => (indexes.len(), Vec::new(), Some(to_failure(error))),
                };
                let answers = records
                    .into_iter()
                    .map(|record| own::get_response::Answer { record: record.map(Into::into) });
                Ok(own::GetEachResponse {
                    indexes: indexes.by_ref().take(count).collect(),
                    answers: answers.collect(),
                    failure,
                })
            })
        };
        Ok(stream::select_all(groups.map(read_group)).boxed())
    }

    /// Divides `items` by the shards that own their hashes, and keeps each one's index.
    fn group_by_shard<T, F: Fn(&T) -> u32>(
        &self,
        items: Vec<T>,
        get_hash: F,
    ) -> Result<impl Iterator<Item = (Vec<u32>, Vec<T>)> + use<T, F>> {
        let layout = self.store().core().layout.load();
        let (shards, mut groups) = (layout.shards()?, BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        for (index, item) in (0..).zip(items) {
            groups.entry(index_of(shards, get_hash(&item))).or_default().extend([(index, item)]);
        }
        Ok(groups.into_values())
    }
}

fn to_failure(error: crate::Error) -> own::Failure {
    crate::cluster::wire::error::log_if_fault(&error);
    error.into()
}
