//! Counting the copies of every hash, by what each node says is on its own disk.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use shardsplit::Store;

use super::processes::Cluster;

const FLOOR: usize = 3;

/// In a node's process: keeps a file beside its store up to date. That of a dead node stands.
pub fn publish_holdings(store: &Store) {
    let Ok(shards) = store.local_shards() else { return };
    let ranges: Vec<_> = shards.iter().map(|shard| (shard.hashes.min, shard.hashes.max)).collect();
    let (path, text) = (store.dir().with_extension("holds"), serde_json::to_string(&ranges).unwrap());
    if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
        fs::write(path.with_extension("new"), text).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    }
}

/// The fewest copies that any hash has.
fn fewest_copies(dirs: &[String]) -> usize {
    let read = |dir| {
        serde_json::from_slice::<Vec<(u32, u32)>>(&fs::read(format!("{dir}.holds")).unwrap_or("[]".into()))
    };
    let ranges: Vec<_> = dirs.iter().flat_map(|dir| read(dir).unwrap()).collect();
    let edges = ranges.iter().map(|(_, max)| max.wrapping_add(1)).chain([0]);
    edges.map(|hash| ranges.iter().filter(|(min, max)| (min..=max).contains(&&hash)).count()).min().unwrap()
}

pub struct Observer {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Observer {
    pub fn start(cluster: &Cluster) -> Self {
        let dirs: Vec<String> = cluster.places().map(|place| cluster.dir(place).into()).collect();
        crate::support::eventually("the floor is reached", || fewest_copies(&dirs) >= FLOOR);
        let is_over = Arc::new(AtomicBool::new(false));
        let ended = is_over.clone();
        let watch = move || {
            while !ended.load(Relaxed) {
                // The files are not read at one instant, so a gain may be missed beside a loss that followed it.
                let mut counts = std::iter::repeat_with(|| {
                    thread::sleep(Duration::from_millis(20));
                    fewest_copies(&dirs)
                });
                assert!(
                    counts.by_ref().take(3).any(|copies| copies >= FLOOR),
                    "some hashes are below the floor"
                );
            }
        };
        Self { is_over, thread: thread::spawn(watch) }
    }

    pub fn finish(self) {
        self.is_over.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}
