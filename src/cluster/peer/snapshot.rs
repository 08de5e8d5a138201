//! Sending a shard as the files of a checkpoint, and making a database of them at the other end.
//!
//! The receiver links each whole table into `incoming`, under the database that it came from. A table
//! never changes, so a transfer that is cut short goes on with those that are missing.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::ready;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use shardsplit_split::{At, Failpoint, Site};
use shardsplit_storage::{Db, Role};
use shardsplit_wal::sync_dir;
use tempfile::TempDir;
use tonic::Streaming;

use super::files::{Files, confine, write_chunk};
use super::{Lane, Peers, failure, said};
use crate::async_store::embedded::{TaskClass, blocking};
use crate::catalog::{CleanupRecord, ShardRecord};
use crate::cluster::raft::Image;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::snapshot_piece::{Header, Piece};
use crate::cluster::wire::peer::{self, Names, SnapshotPiece, Source};
use crate::cluster::{Cluster, unavailable};
use crate::error::invalid;
use crate::{ErrorKind, NodeId, Part, Result, ShardId};

/// The tables of a transfer that has stood still for so long are deleted.
const INCOMING_AGE_MAX: Duration = Duration::from_hours(1);

impl Peers {
    /// Returns the receiver's vote.
    pub async fn send_snapshot(
        &self,
        node: NodeId,
        group: u64,
        vote: peer::Vote,
        image: Image,
    ) -> Result<peer::Vote> {
        let (link, mut header) = (self.link(node)?, Header { group, vote, ..Header::default() });
        let (files, _place) = match image {
            Image::Metadata(member) => {
                header.metadata = Some(*member);
                (None, None)
            }
            Image::Promised(shard) => {
                let places = self.known.read()[&node].snapshot_places.clone();
                let (place, site) = (places.acquire_owned().await, self.site.clone());
                header.source = Source { node: self.own, generation: generation_of(shard.db.path()) };
                let there =
                    said!(self.call(node, Lane::Errand, group, Ask::Incoming(header.source)).await, Names)?
                        .names;
                let cut = TaskClass::Maintenance
                    .run_blocking(move || Files::made_by(&site, |folder| shard.checkpoint(folder)))
                    .await;
                let (mut files, cleanup) =
                    cut.inspect_err(|error| tracing::warn!(shard = group, %error, "cannot cut a snapshot"))?;
                header.kept = files.unread.extract_if(.., |name| there.contains(name)).collect();
                header.cleanup = cleanup;
                (Some(files), Some(place))
            }
            Image::Received { .. } => unreachable!("a state machine only promises its shard"),
        };
        let (mut client, request) = (link.peer(), self.addressee(node).request(pieces(header, files)));
        let vote = client.install(request).boxed().await;
        vote.map(tonic::Response::into_inner).map_err(|status| failure(&link.address, status))
    }
}

/// After an error the stream ends without its last piece, and the receiver says so.
fn pieces(header: Header, files: Option<Files>) -> impl Stream<Item = SnapshotPiece> + Send + 'static {
    let chunks = stream::iter(files).flat_map(Files::chunks).map_ok(Piece::Chunk);
    let pieces =
        stream::iter([Ok(Piece::Header(header))]).chain(chunks).chain(stream::iter([Ok(Piece::End(()))]));
    pieces.take_while(|piece| ready(piece.is_ok())).map(|piece| SnapshotPiece { piece: piece.ok() })
}

pub(super) async fn receive(
    cluster: &Arc<Cluster>,
    mut pieces: Streaming<SnapshotPiece>,
) -> Result<peer::Vote> {
    let site = cluster.core.site.clone();
    let mut next = async || {
        let piece = pieces.message().await.map_err(|status| unavailable(status.message()))?;
        site.failpoints.reach(Failpoint::PeerContacted).map_err(unavailable)?;
        piece.and_then(|piece| piece.piece).ok_or_else(|| unavailable("the snapshot was cut short"))
    };
    let Piece::Header(Header { group, vote, metadata, cleanup, source, kept }) = next().await? else {
        return Err(invalid("a snapshot begins with its header"));
    };
    if let Some(member) = metadata {
        return cluster
            .metadata_group
            .install(vote, (&member.applied).into(), Image::Metadata(member.into()))
            .await;
    }
    let part = cluster.awaiting_snapshot(group)?.shard().part();
    let receive_files = async {
        let own_site = site.clone();
        let reception = Arc::new(blocking(move || Reception::begin(&own_site, part, source, &kept)).await?);
        while let Piece::Chunk(chunk) = next().await? {
            cluster.let_in(part.hashes, chunk.data.len() as u64).await?;
            let (reception, site) = (reception.clone(), site.clone());
            blocking(move || reception.take(&site, chunk)).await?;
        }
        let Reception { folder, incoming } = Arc::into_inner(reception).expect("each write has ended");
        let site = site.clone();
        blocking(move || Site::remove(&incoming).and_then(|()| open(&site, part, folder, cleanup))).await
    };
    let image = receive_files.await.inspect_err(|error| {
        if error.kind() == ErrorKind::Io {
            cluster.faults.record_for_shard(part, format_args!("cannot store a snapshot: {error}"));
        }
    })?;
    // The install must not be left half done if the sender hangs up.
    tokio::spawn(cluster.clone().install_snapshot(group, vote, image)).await.map_err(unavailable)?
}

