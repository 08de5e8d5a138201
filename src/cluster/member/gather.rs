//! Gets and scans that span the shards of several nodes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use shardsplit_storage::Direction;

use super::Cluster;
use super::reads::{Fallback, Route, persist};
use crate::async_store::embedded::{CHUNK_BYTES_MAX, ITEM_OVERHEAD_BYTES, blocking, chunks, get};
use crate::async_store::request::{Chunks, OwnedKey};
use crate::cluster::peer::files::Pieces;
use crate::cluster::peer::said;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::{all, own, peer, try_all};
use crate::layout::Layout;
use crate::store::read::{ScanRequest, Scope};
use crate::{HashRange, NodeId, Record, Result, Scan};

/// How many keys are asked for at once. It bounds the answers that wait for an earlier one.
const KEYS_PER_ROUND: usize = 4096;

/// A key, and its answer once there is one.
type Slot = (OwnedKey, Option<Option<Record>>);

enum Opened {
    Here(Arc<Layout>, Vec<HashRange>),
    Spread(Chunks<Record>),
}

impl Cluster {
    pub fn get(self: Arc<Self>, keys: Vec<OwnedKey>) -> Chunks<Option<Record>> {
        let open = async move {
            let (hashes, table): (Vec<_>, _) = (keys.iter().map(OwnedKey::hashes).collect(), self.table());
            if hashes.iter().all(|&hashes| table.atlas.holds(self.id, hashes)) {
                let Route { layout, far, .. } = self.locate(&hashes, Fallback::OtherReplica).await?;
                if far.is_empty() {
                    return Ok(get(move || layout.clone(), keys));
                }
            }
            let slots: VecDeque<Slot> = keys.into_iter().map(|key| (key, None)).collect();
            let step = |(cluster, mut slots): (Arc<Self>, VecDeque<Slot>)| async move {
                while slots.front().is_some_and(|(_, answer)| answer.is_none()) {
                    for (place, found) in persist(|| cluster.ask_holders(&slots)).await? {
                        slots[place].1 = Some(found);
                    }
                }
                let mut bytes = 0;
                let fits = |(_, answer): &&Slot| {
                    let has_room = bytes < CHUNK_BYTES_MAX;
                    bytes += answer.iter().flatten().map(Record::bytes).sum::<usize>() + ITEM_OVERHEAD_BYTES;
                    has_room && answer.is_some()
                };
                let count = slots.iter().take_while(fits).count();
                let answers: Vec<_> = slots.drain(..count).filter_map(|(_, answer)| answer).collect();
                Ok((count > 0).then_some((answers, (cluster, slots))))
            };
            crate::Result::Ok(stream::try_unfold((self, slots), step).boxed())
        };
        open.try_flatten_stream().boxed()
    }

    pub fn get_blocking(self: &Arc<Self>, keys: Vec<OwnedKey>) -> Result<Vec<Option<Record>>> {
        self.wait_for(self.clone().get(keys).try_concat())
    }

    /// Answers some of the first `slots`, each with its place.
    async fn ask_holders(self: &Arc<Self>, slots: &VecDeque<Slot>) -> Result<Vec<(usize, Option<Record>)>> {
        let (table, mut places) = (self.table(), BTreeMap::<NodeId, Vec<usize>>::new());
        for (place, (key, _)) in
            slots.iter().enumerate().take(KEYS_PER_ROUND).filter(|(_, (_, answer))| answer.is_none())
        {
            let node = self.choose_reader(&table.atlas.plots_in(key.hashes())[0]);
            places.entry(node).or_default().push(place);
        }
        let ask = async |(node, places): (NodeId, Vec<usize>)| {
            let keys = places.iter().map(|&place| slots[place].0.clone().into()).collect();
            let answers = said!(self.errand(node, 0, Ask::Get(own::GetRequest { keys })).await, Got)?.answers;
            let records = answers.into_iter().map(|answer| answer.record.map(Record::try_from).transpose());
            places
                .into_iter()
                .zip(records)
                .map(|(place, found)| Ok((place, found?)))
                .collect::<Result<Vec<_>>>()
        };
        Ok(try_join_all(places.into_iter().map(ask)).await?.into_iter().flatten().collect())
    }

    /// Answers at least the first key, and as many more as fit a chunk.
    pub(super) async fn get_here(&self, request: own::GetRequest) -> Result<own::GetResponse> {
        let keys: Vec<OwnedKey> = try_all(request.keys)?;
        let layout = self.catch_up(&keys.iter().map(OwnedKey::hashes).collect::<Vec<_>>()).await?;
        let (mut found, mut answers, mut bytes) = (get(move || layout.clone(), keys), Vec::new(), 0);
        while bytes < CHUNK_BYTES_MAX
            && let Some(chunk) = found.try_next().await?
        {
            bytes += chunk.iter().flatten().map(Record::bytes).sum::<usize>();
            answers.extend(
                chunk.into_iter().map(|found| own::get_response::Answer { record: found.map(Into::into) }),
            );
        }
        Ok(own::GetResponse { answers })
    }

