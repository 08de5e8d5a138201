use std::os::unix::fs::MetadataExt;

use shardsplit::Store;

use crate::support::*;

fn churn(store: &Store) {
    (0..300).for_each(|number| _ = store.put(key(number), [1; 500]).unwrap());
    store.delete_range(key(500)..).unwrap();
    store.split(shard_ids(store)[0]).unwrap();
    store.compact().unwrap();
}

#[test]
fn writing_to_one_copy_never_changes_another() {
    let [dir, dest, restored] = [(); 3].map(|()| temp_dir());
    let store = open(&dir);
    load(&store, 2000);
    (0..200).for_each(|number| _ = store.put(key(number), [0; 500]).unwrap());
    store.backup(&dest).unwrap();
    let (expected, backed_up) = (records(&store), image(&dest));
    assert!(tables(&dest).iter().all(|table| table.metadata().unwrap().nlink() == 2));

    churn(&store);
    store.close().unwrap();
    let (original, copy) = (image(&dir), builder(&restored).restore(&dest).unwrap());
    assert_eq!(records(&copy), expected);
    churn(&copy);
    assert!(image(&dest) == backed_up);

    let backup = open(&dest);
    assert_eq!(records(&backup), expected);
    churn(&backup);
    assert!(image(&dir) == original);
}

#[test]
fn a_backup_on_another_file_system_is_a_copy() {
    let Some(volume) = volume::Volume::new(64) else { return };
    let (dir, restored) = (temp_dir(), temp_dir());
    let store = open(&dir);
    load(&store, 2000);
    store.split(0).unwrap();
    store.backup(volume.root()).unwrap();
    volume::cut_power(&volume.root());
    volume.remount();
    assert_eq!(records(&builder(&restored).restore(volume.root()).unwrap()), records(&store));
}
