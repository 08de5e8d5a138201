use serde_json::json;

use super::Shell;

#[test]
fn splits_change_the_status_and_not_the_export() {
    let shell = Shell::new();
    shell.load(900);
    let before = shell.ok("export");
    assert!(shell.ok("split 0 --dry-run").contains("Nothing was changed"));
    assert!(shell.ok("split 0 --verify").contains("into 1 and 2"));
    shell.ok("split 2 --at 0xbfffffff --strategy copy --max-rate 50MiB");
    assert_eq!(shell.ok("export"), before);

    let status = shell.json("status --json").remove(0);
    let shards = status["shards"].as_array().unwrap();
    let layout: Vec<_> =
        shards.iter().map(|shard| json!([shard["id"], shard["min"], shard["max"]])).collect();
    assert_eq!(
        layout,
        [
            json!([1, 0, 0x7fff_ffff]),
            json!([3, 0x8000_0000u32, 0xbfff_ffffu32]),
            json!([4, 0xc000_0000u32, u32::MAX])
        ]
    );
    for shard in shards {
        assert_eq!(shard["keys"], shell.json(&format!("export --shard {}", shard["id"])).len());
    }
    assert_eq!(status["jobs"], json!([]));
    assert!(["resume", "cancel"].iter().all(|line| shell.ok(line).contains("no unfinished jobs")));
    assert_eq!(crate::support::numbered(shell.path("store/shards")), [1, 3, 4]);
}

#[test]
fn the_demo_verifies_its_own_split() {
    let out = Shell::new().ok("demo --records 2000");
    assert!(out.contains("none lost") && out.contains("Write pause"), "{out}");
}
