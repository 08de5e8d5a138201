//! Removes the shards' tombstone runs, on a thread of its own since a compaction can take seconds.

use crate::Result;
use crate::core::Core;
use crate::shard::Shard;

/// The free space that a flush needs beyond the size of its memtables.
const FLUSH_RESERVE_BYTES: u64 = 16 << 20;

/// One pass over the shards that have had deletes or slow seeks.
pub(crate) fn compact_runs(core: &Core) {
    let shards = core
        .layout
        .load()
        .shards
        .iter()
        .filter(|shard| shard.db.has_tombstone_candidates())
        .cloned()
        .collect::<Vec<_>>();
    for shard in shards {
        if let Err(error) = compact_shard_runs(core, &shard) {
            tracing::warn!(%error, shard = shard.origin.id, "cannot compact tombstones");
        }
    }
}

fn compact_shard_runs(core: &Core, shard: &Shard) -> Result<()> {
    // A flush that fills the disk would stop the shard's writes. The candidates wait for space.
    if core.site.free_bytes()? < shard.db.memtable_bytes()? + FLUSH_RESERVE_BYTES {
        return Ok(());
    }
    let covered_spans = shard.db.cover_tombstone_runs()?;
    if !covered_spans.is_empty() {
        shard.flush()?;
    }
    for span in &covered_spans {
        shard.db.compact_tombstone_run(span, core.site.free_bytes()?)?;
    }
    Ok(())
}
