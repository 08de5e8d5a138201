//! Who may be a node.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use shardsplit::{AsyncStore, ErrorKind, Remote, ServerOptions};
use tonic::Request;

use super::exactly_once::raw_call;
use super::in_process::Member;
use super::node::options;
use crate::support::{kind, open, temp_dir};

#[track_caller]
fn assert_refused<T>(outcome: shardsplit::Result<T>, cause: &str) {
    let error = outcome.err().expect("it was let in");
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(cause), "{error}");
}

#[test]
fn a_store_with_records_or_of_another_cluster_cannot_join() {
    let dir = temp_dir();
    let [one, other] = ["one", "other"].map(|name| Member::first(open(dir.path().join(name))));
    let used = open(dir.path().join("used"));
    used.put("kept", "").unwrap();
    assert_refused(used.serve(one.options_to_join()), "has been written to");
    assert!(used.get("kept").unwrap().is_some() && one.store.status().unwrap().nodes.is_empty());

    let (_second, Member { server, store }) = (one.grow(dir.path(), 1), other.grow(dir.path(), 1).remove(0));
    drop(server);
    assert_refused(store.serve(one.options_to_join()), "another cluster");
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_of_another_version_cluster_or_node_are_refused() {
    let dir = temp_dir();
    let first = Member::first(open(dir.path().join("first")));
    let _second = first.grow(dir.path(), 1);
    let cases = [
        ("Join", "1", "not version 1"),
        ("Exchange", "1", "not version 1"),
        ("Exchange", "2", "cluster"),
        ("Install", "2", "cluster"),
    ];
    for (call, version, cause) in cases {
        let mut request = Request::new(());
        for (name, value) in
            [("shardsplit-protocol", version), ("shardsplit-cluster", "5"), ("shardsplit-node", "1")]
        {
            request.metadata_mut().insert(name, value.parse().unwrap());
        }
        let path = format!("/shardsplit.peer.Peer/{call}").leak();
        let status = raw_call::<(), ()>(&first.address(), path, request).await.unwrap_err();
        assert!(
            status.code() == tonic::Code::FailedPrecondition && status.message().contains(cause),
            "{status}"
        );
    }
}

#[test]
fn on_loopback_a_node_needs_the_admin_token() {
    let dir = temp_dir();
    let guarded = |options, admin: &str| ServerOptions {
        token: "data".parse().ok(),
        admin_token: admin.parse().ok(),
        ..options
    };
    let first = Member::serve(open(dir.path().join("first")), guarded(options("127.0.0.1:0", None), "admin"));
    let store = open(dir.path().join("second"));
    assert_refused(store.serve(guarded(first.options_to_join(), "")), "admin token");
    let _second = Member::serve(store, guarded(first.options_to_join(), "admin"));
    first.await_voters(2);
}

#[test]
fn beyond_loopback_nodes_need_certificates_whatever_else_is_allowed() {
    // `check` binds and dials nothing.
    let lax = ServerOptions { insecure: true, ..ServerOptions::default() };
    assert_refused(
        ServerOptions { join: Some("node.invalid:6648".into()), ..lax.clone() }.check(),
        "peer-ca",
    );
    let listening =
        ServerOptions { listen: "0.0.0.0:0".into(), join: Some("127.0.0.1:6648".into()), ..lax.clone() };
    assert_refused(listening.check(), "peer-ca");
    assert_eq!(kind(ServerOptions { peer_ca: Some("ca.pem".into()), ..lax }.check()), ErrorKind::Invalid);
}

/// Writes a new authority to `dir`, and returns options with a certificate that it has signed.
fn certified(dir: &Path, name: &str) -> ServerOptions {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let (authority, key) = (
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let cert = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let save = |part, pem: String| {
        Some(dir.join(format!("{name}-{part}"))).inspect(|path| fs::write(path, pem).unwrap())
    };
    ServerOptions {
        peer_ca: save("ca", authority.pem()),
        tls_cert: save("cert", cert.pem()),
        tls_key: save("key", key.serialize_pem()),
        token: "secret".parse().ok(),
        ..options("127.0.0.1:0", None)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_prove_themselves_by_certificates_and_clients_need_none() {
    let dir = temp_dir();
    let (ours, theirs) = (certified(dir.path(), "ours"), certified(dir.path(), "theirs"));
    let first = Member::serve(open(dir.path().join("first")), ours.clone());

    // Neither the token nor another authority's certificate makes a node.
    let read = |path: &Option<std::path::PathBuf>| fs::read(path.as_ref().unwrap()).unwrap();
    let trusting = tonic::transport::ClientTlsConfig::new()
        .ca_certificate(tonic::transport::Certificate::from_pem(read(&ours.peer_ca)));
    let stranger = trusting
        .clone()
        .identity(tonic::transport::Identity::from_pem(read(&theirs.tls_cert), read(&theirs.tls_key)));
    for tls in [trusting, stranger] {
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("https://{}", first.address())).unwrap();
        let (mut client, mut request) =
            (tonic::client::Grpc::new(endpoint.tls_config(tls).unwrap().connect_lazy()), Request::new(()));
        request.metadata_mut().insert("authorization", "Bearer secret".parse().unwrap());
        request.metadata_mut().insert("shardsplit-protocol", 2.into());
        client.ready().await.unwrap();
        let path = "/shardsplit.peer.Peer/Join".parse().unwrap();
        assert!(client.unary::<(), (), _>(request, path, tonic_prost::ProstCodec::default()).await.is_err());
    }
    assert!(first.store.status().unwrap().nodes.is_empty());

    let second = Member::serve(
        open(dir.path().join("second")),
        ServerOptions { join: Some(first.address()), ..ours.clone() },
    );
    first.await_voters(2);
    let remote = Remote::new(second.address()).ca_file(ours.peer_ca.unwrap()).token(ours.token.unwrap());
    let client = AsyncStore::connect(remote).await.unwrap();
    client.put("a", "1").await.unwrap();
    assert_eq!(client.verify().await.unwrap().compared_nodes, [1, 2]);
}
