//! Whatever is done to one file, the store gives the right data or an error that names the file.

use std::fs::{self, File};
use std::path::Path;

use fastrand::Rng;
use shardsplit::{Cursor, ErrorKind, Failpoint, Result, Split, Store};

use crate::support::model::{Contents, assert_same, contents};
use crate::support::replay::Replica;
use crate::support::workload::Lane;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Damage {
    Flip(usize),
    Truncate(u64),
    Remove,
}

/// A store with a retired parent, two shards with unflushed writes, and half of a split of shard 1.
struct Specimen {
    dir: TempDir,
    start: Cursor,
    expected: Contents,
}

/// After a crash, damage to a log's very last batch looks like a torn write.
const LAST_WRITES: &[u8] = b"last";

impl Specimen {
    fn new(crashed: bool) -> Self {
        let (live, dir) = (temp_dir(), temp_dir());
        let (store, traps) = Traps::open_with(
            builder(&live).tuning(shardsplit::Tuning { segment_bytes_min: 32 << 10, ..tiny() }),
        );
        let (start, mut lane) = (store.cursor().unwrap(), Lane::new(0, 0));
        load(&store, 3000);
        store.split(0).unwrap();
        lane.by_ref().take(40).for_each(|op| _ = op.run(&store).unwrap());
        traps.pause_split_at(&store, Split::of(1), Failpoint::ChunkIngested);
        lane.take(40).for_each(|op| _ = op.run(&store).unwrap());
        let expected = contents(&store).unwrap();
        [left("last"), right("last")].iter().for_each(|key| _ = store.put(key, "").unwrap());
        eventually("the parent is deleted", || numbered(live.path().join("shards")) == [1, 2, 3, 4]);
        if !crashed {
            store.close().unwrap();
        }
        copy_as_if_killed(&live, &dir);
        Self { dir, start, expected }
    }

    /// Reads the copy in `dir` in every way, and finishes its split.
    fn read_through(&self, dir: &Path) -> Result<()> {
        let check = |mut found: Contents| {
            found.retain(|id, _| !id.key.starts_with(LAST_WRITES));
            assert_same(&found, &self.expected);
        };
        let store = builder(dir).resume_jobs(false).open()?;
        for (id, entry) in self.expected.iter().step_by(37) {
            assert_eq!(store.get(id.as_key())?.as_ref(), Some(&entry.value));
        }
        check(contents(&store)?);
        let (mut feed, mut replica) = (store.feed(&self.start)?.with_values(), Replica::default());
        replica.follow(std::iter::from_fn(|| feed.try_next().transpose()).collect::<Result<_>>()?);
        check(replica.contents);
        store.split(1)?;
        store.verify()?;
        contents(&store).map(check)
    }

    fn survives(&self, file: &Path, damage: Damage) {
        println!("{damage:?} {file:?}");
        let copy = temp_dir();
        copy_as_if_killed(&self.dir, &copy);
        let path = copy.path().join(file);
        match damage {
            Damage::Flip(position) => flip_byte(&path, position),
            Damage::Truncate(bytes) => {
                File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap()
            }
            Damage::Remove => fs::remove_file(&path).unwrap(),
        }
        let Err(error) = self.read_through(copy.path()) else { return };
        assert!(
            !["shards/3", "shards/4"].iter().any(|staging| file.starts_with(staging)),
            "it was not rebuilt: {error}"
        );
        // RocksDB's list of its files may be damaged so that it reads as an older one, and it does not
        // say which table has bad properties.
        let name = file.file_name().unwrap().to_str().unwrap();
        let vague =
            name.starts_with("MANIFEST") || name == "CURRENT" || error.to_string().contains("propert");
        let named = if vague { path.parent().unwrap() } else { &path };
        assert!(
            error.kind() == ErrorKind::Corrupt && error.to_string().contains(named.to_str().unwrap()),
            "{error:?}"
        );
    }
}

fn damage_every_file(crashed: bool) {
    let specimen = Specimen::new(crashed);
    specimen.survives(Path::new("LOCK"), Damage::Remove);
    for_seeds(1, |seed| {
        let mut rng = Rng::with_seed(seed);
        for path in files(&specimen.dir) {
            let file = path.strip_prefix(&specimen.dir).unwrap();
            let Some(last) = fs::read(&path).unwrap().iter().rposition(|&byte| byte != 0) else { continue };
            let mut damages =
                [Damage::Flip(rng.usize(..=last)), Damage::Truncate(rng.u64(..=last as u64)), Damage::Remove];
            // Staging has many small files, all rebuilt alike.
            let count = if file.starts_with("shards/3") || file.starts_with("shards/4") { 1 } else { 3 };
            rng.shuffle(&mut damages);
            damages[..count].iter().for_each(|&damage| specimen.survives(file, damage));
        }
    });
}

#[test]
fn after_a_clean_close() {
    damage_every_file(false);
}

#[test]
fn after_a_crash() {
    damage_every_file(true);
}

#[test]
fn a_damaged_fence_does_not_revive_the_parent() {
    let (dir, crashed) = (temp_dir(), temp_dir());
    let (store, traps) = Traps::open(&dir);
    store.put("before", "").unwrap();
    let stop = traps.stop_at(Failpoint::HandedOver);
    let (_, _stop) = (store.start_split(0).unwrap(), stop.reached());
    store.put("after", "").unwrap();
    copy_as_if_killed(&dir, &crashed);
    let segment = crashed.path().join("logs/0/0000000000.log");
    flip_byte(&segment, fs::read(&segment).unwrap().iter().rposition(|&byte| byte != 0).unwrap());

    let store = Store::open(crashed.path()).unwrap();
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![1, 2], 2));
}
