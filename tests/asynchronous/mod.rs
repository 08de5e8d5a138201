//! `AsyncStore`, embedded and remote.

mod job_errors;
mod queue;
mod reconnecting;
mod same_answers;
