//! Both backends answer as the store itself does.

use std::time::Duration;

use futures_util::TryStreamExt;
use shardsplit::{
    AsyncScan, AsyncStore, Condition, ErrorKind, Event, Key, Merge, Outcome, Policy, Record, Scan, Split,
    Store, Strategy, VALUE_BYTES_MAX, Write,
};

use crate::support::serving::serve;
use crate::support::{for_seeds, kind, load, open, shard_ids, temp_dir};

fn on_both(scenario: impl AsyncFn(&AsyncStore, &Store)) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for is_remote in [false, true] {
        let dir = temp_dir();
        let store = open(&dir);
        let server = serve(&store);
        runtime.block_on(async {
            let remote = AsyncStore::connect(server.address()).await.unwrap();
            scenario(&if is_remote { remote } else { AsyncStore::new(store.clone()) }, &store).await;
        });
    }
}

async fn assert_same(scan: AsyncScan, expected: Scan) {
    assert_eq!(scan.try_collect::<Vec<_>>().await.unwrap(), expected.map(Result::unwrap).collect::<Vec<_>>());
}

/// Versions depend on the layout.
fn shape(
    outcomes: shardsplit::Result<Vec<Outcome>>,
) -> Result<Vec<impl PartialEq + std::fmt::Debug>, ErrorKind> {
    outcomes
        .map(|outcomes| outcomes.iter().map(std::mem::discriminant).collect())
        .map_err(|error| error.kind())
}

#[test]
fn random_calls_through_splits_and_merges() {
    for_seeds(1, |seed| {
        on_both(async |handle, store| {
            let (mut rng, dir) = (fastrand::Rng::with_seed(seed), temp_dir());
            let (unsplit, start) = (open(&dir), handle.cursor().await.unwrap());
            for step in 0..400 {
                let mut bytes =
                    || (0..rng.usize(..3)).map(|_| [0, b'a', 0xFF][rng.usize(..3)]).collect::<Vec<u8>>();
                let [a, b, partition_key] = [bytes(), bytes(), bytes()];
                let key = Key { key: &a, partition_key: rng.bool().then_some(&partition_key) };
                let writes = || {
                    [Write::put(key, &b), Write::delete(Key { key: &b, ..key }).only_if(Condition::Absent)]
                };
                let (own, partition) = (handle.partition(&partition_key), store.partition(&partition_key));
                match rng.u8(..12) {
                    0..3 => assert_eq!(shape(handle.write(writes()).await), shape(unsplit.write(writes()))),
                    3 => assert_eq!(
                        shape(handle.write_atomic(writes()).await),
                        shape(unsplit.write_atomic(writes()))
                    ),
                    4 => assert_eq!(handle.delete(key).await, unsplit.delete(key)),
                    5 => assert_eq!(handle.delete_range(&a..&b).await, unsplit.delete_range(&a..&b)),
                    6 => assert_eq!(handle.get(key).await, unsplit.get(key)),
                    7 => assert_eq!(
                        handle.multi_get([key, Key::new(&b)]).await,
                        store.multi_get([key, Key::new(&b)])
                    ),
                    8 => assert_same(handle.scan_reverse(&a..=&b), store.scan_reverse(&a..=&b)).await,
                    9 => {
                        assert_same(own.scan(&a..).without_values(), partition.scan(&a..).without_values())
                            .await
                    }
                    10 => assert_eq!(
                        [handle.floor(&a).await, handle.higher(&a).await],
                        [store.floor(&a), store.higher(&a)]
                    ),
                    _ => assert_eq!(
                        [own.lower(&a).await, own.ceiling(&a).await],
                        [partition.lower(&a), partition.ceiling(&a)]
                    ),
                }
                let ids = shard_ids(store);
                match step % 120 {
                    30 | 60 => drop(handle.split(ids[0]).await.unwrap()),
                    90 => drop(handle.merge([ids[1], ids[2]]).await.unwrap()),
                    _ => {}
                }
            }
            assert_eq!(
                handle.verify().await.unwrap().digest.contents,
                unsplit.verify().unwrap().digest.contents
            );

            let (mut feed, mut expected) = (
                handle.feed(&start).with_values().until_caught_up(),
                store.feed(&start).unwrap().with_values(),
            );
            while let Some(event) = expected.try_next().unwrap() {
                assert_eq!((feed.try_next().await.unwrap(), feed.cursor()), (Some(event), expected.cursor()));
            }
            assert_eq!(feed.try_next().await.unwrap(), None);
        });
    });
}

#[test]
fn large_things_come_whole() {
    on_both(async |handle, store| {
        let (mut feed, value) =
            (handle.feed(&handle.cursor().await.unwrap()).with_values(), vec![9; VALUE_BYTES_MAX]);
        handle.put("largest", &value).await.unwrap();
        assert!(
            matches!(feed.try_next().await.unwrap(), Some(Event::Created(record)) if record.value == value)
        );
        assert!(handle.get("largest").await.unwrap() == Some(value));
        assert!(handle.delete("largest").await.unwrap());
        assert_eq!(kind(handle.put("k", vec![0; VALUE_BYTES_MAX + 1]).await), ErrorKind::Invalid);

        let keys: Vec<_> = (0..3000).map(|number| format!("{number:02000}")).collect();
        assert_eq!(
            handle.write(keys.iter().map(|key| Write::put(key, "v"))).await.unwrap().len(),
            keys.len()
        );
        let found: Vec<Record> = handle.multi_get(keys.iter()).await.unwrap().into_iter().flatten().collect();
        assert!(found.iter().map(|record| &record.key[..]).eq(keys.iter().map(String::as_bytes)));
        assert_same(handle.scan(..), store.scan(..)).await;
        assert_eq!(handle.scan_shard(0, ..).limit(700).try_collect::<Vec<_>>().await.unwrap(), found[..700]);
    });
}

