//! Clients that work through whatever befalls a cluster, and record what they were told.
//!
//! No call may fail, but for a put that a full disk refuses. Each register's history must be linearizable. Each numbered record is put once,
//! on the condition that it is absent, so a write that is done twice or lost shows. A subscriber must
//! see every change once and in order, and so must one that starts at the end from the oldest cursor.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::{StreamExt, TryStreamExt};
use porcupine_rs::{Operation, check_operations};
use shardsplit::{AsyncStore, Condition, ErrorKind, Event, KeyRange, Outcome, Result, Write};
use tokio::task::JoinHandle;

use super::processes::Cluster;
use crate::support::model::entry;
use crate::support::register::{Call, Register};
use crate::support::replay::Replica;
use crate::support::{eventually, key};

const CLIENTS: u64 = 3;
/// A register is left for a new one after about so many calls, since the checker's cost grows fast.
const CALLS_PER_REGISTER: u64 = 200;
const PAUSE_MAX: Duration = Duration::from_millis(500);
const BULK: u64 = 8;
const LAST_KEY: &str = "the end";

struct Shared {
    started: Instant,
    calls: AtomicU64,
    /// Of each client. Each ends with a write to most shards.
    rounds: [AtomicU64; CLIENTS as usize],
    is_awaited: AtomicBool,
    is_over: AtomicBool,
}

type History = Vec<(String, Operation<Register>)>;

pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<History>>,
    subscriber: Option<JoinHandle<Result<Replica>>>,
}

/// Stores `key(0)` and on, enough for a job to take several chunks.
pub fn fill(cluster: &Cluster) -> u64 {
    let mut rng = Rng::with_seed(1);
    let put =
        |number| Write::put(key(number), std::iter::repeat_with(|| rng.u8(..)).take(100).collect::<Vec<_>>());
    cluster.run(cluster.client.write((0..1500).map(put))).len() as u64
}

impl Load {
    /// The cluster must be empty if the load is to `subscribe`.
    pub fn start(cluster: &Cluster, seed: u64, subscribe: bool) -> Self {
        let shared = Arc::new(Shared {
            started: Instant::now(),
            calls: 0.into(),
            rounds: Default::default(),
            is_awaited: false.into(),
            is_over: false.into(),
        });
        let connect = || cluster.run(AsyncStore::connect(cluster.remote()));
        let subscriber = subscribe.then(|| {
            let store = connect();
            let mut feed = store.feed(&cluster.run(store.cursor())).with_values();
            cluster.runtime.spawn(async move {
                let mut replica = Replica::default();
                while let Some(event) = feed.next().await.transpose()? {
                    if matches!(&event, Event::Created(record) if record.key == LAST_KEY.as_bytes()) {
                        break;
                    }
                    replica.follow(vec![event]);
                }
                // The other shards' last events may come after that one.
                replica
                    .follow(store.feed(&feed.cursor()).with_values().until_caught_up().try_collect().await?);
                Ok(replica)
            })
        });
        let client = |number| {
            let work = work(connect(), number, Rng::with_seed(seed * CLIENTS + number), shared.clone());
            cluster.runtime.spawn(async { work.await.unwrap() })
        };
        Self { clients: (0..CLIENTS).map(client).collect(), shared, subscriber }
    }

    /// Waits until every client has done a whole round that began after this call.
    pub fn await_progress(&self) {
        let before = self.shared.rounds.each_ref().map(|rounds| rounds.load(Relaxed));
        let has_gone_on = |number: usize| {
            self.shared.rounds[number].load(Relaxed) > before[number] + 1
                || self.clients[number].is_finished()
        };
        self.shared.is_awaited.store(true, Relaxed);
        eventually("the clients go on", || (0..CLIENTS as usize).all(has_gone_on));
        self.shared.is_awaited.store(false, Relaxed);
        assert!(self.clients.iter().all(|client| !client.is_finished()), "a client has failed");
    }

