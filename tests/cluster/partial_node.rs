//! Clusters whose nodes each hold only some of the shards.

use std::path::Path;

use futures_util::future::{join_all, try_join_all};
use shardsplit::{AsyncStore, ErrorKind, Move, ServerOptions, Write};

use super::in_process::{Member, wait_for_live_nodes};
use super::node::options;
use super::processes::new_addresses;
use crate::command::Shell;
use crate::support::{PATIENCE, builder, eventually, left, open, right, temp_dir};

/// Starts three nodes with one replica of each shard: the lower half of the hashes on node 3, and the
/// upper half on node 1. Each half has one record.
fn start_nodes(directory: &Path) -> [Member; 3] {
    let address_of = new_addresses();
    let members = [0, 1, 2].map(|index| {
        let options = ServerOptions {
            replicas: 1,
            backup_dir: Some(directory.join(format!("backups-{index}"))),
            ..options(&address_of(index), (index > 0).then(|| address_of(0)))
        };
        let store = builder(directory.join(index.to_string())).initial_shards(2).open().unwrap();
        Member::serve(store, options)
    });
    let store = &members[0].store;
    wait_for_live_nodes(store, members.len());
    store.write([left("stored"), right("stored")].map(|key| Write::put(key, "value"))).unwrap();
    store.move_shard(Move::of(0, 1, 3)).unwrap();
    eventually("node 1 has removed its replica", || store.local_shards().unwrap().len() == 1);
    eventually("node 3 leads shard 0", || members[2].store.get(left("stored")).is_ok());
    members
}

#[tokio::test(flavor = "multi_thread")]
async fn shard_without_quorum_does_not_affect_pooled_calls_of_healthy_shards() {
    let directory = temp_dir();
    let [first, _second, third] = start_nodes(directory.path());
    let client = AsyncStore::connect(first.address()).await.unwrap();
    drop(third);
    eventually("node 3 is silent", || !first.store.status().unwrap().nodes[2].is_live);

    // The calls are queued in one poll, so they share requests. Those of the lost shard come first.
    let lost_calls = async {
        tokio::select! {
            outcome = client.put(left("lost"), "") => outcome.map(drop),
            outcome = client.get(left("stored")) => outcome.map(drop),
        }
    };
    let healthy_calls = async {
        let puts = join_all((0..8).map(|index| client.put(right(&format!("new{index}/")), "")));
        let gets = try_join_all((0..8).map(|_| client.get(right("stored"))));
        tokio::join!(puts, gets)
    };
    let (puts, gets) = tokio::select! {
        biased;
        outcome = tokio::time::timeout(PATIENCE, lost_calls) => panic!("the lost shard ended first: {outcome:?}"),
        outcomes = healthy_calls => outcomes,
    };
    assert!(puts.iter().all(Result::is_ok), "{puts:?}");
    assert_eq!(gets.unwrap(), vec![Some(b"value".to_vec()); 8]);
    // A call that names no shard goes to a live node.
    assert_eq!(client.status().await.unwrap().nodes.len(), 3);
}

#[test]
fn backup_is_taken_by_the_dialed_node() {
    let directory = temp_dir();
    let members = start_nodes(directory.path());
    // Nothing listens at the first address.
    let seeds = format!("{},{},{}", new_addresses()(0), members[1].address(), members[2].address());
    let output = Shell::on(["--server", &seeds]).ok("backup monday");
    let backup_directory = directory.path().canonicalize().unwrap().join("backups-1/monday");
    let expected = format!("to {} on node 2 ({})", backup_directory.display(), members[1].address());
    assert!(output.contains(&expected), "{output}");
    assert_eq!(open(backup_directory).verify().unwrap().digest.records, 2);
}

#[test]
fn offline_reads_of_partial_node_report_missing_shards() {
    let directory = temp_dir();
    drop(start_nodes(directory.path()));
    let node_directory = directory.path().join("0");
    let shell = Shell::on(["--dir", node_directory.to_str().unwrap()]);

    for command in ["verify", "status", "compact"] {
        let output = shell.ok(command);
        assert!(output.contains("node 1 of a cluster") && output.contains("not have shard 0"), "{output}");
        assert!(!output.contains("All is well"), "{output}");
    }
    let (verification, status) = (&shell.json("verify --json")[0], &shell.json("status --json")[0]);
    for report in [verification, status] {
        assert_eq!(report["offline_node"], serde_json::json!({"id": 1, "missing_shards": [0]}));
    }
    assert!(verification["keys"].is_null() && verification["digest"].is_null(), "{verification}");
    assert!(status["shards"][0]["keys"].is_null() && status["shards"][1]["keys"] == 1, "{status}");

    shell.run("backup copy").fails(2, "not have shard 0");
    let reads = ["get a", "scan", "export", "export --shard 1", "watch --from start --no-follow", "ring"];
    for command in reads.into_iter().chain(["pause", "resume", "cancel"]) {
        shell.run(command).fails(3, "is not running");
    }
    assert_eq!(
        open(node_directory).backup(directory.path().join("copy")).unwrap_err().kind(),
        ErrorKind::Refused
    );
}
