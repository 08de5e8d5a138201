//! Our client, when its server or the network goes away.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use shardsplit::{AsyncStore, ErrorKind, Event, Failpoint, Remote, Server, ServerOptions};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::support::serving::{on_any_port, serve};
use crate::support::{Traps, kind, load, open, temp_dir};

/// Passes connections on to a server. Naming one, even the same, cuts those that it has.
struct Relay {
    address: SocketAddr,
    target: watch::Sender<SocketAddr>,
}

impl Relay {
    async fn to(server: &Server) -> Self {
        let (listener, (target, targets)) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::channel(server.address()));
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut targets = targets.clone();
                let target = *targets.borrow_and_update();
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(target).await.ok()?;
                    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => Some(()),
                        _ = targets.changed() => None,
                    }
                });
            }
        });
        Self { address, target }
    }

    fn cut_and_go_to(&self, server: &Server) {
        self.target.send_replace(server.address());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_whose_connection_breaks_is_not_sent_again() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let server = serve(&store);
    let relay = Relay::to(&server).await;
    let client = AsyncStore::connect(relay.address).await.unwrap();
    let (stop, own) = (traps.stop_at(Failpoint::WriteSynced), client.clone());
    let put = tokio::spawn(async move { own.put("k", "once").await });
    let stop = stop.reached();
    relay.cut_and_go_to(&server);
    assert_eq!(kind(put.await.unwrap()), ErrorKind::Io);
    drop(stop);
    store.put("later", "").unwrap();
    assert_eq!(client.get_record("k").await.unwrap().unwrap().modifications, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_resumes_on_a_restarted_server_with_each_event_once() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let relay = Relay::to(&server).await;
    let client = AsyncStore::connect(relay.address).await.unwrap();
    let mut feed = client.feed(&client.cursor().await.unwrap());
    let mut next = async || match feed.try_next().await.unwrap() {
        Some(Event::Created(record)) => record.key,
        other => panic!("{other:?}"),
    };
    store.put("a", "").unwrap();
    assert_eq!(next().await, b"a");

    let restarted = serve(&store);
    relay.cut_and_go_to(&restarted);
    server.stop();
    store.put("b", "").unwrap();
    store.split(0).unwrap();
    store.put("c", "").unwrap();
    assert_eq!([next().await, next().await], [b"b", b"c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_whose_connection_breaks_ends_in_an_error() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 100_000);
    let server = serve(&store);
    let relay = Relay::to(&server).await;
    let mut scan = AsyncStore::connect(relay.address).await.unwrap().scan(..);
    scan.try_next().await.unwrap();
    relay.cut_and_go_to(&server);
    assert_eq!(kind(scan.collect::<Vec<_>>().await.pop().unwrap()), ErrorKind::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_go_to_the_leader_that_the_assignments_name() {
    let dir = temp_dir();
    let store = open(&dir);
    let leader = serve(&store);
    let seed = store
        .serve(ServerOptions { advertise: Some(leader.address().to_string()), ..on_any_port() })
        .unwrap();
    // It takes connections, and closes them.
    let dead = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addresses = format!("{},{}", dead.local_addr().unwrap(), seed.address());
    tokio::spawn(async move { while dead.accept().await.is_ok() {} });
    let client = AsyncStore::connect(Remote::new(addresses).patience(Duration::ZERO)).await.unwrap();
    seed.stop();
    client.put("k", "v").await.unwrap();
    assert_eq!(store.get("k").unwrap().unwrap(), b"v");
    store.close().unwrap();
    assert_eq!(kind(client.put("k", "v").await), ErrorKind::Unavailable);
}
