use std::fs;

use shardsplit::{ErrorKind, Store};

use crate::support::*;

#[test]
fn nothing_is_overwritten_and_no_live_store_is_restored() {
    let [dir, dest, used, empty] = [(); 4].map(|()| temp_dir());
    let store = open(&dir);
    store.put("k", "").unwrap();
    store.backup(&dest).unwrap();
    fs::write(used.path().join("notes"), "mine").unwrap();
    let before = [image(&dest), image(&used)];
    for taken in [dest.path(), used.path(), &used.path().join("notes"), dir.path()] {
        assert_eq!([kind(store.backup(taken)), kind(builder(taken).restore(&dest))], [ErrorKind::Refused; 2]);
    }
    assert_eq!(kind(builder(&empty).restore(&used)), ErrorKind::Refused);
    for inner in ["shards/2", "logs/20270104", "scratch/copy", "logs/../shards/inner"] {
        assert_eq!(kind(store.backup(dir.path().join(inner))), ErrorKind::Refused);
        assert_eq!(kind(builder(dest.path().join(inner)).restore(&dest)), ErrorKind::Refused);
    }
    assert_eq!(kind(builder(&empty).restore(&dir)), ErrorKind::Unavailable);
    assert!([image(&dest), image(&used)] == before && files(&empty).is_empty());
}

#[test]
fn a_backup_that_lacks_a_file_restores_nothing() {
    let [dir, dest, restored] = [(); 3].map(|()| temp_dir());
    let store = open(&dir);
    load(&store, 100);
    store.backup(&dest).unwrap();
    fs::remove_file(&tables(&dest)[0]).unwrap();
    assert_eq!(kind(builder(&restored).restore(&dest)), ErrorKind::Corrupt);
    assert_eq!(files(&restored), [restored.path().join("LOCK")]);
}

#[cfg(debug_assertions)]
#[test]
fn a_backup_that_was_cut_short_never_opens_and_can_be_taken_again() {
    let [dir, dest, crashed, restored] = [(); 4].map(|()| temp_dir());
    let (store, traps) = Traps::open(&dir);
    store.put("k", "").unwrap();
    let (from, to) = (dest.path().to_owned(), crashed.path().to_owned());
    traps.run_at(shardsplit::Failpoint::BackupFilled, move || {
        copy_as_if_killed(from, to);
        Err(std::io::Error::other("a planned fault"))
    });
    assert_eq!(kind(store.backup(&dest)), ErrorKind::Io);
    assert_eq!(
        [kind(Store::open(crashed.path())), kind(builder(&restored).restore(&crashed))],
        [ErrorKind::Refused; 2]
    );
    traps.fail_at(shardsplit::Failpoint::CatalogStaged);
    assert_eq!(kind(store.backup(&dest)), ErrorKind::Io);
    for dest in [dest, crashed] {
        store.backup(&dest).unwrap();
        assert_eq!(records(&open(&dest)), records(&store));
    }
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    let (dir, restored) = (temp_dir(), temp_dir());
    open(&dir).put("k", "").unwrap();
    let mut catalog = fs::read(dir.path().join("CATALOG")).unwrap();
    catalog[8] += 1;
    catalog.truncate(catalog.len() - 4);
    catalog.extend(crc32fast::hash(&catalog).to_le_bytes());
    fs::write(dir.path().join("CATALOG"), catalog).unwrap();

    let before = image(&dir);
    for opened in [Store::open(dir.path()), builder(&restored).restore(&dir)] {
        assert!(opened.unwrap_err().to_string().contains("format version 2"));
    }
    assert!(image(&dir) == before && files(&restored).is_empty());
}
