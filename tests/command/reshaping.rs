use serde_json::{Value, json};

use super::Shell;

fn shards(shell: &Shell) -> Vec<Value> {
    shell.json("status --json").remove(0)["shards"].as_array().unwrap().clone()
}

#[test]
fn splits_merges_and_reshards_leave_the_export_as_it_is() {
    let shell = Shell::new();
    shell.load(900);
    let before = shell.ok("export");
    for (line, says, count) in [
        ("split 0 --into 4", "Split shard 0 into 1 to 4", 4),
        ("split 1 --at 10,0x14", "into 5, 6 and 7", 6),
        ("split --balanced 2", "into 8 and 9", 7),
        ("merge 6 5 7 --verify --max-rate 10MiB", "Merged shards 5, 6 and 7 into 10", 5),
        ("reshard 3 --dry-run", "Nothing was changed", 5),
        ("reshard 3", "Resharded shards", 3),
        ("reshard 3", "already has 3 even shards", 3),
    ] {
        let out = shell.ok(line);
        assert!(out.contains(says) && shards(&shell).len() == count, "{line}: {out}");
        assert_eq!(shell.ok("export"), before, "{line}");
    }
    shell.run("merge 11 13").fails(2, "not adjacent");
    shell.run("merge 11").fails(2, "SHARD");
    shell.run("split 11 --at 9,8").fails(2, "each above the one before");
    shell.run("split 11 --at 9 --into 2").fails(2, "cannot be used with");
    shell.run("split 11 --balanced=load").fails(2, "no recent requests");
    shell.run("reshard 0").fails(2, "from 1 to 4,096");
}

#[test]
fn a_link_is_cleaned_up_at_once_or_by_resume() {
    let shell = Shell::new();
    shell.load(900);
    let before = shell.ok("export");
    assert!(shell.ok("split 0 --strategy link --dry-run").contains("The cleanup then needs"));
    shell.ok("split 0 --strategy link --no-cleanup");
    assert!(shards(&shell).iter().all(|shard| shard["cleanup"]["progress"] == 0.0));
    assert!(shell.ok("status").contains("Shard 2: cleanup at 0%"));
    assert!(shell.ok("resume").contains("Cleaned up"));
    assert!(shell.ok("split 1 --strategy link").contains("Cleaned up"));
    assert!(shards(&shell).iter().all(|shard| shard["cleanup"].is_null()));
    assert_eq!(shell.ok("export"), before);
}

#[test]
fn the_policy_is_stored_and_acts_after_an_import() {
    let shell = Shell::new();
    shell.ok("init");
    assert_eq!(shell.json("config --json")[0]["split_size"], Value::Null);
    shell.ok("config --split-size 128KiB --hold 2min --max-shards 20");
    shell.run("config --merge-size 100KiB").fails(2, "at most half");
    shell.run("config --split-size 0").fails(2, "at least 64 KiB");
    shell.run("config --hold soon").fails(2, "--hold");
    let expected = json!({
        "split_size": 131072, "split_rate": null, "merge_size": 32768,
        "hold_seconds": 120.0, "cooldown_seconds": 60.0, "min_shards": 1, "max_shards": 20,
    });
    assert_eq!(shell.json("config --json"), [expected]);

    let mut rng = fastrand::Rng::with_seed(1);
    let mut lines = |partition_key: Option<&str>| -> String {
        let line = |number: u32| {
            let value: String = (0..500).map(|_| rng.alphanumeric()).collect();
            let mut record = json!({"key": number, "value": value});
            partition_key.inspect(|own| record["partition_key"] = json!(own));
            format!("{record}\n")
        };
        (0..1000).map(line).collect()
    };
    shell.feed("import -", lines(None)).ok();
    let sizes: Vec<_> = shards(&shell).iter().map(|shard| shard["bytes"].as_u64().unwrap()).collect();
    assert!(sizes.len() > 3 && sizes.iter().all(|&bytes| bytes <= 131072), "{sizes:?}");
    shell.ok("delete-range 0 a");
    assert!(shell.ok("resume").contains("Merged") && shards(&shell).len() == 1);
    shell.feed("import -", lines(Some("whale\n"))).ok();
    assert!(shell.ok("status").contains(r#"partition key "whale\n" has 100%"#));
}
