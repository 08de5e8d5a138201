//! Where shards live, and how they move. All here is pure: the clock is passed in, and `cluster`
//! does what it says.
//!
//! The *atlas* names each shard's *holders*. Only a *shift* changes them: one node gains a range of
//! hashes, or one sheds it, or both. The *driver* starts shifts, by the balancer or by the ring's
//! selector, and takes them to their ends. After every step:
//!
//! 1. No shard has fallen below the *floor* of holders. One that began below it can only gain.
//! 2. Every holder votes in its shard's group and keeps its data. So a node enters the group before
//!    the atlas, and leaves the atlas before the group.
//! 3. On a ring, a node holds exactly the shards of its slice.
//! 4. No two shifts overlap.

pub(crate) mod admission;
mod atlas;
mod balancer;
mod driver;
mod obstacle;
mod options;
mod protocol;
mod requests;
mod roaming;
mod run;
mod selector;
mod sight;
#[cfg(test)]
mod simulation;
mod slice;
mod status;

pub(crate) use self::atlas::{Atlas, Host, Plot, Retired};
pub(crate) use self::driver::{Action, Driver, Finding, Inquiry, Question};
pub use self::obstacle::{Obstacle, Reason};
pub use self::options::{PlacementOptions, PlacementRule};
pub(crate) use self::protocol::Command;
pub use self::requests::Move;
pub(crate) use self::requests::{Purpose, Relocation};
pub use self::selector::SelectorOptions;
pub(crate) use self::sight::{Sight, Vitals};
pub use self::status::{Distribution, Handoff, HandoffPhase, NodeShare, NodeState};
