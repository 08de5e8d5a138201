//! Some nodes, each a process that can be killed, frozen, cut off, or stopped at a failpoint.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::Receiver;
use rustix::process::{Pid, Signal, kill_process};
use shardsplit::{AsyncStore, Distribution, Failpoint, NodeShare, NodeState, Remote, ShardId, Status};
use tokio::runtime::Runtime;

use super::node::{self, Order, Setup};
use crate::support::{PATIENCE, TempDir, eventually, process, temp_dir};

/// The nodes are known by their places, from 0. Most clusters have these.
pub const ALL: [usize; 3] = [0, 1, 2];

pub struct Cluster {
    nodes: Vec<Node>,
    pub client: AsyncStore,
    pub runtime: Runtime,
    /// Whether a disk fault has been injected, so that replicas may stop.
    pub has_disk_faults: bool,
    /// Clients are also given these addresses, to which nodes may move.
    pub spare_seeds: Vec<String>,
    dir: TempDir,
    address_of: Box<dyn Fn(usize) -> String + Sync>,
}

struct Node {
    setup: Setup,
    running: Option<Running>,
}

struct Running {
    child: Child,
    done: Receiver<()>,
    news: Arc<Mutex<HashSet<String>>>,
}

/// Loopback addresses that no other test has, and that stay free while a node is down.
pub fn new_addresses() -> impl Fn(usize) -> String {
    static CLUSTERS: AtomicU32 = AtomicU32::new(0);
    let (number, process) = (CLUSTERS.fetch_add(1, Relaxed), std::process::id());
    move |place| {
        format!("127.{}.{}.{}:{}", 2 + number / 256, number % 256, place + 1, 10_000 + process % 20_000)
    }
}

