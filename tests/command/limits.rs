//! Each limit of an import, at its edge and far past it, under a cap on memory.

use std::io::Write;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::{Ran, Shell};

/// Imports one line of `before`, `bytes` letters and `after`, for as long as the command reads.
fn import(shell: &Shell, before: &str, bytes: usize, after: &str) -> Ran {
    let mut child = shell.spawn("import -");
    prlimit(
        Some(Pid::from_child(&child)),
        Resource::Data,
        Rlimit { current: Some(1536 << 20), maximum: Some(1536 << 20) },
    )
    .unwrap();
    let (mut input, letters) = (child.stdin.take().unwrap(), vec![b'x'; 1 << 20]);
    let middle = (0..bytes).step_by(letters.len()).map(|done| &letters[..letters.len().min(bytes - done)]);
    let _ = [before.as_bytes()]
        .into_iter()
        .chain(middle)
        .chain([after.as_bytes()])
        .try_for_each(|part| input.write_all(part));
    drop(input);
    Ran::of(child)
}

#[test]
fn a_line_is_taken_up_to_each_limit_and_refused_past_it() {
    let shell = Shell::new();
    let fields = [
        (r#"{"value": "", "key": ""#, 64 << 10, "a key takes at most 64 KiB"),
        (r#"{"key": "k", "value": "", "partition_key": ""#, 64 << 10, "a partition key takes at most 64 KiB"),
        (r#"{"key": "k", "value": ""#, 64 << 20, "a value takes at most 64 MiB"),
    ];
    for (before, bytes_max, refusal) in fields {
        import(&shell, before, bytes_max, "\"}").ok();
        import(&shell, before, bytes_max + 1, "\"}").fails(2, refusal);
    }
    import(&shell, fields[2].0, 1 << 40, "\"}").fails(2, "line 1: it is longer than");
    assert_eq!(shell.column("verify --json", "keys"), [3]);
}
