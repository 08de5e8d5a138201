//! Answering other nodes, and the admin calls that take more than this node's shards.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt};

use super::reads::{Fallback, persist};
use super::{Cluster, history};
use crate::async_store::embedded::{TaskClass, blocking};
use crate::catalog::Catalog;
use crate::cluster::peer::files::{self, Files};
use crate::cluster::peer::{said, snapshot};
use crate::cluster::raft::METADATA;
use crate::cluster::replica::take_relay;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::reply::Say;
use crate::cluster::wire::peer::{self, Ranges, copy_piece};
use crate::cluster::wire::{all, own};
use crate::cluster::{patiently, unavailable};
use crate::store::status::shard_statuses;
use crate::{Error, HashRange, Result, Split, SplitPlan, backup};

impl Cluster {
    /// Answers a call about `group`, or about no group in particular.
    pub(in crate::cluster) fn answer(self: &Arc<Self>, group: u64, ask: Ask) -> BoxFuture<'_, Result<Say>> {
        let raft = async move || match group {
            METADATA => Ok(self.metadata_group.clone()),
            shard => Ok::<_, Error>(self.hosted_soon(shard).await?.group.clone()),
        };
        match ask {
            Ask::Append(append) if group == METADATA => self.metadata_group.on_append(append).boxed(),
            Ask::Append(append) => async move {
                let hosted = self.hosted_soon(group).await?;
                self.check_involved(&hosted.shard())?;
                hosted.group.on_append(append).await
            }
            .boxed(),
            Ask::Vote(ballot) => async move { raft().await?.on_ballot(ballot, true).await }.boxed(),
            Ask::PreVote(ballot) => async move { raft().await?.on_ballot(ballot, false).await }.boxed(),
            Ask::Handover(handover) => async move { raft().await?.on_handover(handover).await }.boxed(),
            Ask::ReadEnd(()) => async move { Ok(Say::ReadEnd(raft().await?.read_end(false).await?)) }.boxed(),
            Ask::Relay(relay) => {
                async move { Ok(Say::Relayed(take_relay(&self.core, relay)?.await)) }.boxed()
            }
            Ask::Report(report) => async move { self.hear(report) }.map(|()| Ok(Say::Done(()))).boxed(),
            // These are rarer, and their futures are large.
            ask => self.answer_errand(group, ask).boxed(),
        }
    }

    async fn answer_errand(self: &Arc<Self>, shard: u64, ask: Ask) -> Result<Say> {
        let (core, steward) = (self.core.clone(), self.footing.steward.clone());
        Ok(match ask {
            Ask::Direct(directive) => Say::Directed(self.hosted(shard)?.direct(directive).await?),
            Ask::Tend(tend) => Say::Tended(self.tend(shard, tend.vouched).await?),
            Ask::Digest(audit) => {
                let hosted = self.hosted(shard)?;
                Say::Digest((hosted.shard().part(), hosted.digest(audit).await?).into())
            }
            Ask::Reach(end) => Say::Done(patiently(self.hosted(shard)?.group.reach(end).map(Ok)).await?),
            Ask::Amend(amendment) => Say::Amended(self.amend_as_asked(amendment).await?),
            Ask::FetchHistory(()) => Say::Done(self.require_history(shard).await?),
            Ask::Get(request) => Say::Got(self.get_here(request).await?),
            Ask::Survey(request) => Say::Runs(self.runs_here(request).await?),
            Ask::ReadLog(offset) => Say::Payloads(self.read_log(shard, offset).await?),
            Ask::Incoming(source) => {
                Say::Names(blocking(move || snapshot::incoming(&core.site, shard, source)).await?)
            }
            Ask::Status(()) => {
                let shards =
                    blocking(move || shard_statuses(&core, &steward, |shard| core.leads(shard))).await?;
                Say::Status(own::Status { shards: all(shards), ..Default::default() })
            }
            Ask::Compact(()) => Say::Done(TaskClass::Maintenance.run_blocking(move || core.compact()).await?),
            Ask::Cut(split) => {
                let (split, layout) =
                    (Split::try_from(split)?, self.catch_up(&[self.hosted(shard)?.shard().hashes]).await?);
                Say::Ranges(Ranges {
                    hashes: TaskClass::Read
                        .run_blocking(move || split.ranges(&core, layout.shard(shard)?))
                        .await?,
                })
            }
            Ask::Plan(split) => {
                let (split, layout) =
                    (Split::try_from(split)?, self.catch_up(&[self.hosted(shard)?.shard().hashes]).await?);
                Say::Plan(
                    TaskClass::Read
                        .run_blocking(move || split.plan(&core, layout.shard(shard)?))
                        .await?
                        .into(),
                )
            }
            _ => unreachable!("`answer` takes the others"),
        })
    }

    /// Asks a holder of the shard.
    fn ask_holder(self: &Arc<Self>, shard: u64, ask: Ask) -> Result<Say> {
        let cluster = self.clone();
        let once = move || {
            let (cluster, ask) = (cluster.clone(), ask.clone());
            async move {
                let gone = || crate::error::refused(format_args!("shard {shard} has just been replaced"));
                let reader = cluster.choose_reader(cluster.table().atlas.plot(shard).ok_or_else(gone)?);
                cluster.errand(reader, shard, ask).await
            }
        };
        self.wait_for(persist(once))
    }

    /// The children's ranges, for a split that needs the records of a shard that is elsewhere.
    pub fn cut_far(self: &Arc<Self>, split: &Split) -> Result<Vec<HashRange>> {
        Ok(said!(self.ask_holder(split.shard, Ask::Cut(split.clone().into())), Ranges)?.hashes)
    }

    pub fn plan_far(self: &Arc<Self>, split: &Split) -> Result<SplitPlan> {
        said!(self.ask_holder(split.shard, Ask::Plan(split.clone().into())), Plan).map(Into::into)
    }

    /// On every live node.
    pub fn compact(self: &Arc<Self>) -> Result<()> {
        let (cluster, nodes) = (self.clone(), self.live_reports());
        self.wait_for(async move {
            try_join_all(nodes.iter().map(|report| cluster.errand(report.node, 0, Ask::Compact(()))))
                .await
                .map(drop)
        })
    }

    /// Fills `dest` as [`backup::copy_shards`] does, from whichever nodes hold the shards.
    pub fn copy_shards(self: &Arc<Self>, dest: &Path) -> Result<Catalog> {
        let route = self.locate_blocking(HashRange::ALL, Fallback::OtherReplica)?;
        let cluster = self.clone();
        self.wait_for(async move { cluster.fetch_history().await })?;
        let mut copy = backup::copy_shards(&self.core, &route.here, &[], dest)?;
        for (node, hashes) in route.far {
            let copied = copy.shards.iter().chain(&copy.histories).map(|origin| origin.id).collect();
            let (cluster, dest) = (self.clone(), dest.to_owned());
            let more = self.wait_for(async move {
                let request = peer::CopyRequest { hashes, copied, log: None };
                cluster.fetch_copy(node, request, &dest, None).await
            })?;
            copy.shards.extend(more.shards);
            copy.histories.extend(more.histories);
            copy.remnants.extend(more.remnants);
            copy.next_shard = copy.next_shard.max(more.next_shard);
        }
        copy.shards.sort_by_key(|shard| shard.hashes.min);
        copy.is_sound().then_some(copy).ok_or_else(|| unavailable("the shards changed during the backup"))
    }

    /// Writes the files that `node` sends into `dest`. With a `throttled_shard` they come at the rate of
    /// that shard's handoff.
    pub(super) async fn fetch_copy(
        &self,
        node: crate::NodeId,
        request: peer::CopyRequest,
        dest: &Path,
        throttled_shard: Option<HashRange>,
    ) -> Result<Catalog> {
        self.while_live(node, async {
            let mut pieces = self.peers.copy(node, request).await?;
            loop {
                match pieces.try_next().await?.and_then(|piece| piece.piece) {
                    Some(copy_piece::Piece::Chunk(chunk)) => {
                        if let Some(hashes) = throttled_shard {
                            self.let_in(hashes, chunk.data.len() as u64).await?;
                        }
                        let dest = dest.to_owned();
                        blocking(move || files::write_chunk(&dest, chunk)).await?;
                    }
                    Some(copy_piece::Piece::Catalog(catalog)) => return Ok(catalog),
                    None => return Err(unavailable("the copy was cut short")),
                }
            }
        })
        .await
    }

    pub(in crate::cluster) async fn copy_here(
        self: &Arc<Self>,
        request: peer::CopyRequest,
    ) -> Result<files::Pieces<peer::CopyPiece>> {
        self.catch_up(&request.hashes).await?;
        if request.log.is_none() {
            self.fetch_history().await?;
        }
        let core = self.core.clone();
        let (files, catalog) = TaskClass::Maintenance
            .run_blocking(move || {
                Files::made_by(&core.site, |directory| {
                    if let Some(range) = request.log {
                        return history::checkpoint_log(&core, range, directory).map(|()| Catalog::default());
                    }
                    backup::create_folders(directory)?;
                    backup::copy_shards(&core, &request.hashes, &request.copied, directory)
                })
            })
            .await?;
        let last = futures_util::stream::iter([Ok(copy_piece::Piece::Catalog(catalog))]);
        let pieces = files.chunks().map_ok(copy_piece::Piece::Chunk).chain(last);
        Ok(pieces.map_ok(|piece| peer::CopyPiece { piece: Some(piece) }).boxed())
    }
}
