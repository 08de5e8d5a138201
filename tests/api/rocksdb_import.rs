use shardsplit::rocksdb::checkpoint::Checkpoint;
use shardsplit::rocksdb::{DB, DBPath, Options};
use shardsplit::{ErrorKind, RocksDbImportOptions, RocksDbSource, Write};

use crate::support::*;

fn creating() -> Options {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options
}

#[test]
fn tables_and_log_are_copied_and_left_as_they_were() {
    let (dir, plain) = (temp_dir(), temp_dir());
    let db = DB::open_cf(&creating(), &plain, ["other"]).unwrap();
    db.put("flushed", "1").unwrap();
    db.put("skipped", "2").unwrap();
    db.flush().unwrap();
    db.put("logged", "3").unwrap();
    assert_eq!(kind(RocksDbSource::open(&plain, None, None)), ErrorKind::Refused, "it is open");
    drop(db);

    let (store, before) = (open(&dir), image(&plain));
    let source = RocksDbSource::open(&plain, None, None).unwrap();
    assert_eq!(source.skipped_families(), ["other"]);
    let stored =
        store.import_rocksdb(&source, |key, value| (key != b"skipped").then(|| Write::put(key, value)));
    assert_eq!(stored.unwrap(), 2);
    assert_eq!(store.get("logged").unwrap().unwrap(), b"3");
    drop(source);
    assert!(image(&plain) == before);
}

#[test]
fn a_comparator_or_merge_operator_must_be_given() {
    let mut reversed = creating();
    reversed.set_comparator("reversed", Box::new(|one, other| other.cmp(one)));
    let mut merging = creating();
    merging.set_merge_operator_associative("last", |_, _, operands| operands.iter().last().map(Vec::from));
    for options in [reversed, merging] {
        let (dir, plain) = (temp_dir(), temp_dir());
        let db = DB::open(&options, &plain).unwrap();
        db.merge("k", "v").or_else(|_| db.put("k", "v")).unwrap();
        drop(db);
        assert_eq!(kind(RocksDbSource::open(&plain, None, None)), ErrorKind::Refused);

        let (store, source) = (open(&dir), RocksDbSource::open(&plain, None, Some(&options)).unwrap());
        store.import_rocksdb(&source, |key, value| Some(Write::put(key, value))).unwrap();
        assert_eq!(store.get("k").unwrap().unwrap(), b"v");
    }
}

#[test]
fn second_column_family_is_refused_unless_overwrite_is_set() {
    let (dir, plain) = (temp_dir(), temp_dir());
    let db = DB::open_cf(&creating(), &plain, ["second"]).unwrap();
    db.put("k", "first").unwrap();
    db.put_cf(db.cf_handle("second").unwrap(), "k", "second").unwrap();
    drop(db);
    let store = open(&dir);
    let import = |column_family: &str, overwrite| {
        let column_family = Some(column_family.into());
        let options = RocksDbImportOptions { column_family, overwrite, ..Default::default() };
        let source = RocksDbSource::open_with(&plain, &options).unwrap();
        store.import_rocksdb(&source, |key, value| Some(Write::put(key, value)))
    };
    assert_eq!((import("default", false), import("default", false)), (Ok(1), Ok(1)));
    assert_eq!(kind(import("second", false)), ErrorKind::Refused);
    assert_eq!(store.get("k").unwrap().unwrap(), b"first");
    assert_eq!(import("second", true), Ok(1));
    assert_eq!(store.get("k").unwrap().unwrap(), b"second");
}

#[test]
fn given_options_supply_db_paths_and_replace_missing_options_file() {
    let (dir, root, mut options) = (temp_dir(), temp_dir(), creating());
    let plain = root.path().join("db");
    options.set_db_paths(&[DBPath::new(root.path().join("sst"), 1 << 30).unwrap()]);
    options.set_wal_dir(root.path().join("wal"));
    let db = DB::open(&options, &plain).unwrap();
    db.put("flushed", "1").unwrap();
    db.flush().unwrap();
    db.put("logged", "2").unwrap();
    drop(db);
    for file in files(&plain).into_iter().filter(|file| file.to_str().unwrap().contains("OPTIONS-")) {
        std::fs::remove_file(file).unwrap();
    }
    let source = RocksDbSource::open(&plain, None, Some(&options)).unwrap();
    assert_eq!(open(&dir).import_rocksdb(&source, |key, value| Some(Write::put(key, value))), Ok(2));
}

#[test]
fn given_options_do_not_make_checkpoint_replay_wal_of_original() {
    let (dir, root, mut options) = (temp_dir(), temp_dir(), creating());
    options.set_wal_dir(root.path().join("wal"));
    let (db, checkpoint) =
        (DB::open(&options, root.path().join("db")).unwrap(), root.path().join("checkpoint"));
    db.put("k", "checkpointed").unwrap();
    Checkpoint::new(&db).unwrap().create_checkpoint(&checkpoint).unwrap();
    db.put("k", "later").unwrap();
    let (store, source) = (open(&dir), RocksDbSource::open(checkpoint, None, Some(&options)).unwrap());
    store.import_rocksdb(&source, |key, value| Some(Write::put(key, value))).unwrap();
    assert_eq!(store.get("k").unwrap().unwrap(), b"checkpointed");
}
