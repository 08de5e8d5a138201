//! Subscriptions, which resume by offset.

use shardsplit::{Key, Split, Store, Write};
use tonic::{Code, Status};

use crate::support::serving::{Oxia, oxia, reason, serve, text};
use crate::support::{NO_RETENTION, PATIENCE, builder, eventually, left, open, right, temp_dir};

/// A subscription that asserts what Oxia's clients rely on.
pub struct Subscriber {
    batches: tonic::Streaming<oxia::NotificationBatch>,
    /// The offset of the last batch received.
    pub offset: i64,
    /// Whether the first batch reported missed notifications.
    pub has_gap: bool,
}

impl Subscriber {
    /// Subscribes to `shard` after `start_offset`, and receives the batch that confirms it.
    pub async fn open(client: &mut Oxia, shard: i64, start_offset: Option<i64>) -> Result<Self, Status> {
        let mut batches = client.subscribe(shard, start_offset).await?;
        let first = receive_batch(&mut batches).await?;
        assert_eq!((first.shard, first.timestamp, first.notifications.len()), (shard, 0, 0));
        assert!(Some(first.offset) >= start_offset);
        let has_gap = start_offset.is_some_and(|offset| first.offset > offset);
        Ok(Self { batches, offset: first.offset, has_gap })
    }

    /// Like [`Self::open`], for an offset whose successors are all retained.
    pub async fn resume(client: &mut Oxia, shard: i64, start_offset: i64) -> Self {
        let subscriber = Self::open(client, shard, Some(start_offset)).await.unwrap();
        assert!(!subscriber.has_gap, "shard {shard} reported a gap after offset {start_offset}");
        subscriber
    }

