//! A storage process whose shards split as they fill, while it takes writes and keeps an index from
//! the change feed.
//!
//! Run it with `cargo run --release --example storage_node`.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use shardsplit::{Event, Feed, Policy, Result, Store, Write};

const SHARDS_WANTED: usize = 4;

fn main() -> Result<()> {
    let dir = tempfile::tempdir().expect("no temporary directory");
    // Far smaller and quicker than a real node would want, so that this ends in seconds.
    let second = Duration::from_secs(1);
    let policy = Policy { split_bytes: Some(1 << 20), hold: second, cooldown: second, ..Policy::default() };
    let store = Store::builder(dir.path()).policy(policy).open()?;
    let (feed, stop) = (store.feed(&store.cursor()?)?, AtomicBool::new(false));

    let (orders, indexed) = thread::scope(|scope| {
        let (writer, indexer) =
            (scope.spawn(|| take_orders(&store, &stop)), scope.spawn(|| index(feed, &stop)));
        let grown = watch_it_grow(&store);
        stop.store(true, Relaxed);
        let orders = writer.join().expect("the writer panicked")?;
        let (mut feed, mut index) = indexer.join().expect("the indexer panicked")?;
        while let Some(event) = feed.try_next()? {
            note(&mut index, event);
        }
        grown.map(|()| (orders, index.len()))
    })?;

    println!("{orders} orders taken, {indexed} indexed, {} stored", store.verify()?.digest.records);
    store.close()
}

fn watch_it_grow(store: &Store) -> Result<()> {
    while store.shards()?.len() < SHARDS_WANTED {
        thread::sleep(Duration::from_secs(1));
        let shards = store.status()?.shards;
        let writes: Vec<_> = shards.iter().map(|shard| (shard.id, shard.rates.writes as u64)).collect();
        println!("shards, and their writes a second: {writes:?}");
    }
    Ok(())
}

/// Nothing here knows of splits: no call fails or has to be retried.
fn take_orders(store: &Store, stop: &AtomicBool) -> Result<u64> {
    let mut orders = 0;
    while !stop.load(Relaxed) {
        let customer = store.partition(format!("customer/{}", orders % 997));
        let order = |number| Write::put(customer.key(&format!("order/{number:09}")), [b'x'; 500]);
        orders += store.write_atomic((orders..orders + 10).map(order))?.len() as u64;
    }
    Ok(orders)
}

fn index(mut feed: Feed, stop: &AtomicBool) -> Result<(Feed, HashSet<Vec<u8>>)> {
    let mut index = HashSet::new();
    while !stop.load(Relaxed) {
        if let Some(event) = feed.next_timeout(Duration::from_millis(100))? {
            note(&mut index, event);
        }
    }
    Ok((feed, index))
}

fn note(index: &mut HashSet<Vec<u8>>, event: Event) {
    if let Event::Created(record) = event {
        index.insert(record.key);
    }
}
