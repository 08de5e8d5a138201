//! One stream of calls to a peer. Calls that are ready together leave in one packet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, stream};
use parking_lot::Mutex;
use shardsplit_split::{Failpoint, Site};
use tokio::sync::{mpsc, oneshot};

use super::{Addressee, failure};
use crate::cluster::client::Link;
use crate::cluster::unavailable;
use crate::cluster::wire::peer::Call;
use crate::cluster::wire::peer::call::Ask;
use crate::cluster::wire::peer::reply::Say;
use crate::{Error, ErrorKind, Result};

/// After a failure calls fail at once for so long, or hundreds of groups would each dial again.
const REDIAL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Exchange(Arc<Shared>);

struct Shared {
    link: Link,
    addressee: Addressee,
    site: Arc<Site>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Set while a stream is open, or being opened.
    calls: Option<mpsc::UnboundedSender<Call>>,
    last_id: u64,
    unanswered: HashMap<u64, oneshot::Sender<Result<Say>>>,
    last_failure: Option<(Instant, Error)>,
}

impl Exchange {
    pub(super) fn new(link: Link, addressee: Addressee, site: Arc<Site>) -> Self {
        Self(Arc::new(Shared { link, addressee, site, state: Mutex::default() }))
    }

    pub fn send(&self, group: u64, ask: Ask) -> impl Future<Output = Result<Say>> + use<> {
        let ((caller, reply), state) = (oneshot::channel(), &mut *self.0.state.lock());
        match &state.last_failure {
            Some((failed_at, error)) if failed_at.elapsed() < REDIAL_INTERVAL => {
                _ = caller.send(Err(unavailable(error)))
            }
            _ => {
                state.last_id += 1;
                state.unanswered.insert(state.last_id, caller);
                let calls = state.calls.get_or_insert_with(|| {
                    let (calls, outbox) = mpsc::unbounded_channel();
                    tokio::spawn(self.0.clone().converse(outbox));
                    calls
                });
                let _ = calls.send(Call { id: state.last_id, group, ask: Some(ask) });
            }
        }
        reply.map(|reply| reply.unwrap_or_else(|_| Err(crate::core::offline())))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.state.lock().calls = None;
    }
}

impl Shared {
    async fn converse(self: Arc<Self>, mut outbox: mpsc::UnboundedReceiver<Call>) {
        let listen = async {
            let calls = stream::poll_fn(move |context| outbox.poll_recv(context));
            let mut replies = self.link.peer().exchange(self.addressee.request(calls)).await?.into_inner();
            while let Some(reply) = replies.message().await?
                && self.site.failpoints.reach(Failpoint::PeerContacted).is_ok()
            {
                if let Some((caller, say)) = self.state.lock().unanswered.remove(&reply.id).zip(reply.say) {
                    let _ = caller.send(Ok(say));
                }
            }
            Ok(())
        };
        let error = match listen.await {
            Ok(()) => unavailable(format_args!("{} has hung up", self.link)),
            Err(status) => failure(&self.link.address, status),
        };
        let mut state = self.state.lock();
        let is_news = state.last_failure.as_ref().is_none_or(|(_, last)| *last != error);
        if is_news && error.kind() != ErrorKind::Unavailable {
            tracing::warn!(node = self.addressee.node, %error, "a node refuses this one");
        } else if is_news {
            tracing::debug!(node = self.addressee.node, %error, "lost a node");
        }
        state.calls = None;
        state.unanswered.drain().for_each(|(_, caller)| _ = caller.send(Err(unavailable(&error))));
        state.last_failure = Some((Instant::now(), error));
    }
}
