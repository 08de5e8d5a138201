//! Where a call goes, and when it is sent again.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::remote::{Link, Remote};
use super::seeds;
use crate::cluster::Visa;
use crate::cluster::replica::Caller;
use crate::cluster::wire::StoreId;
use crate::cluster::wire::error::Fate;
use crate::cluster::wire::own::Assignments;
use crate::{Error, ErrorKind, Result};

const BACKOFF_MIN: Duration = Duration::from_millis(10);
const BACKOFF_MAX: Duration = Duration::from_millis(250);
/// Routes that are in use are fetched again after this: leaders move, and a server may found a cluster.
const ROUTES_AGE_MAX: Duration = Duration::from_secs(1);
/// Well within the hour for which a cluster remembers its answers.
const RESEND_TIME_MAX: Duration = Duration::from_mins(20);

pub struct Router {
    pub remote: Remote,
    /// The servers that it was given. Any of them can say where the shards are.
    seeds: Vec<Link>,
    /// Chosen when it connects. Every link names it, so no other store takes a call.
    store_id: Option<StoreId>,
    /// At the last fetch of routes, every address that it knows was serving another store.
    is_store_replaced: AtomicBool,
    routes: ArcSwap<Routes>,
    /// Held while routes are fetched. It has when that last began.
    fetching: Arc<Mutex<Instant>>,
    caller: Arc<Caller>,
}

/// Any node takes any call, so stale routes cost a hop at most.
#[derive(Default)]
struct Routes {
    /// The last hash of each shard, in order, and its leader.
    leaders: Vec<(u32, Link)>,
    /// Each with whether it is live. There is none unless the server is a node of a cluster.
    nodes: Vec<(Link, bool)>,
    is_cut_off: bool,
}

impl Routes {
    fn find_entry(&self, hash: u32) -> Option<&(u32, Link)> {
        self.leaders.get(self.leaders.partition_point(|(max, _)| *max < hash))
    }

    /// Whether the cluster has lost the node at `address`, and no live one has moved there.
    fn is_silent(&self, address: &str) -> bool {
        let mut nodes = self.nodes.iter().filter(|(node, _)| node.address == address);
        nodes.clone().next().is_some() && nodes.all(|(_, is_live)| !is_live)
    }
}

/// Which server gets a call.
#[derive(Clone, Copy)]
pub enum Target {
    /// The one that leads this hash.
    Leader(u32),
    /// The first that takes it, of those that the client was given.
    Seed,
}

impl From<u32> for Target {
    fn from(hash: u32) -> Self {
        Self::Leader(hash)
    }
}

/// Whether a call may be made twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    /// It changes nothing that the caller would miss.
    Harmless,
    /// It makes a change, and a second call only reports the same outcome.
    Idempotent,
    Never,
    /// It is a write with an id, which a cluster does once.
    ById,
}

/// How a call is made.
#[derive(Clone, Copy)]
pub struct Manner {
    pub repeat: Repeat,
    /// It is a pool's. If its first attempt is refused or not delivered, it fails as `Busy`, and each
    /// caller who is still there goes on alone.
    pub is_pooled: bool,
    /// It is quick if all is well, so a cluster's retry of it is cut short at the timeout.
    pub is_bounded: bool,
}

impl Manner {
    pub fn bounded(repeat: Repeat) -> Self {
        Self { is_bounded: true, ..repeat.into() }
    }
}

impl From<Repeat> for Manner {
    fn from(repeat: Repeat) -> Self {
        Self { repeat, is_pooled: false, is_bounded: false }
    }
}

impl Router {
    pub async fn connect(remote: Remote) -> Result<Arc<Self>> {
        let seeds = remote.seeds()?;
        let (store_id, responses) = seeds::choose_store(&seeds).await?;
        let (link, assignments) = seeds::select_assignments(responses)?;
        let router = Self::new(remote, seeds, store_id);
        router.adopt(&link, assignments).map(|()| Arc::new(router))
    }

