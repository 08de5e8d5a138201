//! `import --rocksdb`. Every refusal comes before the first write.

use std::path::Path;

use crossbeam_channel::Sender;
use futures_util::TryStreamExt;
use indicatif::ProgressBar;
use shardsplit::{
    AsyncStore, KEY_BYTES_MAX, Key, RocksDbImportOptions, RocksDbSource, VALUE_BYTES_MAX, Write,
};

use crate::args;
use crate::failure::{Failure, Result, note};
use crate::import::store_all;
use crate::report::progress_bar;

/// Opens the RocksDB at `path`, and refuses it if a record would exceed the store's limits.
pub fn open_source(path: &Path, args: &args::Import) -> Result<RocksDbSource> {
    let (column_family, wal_dir) = (args.column_family.clone(), args.wal_dir.clone());
    let options = RocksDbImportOptions { column_family, wal_dir, ..Default::default() };
    let source = RocksDbSource::open_with(path, &options)?;
    let key_bytes = source.key_bytes_max() + args.key_prefix.as_ref().map_or(0, |prefix| prefix.len());
    let cause = if key_bytes > KEY_BYTES_MAX {
        format!("a key of {key_bytes} bytes, counting any --key-prefix, and the limit is 64 KiB")
    } else if source.value_bytes_max() > VALUE_BYTES_MAX {
        format!("a value of {} bytes, and the limit is 64 MiB", source.value_bytes_max())
    } else {
        return Ok(source);
    };
    Err(Failure::usage(format_args!("{} has {cause}", path.display())))
}

/// Returns the number of records stored.
pub async fn import_source(store: &AsyncStore, source: RocksDbSource, args: &args::Import) -> Result<u64> {
    let prefix = args.key_prefix.clone().unwrap_or_default().into_encoded_bytes();
    let mut create_put = create_mapper(prefix, args.partition_prefix_bytes);
    if !args.overwrite && store.scan(..).without_values().limit(1).try_next().await?.is_some() {
        for batch in source.batches(&mut create_put) {
            let check = store.check_no_overwrite(&batch?).await;
            check.map_err(|error| Failure::from(error).adding(". No record was stored"))?;
        }
    }
    let notes = collect_notes(&source);
    let (open, closed) = crossbeam_channel::bounded::<()>(0);
    let read = move |bar: &ProgressBar, sender: &Sender<Vec<Write>>| {
        // Locals are dropped from the last to the first.
        let (_open, source) = (open, source);
        for batch in source.batches(create_put) {
            let batch = batch?;
            bar.inc(batch.iter().map(|write| write.bytes() as u64).sum());
            if sender.send(batch).is_err() {
                break;
            }
        }
        Ok(())
    };
    let stored = store_all(store, progress_bar(None), read).await;
    // After an error too: RocksDB must not be in use while the process exits.
    let _ = closed.recv();
    for message in notes {
        note(message);
    }
    stored
}

fn create_mapper(
    prefix: Vec<u8>,
    partition_bytes: Option<usize>,
) -> impl FnMut(&[u8], &[u8]) -> Option<Write> {
    let (prefix_bytes, mut prefixed_key) = (prefix.len(), prefix);
    move |key, value| {
        prefixed_key.truncate(prefix_bytes);
        prefixed_key.extend_from_slice(key);
        let partition_key = partition_bytes.map(|bytes| &key[..bytes.min(key.len())]);
        Some(Write::put(Key { key: &prefixed_key, partition_key }, value))
    }
}

/// The parts of the source that the store does not take over.
fn collect_notes(source: &RocksDbSource) -> Vec<String> {
    let mut notes = Vec::new();
    if source.has_ttl() {
        notes.push(
            "The source is a TTL database. The imported records have no timestamp, and do not expire.".into(),
        );
    } else if let Some(name) = source.compaction_filter() {
        notes.push(format!("The store does not run the source's compaction filter {name}."));
    }
    if !source.skipped_families().is_empty() {
        notes.push(format!(
            "Skipped the column families {:?}; import each with --column-family and a --key-prefix of its own.",
            source.skipped_families()
        ));
    }
    notes
}
