//! Ways in which a split could change the data.

mod changes_during_the_copy;
mod partition_keys;
mod read_error;
mod second_split;
mod settings_survive;
mod stamps_survive;
mod tombstones;
mod verification;
mod written_once;
