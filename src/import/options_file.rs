//! The settings in a RocksDB's OPTIONS file that decide how its data is read.
//!
//! RocksDB's own loader silently replaces a comparator, merge operator or compaction filter that it
//! cannot construct, so their names are read from the text.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use rocksdb::DEFAULT_COLUMN_FAMILY_NAME;

const DB_SECTION: &str = "[DBOptions]";

/// The unescaped values of the latest OPTIONS file, by section heading and option name.
#[derive(Default)]
pub(super) struct OptionsFile(HashMap<(String, String), String>);

impl OptionsFile {
    /// `None` if `directory` has no OPTIONS file.
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let mut latest = None;
        for entry in fs::read_dir(directory)? {
            let name = entry?.file_name();
            let number = name.to_str().and_then(|name| name.strip_prefix("OPTIONS-")?.parse::<u64>().ok());
            latest = latest.max(number.map(|number| (number, name)));
        }
        let Some((_, name)) = latest else { return Ok(None) };
        let (mut values, mut section) = (HashMap::new(), String::new());
        for line in String::from_utf8_lossy(&fs::read(directory.join(name))?).lines() {
            let line = unescape_line(line.trim());
            if line.starts_with('[') {
                section = line;
            } else if let Some((option, value)) = line.split_once('=') {
                values.insert((section.clone(), option.to_owned()), value.to_owned());
            }
        }
        Ok(Some(Self(values)))
    }

    pub fn wal_dir(&self) -> Option<&Path> {
        self.get_value(DB_SECTION.into(), "wal_dir").map(Path::new)
    }

    /// `TransactionDB` always sets `allow_2pc`.
    pub fn allows_two_phase_commit(&self) -> bool {
        self.get_value(DB_SECTION.into(), "allow_2pc") == Some("true")
    }

    pub fn comparator(&self, family: &str) -> Option<&str> {
        self.get_class_name(family, "comparator")
    }

    pub fn shares_comparator_with_default(&self, family: &str) -> bool {
        self.comparator(family) == self.comparator(DEFAULT_COLUMN_FAMILY_NAME)
    }

    pub fn merge_operator(&self, family: &str) -> Option<&str> {
        self.get_class_name(family, "merge_operator")
    }

    /// The filter takes precedence over the factory, as in RocksDB.
    pub fn compaction_filter(&self, family: &str) -> Option<&str> {
        self.get_class_name(family, "compaction_filter")
            .or_else(|| self.get_class_name(family, "compaction_filter_factory"))
    }

    /// The value is either `Name` or `{id=Name;setting=value;...}`, in any order of the fields.
    fn get_class_name(&self, family: &str, option: &str) -> Option<&str> {
        let value = self.get_value(format!("[CFOptions \"{family}\"]"), option)?;
        let Some(fields) = value.strip_prefix('{') else { return Some(value) };
        let mut depth = 0;
        let is_separator = |character| {
            depth += i32::from(character == '{') - i32::from(character == '}');
            depth < 0 || depth == 0 && character == ';'
        };
        fields.split(is_separator).find_map(|field| field.strip_prefix("id=")).or(Some(value))
    }

    fn get_value(&self, section: String, option: &str) -> Option<&str> {
        let value = self.0.get(&(section, option.to_owned()))?;
        (!value.is_empty() && value != "nullptr").then_some(value)
    }
}

/// RocksDB writes a backslash before `\`, `#` and `:`.
fn unescape_line(line: &str) -> String {
    line.split(r"\\").map(|part| part.replace('\\', "")).collect::<Vec<_>>().join(r"\")
}
