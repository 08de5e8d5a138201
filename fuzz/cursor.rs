//! Any text, and any message with a good checksum, is refused or is a place in the feed.

#![no_main]

use std::sync::LazyLock;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use shardsplit::{Cursor, Store, Write};
use tempfile::TempDir;

const EVENTS: usize = 9;
/// The format version, and the field with the store's id.
const FRONT_BYTES: usize = 10;

static STORE: LazyLock<(Store, TempDir)> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    for shard in 0..3 {
        store.write(["a", "b", "c"].map(|key| Write::put(key, ""))).unwrap();
        store.split(shard).unwrap();
    }
    (store, dir)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let store = &STORE.0;
    let _ = String::from_utf8_lossy(bytes).parse::<Cursor>();

    let mut forged = BASE64_URL_SAFE_NO_PAD.decode(store.cursor().unwrap().to_string()).unwrap();
    forged.splice(FRONT_BYTES.., bytes.iter().copied());
    forged.extend(crc32fast::hash(&forged).to_le_bytes());
    let Ok(cursor) = BASE64_URL_SAFE_NO_PAD.encode(forged).parse::<Cursor>() else { return };
    assert_eq!(cursor.to_string().parse(), Ok(cursor.clone()));
    if let Ok(mut feed) = store.feed(&cursor) {
        assert!(std::iter::from_fn(|| feed.try_next().unwrap()).take(EVENTS + 1).count() <= EVENTS);
    }
});
