//! `make cluster`, which uses only the command.

use std::process::{Command, Stdio};

use crate::command::Ran;

#[test]
fn the_tour_splits_under_load_and_survives_its_leader() {
    let mut tour = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster.sh"));
    let tour =
        tour.args([env!("CARGO_BIN_EXE_shardsplit"), "5000"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let printed = Ran::of(tour.spawn().unwrap()).ok();
    for expected in
        ["Split shard 0 into 1 and 2", "SHARD  LEADER  REPLICAS", "Nodes whose replicas agree: 1, 2, 3"]
    {
        assert!(printed.contains(expected), "{printed}");
    }
}
