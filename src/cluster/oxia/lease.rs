//! The lease that keeps merges out of the [map of Oxia's clients](crate::oxia_map).
//!
//! Clients have no identity, so a new one cannot be told from one that reconnects, and all share one
//! map. Every server with an open assignments stream renews the lease. It expires once a running server
//! has seen no renewal for its timeout, so an outage of any length does not end it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::async_store::embedded::blocking;
use crate::cluster::server::Node;
use crate::cluster::wire::peer::amendment::Change;
use crate::core::{Core, in_a_cluster};
use crate::oxia_map::OxiaMap;

/// Between two checks of the lease. The lower bound also applies after a failed renewal.
const CHECK_INTERVAL_MIN: Duration = Duration::from_millis(100);
const CHECK_INTERVAL_MAX: Duration = Duration::from_secs(10);

/// One server's part in the lease.
#[derive(Default)]
pub struct Lease {
    /// Each open assignments stream has a clone.
    clients: Arc<()>,
    /// When this server began its last successful renewal. It is locked during a renewal.
    renewed_at: tokio::sync::Mutex<Option<Instant>>,
}

/// The server renews the lease while any of these exists.
pub struct LeaseGuard {
    _client: Arc<()>,
}

/// Leases the map for a client that has not been sent any of it.
pub async fn acquire_lease(node: &Node) -> crate::Result<LeaseGuard> {
    let guard = LeaseGuard { _client: node.oxia.lease.clients.clone() };
    // The client may have seen a finer map on another node.
    node.embedded
        .run(|store| {
            in_a_cluster!(store.core(), cluster => cluster.catch_up_with_table()?);
            Ok(())
        })
        .await?;
    match renew_if_due(node).await {
        // Clients of a store whose disk is full must still be able to read and delete.
        Err(error) if node.cluster().is_none() => tracing::warn!(%error, "cannot renew the Oxia map's lease"),
        renewed => renewed.map_err(crate::cluster::unavailable)?,
    }
    Ok(guard)
}

/// Renews the lease while this server has clients, and ends it when no server has. It never returns.
pub async fn maintain_lease(node: &Node) {
    let mut last_change = (None, Instant::now());
    loop {
        let interval = match check_lease(node, &mut last_change).await {
            Ok(timeout) => (timeout / 8).clamp(CHECK_INTERVAL_MIN, CHECK_INTERVAL_MAX),
            Err(error) => {
                tracing::debug!(%error, "cannot update the Oxia map's lease");
                CHECK_INTERVAL_MIN
            }
        };
        tokio::time::sleep(interval).await;
    }
}

/// `last_change` is the latest `renewal_count`, and when this server first saw it. Returns the timeout.
async fn check_lease(node: &Node, last_change: &mut (Option<u64>, Instant)) -> crate::Result<Duration> {
    let map = read_map(node).await?;
    // Clients cannot stay connected to a node that has no quorum.
    let is_serving = node
        .store()
        .core()
        .cluster()
        .is_ok_and(|cluster| cluster.is_none_or(|cluster| cluster.is_in_touch()));
    if last_change.0 != Some(map.renewal_count) || !is_serving {
        *last_change = (Some(map.renewal_count), Instant::now());
    }
    // The last client can have left up to half a timeout after the last renewal.
    let expiry = Duration::from_millis(map.timeout_ms).mul_f64(1.5);
    if Arc::strong_count(&node.oxia.lease.clients) > 1 {
        renew_if_due(node).await?;
    } else if map.is_leased() && last_change.1.elapsed() >= expiry {
        let renewal_count = map.renewal_count;
        node.embedded.run(move |store| expire_lease(store.core(), renewal_count)).await?;
    }
    Ok(get_timeout(node, &map))
}

async fn renew_if_due(node: &Node) -> crate::Result<()> {
    let mut renewed_at = node.oxia.lease.renewed_at.lock().await;
    let (map, now) = (read_map(node).await?, Instant::now());
    if !map.is_leased() || renewed_at.is_none_or(|instant| now - instant >= get_timeout(node, &map) / 4) {
        let timeout_ms = node.options.oxia_map_timeout.as_millis().try_into().unwrap_or(u64::MAX);
        node.embedded.run(move |store| renew_lease(store.core(), timeout_ms)).await?;
        *renewed_at = Some(now);
    }
    Ok(())
}

/// This server's timeout, unless another server has set a shorter one.
fn get_timeout(node: &Node, map: &OxiaMap) -> Duration {
    let leased = map.is_leased().then(|| Duration::from_millis(map.timeout_ms));
    leased.into_iter().fold(node.options.oxia_map_timeout, Duration::min)
}

async fn read_map(node: &Node) -> crate::Result<OxiaMap> {
    let core = node.store().core().clone();
    blocking(move || Ok(core.catalog.read()?.oxia_map.clone())).await
}

fn renew_lease(core: &Core, timeout_ms: u64) -> crate::Result<()> {
    in_a_cluster!(core, cluster => return cluster.request_blocking(Change::RenewOxiaMap(timeout_ms)).map(drop));
    core.catalog.edit(|catalog| catalog.renew_oxia_map(timeout_ms))
}

fn expire_lease(core: &Core, renewal_count: u64) -> crate::Result<()> {
    in_a_cluster!(core, cluster => return cluster.request_blocking(Change::ExpireOxiaMap(renewal_count)).map(drop));
    core.catalog.edit(|catalog| catalog.oxia_map.expire_lease(renewal_count))
}
