//! Replicas that miss some or all of a job.

use std::fs;
use std::time::Duration;

use shardsplit::{Failpoint, Split};

use super::load::{Load, fill};
use super::node::Order;
use super::processes::{ALL, Cluster};
use crate::support::serving::Oxia;
use crate::support::{PATIENCE, eventually};

#[test]
fn those_in_time_send_each_other_no_records() {
    let cluster = Cluster::start_with(|setup| setup.grace = PATIENCE);
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.run(cluster.client.split(Split::of(0).parts(4).verify(true)));
    cluster.run(cluster.client.merge([2, 3, 4]));
    load.finish(&cluster);
    for point in [Failpoint::SnapshotReceived, Failpoint::ChildLinked] {
        assert!(ALL.into_iter().all(|place| !cluster.has_passed(place, point)), "{point:?}");
    }
}

#[test]
fn one_that_meets_the_fence_unprepared_links_a_split_and_copies_a_merge() {
    let cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.run(cluster.client.compact());
    // It leads, so the job must also move the lead to a replica that is ready.
    let slow = cluster.leader_of(0);
    cluster.order(slow, Order::Dawdle);
    cluster.run(cluster.client.split(0));
    eventually("it has linked the children", || cluster.has_passed(slow, Failpoint::ChildLinked));
    cluster.run(cluster.client.merge([1, 2]));
    cluster.order(slow, Order::Relent);
    load.finish(&cluster);
}

#[test]
fn one_that_is_down_for_two_generations_takes_snapshots() {
    let mut cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.kill(2);
    cluster.run(cluster.client.split(0));
    cluster.run(cluster.client.split(Split::of(1).strategy(shardsplit::Strategy::Link)));
    cluster.run(cluster.client.merge([4, 2]));
    cluster.restart(2);
    // It dies with one snapshot in its catalog, and its log as it was.
    cluster.stop_at(2, Failpoint::SnapshotInstalled);
    eventually("it has a snapshot", || cluster.has_passed(2, Failpoint::SnapshotInstalled));
    cluster.kill(2);
    cluster.restart(2);
    load.finish(&cluster);
}

#[test]
fn a_child_with_records_and_no_log_leads_one_with_neither() {
    let mut cluster = Cluster::start();
    let records = fill(&cluster);
    cluster.kill(2);
    cluster.run(cluster.client.split(0));
    cluster.kill(0);
    cluster.restart(2);
    cluster.run(cluster.client.put("after", "the only other replica has gone"));
    cluster.restart(0);
    assert_eq!(cluster.verify(), records + 1);
}

#[test]
fn one_whose_leader_has_trimmed_its_log_takes_a_snapshot() {
    let mut cluster = Cluster::start_with(|setup| setup.keeps_no_log = true);
    let load = Load::start(&cluster, 0, false);
    cluster.kill(1);
    let first_segment = |place| crate::support::files(format!("{}/logs/0", cluster.dir(place))).remove(0);
    for _ in 0..2 {
        let before = [0, 2].map(first_segment);
        fill(&cluster);
        eventually("the logs are trimmed", || before.iter().all(|segment| !segment.exists()));
    }
    cluster.restart(1);
    load.finish(&cluster);
    assert!(cluster.has_passed(1, Failpoint::SnapshotInstalled));
}

#[test]
fn one_that_has_skipped_events_does_not_skip_them_for_oxias_subscribers() {
    let mut cluster = Cluster::start();
    cluster.kill(2);
    fill(&cluster);
    cluster.run(cluster.client.split(0));
    cluster.restart(2);
    cluster.verify();
    // It alone has this write, so it leads next.
    cluster.kill(1);
    cluster.run(cluster.client.put(crate::support::left("a"), ""));
    cluster.kill(0);
    cluster.restart(1);
    eventually("it leads", || cluster.leader_of(1) == 2);
    // Node 2 has those events, and this one reads them there.
    cluster.runtime.block_on(async {
        let mut batches = Oxia::at(cluster.address(2)).await.subscribe(1, Some(-1)).await.unwrap();
        assert_eq!(batches.message().await.unwrap().unwrap().offset, -1);
        let mut notification_count = 0;
        while notification_count <= 500 {
            notification_count += batches.message().await.unwrap().unwrap().notifications.len();
        }
    });
}

#[test]
fn one_that_cannot_make_the_children_of_a_merge_takes_a_snapshot() {
    let cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    cluster.run(cluster.client.split(0));
    cluster.order(2, Order::FailAt(format!("{:?}", Failpoint::ChildCreated)));
    cluster.run(cluster.client.merge([1, 2]));
    load.finish(&cluster);
}

#[test]
fn one_that_learns_of_a_hold_by_a_snapshot_still_merges() {
    let mut cluster =
        Cluster::start_with(|setup| (setup.keeps_no_log, setup.grace) = (true, Duration::from_secs(2)));
    cluster.run(cluster.client.split(0));
    cluster.kill(2);
    let segments =
        || [0, 1].map(|place| crate::support::files(format!("{}/logs/1", cluster.dir(place))).remove(0));
    let before = segments();
    let records = fill(&cluster);
    eventually("the logs are trimmed", || before.iter().all(|segment| !segment.exists()));
    [0, 1].into_iter().for_each(|place| cluster.stop_at(place, Failpoint::ChildSettled));
    let job = cluster.run(cluster.client.start_merge([1, 2]));
    eventually("the others have handed over", || cluster.has_stopped(0) && cluster.has_stopped(1));
    cluster.restart(2);
    eventually("it has made the child itself", || cluster.has_passed(2, Failpoint::HandedOver));
    [0, 1].into_iter().for_each(|place| cluster.order(place, Order::Relent));
    cluster.run(job.wait());
    assert_eq!(cluster.verify(), records);
}

#[test]
fn one_whose_child_has_voted_and_cannot_read_that_log_does_not_start_afresh() {
    let mut cluster = Cluster::start_with(|setup| setup.grace = PATIENCE);
    cluster.run(cluster.client.split(0));
    cluster.stop_at(2, Failpoint::HandedOver);
    cluster.run(cluster.client.start_merge([1, 2]));
    eventually("it has handed over", || cluster.has_stopped(2));
    cluster.kill(2);
    fs::write(format!("{}/logs/3/CONTROL", cluster.dir(2)), "damage").unwrap();
    assert_eq!(crate::support::kind(shardsplit::Store::open(cluster.dir(2))), shardsplit::ErrorKind::Corrupt);
}

#[test]
fn no_parent_is_deleted_until_a_quorum_has_the_children() {
    let mut cluster = Cluster::start_with(|setup| setup.grace = Duration::ZERO);
    let (records, leader) = (fill(&cluster), cluster.leader_of(0));
    let others = [(leader + 1) % 3, (leader + 2) % 3];
    others.into_iter().for_each(|place| cluster.stop_at(place, Failpoint::HandedOver));
    let job = cluster.run(cluster.client.start_split(0));
    eventually("only the leader has flushed them", || cluster.has_passed(leader, Failpoint::ChildSettled));
    cluster.run(cluster.client.put("after", "the cutover"));
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(
        ALL.map(|place| fs::read_dir(format!("{}/shards", cluster.dir(place))).unwrap().count()),
        [3; 3]
    );

    // The only node whose children are durable loses its disk.
    ALL.into_iter().for_each(|place| cluster.kill(place));
    others.into_iter().for_each(|place| cluster.restart(place));
    cluster.run(job.wait());
    cluster.replace(leader);
    assert_eq!(cluster.verify(), records + 1);
}
