use std::fs;

use shardsplit::ErrorKind;

use crate::support::*;

#[test]
fn a_bad_block_halfway_is_not_taken_for_the_end() {
    let dir = temp_dir();
    load(&open(&dir), 3000);
    let table = tables(&dir).into_iter().max_by_key(|path| fs::metadata(path).unwrap().len()).unwrap();
    flip_byte(&table, fs::metadata(&table).unwrap().len() as usize / 2);

    let store = open(&dir);
    let error = store.split(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains(table.to_str().unwrap()), "{error}");
    assert_eq!((shard_ids(&store), numbered(dir.path().join("shards"))), (vec![0], vec![0]));
    assert_eq!(kind(store.scan(..).last().unwrap()), ErrorKind::Corrupt);
    assert!(store.get(key(0)).unwrap().is_some());
}
