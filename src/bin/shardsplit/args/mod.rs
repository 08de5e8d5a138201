//! The command line. The comments here are its help text.

mod placement;
mod reshape;
mod serve;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Parser, Subcommand, ValueEnum};
use shardsplit::{Builder, Key, Retention, ShardId};

pub use self::placement::{Drain, Move};
pub use self::reshape::{Config, Merge, Reshard, Split};
use self::reshape::{hash, rate};
pub use self::serve::{Durability, Placement, Reads, Serve, Settings};

const EXIT_STATUS: &str = "Exit status: 0 done; 1 key absent or condition failed; 2 wrong usage, bad input or a \
    refused request; 3 I/O error, corruption, or a store that is locked or unreachable; 130 a job or a cleanup paused by Ctrl-C.";

/// A key-value store on RocksDB whose shards split and merge while they serve.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
pub struct Args {
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The store")]
pub struct Target {
    /// The store's directory
    #[arg(long, global = true)]
    pub dir: Option<PathBuf>,
    /// A server to use instead: HOST:PORT, or https://HOST:PORT for TLS
    #[arg(long, global = true, value_name = "ADDR[,ADDR]")]
    pub server: Option<String>,
    /// A file with the server's token [default: the variable SHARDSPLIT_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Beyond loopback: send the token without TLS, or serve without TLS and a token
    #[arg(long, global = true)]
    pub insecure: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load a temporary store, split it under live writes, and verify it
    Demo(Demo),
    /// Create a store
    Init(Init),
    /// Store a value, and print the record's version
    Put(Put),
    /// Print a value
    Get(Get),
    /// Remove a record
    Delete(Delete),
    /// Remove the records from one key up to, but without, another
    DeleteRange {
        /// The first key to remove
        #[arg(allow_negative_numbers = true)]
        from: OsString,
        /// The first key to keep
        #[arg(allow_negative_numbers = true)]
        to: OsString,
    },
    /// Print records as JSON Lines, in key order
    Scan(Scan),
    /// Store the records of a JSON Lines file, or of a RocksDB
    Import(Import),
    /// Print every record as JSON Lines, which `import` reads back
    Export {
        /// Only this shard's records
        #[arg(long, value_name = "ID")]
        shard: Option<ShardId>,
    },
    /// Print changes as JSON Lines
    Watch(Watch),
    /// Remove a pin, so that the log that it keeps can go
    Unpin {
        /// As `status` shows it
        name: String,
    },
    /// Show the shards, the jobs and the retained log
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Split a shard in two, or in more
    Split(Split),
    /// Merge adjacent shards into one
    Merge(Merge),
    /// Reach a number of even shards from any layout
    Reshard(Reshard),
    /// Show or change when the store splits and merges by itself
    Config(Config),
    /// Move a replica of a shard to another node
    Move(Move),
    /// Hand off all of a node's shards, so that it can be stopped for good
    Drain(Drain),
    /// Draw which hashes each node holds
    Ring {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Stop a server's jobs and its cleanup, until `resume`
    Pause,
    /// Finish the jobs and the cleanup, and apply the policy
    Resume {
        /// Write at most this much a second, such as 50MiB [default: no limit for what was paused]
        #[arg(long, value_name = "RATE", value_parser = rate)]
        max_rate: Option<u64>,
    },
    /// Undo the unfinished jobs, and the handoffs that have not committed
    Cancel,
    /// Read and check everything, and print exact counts and a digest
    Verify {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Free the space of overwritten and deleted records
    Compact,
    /// Copy the store, by hard links where that can be done
    Backup {
        /// A new or empty directory; it then opens with --dir. On a server, a name in its backup folder
        dest: PathBuf,
    },
    /// Fill an empty --dir from a backup, and leave the backup as it is
    Restore {
        /// A backup, or a closed store
        src: PathBuf,
    },
    /// Serve --dir over gRPC, to Oxia's clients and to --server
    Serve(Box<Serve>),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub struct Demo {
    /// How many records to load
    #[arg(long, default_value_t = 1_000_000)]
    pub records: u64,
}

#[derive(clap::Args)]
pub struct Init {
    /// How many shards it starts with
    #[arg(long, value_name = "N", default_value_t = 1)]
    shards: usize,
    /// How its tables are compressed
    #[arg(long, default_value = "lz4")]
    compression: Compression,
    /// For how many seconds changes can be watched
    #[arg(long, value_name = "N", default_value_t = Retention::default().age.as_secs())]
    feed_seconds: u64,
    /// How much log is kept for that
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    feed_bytes: ByteSize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Compression {
    Lz4,
    Zstd,
    None,
}

impl Init {
    pub fn apply(&self, builder: Builder) -> Builder {
        let retention =
            Retention { age: Duration::from_secs(self.feed_seconds), bytes: self.feed_bytes.as_u64() };
        let builder = builder.create_if_missing(true).error_if_exists(true).initial_shards(self.shards);
        builder.feed_retention(retention).compression(match self.compression {
            Compression::Lz4 => shardsplit::Compression::Lz4,
            Compression::Zstd => shardsplit::Compression::Zstd,
            Compression::None => shardsplit::Compression::None,
        })
    }
}

#[derive(clap::Args)]
pub struct RecordId {
    /// The record's key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// The record's partition key; the same key under another one is another record
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    partition_key: Option<OsString>,
}

impl RecordId {
    pub fn key(&self) -> Key<'_> {
        Key {
            key: self.key.as_encoded_bytes(),
            partition_key: self.partition_key.as_ref().map(|p| p.as_encoded_bytes()),
        }
    }
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    pub id: RecordId,
    /// The value to store
    #[arg(allow_negative_numbers = true)]
    pub value: OsString,
    /// Only if the record has this version
    #[arg(long, value_name = "V")]
    pub if_version: Option<u64>,
    /// Only if there is no such record
    #[arg(long, conflicts_with = "if_version")]
    pub if_absent: bool,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    pub id: RecordId,
    /// Print the record as JSON, with its version
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Delete {
    #[command(flatten)]
    pub id: RecordId,
    /// Only if the record has this version
    #[arg(long, value_name = "V")]
    pub if_version: Option<u64>,
}

#[derive(clap::Args)]
pub struct Scan {
    /// Only this key and those above it
    #[arg(long, value_name = "K", allow_hyphen_values = true)]
    pub from: Option<OsString>,
    /// Only keys below this one
    #[arg(long, value_name = "K", allow_hyphen_values = true)]
    pub to: Option<OsString>,
    /// Only keys that begin with this
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    pub prefix: Option<OsString>,
    /// Only the records under this partition key
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    pub partition_key: Option<OsString>,
    /// From the last key to the first
    #[arg(long)]
    pub reverse: bool,
    /// At most this many records
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
}

#[derive(clap::Args)]
pub struct Import {
    /// JSON Lines such as {"key": "a", "value": "b"}, or - for standard input
    #[arg(required_unless_present = "rocksdb", conflicts_with = "rocksdb")]
    pub file: Option<PathBuf>,
    /// Take any JSON objects: this field is the key, and the whole line the value
    #[arg(long, value_name = "F", conflicts_with = "rocksdb")]
    pub key_field: Option<String>,
    /// The field that is the partition key
    #[arg(long, value_name = "G", requires = "key_field", conflicts_with = "rocksdb")]
    pub partition_field: Option<String>,
    /// Copy a closed RocksDB or a checkpoint, without changing it
    #[arg(long, value_name = "PATH")]
    pub rocksdb: Option<PathBuf>,
    /// The column family to copy [default: default]
    #[arg(long, value_name = "NAME", conflicts_with = "file")]
    pub column_family: Option<String>,
    /// Put this before every key, to keep families apart
    #[arg(long, value_name = "P", conflicts_with = "file", allow_hyphen_values = true)]
    pub key_prefix: Option<OsString>,
    /// Make the first N bytes of each source key its partition key
    #[arg(long, value_name = "N", conflicts_with = "file")]
    pub partition_prefix_bytes: Option<usize>,
    /// The directory with the RocksDB's WAL files [default: as its OPTIONS file says]
    #[arg(long, value_name = "DIR", conflicts_with = "file")]
    pub wal_dir: Option<PathBuf>,
    /// Replace records that the store has with a different value, which otherwise refuse the import
    #[arg(long, conflicts_with = "file")]
    pub overwrite: bool,
}

#[derive(clap::Args)]
pub struct Watch {
    /// `start` for the oldest retained change, or the cursor of an event [default: now]
    #[arg(long, value_name = "start|CURSOR")]
    pub from: Option<String>,
    /// Include the values that were put
    #[arg(long)]
    pub values: bool,
    /// End at the last change, and do not wait for more
    #[arg(long)]
    pub no_follow: bool,
}
