//! The store, through each of its interfaces.

use std::path::Path;

use anyhow::Result;
use futures_util::TryStreamExt;
use shardsplit::{AsyncStore, Event, Key, Retention, RocksDbSource, Server, ServerOptions, Store, Write};
use tokio::runtime::Runtime;

use super::records::Records;
use super::{Adder, Subject, Visitor};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Interface {
    /// `Store`
    Library,
    /// `AsyncStore`
    Async,
    /// `AsyncStore`, connected to a server in this process
    Grpc,
}

pub struct Sharded {
    /// Unless the calls go straight to `store`.
    caller: Option<(AsyncStore, Runtime)>,
    server: Option<Server>,
    store: Store,
}

/// Makes a call that `Store` and `AsyncStore` both have.
macro_rules! call {
    ($sharded:expr, $($call:tt)*) => {
        match &$sharded.caller {
            None => $sharded.store.$($call)*,
            Some((store, runtime)) => runtime.block_on(store.$($call)*),
        }
    };
}

impl Sharded {
    pub fn open(dir: &Path, shards: u16, cache_bytes: usize, through: Interface) -> Result<Box<dyn Subject>> {
        let builder = Store::builder(dir).initial_shards(shards.into()).cache_bytes(cache_bytes);
        let store = builder.feed_retention(Retention { bytes: u64::MAX, ..Retention::default() }).open()?;
        let (caller, server) = match through {
            Interface::Library => (None, None),
            Interface::Async => (Some((AsyncStore::new(store.clone()), Runtime::new()?)), None),
            Interface::Grpc => {
                let server =
                    store.serve(ServerOptions { listen: "127.0.0.1:0".into(), ..Default::default() })?;
                let runtime = Runtime::new()?;
                let client = runtime.block_on(AsyncStore::connect(server.address().to_string().as_str()))?;
                (Some((client, runtime)), Some(server))
            }
        };
        Ok(Box::new(Self { caller, server, store }))
    }

    fn write_all(&self, writes: Vec<Write>) -> Result<()> {
        Ok(call!(self, write(writes)).map(drop)?)
    }
}

impl Subject for Sharded {
    fn import(&self, source: &Path, records: &Records) -> Result<()> {
        let source = RocksDbSource::open(source, None, None)?;
        let put = |key: &[u8], value: &[u8]| Some(Write::put(records.identify(key), value));
        match self.caller {
            None => Ok(self.store.import_rocksdb(&source, put).map(drop)?),
            Some(_) => source.batches(put).try_for_each(|writes| self.write_all(writes?)),
        }
    }

    fn put(&self, key: Key, value: &[u8]) -> Result<()> {
        Ok(call!(self, put(key, value)).map(drop)?)
    }

    fn write(&self, fill: &mut dyn FnMut(Adder)) -> Result<()> {
        let mut writes = Vec::new();
        fill(&mut |key, value| {
            writes.push(value.map_or_else(|| Write::delete(key), |value| Write::put(key, value)))
        });
        self.write_all(writes)
    }

    fn delete_range(&self, from: &[u8], to: &[u8]) -> Result<()> {
        Ok(call!(self, delete_range(from..to))?)
    }

    fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        Ok(call!(self, get(key))?)
    }

    fn scan(&self, from: &[u8], limit: usize, visit: Visitor) -> Result<()> {
        let Some((store, runtime)) = &self.caller else {
            return self.store.scan(from..).take(limit).try_for_each(|record| {
                let record = record?;
                visit(record.key, record.value)
            });
        };
        runtime.block_on(async {
            let mut records = store.scan(from..).limit(limit);
            while let Some(record) = records.try_next().await? {
                visit(record.key, record.value)?;
            }
            Ok(())
        })
    }

    fn follow(&self, visit: Visitor) -> Result<()> {
        let cursor = self.store.oldest_cursor()?;
        let mut take = |event| match event {
            Event::Created(record) | Event::Modified(record) => visit(record.key, record.value),
            _ => Ok(()),
        };
        let Some((store, runtime)) = &self.caller else {
            let mut feed = self.store.feed(&cursor)?.with_values();
            return std::iter::from_fn(|| feed.try_next().transpose()).try_for_each(|event| take(event?));
        };
        runtime.block_on(async {
            let mut feed = store.feed(&cursor).with_values().until_caught_up();
            while let Some(event) = feed.try_next().await? {
                take(event)?;
            }
            Ok(())
        })
    }

    fn compact(&self) -> Result<()> {
        Ok(self.store.compact()?)
    }

    fn close(self: Box<Self>) -> Result<()> {
        drop((self.caller, self.server));
        Ok(self.store.close()?)
    }
}
