//! Five nodes on a ring, which fill up and empty again.

use std::time::Duration;

use shardsplit::{KeyRange, NodeShare, Policy, Reason, Write};

use super::load::Load;
use super::observer::Observer;
use super::processes::Cluster;
use crate::command::Shell;
use crate::support::{eventually, noise};

const CAPACITY: u64 = 4 << 20;

#[test]
fn full_nodes_move_out_as_far_as_the_floor_allows_and_back_in_once_data_is_deleted() {
    // Three would keep the low half, and only two of those can give up the high one.
    let cluster = Cluster::start_of(5, |place, setup| {
        setup.ring = Some((CAPACITY, if place < 3 { 0 } else { u32::MAX }))
    });
    let (observer, load) = (Observer::start(&cluster), Load::start(&cluster, 0, true));
    let await_shares = |what, hold: &dyn Fn(&[NodeShare]) -> bool| {
        eventually(what, || {
            std::thread::sleep(Duration::from_millis(50));
            let now = cluster.distribution();
            // A node that is slow to report is not counted.
            assert!(now.under_replicated.is_empty() || now.nodes.iter().any(|node| !node.is_live));
            now.handoffs.is_empty() && hold(&now.nodes)
        });
    };
    cluster.run(
        cluster.client.write((0..1000).map(|number| Write::put(format!("bulk/{number}"), noise(4 << 10)))),
    );
    await_shares("four have moved out", &|nodes| {
        let is_stuck =
            |node: &&NodeShare| node.blocked.is_some_and(|obstacle| obstacle.reason() == Reason::NoHolder);
        nodes.iter().filter(|node| node.ring == Some(1) && node.retired.is_empty()).count() == 4
            && nodes[..3].iter().find(is_stuck).is_some_and(|node| node.ring == Some(0))
    });
    assert_eq!(cluster.shard_ids().len(), 2);

    let shell = Shell::on(["--server", cluster.address(4)]);
    let (drawn, json) = (shell.ok("ring"), shell.json("ring --json").remove(0));
    for expected in
        ["|################................|", "|................################|", "no-holder on shard"]
    {
        assert!(drawn.contains(expected), "{drawn}");
    }
    assert!(json["placement"] == "ring" && json["nodes"][4]["hashes"][0]["min"] == 1u32 << 31, "{json}");
    shell.run("move 1 --from 1 --to 5").fails(2, "on a ring");
    shell.run("merge 1 2").fails(2, "different nodes");
    shell.run("drain 5").fails(2, "no-holder");

    // A node with a capacity frees the space of deleted records, though no policy is on.
    cluster.run(cluster.client.set_policy(Policy { hold: Duration::ZERO, ..Policy::default() }));
    cluster.run(cluster.client.delete_range(KeyRange::prefix("bulk/")));
    await_shares("all have moved back in", &|nodes| {
        nodes.iter().all(|node| node.ring == Some(0) && node.blocked.is_none())
    });
    load.finish(&cluster);
    observer.finish();
}
