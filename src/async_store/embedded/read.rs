//! Reads, in as few visits to the blocking pool as their size allows.

use std::iter::Peekable;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::{Embedded, TaskClass};
use crate::async_store::request::{Chunks, OwnedKey, ScanRequest};
use crate::layout::Layout;
use crate::{AsKey, Record, Result};

/// A chunk is larger only if it has a single item. Oxia's Go client takes no message over 4 MiB.
pub(crate) const CHUNK_BYTES_MAX: usize = 1 << 20;
/// Many readers want only the first few records.
const FIRST_CHUNK_BYTES: usize = 64 << 10;
/// More than an item takes on the wire beside its keys and its value.
pub(crate) const ITEM_OVERHEAD_BYTES: usize = 96;
/// So many lookups in memory keep an async thread for about a millisecond.
const CACHED_LOOKUPS_MAX: usize = 512;

/// A read of one record at most.
pub(crate) trait Lookup: Send + 'static {
    /// Its answer, if memory alone has it. It must not block.
    fn cached(&self, layout: &Layout) -> Option<Option<Record>>;
    fn read(&self, layout: &Layout) -> Result<Option<Record>>;
}

impl Lookup for OwnedKey {
    fn cached(&self, layout: &Layout) -> Option<Option<Record>> {
        layout.owner_of(self.as_key().hash()).ok()?.get_cached(self.as_key())
    }

    fn read(&self, layout: &Layout) -> Result<Option<Record>> {
        let key = self.as_key();
        Ok(layout.owner_of(key.hash())?.read(key).get_record(key)?)
    }
}

/// Answers from memory as far as it can, and leaves the rest to the blocking pool.
pub(crate) fn get(
    layout: impl Fn() -> Arc<Layout> + Send + 'static,
    lookups: Vec<impl Lookup>,
) -> Chunks<Option<Record>> {
    let now = layout();
    let bytes_of = |found: &Option<Record>| found.as_ref().map_or(0, Record::bytes);
    let mut bytes = 0;
    let cached = lookups.iter().take(CACHED_LOOKUPS_MAX).map_while(|lookup| {
        let found = lookup.cached(&now)?;
        bytes += bytes_of(&found) + ITEM_OVERHEAD_BYTES;
        (bytes <= CHUNK_BYTES_MAX).then_some(found)
    });
    let cached: Vec<_> = cached.collect();
    let answered = cached.len();
    let first = stream::iter((answered > 0).then_some(Ok(cached)));
    if answered == lookups.len() {
        return first.boxed();
    }
    let rest = lookups.into_iter().skip(answered).map(move |lookup| lookup.read(&layout()));
    first.chain(chunks(|| rest, bytes_of)).boxed()
}

impl Embedded {
    pub fn get(&self, keys: Vec<OwnedKey>) -> Chunks<Option<Record>> {
        let store = self.store.clone();
        #[cfg(feature = "cluster")]
        if let Some(cluster) = store.core().cluster().transpose() {
            return cluster.map_or_else(failed, |cluster| cluster.get(keys));
        }
        get(move || store.core().layout.load_full(), keys)
    }

    pub fn scan(&self, request: ScanRequest) -> Chunks<Record> {
        let store = self.store.clone();
        #[cfg(feature = "cluster")]
        if let Some(cluster) = store.core().cluster().transpose() {
            return cluster.map_or_else(failed, |cluster| cluster.scan(request));
        }
        chunks(move || store.run_scan(&request), Record::bytes)
    }
}

#[cfg(feature = "cluster")]
fn failed<T: Send + 'static>(error: crate::Error) -> Chunks<T> {
    stream::iter([Err(error)]).boxed()
}

/// Reads a blocking iterator a chunk at a time, and only when one is asked for.
pub(crate) fn chunks<T, I>(open: impl FnOnce() -> I + Send + 'static, bytes_of: fn(&T) -> usize) -> Chunks<T>
where
    T: Send + 'static,
    I: Iterator<Item = Result<T>> + Send + 'static,
{
    type Source<I> = Box<dyn FnOnce() -> Peekable<I> + Send>;
    let source: Source<I> = Box::new(|| open().peekable());
    let step = move |state: Option<(Source<I>, usize)>| async move {
        let Some((source, bytes_max)) = state else { return Ok(None) };
        TaskClass::Read
            .run_blocking(move || {
                let (mut items, mut bytes) = (source(), 0);
                let Some(first) = items.next().transpose()? else { return Ok(None) };
                let mut fits = |item: &T| {
                    bytes += bytes_of(item) + ITEM_OVERHEAD_BYTES;
                    bytes <= bytes_max
                };
                fits(&first);
                let mut chunk = vec![first];
                while let Some(item) = items.next_if(|item| item.as_ref().is_ok_and(&mut fits)) {
                    chunk.push(item?);
                }
                let has_more = items.peek().is_some();
                let rest =
                    has_more.then(|| (Box::new(|| items) as Source<I>, CHUNK_BYTES_MAX.min(4 * bytes_max)));
                Ok(Some((chunk, rest)))
            })
            .await
    };
    stream::try_unfold(Some((source, FIRST_CHUNK_BYTES)), step).boxed()
}
