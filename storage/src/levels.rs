//! A database's table files by level.

use std::path::PathBuf;

use rocksdb::properties;

use crate::db::Db;
use crate::engine::COMPACTION_BYTES_MAX;
use crate::error::{At, Error, Result};

/// One table file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// Later files have higher numbers. A checkpoint keeps them.
    pub number: u64,
    /// The files of level 0 may overlap; those of a deeper one do not.
    pub level: u64,
    /// Its size.
    pub bytes: u64,
    /// Its records and tombstones.
    pub entries: u64,
    /// Its first stored key.
    pub first: Vec<u8>,
    /// Its last stored key.
    pub last: Vec<u8>,
}

impl Table {
    /// About what a tombstone for each of its entries would take.
    pub fn tombstone_bytes(&self) -> u64 {
        self.entries * (self.first.len() as u64 + 8)
    }

    pub(crate) fn file_name(&self) -> String {
        format!("{:06}.sst", self.number)
    }
}

/// The table files of a database at one instant.
#[derive(Clone, Debug)]
pub struct Levels {
    /// By level, then by first key.
    pub tables: Vec<Table>,
    /// Where level 0 is compacted to.
    pub base_level: u64,
}

impl Levels {
    /// Above the number of every table.
    pub fn next_number(&self) -> u64 {
        self.tables.iter().map(|table| table.number + 1).max().unwrap_or(0)
    }

    /// The deepest level that has a table, or 1 if that is 0: level 0 is never the last.
    pub fn last_level(&self) -> u64 {
        self.tables.last().map_or(0, |table| table.level.max(1))
    }

    /// `table` and the neighbours that RocksDB never compacts without it. A range delete that spans
    /// tables makes each end at the key where the next begins.
    pub fn run_of<'a>(&'a self, table: &'a Table) -> &'a [Table] {
        let touch =
            |one: &Table, next: &Table| one.level > 0 && one.level == next.level && one.last >= next.first;
        let place = self.tables.partition_point(|own| (own.level, &own.first) < (table.level, &table.first));
        let before =
            self.tables[..=place].windows(2).rev().take_while(|pair| touch(&pair[0], &pair[1])).count();
        let after = self.tables[place..].windows(2).take_while(|pair| touch(&pair[0], &pair[1])).count();
        if table.level == 0 {
            std::slice::from_ref(table)
        } else {
            &self.tables[place - before..=place + after]
        }
    }

    /// About the tables that are replaced as `table` goes [down](crate::Rewrite::Down): RocksDB merges it into the next
    /// level, and may carry one file of the result on to the last.
    pub fn replaced_with<'a>(&'a self, table: &'a Table) -> Vec<&'a Table> {
        let (mut replaced, next_level): (Vec<_>, _) = match table.level {
            0 => (self.tables.iter().take_while(|table| table.level == 0).collect(), self.base_level),
            level => (self.run_of(table).iter().collect(), level + 1),
        };
        let (first, last) = replaced.iter().fold((&table.first, &table.last), |(first, last), table| {
            (first.min(&table.first), last.max(&table.last))
        });
        for level in self.tables.chunk_by(|one, next| one.level == next.level) {
            let mut bytes = 0;
            let fits = |below: &&Table| {
                let taken = bytes;
                bytes += below.bytes;
                below.level == next_level || taken < COMPACTION_BYTES_MAX
            };
            let overlaps =
                |below: &&Table| below.level >= next_level && below.first <= *last && below.last >= *first;
            replaced.extend(level.iter().filter(overlaps).take_while(fits));
        }
        replaced
    }

    /// About the most that one compaction writes.
    pub fn largest_compaction_bytes(&self) -> u64 {
        let bytes = |table| self.replaced_with(table).iter().map(|table| table.bytes).sum();
        self.tables.iter().map(bytes).max().unwrap_or(0)
    }
}

impl Db {
    /// Its table files as they are now.
    pub fn levels(&self) -> Result<Levels> {
        let table = |file: rocksdb::LiveFile| {
            let number = file.name.trim_start_matches('/').trim_end_matches(".sst").parse();
            Ok(Table {
                number: number.map_err(|_| Error::damaged(self.path(), "a table has no number"))?,
                level: file.level as u64,
                bytes: file.size as u64,
                entries: file.num_entries,
                first: file.start_key.unwrap_or_default(),
                last: file.end_key.unwrap_or_default(),
            })
        };
        let files = self.rocks.live_files().at(self.path())?;
        let mut tables = files.into_iter().map(table).collect::<Result<Vec<_>>>()?;
        tables.sort_by(|one, other| (one.level, &one.first).cmp(&(other.level, &other.first)));
        Ok(Levels { tables, base_level: self.property(properties::BASE_LEVEL)?.max(1) })
    }

    /// Where `table` is stored.
    pub fn path_of(&self, table: &Table) -> PathBuf {
        self.path().join(table.file_name())
    }
}