fn remote_of(nodes: &[Node], spare_seeds: &[String]) -> Remote {
    let addresses: Vec<_> =
        nodes.iter().map(|node| &node.setup.address).chain(spare_seeds).cloned().collect();
    Remote::new(addresses.join(",")).patience(PATIENCE)
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(|_| {})
    }

    pub fn start_with(change: impl Fn(&mut Setup)) -> Self {
        Self::start_of(3, |_, setup| change(setup))
    }

    /// Each node's id is one more than its place.
    pub fn start_of(nodes: usize, change: impl Fn(usize, &mut Setup)) -> Self {
        let (dir, address_of) = (temp_dir(), new_addresses());
        let node = |place: usize| {
            let mut setup = Setup {
                dir: dir.path().join(place.to_string()).to_str().unwrap().into(),
                address: address_of(place),
                join: (place > 0).then(|| address_of(0)),
                grace: Duration::from_secs(1),
                keeps_no_log: false,
                ring: None,
                rebalances: false,
                stop_at: None,
            };
            change(place, &mut setup);
            Node { running: Some(Running::start(&setup)), setup }
        };
        let nodes: Vec<_> = (0..nodes).map(node).collect();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let client = runtime.block_on(AsyncStore::connect(remote_of(&nodes, &[]))).unwrap();
        let cluster = Self {
            nodes,
            client,
            runtime,
            has_disk_faults: false,
            spare_seeds: Vec::new(),
            dir,
            address_of: Box::new(address_of),
        };
        cluster.settle();
        cluster
    }

    /// Starts one more node, set up as the last one is.
    pub fn add(&mut self) {
        let place = self.nodes.len();
        let (dir, address) =
            (self.dir.path().join(place.to_string()).to_str().unwrap().into(), (self.address_of)(place));
        let setup =
            Setup { dir, address, join: Some(self.address(0).into()), ..self.nodes[place - 1].setup.clone() };
        self.nodes.push(Node { running: Some(Running::start(&setup)), setup });
    }

    pub fn places(&self) -> Range<usize> {
        0..self.nodes.len()
    }

    /// What the node will next be started with.
    pub fn setup(&mut self, place: usize) -> &mut Setup {
        &mut self.nodes[place].setup
    }

    pub fn address(&self, place: usize) -> &str {
        &self.nodes[place].setup.address
    }

    pub fn dir(&self, place: usize) -> &str {
        &self.nodes[place].setup.dir
    }

    pub fn remote(&self) -> Remote {
        remote_of(&self.nodes, &self.spare_seeds)
    }

    #[track_caller]
    pub fn run<T>(&self, call: impl Future<Output = shardsplit::Result<T>>) -> T {
        self.runtime
            .block_on(async { tokio::time::timeout(PATIENCE, call).await })
            .expect("the call hangs")
            .unwrap()
    }

    pub fn status(&self) -> Status {
        self.run(self.client.status())
    }

    pub fn distribution(&self) -> Distribution {
        self.run(self.client.distribution())
    }

    pub fn shard_ids(&self) -> Vec<ShardId> {
        self.status().shards.iter().map(|shard| shard.id).collect()
    }

    fn find(&self, what: &str, choose: impl Fn(&Status) -> Option<u64>) -> usize {
        let mut place = None;
        eventually(what, || {
            let status = self.status();
            let node = choose(&status).and_then(|id| status.nodes.iter().find(|node| node.id == id));
            place = node.and_then(|node| self.places().find(|&place| self.address(place) == node.address));
            place.is_some()
        });
        place.unwrap()
    }

    pub fn leader_of(&self, shard: ShardId) -> usize {
        self.find("it has a leader", |status| {
            status.shards.iter().find(|own| own.id == shard)?.placement.as_ref()?.leader
        })
    }

    pub fn coordinator(&self) -> usize {
        self.find("there is a coordinator", |status| {
            Some(status.nodes.iter().find(|node| node.is_coordinator)?.id)
        })
    }

    /// Waits until no job or handoff is left, and every holder votes and is nearly level.
    pub fn settle(&self) {
        eventually("the cluster has settled", || {
            thread::sleep(Duration::from_millis(20));
            let status = self.status();
            let mut faults = status.nodes.iter().flat_map(|node| &node.faults);
            let is_unexpected = |fault: &String| fault.contains("its replica") || fault.contains("panic");
            assert!(self.has_disk_faults || !faults.any(is_unexpected), "{:?}", status.nodes);
            let placements: Vec<_> =
                status.shards.iter().filter_map(|shard| shard.placement.as_ref()).collect();
            let level = placements.iter().flat_map(|placement| &placement.replicas);
            let level = level.filter(|replica| replica.is_voter && replica.lag.is_some_and(|lag| lag < 50));
            let Distribution { nodes, handoffs, under_replicated, .. } = self.distribution();
            let is_still = |node: &NodeShare| {
                node.retired.is_empty() && ![NodeState::Joining, NodeState::Leaving].contains(&node.state())
            };
            status.jobs.is_empty()
                && (handoffs.len(), under_replicated.len(), nodes.len()) == (0, 0, self.nodes.len())
                && nodes.iter().all(is_still)
                && status.nodes.iter().all(|node| node.is_live)
                && level.count() == nodes.iter().map(|node| node.shards as usize).sum::<usize>()
        });
    }

    /// Checks that all replicas agree, and that they hold nothing else. Returns how many records they have.
    pub fn verify(&self) -> u64 {
        self.settle();
        let mut records = 0;
        eventually("every replica has been compared", || {
            let verification = self.run(self.client.verify());
            records = verification.digest.records;
            verification.compared_nodes.len() >= 3 && verification.unreached_nodes.is_empty()
        });
        let databases = |place| fs::read_dir(format!("{}/shards", self.dir(place))).unwrap().count();
        eventually("the old databases are gone", || {
            self.places().all(|place| databases(place) == self.shard_ids().len())
        });
        records
    }

    fn running(&self, place: usize) -> &Running {
        self.nodes[place].running.as_ref().expect("the node is down")
    }

    pub fn order(&self, place: usize, order: Order) {
        let running = self.running(place);
        writeln!(running.child.stdin.as_ref().unwrap(), "{}", serde_json::to_string(&order).unwrap())
            .unwrap();
        if !matches!(order, Order::Quit) {
            running.done.recv_timeout(PATIENCE).expect("the node has died");
        }
    }

    pub fn stop_at(&self, place: usize, point: Failpoint) {
        self.running(place).news.lock().unwrap().remove("stopped");
        self.order(place, Order::StopAt(format!("{point:?}")));
    }

    /// Of the nodes that are running.
    pub fn stop_all_at(&self, point: Failpoint) {
        self.running_places().for_each(|place| self.stop_at(place, point));
    }

    pub fn running_places(&self) -> impl Iterator<Item = usize> {
        self.places().filter(|&place| self.nodes[place].running.is_some())
    }

    #[track_caller]
    pub fn await_a_stop(&self) {
        eventually("a node reaches the failpoint", || {
            self.running_places().any(|place| self.has_stopped(place))
        });
    }

    pub fn has_stopped(&self, place: usize) -> bool {
        self.running(place).news.lock().unwrap().contains("stopped")
    }

    /// Since the node last started.
    pub fn has_passed(&self, place: usize, point: Failpoint) -> bool {
        self.running(place).news.lock().unwrap().contains(&format!("passed {point:?}"))
    }

    /// The response of the node to [`Order::Query`] must be `expected`.
    #[track_caller]
    pub fn assert_query(&self, index: usize, expected: &str) {
        self.order(index, Order::Query);
        let news = self.running(index).news.lock().unwrap();
        assert!(news.contains(expected), "{news:?}");
    }

    pub fn signal(&self, place: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.running(place).child), signal).unwrap();
    }

    pub fn kill(&mut self, place: usize) {
        self.nodes[place].running = None;
    }

    pub fn quit(&mut self, place: usize) {
        self.order(place, Order::Quit);
        assert!(self.nodes[place].running.take().unwrap().child.wait().unwrap().success());
    }

    pub fn restart(&mut self, place: usize) {
        let node = &mut self.nodes[place];
        node.setup.join = None;
        node.running = Some(Running::start(&node.setup));
    }

    /// Starts a stopped node with `seeds` as its `join` option.
    pub fn restart_with_join(&mut self, index: usize, seeds: String) {
        let node = &mut self.nodes[index];
        node.running = Some(Running::start(&Setup { join: Some(seeds), ..node.setup.clone() }));
    }

    /// The addresses of all nodes, with commas between.
    pub fn list_addresses(&self) -> String {
        self.places().map(|index| self.address(index)).collect::<Vec<_>>().join(",")
    }

    /// Kills the node and deletes its directory. [`Self::replace`] also starts it again.
    pub fn wipe(&mut self, index: usize) {
        self.kill(index);
        match fs::remove_dir_all(self.dir(index)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            outcome => outcome.unwrap(),
        }
    }

    /// Starts the node again with an empty disk. It joins under a new id.
    pub fn replace(&mut self, index: usize) {
        self.wipe(index);
        self.restart_with_join(index, self.address((index + 1) % 3).into());
    }

    /// Kills the nodes, and gives them addresses that no node has had.
    pub fn assign_new_addresses(&mut self, indexes: &[usize]) {
        let address_of = new_addresses();
        for &index in indexes {
            self.kill(index);
            self.setup(index).address = address_of(index);
        }
    }

    /// Kills the nodes and starts them at new addresses, each with the next node as its seed.
    /// `self.client` is replaced. Another client follows only if it knows a node that has not moved.
    pub fn restart_at_new_addresses(&mut self, indexes: &[usize]) {
        self.assign_new_addresses(indexes);
        for &index in indexes {
            self.restart_with_join(index, self.address((index + 1) % self.nodes.len()).into());
        }
        self.reconnect();
    }

    /// Replaces `self.client` with one that has the current addresses as its seeds.
    pub fn reconnect(&mut self) {
        self.client = self.run(AsyncStore::connect(self.remote()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.places().for_each(|place| self.kill(place));
        for place in self.places().filter(|_| thread::panicking()) {
            let log = fs::read_to_string(self.dir.path().join(format!("{place}.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the node at place {place}\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

impl Running {
    fn start(setup: &Setup) -> Self {
        let log = File::options().append(true).create(true).open(format!("{}.log", setup.dir)).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", node::TEST_NAME, "--ignored", "--nocapture"]);
        command.env(process::ERRAND, serde_json::to_string(setup).unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let ((tell_done, done), news) = (crossbeam_channel::unbounded(), Arc::<Mutex<HashSet<_>>>::default());
        let (lines, heard) = (BufReader::new(child.stdout.take().unwrap()).lines(), news.clone());
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                match line.strip_prefix("node: ") {
                    Some("done") => _ = tell_done.send(()),
                    other => heard.lock().unwrap().extend(other.map(String::from)),
                }
            }
        });
        let running = Self { child, done, news };
        let log = || fs::read_to_string(format!("{}.log", setup.dir)).unwrap();
        running.done.recv_timeout(PATIENCE).unwrap_or_else(|_| panic!("the node does not start: {}", log()));
        running
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
