//! Finding the other nodes by their ids after their addresses have changed.
//!
//! While a node is silent, the others probe every address that may lead to it. A probe and its
//! response each name their sender, so one exchange in either direction connects two nodes. An address
//! that a third node reports is only probed: no link is replaced unless its own node says so.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::cluster::client::Link;
use crate::cluster::peer::{failure, request};
use crate::cluster::wire::peer::probe_response::State;
use crate::cluster::wire::peer::{NodeIdentity, ProbeRequest, ProbeResponse};
use crate::cluster::{ServerOptions, unavailable};
use crate::{NodeId, Result};

/// Asks servers what they are. It keeps a connection to each address of its last round.
pub(super) struct Prober {
    options: ServerOptions,
    links: HashMap<String, Link>,
}

impl Prober {
    pub fn new(options: &ServerOptions) -> Self {
        Self { options: options.clone(), links: HashMap::new() }
    }

    /// Probes all `addresses` concurrently, and gives each one election timeout to respond.
    pub async fn probe_all(
        &mut self,
        addresses: impl IntoIterator<Item = String>,
        sender: Option<NodeIdentity>,
    ) -> Vec<(String, Result<ProbeResponse>)> {
        let mut old_links = std::mem::take(&mut self.links);
        let mut probes = Vec::new();
        for address in addresses {
            let link = old_links.remove(&address).map_or_else(|| self.options.dial_peer(&address), Ok);
            self.links.extend(link.iter().map(|link| (address.clone(), link.clone())));
            let (message, probe_timeout) =
                (ProbeRequest { sender: sender.clone() }, self.options.election_timeout);
            probes.push(async move {
                let probe = async {
                    let response = link?.peer().probe(request(message)).await;
                    Ok(response.map_err(|status| failure(&address, status))?.into_inner())
                };
                let response = timeout(probe_timeout, probe).await;
                let response =
                    response.unwrap_or_else(|_| Err(unavailable(format_args!("{address} does not answer"))));
                (address, response)
            });
        }
        join_all(probes).await
    }
}

impl Cluster {
    pub(super) async fn discover_addresses(self: Arc<Self>) {
        let (mut prober, mut reported_addresses) = (Prober::new(&self.peers.options), Vec::new());
        loop {
            let addresses = self.choose_probe_addresses(std::mem::take(&mut reported_addresses));
            for (_, response) in prober.probe_all(addresses, Some(self.identity())).await {
                if let Ok(ProbeResponse { state: Some(State::Member(node)), live_addresses, .. }) = response
                    && node.cluster == self.peers.cluster
                {
                    self.learn_identity(&node);
                    reported_addresses.extend(live_addresses);
                }
            }
            sleep(self.peers.options.beat()).await;
        }
    }

    /// Returns no address while every node is live.
    fn choose_probe_addresses(&self, reported_addresses: Vec<String>) -> BTreeSet<String> {
        let table = self.table();
        let (live, silent): (Vec<_>, Vec<_>) = table.nodes.iter().partition(|node| self.is_live(node.id));
        if silent.is_empty() {
            return BTreeSet::new();
        }
        let last_known =
            silent.iter().flat_map(|node| [Some(node.address.clone()), self.peers.address_of(node.id)]);
        let seeds = self.peers.options.seeds().map(String::from);
        let live_addresses = self.list_live_addresses();
        let mut addresses: BTreeSet<_> =
            last_known.flatten().chain(seeds).chain(reported_addresses).collect();
        addresses.retain(|address| !live_addresses.contains(address));
        // One live node in each round is enough to spread an address, and keeps the traffic linear.
        let live_peers: Vec<NodeId> = live.iter().map(|node| node.id).filter(|&id| id != self.id).collect();
        addresses.extend(fastrand::choice(live_peers).and_then(|id| self.peers.address_of(id)));
        addresses
    }

    pub(in crate::cluster) fn identity(&self) -> NodeIdentity {
        let address = self.peers.address_of(self.id).unwrap_or_default();
        NodeIdentity { cluster: self.peers.cluster, node: self.id, address }
    }

    /// Records the address that another node of this cluster has given for itself.
    pub(in crate::cluster) fn learn_identity(&self, identity: &NodeIdentity) {
        if identity.cluster == self.peers.cluster && identity.node != self.id {
            self.peers.learn_address(identity.node, &identity.address, true);
        }
    }

    /// The addresses of this node and of those that it hears from.
    pub(in crate::cluster) fn list_live_addresses(&self) -> Vec<String> {
        let reports = self.live_reports();
        reports.iter().map(|report| report.address.clone()).chain(self.peers.address_of(self.id)).collect()
    }
}
