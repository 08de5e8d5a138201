//! Bearer tokens.

use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;

use crate::error::invalid;
use crate::{Error, Result};

const TOKEN_BYTES_MAX: usize = 4096;

/// A secret that a client sends as `authorization: Bearer …`. It parses from text, and never prints.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// The token that is the only text in the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = fs::File::open(path)
            .and_then(|file| std::io::read_to_string(std::io::Read::take(file, 2 * TOKEN_BYTES_MAX as u64)));
        let token = text.map_err(invalid).and_then(|text| text.trim_start_matches('\u{feff}').parse());
        token.map_err(|error| invalid(format_args!("cannot read a token from {}: {error}", path.display())))
    }

    pub(super) fn header(&self) -> AsciiMetadataValue {
        let mut header: AsciiMetadataValue = format!("Bearer {}", self.0).parse().expect("a token is ASCII");
        header.set_sensitive(true);
        header
    }

    /// It takes the same time wherever the two differ.
    pub(super) fn is_in(&self, header: &[u8]) -> bool {
        header.split_at_checked("Bearer ".len()).is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && token.ct_eq(self.0.as_bytes()).into()
        })
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if (1..=TOKEN_BYTES_MAX).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(Self(text.into()));
        }
        Err(invalid("a token is one word of 1 to 4,096 printable ASCII characters"))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
