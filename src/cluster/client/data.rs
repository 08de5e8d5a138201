//! Records and the feed.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tonic::Streaming;

use super::pool::CALL_BYTES_MAX;
use super::{Client, Link, Manner, Repeat, Router};
use crate::async_store::events::EventBatch;
use crate::async_store::request::{Chunks, OwnedKey, ScanRequest, Scope, WhenFull};
use crate::cluster::wire::error::Fate;
use crate::cluster::wire::{all, own, try_all};
use crate::shard::{Operation, front_len};
use crate::{AsKey, Cursor, Error, ErrorKind, Key, Outcome, Record, Result, Write};

/// The keys of one request take about this much at most.
const GET_BYTES_MAX: usize = 4 << 20;

type Watching = (Link, Streaming<own::WatchResponse>);

impl Client {
    pub async fn write(&self, operation: Operation, when_full: WhenFull) -> Result<Vec<Outcome>> {
        let wait = when_full == WhenFull::Wait;
        match operation {
            Operation::Writes { writes, atomic } => {
                if let ([write], false) = (&writes[..], atomic || wait)
                    && write.bytes() <= CALL_BYTES_MAX
                    && let Some(outcome) = self.writes.call(write.clone()).await?
                {
                    return Ok(vec![outcome]);
                }
                write(&self.router, writes, atomic, when_full).await
            }
            Operation::DeleteRange { keys, .. } => {
                let (visa, repeat) = self.router.new_visa();
                let request = &own::DeleteRangeRequest { keys: Some(keys.into()), wait, id: visa.id() };
                let send = |link: Link| async move { link.data().delete_range(request.clone()).await };
                self.router.call(0, Manner::bounded(repeat), send).await.map(|_| Vec::new())
            }
            Operation::DeleteKeys { .. } => unreachable!("only Oxia's protocol has these"),
        }
    }

    pub fn get(self: &Arc<Self>, keys: Vec<OwnedKey>) -> Chunks<Option<Record>> {
        let step = |(client, mut keys): (Arc<Self>, std::vec::IntoIter<OwnedKey>)| async move {
            let count = front_len(keys.as_slice(), GET_BYTES_MAX, bytes_of);
            let front: Vec<_> = keys.by_ref().take(count).collect();
            let pooled = match &front[..] {
                [] => return Ok(None),
                [key] if bytes_of(key) <= CALL_BYTES_MAX => client.gets.call(key.clone()).await?,
                _ => None,
            };
            let records = match pooled {
                Some(found) => vec![found],
                None => get(&client.router, front).await?,
            };
            Ok(Some((records, (client, keys))))
        };
        stream::try_unfold((self.clone(), keys.into_iter()), step).boxed()
    }

    /// Once it has given records it is not made again, since it would show another instant. So it
    /// gives none before it has the second message too: a short scan then never fails halfway.
    pub fn scan(self: &Arc<Self>, request: ScanRequest) -> Chunks<Record> {
        let hash = match &request.scope {
            Scope::Partition(partition_key) => Key::new(partition_key).hash(),
            Scope::Store | Scope::Shard(_) => 0,
        };
        let (client, request) = (self.clone(), own::ScanRequest::from(request));
        let open = async move {
            let request = &request;
            let send = |link: Link| async move {
                let (first, mut rest) = with_first(link.data().scan(request.clone()).await?).await?;
                Ok(([first, rest.message().await?], rest))
            };
            let (first, rest) = client.router.call(hash, Manner::bounded(Repeat::Harmless), send).await?;
            let cut_short = |status| match Fate::from(status) {
                Fate::Answered(error) => error,
                Fate::Undelivered(cause) | Fate::Unknown(cause) => {
                    Error::new(ErrorKind::Unavailable, format_args!("the scan was cut short: {cause}"))
                }
            };
            Ok::<_, Error>(stream::iter(first.into_iter().flatten().map(Ok)).chain(rest.map_err(cut_short)))
        };
        stream::once(open).try_flatten().map(|response| try_all(response?.records)).boxed()
    }

