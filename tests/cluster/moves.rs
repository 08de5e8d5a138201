//! A move never changes an answer, on any node.

use std::path::Path;

use futures_util::TryStreamExt;
use shardsplit::{
    AsyncStore, Balance, ErrorKind, Key, Move, NodeState, Policy, Reason, Retention, Split, Store, Write,
};

use super::in_process::{Member, wait_for_live_nodes};
use crate::command::Shell;
use crate::support::replay::{drain, events_after};
use crate::support::serving::Oxia;
use crate::support::volume::{self, Volume};
use crate::support::*;

/// So many nodes, the first of which has `store`.
fn cluster_of(nodes: usize, replicas: usize, store: Store) -> Vec<Member> {
    let dir = store.dir().parent().unwrap().to_owned();
    let options = shardsplit::ServerOptions { replicas, ..super::node::options("127.0.0.1:0", None) };
    let mut members = vec![Member::serve(store, options)];
    for node in 2..=nodes {
        members.push(Member::serve(open(dir.join(node.to_string())), members[0].options_to_join()));
        members[0].await_voters(replicas.min(node));
    }
    wait_for_live_nodes(&members[0].store, nodes);
    members
}

fn first(dir: &Path) -> Store {
    open(dir.join("1"))
}

fn held(member: &Member) -> Vec<u64> {
    member.store.local_shards().unwrap().iter().map(|shard| shard.id).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_works_on_a_node_that_holds_only_some_shards_or_none() {
    let dir = temp_dir();
    let store = first(dir.path());
    load(&store, 3000);
    store
        .write(
            (0..20).map(|number| {
                Write::put(Key::new(&key(7)).in_partition(&number.to_string()), noise(200 << 10))
            }),
        )
        .unwrap();
    let (expected, digest) = (records(&store), store.verify().unwrap().digest);
    store.reshard(3).unwrap();
    let members = cluster_of(4, 1, store);
    members[3].store.move_shard(Move::of(2, 1, 2)).unwrap();
    members[3].store.move_shard(Move::of(3, 1, 3)).unwrap();
    eventually("each has its own", || members.iter().map(held).eq([vec![1], vec![2], vec![3], vec![]]));

    for store in [&members[0].store, &members[3].store] {
        assert_eq!(records(store), expected);
        assert!(store.scan_reverse(..).map(Result::unwrap).eq(expected.iter().rev().cloned()));
        assert!(store.scan(..).without_values().all(|record| record.unwrap().value.is_empty()));
        let found =
            store.multi_get(expected.iter().map(|record| record.id()).chain([Key::new("absent")])).unwrap();
        assert!(found.into_iter().eq(expected.iter().cloned().map(Some).chain([None])));
        assert_eq!(store.higher(key(7)).unwrap().unwrap().key, key(8).as_bytes());
        assert_eq!(store.partition("5").scan(..).count(), 1);
        assert_eq!(
            [1, 2, 3].map(|shard| store.scan_shard(shard, ..).count()).iter().sum::<usize>(),
            expected.len()
        );
        assert_eq!(store.verify().unwrap().digest, digest);
        assert!(store.status().unwrap().shards.iter().all(|shard| shard.records > 500));
        assert_eq!(store.plan_split(3).unwrap().children.len(), 2);
    }
    let (spare, client) = (&members[3].store, AsyncStore::connect(members[3].address()).await.unwrap());
    assert_eq!(client.scan(..).limit(30).try_collect::<Vec<_>>().await.unwrap(), expected[..30]);
    assert_eq!(kind(spare.partition("5").snapshot()), ErrorKind::Refused);

    // A scan shows the instant at which it was made.
    let scan = spare.scan(..);
    spare.split(Split::of(3).balanced(Balance::Bytes)).unwrap();
    spare.compact().unwrap();
    spare.backup(dir.path().join("backup")).unwrap();
    spare.delete_range(..).unwrap();
    assert_eq!((scan.count(), records(spare)), (expected.len(), Vec::new()));
    assert_eq!(open(dir.path().join("backup")).verify().unwrap().digest, digest);
}

#[test]
fn the_feed_has_every_event_though_each_replica_has_moved() {
    let dir = temp_dir();
    let mut members = cluster_of(3, 1, first(dir.path()));
    let store = members[2].store.clone();
    let (cursor, mut written) = (store.cursor().unwrap(), 0);
    let (mut live, mut seen) = (store.feed(&cursor).unwrap(), 0);
    let mut write =
        || written += store.write((0..50).map(|number| Write::put(key(number), ""))).unwrap().len();
    write();
    store.split(0).unwrap();
    for (shard, from, to) in [(1, 1, 2), (2, 1, 3), (1, 2, 1), (2, 3, 2)] {
        write();
        seen += drain(&mut live).len();
        store.move_shard(Move::of(shard, from, to)).unwrap();
    }
    store.merge([1, 2]).unwrap();
    write();
    eventually("the follower has all", || (seen += drain(&mut live).len(), seen == written).1);

    let Member { server, store: second } = members.remove(1);
    let (address, path) = (server.address().to_string(), second.dir().to_owned());
    drop((server, second));
    members.push(Member::serve(open(path), super::node::options(&address, None)));
    for Member { store, .. } in &members {
        eventually("all are live", || store.distribution().unwrap().nodes.iter().all(|node| node.is_live));
        for cursor in [cursor.clone(), store.oldest_cursor().unwrap()] {
            let mut replica = replay::Replica::default();
            let events = events_after(store, &cursor);
            assert_eq!(events.len(), written, "{cursor:?}");
            replica.follow(events);
        }
    }
}

#[test]
fn a_node_keeps_the_log_of_a_shard_that_has_left_only_while_a_pin_needs_it() {
    let dir = temp_dir();
    let store = builder(dir.path().join("1"))
        .feed_retention(Retention { bytes: 0, ..Retention::default() })
        .open()
        .unwrap();
    store.split(0).unwrap();
    let members = cluster_of(2, 1, store);
    let (store, cursor) = (&members[1].store, members[1].store.cursor().unwrap());
    store.pin("index", &cursor, 1 << 30).unwrap();
    members[0].store.pinned("index").unwrap();
    load(store, 2000);
    eventually("it says so", || store.distribution().unwrap().nodes[0].pinned_bytes > 0);
    assert!(Shell::on(["--server", &members[1].address()]).ok("drain 1").contains("can be stopped"));
    eventually("it has no shards", || held(&members[0]).is_empty());
    members[0].store.trim_feed().unwrap();
    assert_eq!(events_after(store, &cursor).len(), 2000);
    store.unpin("index").unwrap();
    eventually("its logs are gone", || members[0].store.status().unwrap().log_bytes == 0);
    assert_eq!(kind(store.feed(&cursor)), ErrorKind::Expired);
}

#[test]
fn a_pin_that_has_passed_its_cap_stays_lapsed() {
    let dir = temp_dir();
    let members =
        cluster_of(2, 1, builder(dir.path().join("1")).feed_retention(NO_RETENTION).open().unwrap());
    let store = &members[0].store;
    store.pin("index", &store.cursor().unwrap(), 1000).unwrap();
    load(store, 100);
    eventually("the log is trimmed", || store.status().unwrap().log_bytes < 1000);
    assert_eq!(store.status().unwrap().log_holders, [(shardsplit::LogHolder::LapsedPin("index".into()), 0)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_of_many_idle_shards_outlasts_the_node_that_it_reads_but_not_its_own() {
    let dir = temp_dir();
    let mut members = cluster_of(2, 1, builder(dir.path().join("1")).initial_shards(10).open().unwrap());
    let Member { server, store } = members.pop().unwrap();
    let cursor = store.cursor().unwrap();
    let (mut feed, mut stream) = (store.feed(&cursor).unwrap(), AsyncStore::new(store.clone()).feed(&cursor));
    let Member { server: source, store: holder } = members.pop().unwrap();
    let options = super::node::options(&source.address().to_string(), None);
    drop(source);
    let _source = holder.serve(options).unwrap();
    holder.put("a", "").unwrap();
    assert!(feed.next_timeout(PATIENCE).unwrap().is_some() && stream.try_next().await.unwrap().is_some());
    drop(server);
    assert_eq!(
        kind(tokio::time::timeout(PATIENCE, stream.try_next()).await.unwrap()),
        ErrorKind::Unavailable
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn oxias_subscriber_resumes_on_a_new_holder_from_before_its_snapshot() {
    let dir = temp_dir();
    let members = cluster_of(2, 1, first(dir.path()));
    let store = &members[0].store;
    store.put(left("parent"), "").unwrap();
    store.split(0).unwrap();
    store.put(left("old holder"), "").unwrap();
    store.move_shard(Move::of(1, 1, 2)).unwrap();
    store.put(left("new holder"), "").unwrap();
    let mut batches = Oxia::of(&members[1].server).await.subscribe(1, Some(-1)).await.unwrap();
    assert_eq!(batches.message().await.unwrap().unwrap().offset, -1);
    let mut batches = batches.try_filter(|batch| std::future::ready(!batch.notifications.is_empty()));
    for stem in ["parent", "old holder", "new holder"] {
        let batch = batches.try_next().await.unwrap().unwrap();
        assert_eq!(batch.notifications[0].key.as_deref(), Some(left(stem).as_bytes()));
    }
}

#[test]
fn a_throttled_move_shows_holds_a_split_back_and_can_be_cancelled_or_hurried() {
    let dir = temp_dir();
    let store = first(dir.path());
    store.write((0..20).map(|number| Write::put(key(number), noise(64 << 10)))).unwrap();
    let members = cluster_of(4, 3, store);
    let (store, slow) = (&members[0].store, Move::of(0, 1, 4).max_rate(1000));
    let handoff = store.start_move(slow).unwrap();
    eventually("it copies", || store.status().unwrap().distribution.unwrap().handoffs[0].copied_bytes > 0);
    assert!(store.start_move(Move::of(0, 2, 4)).unwrap_err().to_string().contains("busy"));
    store.put("meanwhile", "").unwrap();
    store.cancel_handoff(handoff).unwrap();
    eventually("it is undone", || store.distribution().unwrap().outcome_of(handoff).is_some());
    let ended = *store.distribution().unwrap().ended.last().unwrap();
    assert_eq!((ended.obstacle.unwrap().reason(), held(&members[0])), (Reason::Cancelled, vec![0]));

    let (handoff, split) = (store.start_move(slow).unwrap(), store.start_split(0).unwrap());
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(shard_ids(store), [0]);
    store.set_handoff_rate(handoff, None).unwrap();
    split.wait().unwrap();
    eventually("the children are on the new holders", || {
        [0, 3].map(|place| held(&members[place])) == [vec![], vec![1, 2]]
    });
    assert_eq!(store.verify().unwrap().compared_nodes, [2, 3, 4]);
}

#[test]
fn a_move_is_undone_if_a_replica_that_would_stay_differs() {
    let dir = temp_dir();
    let mut members = cluster_of(4, 3, first(dir.path()));
    load(&members[0].store, 100);
    let third = members.remove(2).restarted_without(&key(7));
    eventually("it is back", || members[0].store.distribution().unwrap().nodes[2].is_live);
    let error = members[0].store.move_shard(Move::of(0, 2, 4)).unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains("digest-mismatch"), "{error}");
    // Moving the odd one away mends the shard.
    members[0].store.move_shard(Move::of(0, 3, 4)).unwrap();
    assert_eq!(third.store.verify().unwrap().compared_nodes, [1, 2, 4]);
}

#[test]
fn the_policy_splits_and_merges_shards_that_lie_on_different_nodes() {
    let dir = temp_dir();
    let members = cluster_of(2, 1, first(dir.path()));
    let (store, zero) = (&members[0].store, std::time::Duration::ZERO);
    store.split(0).unwrap();
    store.move_shard(Move::of(2, 1, 2)).unwrap();
    load(store, 3000);
    store
        .set_policy(Policy { split_bytes: Some(128 << 10), hold: zero, cooldown: zero, ..Policy::default() })
        .unwrap();
    eventually("both have split", || members.iter().all(|member| held(member).len() >= 2));
    store.delete_range(..).unwrap();
    eventually("all are merged", || shard_ids(store).len() == 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_nearly_full_refuses_puts_and_does_all_else() {
    let Some(disk) = Volume::new(64) else { return };
    let dir = temp_dir();
    let options = shardsplit::ServerOptions { replicas: 1, ..super::node::options("127.0.0.1:0", None) };
    let full = Member::serve(open(disk.root().join("store")), options);
    let other = Member::serve(first(dir.path()), full.options_to_join());
    load(&full.store, 100);
    volume::fill_to(&disk.root(), 93);
    for store in [&full.store, &other.store] {
        eventually("puts are refused", || {
            store
                .put(key(0), "")
                .is_err_and(|error| error.to_string().contains("node 1 is nearly out of disk"))
        });
    }
    // These share a request.
    let client = AsyncStore::connect(other.address()).await.unwrap();
    let (put, deleted) = tokio::join!(client.put("new", ""), client.delete(key(1)));
    assert_eq!((kind(put), deleted, records(&full.store).len()), (ErrorKind::Refused, Ok(true), 99));
    assert_eq!(kind(other.store.move_shard(Move::of(0, 2, 1))), ErrorKind::Refused);

    full.store.drain(1).unwrap();
    eventually("puts are taken", || full.store.put("new", "").is_ok());
    assert_eq!(other.store.distribution().unwrap().nodes[0].state(), NodeState::Left);
}

#[test]
fn a_drained_node_is_not_needed_for_the_metadata() {
    let dir = temp_dir();
    let mut members = cluster_of(2, 1, first(dir.path()));
    members[0].store.drain(1).unwrap();
    members.remove(0);
    members[0].store.split(0).unwrap();
}

#[test]
fn the_commands_move_spread_gather_and_drain() {
    let dir = temp_dir();
    let store = first(dir.path());
    load(&store, 500);
    let alone = Member::first(open(dir.path().join("alone")));
    Shell::on(["--server", &alone.address()]).run("ring").fails(2, "stands alone");
    let members = cluster_of(4, 2, store);
    let shell = Shell::on(["--server", &members[3].address()]);
    let replicas = || {
        shell.json("status --json")[0]["shards"]
            .as_array()
            .unwrap()
            .iter()
            .map(|shard| shard["replicas"].to_string())
            .collect::<Vec<_>>()
    };
    for (line, cause) in [
        ("move 9 --from 1 --to 3", "no shard 9"),
        ("move 0 --from 3 --to 4", "node 3 has no replica"),
        ("move 0 --from 1 --to 2", "node 2 already has"),
        ("move 0 --from 1 --to 9", "no node 9"),
        ("drain 9", "no node 9"),
    ] {
        shell.run(line).fails(2, cause);
    }
    assert!(shell.ok("move 0 --from 1 --to 3").contains("Moved shard 0 from node 1 to node 3"));
    shell.ok("split 0 --spread");
    assert_eq!(replicas(), ["[2,3]", "[1,4]"]);
    assert!(shell.ok("ring").contains("|................################|"));
    shell.ok("merge 1 2");
    shell.ok("drain 1");
    shell.ok("drain 2");
    shell.run("drain 3").fails(2, "no-holder (have 1, need 2)");
    assert_eq!(
        (replicas(), shell.json("verify --json")[0]["keys"].as_u64()),
        (vec!["[3,4]".to_owned()], Some(500))
    );
    shell.ok("drain 1 --undo");
    let states: Vec<_> = shell.json("ring --json")[0]["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node["status"].clone())
        .collect();
    assert_eq!(states, ["active", "left", "active", "active"]);
}
