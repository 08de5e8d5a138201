use shardsplit::{Balance, Key, Split, Store, Write};

use crate::support::*;

/// Names whose hashes are in the lowest sixteenth.
fn crowded_names() -> impl Iterator<Item = String> {
    (0..).map(key).filter(|name| Key::new(name).hash() < 1 << 28)
}

fn shares(store: &Store) -> Vec<f64> {
    let checked = store.verify().unwrap();
    checked.shards.iter().map(|(_, own)| own.bytes as f64 / checked.digest.bytes as f64).collect()
}

#[test]
fn children_get_equal_bytes_of_a_shard_too_large_to_read_whole() {
    let dir = temp_dir();
    let store = Store::open(dir.path()).unwrap();
    let (mut rng, mut value) = (fastrand::Rng::with_seed(1), [0; 4000]);
    let mut put = |name: String| {
        rng.fill(&mut value);
        Write::put(name, value)
    };
    store.write(crowded_names().take(18_000).map(&mut put)).unwrap();
    store.write((0..4000).map(|number| put(format!("dead/{number}")))).unwrap();
    store.compact().unwrap();
    store.delete_range("dead/".."dead0").unwrap();
    store.split(Split::of(0).parts(3).balanced(Balance::Bytes)).unwrap();
    assert!(shares(&store).iter().all(|share| (0.29..0.38).contains(share)), "{:?}", shares(&store));
}

#[test]
fn load_is_balanced_by_the_requests_served_or_else_by_the_log() {
    let dir = temp_dir();
    let store = open(&dir);
    let hot: Vec<_> = crowded_names().take(200).collect();
    let first_child_has = |store: &Store| {
        let first = store.plan_split(Split::of(0).balanced(Balance::Load)).unwrap().children[0].hashes;
        hot.iter().filter(|name| first.contains(Key::new(name).hash())).count()
    };
    store.write(hot.iter().map(|name| Write::put(name, ""))).unwrap();
    store.close().unwrap();

    let store = open(&dir);
    assert!((99..=101).contains(&first_child_has(&store)));
    load(&store, 2000);
    eventually("the latest requests are these gets", || {
        hot.iter().for_each(|name| _ = store.get(name).unwrap());
        (75..=125).contains(&first_child_has(&store))
    });
}

#[test]
fn an_empty_shard_is_halved() {
    let dir = temp_dir();
    let report = open(&dir).split(Split::of(0).balanced(Balance::Bytes)).unwrap();
    assert_eq!(report.children[0].hashes.max, 0x7fff_ffff);
}
