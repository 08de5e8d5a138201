//! Comparing the replicas of each shard, for `verify` and for handoffs.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Cluster;
use crate::cluster::peer::said;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::control::Step;
use crate::cluster::wire::peer::{Audit, Control, Directive};
use crate::cluster::{RETRY_INTERVAL, patiently, unavailable};
use crate::{Digest, Error, ErrorKind, NodeId, Part, Result, ShardId, Verification};

impl Cluster {
    /// Compares each shard's replicas at one offset. A shard that is replaced meanwhile starts it over.
    pub fn audit(self: &Arc<Self>) -> Result<Verification> {
        let cluster = self.clone();
        self.wait_for(async move {
            loop {
                cluster.catch_up_with_layout().await?;
                if let Some(verification) = cluster.audit_once().await? {
                    return Ok(verification);
                }
            }
        })
    }

    async fn audit_once(self: &Arc<Self>) -> Result<Option<Verification>> {
        let parts: Vec<_> = self.core.layout.load().shards()?.iter().map(|shard| shard.part()).collect();
        let (mut shards, mut compared, mut unreached) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for part in parts {
            // A node that is a holder before the audit is logged has a view of it.
            let holders = || self.table().atlas.plots_in(part.hashes)[0].holders.clone();
            let (nodes, mut agreed) = (holders(), None);
            let Some(audit) = patiently(self.log_audit_at_last(part.id)).await? else { return Ok(None) };
            for (node, digest) in nodes
                .iter()
                .zip(join_all(nodes.iter().map(|&node| self.digest_on(node, part.id, audit))).await)
            {
                match digest {
                    Ok(digest) => {
                        compared.insert(*node);
                        check_same(part, audit, *agreed.get_or_insert((*node, digest)), (*node, digest))?
                    }
                    Err(_) if self.core.layout.load().shard(part.id).is_err() || holders() != nodes => {
                        return Ok(None);
                    }
                    Err(error) if error.kind() == ErrorKind::Unavailable => _ = unreached.insert(*node),
                    Err(error) => {
                        return Err(Error::new(error.kind(), format_args!("on node {node}: {error}")));
                    }
                }
            }
            shards.push((
                part,
                agreed.ok_or_else(|| unavailable(format_args!("no replica of shard {} answers", part.id)))?.1,
            ));
        }
        Ok(Some(Verification {
            compared_nodes: compared.difference(&unreached).copied().collect(),
            unreached_nodes: unreached.into_iter().collect(),
            ..Verification::of(shards)
        }))
    }

    /// `None` if the shard has been replaced.
    async fn log_audit_at_last(self: &Arc<Self>, shard: ShardId) -> Result<Option<Audit>> {
        while self.core.layout.load().shard(shard).is_ok() {
            match self.log_audit(shard).await {
                Ok(audit) => return Ok(Some(audit)),
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
        Ok(None)
    }

    pub(super) async fn log_audit(self: &Arc<Self>, shard: ShardId) -> Result<Audit> {
        let number = fastrand::u64(..);
        let control = Some(Control { step: Some(Step::Audit(number)) });
        Ok(Audit {
            number,
            end: self.direct(shard, Directive { control, ..Directive::default() }).await?.end,
        })
    }

    pub(super) async fn digest_on(
        self: &Arc<Self>,
        node: NodeId,
        shard: ShardId,
        audit: Audit,
    ) -> Result<Digest> {
        if !self.is_live(node) {
            return Err(unavailable("it is not running"));
        }
        let digest = said!(self.errand(node, shard, Ask::Digest(audit)).await, Digest)?;
        <(Part, Digest)>::try_from(digest).map(|(_, digest)| digest)
    }
}

fn check_same(
    shard: Part,
    audit: Audit,
    (one, first): (NodeId, Digest),
    (other, second): (NodeId, Digest),
) -> Result<()> {
    if first == second {
        return Ok(());
    }
    let (shard, offset, counts) = (shard.id, audit.end - 1, (first.records, second.records));
    let message = format!(
        "the replicas of shard {shard} differ at offset {offset}: node {one} has {} records, and node {other} has {}, with another digest",
        counts.0, counts.1
    );
    Err(Error::new(ErrorKind::Corrupt, message))
}
