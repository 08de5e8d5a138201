//! Making a change to the metadata once, however often its request is sent.
//!
//! A node sends a request again when the coordinator changes, and an earlier copy may still be in
//! flight. Applied a second time, either would undo whatever had been changed in between.

use crate::cluster::wire::own::RequestId;
use crate::cluster::wire::peer::Table;
use crate::cluster::wire::peer::amendment::Change;
use crate::cluster::wire::peer::table::CompletedRequest;
use crate::error::refused;
use crate::{ErrorKind, NodeId, Result};

/// A node's request replaces its completed ones, so this is about how many callers are remembered.
const COMPLETED_REQUESTS_MAX: usize = 128;

impl Table {
    /// Returns the outcome of request `id`, after making `change` unless it has been made or refused
    /// before. The inner error is a refusal, which the table records. The outer error is not recorded,
    /// and the table must then be discarded.
    pub fn amend_once(
        &mut self,
        id: Option<RequestId>,
        change: Change,
        is_live: impl Fn(NodeId) -> bool,
    ) -> Result<Result<u64>> {
        let Some(id) = id else { return self.amend(change, is_live).map(Ok) };
        for completed in self.completed_requests.iter().filter(|completed| completed.id.caller == id.caller) {
            if completed.id.number == id.number {
                return Ok(completed
                    .failure
                    .clone()
                    .map_or(Ok(completed.result), |failure| Err(failure.into())));
            }
            if id.number < completed.id.ended_below {
                return Err(refused(format_args!("the caller of request {} has abandoned it", id.number)));
            }
        }

        let mut amended = self.clone();
        let outcome = amended.amend(change, is_live);
        match &outcome {
            Ok(_) => *self = amended,
            // The caller tries again.
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error.clone()),
            Err(_) => {}
        }
        let requests = &mut self.completed_requests;
        requests
            .retain(|completed| completed.id.caller != id.caller || completed.id.number >= id.ended_below);
        let (result, failure) = (outcome.clone().unwrap_or(0), outcome.clone().err().map(Into::into));
        requests.push(CompletedRequest { id, result, failure });
        requests.drain(..requests.len().saturating_sub(COMPLETED_REQUESTS_MAX));
        Ok(outcome)
    }
}
