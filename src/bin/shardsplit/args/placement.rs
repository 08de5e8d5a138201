//! The arguments of the commands that move shards between nodes. The comments here are their help text.

use shardsplit::{NodeId, ShardId};

#[derive(clap::Args)]
pub struct Move {
    /// The shard's id, as `status` shows it
    pub shard: ShardId,
    /// The id of a node that has a replica of it
    #[arg(long, value_name = "NODE")]
    pub from: NodeId,
    /// The id of one that has none
    #[arg(long, value_name = "NODE")]
    pub to: NodeId,
    /// Copy at most this much a second, such as 50MiB
    #[arg(long, value_name = "RATE", value_parser = super::rate)]
    max_rate: Option<u64>,
}

impl Move {
    pub fn request(&self) -> shardsplit::Move {
        self.max_rate
            .into_iter()
            .fold(shardsplit::Move::of(self.shard, self.from, self.to), shardsplit::Move::max_rate)
    }
}

#[derive(clap::Args)]
pub struct Drain {
    /// The node's id, as `status` shows it. It need not be running
    pub node: NodeId,
    /// Let it have shards again
    #[arg(long)]
    pub undo: bool,
}
