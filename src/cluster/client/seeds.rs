//! Asking servers for their assignments, and choosing the store that a client keeps to.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout, timeout_at};

use super::remote::{CONNECT_TIMEOUT, Link};
use crate::Result;
use crate::cluster::unavailable;
use crate::cluster::wire::StoreId;
use crate::cluster::wire::error::Fate;
use crate::cluster::wire::own::Assignments;
use crate::error::refused;

/// How long the other seeds get once a cluster that has a quorum has answered.
const SLOW_SEED_TIMEOUT: Duration = Duration::from_secs(1);

/// What one server has answered.
pub struct Response {
    link: Link,
    /// A server names its store even if it refuses the call.
    pub store_id: Option<StoreId>,
    assignments: std::result::Result<Assignments, Fate>,
}

impl Response {
    async fn fetch(link: Link) -> Self {
        let (store_id, assignments) = match timeout(CONNECT_TIMEOUT, link.data().get_assignments(())).await {
            Ok(Ok(response)) => {
                (StoreId::from_headers(response.metadata().as_ref()), Ok(response.into_inner()))
            }
            Ok(Err(status)) => (StoreId::from_headers(status.metadata().as_ref()), Err(status.into())),
            Err(_) => (None, Err(Fate::Undelivered("it does not answer".into()))),
        };
        Self { link, store_id, assignments }
    }

    /// The assignments, unless the server is a node that hears from no quorum.
    fn current_assignments(&self) -> Option<&Assignments> {
        self.assignments.as_ref().ok().filter(|assignments| !assignments.is_cut_off)
    }

    /// Whether it is from a cluster that has a quorum, and a node at the address of `link`.
    fn lists_node(&self, link: &Link) -> bool {
        let mut nodes = self.current_assignments().into_iter().flat_map(|assignments| &assignments.nodes);
        nodes.any(|node| node.address == link.address)
    }

    fn describe(&self) -> String {
        let name = self.store_id.map_or("a store with no id".into(), |store_id| format!("store {store_id}"));
        format!("{} serves {name}", self.link)
    }
}

/// Asks all `links` at once, and stops at the first server that is sure of its assignments.
pub async fn fetch_until_current(links: Vec<Link>) -> Vec<Response> {
    let mut pending: FuturesUnordered<_> = links.into_iter().map(Response::fetch).collect();
    let mut responses = Vec::<Response>::new();
    while responses.last().is_none_or(|last| last.current_assignments().is_none())
        && let Some(response) = pending.next().await
    {
        responses.push(response);
    }
    responses
}

/// Returns the store that `seeds` stand for, and the responses that are not from another.
pub async fn choose_store(seeds: &[Link]) -> Result<(Option<StoreId>, Vec<Response>)> {
    let mut responses = fetch_from_seeds(seeds).await;
    let is_from_store = |response: &Response| response.store_id.is_some() || response.assignments.is_ok();
    let named: Vec<_> = responses.iter().filter(|response| is_from_store(response)).collect();
    // A store at the address of a cluster's node has only taken that address. It is the cluster that is meant.
    let explains_all = |candidate: &&&Response| {
        named.iter().all(|other| other.store_id == candidate.store_id || candidate.lists_node(&other.link))
    };
    let mut candidates = named.iter().filter(explains_all).map(|candidate| candidate.store_id);
    let store_id = candidates.next().filter(|first| candidates.all(|other| other == *first));
    let Some(store_id) = store_id.or(named.is_empty().then_some(None)) else {
        let descriptions: Vec<_> = named.iter().map(|response| response.describe()).collect();
        return Err(refused(format_args!(
            "the addresses are of different stores: {}; give those of one store",
            descriptions.join(", ")
        )));
    };
    responses.retain(|response| !is_from_store(response) || response.store_id == store_id);
    Ok((store_id, responses))
}

/// Waits for every seed that could change the choice of the store.
async fn fetch_from_seeds(seeds: &[Link]) -> Vec<Response> {
    let mut pending: FuturesUnordered<_> = seeds.iter().cloned().map(Response::fetch).collect();
    let (mut responses, mut deadline) = (Vec::<Response>::new(), Instant::now() + 2 * CONNECT_TIMEOUT);
    while let Ok(Some(response)) = timeout_at(deadline, pending.next()).await {
        if response.current_assignments().is_some_and(|assignments| !assignments.nodes.is_empty()) {
            deadline = deadline.min(Instant::now() + SLOW_SEED_TIMEOUT);
        }
        responses.push(response);
        let is_accounted_for = |seed: &Link| {
            responses
                .iter()
                .any(|response| response.link.address == seed.address || response.lists_node(seed))
        };
        if seeds.iter().all(is_accounted_for) {
            break;
        }
    }
    responses
}

/// The most trustworthy assignments and their server, or else why there are none.
pub fn select_assignments(responses: Vec<Response>) -> Result<(Link, Assignments)> {
    let (mut candidates, mut refusal, mut causes) = (Vec::new(), None, Vec::new());
    for Response { link, assignments, .. } in responses {
        match assignments {
            Ok(assignments) => candidates.push((link, assignments)),
            Err(Fate::Answered(error)) => _ = refusal.get_or_insert(error),
            Err(Fate::Undelivered(cause)) => causes.push(format!("{link}: {cause}")),
            Err(Fate::Unknown(cause)) => causes.push(format!("{link}: {cause}{}", link.advice())),
        }
    }
    let best = candidates.into_iter().max_by_key(|(_, assignments)| {
        (!assignments.is_cut_off, assignments.nodes.iter().filter(|node| node.is_live).count())
    });
    best.ok_or_else(|| {
        refusal.unwrap_or_else(|| unavailable(format_args!("cannot reach {}", causes.join("; "))))
    })
}
