//! Opens a plain RocksDB read-only, with the options that it was written with.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rocksdb::{Cache, ColumnFamilyDescriptor, DB, DBRecoveryMode, DEFAULT_COLUMN_FAMILY_NAME, Env, Options};
use shardsplit_split::At;
use shardsplit_storage::inspect;

use super::options_file::OptionsFile;
use super::wal_directory::WalDirectory;
use super::{RocksDbImportOptions, convert_error, refuse_source};
use crate::Result;

/// The import reads each block once, so the cache only holds indexes and filters.
const BLOCK_CACHE_BYTES: usize = 32 << 20;
/// RocksDB's default keeps every SST file open.
const OPEN_FILES_MAX: i32 = 256;

/// Keeps RocksDB from opening `path` for writing while the returned file is open.
pub(super) fn lock_source(path: &Path) -> Result<Option<File>> {
    let file = match File::open(path.join("LOCK")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file.at(path)?,
    };
    match share_lock(file).at(path)? {
        None => Err(refuse_source(path, "is open elsewhere; close it, or import a checkpoint of it")),
        locked_file => Ok(locked_file),
    }
}

/// Opens the column family `family` with its whole WAL replayed.
pub(super) fn open_database(
    path: &Path,
    family: &str,
    options_file: &OptionsFile,
    request: &RocksDbImportOptions,
) -> Result<DB> {
    let (mut options, descriptors) =
        load_options(path, family, options_file, request.rocksdb_options.as_ref())?;
    let given_wal_dir = request.rocksdb_options.as_ref().and_then(inspect::get_wal_dir);
    // Unlike the one in the OPTIONS file, a caller's relative path is relative to this process.
    let given_wal_dir = given_wal_dir.map(std::path::absolute).transpose().at(path)?;
    let configured_wal_dir = given_wal_dir.as_deref().or(options_file.wal_dir());
    let wal_directory = WalDirectory::select(path, request.wal_dir.as_deref(), configured_wal_dir)?;
    options.set_wal_dir(&wal_directory.path);
    options.set_max_open_files(OPEN_FILES_MAX);
    options.set_use_direct_reads(false);
    // Any other setting lets recovery silently skip a WAL record or a missing file.
    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
    options.set_paranoid_checks(true);
    // Without it, a read-only open crashes on a MANIFEST that tracks WAL files.
    options.set_track_and_verify_wals_in_manifest(true);
    let is_transactional = options_file.allows_two_phase_commit();
    let overrides = format!("best_efforts_recovery=false;allow_2pc={is_transactional}");
    // The copy does not own the caller's `Env` or caches. The descriptors keep them alive with the database.
    let options = options.get_options_from_string(overrides).map_err(|error| convert_error(path, error))?;

    let open_read_only = |options: &Options| {
        DB::open_cf_descriptors_read_only(options, path, descriptors, false)
            .map_err(|error| convert_error(path, error))
    };
    // SAFETY: `open_read_only` opens one database read-only, and does not keep its argument.
    let (db, transactions) = unsafe { inspect::observe_transactions(&options, open_read_only) }?;
    let remedy = "open it as a TransactionDB, commit or roll back each prepared transaction, and flush it";
    if is_transactional && transactions.has_overlapping_sequences {
        let cause = "has a WAL of the write policy WRITE_PREPARED or WRITE_UNPREPARED";
        return Err(refuse_source(path, format_args!("{cause}; {remedy}")));
    }
    let db = db?;
    wal_directory.validate(&db)?;
    if let Some(name) = transactions.prepared_names.first() {
        let name = name.escape_ascii();
        return Err(refuse_source(path, format_args!("has the prepared transaction \"{name}\"; {remedy}")));
    }
    Ok(db)
}

/// The database's options, and those of `family` and of the default family, which every open needs.
fn load_options(
    path: &Path,
    family: &str,
    options_file: &OptionsFile,
    given_options: Option<&Options>,
) -> Result<(Options, Vec<ColumnFamilyDescriptor>)> {
    let load_file = || -> Result<_> {
        let cache = Cache::new_lru_cache(BLOCK_CACHE_BYTES);
        let loaded = Env::new().and_then(|env| Options::load_latest(path, env, true, cache));
        let (options, mut descriptors) = loaded.map_err(|error| {
            let remedy = "import it through the library, with its options";
            refuse_source(path, format_args!("has an OPTIONS file that cannot be loaded ({error}); {remedy}"))
        })?;
        descriptors.retain(|descriptor| [family, DEFAULT_COLUMN_FAMILY_NAME].contains(&descriptor.name()));
        if !descriptors.iter().any(|descriptor| descriptor.name() == family) {
            return Err(refuse_source(path, format_args!("has no {family:?} in its OPTIONS file")));
        }
        Ok((options, descriptors))
    };
    let Some(options) = given_options else { return load_file() };
    let create_descriptor = |name| ColumnFamilyDescriptor::new(name, options.clone());
    let mut descriptors = vec![create_descriptor(family)];
    if !options_file.shares_comparator_with_default(family) {
        descriptors.extend(load_file()?.1.into_iter().filter(|descriptor| descriptor.name() != family));
    } else if family != DEFAULT_COLUMN_FAMILY_NAME {
        descriptors.push(create_descriptor(DEFAULT_COLUMN_FAMILY_NAME));
    }
    Ok((options.clone(), descriptors))
}

/// Takes a shared lock on RocksDB's `LOCK` file, unless RocksDB holds its exclusive one.
fn share_lock(file: File) -> io::Result<Option<File>> {
    let fcntl = |command| {
        // SAFETY: `flock` is plain integers, for which zero is valid, and means the whole file.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = libc::F_RDLCK as _;
        // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
        let failed = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1;
        if failed { Err(io::Error::last_os_error()) } else { Ok(lock) }
    };
    // Unlike a plain record lock, this kind also meets the locks of our own process.
    match fcntl(libc::F_OFD_SETLK) {
        Ok(_) => Ok(Some(file)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            // Closing any descriptor of the file would release the lock that this process holds on it.
            if fcntl(libc::F_OFD_GETLK)?.l_pid as u32 == std::process::id() {
                std::mem::forget(file);
            }
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
