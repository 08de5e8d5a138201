//! Backups and restores.

mod epochs;
mod independence;
mod online;
mod refusals;
