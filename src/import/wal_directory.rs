//! Finds the directory with the WAL files of a RocksDB.
//!
//! RocksDB opens a database whose WAL is absent or belongs to a later state without an error. The
//! configured `wal_dir` is not enough to find it: a checkpoint or a copy inherits that of the original.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rocksdb::{DB, properties};
use shardsplit_split::At;

use super::{convert_error, refuse_source};
use crate::{Error, Result};

/// The directory from which an import replays the WAL.
pub(super) struct WalDirectory {
    pub path: PathBuf,
    /// Whether its files may be those of another state of the database.
    needs_validation: bool,
}

impl WalDirectory {
    /// `requested` is the user's choice for this import, and `configured` the `wal_dir` option.
    pub fn select(source: &Path, requested: Option<&Path>, configured: Option<&Path>) -> Result<Self> {
        if let Some(path) = requested {
            return Ok(Self { path: path.into(), needs_validation: !is_same_directory(path, source) });
        }
        let has_local_wal = !list_wal_numbers(source)?.is_empty();
        // An open for writing creates LOCK and a WAL file. A checkpoint has no LOCK, and may have no WAL file.
        let was_opened = source.join("LOCK").exists();
        let Some(configured) = configured.filter(|path| !is_same_directory(path, source)) else {
            if was_opened && !has_local_wal {
                return Err(refuse_wal(source, "has no WAL file (*.log)"));
            }
            return Ok(Self { path: source.into(), needs_validation: false });
        };
        let configured_name = configured.display();
        if has_local_wal {
            // Before 6.23, RocksDB recorded the database's own directory as `wal_dir`.
            let is_other_database = configured.join("CURRENT").exists();
            if was_opened && !is_other_database && !list_wal_numbers(configured)?.is_empty() {
                let cause =
                    format!("has WAL files both in its directory and in its wal_dir {configured_name}");
                return Err(refuse_wal(source, &cause));
            }
            return Ok(Self { path: source.into(), needs_validation: was_opened });
        }
        if !was_opened {
            let cause =
                format!("is a checkpoint or backup with no WAL file, and has the wal_dir {configured_name}");
            return Err(refuse_wal(source, &cause));
        }
        if configured.is_relative() {
            return Err(refuse_wal(source, &format!("has the relative wal_dir {configured_name}")));
        }
        if list_wal_numbers(configured)?.is_empty() {
            return Err(refuse_wal(source, &format!("has no WAL file in its wal_dir {configured_name}")));
        }
        Ok(Self { path: configured.into(), needs_validation: true })
    }

    /// Fails unless the directory has the WAL file that follows the last flush of `db`.
    ///
    /// All files of a database take their numbers from one counter. That WAL file is created before
    /// the OPTIONS file of an open and before the SST file of a flush, and a flush with no output
    /// makes it the minimum log to keep. A file with a higher number is from a later state.
    pub fn validate(&self, db: &DB) -> Result<()> {
        if !self.needs_validation {
            return Ok(());
        }
        let source = db.path();
        let property = db.property_int_value(properties::MIN_LOG_NUMBER_TO_KEEP);
        let number_min = property.map_err(|error| convert_error(source, error))?.unwrap_or(0);
        let number_max = list_file_numbers(source, |name| {
            name.strip_suffix(".sst").or(name.strip_prefix("OPTIONS-")).or(name.strip_prefix("MANIFEST-"))
        })?
        .into_iter()
        .fold(number_min, u64::max);
        if list_wal_numbers(&self.path)?.iter().any(|number| (number_min..=number_max).contains(number)) {
            return Ok(());
        }
        let cause = format!(
            "needs a WAL file with a number from {number_min} to {number_max}, and {} has none",
            self.path.display()
        );
        Err(refuse_wal(source, &cause))
    }
}

fn refuse_wal(source: &Path, cause: &str) -> Error {
    let remedy = "pass the directory with its WAL files as --wal-dir (`wal_dir` in the library). \
        The database's own directory is accepted without any, which omits the writes since the last flush";
    refuse_source(source, format_args!("{cause}; {remedy}"))
}

fn is_same_directory(first: &Path, second: &Path) -> bool {
    matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second)
}

fn list_wal_numbers(directory: &Path) -> Result<Vec<u64>> {
    list_file_numbers(directory, |name| name.strip_suffix(".log"))
}

/// The numbers that `extract_digits` finds in the file names. A missing directory has none.
fn list_file_numbers(directory: &Path, extract_digits: fn(&str) -> Option<&str>) -> Result<Vec<u64>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.at(directory)?,
    };
    let mut numbers = Vec::new();
    for entry in entries {
        let name = entry.at(directory)?.file_name();
        if let Some(Ok(number)) = name.to_str().and_then(extract_digits).map(str::parse) {
            numbers.push(number);
        }
    }
    Ok(numbers)
}
