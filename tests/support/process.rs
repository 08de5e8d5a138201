//! Running part of a test in a process of its own: this binary, started again for that one test.

use std::process::{Command, Stdio};
use std::{env, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

pub const ERRAND: &str = "SHARDSPLIT_TEST_ERRAND";

/// What this process was started to do, if [`child`] started it.
pub fn errand() -> Option<String> {
    env::var(ERRAND).ok()
}

/// Runs the current test from its top, with an [`errand`].
pub fn child(errand: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ERRAND, errand);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// For a scenario that counts or limits what the whole process has.
pub fn isolated(scenario: impl FnOnce()) {
    if errand().is_some() {
        return scenario();
    }
    let output = child("").output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}\n{err}", output.status);
}

/// Sets a soft limit, or lifts it to the hard one.
pub fn limit(resource: Resource, current: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: current.or(maximum), maximum }).unwrap();
}

/// The number after `name` in a file of `/proc/self`.
pub fn own_figure(file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap()
}

/// A filter that answers these system calls with `EIO`, except on the standard streams.
pub fn failing(calls: &[i64]) -> BpfProgram {
    let not_a_stream = SeccompCondition::new(0, SeccompCmpArgLen::Qword, SeccompCmpOp::Gt, 2).unwrap();
    let rules = calls
        .iter()
        .map(|&call| (call, vec![SeccompRule::new(vec![not_a_stream.clone()]).unwrap()]))
        .collect();
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(libc::EIO as u32), architecture);
    filter.unwrap().try_into().unwrap()
}
