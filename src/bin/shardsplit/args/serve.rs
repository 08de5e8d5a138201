//! The settings of `serve`, as flags and as a file. The comments here are their help text.

use std::net::SocketAddr;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::ValueEnum;
use serde::Deserialize;

#[derive(clap::Args)]
pub struct Serve {
    /// A TOML file of settings, named as these flags are; a flag overrides it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    // These three are flags of every command.
    #[arg(skip)]
    pub dir: Option<PathBuf>,
    #[arg(skip)]
    pub token_file: Option<PathBuf>,
    #[arg(skip)]
    pub insecure: Option<bool>,

    /// Any address but loopback needs TLS and a token [default: 127.0.0.1:6648]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Join the cluster of these nodes, or found one with them. The list may include this node
    #[arg(long, value_name = "HOST:PORT,...")]
    pub join: Option<String>,
    /// How many nodes keep each shard at least, if this one founds a cluster [default: 3]
    #[arg(long, value_name = "N")]
    pub replicas: Option<usize>,
    /// How shards are given to nodes, if this one founds a cluster [default: balanced]
    #[arg(long)]
    pub placement: Option<Placement>,
    /// How much of the shards this node is meant to hold. A ring needs it
    #[arg(long, value_name = "SIZE")]
    pub capacity: Option<ByteSize>,
    /// On a ring, a hash that this node's slice always has [default: by its id]
    #[arg(long, value_name = "HASH", value_parser = super::hash)]
    pub coordinate: Option<u32>,
    /// The ring at which it joins, from 0 to 16 [default: the widest slice that fits]
    #[arg(long, value_name = "N")]
    pub first_ring: Option<u32>,
    /// With less free space, puts to this node's shards are refused [default: a tenth of the disk, up to 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub disk_reserve: Option<ByteSize>,
    /// Whether to even out replicas and leaders [default: true]
    #[arg(long, value_name = "BOOL")]
    pub rebalance: Option<bool>,
    /// Replace the replicas of a node that is silent for so long [default: 600]
    #[arg(long, value_name = "N")]
    pub replace_seconds: Option<u64>,
    /// What each handoff that the cluster starts may copy in a second [default: 100MiB]
    #[arg(long, value_name = "SIZE")]
    pub move_rate: Option<ByteSize>,
    /// Undo a handoff that makes no progress for so long [default: 300]
    #[arg(long, value_name = "N")]
    pub handoff_stall_seconds: Option<u64>,
    /// Undo one that has not committed after so long [default: 21600]
    #[arg(long, value_name = "N")]
    pub handoff_seconds: Option<u64>,
    /// How often a ring samples its nodes, and how soon a failed handoff is tried again [default: 60]
    #[arg(long, value_name = "N")]
    pub tick_seconds: Option<u64>,
    /// How long a node stays at its ring after a handoff [default: 600]
    #[arg(long, value_name = "N")]
    pub dwell_seconds: Option<u64>,
    /// The authority that signs the nodes' certificates, as PEM. A cluster needs it beyond loopback
    #[arg(long, value_name = "FILE")]
    pub peer_ca: Option<PathBuf>,
    /// Replace a leader that is silent for so long, or up to twice that [default: 1000]
    #[arg(long, value_name = "MS")]
    pub election_ms: Option<u64>,
    /// How long a job waits for the last replicas once a quorum is ready [default: 10]
    #[arg(long, value_name = "N")]
    pub grace_seconds: Option<u64>,
    /// How a leader knows that a read is current [default: quorum]
    #[arg(long)]
    pub reads: Option<Reads>,
    /// The address that clients and other nodes are sent to [default: in a cluster --listen, else the one dialled]
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// The server's certificate chain, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// A file with a second token, which admin calls then need [default: the variable SHARDSPLIT_ADMIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub admin_token_file: Option<PathBuf>,
    /// The folder in which clients may make backups
    #[arg(long, value_name = "DIR")]
    pub backup_dir: Option<PathBuf>,
    /// Serve Prometheus metrics here, with no TLS or token
    #[arg(long, value_name = "IP:PORT")]
    pub metrics: Option<SocketAddr>,
    /// How much goes to standard error [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log: Option<Level>,
    /// When a write is acknowledged [default: sync]
    #[arg(long)]
    pub durability: Option<Durability>,
    /// The cache of blocks and hot records [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    pub cache_size: Option<ByteSize>,
    /// The writes that may wait for their commits [default: 64MiB]
    #[arg(long, value_name = "SIZE")]
    pub queue_size: Option<ByteSize>,
    /// Further connections wait [default: 1024]
    #[arg(long, value_name = "N")]
    pub max_connections: Option<usize>,
    /// Open calls of all clients together [default: 16384]
    #[arg(long, value_name = "N")]
    pub max_streams: Option<usize>,
    /// End a scan or a half-sent request whose client does nothing for so long [default: 60]
    #[arg(long, value_name = "N")]
    pub stall_seconds: Option<u64>,
    /// Show merges to Oxia's clients once none has been connected for so long [default: 86400]
    #[arg(long, value_name = "N")]
    pub oxia_map_seconds: Option<u64>,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    /// Once it is synced to the disk
    Sync,
    /// Once the kernel has it; a power cut may take the last second
    Buffered,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    /// Each shard has as many replicas as --replicas says, and the nodes get even loads
    Balanced,
    /// Each node holds one slice of the hashes, as wide as its --capacity allows
    Ring,
}

#[derive(Clone, Copy, Deserialize, PartialEq, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Reads {
    /// It asks a quorum
    Quorum,
    /// It trusts its lease, and so its clock
    Lease,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

impl From<Level> for tracing::Level {
    fn from(level: Level) -> Self {
        match level {
            Level::Error => Self::ERROR,
            Level::Warn => Self::WARN,
            Level::Info => Self::INFO,
            Level::Debug => Self::DEBUG,
        }
    }
}

impl Settings {
    /// Its paths, which a file gives from its own folder.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Self { dir, token_file, tls_cert, tls_key, admin_token_file, backup_dir, peer_ca, .. } = self;
        [dir, token_file, tls_cert, tls_key, admin_token_file, backup_dir, peer_ca].into_iter().flatten()
    }

    /// Takes from `others` what it does not set.
    pub fn or(self, others: Self) -> Self {
        macro_rules! merged {
            ($($field:ident)*) => { Self { $($field: self.$field.or(others.$field)),* } };
        }
        merged!(
            dir token_file insecure listen advertise tls_cert tls_key admin_token_file backup_dir metrics log
            durability cache_size queue_size max_connections max_streams stall_seconds join replicas peer_ca
            election_ms grace_seconds reads placement capacity coordinate first_ring disk_reserve rebalance
            replace_seconds move_rate handoff_stall_seconds handoff_seconds tick_seconds dwell_seconds
            oxia_map_seconds
        )
    }
}
