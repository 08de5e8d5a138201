//! A cancel reports what became of the job, whatever happens to the node that gets it.

use std::thread;
use std::time::Duration;

use shardsplit::{AsyncStore, ErrorKind, Failpoint, Split};

use super::fault_rounds::Strike;
use super::local_cluster::LocalCluster;
use super::processes::Cluster;
use crate::support::{eventually, kind, load};

/// The fields of `shardsplit.v1.SteerJobRequest` that a cancel uses.
#[derive(Clone, prost::Message)]
struct CancelRequest {
    #[prost(uint64, tag = "1")]
    job: u64,
    #[prost(message, required, tag = "2")]
    command: CancelCommand,
}

#[derive(Clone, prost::Message)]
struct CancelCommand {
    #[prost(message, required, tag = "3")]
    cancel: (),
}

#[tokio::test(flavor = "multi_thread")]
async fn node_that_has_not_heard_of_the_job_cancels_it() {
    let cluster = LocalCluster::start(3, 3);
    load(cluster.get_store(1), 1000);
    let disconnection = cluster.get_traps(3).fail_repeatedly_at(Failpoint::PeerContacted);
    let job = cluster.get_store(1).start_split(Split::of(0).max_rate(1)).unwrap();
    let request = CancelRequest { job: job.id(), command: CancelCommand::default() };
    let reconnect = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        drop(disconnection);
    };
    tokio::join!(cluster.call_admin(3, "SteerJob", request), reconnect).0.unwrap();
    assert_eq!(kind(job.wait()), ErrorKind::Cancelled);
}

#[test]
fn cancel_of_a_completed_job_does_not_succeed_because_its_node_stops() {
    let mut cluster = LocalCluster::start(3, 3);
    let leader = cluster.get_store(1).status().unwrap().shards.remove(0).placement.unwrap().leader;
    let follower = if leader == Some(3) { 2 } else { 3 };
    let stop = cluster.get_traps(follower).stop_at(Failpoint::HandedOver);
    let store = cluster.get_store(follower).clone();
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    eventually("the job has ended on another node", || cluster.get_store(1).jobs().is_empty());
    thread::scope(|scope| {
        // It waits for the job to end on its own node too.
        let cancel = scope.spawn(|| store.cancel(&job));
        thread::sleep(Duration::from_millis(300));
        cluster.stop_server(follower);
        drop(stop);
        assert!(cancel.join().unwrap().is_err());
    });
}

#[test]
fn resent_cancel_of_a_completed_job_is_refused() {
    let mut cluster = Cluster::start();
    let client = cluster.run(AsyncStore::connect(cluster.remote().patience(Duration::from_secs(20))));
    let job = cluster.run(client.start_split(0));
    cluster.run(job.wait());
    let leader = cluster.leader_of(1);
    Strike::Freeze.deal(&mut cluster, &[leader]);
    assert_eq!(kind(cluster.runtime.block_on(client.cancel(&job))), ErrorKind::Refused);
}