    pub fn feed(
        self: &Arc<Self>,
        cursor: Cursor,
        with_values: bool,
    ) -> BoxStream<'static, Result<EventBatch>> {
        let request = own::WatchRequest { cursor: cursor.to_string(), with_values };
        let step = |(client, mut request, open): (Arc<Self>, own::WatchRequest, Option<Watching>)| async move {
            let next = match open {
                Some((link, mut responses)) => {
                    let response = client.router.while_live(&link, responses.message()).await.ok().flatten();
                    response.map(|response| (Some(response), (link, responses)))
                }
                None => None,
            };
            // Whatever ended the stream, asking again from the cursor either mends it or says why not.
            let (response, watching) = match next {
                Some(next) => next,
                None => client.watch(&request).await?,
            };
            let response = response.ok_or_else(incomplete)?;
            request.cursor.clone_from(&response.cursor);
            Ok(Some((response.try_into()?, (client, request, Some(watching)))))
        };
        stream::try_unfold((self.clone(), request, None), step).boxed()
    }

    async fn watch(&self, request: &own::WatchRequest) -> Result<(Option<own::WatchResponse>, Watching)> {
        let send = |link: Link| async move {
            let (first, rest) = with_first(link.data().watch(request.clone()).await?).await?;
            Ok((first, (link, rest)))
        };
        self.router.call(0, Repeat::Harmless, send).await
    }

    pub async fn cursor(&self) -> Result<Cursor> {
        call!(self.router, 0, Harmless, data.get_cursor(own::GetCursorRequest { oldest: false }))?
            .text
            .parse()
    }

    pub async fn oldest_cursor(&self) -> Result<Cursor> {
        call!(self.router, 0, Harmless, data.get_cursor(own::GetCursorRequest { oldest: true }))?.text.parse()
    }

    pub async fn pin(&self, name: String, cursor: Cursor, bytes_max: u64) -> Result<()> {
        call!(
            self.router,
            0,
            Never,
            data.pin(own::PinRequest { name, cursor: cursor.to_string(), bytes_max })
        )
    }

    pub async fn pinned(&self, name: String) -> Result<Option<Cursor>> {
        call!(self.router, 0, Harmless, data.get_pin(own::PinName { name }))?
            .cursor
            .map(|text| text.parse())
            .transpose()
    }

    pub async fn unpin(&self, name: String) -> Result<bool> {
        Ok(call!(self.router, 0, Never, data.unpin(own::PinName { name }))?.existed)
    }
}

async fn write(
    router: &Arc<Router>,
    writes: Vec<Write>,
    atomic: bool,
    when_full: WhenFull,
) -> Result<Vec<Outcome>> {
    let (visa, repeat) = router.new_visa();
    let (hash, count) = (writes.first().map_or(0, Write::hash), writes.len());
    let request =
        &own::WriteRequest { writes: all(writes), atomic, wait: when_full == WhenFull::Wait, id: visa.id() };
    let send = |link: Link| async move { link.data().write(request.clone()).await };
    let outcomes: Vec<_> = all(router.call(hash, Manner::bounded(repeat), send).await?.into_inner().outcomes);
    let is_whole = outcomes.len() == count || atomic && matches!(outcomes.last(), Some(Outcome::Conflict(_)));
    if is_whole { Ok(outcomes) } else { Err(incomplete()) }
}

async fn get(router: &Arc<Router>, keys: Vec<OwnedKey>) -> Result<Vec<Option<Record>>> {
    let (hash, request) =
        (keys.first().map_or(0, |key| key.as_key().hash()), &own::GetRequest { keys: all(keys) });
    let send = |link: Link| async move {
        link.data()
            .get(request.clone())
            .await?
            .into_inner()
            .map_ok(|response| response.answers)
            .try_concat()
            .await
    };
    let answers = router.call(hash, Manner::bounded(Repeat::Harmless), send).await?;
    if answers.len() != request.keys.len() {
        return Err(incomplete());
    }
    answers.into_iter().map(|answer| answer.record.map(Record::try_from).transpose()).collect()
}

fn bytes_of(key: &OwnedKey) -> usize {
    key.key.len() + key.partition_key.as_ref().map_or(0, Vec::len) + 8
}

async fn with_first<T>(
    response: tonic::Response<Streaming<T>>,
) -> std::result::Result<(Option<T>, Streaming<T>), tonic::Status> {
    let mut messages = response.into_inner();
    Ok((messages.message().await?, messages))
}

pub fn incomplete() -> Error {
    Error::new(ErrorKind::Io, "the server's answer is incomplete")
}
