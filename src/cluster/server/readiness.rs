//! Whether a server may answer clients.
//!
//! A node that has lost its disk looks like a new store, and clients that carry no store id would take
//! it for their cluster. Only the cluster's other nodes know better, and they keep calling its address.
//! So a server that starts empty first waits for such a call, and serves no client once it has had one.

use std::time::Duration;

use event_listener::Event;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::ServerOptions;
use crate::cluster::unavailable;
use crate::cluster::wire::peer::NodeIdentity;
use crate::cluster::wire::peer::probe_response::Joining;
use crate::error::refused;
use crate::{Error, Result};

/// How long a call waits for the server to become ready. Our client gives a server 5 seconds to answer.
const WAIT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Readiness {
    /// Random. By it a node recognizes itself in its `join` list, under any host name.
    pub server_id: u64,
    /// If the store was empty at the start: when every node of a former cluster has had time to call.
    claim_deadline: Option<Instant>,
    /// Fires if a claim comes after clients have been served, as when the whole cluster was down.
    pub late_claim: Event,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// It runs as a node, or has been found to stand alone.
    is_started: bool,
    /// It runs as a node, so no claim concerns it any more.
    is_member: bool,
    claim: Option<Claim>,
    /// Why it has not joined yet.
    join_error: Option<Error>,
    is_candidate: Option<bool>,
    vote: Option<String>,
}

/// A cluster expects one of its nodes at this server's address.
struct Claim {
    cluster_id: u64,
    node_id: u64,
    /// Of the last node of that cluster to probe this server.
    claimant_address: Option<String>,
}

impl Readiness {
    pub fn new(options: &ServerOptions, is_empty: bool) -> Self {
        // No cluster can be waiting for a port that the kernel has only just chosen.
        let is_new_address = options.advertise.is_none() && options.listen.ends_with(":0");
        let claim_window = if is_new_address { Duration::ZERO } else { 2 * options.election_timeout };
        Self {
            server_id: fastrand::u64(..),
            claim_deadline: is_empty.then(|| Instant::now() + claim_window.min(WAIT_TIMEOUT)),
            late_claim: Event::new(),
            state: watch::Sender::default(),
        }
    }

    pub fn mark_started(&self, is_member: bool) {
        self.state.send_modify(|state| (state.is_started, state.is_member) = (true, is_member));
    }

    /// Whether the store was empty at the start, and the server has yet to join a cluster.
    pub fn is_joining(&self) -> bool {
        self.claim_deadline.is_some() && !self.is_started()
    }

    fn is_started(&self) -> bool {
        self.state.borrow().is_started
    }

    /// Notes that a cluster has called for its node `node_id`. A store that had data at the start is
    /// no node that lost its disk, and serves on.
    pub fn record_claim(&self, cluster_id: u64, node_id: u64) {
        let was_serving = self.is_ready();
        let is_first = self.state.send_if_modified(|state| {
            let is_first = self.claim_deadline.is_some() && state.claim.is_none();
            if is_first {
                state.claim = Some(Claim { cluster_id, node_id, claimant_address: None });
            }
            is_first
        });
        if is_first && let Err(error) = self.check_unclaimed() {
            tracing::error!(%error, "refusing all clients");
            if was_serving {
                self.late_claim.notify(usize::MAX);
            }
        }
    }

    /// Keeps the address of `sender`, if it is a node of the cluster that has claimed this server.
    pub fn record_probe(&self, sender: NodeIdentity) {
        self.state.send_modify(|state| {
            if let Some(claim) = state.claim.as_mut().filter(|claim| claim.cluster_id == sender.cluster) {
                claim.claimant_address = Some(sender.address);
            }
        });
    }

    pub fn get_claimant_address(&self) -> Option<String> {
        self.state.borrow().claim.as_ref()?.claimant_address.clone()
    }

    /// Fails if the server stands alone, and a cluster has claimed it.
    fn check_unclaimed(&self) -> Result<()> {
        match &*self.state.borrow() {
            State {
                is_started: true,
                is_member: false,
                claim: Some(Claim { node_id, claimant_address, .. }),
                ..
            } => {
                let seed = claimant_address.as_deref().unwrap_or("and the address of one of its other nodes");
                Err(refused(format_args!(
                    "the server started with an empty store, and a cluster expects its node {node_id} at \
                     this address; start it with --join {seed}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Whether no cluster has called, although one would have by now.
    pub fn is_unclaimed(&self) -> bool {
        self.claim_deadline.is_none_or(|deadline| deadline <= Instant::now())
            && self.state.borrow().claim.is_none()
    }

    /// Whether [`Self::wait_until_ready`] would succeed at once.
    pub fn is_ready(&self) -> bool {
        let is_member = self.state.borrow().is_member;
        is_member || self.is_started() && self.is_unclaimed()
    }

    pub fn set_join_error(&self, error: Error) {
        self.state.send_modify(|state| {
            if state.join_error.as_ref() != Some(&error) {
                tracing::warn!(%error, "has not joined a cluster yet");
            }
            state.join_error = Some(error);
        });
    }

    pub fn set_vote(&self, is_candidate: Option<bool>, vote: Option<String>) {
        self.state.send_modify(|state| (state.is_candidate, state.vote) = (is_candidate, vote));
    }

    /// What a probe is told of a server at `address` that is waiting to join.
    pub fn describe_joining(&self, address: String) -> Joining {
        let state = self.state.borrow();
        let vote = state.vote.clone().filter(|_| state.claim.is_none());
        Joining { address, is_candidate: state.is_candidate, vote }
    }

    /// Returns when the server has started, or else after `duration`.
    pub async fn wait_until_started(&self, duration: Duration) {
        let _ = timeout(duration, self.state.subscribe().wait_for(|state| state.is_started)).await;
    }

    /// Waits up to [`WAIT_TIMEOUT`] for the server to start, and then for the end of the claim window.
    pub async fn wait_until_ready(&self) -> Result<()> {
        if !self.is_started() {
            self.wait_until_started(WAIT_TIMEOUT).await;
        }
        if let State { is_started: false, join_error, .. } = &*self.state.borrow() {
            let cause = join_error.as_ref().map_or("it is starting".into(), Error::to_string);
            return Err(unavailable(format_args!("the server has not joined its cluster: {cause}")));
        }
        if let Some(deadline) = self.claim_deadline.filter(|deadline| *deadline > Instant::now()) {
            let mut state = self.state.subscribe();
            tokio::select! {
                biased;
                _ = state.wait_for(|state| state.is_member || state.claim.is_some()) => {}
                () = sleep_until(deadline) => {}
            }
        }
        self.check_unclaimed()
    }
}
