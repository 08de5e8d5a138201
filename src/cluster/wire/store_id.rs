//! The store id in the metadata of requests and responses.

use std::fmt;

use tonic::codegen::http::{HeaderMap, HeaderName, HeaderValue};

const STORE_HEADER: HeaderName = HeaderName::from_static("shardsplit-store");

/// The same on all nodes of a cluster. A backup gets its own when it is first opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreId(pub u64);

impl StoreId {
    /// `None` if the header is absent or malformed.
    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        u64::from_str_radix(headers.get(STORE_HEADER)?.to_str().ok()?, 16).ok().map(Self)
    }

    /// Fails with a message if `headers` have the header, and it does not name this store.
    pub fn check_request(self, headers: &HeaderMap) -> Result<(), String> {
        match headers.get(STORE_HEADER) {
            Some(expected) if Self::from_headers(headers) != Some(self) => Err(format!(
                "this server has store {self}, and not store {}",
                expected.as_bytes().escape_ascii()
            )),
            _ => Ok(()),
        }
    }

    pub fn insert_into(self, headers: &mut HeaderMap) {
        headers.insert(STORE_HEADER, HeaderValue::try_from(self.to_string()).expect("hex digits are ASCII"));
    }
}

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
