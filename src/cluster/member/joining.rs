//! Starting with a `join` list: finding the cluster of the listed servers, or choosing who founds it.
//!
//! An empty node cannot tell a first start from a lost disk, so silence never permits a founding. A
//! cluster is founded only once every listed server has answered that it is in none, and that no
//! cluster is calling it. Each empty node votes for one founder, who needs the votes of its whole
//! list. So lists that differ but overlap still give one cluster.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::discovery::Prober;
use super::enrol::{adopt, check_empty, found, go_offline, read_member};
use super::{Cluster, Footing};
use crate::async_store::embedded::blocking;
use crate::cluster::peer::{failure, request};
use crate::cluster::server::Readiness;
use crate::cluster::unavailable;
use crate::cluster::wire::peer::probe_response::{Joining, State};
use crate::cluster::wire::peer::{JoinRequest, ProbeResponse};
use crate::core::Core;
use crate::error::refused;
use crate::{Error, ErrorKind, PlacementRule, Result};

/// How long `serve` blocks for a cluster to admit the node. The seeds may be starting too.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The responses of one round of probes, by the address that was dialed.
#[derive(Default)]
struct Seeds {
    /// Whether the list has this node too. Its response is not among the others.
    includes_self: bool,
    /// Nodes of clusters, with the cluster's id.
    members: Vec<(String, u64)>,
    /// Servers that stand alone, with the store's id.
    standalone: Vec<(String, u64)>,
    joining: Vec<(String, Joining)>,
    failures: Vec<Error>,
}

/// What an empty node does next.
enum Step {
    /// Asks one of these to admit it. Without a cluster id, that server founds a cluster.
    Join(Vec<String>, Option<u64>),
    Found,
    Wait(Error),
}

/// Keeps the program's own calls from an empty store until it has joined, or has given up.
struct OfflineGuard(Arc<Core>);

impl OfflineGuard {
    fn new(core: &Arc<Core>) -> Result<Self> {
        go_offline(core);
        let guard = Self(core.clone());
        check_empty(core).map(|()| guard)
    }
}

impl Drop for OfflineGuard {
    fn drop(&mut self) {
        if self.0.catalog.read().is_ok_and(|catalog| catalog.member.is_none()) {
            self.0.commons.replicated.store(false, SeqCst);
            self.0.commons.offline.store(false, SeqCst);
        }
    }
}

/// A server on its way into a cluster.
pub(in crate::cluster) struct Joiner {
    footing: Footing,
    readiness: Arc<Readiness>,
    stopping: CancellationToken,
    prober: Prober,
    /// The same in every attempt, so that the cluster admits the node once.
    nonce: u64,
    offline_guard: Option<OfflineGuard>,
}

impl Joiner {
    pub fn new(footing: Footing, readiness: Arc<Readiness>, stopping: CancellationToken) -> Self {
        let prober = Prober::new(&footing.options);
        Self { footing, readiness, stopping, prober, nonce: fastrand::u64(..), offline_guard: None }
    }

    /// Starts the node, or leaves the store standing alone if it is to. Returns `false` if the node is
    /// in its own list and must wait for other servers, which its caller may have yet to start.
    pub async fn start(&mut self) -> Result<bool> {
        let core = self.core();
        let member = read_member(&core)?;
        if member.is_some() || check_empty(&core).is_err() {
            let seeds = self.probe_seeds().await;
            match &member {
                Some(member) => seeds.check_cluster(member.cluster),
                None => seeds.check_founder(&core),
            }
            .map_err(add_join_context)?;
        } else if self.footing.options.join.is_some() {
            return self.join_until_deadline().await.map_err(add_join_context);
        }
        self.finish().await.map(|()| true)
    }

    /// Goes on after [`Self::start`] has returned `false`, until the node runs or its server stops.
    pub async fn keep_joining(mut self) {
        while self.stopping.run_until_cancelled(sleep(RETRY_INTERVAL)).await.is_some() {
            let seeds = self.probe_seeds().await;
            match self.try_join(&seeds, JOIN_TIMEOUT).await {
                Ok(()) => return,
                Err(error) => self.readiness.set_join_error(error),
            }
        }
    }

