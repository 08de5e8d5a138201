//! Moves a live service from its own RocksDB to a store, while it takes writes.
//!
//! `cargo run --release --example move_from_rocksdb`. The recipe is in `docs/moving-in.md`.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use shardsplit::rocksdb::checkpoint::Checkpoint;
use shardsplit::rocksdb::{DB, IteratorMode};
use shardsplit::{RocksDbSource, Store, Write};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Keys = BTreeSet<Vec<u8>>;

/// With no more changed keys than this, copying them is quick enough to hold requests for.
const LAST_ROUND_KEYS: usize = 100;
/// If the writers keep ahead for so many rounds, the switch holds them for longer.
const ROUNDS_MAX: usize = 20;

/// The service. Each request holds `home` for reading, so taking it for writing is a barrier.
struct Service {
    old: DB,
    home: RwLock<Home>,
}

enum Home {
    Old,
    /// Still the old database, and the keys that have changed since they were last copied.
    Moving(Mutex<Keys>),
    New(Store),
}

impl Service {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match &*self.home.read().unwrap() {
            Home::New(store) => Ok(store.get(key)?),
            Home::Old | Home::Moving(_) => Ok(self.old.get(key)?),
        }
    }

    /// Without a value it deletes.
    fn set(&self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let home = self.home.read().unwrap();
        if let Home::New(store) = &*home {
            return Ok(store.write([write(key, value)]).map(drop)?);
        }
        let written = value.map_or_else(|| self.old.delete(key), |value| self.old.put(key, value));
        // Noted after the write: a copy that came between the two would else be the last, and stale.
        if let Home::Moving(changed) = &*home {
            changed.lock().unwrap().insert(key.into());
        }
        Ok(written?)
    }

    /// Returns for how long requests were held. After an error the service is where it was.
    fn move_to(&self, store: Store, checkpoint: &Path) -> Result<Duration> {
        *self.home.write().unwrap() = Home::Moving(Mutex::default());
        self.copy_and_switch(store, checkpoint).inspect_err(|_| *self.home.write().unwrap() = Home::Old)
    }

    fn copy_and_switch(&self, store: Store, checkpoint: &Path) -> Result<Duration> {
        Checkpoint::new(&self.old)?.create_checkpoint(checkpoint)?;
        store.import_rocksdb(&RocksDbSource::open(checkpoint, None, None)?, |key, value| {
            Some(Write::put(key, value))
        })?;
        fs::remove_dir_all(checkpoint)?;
        self.catch_up(&store)?;

        // Nothing is copied meanwhile, so a key may differ only if it is noted as changed.
        let differing = self.differences(&store)?;
        let changed = take_changed(&self.home.write().unwrap());
        if let Some(key) = differing.difference(&changed).next() {
            return Err(format!("the copy differs at {}", key.escape_ascii()).into());
        }
        self.copy(changed, &store)?;
        self.catch_up(&store)?;

        let (mut home, held) = (self.home.write().unwrap(), Instant::now());
        self.copy(take_changed(&home), &store)?;
        // A real service makes this choice durable here, before it lets a write through.
        *home = Home::New(store);
        Ok(held.elapsed())
    }

    fn catch_up(&self, store: &Store) -> Result<()> {
        for _ in 0..ROUNDS_MAX {
            let changed = take_changed(&self.home.read().unwrap());
            if self.copy(changed, store)? <= LAST_ROUND_KEYS {
                break;
            }
        }
        Ok(())
    }

    /// Copies what `keys` hold now, which is right in whatever order they were written.
    fn copy(&self, keys: Keys, store: &Store) -> Result<usize> {
        for some in Vec::from_iter(&keys).chunks(1000) {
            let writes = some.iter().map(|key| Ok(write(key, self.old.get(key)?.as_deref())));
            store.write(writes.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(keys.len())
    }

    fn differences(&self, store: &Store) -> Result<Keys> {
        let (mut differing, mut copies) = (Keys::new(), store.scan(..).peekable());
        for original in self.old.iterator(IteratorMode::Start) {
            let (key, value) = original?;
            let mut is_equal = false;
            while let Some(copy) = copies.next_if(|copy| !copy.as_ref().is_ok_and(|copy| *copy.key > *key)) {
                match copy? {
                    copy if *copy.key == *key => is_equal = *copy.value == *value,
                    extra => _ = differing.insert(extra.key),
                }
            }
            differing.extend((!is_equal).then(|| key.into()));
        }
        for extra in copies {
            differing.insert(extra?.key);
        }
        Ok(differing)
    }
}

fn take_changed(home: &Home) -> Keys {
    let Home::Moving(changed) = home else { return Keys::new() };
    mem::take(&mut changed.lock().unwrap())
}

fn write(key: &[u8], value: Option<&[u8]>) -> Write {
    value.map_or_else(|| Write::delete(key), |value| Write::put(key, value))
}

// The rest plays the service's users.

fn key(number: u32) -> Vec<u8> {
    format!("user/{number:08}").into()
}

fn loaded_service(dir: &Path, records: u32) -> Result<Service> {
    let service = Service { old: DB::open_default(dir.join("old"))?, home: RwLock::new(Home::Old) };
    (0..records).try_for_each(|number| service.set(&key(number), Some(b"first")))?;
    Ok(service)
}

/// Puts and deletes until `stop`, and then a little more. Returns what it last wrote to each record.
fn use_until(service: &Service, records: u32, stop: &AtomicBool) -> Result<HashMap<u32, Option<Vec<u8>>>> {
    let (mut rng, mut written, mut writes_left) = (fastrand::Rng::with_seed(1), HashMap::new(), 100);
    for turn in 0u64.. {
        let (number, value) = (rng.u32(..2 * records), (turn % 4 > 0).then(|| turn.to_string().into_bytes()));
        service.set(&key(number), value.as_deref())?;
        written.insert(number, value);
        writes_left -= u32::from(stop.load(Relaxed));
        if writes_left == 0 {
            break;
        }
        thread::sleep(Duration::from_micros(50));
    }
    Ok(written)
}

fn move_under_load(records: u32) -> Result<()> {
    let (dir, stop) = (tempfile::tempdir()?, AtomicBool::new(false));
    let service = loaded_service(dir.path(), records)?;
    let store = Store::builder(dir.path().join("new")).initial_shards(4).open()?;
    let (held, written) = thread::scope(|scope| {
        let user = scope.spawn(|| use_until(&service, records, &stop));
        let held = service.move_to(store, &dir.path().join("checkpoint"));
        stop.store(true, Relaxed);
        (held, user.join().unwrap())
    });
    let (held, written) = (held?, written?);
    for number in 0..2 * records {
        let expected = written.get(&number).cloned().unwrap_or((number < records).then(|| b"first".into()));
        assert_eq!(service.get(&key(number))?, expected, "record {number}");
    }
    assert!(matches!(*service.home.read().unwrap(), Home::New(_)));
    println!("Moved {records} records while {} changed. Requests were held for {held:.2?}.", written.len());
    Ok(())
}

fn main() -> Result<()> {
    move_under_load(1_000_000)
}

#[test]
fn no_write_is_lost() {
    move_under_load(20_000).unwrap();
}

#[test]
fn a_copy_that_differs_is_not_switched_to() {
    let dir = tempfile::tempdir().unwrap();
    let (service, store) =
        (loaded_service(dir.path(), 10).unwrap(), Store::open(dir.path().join("new")).unwrap());
    store.put("stray", "record").unwrap();
    let error = service.move_to(store, &dir.path().join("checkpoint")).unwrap_err();
    assert_eq!(error.to_string(), "the copy differs at stray");
    assert_eq!(service.get(b"stray").unwrap(), None);
}
