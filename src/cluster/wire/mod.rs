//! The generated messages, and how our types become those of our own service.

/// Converts both ways between two structs that have the same fields.
macro_rules! same_fields {
    (@from $from:ty, $to:ty: $($field:ident),*) => {
        impl From<$from> for $to {
            fn from(other: $from) -> Self {
                Self { $($field: other.$field),* }
            }
        }
    };
    ($ours:ty, $message:ty: $($field:ident),*) => {
        same_fields!(@from $ours, $message: $($field),*);
        same_fields!(@from $message, $ours: $($field),*);
    };
}

mod admin;
mod codec;
mod data;
pub mod error;
mod jobs;
mod store_id;

pub use self::codec::{MESSAGE_BYTES_MAX, PEER_MESSAGE_BYTES_MAX};
pub use self::jobs::{send_manner, take_manner};
pub use self::store_id::StoreId;
use crate::Result;
use crate::error::invalid;

#[allow(clippy::enum_variant_names)]
pub mod oxia {
    use super::codec::Codec;

    tonic::include_proto!("io.oxia.proto.v1");
}

#[allow(private_interfaces)]
pub mod own {
    use super::codec::Codec;

    tonic::include_proto!("shardsplit.v1");
}

#[allow(private_interfaces, dead_code, clippy::large_enum_variant)]
pub mod peer {
    use super::codec::Codec;

    tonic::include_proto!("shardsplit.peer");
}

// The name by which the peers' messages know our own.
use own as v1;

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| invalid(format_args!("the message lacks a valid {name}")))
}

pub fn all<T, U: From<T>>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}

pub fn try_all<T, U: TryFrom<T, Error = crate::Error>>(items: Vec<T>) -> Result<Vec<U>> {
    items.into_iter().map(U::try_from).collect()
}

/// A count that no limit allows stays one that no limit allows.
fn count(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}
