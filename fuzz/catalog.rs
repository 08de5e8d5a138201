//! A real store, whose catalog is changed and given a good checksum, opens or is refused.

#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use shardsplit::{Split, Store, Write};
use tempfile::TempDir;

/// It has a history, a pin and a paused job.
static SPECIMEN: LazyLock<TempDir> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    store.pin("pin", &store.cursor().unwrap(), 1 << 20).unwrap();
    store.write((0..2000u32).map(|number| Write::put(number.to_be_bytes(), "value"))).unwrap();
    store.split(0).unwrap();
    let job = store.start_split(Split::of(1).max_rate(1)).unwrap();
    job.watch(std::time::Duration::from_millis(1)).find(|progress| progress.copied_bytes > 0);
    store.close().unwrap();
    dir
});

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_tree(&from, &to) } else { _ = fs::copy(from, to).unwrap() }
    }
}

// Each patch is a position and a byte; the tail adds fields, which override earlier ones.
libfuzzer_sys::fuzz_target!(|input: (Vec<(u8, u8)>, Vec<u8>)| {
    let (patches, tail) = input;
    let mut catalog = fs::read(SPECIMEN.path().join("CATALOG")).unwrap();
    catalog.truncate(catalog.len() - 4);
    for (position, byte) in patches {
        let position = usize::from(position) % catalog.len();
        catalog[position] = byte;
    }
    catalog.extend(tail);
    catalog.extend(crc32fast::hash(&catalog).to_le_bytes());

    let dir = tempfile::tempdir().unwrap();
    copy_tree(SPECIMEN.path(), dir.path());
    fs::write(dir.path().join("CATALOG"), catalog).unwrap();
    if let Ok(store) = Store::builder(dir.path()).create_if_missing(false).resume_jobs(false).open() {
        let _ = (store.status(), store.oldest_cursor().and_then(|cursor| store.feed(&cursor)?.try_next()));
        // The engine turns its panics into errors.
        let split = store.split(1).map_err(|error| error.to_string());
        assert!(!split.as_ref().is_err_and(|error| error.contains("panicked")), "{split:?}");
    }
});
