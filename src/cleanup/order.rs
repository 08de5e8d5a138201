//! Which table a cleanup rewrites next. There is no I/O here.
//!
//! It goes down the levels, as a full compaction would, so that no overwritten record or tombstone
//! is left. All shards go in step, by level and then by key, because a shared file frees its space
//! only when the last sibling lets go of it.
//!
//! Where there is no room to take a table down, it is rewritten in place, which needs only its size.

use std::collections::HashMap;

use shardsplit_split::space_needed;
use shardsplit_storage::{Levels, Rewrite, Table};

use crate::catalog::CleanupRecord;

/// How far down the levels of one shard the cleanup is. A restart begins again at the top, where
/// little is left.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    level: u64,
    /// Tables that came to `level` after the sweep did are left to RocksDB, or it would never end.
    tables_below: u64,
}

/// What one shard has left to rewrite.
pub(super) struct Backlog {
    pub record: CleanupRecord,
    pub levels: Levels,
    pub sweep: Sweep,
    /// It is not to be touched for now, but it still holds its files.
    pub waits: bool,
}

impl Backlog {
    pub fn new(record: CleanupRecord, levels: Levels, sweep: Option<Sweep>, waits: bool) -> Self {
        let reaching = |level| Sweep { level, tables_below: levels.next_number() };
        let mut sweep = sweep.unwrap_or(reaching(0));
        while sweep.level < levels.last_level() && !levels.tables.iter().any(|table| sweep.takes(table)) {
            sweep = reaching(sweep.level + 1);
        }
        Self { record, levels, sweep, waits }
    }

    pub fn due(&self) -> impl Iterator<Item = &Table> {
        self.levels.tables.iter().filter(|table| self.ways(table).next().is_some())
    }

    /// Whether it has only the sweep left, which frees space and need not be done.
    pub fn is_rewritten(&self) -> bool {
        !self.levels.tables.iter().any(|table| self.record.lists(table))
    }

    /// By this shard, and by the siblings that must follow before a shared file is freed.
    fn bytes_written(&self, table: &Table, how: Rewrite, holders: impl Fn(&Table) -> u64) -> u64 {
        let (levels, sharers) = (&self.levels, u64::from(self.record.sharers));
        let written = |table: &Table| {
            if !self.record.lists(table) {
                return table.bytes;
            }
            // Above the last level, each foreign record leaves a tombstone.
            let is_upper = how == Rewrite::InPlace && table.level < levels.last_level();
            let tombstones = if is_upper { table.tombstone_bytes() * (sharers - 1) } else { 0 };
            (table.bytes + tombstones) * holders(table).min(sharers) / sharers
        };
        match how {
            Rewrite::Down => levels.replaced_with(table).into_iter().map(written).sum(),
            Rewrite::InPlace => levels.run_of(table).iter().map(written).sum(),
        }
    }

    /// The better first.
    fn ways(&self, table: &Table) -> impl Iterator<Item = Rewrite> + use<> {
        let down = self.sweep.level < self.levels.last_level() && self.sweep.takes(table);
        down.then_some(Rewrite::Down).into_iter().chain(self.record.lists(table).then_some(Rewrite::InPlace))
    }
}

impl Sweep {
    /// Makes it take what has just been rewritten in place, too.
    pub fn include(&mut self, levels: &Levels) {
        self.tables_below = levels.next_number();
    }

