//! Calls other than reads and writes, when the node that the client would call has frozen.

use shardsplit::{AsyncStore, Split};

use super::cancel::check_outcome;
use super::fault_rounds::Strike;
use super::load::fill;
use super::processes::{ALL, Cluster};

#[test]
fn a_cancel_is_sent_to_another() {
    let mut cluster = Cluster::start();
    fill(&cluster);
    let job = cluster.run(cluster.client.start_split(Split::of(0).max_rate(1)));
    let leader = cluster.leader_of(0);
    // A client that has just connected calls the present leader.
    let client = cluster.run(AsyncStore::connect(cluster.remote()));
    let own_job = cluster.run(client.jobs()).remove(0);
    Strike::Freeze.deal(&mut cluster, &[leader]);
    cluster.run(client.cancel(&own_job));
    Strike::Freeze.undo(&mut cluster, &[leader]);
    check_outcome(&cluster, &job, true);
}

#[test]
fn a_client_that_has_been_idle_starts_its_job_on_another() {
    let mut cluster = Cluster::start();
    fill(&cluster);
    let (leader, idle) = (cluster.leader_of(0), cluster.run(AsyncStore::connect(cluster.remote())));
    Strike::Freeze.deal(&mut cluster, &[leader]);
    // Every node that could be asked has then heard of the new leader.
    for place in ALL.into_iter().filter(|&place| place != leader) {
        cluster.run(cluster.run(AsyncStore::connect(cluster.address(place))).put("key", "value"));
    }
    let job = cluster.run(idle.start_split(0));
    Strike::Freeze.undo(&mut cluster, &[leader]);
    check_outcome(&cluster, &job, false);
}
