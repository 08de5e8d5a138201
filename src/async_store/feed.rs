//! The change feed.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};

use super::events::{Advance, EventBatch};
use super::{AsyncStore, either};
use crate::{Cursor, Event, Result};

/// # The change feed
impl AsyncStore {
    /// The place after every write that has been acknowledged.
    pub async fn cursor(&self) -> Result<Cursor> {
        either!(self, backend => backend.cursor().await)
    }

    /// The place before the oldest event that is retained.
    pub async fn oldest_cursor(&self) -> Result<Cursor> {
        either!(self, backend => backend.oldest_cursor().await)
    }

    /// The events after `cursor`, as [`Store::feed`](crate::Store::feed) gives them.
    pub fn feed(&self, cursor: &Cursor) -> AsyncFeed {
        AsyncFeed {
            unsent: Some(self.clone()),
            with_values: false,
            ends_when_caught_up: false,
            cursor: cursor.clone(),
            batches: None,
            batch: Default::default(),
            cursor_after_batch: None,
        }
    }

    /// Durably keeps the events after `cursor`, past the retention, while they take no more than
    /// `bytes_max`. Pinning a name again moves that pin.
    pub async fn pin(&self, name: &str, cursor: &Cursor, bytes_max: u64) -> Result<()> {
        either!(self, backend => backend.pin(name.into(), cursor.clone(), bytes_max).await)
    }

    /// The cursor of the pin called `name`.
    pub async fn pinned(&self, name: &str) -> Result<Option<Cursor>> {
        either!(self, backend => backend.pinned(name.into()).await)
    }

    /// Removes the pin called `name`, and returns whether there was one.
    pub async fn unpin(&self, name: &str) -> Result<bool> {
        either!(self, backend => backend.unpin(name.into()).await)
    }
}

/// A stream of a store's changes, which waits for more. An error is its last item: a cursor that has
/// [expired](crate::ErrorKind::Expired), or a store that has closed. If the connection to a server
/// breaks, it resumes by itself.
#[must_use]
pub struct AsyncFeed {
    /// Until it is first polled.
    unsent: Option<AsyncStore>,
    with_values: bool,
    ends_when_caught_up: bool,
    cursor: Cursor,
    batches: Option<BoxStream<'static, Result<EventBatch>>>,
    batch: std::vec::IntoIter<(Event, Advance)>,
    cursor_after_batch: Option<Cursor>,
}

impl AsyncFeed {
    /// Makes its events carry the values that were put. Call it before polling.
    pub fn with_values(self) -> Self {
        Self { with_values: true, ..self }
    }

    /// Makes it end at the last change, and not wait for more.
    pub fn until_caught_up(self) -> Self {
        Self { ends_when_caught_up: true, ..self }
    }

    /// The place after the last event that it has given.
    pub fn cursor(&self) -> Cursor {
        self.cursor.clone()
    }
}

impl Stream for AsyncFeed {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if let Some(store) = self.unsent.take() {
            self.batches = Some(either!(store, backend => backend.feed(self.cursor(), self.with_values)));
        }
        loop {
            if let Some((event, advance)) = self.batch.next() {
                advance.apply(&mut self.cursor);
                return Poll::Ready(Some(Ok(event)));
            }
            if let Some(cursor) = self.cursor_after_batch.take() {
                self.cursor = cursor;
            }
            let Some(batches) = &mut self.batches else { return Poll::Ready(None) };
            match ready!(batches.poll_next_unpin(context)) {
                Some(Ok(batch)) => {
                    (self.batch, self.cursor_after_batch) = (batch.events.into_iter(), Some(batch.cursor));
                    if batch.is_caught_up && self.ends_when_caught_up {
                        self.batches = None;
                    }
                }
                last => {
                    self.batches = None;
                    return Poll::Ready(last.and_then(Result::err).map(Err));
                }
            }
        }
    }
}
