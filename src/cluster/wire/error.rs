//! Errors on the wire.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::own;
use crate::{Error, ErrorKind, ShardId};

const OWN_DOMAIN: &str = "shardsplit";
const OXIA_DOMAIN: &str = "oxia.io";
const TURNED_AWAY: &str = "RESOURCE_UNAVAILABLE";
const NOT_LEADER: &str = "NODE_IS_NOT_LEADER";
/// A message travels in a header, and clients limit those.
const MESSAGE_CHARS_MAX: usize = 600;

/// The first is for any that is not listed.
const KINDS: [(ErrorKind, own::ErrorKind, Code); 9] = [
    (ErrorKind::Io, own::ErrorKind::Io, Code::Internal),
    (ErrorKind::Invalid, own::ErrorKind::Invalid, Code::InvalidArgument),
    (ErrorKind::Conflict, own::ErrorKind::Conflict, Code::FailedPrecondition),
    (ErrorKind::Refused, own::ErrorKind::Refused, Code::FailedPrecondition),
    (ErrorKind::Expired, own::ErrorKind::Expired, Code::OutOfRange),
    (ErrorKind::Cancelled, own::ErrorKind::Cancelled, Code::FailedPrecondition),
    (ErrorKind::Busy, own::ErrorKind::Busy, Code::ResourceExhausted),
    (ErrorKind::Unavailable, own::ErrorKind::Unavailable, Code::Unavailable),
    (ErrorKind::Corrupt, own::ErrorKind::Corrupt, Code::DataLoss),
];

fn on_the_wire(error: &Error) -> (own::ErrorKind, Code) {
    let (_, kind, code) = KINDS.into_iter().find(|(kind, ..)| *kind == error.kind()).unwrap_or(KINDS[0]);
    (kind, code)
}

fn off_the_wire(kind: own::ErrorKind, message: &str) -> Error {
    Error::new(KINDS.into_iter().find(|(_, own, _)| *own == kind).unwrap_or(KINDS[0]).0, message)
}

impl From<Error> for own::Failure {
    fn from(error: Error) -> Self {
        Self { kind: on_the_wire(&error).0.into(), message: error.to_string() }
    }
}

impl From<own::Failure> for Error {
    fn from(failure: own::Failure) -> Self {
        off_the_wire(failure.kind(), &failure.message)
    }
}

fn with_reason(code: Code, domain: &str, reason: &str, message: &str) -> Status {
    with_info(code, ErrorDetails::with_error_info(reason, domain, HashMap::new()), message)
}

fn with_info(code: Code, info: ErrorDetails, message: &str) -> Status {
    let message: String = message.chars().take(MESSAGE_CHARS_MAX).collect();
    Status::with_error_details(code, message, info)
}

/// How the store's errors are sent.
pub fn failed(error: Error) -> Status {
    log_if_fault(&error);
    to_status(&error)
}

/// Logs a request's error, if the operator may have to act on it.
pub fn log_if_fault(error: &Error) {
    if matches!(error.kind(), ErrorKind::Io | ErrorKind::Corrupt) {
        tracing::error!(%error, "a request failed");
    }
}

pub fn to_status(error: &Error) -> Status {
    let (kind, code) = on_the_wire(error);
    with_reason(code, OWN_DOMAIN, kind.as_str_name(), &error.to_string())
}

/// An error that Oxia's clients know by its `reason`.
pub fn oxia(code: Code, reason: &str, message: &str) -> Status {
    with_reason(code, OXIA_DOMAIN, reason, message)
}

/// Nothing of the request was done, and every client may send it again.
pub fn turned_away(why: &str) -> Status {
    oxia(Code::Unavailable, TURNED_AWAY, why)
}

/// Like [`turned_away`], with a hint that Oxia's clients follow.
pub fn not_leader(shard: ShardId, leader: &str) -> Status {
    let hint = HashMap::from([("shard".into(), shard.to_string()), ("leader".into(), leader.into())]);
    let info = ErrorDetails::with_error_info(NOT_LEADER, OXIA_DOMAIN, hint);
    with_info(Code::Aborted, info, &format!("this node does not lead shard {shard}; ask {leader}"))
}

/// What a client can tell of a call that failed.
pub enum Fate {
    /// This is the server's answer.
    Answered(Error),
    /// The server has done nothing of it.
    Undelivered(String),
    /// The connection broke, and the server may have done it.
    Unknown(String),
}

impl From<Status> for Fate {
    fn from(status: Status) -> Self {
        let (info, message) = (status.get_details_error_info(), status.message());
        let causes = || std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
        let root_cause = || causes().last().map_or(message.into(), ToString::to_string);
        let answer = |kind, message: &str| Self::Answered(Error::new(kind, message));
        match (info.as_ref().map(|info| (info.domain.as_str(), info.reason.as_str())), status.code()) {
            (Some((OWN_DOMAIN, reason)), _) => Self::Answered(off_the_wire(
                own::ErrorKind::from_str_name(reason).unwrap_or_default(),
                message,
            )),
            (Some((OXIA_DOMAIN, TURNED_AWAY | NOT_LEADER)), _) => Self::Undelivered(message.into()),
            _ if causes().any(|cause| cause.is::<tonic::ConnectError>()) => Self::Undelivered(root_cause()),
            _ if causes().next().is_some() => Self::Unknown(root_cause()),
            (_, Code::Unauthenticated | Code::PermissionDenied) => answer(ErrorKind::Refused, message),
            (_, Code::InvalidArgument | Code::OutOfRange) => answer(ErrorKind::Invalid, message),
            (_, Code::Unimplemented) => {
                answer(ErrorKind::Refused, "the server is not shardsplit, or too old for this")
            }
            _ => Self::Unknown(message.into()),
        }
    }
}
