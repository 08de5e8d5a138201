//! One list of operations gives the same answers whatever the layout, the jobs and the sizes.

use fastrand::Rng;
use shardsplit::{Compression, Durability, Store, Tuning};

use crate::support::steering::Jobs;
use crate::support::workload::Lane;
use crate::support::*;

#[test]
fn no_layout_job_or_size_changes_an_answer() {
    for_seeds(2, |seed| {
        let (mut rng, ops) = (Rng::with_seed(seed), Lane::new(seed, 0).take(500).collect::<Vec<_>>());
        let dir = temp_dir();
        let plain = Store::open(dir.path()).unwrap();
        let answers: Vec<_> = ops.iter().map(|op| op.run(&plain).unwrap()).collect();

        for (shards, with_jobs) in [(rng.usize(2..20), false), (1, true), (rng.usize(2..5), true)] {
            let segment_bytes_min = 1 << rng.u32(6..16);
            let tuning = Tuning {
                memtable_bytes: 1 << rng.u32(16..22),
                segment_bytes_min,
                segment_bytes_max: segment_bytes_min << rng.u32(..6),
                chunk_bytes: 1 << rng.u32(10..20),
                ..tiny()
            };
            let dir = temp_dir();
            let builder = builder(&dir).tuning(tuning).initial_shards(shards).copy_workers(rng.usize(1..5));
            let builder = builder
                .compression(rng.choice([Compression::Lz4, Compression::Zstd, Compression::None]).unwrap());
            let builder = builder.durability(rng.choice([Durability::Sync, Durability::Buffered]).unwrap());
            let builder = if rng.bool() { builder.feed_retention(NO_RETENTION) } else { builder };
            let mut store = builder.clone().open().unwrap();
            for (op, answer) in ops.iter().zip(&answers) {
                match rng.u8(..100) {
                    0 => store = store.close().and_then(|()| builder.clone().open()).unwrap(),
                    1 => store.compact().unwrap(),
                    2..8 if with_jobs => Jobs::Any.steer(&store, &mut rng).unwrap(),
                    _ => {}
                }
                assert_eq!(op.run(&store).unwrap(), *answer, "{op:?} with {tuning:?}");
            }
            assert_eq!(store.verify().unwrap().digest.contents, plain.verify().unwrap().digest.contents);
        }
    });
}