    pub fn scan(self: Arc<Self>, request: ScanRequest) -> Chunks<Record> {
        let open = async move {
            crate::Result::Ok(match self.open_scan(&request).await? {
                Opened::Here(layout, hashes) => {
                    chunks(move || Scan::open(&layout, &hashes, &request), Record::bytes)
                }
                Opened::Spread(records) => records,
            })
        };
        open.try_flatten_stream().boxed()
    }

    pub fn scan_blocking(self: &Arc<Self>, request: &ScanRequest) -> Result<Scan> {
        let (cluster, sent) = (self.clone(), request.clone());
        let records = match self.wait_for(async move { cluster.open_scan(&sent).await })? {
            Opened::Here(layout, hashes) => return Ok(Scan::open(&layout, &hashes, request)),
            Opened::Spread(records) => records,
        };
        let (cluster, mut rest) = (self.clone(), Some(records));
        let next_chunk = move || {
            let mut records = rest.take()?;
            let next = cluster.wait_for(async { Ok((records.try_next().await?, records)) });
            next.map(|(chunk, records)| chunk.inspect(|_| rest = Some(records))).transpose()
        };
        let items = |chunk: Result<Vec<Record>>| {
            let error = chunk.as_ref().err().cloned();
            chunk.into_iter().flatten().map(Ok).chain(error.map(Err))
        };
        Ok(Scan::of(std::iter::from_fn(next_chunk).flat_map(items)))
    }

    async fn open_scan(&self, request: &ScanRequest) -> Result<Opened> {
        if let Scope::Shard(shard) = request.scope
            && self.core.layout.load().shard(shard).is_err()
        {
            self.catch_up_with_layout().await?;
        }
        let hashes = request.hashes(&self.core.layout.load())?;
        persist(|| async {
            let Route { layout, here, far } = self.locate(&[hashes], Fallback::OtherReplica).await?;
            // The shard that it names may have been replaced meanwhile.
            request.hashes(&layout)?;
            if far.is_empty() {
                return Ok(Opened::Here(layout, here));
            }
            let open = |(node, hashes)| {
                let scan = peer::FarScan { request: request.clone().into(), hashes };
                self.while_live(node, self.peers.scan(node, scan))
            };
            let mut sources = try_join_all(far.into_iter().map(open)).await?;
            sources.push(open_now(layout, here, request.clone()).await?);
            Ok(Opened::Spread(merge(sources, request.direction, request.limit.unwrap_or(usize::MAX))))
        })
        .await
    }

    pub(in crate::cluster) async fn scan_here(
        &self,
        scan: peer::FarScan,
    ) -> Result<Pieces<own::ScanResponse>> {
        let records =
            open_now(self.catch_up(&scan.hashes).await?, scan.hashes, scan.request.try_into()?).await?;
        Ok(records.map_ok(|records| own::ScanResponse { records: all(records) }).boxed())
    }
}

/// A scan shows the instant at which it was opened.
async fn open_now(
    layout: Arc<Layout>,
    hashes: Vec<HashRange>,
    request: ScanRequest,
) -> Result<Chunks<Record>> {
    let scan = blocking(move || Ok(Scan::open(&layout, &hashes, &request))).await?;
    Ok(chunks(|| scan, Record::bytes))
}

/// The first `limit` records of `sources`, which have disjoint hashes.
fn merge(sources: Vec<Chunks<Record>>, direction: Direction, limit: usize) -> Chunks<Record> {
    type Head = (VecDeque<Record>, Chunks<Record>);
    let order = move |(one, _): &&mut Head, (other, _): &&mut Head| {
        let order = (&one[0].key, &one[0].partition_key).cmp(&(&other[0].key, &other[0].partition_key));
        if direction == Direction::Forward { order } else { order.reverse() }
    };
    let step = move |(mut heads, left): (Vec<Head>, usize)| async move {
        let refill = async |(records, rest): &mut Head| {
            if records.is_empty() && left > 0 {
                *records = rest.try_next().await?.unwrap_or_default().into();
            }
            Ok(())
        };
        join_all(heads.iter_mut().map(refill)).await.into_iter().collect::<Result<()>>()?;
        heads.retain(|(records, _)| !records.is_empty());
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while let Some((first, _)) = heads.iter_mut().min_by(order).filter(|_| chunk.len() < left) {
            bytes += first[0].bytes() + ITEM_OVERHEAD_BYTES;
            chunk.extend(first.pop_front());
            if first.is_empty() || bytes >= CHUNK_BYTES_MAX {
                break;
            }
        }
        let left = left - chunk.len();
        Ok((!chunk.is_empty()).then_some((chunk, (heads, left))))
    };
    stream::try_unfold((sources.into_iter().map(|source| (VecDeque::new(), source)).collect(), limit), step)
        .boxed()
}
