//! `import --rocksdb` stores what a reader of the source sees, or is refused and stores nothing.

use std::fs;
use std::path::Path;
use std::time::Duration;

use shardsplit::rocksdb::checkpoint::Checkpoint;
use shardsplit::rocksdb::compaction_filter::Decision;
use shardsplit::rocksdb::{DB, DBPath, Options, TransactionDB, TransactionDBOptions, WriteBatch};

use super::Shell;
use crate::support::{files, image};

fn create_options() -> Options {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options
}

#[track_caller]
fn assert_records(shell: &Shell, expected: &[(&str, &str)]) {
    let records = shell.json("export");
    let actual: Vec<_> =
        records.iter().map(|record| (record["key"].as_str(), record["value"].as_str())).collect();
    assert_eq!(actual, expected.iter().map(|&(key, value)| (Some(key), Some(value))).collect::<Vec<_>>());
}

#[track_caller]
fn assert_refused(shell: &Shell, source: &str, cause: &str) {
    shell.run(&format!("import --rocksdb {source}")).fails(2, cause);
    assert!(!shell.path("store").exists(), "a refused import created the store");
}

fn copy_directory(source: &Path, destination: &Path) {
    fs::create_dir(destination).unwrap();
    for file in files(source) {
        fs::copy(&file, destination.join(file.file_name().unwrap())).unwrap();
    }
}

fn delete_files(directory: &Path, name_part: &str) {
    for file in files(directory) {
        if file.file_name().unwrap().to_str().unwrap().contains(name_part) {
            fs::remove_file(file).unwrap();
        }
    }
}

/// The OPTIONS file escapes `#` and `:`.
const WAL_DIRECTORY: &str = "wal#1:a";
const RECORDS_AFTER_WAL_REPLAY: [(&str, &str); 2] = [("a", "new"), ("b", "new")];

fn open_with_wal_directory(shell: &Shell) -> DB {
    let mut options = create_options();
    options.set_wal_dir(shell.path(WAL_DIRECTORY));
    DB::open(&options, shell.path("source")).unwrap()
}

/// The last three writes are only in the WAL.
fn create_with_wal_directory(shell: &Shell) -> DB {
    let db = open_with_wal_directory(shell);
    db.put("a", "old").unwrap();
    db.put("deleted", "old").unwrap();
    db.flush().unwrap();
    db.put("a", "new").unwrap();
    db.put("b", "new").unwrap();
    db.delete("deleted").unwrap();
    db
}

#[test]
fn separate_wal_directory_is_replayed_and_unchanged() {
    let shell = Shell::new();
    drop(create_with_wal_directory(&shell));
    let read_files = || ["source", WAL_DIRECTORY].map(|name| image(shell.path(name)));
    let files_before = read_files();
    shell.ok("import --rocksdb source");
    assert_records(&shell, &RECORDS_AFTER_WAL_REPLAY);
    assert!(read_files() == files_before);
}

#[test]
fn moved_wal_directory_is_refused_until_given() {
    let shell = Shell::new();
    drop(create_with_wal_directory(&shell));
    fs::rename(shell.path(WAL_DIRECTORY), shell.path("moved")).unwrap();
    assert_refused(&shell, "source", "--wal-dir");
    fs::create_dir(shell.path(WAL_DIRECTORY)).unwrap();
    assert_refused(&shell, "source", "--wal-dir");
    assert_refused(&shell, &format!("source --wal-dir {WAL_DIRECTORY}"), "--wal-dir");
    shell.ok("import --rocksdb source --wal-dir moved");
    assert_records(&shell, &RECORDS_AFTER_WAL_REPLAY);
}

#[test]
fn checkpoint_does_not_replay_wal_of_original() {
    let shell = Shell::new();
    let db = create_with_wal_directory(&shell);
    Checkpoint::new(&db).unwrap().create_checkpoint(shell.path("checkpoint")).unwrap();
    db.put("a", "later").unwrap();
    shell.ok("import --rocksdb checkpoint");
    assert_records(&shell, &RECORDS_AFTER_WAL_REPLAY);
}

#[test]
fn copy_is_refused_after_original_deletes_its_wal() {
    let shell = Shell::new();
    drop(create_with_wal_directory(&shell));
    copy_directory(&shell.path("source"), &shell.path("copy"));
    open_with_wal_directory(&shell).put("c", "later").unwrap();
    assert_refused(&shell, "copy", "--wal-dir");
}