#[test]
fn admin_calls() {
    on_both(async |handle, store| {
        load(store, 3000);
        let same = |one: &dyn std::fmt::Debug, other: &dyn std::fmt::Debug| {
            assert_eq!(format!("{one:?}"), format!("{other:?}"))
        };
        let split = Split::of(0).at(7).at(1 << 30).verify(true);
        same(
            &handle.plan_split(split.clone()).await.unwrap().children,
            &store.plan_split(split.clone()).unwrap().children,
        );
        same(&handle.plan_reshard(5).await.unwrap().steps, &store.plan_reshard(5).unwrap().steps);

        let job = handle.start_split(split.clone().max_rate(1)).await.unwrap();
        handle.pause(&job).await.unwrap();
        assert_eq!(kind(job.wait().await), ErrorKind::Cancelled);
        handle.pin("index", &handle.oldest_cursor().await.unwrap(), 1 << 30).await.unwrap();
        let (status, expected) = (handle.status().await.unwrap(), store.status().unwrap());
        same(
            &(status.jobs, status.log_holders, status.retention),
            &(expected.jobs, expected.log_holders, expected.retention),
        );
        job.set_max_rate(None).await.unwrap();
        handle.resume(&handle.jobs().await.unwrap()[0]).await.unwrap();
        let report = job.wait().await.unwrap();
        assert_eq!((&report.children, report.verified_records), (&store.shards().unwrap(), Some(3000)));
        assert!(Duration::ZERO < report.pause() && report.pause() < report.elapsed());
        assert_eq!(kind(handle.cancel(&job).await), ErrorKind::Refused);
        assert_eq!(handle.shard_for("a").await, store.shard_for("a"));

        assert_eq!(handle.split(0).await.unwrap_err(), store.split(0).unwrap_err());
        assert_eq!(handle.merge([1, 3]).await.unwrap_err(), store.merge([1, 3]).unwrap_err());
        handle.cancel(&handle.start_merge(Merge::of([2, 3]).max_rate(1)).await.unwrap()).await.unwrap();
        handle.cleanup().pause().await.unwrap();
        handle.split(Split::of(3).strategy(Strategy::Link)).await.unwrap();
        assert_eq!(kind(handle.cleanup().wait().await), ErrorKind::Cancelled);
        assert_eq!(handle.cleanup().progress().await, store.cleanup().progress());
        handle.cleanup().resume().await.unwrap();
        handle.cleanup().wait().await.unwrap();
        handle.reshard(2).await.unwrap();
        same(&handle.verify().await.unwrap().shards, &store.verify().unwrap().shards);
        assert_eq!(shard_ids(store).len(), 2);

        let policy =
            Policy { split_bytes: Some(1 << 40), merge_bytes: Some(0), shards_max: 9, ..Policy::default() };
        handle.set_policy(policy).await.unwrap();
        assert_eq!([handle.policy().await.unwrap(), store.policy().unwrap()], [policy; 2]);
        assert_eq!(handle.pinned("index").await, store.pinned("index"));
        assert_eq!([handle.unpin("index").await, handle.unpin("index").await], [Ok(true), Ok(false)]);
    });
}

#[tokio::test]
async fn a_feed_of_a_restored_store_gives_cursors_of_that_store() {
    let dir = temp_dir();
    let original = open(dir.path().join("original"));
    let start = original.cursor().unwrap();
    original.backup(dir.path().join("copy")).unwrap();
    let copy = AsyncStore::new(open(dir.path().join("copy")));
    copy.put("k", "v").await.unwrap();
    let mut feed = copy.feed(&start);
    feed.try_next().await.unwrap();
    assert_eq!(feed.cursor(), copy.cursor().await.unwrap());
}

#[test]
fn a_cursor_moves_past_splits_that_had_no_events() {
    on_both(async |handle, store| {
        let mut feed = handle.feed(&store.cursor().unwrap()).until_caught_up();
        store.split(0).unwrap();
        store.merge([1, 2]).unwrap();
        assert_eq!((feed.try_next().await.unwrap(), feed.cursor()), (None, store.cursor().unwrap()));
    });
}

#[test]
fn concurrent_calls_each_get_their_own_answer() {
    on_both(async |handle, store| {
        let tasks = (0..1500).map(|number| {
            let (handle, key) = (handle.clone(), crate::support::key(number));
            tokio::spawn(async move {
                let version = handle.put(&key, &key).await.unwrap();
                assert_eq!(kind(handle.put_if(&key, "never", Condition::Absent).await), ErrorKind::Conflict);
                let record = handle.get_record(&key).await.unwrap().unwrap();
                assert_eq!((record.version, record.value), (version, key.into_bytes()));
            })
        });
        futures_util::future::try_join_all(tasks).await.unwrap();
        assert_eq!(store.verify().unwrap().digest.records, 1500);
    });
}
