//! The transfer engine: it moves the records of source shards into target shards while the sources
//! serve.
//!
//! One [`Splitter`] thread runs the jobs in turn. It copies the sources into table files, tails
//! their logs into what it has copied, and then holds the writers for one synced fence entry. That
//! entry is the job's only commit point. [`Phase`] says what a restart does in each step.

mod chunk;
mod copy;
mod crew;
mod error;
mod failpoint;
mod fence;
mod host;
mod job;
mod ledger;
mod link;
mod pressure;
mod ready;
mod record;
mod replicated;
mod run;
mod site;
mod splitter;
mod staging;
mod transfer;
mod warm;

pub use error::{At, Error, ErrorKind, Result};
#[cfg(debug_assertions)]
pub use failpoint::FailpointHook;
pub use failpoint::{Failpoint, Failpoints};
pub use host::{Heir, Host, ShardId, Source, decode_batch};
pub use job::{Job, JobKind, Phase, Progress, Report, Standing, Timeline};
pub use record::{COUNTER_MAX, Inheritance, JobRecord, Part, Strategy};
pub use site::{
    Site, check_descriptors, check_descriptors_to_split, check_free_bytes, space_needed, space_to_start,
};
pub use splitter::{Settings, Splitter};
