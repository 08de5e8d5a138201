//! openraft's own tests, on a real shard and its log.

use bytes::Bytes;
use openraft::testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite};
use openraft::{EntryPayload, StorageError};
use parking_lot::Mutex;
use shardsplit_split::Site;
use shardsplit_wal::Kind;
use tempfile::TempDir;

use super::hosted::Slot;
use crate::cluster::peer::snapshot;
use crate::cluster::raft::{Entry, Image, Machine, Proposal, Types, log_id};
use crate::shard::Shard;
use crate::{KeyRange, Store, Write};

/// The suite passes a snapshot from one state machine to another with no network between them.
pub fn deliver(site: &Site, shard: &Shard) -> crate::Result<Image> {
    let folder = snapshot::new_folder(site, shard.part())?;
    Site::remove(folder.path())?;
    let cleanup = shard.checkpoint(folder.path())?;
    snapshot::open(site, shard.part(), folder, cleanup)
}

#[derive(Default)]
struct Shards {
    latest: Mutex<Option<Store>>,
}

type Log = crate::cluster::raft::RaftLog;

impl StoreBuilder<Types, Log, Machine, (Store, TempDir)> for Shards {
    async fn build(&self) -> Result<((Store, TempDir), Log, Machine), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let shard = store.core().layout.load().shards[0].clone();
        let log = shard.replica().unwrap().open_log(&shard).unwrap();
        let machine = Machine::new(Slot::new(store.core().clone(), shard).unwrap(), log.clone()).unwrap();
        *self.latest.lock() = Some(store.clone());
        Ok(((store, dir), log, machine))
    }
}

impl ApplicationStoreBuilder<Types, Log, Machine, (Store, TempDir)> for Shards {
    type State = Vec<(Vec<u8>, Vec<u8>)>;

    /// The entries that a store logs for some writes that depend on their order.
    fn entries(&self) -> Vec<Entry> {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        store.write(["a", "b", "c"].map(|key| Write::put(key, "1"))).unwrap();
        store.delete_range(KeyRange::from("a".."c")).unwrap();
        store.put("b", "2").unwrap();
        store.delete("c").unwrap();
        let mut reader = store.core().layout.load().shards[0].origin.log.read_from(0);
        let payloads: Vec<Bytes> =
            std::iter::from_fn(|| Some(reader.next_below(4).unwrap()?.payload)).collect();
        let entry = |(payload, offset)| Entry {
            log_id: log_id(0, offset),
            payload: EntryPayload::Normal(Proposal { kind: Kind::Data, payload }),
        };
        payloads.into_iter().zip(0..).map(entry).collect()
    }

    fn expected_responses(&self) -> Vec<()> {
        vec![(); 4]
    }

    fn expected_state(&self) -> Self::State {
        vec![(b"b".into(), b"2".into())]
    }

    async fn read_state(&self, _: &mut Machine) -> std::io::Result<Self::State> {
        let records = self.latest.lock().as_ref().unwrap().scan(..).map(Result::unwrap);
        Ok(records.map(|record| (record.key, record.value)).collect())
    }
}

#[tokio::test]
async fn the_log_and_the_shard_pass_the_storage_suite() {
    Suite::test_all(Shards::default()).await.unwrap();
}

#[tokio::test]
async fn the_bounds_of_an_apply_change_no_result() {
    ApplicationSuite::test_all(&Shards::default()).await.unwrap();
}
