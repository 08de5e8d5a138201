//! The store's operations.

mod atomic_batch;
mod conditions;
mod hot_records;
mod limits;
mod linearizable;
mod metamorphic;
mod model;
mod opening;
mod ordered_reads;
mod rocksdb_import;
mod scan_over_a_split;
mod split_requests;
