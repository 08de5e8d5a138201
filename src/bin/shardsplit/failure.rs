//! How a command fails: a message, and an exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use shardsplit::ErrorKind;

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    /// The key is absent, or a condition failed.
    pub fn unmet(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    /// Wrong usage, bad input or a refused request.
    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, message: message.to_string() }
    }

    /// An I/O error, corruption, or a locked store.
    pub fn fault(message: impl Display) -> Self {
        Self { status: 3, message: message.to_string() }
    }

    /// What a shell reports of a command that Ctrl-C ended.
    pub fn interrupted(message: impl Display) -> Self {
        Self { status: 130, message: message.to_string() }
    }

    pub fn adding(self, more: impl Display) -> Self {
        Self { message: format!("{}{more}", self.message), ..self }
    }

    /// For work that the user did not ask for, a refusal is no failure.
    pub fn note_if_refused(self) -> Result {
        if self.status != 2 {
            return Err(self);
        }
        note(self.message);
        Ok(())
    }

    pub fn report(self) -> ExitCode {
        if self.status != 0 {
            note(format_args!("shardsplit: {}", self.message));
        }
        self.status.into()
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

impl From<shardsplit::Error> for Failure {
    fn from(error: shardsplit::Error) -> Self {
        match error.kind() {
            ErrorKind::Conflict => Self::unmet(error),
            ErrorKind::Invalid | ErrorKind::Refused | ErrorKind::Expired | ErrorKind::Cancelled => {
                Self::usage(error)
            }
            _ => Self::fault(error),
        }
    }
}

/// An error in writing the results. Whoever closed the pipe has had enough, which is no failure.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self { status: 0, message: String::new() },
            _ => Self::fault(format_args!("cannot write the output: {error}")),
        }
    }
}
