//! A cancel that races the fence leaves wholly the parents or wholly the children, as its answer says.

use std::thread;
use std::time::Duration;

use shardsplit::{AsyncJob, ErrorKind, Failpoint, Split};

use super::fault_rounds::cancel;
use super::load::{Load, fill};
use super::node::Order;
use super::processes::{ALL, Cluster};
use crate::support::{eventually, kind};

pub fn check_outcome(cluster: &Cluster, job: &AsyncJob, is_cancelled: bool) {
    let outcome = cluster.runtime.block_on(job.wait());
    assert_eq!(outcome.err().map(|error| error.kind()), is_cancelled.then_some(ErrorKind::Cancelled));
    let (shards, expected) = (cluster.shard_ids(), if is_cancelled { job.parents() } else { job.children() });
    assert!(expected.iter().all(|part| shards.contains(&part.id)), "{shards:?} lacks some of {expected:?}");
}

#[test]
fn at_any_moment() {
    let cluster = Cluster::start();
    let load = Load::start(&cluster, 0, true);
    fill(&cluster);
    for delay_ms in [0, 2, 5, 10, 20, 40, 80] {
        let shards = cluster.shard_ids();
        ALL.into_iter().for_each(|place| cluster.stop_at(place, Failpoint::Ready));
        let job = match shards[..] {
            [one, other, ..] if delay_ms % 20 == 0 => cluster.run(cluster.client.start_merge([one, other])),
            _ => cluster.run(cluster.client.start_split(shards[0])),
        };
        eventually("all are nearly ready", || ALL.into_iter().all(|place| cluster.has_stopped(place)));
        ALL.into_iter().for_each(|place| cluster.order(place, Order::Relent));
        thread::sleep(Duration::from_millis(delay_ms));
        check_outcome(&cluster, &job, cancel(&cluster, &job));
    }
    load.finish(&cluster);
}

#[test]
fn an_abort_lifts_the_holds_that_a_lost_coordinator_has_left() {
    let mut cluster = Cluster::start();
    fill(&cluster);
    cluster.run(cluster.client.split(Split::of(0).parts(3)));
    let (load, coordinator) = (Load::start(&cluster, 0, false), cluster.coordinator());
    ALL.into_iter().for_each(|place| cluster.stop_at(place, Failpoint::SourcesHeld));
    let job = cluster.run(cluster.client.start_merge([1, 2, 3]));
    eventually("two sources are held", || cluster.has_stopped(coordinator));

    // The cancel is in the table, with no answer yet, when the coordinator dies.
    let (client, own_job) = (cluster.client.clone(), job.clone());
    let cancelling = cluster.runtime.spawn(async move { client.cancel(&own_job).await });
    cluster.run(cluster.client.set_policy(Default::default()));
    thread::sleep(Duration::from_millis(300));
    cluster.kill(coordinator);
    ALL.into_iter()
        .filter(|place| *place != coordinator)
        .for_each(|place| cluster.order(place, Order::Relent));
    let is_cancelled = cancel(&cluster, &job);
    cancelling.abort();
    check_outcome(&cluster, &job, is_cancelled);
    load.await_progress();
    cluster.restart(coordinator);
    load.finish(&cluster);
}

#[test]
fn a_paused_job_waits_through_a_restart_and_keeps_its_shard_from_others() {
    let mut cluster = Cluster::start();
    let records = fill(&cluster);
    let job = cluster.run(cluster.client.start_split(Split::of(0).max_rate(1)));
    cluster.run(cluster.client.pause(&job));
    ALL.into_iter().for_each(|place| cluster.kill(place));
    ALL.into_iter().for_each(|place| cluster.restart(place));
    assert!(cluster.run(job.progress()).paused);
    assert_eq!(
        kind(cluster.runtime.block_on(cluster.client.start_split(Split::of(0).parts(3)))),
        ErrorKind::Refused
    );
    assert_eq!(cluster.run(cluster.client.start_split(0)).id(), job.id());
    check_outcome(&cluster, &job, false);
    assert_eq!(cluster.verify(), records);
}
