//! Random operations from several threads agree with a map, whatever is split, cancelled or reopened.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::model::{Contents, assert_same, contents};
use crate::support::replay::{self, Replica, drain, events_after};
use crate::support::steering::{Jobs, finish_jobs};
use crate::support::workload::Lane;
use crate::support::*;

const ROUNDS: usize = 4;
const STEPS_PER_ROUND: usize = 8;

#[test]
fn the_store_and_its_feed_agree_with_a_map() {
    for_seeds(4, |seed| {
        let (dir, mut rng) = (temp_dir(), Rng::with_seed(seed));
        let mut lanes: Vec<_> = (0..3).map(|number| (Lane::new(seed, number), Contents::new())).collect();
        let (mut replica, mut followed) = (Replica::default(), open(&dir).cursor().unwrap().to_string());
        for round in 1..=ROUNDS {
            let store = builder(&dir).resume_jobs(rng.bool()).open().unwrap();
            let mut feed = store.feed(&followed.parse().unwrap()).unwrap().with_values();
            let stop = AtomicBool::new(false);
            let (cursor, mut index) = thread::scope(|scope| {
                for (lane, model) in &mut lanes {
                    scope.spawn(|| {
                        for op in lane.take_while(|_| !stop.load(Relaxed)) {
                            assert_eq!(op.run(&store).unwrap(), op.apply(model), "{op:?}");
                            thread::sleep(Duration::from_micros(200));
                        }
                    });
                }
                let _stop = scopeguard::guard((), |()| stop.store(true, Relaxed));
                let mut index = None;
                for step in 0..STEPS_PER_ROUND {
                    Jobs::Any.steer(&store, &mut rng).unwrap();
                    thread::sleep(Duration::from_millis(rng.u64(..30)));
                    replica.follow((0..200).map_while(|_| feed.try_next().unwrap()).collect());
                    if step == STEPS_PER_ROUND / 2 {
                        index = Some((store.cursor().unwrap(), contents(&store).unwrap()));
                    }
                }
                index.unwrap()
            });
            let expected: Contents = lanes.iter().flat_map(|(_, model)| model.clone()).collect();
            assert_same(&contents(&store).unwrap(), &expected);

            // Take a cursor, scan, then follow.
            events_after(&store, &cursor).into_iter().for_each(|event| _ = replay::apply(&mut index, event));
            assert_same(&index, &expected);

            if round == ROUNDS {
                finish_jobs(&store);
                store.split(shard_ids(&store)[0]).unwrap();
                assert_eq!(store.verify().unwrap().digest.records, expected.len() as u64);
                replica.follow(drain(&mut feed));
                assert_same(&replica.contents, &expected);
                assert_same(&contents(&store).unwrap(), &expected);
            }
            followed = feed.cursor().to_string();
            store.close().unwrap();
        }
    });
}
