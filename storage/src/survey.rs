//! Measuring the live records of a database by reading a little of it.
//!
//! The tables are cut into strata of equal size, and the front of each is read. Whatever is found
//! there stands for its whole stratum, so deleted, overwritten and foreign records count for nothing.

use std::sync::Arc;

use rocksdb::properties;

use crate::cursor::{Direction, ReadMode};
use crate::db::Db;
use crate::error::{At, Result};
use crate::key::StoredKey;
use crate::range::Span;
use crate::size::Size;

/// Several blocks, since RocksDB places a key only to the block.
const WINDOW_BYTES: u64 = 64 << 10;
/// Below this, all is read.
const STRATUM_BYTES_MIN: u64 = 2 * WINDOW_BYTES;
/// RocksDB's sequence number and type, which it counts as part of a key.
const KEY_TRAILER_BYTES: usize = 8;

impl Db {
    /// About how many live records it has, and how much they would take in tables of their own.
    ///
    /// It reads at `probes` places, and passes each key to `visit` with the uncompressed bytes that
    /// it stands for. The strata follow the tables, so what is not flushed may be missed.
    pub fn survey(self: &Arc<Self>, probes: u64, mut visit: impl FnMut(StoredKey, f64)) -> Result<Size> {
        let (mut rest, mut records, mut raw_bytes) = (Span::all(), 0.0, 0.0);
        let stratum_bytes = self.table_bytes_in(&rest) / probes;
        while rest.start < rest.end {
            let (stratum, window) = if stratum_bytes < STRATUM_BYTES_MIN {
                (rest.clone(), rest.clone())
            } else {
                let stratum = self.front_of(&rest, stratum_bytes);
                (stratum.clone(), self.front_of(&stratum, WINDOW_BYTES))
            };
            let weight =
                self.table_bytes_in(&stratum).max(1) as f64 / self.table_bytes_in(&window).max(1) as f64;
            let mut cursor = self.cursor(&window, Direction::Forward, ReadMode::Probe);
            while let Some((key, value)) = cursor.entry() {
                let bytes = weight * (key.0.len() + KEY_TRAILER_BYTES + value.len()) as f64;
                visit(key, bytes);
                (records, raw_bytes) = (records + weight, raw_bytes + bytes);
                cursor.advance();
            }
            cursor.status()?;
            rest.start = stratum.end;
        }
        let bytes = (raw_bytes * self.stored_per_raw_byte()?) as u64;
        Ok(Size { records: records.round() as u64, bytes: bytes.min(self.bytes()?) })
    }

    /// What compression, indexes and filters have made of the tables' keys and values.
    fn stored_per_raw_byte(&self) -> Result<f64> {
        let text = self.rocks.property_value(properties::AGGREGATED_TABLE_PROPERTIES).at(self.path())?;
        let figure = |name: &str| {
            let mut fields = text.iter().flat_map(|text| text.split("; "));
            fields.find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0)
        };
        let raw_bytes = figure("raw key size=") + figure("raw value size=");
        // Tables this small are mostly overhead.
        if raw_bytes < WINDOW_BYTES {
            return Ok(1.0);
        }
        Ok(self.property(properties::LIVE_SST_FILES_SIZE)? as f64 / raw_bytes as f64)
    }
}
