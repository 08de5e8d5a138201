//! The write queue: its bound, its threads, and callers that leave.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use shardsplit::{AsyncStore, ErrorKind, Failpoint};
use tokio::runtime::Runtime;

use crate::support::serving::on_any_port;
use crate::support::{PATIENCE, Traps, builder, eventually, key, kind, open, records, temp_dir};

fn runtime_with_one_blocking_thread() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().max_blocking_threads(1).enable_all().build().unwrap()
}

#[tokio::test]
async fn a_write_whose_caller_has_left_keeps_its_room_and_is_done() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let (handle, value) = (AsyncStore::with_queue_bytes(store.clone(), 10_000), [0; 4000]);
    let stop = traps.stop_at(Failpoint::WriteLogged);
    drop(handle.put("never polled", value));
    assert!(handle.put("a", value).now_or_never().is_none());
    assert!(handle.put("b", value).now_or_never().is_none());
    assert_eq!(kind(handle.put("c", value).await), ErrorKind::Busy);

    drop(stop.reached());
    handle.write_when_free([shardsplit::Write::put("larger than the queue", [0; 50_000])]).await.unwrap();
    let keys: Vec<_> = records(&store).into_iter().map(|record| record.key).collect();
    assert_eq!(keys, [&b"a"[..], b"b", b"larger than the queue"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_with_a_full_queue_answers_busy() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let server = store.serve(shardsplit::ServerOptions { queue_bytes: 100, ..on_any_port() }).unwrap();
    let client = AsyncStore::connect(server.address()).await.unwrap();
    let (stop, first) = (traps.stop_at(Failpoint::WriteLogged), client.clone());
    let first = tokio::spawn(async move { first.put("a", "1").await });
    let stop = tokio::task::spawn_blocking(|| stop.reached()).await.unwrap();
    assert_eq!(kind(client.put("b", "2").await), ErrorKind::Busy);
    drop(stop);
    first.await.unwrap().unwrap();
    assert_eq!(records(&store).len(), 1);
}

#[test]
fn thousands_of_writes_wait_at_a_fence_with_no_thread() {
    let (dir, runtime) = (temp_dir(), runtime_with_one_blocking_thread());
    let (store, traps) = Traps::open(&dir);
    let (handle, stop) = (AsyncStore::new(store.clone()), traps.stop_at(Failpoint::FenceLogged));
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    runtime.block_on(async {
        let mut puts: Vec<_> = (0..5000).map(|number| Box::pin(handle.put(key(number), "held"))).collect();
        assert!(puts.iter_mut().all(|put| tokio::task::unconstrained(put).now_or_never().is_none()));
        // This needs the only blocking thread.
        assert_eq!(handle.ceiling("").await.unwrap(), None);
        drop(stop);
        try_join_all(puts).await.unwrap();
    });
    job.wait().unwrap();
    assert_eq!(store.verify().unwrap().digest.records, 5000);
}

#[test]
fn a_blocking_writer_on_the_only_blocking_thread_does_not_wait_for_that_thread() {
    let (dir, runtime) = (temp_dir(), runtime_with_one_blocking_thread());
    let (store, traps) = Traps::open(&dir);
    let (handle, stop) = (AsyncStore::new(store.clone()), traps.stop_at(Failpoint::FenceLogged));
    let (_job, stop) = (store.start_split(0).unwrap(), stop.reached());
    let (own, started) = (store.clone(), Arc::new(std::sync::Barrier::new(2)));
    let has_started = started.clone();
    let blocking = runtime.spawn_blocking(move || (has_started.wait(), own.put("k", "blocking").unwrap()));
    started.wait();
    runtime.block_on(async {
        let mut put = Box::pin(handle.put("k", "async"));
        assert!((&mut put).now_or_never().is_none());
        drop(stop);
        put.await.unwrap();
        blocking.await.unwrap();
    });
    assert_eq!(store.get_record("k").unwrap().unwrap().modifications, 1);
}

#[test]
fn a_queued_write_outlives_its_runtime() {
    let (dir, runtime) = (temp_dir(), runtime_with_one_blocking_thread());
    let (store, traps) = Traps::open(&dir);
    let (handle, stop) = (AsyncStore::new(store.clone()), traps.stop_at(Failpoint::FenceLogged));
    let (_job, stop) = (store.start_split(0).unwrap(), stop.reached());
    runtime.block_on(async { assert!(handle.put("k", "v").now_or_never().is_none()) });
    drop((runtime, stop));
    eventually("the write is done", || store.get("k").unwrap().is_some());
}

#[tokio::test]
async fn a_closed_store_opens_again_at_once() {
    let dir = temp_dir();
    for round in 0..20 {
        let store = AsyncStore::new(open(&dir));
        assert_eq!(
            store.get_record("k").await.unwrap().map(|record| record.modifications + 1).unwrap_or(0),
            round
        );
        store.put("k", "v").await.unwrap();
        let other = store.clone();
        store.close().await.unwrap();
        assert_eq!(kind(other.put("k", "late").await), ErrorKind::Unavailable);
    }
}

#[test]
fn a_shard_that_never_runs_dry_leaves_the_blocking_pool_to_others_too() {
    let (dir, runtime) = (temp_dir(), runtime_with_one_blocking_thread());
    let shared = Arc::new(std::sync::OnceLock::<AsyncStore>::new());
    let (own, go_on) = (Arc::downgrade(&shared), Arc::new(std::sync::atomic::AtomicBool::new(true)));
    let goes_on = go_on.clone();
    // Each commit queues the next write.
    let hook = move |point| {
        if let (Failpoint::WriteLogged, true, Some(shared)) = (point, goes_on.load(SeqCst), own.upgrade()) {
            shared.wait().put("k", "v").now_or_never();
        }
        Ok(())
    };
    let handle = shared.get_or_init(|| AsyncStore::new(builder(&dir).failpoints(hook).open().unwrap()));
    let _end = scopeguard::guard((), |()| go_on.store(false, SeqCst));
    runtime.block_on(async {
        handle.put("k", "v").await.unwrap();
        let scanned = tokio::time::timeout(PATIENCE, handle.ceiling("")).await;
        assert!(scanned.expect("the scan got no thread").unwrap().is_some());
    });
}
