//! How a server is set up, and what it refuses to start with.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};
use tonic::codegen::http::uri::Authority;

use crate::async_store::QUEUE_BYTES_DEFAULT;
use crate::cluster::client::Link;
use crate::error::{invalid, refused};
use crate::{PlacementOptions, Remote, Result, Token};

/// Options for [`Store::serve`](crate::Store::serve). The defaults serve this machine alone.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// As `host:port`; the default is `127.0.0.1:6648`. Any address but loopback needs TLS and a token.
    pub listen: String,
    /// The `host:port` that assignments name. By default a node of a cluster names the address that it
    /// listens on, and a server that stands alone names the one that each client has dialled.
    pub advertise: Option<String>,
    /// A PEM file with the server's certificate, then the rest of its chain.
    pub tls_cert: Option<PathBuf>,
    /// A PEM file with that certificate's private key.
    pub tls_key: Option<PathBuf>,
    /// What every call but a health check must carry.
    pub token: Option<Token>,
    /// What admin calls must carry instead. It is good for the others too.
    pub admin_token: Option<Token>,
    /// Whether to listen on any address without TLS or a token.
    pub insecure: bool,
    /// Where clients may put backups. Without it they can make none.
    pub backup_dir: Option<PathBuf>,
    /// How many bytes of writes may wait for their commits. The default is 64 MiB.
    pub queue_bytes: usize,
    /// Further connections wait. The default is 1,024.
    pub connections_max: usize,
    /// Open calls of all clients together; more are turned away. The default is 16,384.
    pub streams_max: usize,
    /// A scan or a half-sent request is ended if its client does nothing for this long. The default is 1 minute.
    pub stall_timeout: Duration,
    /// Oxia's clients cannot follow a merge, so their shard map shows none until all of them have been
    /// disconnected for this long. It is at least 1 second, and the default is 1 day.
    pub oxia_map_timeout: Duration,
    /// The `host:port` of nodes of the cluster to join, with commas between, or of a server that is to
    /// found one. The store must be empty, or a node of that cluster already.
    ///
    /// The list may include this server, so that all nodes can have the same. Once all listed servers
    /// have started and none is in a cluster, one founds it: the one with data, if there is one.
    pub join: Option<String>,
    /// A PEM file with the authority that has signed every node's certificate, and no one else's.
    /// Nodes need it on any address but loopback.
    pub peer_ca: Option<PathBuf>,
    /// The floor: how many nodes keep each shard at least, if this server comes to found a cluster. The default is 3.
    pub replicas: usize,
    /// A leader that is silent for this long, or up to twice that, is replaced. The default is 1 second.
    pub election_timeout: Duration,
    /// How long a job waits for the last replicas once a quorum is ready. The default is 10 seconds.
    pub grace: Duration,
    /// Whether a leader answers reads without asking a quorum while its lease lasts. That trusts
    /// clocks: a machine that is suspended can then give a stale answer.
    pub lease_reads: bool,
    /// Which nodes keep which shards.
    pub placement: PlacementOptions,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:6648".into(),
            advertise: None,
            tls_cert: None,
            tls_key: None,
            token: None,
            admin_token: None,
            insecure: false,
            backup_dir: None,
            queue_bytes: QUEUE_BYTES_DEFAULT,
            connections_max: 1024,
            streams_max: 16_384,
            stall_timeout: Duration::from_mins(1),
            oxia_map_timeout: Duration::from_hours(24),
            join: None,
            peer_ca: None,
            replicas: 3,
            election_timeout: Duration::from_secs(1),
            grace: Duration::from_secs(10),
            lease_reads: false,
            placement: PlacementOptions::default(),
        }
    }
}

impl ServerOptions {
    /// Fails as [`Store::serve`](crate::Store::serve) would if they make no sense, or are unsafe.
    pub fn check(&self) -> Result<()> {
        let addresses = self.checked_addresses()?;
        for seed in self.seeds() {
            self.address_for_peers(addresses[0])?;
            self.peer_remote().check_peer(seed)?;
        }
        self.tls().map(drop)
    }