struct Reception {
    folder: TempDir,
    incoming: PathBuf,
}

impl Reception {
    fn begin(site: &Site, shard: Part, source: Source, kept: &[String]) -> Result<Self> {
        let (folder, incoming) = (new_folder(site, shard)?, incoming_path(site, shard.id, source));
        let mut others =
            list_incoming(site)?.into_iter().filter(|(id, path)| *id == shard.id && *path != incoming);
        others.try_for_each(|(_, path)| Site::remove(&path))?;
        for name in kept {
            fs::hard_link(confine(&incoming, name)?, confine(folder.path(), name)?).at(&incoming)?;
        }
        Ok(Self { folder, incoming })
    }

    fn take(&self, site: &Site, chunk: peer::Chunk) -> Result<()> {
        let name = chunk.file.clone();
        if let Some(table) = write_chunk(self.folder.path(), chunk)?.filter(|_| name.ends_with(".sst")) {
            // Without the link, the table would only be sent again.
            let _ = fs::create_dir_all(&self.incoming)
                .and_then(|()| fs::hard_link(table, self.incoming.join(name)));
            site.failpoints.pass(Failpoint::TableReceived);
        }
        Ok(())
    }
}

fn incoming_path(site: &Site, shard: ShardId, Source { node, generation }: Source) -> PathBuf {
    site.dir.join("incoming").join(format!("{shard}.{node}-{generation}"))
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()).at(folder),
    }
}

fn list_incoming(site: &Site) -> Result<Vec<(ShardId, PathBuf)>> {
    let with_shard = |path: PathBuf| Some((path.file_stem()?.to_str()?.parse().ok()?, path));
    Ok(list(&site.dir.join("incoming"))?.into_iter().filter_map(with_shard).collect())
}

/// The tables that this node has of an earlier snapshot from `source`.
pub fn incoming(site: &Site, shard: ShardId, source: Source) -> Result<Names> {
    let tables = list(&incoming_path(site, shard, source))?;
    Ok(Names { names: tables.iter().filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect() })
}

/// Deletes the tables of transfers that will not go on.
pub fn sweep_incoming(site: &Site, is_wanted: impl Fn(ShardId) -> bool) -> Result<()> {
    let age = |path: &Path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
    let mut vain = list_incoming(site)?
        .into_iter()
        .filter(|(shard, path)| !is_wanted(*shard) || age(path) > Some(INCOMING_AGE_MAX));
    vain.try_for_each(|(_, path)| Site::remove(&path))
}

/// Where the shard's next database will be, so that installing it moves nothing.
pub fn new_folder(site: &Site, shard: Part) -> Result<TempDir> {
    let path =
        ShardRecord { id: shard.id, generation: fastrand::u64(2..), ..ShardRecord::default() }.db_path(site);
    let name = path.file_name().unwrap_or_default();
    tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in(site.databases()).at(&path)
}

pub fn generation_of(database: &Path) -> u64 {
    database.extension().and_then(|generation| generation.to_str()?.parse().ok()).unwrap_or(0)
}

pub fn open(site: &Site, shard: Part, folder: TempDir, cleanup: Option<CleanupRecord>) -> Result<Image> {
    let db = open_database(site, shard, folder.path(), cleanup)?;
    site.failpoints.pass(Failpoint::SnapshotReceived);
    Ok(Image::Received { db, cleanup, folder })
}

/// Makes the checkpoint in `directory` durable, and opens it.
pub fn open_database(
    site: &Site,
    shard: Part,
    directory: &Path,
    cleanup: Option<CleanupRecord>,
) -> Result<Arc<Db>> {
    [directory, &site.databases()].into_iter().try_for_each(|dir| sync_dir(dir).at(dir))?;
    Ok(match cleanup {
        Some(cleanup) if cleanup.sharers > 1 => {
            site.engine.open_linked(directory, shard.hashes, Role::Serving)
        }
        _ => site.engine.open(directory, shard.hashes, Role::Serving),
    }?)
}
