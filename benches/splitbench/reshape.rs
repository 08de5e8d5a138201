//! The store's jobs, as the scenarios run them.

use anyhow::Result;
use clap::ValueEnum;
use shardsplit::{Report, Split, Store, Strategy};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Reshape {
    /// One shard into two, by copying
    Split,
    /// One shard into as many as --into says
    Into,
    /// Two shards into one
    Merge,
    /// One shard into two, by linking
    Link,
}

impl Reshape {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// On the store that [`Datasets::before`](crate::dataset::Datasets::before) gives.
    pub fn run(self, store: &Store, into: u16) -> Result<Report> {
        Ok(match self {
            Self::Split => store.split(0),
            Self::Into => store.split(Split::of(0).parts(into.into())),
            Self::Merge => store.merge([0, 1]),
            Self::Link => store.split(Split::of(0).strategy(Strategy::Link)),
        }?)
    }
}
