//! Each limit, at its edge and far past it, under a cap on memory.

use rustix::process::Resource;
use shardsplit::{
    ATOMIC_BYTES_MAX, Durability, ErrorKind, KEY_BYTES_MAX, Key, SHARDS_MAX, Split, Store, VALUE_BYTES_MAX,
    Write,
};

use crate::support::process::{isolated, limit, own_figure};
use crate::support::*;

/// Zeroed pages take no memory until they are written, so a copy of this would show.
fn huge() -> Vec<u8> {
    vec![0; 1 << 30]
}

#[test]
fn input_past_a_limit_is_refused_without_being_copied() {
    isolated(|| {
        let (dir, huge) = (temp_dir(), huge());
        limit(Resource::Data, Some(1800 << 20));
        let store = open(&dir);
        for bytes in [KEY_BYTES_MAX + 1, huge.len()] {
            let long = &huge[..bytes];
            let refusals = [
                kind(store.put(long, "")),
                kind(store.get(long)),
                kind(store.delete(long)),
                kind(store.put(Key::new("k").in_partition(long), "")),
            ];
            assert_eq!(refusals, [ErrorKind::Invalid; 4]);
        }
        for bytes in [VALUE_BYTES_MAX + 1, huge.len()] {
            assert_eq!(
                kind(store.write([Write::put("fine", ""), Write::put("k", &huge[..bytes])])),
                ErrorKind::Invalid
            );
        }
        assert!(own_figure("status", "VmHWM:") < 200 << 10);

        let endless =
            (0..).map(|number| Write::put(Key::new(&key(number)).in_partition("p"), &huge[..1 << 20]));
        assert_eq!(kind(store.write_atomic(endless)), ErrorKind::Invalid);
        assert_eq!(kind(builder(temp_dir()).initial_shards(SHARDS_MAX + 1).open()), ErrorKind::Invalid);
        assert_eq!(kind(builder(temp_dir()).initial_shards(usize::MAX).open()), ErrorKind::Invalid);
        assert_eq!(records(&store), []);
    });
}

#[test]
fn input_at_each_limit_goes_through_a_split() {
    isolated(|| {
        limit(Resource::Data, Some(2 << 30));
        let dir = temp_dir();
        let store = Store::builder(dir.path()).durability(Durability::Buffered).open().unwrap();
        // Zeros double in a stored key.
        let (long, value) = (vec![0; KEY_BYTES_MAX], vec![7; VALUE_BYTES_MAX]);
        let longest = Key::new(&long).in_partition(&long);
        store.put(longest, &value).unwrap();
        let half = |name| Write::put(Key::new(name).in_partition("p"), &value[..ATOMIC_BYTES_MAX / 2 - 2]);
        store.write_atomic([half("a"), half("b")]).unwrap();
        load(&store, 2000);

        let job = store.start_split(Split::of(0).max_rate(1)).unwrap();
        store.put(longest, &value[1..]).unwrap();
        store.put("small", "").unwrap();
        job.set_max_rate(None);
        job.wait().unwrap();
        store.close().unwrap();
        let store = Store::open(dir.path()).unwrap();
        assert!(store.get(longest).unwrap().unwrap() == value[1..]);
        assert_eq!(store.verify().unwrap().digest.records, 2004);
    });
}