    async fn join_until_deadline(&mut self) -> Result<bool> {
        let deadline = Instant::now() + JOIN_TIMEOUT;
        loop {
            let seeds = self.probe_seeds().await;
            let error = match self.try_join(&seeds, deadline.saturating_duration_since(Instant::now())).await
            {
                Ok(()) => return Ok(true),
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io) => error,
                Err(error) => return Err(error),
            };
            self.readiness.set_join_error(error.clone());
            if seeds.includes_self {
                return Ok(false);
            }
            if Instant::now() + 2 * RETRY_INTERVAL >= deadline {
                return Err(error);
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn try_join(&mut self, seeds: &Seeds, join_timeout: Duration) -> Result<()> {
        let (core, own_address) = (self.core(), self.footing.address.clone()?);
        // An earlier attempt has joined, and has failed to start the node.
        if read_member(&core)?.is_some() {
            return self.finish().await;
        }
        if self.offline_guard.is_none() {
            self.offline_guard = Some(OfflineGuard::new(&core)?);
        }
        let vote = seeds.choose_founder(&own_address).filter(|_| self.readiness.is_unclaimed());
        // A seed that has not answered may be this node, under another name.
        let is_candidate = (seeds.includes_self || seeds.failures.is_empty()).then_some(seeds.includes_self);
        self.readiness.set_vote(is_candidate, vote.clone());
        match seeds.choose_step(vote.filter(|founder| *founder == own_address))? {
            Step::Wait(cause) => return Err(cause),
            // A list of only this node cannot show that it has no former peers. Standing alone, it
            // founds a cluster when another joins it, and its former peers can still start and claim it.
            Step::Found if seeds.joining.is_empty() => self.offline_guard = None,
            Step::Found => {
                let (footing, runtime) = (self.footing.clone(), Handle::current());
                self.offline_guard = None;
                blocking(move || found(footing, &runtime)).await?;
            }
            Step::Join(addresses, cluster) => {
                let address = fastrand::choice(addresses).expect("a step to join has an address");
                self.request_admission(&address, cluster, join_timeout).await?;
            }
        }
        self.finish().await
    }

    async fn request_admission(
        &self,
        seed: &str,
        cluster: Option<u64>,
        join_timeout: Duration,
    ) -> Result<()> {
        let (options, dispatcher) = (&self.footing.options, self.footing.dispatcher.clone());
        let message = JoinRequest {
            address: self.footing.address.clone()?,
            nonce: self.nonce,
            cluster,
            host: options.placement.host(0),
            is_ring: options.placement.rule.map(|rule| rule == PlacementRule::Ring),
        };
        let mut client = options.dial_peer(seed)?.peer();
        let response =
            self.stopping.run_until_cancelled(timeout(join_timeout, client.join(request(message))));
        let response = response.await.and_then(std::result::Result::ok);
        let response = response.ok_or_else(|| unavailable(format_args!("{seed} does not answer")))?;
        let member = response.map_err(|status| failure(seed, status))?.into_inner();
        blocking(move || {
            let _starting = dispatcher.starting.lock();
            adopt(&dispatcher.core, &member)
        })
        .await
    }

    /// Starts the node that the catalog names, if there is one and it is not running, and admits clients.
    async fn finish(&self) -> Result<()> {
        let core = self.core();
        let is_member = read_member(&core)?.is_some();
        if is_member && core.cluster.load().is_none() {
            Cluster::start(self.footing.clone()).await?;
        }
        self.readiness.mark_started(is_member);
        Ok(())
    }

    async fn probe_seeds(&mut self) -> Seeds {
        // A node may have no route to the address that it advertises.
        let is_own_address = |seed: &&str| self.footing.address.as_deref() == Ok(seed);
        let (own, others): (Vec<_>, Vec<_>) = self.footing.options.seeds().partition(is_own_address);
        let mut seeds = Seeds { includes_self: !own.is_empty(), ..Seeds::default() };
        let responses = self.prober.probe_all(others.into_iter().map(String::from), None).await;
        seeds.extend(responses, self.readiness.server_id);
        // The list may name no other node of the cluster that expects this one.
        if seeds.includes_self
            && seeds.members.is_empty()
            && seeds.standalone.is_empty()
            && let Some(address) = self.readiness.get_claimant_address()
        {
            seeds.extend(self.prober.probe_all([address], None).await, self.readiness.server_id);
        }
        seeds
    }

    fn core(&self) -> Arc<Core> {
        self.footing.dispatcher.core.clone()
    }
}

impl Seeds {
    fn extend(&mut self, responses: Vec<(String, Result<ProbeResponse>)>, own_server_id: u64) {
        for (address, response) in responses {
            match response.map(|response| (response.server_id, response.state)) {
                Ok((server_id, _)) if server_id == own_server_id => self.includes_self = true,
                Ok((_, Some(State::Member(node)))) => self.members.push((address, node.cluster)),
                Ok((_, Some(State::StandaloneStore(store_id)))) => self.standalone.push((address, store_id)),
                Ok((_, Some(State::Joining(joining)))) => self.joining.push((address, joining)),
                Ok((_, None)) => self.failures.push(unavailable(format_args!("{address} sent no state"))),
                Err(error) => self.failures.push(error),
            }
        }
    }

    /// The first failure that another attempt would meet too, such as a wrong token.
    fn find_refusal(&self) -> Option<Error> {
        self.failures
            .iter()
            .find(|error| !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io))
            .cloned()
    }

    /// A node needs no seed to start, but must not pass for a node of the cluster that its seeds are in.
    fn check_cluster(&self, own_cluster: u64) -> Result<()> {
        match self.members.first() {
            _ if self.members.iter().any(|(_, cluster)| *cluster == own_cluster) => Ok(()),
            Some((address, _)) => {
                Err(refused(format_args!("{address} is a node of another cluster than this store")))
            }
            // An unrelated server at one seed's address must not keep a quorum from starting.
            None => Ok(()),
        }
    }

    /// A store with data can be in the list only as its founder: it stands alone until the others join it.
    fn check_founder(&self, core: &Core) -> Result<()> {
        let has_other_store = !self.members.is_empty() || !self.standalone.is_empty();
        let lists_only_others = !self.includes_self && self.joining.len() + self.failures.len() > 0;
        if has_other_store || lists_only_others {
            check_empty(core)
        } else {
            self.find_refusal().map_or(Ok(()), Err)
        }
    }

    /// The lowest address among the nodes that list themselves, if every seed is waiting to join.
    fn choose_founder(&self, own_address: &str) -> Option<String> {
        let all_are_joining = self.members.is_empty()
            && self.standalone.is_empty()
            && self.failures.is_empty()
            && self.joining.iter().all(|(_, seed)| seed.is_candidate.is_some());
        let candidates = self.joining.iter().filter(|(_, seed)| seed.is_candidate());
        let addresses =
            candidates.map(|(_, seed)| &seed.address[..]).chain(self.includes_self.then_some(own_address));
        addresses.min().filter(|_| all_are_joining).map(String::from)
    }

    /// `own_candidacy` is this node's address, if it has voted for itself.
    fn choose_step(&self, own_candidacy: Option<String>) -> Result<Step> {
        let list_addresses =
            |seeds: &[(String, u64)]| seeds.iter().map(|(address, _)| address.clone()).collect();
        if let Some((_, cluster)) = self.members.first() {
            check_same_id(&self.members, "cluster")?;
            return Ok(Step::Join(list_addresses(&self.members), Some(*cluster)));
        }
        check_same_id(&self.standalone, "store")?;
        if let Some(refusal) = self.find_refusal() {
            return Err(refusal);
        }
        if let Some(failure) = self.failures.first() {
            return Ok(Step::Wait(failure.clone()));
        }
        if !self.standalone.is_empty() {
            return Ok(Step::Join(list_addresses(&self.standalone), None));
        }
        if own_candidacy.is_some() && self.joining.iter().all(|(_, seed)| seed.vote == own_candidacy) {
            return Ok(Step::Found);
        }
        Ok(Step::Wait(unavailable("every listed server is empty, and they have not agreed on a founder")))
    }
}

/// Fails, naming both, if two of `seeds` have different ids. `noun` says what those identify.
fn check_same_id(seeds: &[(String, u64)], noun: &str) -> Result<()> {
    match seeds.array_windows().find(|[(_, first_id), (_, second_id)]| first_id != second_id) {
        Some([(first, first_id), (second, second_id)]) => Err(refused(format_args!(
            "{first} is of {noun} {first_id:016x}, and {second} is of {noun} {second_id:016x}; list only one of them"
        ))),
        None => Ok(()),
    }
}

fn add_join_context(error: Error) -> Error {
    Error::new(error.kind(), format_args!("cannot join: {error}"))
}
