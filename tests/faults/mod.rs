//! Crashes, power cuts, failing disks and damaged files.
//!
//! A feature is covered by the first three once `support::workload` uses it, and it has a failpoint
//! at each durable step.

mod buffered_sync;
mod campaign;
mod checks;
mod corruption;
mod descriptors;
mod failing_calls;
mod full_disk;
mod kill;
mod log_resume;
mod power_cut;
mod read_errors;
mod recovery_cost;
mod unsound_catalog;
mod victim;
mod write_recovery;
