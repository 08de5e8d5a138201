//! Every call works on every node, and clients are sent to the leaders.

use std::time::Duration;

use shardsplit::{ErrorKind, Key, Policy, Write};
use tonic_types::StatusExt;

use super::in_process::{leader_among, three};
use crate::support::serving::{Oxia, delete, oxia, put, puts, reason};
use crate::support::{eventually, load, records, shard_ids, temp_dir};

#[test]
fn a_read_on_any_node_sees_a_write_on_any_other() {
    let dir = temp_dir();
    let members = three(dir.path());
    for round in 0..60 {
        let (writer, reader) = (&members[round % 3].store, &members[round / 3 % 3].store);
        let (value, partition) = (round.to_string(), reader.partition("p"));
        writer
            .write_atomic([Write::put(partition.key("a"), &value), Write::put(partition.key("b"), &value)])
            .unwrap();
        let read = match round % 4 {
            0 => reader.get(partition.key("a")).unwrap(),
            1 => reader.ceiling("b").unwrap().map(|record| record.value),
            2 => partition.snapshot().unwrap().get("b").unwrap(),
            _ => partition.floor("z").unwrap().map(|record| record.value),
        };
        assert_eq!(read, Some(value.into_bytes()));
        if round % 20 == 10 {
            writer.split(writer.shard_for(partition.key("")).unwrap()).unwrap();
        }
    }
}

#[test]
fn pins_and_the_policy_are_the_whole_clusters() {
    let dir = temp_dir();
    let members = three(dir.path());
    let cursor = members[0].store.cursor().unwrap();
    members[1].store.pin("index", &cursor, 1 << 30).unwrap();
    assert_eq!(members[2].store.pinned("index").unwrap(), Some(cursor));
    assert_eq!([0, 1].map(|place| members[place].store.unpin("index").unwrap()), [true, false]);

    let policy = Policy {
        split_bytes: Some(128 << 10),
        hold: Duration::ZERO,
        cooldown: Duration::ZERO,
        ..Policy::default()
    };
    members[2].store.set_policy(policy).unwrap();
    assert_eq!(members[1].store.policy().unwrap(), policy);
    load(&members[1].store, 3000);
    eventually("the policy has split it", || shard_ids(&members[2].store).len() >= 3);
    members[0].store.delete_range(..).unwrap();
    eventually("the policy has merged them", || {
        members.iter().all(|member| shard_ids(&member.store).len() == 1)
    });
    assert_eq!(members[0].store.verify().unwrap().compared_nodes, [1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn oxias_clients_are_sent_to_the_leader_and_follow_it() {
    let dir = temp_dir();
    let mut members = three(dir.path());
    let leader = members.remove(leader_among(&members));
    let mut follower = Oxia::of(&members[0].server).await;
    let refusal = follower.write(0, puts([put("a", "1")])).await.unwrap_err();
    assert_eq!(reason(&refusal), "NODE_IS_NOT_LEADER");
    let hint = refusal.get_details_error_info().unwrap().metadata;
    assert_eq!((&hint["shard"][..], &hint["leader"]), ("0", &leader.address()));

    let mut assignments = follower
        .0
        .get_shard_assignments(oxia::ShardAssignmentsRequest::default())
        .await
        .unwrap()
        .into_inner();
    let mut next_leader = async || {
        assignments.message().await.unwrap().unwrap().namespaces["default"].assignments[0].leader.clone()
    };
    assert_eq!(next_leader().await, leader.address());
    let old = leader.address();
    drop(leader);
    while next_leader().await == old {}

    // A retired shard's writes are relayed, with their receipts.
    members[0].store.put(Key::new("a").in_partition("p"), "1").unwrap();
    members[0].store.split(0).unwrap();
    for member in &members {
        let mut client = Oxia::of(&member.server).await;
        assert_eq!(
            client.write(0, puts([put("a", "2")])).await.unwrap().puts[0]
                .version
                .unwrap()
                .modifications_count,
            0
        );
        assert_eq!(client.write(0, delete("a", None)).await.unwrap().deletes[0].status, 0);
        assert_eq!(records(&member.store), []);
    }
}

#[test]
fn verify_names_the_nodes_that_it_cannot_reach() {
    let dir = temp_dir();
    let mut members = three(dir.path());
    members.pop();
    assert_eq!(members[0].store.verify().unwrap().unreached_nodes, [3]);
}

#[test]
fn verify_finds_a_replica_that_differs() {
    let dir = temp_dir();
    let mut members = three(dir.path());
    load(&members[0].store, 100);
    let _third = members.pop().unwrap().restarted_without(&crate::support::key(7));
    eventually("it is found", || {
        members[0].store.verify().is_err_and(|error| {
            error.kind() == ErrorKind::Corrupt && error.to_string().contains("node 3 has 99")
        })
    });
}