    fn takes(self, table: &Table) -> bool {
        table.level == self.level && table.number < self.tables_below
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Next<'a> {
    /// With the index of its backlog.
    Rewrite(usize, &'a Table, Rewrite),
    /// Nothing fits. This much free space would do.
    Needs(u64),
    /// Nothing is due but of shards that wait, or those hold too much for the others to go on.
    Nothing,
}

/// The first rewrite in the order that fits in `free_bytes`.
pub(super) fn next(backlogs: &[Backlog], free_bytes: u64) -> Next<'_> {
    let mut holders: HashMap<_, u64> = HashMap::new();
    for table in backlogs.iter().flat_map(|backlog| &backlog.levels.tables) {
        *holders.entry((table.number, table.bytes)).or_default() += 1;
    }
    let holders = |table: &Table| holders[&(table.number, table.bytes)];
    let due = backlogs
        .iter()
        .enumerate()
        .flat_map(|(index, backlog)| backlog.due().map(move |table| (index, table)));
    let (waiting, mut due): (Vec<_>, Vec<_>) = due.partition(|(index, _)| backlogs[*index].waits);

    // A rewrite may also replace files further down, which the siblings come to only later. Once
    // those take much of the room, they go first.
    let siblings = |own: &Backlog| {
        backlogs.iter().filter(|other| other.record.tables == own.record.tables).count() as u64
    };
    let siblings: Vec<_> = backlogs.iter().map(siblings).collect();
    let lingers = |&(index, table): &(usize, &Table)| {
        backlogs[index].record.lists(table) && holders(table) < siblings[index]
    };
    let crowd = |due: &[(usize, &Table)]| {
        due.iter().filter(|due| lingers(due)).map(|(_, table)| table.bytes).sum::<u64>() > free_bytes / 8
    };
    if due.is_empty() || crowd(&waiting) {
        return Next::Nothing;
    }
    let is_tight = crowd(&due);
    due.sort_by_key(|due| (!(is_tight && lingers(due)), due.1.level, &due.1.first));

    let mut least = u64::MAX;
    for (index, table) in due {
        for how in backlogs[index].ways(table) {
            let needed = space_needed(backlogs[index].bytes_written(table, how, holders), 0);
            if needed <= free_bytes {
                return Next::Rewrite(index, table, how);
            }
            least = least.min(needed);
        }
    }
    Next::Needs(least)
}

#[cfg(test)]
mod tests {
    use shardsplit_split::Inheritance;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Of 64 MiB, with keys of one byte.
    fn table(number: u64, level: u64, keys: [u8; 2]) -> Table {
        Table { number, level, bytes: 64 * MIB, entries: 0, first: vec![keys[0]], last: vec![keys[1]] }
    }

    fn child(sharers: u32, tables: &[Table]) -> Backlog {
        let record = CleanupRecord {
            tables: Inheritance { tables_below: 10, bytes: 0 },
            sharers,
            bytes_per_second_max: None,
        };
        Backlog::new(record, Levels { tables: tables.to_vec(), base_level: 5 }, None, false)
    }

    #[test]
    fn a_table_goes_down_where_that_fits_and_else_stays_in_place() {
        let tables = [table(1, 5, [0, 9]), table(2, 6, [0, 4]), table(3, 6, [5, 9])];
        let siblings = [child(2, &tables), child(2, &tables)];
        assert_eq!(next(&siblings, 300 * MIB), Next::Rewrite(0, &tables[0], Rewrite::Down));
        assert_eq!(next(&siblings, 100 * MIB), Next::Rewrite(0, &tables[0], Rewrite::InPlace));
        assert_eq!(next(&siblings, 50 * MIB), Next::Needs(space_needed(64 * MIB, 0)));
    }

    #[test]
    fn room_is_kept_for_tombstones_and_for_tables_that_touch() {
        let small_records = [Table { entries: 4_000_000, ..table(1, 5, [0, 9]) }, table(2, 6, [0, 9])];
        let siblings = [(); 4].map(|()| child(4, &small_records));
        assert_eq!(next(&siblings, 110 * MIB), Next::Rewrite(0, &small_records[1], Rewrite::InPlace));
        let touching = [(); 2].map(|()| child(2, &[table(1, 6, [0, 4]), table(2, 6, [4, 9])]));
        assert_eq!(next(&touching, 110 * MIB), Next::Needs(space_needed(128 * MIB, 0)));
    }

    #[test]
    fn no_shard_runs_far_ahead_of_a_sibling_that_waits() {
        let tables = [table(1, 6, [0, 4]), table(2, 6, [5, 9])];
        let siblings = [Backlog { waits: true, ..child(2, &tables) }, child(2, &tables[1..])];
        assert_eq!(next(&siblings, 1000 * MIB), Next::Rewrite(1, &tables[1], Rewrite::InPlace));
        assert_eq!(next(&siblings, 200 * MIB), Next::Nothing);
    }
}
