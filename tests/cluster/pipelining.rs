//! Writes that stream in while a new leader opens its term.

use std::time::Duration;

use shardsplit::Failpoint;

use super::in_process::Member;
use super::node::options;
use crate::support::serving::{Oxia, put, puts};
use crate::support::{Traps, temp_dir};

/// The first batch is void, and must not be built on: the term's blank has the id that it would have had.
#[tokio::test(flavor = "multi_thread")]
async fn they_keep_their_order() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(dir.path().join("first"));
    let first = Member::serve(
        store.clone(),
        shardsplit::ServerOptions { replicas: 1, ..options("127.0.0.1:0", None) },
    );
    let _second = Member::serve(crate::support::open(dir.path().join("second")), first.options_to_join());
    store.put("other", "").unwrap();
    drop(first);
    let opening = traps.stop_at(Failpoint::TermOpened);
    let first = Member::serve(store, options("127.0.0.1:0", None));
    let opening = opening.reached();

    let (requests, mut responses) = Oxia::of(&first.server).await.write_stream(0).await;
    for number in 0..1000 {
        requests.send(puts([put("key", &number.to_string())])).unwrap();
        std::thread::sleep(Duration::from_micros(100));
    }
    drop(opening);
    for number in 0..1000 {
        let stamp = responses.message().await.unwrap().unwrap().puts[0].version.unwrap();
        assert_eq!(stamp.modifications_count, number);
    }
    assert_eq!(first.store.get("key").unwrap().unwrap(), b"999");
}
