//! Addresses, TLS, tokens and the backup folder.

use std::fs;
use std::time::Duration;

use shardsplit::{AsyncStore, ErrorKind, Remote, ServerOptions, Token};
use tonic::Code;
use tonic_health::pb::health_client::HealthClient;

use crate::support::serving::oxia::oxia_admin_client::OxiaAdminClient;
use crate::support::serving::{Oxia, dial, on_any_port, oxia, serve};
use crate::support::{kind, open, records, shard_ids, temp_dir};

fn token(text: &str) -> Token {
    text.parse().unwrap()
}

#[test]
fn any_address_but_loopback_needs_tls_and_a_token() {
    let dir = temp_dir();
    let (tls_cert, tls_key) = (Some(dir.path().join("cert")), Some(dir.path().join("key")));
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(dir.path().join("cert"), identity.cert.pem()).unwrap();
    fs::write(dir.path().join("key"), identity.signing_key.serialize_pem()).unwrap();
    // `check` binds nothing.
    let open = ServerOptions { listen: "0.0.0.0:0".into(), ..ServerOptions::default() };
    let with_tls = ServerOptions { tls_cert, tls_key, ..open.clone() };
    assert_eq!(kind(open.check()), ErrorKind::Refused);
    assert_eq!(kind(with_tls.check()), ErrorKind::Refused);
    assert_eq!(
        kind(ServerOptions { admin_token: Some(token("t")), ..with_tls.clone() }.check()),
        ErrorKind::Refused
    );
    assert_eq!(kind(ServerOptions { token: Some(token("t")), ..open.clone() }.check()), ErrorKind::Refused);
    ServerOptions { insecure: true, ..open }.check().unwrap();
    let guarded = ServerOptions { token: Some(token("sesame")), ..with_tls };
    guarded.check().unwrap();
    assert!(!format!("{guarded:?}").contains("sesame"));
    assert_eq!(
        kind(ServerOptions { tls_key: guarded.tls_cert.clone(), ..guarded }.check()),
        ErrorKind::Invalid
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_talks_only_to_a_server_that_it_trusts() {
    let dir = temp_dir();
    let [cert, key, other] = ["cert", "key", "other"].map(|name| dir.path().join(name));
    let [identity, stranger] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    fs::write(&cert, identity.cert.pem().replace('\n', "\r\n")).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    fs::write(&other, stranger.cert.pem()).unwrap();
    let options = ServerOptions {
        tls_cert: Some(cert.clone()),
        tls_key: Some(key),
        token: Some(token("t")),
        ..on_any_port()
    };
    let server = open(dir.path().join("store")).serve(options).unwrap();
    let remote = Remote::from(server.address()).token(token("t"));
    AsyncStore::connect(remote.clone().ca_file(cert)).await.unwrap().put("k", "v").await.unwrap();
    for (remote, cause) in [(remote.clone().ca_file(other), "certificate"), (remote, "https://")] {
        let error = AsyncStore::connect(remote).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(cause), "{error}");
    }
    // This is refused before anything is dialled, though it would only reach this machine.
    let bare = Remote::new(format!("0.0.0.0:{}", server.address().port())).token(token("t"));
    assert_eq!(kind(AsyncStore::connect(bare).await), ErrorKind::Refused);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_token_opens_its_own_calls() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = store
        .serve(ServerOptions {
            token: Some(token("user")),
            admin_token: Some(token("root")),
            ..on_any_port()
        })
        .unwrap();
    let remote = Remote::from(server.address()).patience(Duration::ZERO);
    for wrong in [remote.clone(), remote.clone().token(token("use")), remote.clone().token(token("users"))] {
        assert_eq!(kind(AsyncStore::connect(wrong).await), ErrorKind::Refused);
    }
    assert_eq!(Oxia::of(&server).await.list(0).await.unwrap_err().code(), Code::Unauthenticated);
    let mut split = tonic::Request::new(oxia::SplitShardRequest::default());
    split.metadata_mut().insert("authorization", "Bearer user".parse().unwrap());
    assert_eq!(
        OxiaAdminClient::new(dial(&server).await).split_shard(split).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    HealthClient::new(dial(&server).await)
        .check(tonic_health::pb::HealthCheckRequest::default())
        .await
        .unwrap();

    let user = AsyncStore::connect(remote.clone().token(token("user"))).await.unwrap();
    user.put("k", "v").await.unwrap();
    assert_eq!([kind(user.split(0).await), kind(user.status().await)], [ErrorKind::Refused; 2]);
    assert_eq!(shard_ids(&store), [0]);
    let root = AsyncStore::connect(remote.token(token("root"))).await.unwrap();
    root.split(0).await.unwrap();
    assert_eq!(root.get("k").await.unwrap().unwrap(), b"v");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_stays_in_its_folder() {
    let dir = temp_dir();
    let [folder, elsewhere] = ["backups", "elsewhere"].map(|name| dir.path().join(name));
    let store = open(dir.path().join("store"));
    store.put("k", "v").unwrap();
    let without = serve(&store);
    assert_eq!(
        kind(AsyncStore::connect(without.address()).await.unwrap().backup("monday").await),
        ErrorKind::Refused
    );

    let server = store.serve(ServerOptions { backup_dir: Some(folder.clone()), ..on_any_port() }).unwrap();
    let client = AsyncStore::connect(server.address()).await.unwrap();
    client.backup("week/monday").await.unwrap();
    client.backup(folder.join("tuesday")).await.unwrap();
    fs::create_dir(&elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, folder.join("link")).unwrap();
    for path in [
        "",
        ".",
        "../elsewhere",
        "new/../../elsewhere",
        "link",
        "link/below",
        "tuesday",
        elsewhere.to_str().unwrap(),
    ] {
        assert_eq!(kind(client.backup(path).await), ErrorKind::Refused, "{path}");
    }
    assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 0);
    assert_eq!(records(&open(folder.join("week/monday"))), records(&store));
}

#[tokio::test(flavor = "multi_thread")]
async fn health_watches_without_a_token_take_no_place_from_those_with_one() {
    let dir = temp_dir();
    let server =
        open(&dir).serve(ServerOptions { token: Some(token("t")), streams_max: 2, ..on_any_port() }).unwrap();
    let (mut health, request) =
        (HealthClient::new(dial(&server).await), tonic_health::pb::HealthCheckRequest::default);
    let _watches = [health.watch(request()).await.unwrap(), health.watch(request()).await.unwrap()];
    AsyncStore::connect(Remote::from(server.address()).token(token("t"))).await.unwrap();
}
