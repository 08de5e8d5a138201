//! What the scenarios share.

pub mod model;
pub mod process;
pub mod register;
pub mod replay;
#[cfg(feature = "cluster")]
pub mod serving;
pub mod steering;
#[cfg(debug_assertions)]
mod traps;
pub mod volume;
pub mod workload;

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use shardsplit::{Builder, ErrorKind, Key, Record, Retention, ShardId, Store, Tuning, Write};
pub use tempfile::TempDir;

#[cfg(debug_assertions)]
pub use self::traps::Traps;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_mins(2);
/// Keeps no event that nothing else needs.
pub const NO_RETENTION: Retention = Retention { age: Duration::ZERO, bytes: 0 };

pub fn temp_dir() -> TempDir {
    tempfile::Builder::new().prefix("shardsplit-test-").tempdir().unwrap()
}

/// Sizes at which a few thousand records take many chunks, segments and memtables.
pub fn tiny() -> Tuning {
    Tuning {
        memtable_bytes: 256 << 10,
        segment_bytes_min: 4 << 10,
        segment_bytes_max: 64 << 10,
        chunk_bytes: 32 << 10,
        record_interval: Duration::ZERO,
        upkeep_interval: Duration::from_millis(20),
        ..Tuning::default()
    }
}

pub fn builder(dir: impl AsRef<Path>) -> Builder {
    Store::builder(dir.as_ref()).tuning(tiny()).copy_workers(2).cache_bytes(8 << 20)
}

pub fn open(dir: impl AsRef<Path>) -> Store {
    builder(dir).open().unwrap()
}

pub fn key(number: usize) -> String {
    format!("key/{number:06}")
}

/// A value that does not compress.
pub fn noise(bytes: usize) -> Vec<u8> {
    let mut value = vec![0; bytes];
    fastrand::fill(&mut value);
    value
}

/// Stores `key(0)` and on, with 100 bytes each that do not compress, in table files.
pub fn load(store: &Store, records: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut value = || std::iter::repeat_with(|| rng.u8(..)).take(100).collect::<Vec<_>>();
    store.write((0..records).map(|number| Write::put(key(number), value()))).unwrap();
    store.compact().unwrap();
}

pub fn records(store: &Store) -> Vec<Record> {
    store.scan(..).map(Result::unwrap).collect()
}

pub fn shard_ids(store: &Store) -> Vec<ShardId> {
    store.shards().unwrap().iter().map(|shard| shard.id).collect()
}

/// A name that begins with `stem` and hashes to the lower half of the hashes.
pub fn left(stem: &str) -> String {
    (0..).map(|number| format!("{stem}{number}")).find(|name| Key::new(name).hash() < 1 << 31).unwrap()
}

/// Like [`left`], for the upper half.
pub fn right(stem: &str) -> String {
    (0..).map(|number| format!("{stem}{number}")).find(|name| Key::new(name).hash() >= 1 << 31).unwrap()
}

#[track_caller]
pub fn kind<T>(result: shardsplit::Result<T>) -> ErrorKind {
    result.err().expect("the call succeeded").kind()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let (started, mut asked) = (Instant::now(), Instant::now());
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came to pass that {what}");
        // Asking must leave the cores to what is waited for.
        thread::sleep((3 * asked.elapsed()).clamp(Duration::from_millis(2), Duration::from_millis(200)));
        asked = Instant::now();
    }
}

/// The numbered folders in `dir`.
pub fn numbered(dir: impl AsRef<Path>) -> Vec<ShardId> {
    let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut ids: Vec<_> = names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    ids.sort_unstable();
    ids
}

/// Every file under `dir`, sorted. Those that vanish meanwhile are left out.
pub fn files(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(dir).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

pub fn tables(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    files(dir).into_iter().filter(|path| path.extension().is_some_and(|end| end == "sst")).collect()
}

/// The names and contents of every file under `dir`.
pub fn image(dir: impl AsRef<Path>) -> Vec<(PathBuf, Vec<u8>)> {
    files(dir).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// Copies the files of a store as `kill -9` would leave them, once they stand still.
pub fn copy_as_if_killed(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let read = || {
        files(&from).into_iter().map(|file| Some((fs::read(&file).ok()?, file))).collect::<Option<Vec<_>>>()
    };
    let (contents, _) = std::iter::repeat_with(|| (read(), read()))
        .find(|(one, other)| one.is_some() && one == other)
        .unwrap();
    for (bytes, file) in contents.unwrap() {
        let copy = to.as_ref().join(file.strip_prefix(&from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, bytes).unwrap();
    }
}

pub fn flip_byte(path: &Path, position: usize) {
    use std::os::unix::fs::FileExt;
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, position as u64).unwrap();
    file.write_all_at(&[!byte[0]], position as u64).unwrap();
}

/// Runs `scenario` with `count` seeds, or with the one in `SEED`. `SEEDS` changes the count, and
/// `FIRST_SEED` where it starts.
pub fn for_seeds(count: u64, mut scenario: impl FnMut(u64)) {
    struct Announce(u64);
    impl Drop for Announce {
        fn drop(&mut self) {
            if thread::panicking() {
                eprintln!("repeat this failure with SEED={}", self.0);
            }
        }
    }
    let first = setting("FIRST_SEED").unwrap_or(0);
    let all = first..first + setting("SEEDS").unwrap_or(count);
    for seed in setting("SEED").map_or(all, |seed| seed..seed + 1) {
        let _announce = Announce(seed);
        scenario(seed);
    }
}

/// Prints past the harness, which hides what a passing test says.
pub fn announce(line: String) {
    std::io::Write::write_all(&mut std::io::stderr(), (line + "\n").as_bytes()).unwrap();
}

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}
