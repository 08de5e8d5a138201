//! Concurrent gets and conditional puts, across cutovers, are linearizable for each key.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use porcupine_rs::{Operation, check_operations};
use shardsplit::{Condition, ErrorKind, Store};

use crate::support::register::{Call, Register};
use crate::support::*;

const KEYS: usize = 4;

fn call(store: &Store, key: &str, last_seen: &mut Option<u64>, rng: &mut Rng) -> Call {
    if rng.bool() {
        let found = store.get_record(key).unwrap().map(|record| (record.version, record.value));
        *last_seen = found.as_ref().map(|(version, _)| *version);
        return Call::Get(found);
    }
    let (expected, value) = (*last_seen, rng.u64(..).to_le_bytes().to_vec());
    let stored = store.put_if(key, &value, expected.map_or(Condition::Absent, Condition::Version));
    let stored = stored.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Conflict)).ok();
    *last_seen = stored.or(expected);
    Call::Put { expected, value, stored }
}

#[test]
fn every_history_has_an_order() {
    for_seeds(2, |seed| {
        let dir = temp_dir();
        let (store, started) = (&open(&dir), Instant::now());
        let now = || started.elapsed().as_nanos() as i64;
        let calls: Vec<_> = thread::scope(|scope| {
            let client = |number: u32| {
                let (mut rng, mut seen, mut calls) =
                    (Rng::with_seed(seed * 4 + u64::from(number)), [None; KEYS], Vec::new());
                while let shards @ ..=12 = shard_ids(store).len() {
                    assert!(started.elapsed() < PATIENCE);
                    // The checker's cost grows fast, so a slow split must not make a long history.
                    if calls.len() > shards * 1000 {
                        thread::sleep(Duration::from_millis(10));
                    }
                    let (index, call_time) = (rng.usize(..KEYS), now());
                    let op = call(store, &key(index), &mut seen[index], &mut rng);
                    calls.push((
                        index,
                        Operation::<Register> {
                            client_id: Some(number),
                            call_time,
                            return_time: now(),
                            op,
                            metadata: None,
                        },
                    ));
                    thread::sleep(Duration::from_micros(rng.u64(..200)));
                }
                calls
            };
            let clients = [0, 1, 2, 3].map(|number| scope.spawn(move || client(number)));
            (0..12).for_each(|round| drop(store.split(store.shard_for(key(round % KEYS)).unwrap()).unwrap()));
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        for index in 0..KEYS {
            let mut history: Vec<_> =
                calls.iter().filter(|(own, _)| *own == index).map(|(_, call)| call.clone()).collect();
            assert!(check_operations(&history), "key {index}");

            // The checker must object to a read of an overwritten value.
            let first = history
                .iter()
                .find(|call| matches!(call.op, Call::Put { stored: Some(_), .. }))
                .unwrap()
                .clone();
            history.push(Operation {
                call_time: now(),
                return_time: now() + 1,
                op: Call::Get(None),
                ..first
            });
            assert!(!check_operations(&history));
        }
    });
}
