use shardsplit::{Builder, Failpoint, Key, Policy, Restraint, Split, Store, Write};

use crate::support::steering::eager;
use crate::support::*;

const THRESHOLD: u64 = 256 << 10;

fn with_policy(dir: &TempDir) -> Builder {
    builder(dir).policy(eager(THRESHOLD)).feed_retention(NO_RETENTION)
}

fn put_noise(store: &Store, numbers: impl Iterator<Item = usize>, partition_key: Option<&[u8]>) {
    let (mut rng, mut value) = (fastrand::Rng::with_seed(1), [0; 1000]);
    let put = |number| {
        rng.fill(&mut value);
        Write::put(Key { key: key(number).as_bytes(), partition_key }, value)
    };
    store.write(numbers.map(put)).unwrap();
}

/// Waits until the policy has nothing left to do, whatever time may pass.
fn settle(store: &Store) {
    eventually("the policy rests", || {
        let before = shard_ids(store);
        store.jobs().is_empty()
            && store.apply_policy().unwrap().is_none()
            && store.jobs().is_empty()
            && shard_ids(store) == before
    });
    store.cleanup().wait().unwrap();
}

fn sizes(store: &Store) -> Vec<u64> {
    store.status().unwrap().shards.iter().map(|shard| shard.bytes).collect()
}

#[test]
fn a_store_splits_as_it_grows_and_merges_and_shrinks_as_it_empties() {
    for by_range in [false, true] {
        let dir = temp_dir();
        let store = with_policy(&dir).open().unwrap();
        (0..3000).step_by(100).for_each(|first| put_noise(&store, first..first + 100, None));
        eventually("all shards are small", || sizes(&store).iter().all(|&bytes| bytes <= THRESHOLD));
        assert!((12..=30).contains(&sizes(&store).len()), "{:?}", sizes(&store));

        if by_range {
            store.delete_range(key(150)..).unwrap();
        } else {
            store
                .write((0..3000).filter(|number| number % 20 > 0).map(|number| Write::delete(key(number))))
                .unwrap();
        }
        eventually("the shards have merged, and the space is back", || {
            let table_bytes: u64 =
                tables(&dir).iter().flat_map(|table| table.metadata()).map(|table| table.len()).sum();
            sizes(&store).len() <= 5 && table_bytes < 700 << 10
        });
        assert_eq!(store.verify().unwrap().digest.records, 150);
    }
}

#[test]
fn a_lone_shard_that_is_mostly_dead_gives_its_space_back() {
    let dir = temp_dir();
    let store = builder(&dir).open().unwrap();
    put_noise(&store, 0..3000, None);
    store.compact().unwrap();
    store.delete_range(key(100)..).unwrap();
    store.set_policy(eager(THRESHOLD)).unwrap();
    eventually("the space is back", || sizes(&store)[0] < 120 << 10);
    assert_eq!((shard_ids(&store), records(&store).len()), (vec![0], 100));
}

#[test]
fn one_partition_key_is_not_split_again_and_again_and_status_says_why() {
    let dir = temp_dir();
    let store = with_policy(&dir).open().unwrap();
    for first in (0..2600).step_by(100) {
        put_noise(&store, first..first + 100, Some(b"whale"));
        put_noise(&store, first..first + 1, None);
        settle(&store);
    }
    let shards = store.status().unwrap().shards;
    let Some(Restraint::Dominated(Some(key))) = &shards[0].restraint else { panic!("{shards:?}") };
    assert!(shards[0].id == 0 && key.partition_key == b"whale" && key.share > 0.9, "{shards:?}");
}

#[test]
fn overwrites_and_a_siblings_leftovers_are_not_taken_for_size() {
    let dir = temp_dir();
    let store = with_policy(&dir).open().unwrap();
    for _ in 0..26 {
        put_noise(&store, 0..100, None);
        settle(&store);
    }
    assert_eq!(shard_ids(&store), [0]);

    store.set_policy(Policy::default()).unwrap();
    put_noise(&store, 0..1000, None);
    store.cleanup().pause();
    store.split(Split::of(0).at(1 << 20).strategy(shardsplit::Strategy::Link)).unwrap();
    store.set_policy(Policy { merge_bytes: Some(0), ..eager(THRESHOLD) }).unwrap();
    eventually("all shards are small", || sizes(&store).iter().all(|&bytes| bytes <= THRESHOLD));
    assert_eq!(shard_ids(&store)[0], 1);
}

#[test]
fn a_merge_to_just_over_the_threshold_is_split_once_and_then_rests() {
    let dir = temp_dir();
    let store = with_policy(&dir).initial_shards(2).follow_policy(false).open().unwrap();
    put_noise(&store, 0..270, None);
    store.merge([0, 1]).unwrap();
    store.apply_policy().unwrap().unwrap().wait().unwrap();
    assert!((0..20).all(|_| store.apply_policy().unwrap().is_none()));
    assert_eq!(shard_ids(&store), [3, 4]);
}

