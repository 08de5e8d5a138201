//! The threads and memory of a server process follow its data, not its shards or its watchers.

use futures_util::StreamExt;
use shardsplit::{AsyncStore, Remote, Write};

use super::Shell;
use super::serve::Served;
use crate::support::{PATIENCE, key};

/// A number from the server's `/proc/PID/status`. Sizes are in KiB.
fn read_status_field(served: &Served, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", served.get_process_id())).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap()
}

/// The limit of the blocking pool, and room for the workers, RocksDB's pools and the store's own threads.
fn get_thread_count_max() -> u64 {
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    144 * cores.div_ceil(8) + 8 + 2 * cores + 16
}

async fn start_server(shard_count: usize) -> (Served, AsyncStore, Shell) {
    let host = Shell::new();
    host.ok(&format!("init --shards {shard_count}"));
    let served = Served::start(host.command(["serve"]));
    let client = AsyncStore::connect(Remote::new(&served.address).patience(PATIENCE)).await.unwrap();
    (served, client, host)
}

async fn write_records(client: &AsyncStore, record_count: usize, value_bytes: usize) {
    client
        .write((0..record_count).map(|number| Write::put(key(number), vec![7; value_bytes])))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_write_to_many_shards_takes_few_threads_and_little_memory() {
    let (served, client, _host) = start_server(400).await;
    write_records(&client, 10_000, 100).await;

    // Idle threads stay in the pool for 10 seconds.
    let (thread_count, memory_kib) =
        (read_status_field(&served, "Threads:"), read_status_field(&served, "RssAnon:"));
    assert!(
        thread_count <= get_thread_count_max() && memory_kib < 200 << 10,
        "{thread_count} threads, {memory_kib} KiB"
    );
}

#[tokio::test]
async fn stalled_watchers_share_the_entry_that_they_are_reading() {
    const WATCHER_COUNT: u64 = 20;
    let (served, client, _host) = start_server(1).await;
    let cursor = client.cursor().await.unwrap();
    write_records(&client, 4000, 1000).await;
    let memory_before_kib = read_status_field(&served, "RssAnon:");

    let mut feeds = Vec::new();
    for _ in 0..WATCHER_COUNT {
        // Unread streams would exhaust the window of a shared connection.
        let watcher = AsyncStore::connect(Remote::new(&served.address).patience(PATIENCE)).await.unwrap();
        let mut feed = watcher.feed(&cursor).with_values();
        feed.next().await.unwrap().unwrap();
        feeds.push(feed);
    }
    let growth_kib = read_status_field(&served, "RssAnon:").saturating_sub(memory_before_kib);
    assert!(growth_kib / WATCHER_COUNT < 1536, "{growth_kib} KiB for {WATCHER_COUNT} watchers");
}

/// Each pin blocks a thread until Raft logs on all nodes have synced, which takes threads too.
#[cfg(debug_assertions)]
#[test]
fn more_waiting_calls_than_threads_do_not_deadlock_a_cluster() {
    const CALL_COUNT: usize = 200;
    let dir = crate::support::temp_dir();
    let members = crate::cluster::in_process::three(dir.path());
    let run_calls = async {
        let client = AsyncStore::connect(Remote::new(members[0].address()).patience(PATIENCE)).await?;
        let call = async |number| {
            let (cursor, name) = (client.cursor().await?, format!("pin-{}", number % 4));
            client.pin(&name, &cursor, u64::MAX).await?;
            client.put(key(number), "").await
        };
        futures_util::future::try_join_all((0..CALL_COUNT).map(call)).await
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, run_calls).await }).unwrap().unwrap();
    assert_eq!(members[1].store.scan(..).count(), CALL_COUNT);
}