    fn new(remote: Remote, seeds: Vec<Link>, store_id: Option<StoreId>) -> Self {
        Self {
            remote,
            seeds: seeds.into_iter().map(|seed| seed.with_store_id(store_id)).collect(),
            store_id,
            is_store_replaced: false.into(),
            routes: ArcSwap::default(),
            fetching: Arc::new(Mutex::new(Instant::now())),
            caller: Caller::new(),
        }
    }

    /// For a new write. Only a cluster remembers ids, so a server that stands alone is sent none.
    pub fn new_visa(&self) -> (Visa, Repeat) {
        if self.is_cluster() { (self.caller.issue(), Repeat::ById) } else { (Visa::default(), Repeat::Never) }
    }

    pub fn is_cluster(&self) -> bool {
        !self.routes.load().nodes.is_empty()
    }

    /// Every link that it has, each address once.
    fn links(&self) -> Vec<Link> {
        let (routes, mut links) = (self.routes.load(), Vec::<Link>::new());
        let known =
            routes.nodes.iter().map(|(link, _)| link).chain(routes.leaders.iter().map(|(_, link)| link));
        for link in self.seeds.iter().chain(known) {
            if links.iter().all(|other| other.address != link.address) {
                links.push(link.clone());
            }
        }
        links
    }

    /// Asks all servers at once, and believes the first that hears from a quorum.
    async fn fetch_routes(&self) -> Result<()> {
        let responses = seeds::fetch_until_current(self.links()).await;
        let is_other_store = |store_id: Option<StoreId>| store_id.is_some() && store_id != self.store_id;
        self.is_store_replaced
            .store(responses.iter().all(|response| is_other_store(response.store_id)), Relaxed);
        let (link, assignments) = seeds::select_assignments(responses)?;
        self.adopt(&link, assignments)
    }

    fn adopt(&self, asked: &Link, Assignments { assignments, nodes, is_cut_off }: Assignments) -> Result<()> {
        let mut links = self.links();
        let mut link_to = |address: &str| -> Result<Link> {
            if let Some(link) = links.iter().find(|link| link.address == address) {
                return Ok(link.clone());
            }
            let link = self.remote.link(address, asked.has_tls)?.with_store_id(self.store_id);
            Ok(links.push_mut(link).clone())
        };
        let mut routes = Routes { is_cut_off, ..Routes::default() };
        for node in nodes {
            routes.nodes.push((link_to(&node.address)?, node.is_live));
        }
        for assignment in assignments {
            // A shard without a quorum keeps its last leader. A call that names no shard may go there too.
            let leader =
                if routes.is_silent(&assignment.leader) { &asked.address } else { &assignment.leader };
            routes.leaders.push((assignment.shard.unwrap_or_default().hashes.max, link_to(leader)?));
        }
        self.routes.store(Arc::new(routes));
        Ok(())
    }

    /// Callers that come together share one fetch.
    async fn refresh_routes(&self, age_max: Duration) {
        let (asked_at, mut fetched_at) = (Instant::now(), self.fetching.lock().await);
        if *fetched_at + age_max < asked_at {
            *fetched_at = Instant::now();
            let _ = self.fetch_routes().await;
        }
    }

    fn leader_of(self: &Arc<Self>, hash: u32) -> Link {
        if self.fetching.try_lock().is_ok_and(|fetched_at| fetched_at.elapsed() > ROUTES_AGE_MAX) {
            let router = self.clone();
            tokio::spawn(async move { router.refresh_routes(ROUTES_AGE_MAX).await });
        }
        self.routes.load().find_entry(hash).map_or(&self.seeds[0], |(_, link)| link).clone()
    }

    /// Each attempt goes to the next seed, of those that are not known to be silent.
    fn choose_seed(&self, attempt_count: usize) -> Link {
        let routes = self.routes.load();
        let live_seeds = self.seeds.iter().filter(|seed| !routes.is_silent(&seed.address));
        live_seeds.cycle().nth(attempt_count).unwrap_or(&self.seeds[attempt_count % self.seeds.len()]).clone()
    }

