use shardsplit::{HashRange, Split, Store, Write};

use crate::support::process::{isolated, limit, own_figure};
use crate::support::*;

#[test]
fn several_points_make_one_job_whose_children_hold_their_own_records() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 3000);
    let expected = records(&store);
    let report = store.split(Split::of(0).at(7).at(1 << 30).at(3 << 30).verify(true)).unwrap();
    assert!(report.children.iter().map(|child| child.hashes.max).eq([7, 1 << 30, 3 << 30, u32::MAX]));
    assert_eq!((store.verify().unwrap().digest.records, records(&store)), (3000, expected));
}

#[test]
fn the_most_children_take_one_pass_and_bounded_memory_and_merge_back() {
    isolated(|| {
        limit(rustix::process::Resource::Nofile, None);
        if shardsplit_split::check_descriptors_to_split(256).is_err() {
            return announce(
                "SKIPPED a split into 256: the hard limit on file descriptors is too low".into(),
            );
        }
        let dir = temp_dir();
        let store = Store::builder(dir.path()).copy_workers(2).feed_retention(NO_RETENTION).open().unwrap();
        let (mut rng, mut value) = (fastrand::Rng::with_seed(1), vec![0; 8000]);
        let mut put = |number| {
            rng.fill(&mut value);
            Write::put(key(number), &value)
        };
        (0..30_000)
            .step_by(500)
            .for_each(|first| _ = store.write((first..first + 500).map(&mut put)).unwrap());
        store.compact().unwrap();
        let (bytes, digest) = (store.status().unwrap().shards[0].bytes, store.verify().unwrap().digest);

        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        let (held, read) = (own_figure("status", "VmRSS:"), own_figure("io", "rchar:"));
        let report = store.split(Split::of(0).parts(256)).unwrap();
        let (extra_mib, read) =
            ((own_figure("status", "VmHWM:") - held) >> 10, own_figure("io", "rchar:") - read);
        assert!(extra_mib < 160 && read < bytes * 3 / 2, "{extra_mib} MiB; read {read} of {bytes}");
        assert!(report.children.iter().map(|child| child.hashes).eq(HashRange::ALL.divide(256)));

        store.merge(shardsplit::Merge::of(shard_ids(&store))).unwrap();
        assert_eq!((shard_ids(&store), store.verify().unwrap().digest), (vec![257], digest));
    });
}
