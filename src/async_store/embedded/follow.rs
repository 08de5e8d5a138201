//! Following the logs. A follower takes a thread only while it has something to read.

use futures_util::stream::{self, BoxStream, StreamExt};

use super::read::ITEM_OVERHEAD_BYTES;
use super::{Embedded, TaskClass};
use crate::async_store::events::{Advance, EventBatch};
use crate::{Cursor, Feed, Result, Store};

/// Each watcher keeps a few batches in memory, as events and in its transport's buffers.
const BATCH_BYTES_MAX: usize = 128 << 10;

/// A reader of the logs that makes batches of what it finds.
pub(crate) trait Follow: Send + 'static {
    type Batch: Send + 'static;

    /// Whether there is anything to read. It must not block.
    fn has_news(&self) -> bool;
    fn read(&mut self) -> Result<Self::Batch>;
}

struct Events {
    feed: Feed,
    /// As the subscriber has it after the last batch.
    cursor: Cursor,
}

impl Follow for Events {
    type Batch = EventBatch;

    fn has_news(&self) -> bool {
        self.feed.has_news()
    }

    fn read(&mut self) -> Result<EventBatch> {
        let (mut batch, mut bytes) = (EventBatch::default(), 0);
        while bytes < BATCH_BYTES_MAX && !batch.is_caught_up {
            match self.feed.try_next() {
                Ok(Some(event)) => {
                    bytes += event.bytes() + ITEM_OVERHEAD_BYTES;
                    batch.events.push((event, Advance::record(&mut self.cursor, &self.feed)));
                }
                Ok(None) => batch.is_caught_up = true,
                Err(error) if batch.events.is_empty() => return Err(error),
                // The next read meets the error again.
                Err(_) => break,
            }
        }
        batch.is_caught_up |= !self.has_news();
        self.cursor = self.feed.cursor();
        Ok(EventBatch { cursor: self.cursor.clone(), ..batch })
    }
}

impl Embedded {
    pub fn feed(&self, cursor: Cursor, with_values: bool) -> BoxStream<'static, Result<EventBatch>> {
        self.follow(move |store| {
            let feed = store.feed(&cursor)?;
            Ok(Events { feed: if with_values { feed.with_values() } else { feed }, cursor })
        })
    }

    /// One batch at once, and another whenever there is news. It fails when the store closes.
    pub fn follow<F: Follow>(
        &self,
        open: impl FnOnce(&Store) -> Result<F> + Send + 'static,
    ) -> BoxStream<'static, Result<F::Batch>> {
        let (store, core) = (self.store.clone(), self.store.core().clone());
        let open: Box<dyn FnOnce() -> Result<F> + Send> = Box::new(move || open(&store));
        let step = move |state: std::result::Result<F, _>| {
            let core = core.clone();
            async move {
                while let Ok(follower) = &state {
                    // Listening comes first, so that no commit falls between the look and the wait.
                    let listener = core.commons.changed.listen();
                    core.layout.load().shards()?;
                    if follower.has_news() {
                        break;
                    }
                    listener.await;
                }
                TaskClass::Feed
                    .run_blocking(move || {
                        let mut follower = state.or_else(|open: Box<dyn FnOnce() -> _ + Send>| open())?;
                        Ok(Some((follower.read()?, Ok(follower))))
                    })
                    .await
            }
        };
        stream::try_unfold(Err(open), step).boxed()
    }
}
