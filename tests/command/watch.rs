use super::Shell;

#[test]
fn a_watch_resumes_from_any_event_across_a_split() {
    let shell = Shell::new();
    shell.feed("import -", r#"{"key": "a", "value": "1"}"#).ok();
    for line in ["put a 2", "delete-range x y", "split 0", "delete a"] {
        shell.ok(line);
    }
    let events = shell.json("watch --from start --values --no-follow");
    let types: Vec<_> = events.iter().map(|event| event["type"].clone()).collect();
    assert_eq!(types, ["created", "modified", "range_deleted", "deleted"]);
    assert!(
        events[1]["value"] == "2" && events[2]["end"] == "y" && events[2]["max"] == u32::MAX,
        "{events:?}"
    );
    for (index, event) in events.iter().enumerate() {
        let line = format!("watch --from {} --no-follow", event["cursor"].as_str().unwrap());
        assert_eq!(shell.column(&line, "type"), types[index + 1..]);
    }
    assert_eq!(shell.ok("watch --no-follow"), "");
}
