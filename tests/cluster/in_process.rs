//! Nodes in the test's own process, for what needs no crash.

use std::path::Path;

use shardsplit::{Server, ServerOptions, Store};

use super::node::options;
use super::processes::new_addresses;
use crate::support::{eventually, open};

pub struct Member {
    pub server: Server,
    pub store: Store,
}

impl Member {
    /// It stands alone until another joins it.
    pub fn first(store: Store) -> Self {
        Self::serve(store, options(&new_addresses()(0), None))
    }

    pub fn serve(store: Store, options: ServerOptions) -> Self {
        Self { server: store.serve(options).unwrap(), store }
    }

    pub fn address(&self) -> String {
        self.server.address().to_string()
    }

    pub fn options_to_join(&self) -> ServerOptions {
        options(&new_addresses()(0), Some(self.address()))
    }

    /// Adds so many nodes in `dir`, and waits until each shard has as many voters as it will get.
    pub fn grow(&self, dir: &Path, nodes: usize) -> Vec<Self> {
        let join = |_| Self::serve(open(tempfile::tempdir_in(dir).unwrap().keep()), self.options_to_join());
        let added = (0..nodes).map(join).collect();
        self.await_voters(3.min(nodes + 1));
        added
    }

    pub fn await_voters(&self, voters: usize) {
        eventually("the new replicas vote", || {
            let now = self.store.distribution().unwrap();
            let replicas: u64 = now.nodes.iter().map(|node| node.shards).sum();
            now.handoffs.is_empty() && replicas as usize == voters * self.store.shards().unwrap().len()
        });
    }

    /// Takes one record out of its only shard, behind its back.
    pub fn restarted_without(self, key: &str) -> Self {
        self.store.get(key).unwrap().unwrap();
        self.store.compact().unwrap();
        let (address, path) = (self.address(), self.store.dir().to_owned());
        drop(self);
        let database = std::fs::read_dir(path.join("shards")).unwrap().next().unwrap().unwrap().path();
        let rocks = shardsplit::rocksdb::DB::open_default(database).unwrap();
        rocks.delete(shardsplit::Key::new(key).encode(0)).and_then(|()| rocks.flush()).unwrap();
        drop(rocks);
        Self::serve(open(path), options(&address, None))
    }
}

/// Three nodes around an empty store.
pub fn three(dir: &Path) -> Vec<Member> {
    let first = Member::first(open(dir.join("first")));
    let others = first.grow(dir, 2);
    [first].into_iter().chain(others).collect()
}

/// The place of the node that leads the first shard.
pub fn leader_among(members: &[Member]) -> usize {
    let mut place = None;
    eventually("it has a leader", || {
        let status = members[0].store.status().unwrap();
        let leader = status.shards[0].placement.as_ref().and_then(|placement| placement.leader);
        let node = status.nodes.iter().find(|node| Some(node.id) == leader);
        place = node.and_then(|node| members.iter().position(|member| member.address() == node.address));
        place.is_some()
    });
    place.unwrap()
}

/// A move is refused until the coordinator has had the first report of its destination.
pub fn wait_for_live_nodes(coordinator: &Store, expected_count: usize) {
    eventually("every node has reported", || {
        let nodes = coordinator.distribution().unwrap().nodes;
        nodes.iter().filter(|node| node.is_live).count() == expected_count
    });
}