    /// The last hash of the shard that owns `hash`.
    pub fn find_shard_end(&self, hash: u32) -> u32 {
        self.routes.load().find_entry(hash).map_or(u32::MAX, |(max, _)| *max)
    }

    /// Divides `items` by the nodes that lead their hashes. Each group keeps their order.
    pub fn group_by_leader<T>(&self, items: Vec<T>, get_hash: impl Fn(&T) -> u32) -> Vec<Vec<T>> {
        let (routes, mut groups) = (self.routes.load(), std::collections::BTreeMap::<_, Vec<_>>::new());
        for item in items {
            groups
                .entry(routes.find_entry(get_hash(&item)).map(|(_, link)| &link.address))
                .or_default()
                .push(item);
        }
        groups.into_values().collect()
    }

    /// Gives up on `call` if the rest of the cluster has given up on the node at `link`. A node that
    /// is frozen or cut off keeps its connections open, and would be waited for in vain.
    pub async fn while_live<T>(
        &self,
        link: &Link,
        call: impl Future<Output = std::result::Result<T, Status>>,
    ) -> std::result::Result<T, Fate> {
        let given_up = async {
            loop {
                sleep(ROUTES_AGE_MAX / 2).await;
                if self.is_cluster() {
                    self.refresh_routes(ROUTES_AGE_MAX / 2).await;
                }
                let routes = self.routes.load();
                if !routes.is_cut_off && routes.is_silent(&link.address) {
                    return Fate::Unknown("the other nodes have lost it".into());
                }
            }
        };
        tokio::select! {
            biased;
            answer = call => answer.map_err(Fate::from),
            fate = given_up => Err(fate),
        }
    }

