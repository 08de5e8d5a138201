//! A cluster in the test's own process, whose nodes have failpoints and can be called one by one.

use std::path::{Path, PathBuf};

use shardsplit::{NodeId, Retention, Server, ServerOptions, Store};

use super::in_process::wait_for_live_nodes;
use super::node::options;
use super::processes::new_addresses;
use crate::support::serving::dial_address;
use crate::support::{TempDir, Traps, builder, eventually, temp_dir};

pub struct LocalCluster {
    /// Node `id` is at index `id - 1`.
    nodes: Vec<Node>,
    replication_factor: usize,
    retention: Retention,
    directory: TempDir,
}

struct Node {
    running: Option<(Server, Store, Traps)>,
    directory: PathBuf,
    address: String,
}

impl LocalCluster {
    pub fn start(node_count: usize, replication_factor: usize) -> Self {
        Self::start_with_retention(node_count, replication_factor, Retention::default())
    }

    pub fn start_with_retention(node_count: usize, replication_factor: usize, retention: Retention) -> Self {
        let mut cluster = Self { nodes: Vec::new(), replication_factor, retention, directory: temp_dir() };
        (0..node_count).for_each(|_| cluster.add_node());
        if node_count > 1 {
            wait_for_live_nodes(cluster.get_store(1), node_count);
        }
        cluster
    }

    pub fn add_node(&mut self) {
        self.add_node_in(&self.directory.path().join(self.nodes.len().to_string()));
    }

    /// Returns once every shard has as many replicas as it can get.
    pub fn add_node_in(&mut self, directory: &Path) {
        let seed = self.nodes.iter().find(|node| node.running.is_some()).map(|node| node.address.clone());
        self.nodes.push(Node { running: None, directory: directory.into(), address: new_addresses()(0) });
        let node = self.nodes.len() as NodeId;
        self.serve_node(node, seed, |_| {});
        let expected_count = self.replication_factor.min(self.nodes.len()) as u64;
        eventually("the new replicas vote", || {
            node == 1 || {
                let distribution = self.get_store(node).distribution().unwrap();
                let replica_count: u64 = distribution.nodes.iter().map(|node| node.shards).sum();
                let shard_count = self.get_store(node).shards().unwrap().len() as u64;
                distribution.handoffs.is_empty() && replica_count == expected_count * shard_count
            }
        });
    }

    pub fn stop_node(&mut self, node: NodeId) {
        self.stop_server(node).close().unwrap();
    }

    /// Returns its store, which is still open.
    pub fn stop_server(&mut self, node: NodeId) -> Store {
        let (server, store, _) = self.nodes[node as usize - 1].running.take().unwrap();
        server.stop();
        store
    }

    /// Calls `method` of the admin service on exactly this node, which our client would not.
    pub async fn call_admin(
        &self,
        node: NodeId,
        method: &str,
        request: impl prost::Message + 'static,
    ) -> Result<(), tonic::Status> {
        let mut client = tonic::client::Grpc::new(dial_address(self.get_address(node)).await);
        client.ready().await.unwrap();
        let path = format!("/shardsplit.v1.Admin/{method}").parse().unwrap();
        let response = client.unary(tonic::Request::new(request), path, tonic_prost::ProstCodec::default());
        response.await.map(tonic::Response::into_inner)
    }

    pub fn restart_node(&mut self, node: NodeId) {
        self.restart_node_with(node, |_| {});
    }

    /// Calls `set_traps` before the node serves.
    pub fn restart_node_with(&mut self, node: NodeId, set_traps: impl FnOnce(&Traps)) {
        self.serve_node(node, None, set_traps);
    }

    fn serve_node(&mut self, node: NodeId, seed: Option<String>, set_traps: impl FnOnce(&Traps)) {
        let node = &mut self.nodes[node as usize - 1];
        let (store, traps) = Traps::open_with(builder(&node.directory).feed_retention(self.retention));
        set_traps(&traps);
        let options = ServerOptions { replicas: self.replication_factor, ..options(&node.address, seed) };
        node.running = Some((store.serve(options).unwrap(), store, traps));
    }

    pub fn get_store(&self, node: NodeId) -> &Store {
        &self.nodes[node as usize - 1].running.as_ref().expect("the node is stopped").1
    }

    pub fn get_traps(&self, node: NodeId) -> &Traps {
        &self.nodes[node as usize - 1].running.as_ref().expect("the node is stopped").2
    }

    pub fn get_address(&self, node: NodeId) -> &str {
        &self.nodes[node as usize - 1].address
    }

    /// As `observer` knows it.
    pub fn find_coordinator(&self, observer: NodeId) -> NodeId {
        let mut coordinator = None;
        eventually("there is a coordinator", || {
            let nodes = self.get_store(observer).status().unwrap().nodes;
            coordinator = nodes.iter().find(|node| node.is_coordinator).map(|node| node.id);
            coordinator.is_some()
        });
        coordinator.unwrap()
    }

    /// The faults of `node`, as `observer` knows them, in one string.
    pub fn get_faults(&self, observer: NodeId, node: NodeId) -> String {
        let nodes = self.get_store(observer).status().unwrap().nodes;
        nodes.into_iter().find(|status| status.id == node).unwrap().faults.join("; ")
    }
}
