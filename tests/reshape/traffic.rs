use shardsplit::{Key, Write};

use crate::support::*;

#[test]
fn status_has_each_shards_rates_and_hottest_partition_keys() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let (reader, writer) = (left("reader"), right("writer"));
    let mut numbers = 0..;
    eventually("each shard shows its own traffic", || {
        for number in numbers.by_ref().take(100) {
            store.get(Key::new("k").in_partition(&reader)).unwrap();
            store.get(Key::new("k").in_partition(&left(&format!("cold{number}/")))).unwrap();
        }
        store
            .write((0..50).map(|number| Write::put(Key::new(&key(number)).in_partition(&writer), "")))
            .unwrap();
        let shards = store.status().unwrap().shards;
        let [read, written] = [&shards[0], &shards[1]];
        assert_eq!((read.rates.writes, written.rates.reads), (0.0, 0.0));
        let hottest = |keys: &[shardsplit::HotKey], name: &str, share: f64| matches!(keys, [key] if key.partition_key == name.as_bytes() && (key.share - share).abs() < 0.1);
        read.rates.reads > 0.0
            && written.rates.writes > 0.0
            && hottest(&read.hot_keys, &reader, 0.5)
            && hottest(&written.hot_keys, &writer, 1.0)
    });
    eventually("the rates fall", || {
        store.status().unwrap().shards.iter().all(|shard| shard.rates.keyed() < 1.0)
    });
}
