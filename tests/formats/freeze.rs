//! Making the stores of a new format.

use std::fs;
use std::path::Path;
use std::time::Duration;

use shardsplit::{Failpoint, Key, Policy, Retention, ServerOptions, Split, Store, Strategy, Write};

use super::{PIN, folder, listing};
use crate::cluster::in_process::Member;
use crate::cluster::node::options;
use crate::support::{
    Traps, builder, copy_as_if_killed, eventually, key, load, open, setting, temp_dir, tiny,
};

pub fn policy() -> Policy {
    Policy { split_bytes: Some(1 << 30), ..Policy::default() }
}

#[test]
#[ignore = "it writes into the source tree"]
fn freeze_this_format() {
    let (folder, dir) = (folder(setting("FORMAT").expect("set FORMAT")), temp_dir());
    fs::create_dir(&folder).expect("a frozen format never changes");
    let keep = |name: &str, store: &Store, from: &Path| {
        fs::write(folder.join(name).with_extension("txt"), listing(store)).unwrap();
        copy_as_if_killed(from, folder.join(name));
    };
    let new = |name| {
        let for_ever = Retention { age: Duration::MAX, bytes: u64::MAX };
        let tuning = shardsplit::Tuning { chunk_bytes: 4 << 10, ..tiny() };
        builder(dir.path().join(name)).tuning(tuning).feed_retention(for_ever)
    };

    let store = new("plain").initial_shards(2).policy(policy()).open().unwrap();
    fill(&store);
    store.split(1).unwrap();
    change(&store);
    let (path, listed) = (store.dir().to_owned(), listing(&store));
    store.close().unwrap();
    fs::write(folder.join("plain.txt"), listed).unwrap();
    copy_as_if_killed(path, folder.join("plain"));

    let (store, traps) = Traps::open_with(new("mid-split"));
    fill(&store);
    traps.pause_split_at(&store, Split::of(0), Failpoint::ProgressRecorded);
    change(&store);
    keep("mid-split", &store, store.dir());

    let store = new("linked").open().unwrap();
    fill(&store);
    store.cleanup().pause();
    store.split(Split::of(0).strategy(Strategy::Link)).unwrap();
    change(&store);
    keep("linked", &store, store.dir());

    // The other node leaves, so that this one is a quorum by itself.
    let node = Member::serve(
        new("node").open().unwrap(),
        ServerOptions { replicas: 1, ..options("127.0.0.1:0", None) },
    );
    let other = Member::serve(open(dir.path().join("other")), node.options_to_join());
    fill(&node.store);
    node.store.split(0).unwrap();
    node.store.drain(2).unwrap();
    drop(other);
    change(&node.store);
    eventually("the split is over", || node.store.jobs().is_empty());
    keep("node", &node.store, node.store.dir());
}

/// Records in tables, and a pin after them.
fn fill(store: &Store) {
    let odd = [
        Key::new(""),
        Key::new(b"\0zero\0\xff"),
        Key::new("same").in_partition(""),
        Key::new("same").in_partition(b"\0p"),
    ];
    store.write(odd.map(|key| Write::put(key, b"\0odd"))).unwrap();
    load(store, 200);
    store.pin(PIN, &store.cursor().unwrap(), u64::MAX).unwrap();
    store.put(key(0), "overwritten early").unwrap();
}

/// Every kind of write, left in the logs.
fn change(store: &Store) {
    let cart = Key::new("cart").in_partition("alice");
    store.write_atomic([Write::put(cart, ""), Write::put(Key { key: b"order", ..cart }, "paid")]).unwrap();
    store.write((1..10).map(|number| Write::put(key(number * 20), "overwritten"))).unwrap();
    store.delete(key(1)).unwrap();
    store.delete_range(key(50)..key(70)).unwrap();
}
