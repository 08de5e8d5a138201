//! Each benchmark runs at a tiny size, and ends with correct data.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::serve::Served;
use super::{Ran, Shell};
use crate::support::temp_dir;

fn bench(line: &str, dir: &std::path::Path) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_splitbench"));
    command.current_dir(dir).args(line.split(' ')).args(["--records", "2000", "--rounds", "1", "--json"]);
    serde_json::from_str(
        &Ran::of(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()).ok(),
    )
    .unwrap()
}

#[test]
fn split_measures_every_method() {
    let figures = bench("split", temp_dir().path());
    for figure in ["seconds", "cpu_seconds", "bytes_written", "peak_rss_bytes"] {
        for method in ["shardsplit", "batch", "filter", "delete", "scan", "into", "merge", "link", "cleaned"]
        {
            assert!(figures[figure][method].is_number(), "{figures}");
        }
    }
}

#[test]
fn live_loses_nothing_and_draws_its_plot() {
    let dir = temp_dir();
    let figures = bench("live --period 0.2 --plot live.svg", dir.path());
    assert!(
        figures["errors"] == 0 && figures["lost"] == 0 && figures["pause_ms"]["median"].is_number(),
        "{figures}"
    );
    assert!(
        ["into", "merge", "link"].iter().all(|job| figures[job]["during"]["p99_ms"].is_number()),
        "{figures}"
    );
    assert!(std::fs::read_to_string(dir.path().join("live.svg")).unwrap().contains("<polyline"));
}

#[test]
fn ops_measures_each_operation_through_each_interface() {
    for options in [
        "--shape tombstones",
        "--shape one-partition --through async --cold",
        "--shape sequential --through grpc",
    ] {
        let figures = bench(&format!("ops --shards 3 --period 0.1 {options}"), temp_dir().path());
        let is_measured = |name: &&str| figures["ratio"][name].as_f64().is_some_and(|ratio| ratio > 0.0);
        assert!(["put", "get", "long_scan", "import"].iter().all(is_measured), "{figures}");
    }
}

#[test]
fn gain_measures_every_layout() {
    let figures = bench("gain --period 0.1", temp_dir().path());
    assert!(
        ["whole", "split", "link", "into"]
            .iter()
            .all(|layout| figures["per_second"]["gets"][layout].is_number()),
        "{figures}"
    );
}

#[test]
fn policy_loses_nothing() {
    let figures = bench("policy --period 0.1 --split-size 1MiB", temp_dir().path());
    assert_eq!(figures["emptied"]["shards"], 1, "{figures}");
}

#[test]
fn wire_measures_each_server_and_its_split() {
    let hosts = [Shell::new(), Shell::new()];
    let [one, other] = hosts.each_ref().map(|host| Served::start(host.command(["serve"])));
    let line = format!("wire --server {} --server {} --seconds 0.1 --callers 3", one.address, other.address);
    let figures = bench(&line, temp_dir().path());
    for workload in ["insert", "a", "b", "c"] {
        assert!(
            figures["ratio"][workload].is_number() && figures["servers"][1][workload]["p99_ms"].is_number()
        );
    }
    assert!(figures["servers"][0]["split"]["pause_ms"].is_number(), "{figures}");
}
