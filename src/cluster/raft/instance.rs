//! One run of openraft on a group's log and state machine. A storage error ends it.

use std::sync::Arc;

use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::{Config, Raft, SnapshotPolicy};

use super::Types;
use super::machine::Machine;
use super::network::Network;
use crate::cluster::ServerOptions;
use crate::{Error, ErrorKind, Result};

pub struct Instance {
    pub raft: Raft<Types, Machine>,
    pub machine: Machine,
}

impl Instance {
    pub async fn start(network: Network, machine: Machine) -> Result<Self> {
        let (node, config) = (network.peers.own, create_config(&network.peers.options));
        let log = network.log.clone();
        let raft = Raft::new(node, Arc::new(config), network, log, machine.clone()).await;
        Ok(Self { raft: raft.map_err(|error| Error::new(ErrorKind::Io, error))?, machine })
    }

    /// Neither the log nor the state machine changes after this.
    pub async fn shut_down(&self) {
        let _ = self.raft.shutdown().await;
        let machine = self.machine.clone();
        let _ = crate::async_store::embedded::blocking(move || {
            machine.close();
            Ok(())
        })
        .await;
    }

    /// Why it has ended, unless it runs or was shut down.
    pub fn get_fault(&self) -> Option<String> {
        let mut metrics = self.raft.metrics();
        drop(metrics.borrow_and_update());
        // A task that panics closes the channel, and publishes no error.
        let has_ended = matches!(metrics.changed().now_or_never(), Some(Err(_)));
        match &metrics.borrow_watched().running_state {
            Ok(()) => has_ended.then(|| Fatal::<Types>::Panicked.to_string()),
            Err(Fatal::Stopped) => None,
            Err(error) => Some(error.to_string()),
        }
    }
}

/// A follower campaigns once its leader has been silent for the lease, which openraft takes from
/// `election_timeout_max`, *plus* a random election timeout. A split vote costs one timeout more.
/// These shares make that 1.1 to 1.3 times `options.election_timeout`, and under twice with the retry.
fn create_config(options: &ServerOptions) -> Config {
    let election_ms = options.election_timeout.as_millis() as u64;
    let heartbeat_ms = options.beat().as_millis() as u64;
    Config {
        election_timeout_min: election_ms * 45 / 100,
        election_timeout_max: election_ms * 65 / 100,
        // One timer ticks for all groups, so that their heartbeats share packets.
        enable_tick: false,
        // openraft ignores a tick that comes sooner than this.
        heartbeat_interval: heartbeat_ms / 2,
        heartbeat_min_interval: Some(heartbeat_ms / 4),
        enable_pre_vote: Some(true),
        backoff: Some(format!("5ms 10ms ...{heartbeat_ms}ms")),
        // The feed's retention decides what is purged.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::PATIENCE;

    #[test]
    fn failover_takes_one_to_two_election_timeouts() {
        for election_ms in [100, 1000, 5000] {
            let election_timeout = Duration::from_millis(election_ms);
            let options = ServerOptions { election_timeout, ..ServerOptions::default() };
            let config = create_config(&options).validate().unwrap();
            let lease_ms = config.election_timeout_max;
            assert!(lease_ms + config.election_timeout_min >= election_ms);
            assert!(lease_ms + 2 * config.election_timeout_max <= 2 * election_ms);
            assert!(2 * election_timeout <= PATIENCE, "a request must outlast a failover");
            // A leader refuses writes while its lease has lapsed.
            let heartbeat_gap_ms = options.beat().as_millis() as u64 + config.heartbeat_min_interval.unwrap();
            assert!(heartbeat_gap_ms < lease_ms);
        }
    }
}