#[test]
fn a_hot_shard_splits_up_to_the_cap_and_merges_once_it_is_cold() {
    let dir = temp_dir();
    let policy = Policy { split_requests: Some(50), shards_max: 3, ..eager(THRESHOLD) };
    let store = builder(&dir).policy(policy).open().unwrap();
    eventually("it is at the cap", || {
        (0..500).for_each(|number| _ = store.get(key(number)).unwrap());
        let shards = store.status().unwrap().shards;
        assert!(shards.len() <= 3);
        shards.len() == 3 && shards[0].restraint == Some(Restraint::ShardCap)
    });
    eventually("it has merged", || shard_ids(&store).len() == 1);
}

#[test]
fn it_is_stored_and_a_failed_job_shows_until_the_next_try() {
    let dir = temp_dir();
    let policy = Policy { cooldown: PATIENCE * 2, ..eager(THRESHOLD) };
    builder(&dir).policy(policy).open().unwrap().close().unwrap();
    let (store, traps) = Traps::open(&dir);
    assert_eq!(store.policy().unwrap(), policy);
    traps.fail_at(Failpoint::ChunkWritten);
    put_noise(&store, 0..400, None);
    eventually("status has the failure", || {
        matches!(store.status().unwrap().shards[0].restraint, Some(Restraint::Failed(_)))
    });
    store.set_policy(eager(THRESHOLD)).unwrap();
    eventually("it has split", || shard_ids(&store).len() > 1);
}

#[test]
fn a_range_delete_is_seen_wherever_it_lies_in_a_shard_too_large_to_read_whole() {
    for (from, to) in [(0, 11_400), (300, 11_700), (600, 12_000)] {
        let dir = temp_dir();
        let policy = Policy { split_bytes: Some(8 << 20), ..Policy::default() };
        let store = Store::builder(dir.path()).policy(policy).follow_policy(false).open().unwrap();
        put_noise(&store, 0..12_000, None);
        store.compact().unwrap();
        store.delete_range(key(from)..key(to)).unwrap();
        settle(&store);
        assert!(shard_ids(&store) == [0] && sizes(&store)[0] < 800_000, "{from}: {:?}", sizes(&store));
    }
}

#[test]
fn a_shard_that_has_shrunk_splits_when_it_grows_again() {
    let dir = temp_dir();
    let store = with_policy(&dir).follow_policy(false).open().unwrap();
    put_noise(&store, 0..3000, None);
    store.compact().unwrap();
    store.delete_range(key(100)..).unwrap();
    (0..2).for_each(|_| settle(&store));
    put_noise(&store, 5000..6000, None);
    assert!(store.apply_policy().unwrap().is_some());
}

#[test]
fn a_rewrite_that_a_snapshot_has_foiled_is_not_repeated() {
    let dir = temp_dir();
    let store = builder(&dir).policy(eager(64 << 20)).follow_policy(false).open().unwrap();
    put_noise(&store, 0..3000, None);
    store.compact().unwrap();
    let _snapshot = store.partition("any").snapshot().unwrap();
    store.delete_range(key(100)..).unwrap();
    settle(&store);
    store.cleanup().pause();
    for _ in 0..3 {
        put_noise(&store, 0..1, None);
        assert!(store.apply_policy().unwrap().is_none() && store.cleanup().progress().unwrap().is_none());
    }
}

#[test]
fn scans_that_reach_every_shard_split_none() {
    let dir = temp_dir();
    let store = builder(&dir).policy(Policy { split_requests: Some(1), ..eager(THRESHOLD) }).open().unwrap();
    eventually("the scans are counted", || {
        (0..100).for_each(|_| _ = store.scan(..).count());
        let shard = store.status().unwrap().shards.remove(0);
        assert_eq!((shard.id, shard.restraint), (0, None));
        shard.rates != shardsplit::Rates::default()
    });
}

#[test]
fn a_split_makes_fewer_children_where_descriptors_are_short() {
    process::isolated(|| {
        process::limit(rustix::process::Resource::Nofile, Some(400));
        let dir = temp_dir();
        let store = builder(&dir).policy(eager(64 << 10)).follow_policy(false).open().unwrap();
        put_noise(&store, 0..2000, None);
        assert!(store.apply_policy().unwrap().unwrap().wait().unwrap().children.len() > 4);
    });
}

#[test]
fn dead_records_make_room_for_a_merge_that_does_not_fit() {
    let Some(volume) = volume::Volume::new(96) else { return };
    let store = builder(volume.root().join("store")).initial_shards(8).feed_retention(NO_RETENTION);
    let store = store.policy(eager(64 << 20)).follow_policy(false).open().unwrap();
    put_noise(&store, 0..20_000, None);
    store.compact().unwrap();
    store.delete_range(key(100)..).unwrap();
    store.trim_feed().unwrap();
    volume::fill_to(&volume.root(), 85);
    (0..2).for_each(|_| settle(&store));
    assert_eq!((shard_ids(&store).len(), records(&store).len()), (1, 100));
}
