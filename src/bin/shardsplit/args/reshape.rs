//! The arguments of the commands that change the layout. The comments here are their help text.

use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use shardsplit::{Policy, ShardId};

#[derive(clap::Args)]
pub struct Split {
    /// The shard's id, as `status` shows it
    shard: ShardId,
    /// The last hash of each child but the last, in decimal or as 0x… [default: the middle]
    #[arg(long, value_name = "HASH[,HASH...]", value_parser = hash, value_delimiter = ',')]
    at: Vec<u32>,
    /// Make this many children, up to 256
    #[arg(long, value_name = "N", conflicts_with = "at")]
    into: Option<usize>,
    /// Give the children equal bytes, or equal shares of the recent requests
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "bytes", conflicts_with = "at")]
    balanced: Option<Balance>,
    /// How the children are made
    #[arg(long, default_value = "copy")]
    strategy: Strategy,
    /// In a cluster, then move the children to different nodes
    #[arg(long)]
    pub spread: bool,
    /// After a link, end at once, and leave the cleanup to `resume`
    #[arg(long)]
    pub no_cleanup: bool,
    #[command(flatten)]
    manner: Manner,
    /// Print the children's sizes and the space needed, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Balance {
    Bytes,
    Load,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// Copy the records; the children are clean from the start
    Copy,
    /// Share the parent's files, which is instant and needs little space, then clean up
    Link,
}

#[derive(clap::Args)]
struct Manner {
    /// Write at most this much a second, such as 50MiB
    #[arg(long, value_name = "RATE", value_parser = rate)]
    max_rate: Option<u64>,
    /// Compare digests of the old shards and the new ones before those take over
    #[arg(long)]
    verify: bool,
}

impl Split {
    pub fn request(&self) -> shardsplit::Split {
        use shardsplit::Split;
        let split = Split::of(self.shard).spread(self.spread).verify(self.manner.verify).strategy(match self
            .strategy
        {
            Strategy::Copy => shardsplit::Strategy::Copy,
            Strategy::Link => shardsplit::Strategy::Link,
        });
        let balance = self.balanced.map(|balance| match balance {
            Balance::Bytes => shardsplit::Balance::Bytes,
            Balance::Load => shardsplit::Balance::Load,
        });
        let split = self.at.iter().copied().fold(split, Split::at);
        let split = self.into.into_iter().fold(split, Split::parts);
        let split = balance.into_iter().fold(split, Split::balanced);
        self.manner.max_rate.into_iter().fold(split, Split::max_rate)
    }
}

#[derive(clap::Args)]
pub struct Merge {
    /// Their ids, as `status` shows them
    #[arg(value_name = "SHARD", required = true, num_args = 2..)]
    shards: Vec<ShardId>,
    #[command(flatten)]
    manner: Manner,
}

impl Merge {
    pub fn request(&self) -> shardsplit::Merge {
        let merge = shardsplit::Merge::of(self.shards.iter().copied()).verify(self.manner.verify);
        self.manner.max_rate.into_iter().fold(merge, shardsplit::Merge::max_rate)
    }
}

#[derive(clap::Args)]
pub struct Reshard {
    /// How many shards the store is to have
    #[arg(value_name = "N")]
    pub shards: usize,
    #[command(flatten)]
    manner: Manner,
    /// Print the steps and the space that they need, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Reshard {
    pub fn request(&self) -> shardsplit::Reshard {
        let reshard = shardsplit::Reshard::to(self.shards).verify(self.manner.verify);
        self.manner.max_rate.into_iter().fold(reshard, shardsplit::Reshard::max_rate)
    }
}

#[derive(clap::Args)]
pub struct Config {
    /// Split a shard whose live records take more than this, such as 1GiB
    #[arg(long, value_name = "SIZE|off", value_parser = split_size)]
    split_size: Option<Setting>,
    /// Split a shard that has more reads and writes than this in a second
    #[arg(long, value_name = "N|off", value_parser = split_rate)]
    split_rate: Option<Setting>,
    /// Merge neighbours that together take less; `auto` is a quarter of the split size
    #[arg(long, value_name = "SIZE|auto|off", value_parser = merge_size)]
    merge_size: Option<Setting>,
    /// How long a shard must stay past a threshold, such as 30s
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    hold: Option<Duration>,
    /// How long a new shard is left alone, such as 5min
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    cooldown: Option<Duration>,
    /// Merge to no fewer shards
    #[arg(long, value_name = "N")]
    min_shards: Option<usize>,
    /// Split to no more shards
    #[arg(long, value_name = "N")]
    max_shards: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// A number, or the word that unsets it.
#[derive(Clone, Copy)]
struct Setting(Option<u64>);

impl Config {
    pub fn apply(&self, policy: Policy) -> Policy {
        let set = |setting: Option<Setting>, stored| setting.map_or(stored, |setting| setting.0);
        Policy {
            split_bytes: set(self.split_size, policy.split_bytes),
            split_requests: set(self.split_rate, policy.split_requests),
            merge_bytes: set(self.merge_size, policy.merge_bytes),
            hold: self.hold.unwrap_or(policy.hold),
            cooldown: self.cooldown.unwrap_or(policy.cooldown),
            shards_min: self.min_shards.unwrap_or(policy.shards_min),
            shards_max: self.max_shards.unwrap_or(policy.shards_max),
        }
    }
}

fn size(text: &str) -> Option<u64> {
    text.parse::<ByteSize>().ok().map(|size| size.as_u64())
}

fn split_size(text: &str) -> Result<Setting, &'static str> {
    match text {
        "off" => Ok(Setting(None)),
        _ => size(text).map(|bytes| Setting(Some(bytes))).ok_or("give a size such as 1GiB, or `off`"),
    }
}

fn merge_size(text: &str) -> Result<Setting, &'static str> {
    match text {
        "auto" => Ok(Setting(None)),
        "off" => Ok(Setting(Some(0))),
        _ => split_size(text).map_err(|_| "give a size such as 256MiB, `auto` or `off`"),
    }
}

fn split_rate(text: &str) -> Result<Setting, &'static str> {
    match text {
        "off" => Ok(Setting(None)),
        _ => text.parse().map(|rate| Setting(Some(rate))).map_err(|_| "give a whole number, or `off`"),
    }
}

pub fn hash(text: &str) -> Result<u32, &'static str> {
    let parsed =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16));
    parsed.map_err(|_| "a hash is a number from 0 to 4294967295")
}

pub fn rate(text: &str) -> Result<u64, &'static str> {
    let bytes = size(text.strip_suffix("/s").unwrap_or(text));
    bytes.filter(|&bytes| bytes > 0).ok_or("a rate is a size above zero, such as 50MiB")
}
