//! The `shardsplit` binary.

mod backup;
mod exit_status;
mod home_directory;
mod import_export;
mod import_formats;
mod interrupt;
mod limits;
mod records;
mod reshaping;
mod resources;
mod rocksdb_sources;
mod serve;
#[cfg(feature = "bench")]
mod splitbench;
mod splitting;
mod watch;

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::{TempDir, temp_dir};

/// A place for one store, and a way to run commands on it.
pub struct Shell {
    dir: TempDir,
    /// The flags that name the store.
    target: Vec<String>,
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Shell {
    pub fn new() -> Self {
        Self::on(["--dir", "store"])
    }

    pub fn on<const N: usize>(target: [&str; N]) -> Self {
        Self { dir: temp_dir(), target: target.map(String::from).into() }
    }

    /// The store is at `store`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardsplit"));
        command.current_dir(self.dir.path()).args(&self.target).args(args);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line.split(' ')).spawn().unwrap()
    }

    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut child = self.spawn(line);
        // It may stop reading at a bad line.
        let _ = child.stdin.take().unwrap().write_all(input.as_ref());
        Ran::of(child)
    }

    pub fn run(&self, line: &str) -> Ran {
        self.feed(line, "")
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).ok()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Vec<Value> {
        self.ok(line).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One field of each line.
    #[track_caller]
    pub fn column(&self, line: &str, field: &str) -> Vec<Value> {
        self.json(line).iter().map(|object| object[field].clone()).collect()
    }

    pub fn load(&self, records: usize) {
        crate::support::load(&shardsplit::Store::open(self.path("store")).unwrap(), records);
    }
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status.code().unwrap_or(-1), out, err }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out
    }

    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) {
        assert!(self.status == status && self.err.contains(cause), "{} {}", self.status, self.err);
    }
}
