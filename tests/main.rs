//! Scenarios through the public API and the real binaries. They share one binary, which links once.

// Release builds have no failpoints, so part of `support` goes unused there.
#![cfg_attr(not(debug_assertions), allow(dead_code, unused_imports))]

mod api;
#[cfg(all(debug_assertions, feature = "cluster"))]
mod asynchronous;
mod backup;
#[cfg(all(debug_assertions, feature = "cli"))]
mod cluster;
#[cfg(feature = "cli")]
mod command;
#[cfg(debug_assertions)]
mod cutover;
#[cfg(debug_assertions)]
mod data;
#[cfg(debug_assertions)]
mod faults;
mod feed;
#[cfg(all(debug_assertions, feature = "cli"))]
mod formats;
#[cfg(debug_assertions)]
mod reshape;
#[cfg(all(debug_assertions, feature = "cluster"))]
mod serving;
mod support;
