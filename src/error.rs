//! The errors that most modules give.

use std::fmt::Display;

use crate::{Error, ErrorKind};

pub(crate) fn refused(message: impl Display) -> Error {
    Error::new(ErrorKind::Refused, message)
}

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
