//! Copying a plain RocksDB into a store.

mod open;
mod options_file;
mod overwrite;
mod wal_directory;

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread;

use rocksdb::{DB, DEFAULT_COLUMN_FAMILY_NAME, Options, ReadOptions};
use shardsplit_split::At;
use shardsplit_storage::inspect::{self, ColumnFamilySummary};

use self::options_file::OptionsFile;
use crate::catalog::Catalog;
use crate::{Error, ErrorKind, Result, Store, Write};

const BATCH_BYTES: usize = 4 << 20;
/// `DBWithTTL` appends the time of the write to each value.
const TTL_TIMESTAMP_BYTES: usize = 4;

/// Options for [`RocksDbSource::open_with`].
#[derive(Clone, Default)]
pub struct RocksDbImportOptions {
    /// The column family to read, if not the default one.
    pub column_family: Option<String>,
    /// Replaces the options in the source's OPTIONS file. It is required for a source with a custom
    /// comparator, a merge operator, `db_paths` or no OPTIONS file.
    pub rocksdb_options: Option<Options>,
    /// The directory with the source's WAL files, if they have moved or their location is ambiguous.
    pub wal_dir: Option<PathBuf>,
    /// Lets [`Store::import_rocksdb`] replace a record that has a different value.
    pub overwrite: bool,
}

/// One column family of a closed RocksDB or a checkpoint, opened read-only for [`Store::import_rocksdb`].
pub struct RocksDbSource {
    db: DB,
    family: String,
    skipped_families: Vec<String>,
    compaction_filter: Option<String>,
    summary: ColumnFamilySummary,
    overwrite: bool,
    /// Keeps RocksDB from opening it for writing meanwhile.
    _lock: Option<File>,
}

impl RocksDbSource {
    /// Like [`Self::open_with`], with only a column family and RocksDB's options.
    pub fn open(path: impl AsRef<Path>, family: Option<&str>, options: Option<&Options>) -> Result<Self> {
        let (column_family, rocksdb_options) = (family.map(String::from), options.cloned());
        Self::open_with(path, &RocksDbImportOptions { column_family, rocksdb_options, ..Default::default() })
    }

    /// Opens the RocksDB at `path` with the options in its OPTIONS file, and changes no file.
    ///
    /// It reads the whole column family once. The source is [refused](ErrorKind::Refused) if it is
    /// open elsewhere, or if its keys and values would differ from what its own program reads.
    pub fn open_with(path: impl AsRef<Path>, options: &RocksDbImportOptions) -> Result<Self> {
        let path = path.as_ref();
        let family = options.column_family.as_deref().unwrap_or(DEFAULT_COLUMN_FAMILY_NAME);
        if Catalog::path(path).exists() || is_shard_directory(path) {
            let remedy = "copy a store with `export` and `import`, or with `backup`";
            return Err(refuse_source(
                path,
                format_args!("is a shardsplit store or one of its shards; {remedy}"),
            ));
        }
        if !path.join("CURRENT").is_file() {
            return Err(refuse_source(path, "is not a RocksDB: it has no CURRENT file"));
        }
        let lock = open::lock_source(path)?;
        let mut families =
            DB::list_cf(&Options::default(), path).map_err(|error| convert_error(path, error))?;
        if !families.iter().any(|name| name == family) {
            return Err(refuse_source(
                path,
                format_args!("has no column family {family:?}; it has {families:?}"),
            ));
        }
        families.retain(|name| name != family);

        let options_file = read_options_file(path, family, options.rocksdb_options.is_some())?;
        let compaction_filter = options_file.compaction_filter(family).map(String::from);
        let db = open::open_database(path, family, &options_file, options)?;
        let summary = inspect::scan_column_family(&db, db.cf_handle(family).expect("the family was opened"));
        let source = Self {
            summary: summary.map_err(|error| convert_error(path, error))?,
            db,
            family: family.into(),
            skipped_families: families,
            compaction_filter,
            overwrite: options.overwrite,
            _lock: lock,
        };
        source.check_summary().map(|()| source)
    }

    fn check_summary(&self) -> Result<()> {
        let cause = if let Some(key) = &self.summary.wide_column_key {
            format!(
                "has wide columns in the key \"{}\", and a record has one value; encode each entity as one value first",
                key.escape_ascii()
            )
        } else if self.summary.value_bytes_min.is_some_and(|bytes| bytes < self.value_suffix_bytes()) {
            "is a TTL database, but has a value with no timestamp".into()
        } else {
            return Ok(());
        };
        Err(refuse_source(self.db.path(), cause))
    }

    /// The database's other column families.
    pub fn skipped_families(&self) -> &[String] {
        &self.skipped_families
    }

    /// The name of the source's compaction filter. The import copies the records that the filter has
    /// not removed yet, as a read of the source returns them, and the store does not run it.
    pub fn compaction_filter(&self) -> Option<&str> {
        self.compaction_filter.as_deref()
    }

    /// Whether the source is a `DBWithTTL`. Its values are imported without their timestamps, and do not expire.
    pub fn has_ttl(&self) -> bool {
        self.compaction_filter().is_some_and(|name| name.starts_with("TtlCompactionFilter"))
    }

    /// The length of the source's longest key.
    pub fn key_bytes_max(&self) -> usize {
        self.summary.key_bytes_max
    }

    /// The length of the source's longest value.
    pub fn value_bytes_max(&self) -> usize {
        self.summary.value_bytes_max.saturating_sub(self.value_suffix_bytes())
    }