    /// The addresses in `join`.
    pub(in crate::cluster) fn seeds(&self) -> impl Iterator<Item = &str> {
        self.join.iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    pub(super) fn checked_addresses(&self) -> Result<Vec<SocketAddr>> {
        self.placement.check()?;
        let addresses = self.listen.to_socket_addrs().map(Vec::from_iter);
        let addresses = addresses
            .map_err(|error| invalid(format!("{:?} is no HOST:PORT to listen on: {error}", self.listen)))?;
        let is_guarded = self.tls_cert.is_some() && self.token.is_some();
        if !is_guarded && !self.insecure && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(refused(format!(
                "{} is not loopback, so it needs a TLS certificate and a token; or allow anyone in with `insecure`",
                self.listen
            )));
        }
        let has_port =
            |address: &String| address.parse::<Authority>().is_ok_and(|address| address.port().is_some());
        let limits = [self.queue_bytes, self.connections_max, self.streams_max];
        let rules = [
            (self.tls_cert.is_some() == self.tls_key.is_some(), "TLS needs both a certificate and its key"),
            (self.advertise.iter().all(has_port), "the address to advertise must be HOST:PORT"),
            (
                limits.iter().all(|limit| (1..=u32::MAX as usize).contains(limit)),
                "each limit is from 1 to 4,294,967,295",
            ),
            (
                self.peer_ca.is_none() || self.tls_cert.is_some(),
                "with an authority for peers, a node needs its own certificate",
            ),
            (
                self.oxia_map_timeout >= Duration::from_secs(1),
                "the Oxia map's timeout must be at least 1 second",
            ),
            ((1..=9).contains(&self.replicas), "a shard has from 1 to 9 replicas"),
            (
                (100..=5000).contains(&self.election_timeout.as_millis()),
                "the election timeout is from 100 ms to 5 seconds",
            ),
            (!addresses.is_empty(), "the address to listen on names no host"),
            (!self.stall_timeout.is_zero(), "the stall timeout must be above zero"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(addresses), |(_, rule)| Err(invalid(rule)))
    }

    pub(super) fn tls(&self) -> Result<Option<TlsAcceptor>> {
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        let unusable = |path: &Path, what, error: &dyn std::fmt::Display| {
            invalid(format!("{} holds no usable {what}: {error}", path.display()))
        };
        let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
        let chain = chain.map_err(|error| unusable(cert, "certificate", &error))?;
        let secret =
            PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, "private key", &error))?;
        // `ring` has no post-quantum key exchange, but the other provider adds minutes to every build.
        #[allow(deprecated)]
        let provider = Arc::new(crypto::ring::default_provider());
        // Clients share the port, and need no certificate.
        let verify_peers = |path: &PathBuf| {
            let mut authorities = RootCertStore::empty();
            for authority in CertificateDer::pem_file_iter(path)? {
                authorities.add(authority?)?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
            Ok::<_, tonic::codegen::StdError>(verifier.allow_unauthenticated().build()?)
        };
        let verifier = self
            .peer_ca
            .as_ref()
            .map(|path| verify_peers(path).map_err(|error| unusable(path, "authority", &error)));
        let verifier = verifier.transpose()?.unwrap_or_else(WebPkiClientVerifier::no_client_auth);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_client_cert_verifier(verifier).with_single_cert(chain, secret))
            .map_err(|error| unusable(cert, "certificate for that key", &error))?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Some(Arc::new(config).into()))
    }

    /// Between two heartbeats.
    pub(in crate::cluster) fn beat(&self) -> Duration {
        self.election_timeout / 3
    }

    /// Where the other nodes reach a server that is `bound` so, if they may at all.
    pub(super) fn address_for_peers(&self, bound: SocketAddr) -> Result<String> {
        if self.peer_ca.is_none() && (self.tls_cert.is_some() || !bound.ip().is_loopback()) {
            return Err(refused(
                "beyond loopback, or with TLS, nodes must prove themselves by certificates; set `peer-ca`",
            ));
        }
        let own = || (!bound.ip().is_unspecified()).then(|| bound.to_string());
        let address = self.advertise.clone().or_else(own);
        address.ok_or_else(|| {
            refused(format!("{} is no address that other nodes can dial; set `advertise`", bound.ip()))
        })
    }

    fn peer_remote(&self) -> Remote {
        match (&self.peer_ca, self.tls_cert.clone().zip(self.tls_key.clone())) {
            (Some(authority), Some(identity)) => Remote::peer(Some(identity)).ca_file(authority),
            _ => self
                .admin_token
                .iter()
                .chain(&self.token)
                .take(1)
                .cloned()
                .fold(Remote::peer(None), Remote::token),
        }
    }

    pub(in crate::cluster) fn dial_peer(&self, address: &str) -> Result<Link> {
        let remote = self.peer_remote();
        remote.link(remote.check_peer(address)?, self.peer_ca.is_some())
    }

    /// What to pass to `--server` on this machine.
    pub(super) fn address_for_operators(&self, mut bound: SocketAddr) -> String {
        if bound.ip().is_unspecified() {
            bound.set_ip(if bound.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let scheme = if self.tls_cert.is_some() { "https://" } else { "" };
        format!("{scheme}{}", self.advertise.clone().unwrap_or(bound.to_string()))
    }
}
