use shardsplit::{Failpoint, Key};

use crate::support::*;

#[test]
fn a_delete_follows_the_partition_key_and_not_the_key() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let (name, partition_key) = (right("k"), left("p"));
    let id = Key::new(&name).in_partition(&partition_key);
    store.put(id, "v").unwrap();
    let stop = traps.stop_at(Failpoint::ChunkWritten);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    assert!(store.delete(id).unwrap());
    drop(stop);
    job.wait().unwrap();
    assert_eq!(store.verify().unwrap().digest.records, 0);
}

#[test]
fn an_empty_partition_key_is_not_an_absent_one() {
    let dir = temp_dir();
    let (store, traps) = Traps::open(&dir);
    let (before, during) = (right("before"), right("during"));
    assert_eq!(Key::new(&before).in_partition("").hash(), 953_390_274);
    store.put(Key::new(&before).in_partition(""), "").unwrap();
    let stop = traps.stop_at(Failpoint::ChunkWritten);
    let (job, stop) = (store.start_split(0).unwrap(), stop.reached());
    store.put(Key::new(&during).in_partition(""), "").unwrap();
    drop(stop);
    job.wait().unwrap();
    assert_eq!([1, 2].map(|shard| store.scan_shard(shard, ..).count()), [2, 0]);
    assert_eq!(store.get(&before).unwrap(), None);
}

#[test]
fn one_key_under_two_partition_keys_is_two_records() {
    let dir = temp_dir();
    let store = open(&dir);
    for partition_key in [left("p"), right("p")] {
        store.put(Key::new("k").in_partition(&partition_key), &partition_key).unwrap();
    }
    let before = records(&store);
    store.split(0).unwrap();
    assert_eq!((before.len(), records(&store)), (2, before));
    assert_eq!([1, 2].map(|shard| store.scan_shard(shard, ..).count()), [1, 1]);
}
