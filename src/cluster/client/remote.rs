//! Naming a server, and dialling it.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, fs};

use tonic::codegen::http::uri::Authority;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};

use super::store_channel::StoreChannel;
use crate::cluster::wire::own::admin_client::AdminClient;
use crate::cluster::wire::own::data_client::DataClient;
use crate::cluster::wire::peer::peer_client::PeerClient;
use crate::cluster::wire::{MESSAGE_BYTES_MAX, PEER_MESSAGE_BYTES_MAX, StoreId};
use crate::error::{invalid, refused};
use crate::{Result, Token};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server that vanishes without a word is noticed after twice this.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PEER_PING_INTERVAL: Duration = Duration::from_secs(3);
/// What a server may send ahead of a stream's reader. Unread streams share the connection's window,
/// so that is as large as HTTP/2 allows, or a few of them would stop all calls.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;

/// How to reach a server, for [`AsyncStore::connect`](crate::AsyncStore::connect). An address
/// converts into one with the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct Remote {
    addresses: String,
    token: Option<Token>,
    ca_file: Option<PathBuf>,
    insecure: bool,
    pub(super) patience: Duration,
    /// The certificate and the key by which a node proves itself.
    identity: Option<(PathBuf, PathBuf)>,
    ping_interval: Duration,
}

impl Remote {
    /// `host:port`, or `https://host:port` for TLS. Several, with commas between, must be of one store.
    pub fn new(addresses: impl Into<String>) -> Self {
        Self {
            addresses: addresses.into(),
            token: None,
            ca_file: None,
            insecure: false,
            patience: Duration::from_secs(30),
            identity: None,
            ping_interval: PING_INTERVAL,
        }
    }

    /// How one node reaches the others.
    pub(in crate::cluster) fn peer(identity: Option<(PathBuf, PathBuf)>) -> Self {
        Self { identity, ping_interval: PEER_PING_INTERVAL, ..Self::new("") }
    }

    /// The `host:port` of `address`, if a node may dial that.
    pub(in crate::cluster) fn check_peer<'a>(&self, address: &'a str) -> Result<&'a str> {
        let address = address.strip_prefix("https://").unwrap_or(address);
        match self.identity.is_some() || is_loopback(&authority(address)?) {
            true => Ok(address),
            false => Err(refused(format!(
                "{address} is not loopback, so nodes must prove themselves by certificates; set `peer-ca`"
            ))),
        }
    }

    /// Sends `token` with every call. That needs TLS, unless the server is on loopback.
    pub fn token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Uses TLS, and trusts the certificates in this PEM file in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// Whether to send the token over any network without TLS.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// For how long a call is retried while its server is away, or its shard has no quorum. The default
    /// is 30 seconds. A node waits 10 seconds for a quorum, and a call's first attempt is not cut short.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub(super) fn seeds(&self) -> Result<Vec<Link>> {
        let seed = |address: &str| match address.strip_prefix("https://") {
            Some(address) => self.link(address, true),
            None => self.link(address.strip_prefix("http://").unwrap_or(address), self.ca_file.is_some()),
        };
        self.addresses.split(',').map(|address| seed(address.trim().trim_end_matches('/'))).collect()
    }

    /// It connects when it is first used, and again whenever it must.
    pub(in crate::cluster) fn link(&self, address: &str, has_tls: bool) -> Result<Link> {
        let authority = authority(address)?;
        if self.token.is_some() && !has_tls && !is_loopback(&authority) && !self.insecure {
            return Err(refused(format!(
                "the token would cross the network unencrypted; use https://{address}, or allow that with `insecure`"
            )));
        }
        let endpoint = Endpoint::from_shared(format!("http{}://{address}", if has_tls { "s" } else { "" }));
        let mut endpoint = endpoint
            .map_err(invalid)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(self.ping_interval)
            .keep_alive_timeout(self.ping_interval)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if has_tls {
            let tls = self.trust()?.domain_name(host(&authority)).timeout(CONNECT_TIMEOUT);
            endpoint =
                endpoint.tls_config(tls).map_err(|error| invalid(format!("cannot set up TLS: {error:?}")))?;
        }
        let bearer = Bearer(self.token.as_ref().map(Token::header));
        let channel = StoreChannel { channel: endpoint.connect_lazy(), store_id: None };
        Ok(Link { address: address.into(), has_tls, channel, bearer })
    }

    fn trust(&self) -> Result<ClientTlsConfig> {
        let Some(path) = &self.ca_file else { return Ok(ClientTlsConfig::new().with_native_roots()) };
        let read = |path: &PathBuf| {
            fs::read(path).map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))
        };
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?));
        Ok(match &self.identity {
            Some((cert, key)) => tls.identity(Identity::from_pem(read(cert)?, read(key)?)),
            None => tls,
        })
    }
}

fn authority(address: &str) -> Result<Authority> {
    // A user name or a password would be left out of the connection, and shown in messages.
    let parsed =
        address.parse::<Authority>().ok().filter(|parsed| parsed.port().is_some() && !address.contains('@'));
    parsed.ok_or_else(|| invalid("a server's address is HOST:PORT, such as 127.0.0.1:6648"))
}

fn host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}

fn is_loopback(authority: &Authority) -> bool {
    host(authority) == "localhost" || host(authority).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl From<&str> for Remote {
    fn from(addresses: &str) -> Self {
        Self::new(addresses)
    }
}

impl From<String> for Remote {
    fn from(addresses: String) -> Self {
        Self::new(addresses)
    }
}

impl From<SocketAddr> for Remote {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.to_string())
    }
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// A connection to one server. Clones share it.
#[derive(Clone)]
pub struct Link {
    pub address: String,
    pub has_tls: bool,
    channel: StoreChannel,
    bearer: Bearer,
}

type Transport = InterceptedService<StoreChannel, Bearer>;

impl Link {
    /// The same connection, for calls that only the store `store_id` may answer.
    pub(super) fn with_store_id(mut self, store_id: Option<StoreId>) -> Self {
        self.channel.store_id = store_id;
        self
    }

    fn transport(&self) -> Transport {
        InterceptedService::new(self.channel.clone(), self.bearer.clone())
    }

    pub fn data(&self) -> DataClient<Transport> {
        DataClient::new(self.transport()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn admin(&self) -> AdminClient<Transport> {
        AdminClient::new(self.transport()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn peer(&self) -> PeerClient<Transport> {
        PeerClient::new(self.transport()).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX)
    }

    /// For a server that takes the connection, and then makes no sense.
    pub fn advice(&self) -> &'static str {
        if self.has_tls { "" } else { " (if it uses TLS, begin its address with https://)" }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}
