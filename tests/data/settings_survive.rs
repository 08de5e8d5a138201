use std::time::Duration;

use shardsplit::{Compression, Retention, Write};

use crate::support::*;

#[test]
fn children_keep_the_compression_and_the_retention() {
    let dir = temp_dir();
    let retention = Retention { age: Duration::from_hours(2), bytes: 5 << 30 };
    let store = builder(&dir).compression(Compression::None).feed_retention(retention).open().unwrap();
    store.write((0..1000).map(|number| Write::put(key(number), [0; 1000]))).unwrap();
    store.close().unwrap();
    open(&dir).split(0).unwrap();

    let store = open(&dir);
    store.compact().unwrap();
    let status = store.status().unwrap();
    assert_eq!(status.retention, retention);
    assert!(status.shards.iter().all(|shard| shard.bytes > 400_000), "the zeros were compressed: {status:?}");
}