#[test]
fn wal_files_in_two_directories_are_refused_until_one_is_given() {
    let shell = Shell::new();
    drop(create_with_wal_directory(&shell));
    for file in files(shell.path(WAL_DIRECTORY)) {
        fs::copy(&file, shell.path("source").join(file.file_name().unwrap())).unwrap();
    }
    assert_refused(&shell, "source", "--wal-dir");
    shell.ok("import --rocksdb source --wal-dir source");
    assert_records(&shell, &RECORDS_AFTER_WAL_REPLAY);
}

#[test]
fn deleted_wal_is_refused() {
    let shell = Shell::new();
    DB::open(&create_options(), shell.path("source")).unwrap().put("a", "unflushed").unwrap();
    delete_files(&shell.path("source"), ".log");
    assert_refused(&shell, "source", "no WAL file");
}

#[test]
fn wal_tracked_in_manifest_is_replayed() {
    let (shell, mut options) = (Shell::new(), create_options());
    options.set_track_and_verify_wals_in_manifest(true);
    let db = DB::open_cf(&options, shell.path("source"), ["other"]).unwrap();
    let other = db.cf_handle("other").unwrap();
    db.put("a", "unflushed").unwrap();
    db.put_cf(other, "b", "flushed").unwrap();
    db.flush_cf(other).unwrap();
    db.flush_wal(true).unwrap();
    drop(db);
    shell.ok("import --rocksdb source");
    assert_records(&shell, &[("a", "unflushed")]);
}

#[test]
fn ttl_timestamps_are_removed_from_values() {
    let shell = Shell::new();
    let db = DB::open_with_ttl(&create_options(), shell.path("source"), Duration::from_hours(1)).unwrap();
    db.put("flushed", "value").unwrap();
    db.flush().unwrap();
    db.put("unflushed", "").unwrap();
    drop(db);
    let result = shell.run("import --rocksdb source");
    assert_records(&shell, &[("flushed", "value"), ("unflushed", "")]);
    assert!(result.status == 0 && result.err.contains("do not expire"), "{result:?}");
}

/// Encodes a `PutEntity`, which the `rocksdb` crate lacks. Every length must be below 128.
fn create_entity_batch(key: &str, columns: &[(&str, &str)]) -> WriteBatch {
    const ENTITY_RECORD_TYPE: u8 = 0x16;
    const ENTITY_FORMAT_VERSION: u8 = 1;
    let with_length = |bytes: &[u8]| [&[bytes.len() as u8], bytes].concat();
    let mut entity = vec![ENTITY_FORMAT_VERSION, columns.len() as u8];
    for (name, value) in columns {
        entity.extend(with_length(name.as_bytes()));
        entity.push(value.len() as u8);
    }
    entity.extend(columns.iter().flat_map(|(_, value)| value.bytes()));
    let header = [&0u64.to_le_bytes()[..], &1u32.to_le_bytes(), &[ENTITY_RECORD_TYPE]].concat();
    WriteBatch::from_data(&[header, with_length(key.as_bytes()), with_length(&entity)].concat())
}

#[test]
fn wide_columns_are_refused() {
    for columns in [&[("city", "c")][..], &[("", "default column"), ("city", "c")]] {
        for is_flushed in [false, true] {
            let shell = Shell::new();
            let db = DB::open(&create_options(), shell.path("source")).unwrap();
            db.put("a", "plain").unwrap();
            db.write(create_entity_batch("z", columns)).unwrap();
            if is_flushed {
                db.flush().unwrap();
            }
            drop(db);
            assert_refused(&shell, "source", "wide columns in the key \"z\"");
        }
    }
}

#[test]
fn entity_with_only_default_column_is_imported() {
    let shell = Shell::new();
    let db = DB::open(&create_options(), shell.path("source")).unwrap();
    db.write(create_entity_batch("a", &[("", "value")])).unwrap();
    drop(db);
    shell.ok("import --rocksdb source");
    assert_records(&shell, &[("a", "value")]);
}

#[test]
fn second_column_family_does_not_overwrite_first() {
    let shell = Shell::new();
    let db = DB::open_cf(&create_options(), shell.path("source"), ["first", "second"]).unwrap();
    for (family, key) in [("first", "z"), ("second", "a"), ("second", "z")] {
        db.put_cf(db.cf_handle(family).unwrap(), key, family).unwrap();
    }
    drop(db);
    let import = |arguments| shell.run(&format!("import --rocksdb source --column-family {arguments}"));
    let first_result = import("first");
    import("second").fails(2, "--key-prefix");
    assert_records(&shell, &[("z", "first")]);
    assert!(first_result.err.contains("--key-prefix"), "{first_result:?}");

    // The state after an interrupted import.
    shell.ok("put 2/a second");
    import("second --key-prefix 2/").ok();
    assert_records(&shell, &[("2/a", "second"), ("2/z", "second"), ("z", "first")]);
    import("second --overwrite").ok();
    assert_eq!(shell.ok("get z").trim_end(), "second");
}

