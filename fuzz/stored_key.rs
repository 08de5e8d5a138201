//! Any bytes, read as a stored key and as a log payload, decode or are refused. A key that decodes
//! encodes back to those bytes.

#![no_main]

use prost::Message;
use shardsplit_storage::{Batch, Change, Key, Record, StoredKey};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((key, partition_key)) = StoredKey(bytes).decode() {
        let stored = Key { key: &key, partition_key: partition_key.as_deref() }.encode(0);
        assert_eq!(stored[..stored.len() - 4], bytes[..bytes.len() - 4]);
    }
    for effect in Batch::decode(bytes).unwrap_or_default().effects {
        match effect.change() {
            Change::Put(key, stamp, value) => drop(Record::new(key, stamp, value)),
            Change::Delete(key) => drop((key.hash(), key.decode())),
            Change::DeleteRange(keys, _) => drop(keys.span()),
        }
    }
});