    /// Makes a call to `target`, and makes it again for as long as that is safe.
    pub async fn call<T, F>(
        self: &Arc<Self>,
        target: impl Into<Target>,
        manner: impl Into<Manner>,
        send: impl Fn(Link) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, Status>>,
    {
        let (target, Manner { repeat, is_pooled, is_bounded }) = (target.into(), manner.into());
        let (started, mut backoff, mut attempt_count) = (Instant::now(), BACKOFF_MIN, 0);
        let (mut is_in_doubt, mut is_store_replaced) = (false, false);
        // Since when the call has been held up, and the latest cause of that.
        let mut failure: Option<(Instant, String)> = None;
        if repeat == Repeat::Never && self.is_cluster() {
            // It has one try, which old routes could spend on a node that is known to be lost.
            self.refresh_routes(Duration::ZERO).await;
        }
        loop {
            let link = match target {
                Target::Leader(hash) => self.leader_of(hash),
                Target::Seed => self.choose_seed(attempt_count),
            };
            attempt_count += 1;
            let attempt = self.while_live(&link, send(link.clone()));
            let outcome = match failure.as_ref().filter(|_| is_bounded && self.is_cluster()) {
                Some((since, cause)) => {
                    timeout(self.remote.patience.saturating_sub(since.elapsed()), attempt)
                        .await
                        .unwrap_or_else(|_| Err(Fate::Unknown(cause.clone())))
                }
                None => attempt.await,
            };
            let (may_resend_individually, mut lacks_quorum) = (is_pooled && attempt_count == 1, false);
            let fate = match outcome {
                Ok(answer) => return Ok(answer),
                // A node that has found no quorum says so, and another may have one.
                Err(Fate::Answered(error)) => match (error.kind(), repeat) {
                    (ErrorKind::Unavailable, Repeat::Harmless | Repeat::Idempotent | Repeat::Never)
                        if self.is_cluster() =>
                    {
                        lacks_quorum = true;
                        Fate::Undelivered(error.to_string())
                    }
                    (ErrorKind::Unavailable | ErrorKind::Io, Repeat::ById) => {
                        lacks_quorum = true;
                        Fate::Unknown(error.to_string())
                    }
                    (ErrorKind::Busy | ErrorKind::Refused, _)
                        if is_in_doubt && repeat == Repeat::ById || may_resend_individually =>
                    {
                        Fate::Undelivered(error.to_string())
                    }
                    _ => return Err(error),
                },
                Err(fate) => fate,
            };
            is_in_doubt |= matches!(fate, Fate::Unknown(_)) && repeat != Repeat::Harmless;
            let (Fate::Undelivered(cause) | Fate::Unknown(cause)) = fate else {
                unreachable!("it has returned")
            };
            // The time that a node has waited for a quorum counts towards the timeout.
            let since =
                failure.map_or(if lacks_quorum { started } else { Instant::now() }, |(since, _)| since);
            let has_untried_seed = matches!(target, Target::Seed) && attempt_count < self.seeds.len();
            let is_out_of_time =
                (is_store_replaced || since.elapsed() >= self.remote.patience) && !has_untried_seed;
            if is_in_doubt
                && (repeat == Repeat::Never || is_out_of_time || started.elapsed() > RESEND_TIME_MAX)
            {
                let message = format!("the call to {link} may or may not have been done: {cause}");
                return Err(Error::new(ErrorKind::Io, message));
            }
            if may_resend_individually && !is_in_doubt && !lacks_quorum {
                return Err(Error::new(ErrorKind::Busy, cause));
            }
            if is_out_of_time {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format_args!("the call to {link} failed: {cause}"),
                ));
            }
            failure = Some((since, cause));
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            backoff = BACKOFF_MAX.min(2 * backoff);
            self.refresh_routes(Duration::ZERO).await;
            is_store_replaced = self.is_store_replaced.load(Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;
    use crate::cluster::unavailable;
    use crate::cluster::wire::error::to_status;

    const RETRY_TIMEOUT: Duration = Duration::from_millis(300);

    #[tokio::test]
    async fn address_of_a_silent_node_is_live_once_another_has_moved_there() {
        let link = Remote::new("127.0.0.1:1").seeds().unwrap().remove(0);
        let mut routes = Routes { nodes: vec![(link.clone(), false)], ..Routes::default() };
        assert!(routes.is_silent(&link.address));
        routes.nodes.push((link.clone(), true));
        assert!(!routes.is_silent(&link.address));
    }

    /// Makes a write on a cluster whose node gives up on a quorum after `quorum_timeouts`, one for each
    /// attempt, and then never answers. Returns the error and the number of attempts.
    async fn call_without_quorum(quorum_timeouts: &[Duration]) -> (Error, usize) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let remote = Remote::from(listener.local_addr().unwrap()).patience(RETRY_TIMEOUT);
        tokio::spawn(async move { while listener.accept().await.is_ok() {} });
        let router = Arc::new(Router::new(remote.clone(), remote.seeds().unwrap(), None));
        let nodes = vec![(router.seeds[0].clone(), true)];
        router.routes.store(Arc::new(Routes { nodes, ..Routes::default() }));
        let attempt_count = AtomicUsize::new(0);
        let send = |_| async {
            sleep(*quorum_timeouts.get(attempt_count.fetch_add(1, Relaxed)).unwrap_or(&Duration::MAX)).await;
            Err::<(), _>(to_status(&unavailable("no quorum")))
        };
        let call = timeout(Duration::from_mins(1), router.call(0, Manner::bounded(Repeat::ById), send));
        (call.await.expect("the call outlasts its timeout").unwrap_err(), attempt_count.load(Relaxed))
    }

    #[tokio::test]
    async fn wait_for_quorum_counts_towards_timeout() {
        let (error, attempt_count) = call_without_quorum(&[RETRY_TIMEOUT; 3]).await;
        assert_eq!((error.kind(), attempt_count), (ErrorKind::Io, 1));
    }

    #[tokio::test]
    async fn retry_is_cut_short_at_timeout() {
        let (error, _) = call_without_quorum(&[Duration::ZERO]).await;
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("no quorum"), "{error}");
    }
}