#[test]
fn shard_directory_is_refused() {
    let shell = Shell::new();
    let original = Shell::on(["--dir", shell.path("original").to_str().unwrap()]);
    original.ok("put k v");
    original.ok("compact");
    copy_directory(&shell.path("original/shards/0"), &shell.path("copy"));
    for source in ["original", "original/shards/0", "copy"] {
        assert_refused(&shell, source, "`export`");
    }
    let shard = Shell::on(["--dir", shell.path("original/shards/0").to_str().unwrap()]);
    shard.run("get k").fails(2, "one shard of a store");
}

#[test]
fn user_defined_timestamps_are_refused() {
    let (shell, mut options) = (Shell::new(), create_options());
    let options = options.get_options_from_string("comparator=leveldb.BytewiseComparator.u64ts").unwrap();
    let db = DB::open_cf_with_opts(&options, shell.path("source"), [("default", options.clone())]).unwrap();
    db.put_with_ts("a", 1u64.to_le_bytes(), "value").unwrap();
    drop(db);
    assert_refused(&shell, "source", "user-defined timestamps");
}

#[test]
fn blob_files_are_read_and_required() {
    let (shell, mut options) = (Shell::new(), create_options());
    options.set_enable_blob_files(true);
    options.set_min_blob_size(8);
    let db = DB::open(&options, shell.path("source")).unwrap();
    db.put("a", "inline").unwrap();
    db.put("b", "in a blob file").unwrap();
    db.flush().unwrap();
    drop(db);
    copy_directory(&shell.path("source"), &shell.path("incomplete"));
    delete_files(&shell.path("incomplete"), ".blob");
    assert_refused(&shell, "incomplete", ".blob");
    shell.ok("import --rocksdb source");
    assert_records(&shell, &[("a", "inline"), ("b", "in a blob file")]);
}

#[test]
fn sst_files_in_db_paths_are_refused() {
    let (shell, mut options) = (Shell::new(), create_options());
    options.set_db_paths(&[DBPath::new(shell.path("sst"), 1 << 30).unwrap()]);
    let db = DB::open(&options, shell.path("source")).unwrap();
    db.put("a", "value").unwrap();
    db.flush().unwrap();
    drop(db);
    assert_refused(&shell, "source", "db_paths");
}

#[test]
fn compaction_filter_is_reported() {
    let (shell, mut options) = (Shell::new(), create_options());
    options.set_compaction_filter("expiry", |_, _: &[u8], _: &[u8]| Decision::Remove);
    DB::open(&options, shell.path("source")).unwrap().put("a", "value").unwrap();
    let result = shell.run("import --rocksdb source");
    assert!(result.status == 0 && result.err.contains("compaction filter expiry"), "{result:?}");
    assert_records(&shell, &[("a", "value")]);
}

#[test]
fn prepared_transaction_is_refused_until_resolved() {
    let shell = Shell::new();
    let open_source = || -> TransactionDB {
        TransactionDB::open(&create_options(), &TransactionDBOptions::default(), shell.path("source"))
            .unwrap()
    };
    let db = open_source();
    for name in ["committed", "undecided"] {
        let transaction = db.transaction();
        transaction.set_name(name.as_bytes()).unwrap();
        transaction.put(name, "value").unwrap();
        transaction.prepare().unwrap();
        if name == "committed" {
            transaction.commit().unwrap();
        }
    }
    drop(db);
    assert_refused(&shell, "source", "prepared transaction \"undecided\"");

    let db = open_source();
    for transaction in db.prepared_transactions() {
        transaction.commit().unwrap();
    }
    drop(db);
    shell.ok("import --rocksdb source");
    assert_records(&shell, &[("committed", "value"), ("undecided", "value")]);
}

#[test]
fn missing_options_file_is_refused() {
    let shell = Shell::new();
    DB::open(&create_options(), shell.path("source")).unwrap().put("a", "value").unwrap();
    delete_files(&shell.path("source"), "OPTIONS");
    assert_refused(&shell, "source", "no OPTIONS file");
}

#[test]
fn oversized_key_is_refused() {
    let shell = Shell::new();
    let db = DB::open(&create_options(), shell.path("source")).unwrap();
    db.put("a", vec![0; 5 << 20]).unwrap();
    db.put(vec![b'z'; shardsplit::KEY_BYTES_MAX], "value").unwrap();
    drop(db);
    assert_refused(&shell, "source --key-prefix p", "64 KiB");
}