    /// Checks all that the clients saw, and that the replicas agree.
    pub fn finish(self, cluster: &Cluster) {
        self.await_progress();
        self.shared.is_over.store(true, Relaxed);
        let mut histories = BTreeMap::<_, Vec<_>>::new();
        for (register, call) in
            self.clients.into_iter().flat_map(|client| cluster.runtime.block_on(client).unwrap())
        {
            histories.entry(register).or_default().push(call);
        }
        for (register, history) in histories {
            assert!(check_operations(&history), "{register} is not linearizable: {history:#?}");
        }
        let records: Vec<_> = cluster.run(cluster.client.scan(..).try_collect());
        for (number, rounds) in self.shared.rounds.iter().enumerate() {
            let own =
                records.iter().filter(|record| record.key.starts_with(format!("once/{number}/").as_bytes()));
            assert_eq!(own.count() as u64, rounds.load(Relaxed) * BULK, "client {number} has lost writes");
        }
        assert_eq!(cluster.verify(), records.len() as u64);
        if let Some(subscriber) = self.subscriber {
            let expected = records.into_iter().map(entry).collect();
            let history = cluster.client.feed(&cluster.run(cluster.client.oldest_cursor())).with_values();
            let mut replayed = Replica::default();
            replayed.follow(cluster.run(history.until_caught_up().try_collect()));
            assert!(replayed.contents == expected, "the retained feed differs from the records");
            cluster.run(cluster.client.put(LAST_KEY, ""));
            let seen = cluster.run(async { subscriber.await.unwrap() }).contents;
            assert!(seen == expected, "the feed differs from the records");
        }
    }
}

async fn work(store: AsyncStore, client: u64, mut rng: Rng, shared: Arc<Shared>) -> Result<History> {
    let (mut history, mut seen) = (Vec::new(), BTreeMap::new());
    let now = || shared.started.elapsed().as_nanos() as i64;
    while !shared.is_over.load(Relaxed) {
        let began = Instant::now();
        for _ in 0..4 {
            let register = format!(
                "register/{}/{}",
                shared.calls.fetch_add(1, Relaxed) / CALLS_PER_REGISTER,
                rng.u8(..3)
            );
            let (last_seen, call_time) = (seen.entry(register.clone()).or_insert(None), now());
            let op = call(&store, &register, last_seen, &mut rng).await?;
            history.push((
                register,
                Operation {
                    client_id: Some(client as u32),
                    call_time,
                    return_time: now(),
                    op,
                    metadata: None,
                },
            ));
        }
        // A range delete that ran again would take the put that follows it.
        let (round, scratch) = (shared.rounds[client as usize].load(Relaxed), format!("scratch/{client}/"));
        store.delete_range(KeyRange::prefix(&scratch)).await?;
        let once = (0..BULK).map(|index| format!("once/{client}/{round}/{index}"));
        let writes = once
            .chain([format!("{scratch}{round}")])
            .map(|key| Write::put(key, "").only_if(Condition::Absent));
        let writes: Vec<_> = writes.collect();
        let outcomes = retry_while_disk_is_full(|| store.write(writes.clone())).await?;
        assert!(
            outcomes.iter().all(|outcome| matches!(outcome, Outcome::Stored(_))),
            "a write was done twice: {outcomes:?}"
        );
        let left: Vec<_> =
            store.scan(KeyRange::prefix(&scratch)).map_ok(|record| record.key).try_collect().await?;
        assert_eq!(left, [format!("{scratch}{round}").into_bytes()]);
        shared.rounds[client as usize].fetch_add(1, Relaxed);
        // The nodes need the cores for their jobs too.
        let pause = (began.elapsed() * rng.u32(..8)).min(PAUSE_MAX);
        if !shared.is_awaited.load(Relaxed) {
            tokio::time::sleep(pause).await;
        }
    }
    Ok(history)
}

/// That refusal must have changed nothing, or a conditional write would show as done twice.
async fn retry_while_disk_is_full<T, F: Future<Output = Result<T>>>(write: impl Fn() -> F) -> Result<T> {
    loop {
        match write().await {
            Err(error) if error.kind() == ErrorKind::Refused && error.to_string().contains("out of disk") => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            outcome => return outcome,
        }
    }
}

async fn call(store: &AsyncStore, key: &str, last_seen: &mut Option<u64>, rng: &mut Rng) -> Result<Call> {
    if rng.bool() {
        let found = store.get_record(key).await?.map(|record| (record.version, record.value));
        *last_seen = found.as_ref().map(|(version, _)| *version);
        return Ok(Call::Get(found));
    }
    let (expected, value) = (*last_seen, rng.u64(..).to_le_bytes().to_vec());
    let condition = expected.map_or(Condition::Absent, Condition::Version);
    let stored = match retry_while_disk_is_full(|| store.put_if(key, &value, condition)).await {
        Err(error) if error.kind() == ErrorKind::Conflict => None,
        stored => Some(stored?),
    };
    *last_seen = stored.or(expected);
    Ok(Call::Put { expected, value, stored })
}
