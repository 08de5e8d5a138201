use shardsplit::KeyRange;

use crate::support::*;

#[test]
fn a_scan_outlives_the_parent_and_then_lets_it_go() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 3000);
    let before = records(&store);
    let mut scan = store.scan(..).map(Result::unwrap);
    let mut found: Vec<_> = scan.by_ref().take(10).collect();

    store.split(0).unwrap();
    store.delete_range(..).unwrap();
    store.split(1).unwrap();
    eventually("only the scanned parent is left", || numbered(dir.path().join("shards")) == [0, 2, 3, 4]);
    found.extend(scan);
    assert_eq!(found, before);
    eventually("it is deleted", || numbered(dir.path().join("shards")) == [2, 3, 4]);
}

#[test]
fn paging_gives_each_key_once_with_a_split_between_pages() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 10_000);
    let (before, mut found, mut rest) = (records(&store), Vec::new(), KeyRange::from(..));
    while found.len() < before.len() {
        found.extend(store.scan(rest).take(2000).map(Result::unwrap));
        let last = &found.last().unwrap().key;
        rest = KeyRange::after(last);
        store.split(store.shard_for(last).unwrap()).unwrap();
    }
    assert_eq!((found, store.scan(rest).count()), (before, 0));
}