    fn value_suffix_bytes(&self) -> usize {
        if self.has_ttl() { TTL_TIMESTAMP_BYTES } else { 0 }
    }

    /// The writes that `map` makes of its keys and values, in batches that suit a bulk write. An
    /// error is the last item. Reading them blocks.
    pub fn batches(
        &self,
        mut map: impl FnMut(&[u8], &[u8]) -> Option<Write>,
    ) -> impl Iterator<Item = Result<Vec<Write>>> {
        let mut options = ReadOptions::default();
        options.set_total_order_seek(true);
        options.fill_cache(false);
        options.set_readahead_size(256 << 10);
        let family = self.db.cf_handle(&self.family).expect("the family was opened");
        let mut records = self.db.raw_iterator_cf_opt(family, options);
        records.seek_to_first();

        let suffix_bytes = self.value_suffix_bytes();
        let mut has_failed = false;
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let next = || {
                let (key, value) = records.item().filter(|_| bytes < BATCH_BYTES)?;
                let value = &value[..value.len() - suffix_bytes];
                let write = map(key, value).inspect(|write| bytes += write.bytes() + 32);
                records.next();
                Some(write)
            };
            let writes = shardsplit_storage::pack(std::iter::from_fn(next).flatten());
            if !writes.is_empty() {
                return Some(Ok(writes));
            }
            let error = records.status().err().filter(|_| !std::mem::replace(&mut has_failed, true))?;
            Some(Err(shardsplit_storage::Error::from_rocksdb(error, self.db.path()).into()))
        })
    }
}

impl Store {
    /// Does the write that `map` makes of each key and value in `source`, if it makes one, and
    /// returns how many it did. After an error some are done; running it again is safe.
    ///
    /// Unless the store is empty or [`RocksDbImportOptions::overwrite`] is set, the import is
    /// [refused](ErrorKind::Refused) before the first batch with an unconditional put that would change
    /// the value of a record.
    pub fn import_rocksdb(
        &self,
        source: &RocksDbSource,
        map: impl FnMut(&[u8], &[u8]) -> Option<Write>,
    ) -> Result<u64> {
        let protects_records =
            !source.overwrite && self.scan(..).without_values().next().transpose()?.is_some();
        let store_batch = |writes: Vec<Write>| {
            if protects_records {
                self.check_no_overwrite(&writes)?;
            }
            self.write(writes)
        };
        let (sender, batches) = crossbeam_channel::bounded::<Result<Vec<Write>>>(0);
        let store_each = |stored: u64, writes: Result<_>| match writes.and_then(store_batch) {
            Ok(outcomes) => Ok(stored + outcomes.len() as u64),
            Err(error) => Err(Error::new(error.kind(), format_args!("{error} (records stored: {stored})"))),
        };
        // One batch is stored while the next is read.
        thread::scope(|scope| {
            let storer =
                thread::Builder::new().spawn_scoped(scope, || batches.into_iter().try_fold(0, store_each));
            let storer = storer.at(self.dir())?;
            let _ = source.batches(map).try_for_each(move |batch| sender.send(batch));
            storer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// Whether `path` is the RocksDB of a shard, wherever it has been copied to.
pub(crate) fn is_shard_directory(path: &Path) -> bool {
    let Ok(Some(options_file)) = OptionsFile::read(path) else { return false };
    let filter_name = options_file.compaction_filter(DEFAULT_COLUMN_FAMILY_NAME);
    filter_name.map(str::as_bytes) == Some(shardsplit_storage::COMPACTION_FILTER_NAME.to_bytes())
}

/// Refuses a source whose OPTIONS file shows that `family` cannot be read correctly.
fn read_options_file(path: &Path, family: &str, has_given_options: bool) -> Result<OptionsFile> {
    let library_remedy = "import it through the library, with its options";
    let options_file = match OptionsFile::read(path).at(path)? {
        Some(options_file) => options_file,
        None if has_given_options => OptionsFile::default(),
        None => {
            let cause = "has no OPTIONS file, which shows where its WAL is and how its values are encoded";
            return Err(refuse_source(path, format_args!("{cause}; restore that file, or {library_remedy}")));
        }
    };
    let cause = match (options_file.comparator(family), options_file.merge_operator(family)) {
        (Some(name), _) if name.ends_with(".u64ts") => {
            format!("has user-defined timestamps (comparator {name}), and a record has only one version")
        }
        // The operands have timestamps, which only `DBWithTTL` hides from a merge operator.
        (_, Some("TtlMergeOperator")) => {
            "is a TTL database with a merge operator; read it with DBWithTTL and use `Store::write`".into()
        }
        // A built-in operator is no exception: a custom one may have the same name.
        (_, Some(name)) if !has_given_options => format!("uses the merge operator {name}; {library_remedy}"),
        _ => return Ok(options_file),
    };
    Err(refuse_source(path, cause))
}

fn refuse_source(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Refused, format_args!("{} {cause}", path.display()))
}

/// Classifies an error of the source by its message, which is all that RocksDB's C API returns.
fn convert_error(path: &Path, error: impl Display) -> Error {
    let message = error.to_string();
    let cause = if message.contains("No such file or directory") {
        "lacks a file; if it uses db_paths or cf_paths, import it through the library, with its options"
    } else if message.contains("Invalid argument:") || message.contains("Not implemented:") {
        "needs options that this import lacks"
    } else if message.contains("Corruption:") {
        return Error::damaged(path, message);
    } else {
        return Error::new(ErrorKind::Io, format_args!("{}: {message}", path.display()));
    };
    refuse_source(path, format_args!("{cause}: {message}"))
}