    /// The notifications of the next batch, as "TYPE KEY".
    async fn read_batch(&mut self) -> Result<Vec<String>, Status> {
        let batch = receive_batch(&mut self.batches).await?;
        assert!(batch.offset > self.offset, "offset {} follows offset {}", batch.offset, self.offset);
        assert_ne!(batch.timestamp, 0);
        self.offset = batch.offset;
        let format_entry = |entry: &oxia::NotificationEntry| {
            format!("{:?} {}", entry.value.as_ref().unwrap().r#type(), text(entry.key()))
        };
        Ok(batch.notifications.iter().map(format_entry).collect())
    }

    /// The notifications before the creation of `last_key`.
    pub async fn read_until(&mut self, last_key: &str) -> Vec<String> {
        let mut notifications = Vec::new();
        while notifications.last() != Some(&format!("KeyCreated {last_key}")) {
            notifications.extend(self.read_batch().await.unwrap());
        }
        notifications.pop();
        notifications
    }

    /// The notifications before the stream ends because its shard was split.
    async fn read_until_split(&mut self) -> Vec<String> {
        let mut notifications = Vec::new();
        loop {
            match self.read_batch().await {
                Ok(batch) => notifications.extend(batch),
                Err(status) => {
                    assert_eq!(reason(&status), "NODE_IS_NOT_LEADER");
                    return notifications;
                }
            }
        }
    }
}

async fn receive_batch(
    batches: &mut tonic::Streaming<oxia::NotificationBatch>,
) -> Result<oxia::NotificationBatch, Status> {
    Ok(tokio::time::timeout(PATIENCE, batches.message()).await.expect("no batch arrived")?.unwrap())
}

pub async fn get_latest_offset(client: &mut Oxia, shard: i64) -> i64 {
    Subscriber::open(client, shard, None).await.unwrap().offset
}

fn trim_all_logs(store: &Store) {
    store.unpin("test").unwrap();
    eventually("the logs are trimmed", || store.status().unwrap().log_bytes == 0);
    pin_next_writes(store);
}

fn pin_next_writes(store: &Store) {
    store.pin("test", &store.cursor().unwrap(), 1 << 20).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn lagging_subscriber_gets_each_event_from_exactly_one_descendant() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    store.put("seen", "").unwrap();
    let offset = get_latest_offset(&mut client, 0).await;

    let (stray, partition_key, [a, b]) = (left("stray"), right("p"), [left("a"), right("b")]);
    store
        .write([
            Write::put(&b, ""),
            Write::put(&a, ""),
            Write::put(Key::new(&stray).in_partition(&partition_key), ""),
        ])
        .unwrap();
    store.delete_range("x".."y").unwrap();
    store.split(0).unwrap();
    store.put(&a, "again").unwrap();
    store.delete(&b).unwrap();
    store.split(Split::of(1).at(0)).unwrap();
    let [left_end, right_end] = [left("end"), right("end")];
    store.write([Write::put(&left_end, ""), Write::put(&right_end, "")]).unwrap();

    assert_eq!(
        Subscriber::resume(&mut client, 4, offset).await.read_until(&left_end).await,
        [format!("KeyCreated {a}"), format!("KeyModified {a}")]
    );
    assert_eq!(
        Subscriber::resume(&mut client, 2, offset).await.read_until(&right_end).await,
        [format!("KeyCreated {b}"), format!("KeyCreated {stray}"), format!("KeyDeleted {b}")]
    );
    assert_eq!(
        Subscriber::resume(&mut client, 3, offset).await.read_batch().await.unwrap(),
        ["KeyRangeDeleted x"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn subscription_ends_after_last_event_of_split_shard() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let mut subscriber = Subscriber::open(&mut client, 0, None).await.unwrap();
    store.put("before", "").unwrap();
    store.split(0).unwrap();
    store.put(left("after"), "").unwrap();

    assert_eq!(subscriber.read_until_split().await, ["KeyCreated before"]);
    let mut child = Subscriber::resume(&mut client, 1, subscriber.offset).await;
    assert_eq!(child.read_until(&left("after")).await, [""; 0]);
    let refusal = Subscriber::open(&mut client, 0, None).await.err().unwrap();
    assert_eq!(reason(&refusal), "NODE_IS_NOT_LEADER");

    // A client whose map is two jobs old must be sent to the new map, and not be told of a gap.
    store.merge([1, 2]).unwrap();
    let refusal = Subscriber::open(&mut client, 0, Some(subscriber.offset)).await.err().unwrap();
    assert_eq!(reason(&refusal), "NODE_IS_NOT_LEADER");
}

#[tokio::test(flavor = "multi_thread")]
async fn subscriptions_to_both_parents_continue_through_merge() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let mut live = Subscriber::open(&mut client, 0, None).await.unwrap();
    let offsets = [live.offset, get_latest_offset(&mut client, 1).await];
    let [a, b] = [left("a"), right("b")];
    store.put(&a, "").unwrap();
    (0..3).for_each(|_| _ = store.put(&b, "").unwrap());
    store.merge([0, 1]).unwrap();
    for key in [&a, &b, &left("end"), &right("end")] {
        store.put(key, "").unwrap();
    }

    let expected = [format!("KeyCreated {a}"), format!("KeyModified {a}")];
    assert_eq!(live.read_until(&left("end")).await, expected);
    assert_eq!(Subscriber::resume(&mut client, 0, offsets[0]).await.read_until(&left("end")).await, expected);
    assert_eq!(
        Subscriber::resume(&mut client, 1, offsets[1]).await.read_until(&right("end")).await,
        ["KeyCreated", "KeyModified", "KeyModified", "KeyModified"].map(|kind| format!("{kind} {b}"))
    );

    // One offset cannot name a position in both parents, so the merged shard reports a gap.
    let mut merged = Subscriber::open(&mut client, 2, Some(offsets[0])).await.unwrap();
    assert!(merged.has_gap);
    assert_eq!(
        merged.read_until(&left("end")).await,
        [format!("KeyModified {a}"), format!("KeyModified {b}")]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn first_batch_reports_gap_only_if_events_were_trimmed() {
    let dir = temp_dir();
    let store = builder(&dir).feed_retention(NO_RETENTION).open().unwrap();
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let trimmed_offset = get_latest_offset(&mut client, 0).await;
    (0..3).for_each(|_| _ = store.put("k", "").unwrap());
    let latest_offset = get_latest_offset(&mut client, 0).await;
    store.split(0).unwrap();
    trim_all_logs(&store);
    store.put(left("retained"), "").unwrap();

    for (offset, expects_gap) in [(-1, true), (trimmed_offset, true), (latest_offset, false)] {
        let mut subscriber = Subscriber::open(&mut client, 1, Some(offset)).await.unwrap();
        assert_eq!(subscriber.has_gap, expects_gap, "offset {offset}");
        Subscriber::resume(&mut client, 1, subscriber.offset).await;
        assert_eq!(subscriber.read_until(&left("retained")).await, [""; 0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_part_of_merged_shard_reports_no_gap_after_trim() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).feed_retention(NO_RETENTION).open().unwrap();
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    pin_next_writes(&store);
    let mut idle = Subscriber::open(&mut client, 0, None).await.unwrap();
    store.merge([0, 1]).unwrap();
    store.put(right("other"), "").unwrap();
    let latest_offset = get_latest_offset(&mut client, 2).await;
    while idle.offset < latest_offset {
        assert_eq!(idle.read_batch().await.unwrap(), [""; 0]);
    }
    trim_all_logs(&store);
    Subscriber::resume(&mut client, 0, idle.offset).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn restored_store_reports_gap_for_offsets_of_original() {
    let dir = temp_dir();
    let original = open(dir.path().join("original"));
    original.backup(dir.path().join("backup")).unwrap();
    (0..3).for_each(|_| _ = original.put("lost", "").unwrap());
    let original_server = serve(&original);
    let offset = get_latest_offset(&mut Oxia::of(&original_server).await, 0).await;

    let restored = builder(dir.path().join("restored")).restore(dir.path().join("backup")).unwrap();
    let server = serve(&restored);
    let mut client = Oxia::of(&server).await;
    // First the restored log ends before `offset`, and then after it.
    for last_key in ["first", "second"] {
        let mut subscriber = Subscriber::open(&mut client, 0, Some(offset)).await.unwrap();
        assert!(subscriber.has_gap);
        restored.put(last_key, "").unwrap();
        assert_eq!(subscriber.read_until(last_key).await, [""; 0]);
        (0..5).for_each(|_| _ = restored.put("new", "").unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn offset_that_was_never_sent_is_refused() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    let mut client = Oxia::of(&server).await;
    let latest_offset = get_latest_offset(&mut client, 0).await;
    for offset in [latest_offset + (1 << 20), i64::MAX] {
        let refusal = Subscriber::open(&mut client, 0, Some(offset)).await.err().unwrap();
        assert_eq!(refusal.code(), Code::FailedPrecondition, "offset {offset}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lagging_subscriber_gets_one_batch_per_commit() {
    let dir = temp_dir();
    let store = open(&dir);
    let server = serve(&store);
    for _ in 0..30 {
        store.write((0..1000).map(|number| Write::put(crate::support::key(number), ""))).unwrap();
    }
    let mut subscriber = Subscriber::resume(&mut Oxia::of(&server).await, 0, -1).await;
    for _ in 0..30 {
        assert_eq!(subscriber.read_batch().await.unwrap().len(), 1000);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_commit_resumes_between_pieces() {
    // An atomic batch is one log entry of three pieces. The other has events for both children.
    for partition_key in [Some("p".as_bytes()), None] {
        let dir = temp_dir();
        let store = open(&dir);
        let server = serve(&store);
        let mut client = Oxia::of(&server).await;
        let mut subscriber = Subscriber::open(&mut client, 0, None).await.unwrap();
        let keys: Vec<_> = (0..700).map(|number| format!("{number:010000}")).collect();
        let writes = keys.iter().map(|key| Write::put(Key { key: key.as_bytes(), partition_key }, ""));
        match partition_key {
            Some(_) => drop(store.write_atomic(writes).unwrap()),
            None => drop(store.write(writes).unwrap()),
        }
        let expected: Vec<_> = keys.iter().map(|key| format!("KeyCreated {key}")).collect();

        let first_piece = subscriber.read_batch().await.unwrap();
        assert!(first_piece.len() < keys.len() / 2);
        let (first_offset, mut received) = (subscriber.offset, first_piece.clone());
        while received.len() < keys.len() {
            subscriber = Subscriber::resume(&mut client, 0, subscriber.offset).await;
            received.extend(subscriber.read_batch().await.unwrap());
        }
        assert!(received == expected, "the pieces have {} notifications", received.len());

        store.split(0).unwrap();
        let mut received = first_piece;
        for (shard, last_key) in [(1, left("end")), (2, right("end"))] {
            store.put(&last_key, "").unwrap();
            let mut child = Subscriber::resume(&mut client, shard, first_offset).await;
            received.extend(child.read_until(&last_key).await);
        }
        received.sort();
        assert!(received == expected, "the parent and its children sent {} notifications", received.len());
    }
}
