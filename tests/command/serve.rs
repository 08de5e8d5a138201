//! `serve`, and the commands with `--server`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use super::{Ran, Shell};
use crate::support::eventually;

/// A `serve` process. It is killed if the test does not stop it.
pub struct Served {
    child: Option<Child>,
    pub address: String,
}

impl Served {
    pub fn start(mut command: Command) -> Self {
        let (mut child, mut line) =
            (command.args(["--listen", "127.0.0.1:0"]).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        match line.split_whitespace().last() {
            Some(address) => Self { child: Some(child), address: address.into() },
            None => panic!("{:?}", Ran::of(child)),
        }
    }

    pub fn get_process_id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    fn client(&self) -> Shell {
        Shell::on(["--server", &self.address])
    }

    fn stop(mut self) -> Ran {
        let child = self.child.take().unwrap();
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        Ran::of(child)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.child.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

#[test]
fn commands_print_the_same_on_a_server_as_on_a_directory() {
    let (local, host) = (Shell::new(), Shell::new());
    let served = Served::start(host.command(["serve", "--backup-dir", "backups"]));
    let remote = served.client();
    let lines = "{\"key\":\"i\",\"value\":\"1\",\"partition_key\":\"p\"}\n{\"key_base64\":\"/w==\",\"value\":\"2\"}\nbad\n";
    for line in [
        "put a 1",
        "put a 2 --if-absent",
        "put a 3 --if-version 1",
        "put b 4 --partition-key p",
        "get a --json",
        "get b",
        "import -",
        "scan --reverse --limit 3",
        "scan --partition-key p",
        "delete zz",
        "delete-range b a",
        "delete-range a b",
        "split 7",
        "split 0 --into 3 --verify",
        "export --shard 2",
        "merge 1 3",
        "merge 1 2",
        "split 3 --strategy link",
        "reshard 2",
        "config --max-shards 9 --json",
        "config --split-size 1",
        "pause",
        "resume",
        "cancel",
        "unpin x",
        "export",
        "verify --json",
    ] {
        let [local, remote] = [&local, &remote].map(|shell| {
            let Ran { status, out, err } = shell.feed(line, lines);
            // What follows are times, and sizes on disk.
            let is_timed =
                line.starts_with("split") || line.starts_with("merge") || line.starts_with("reshard");
            (status, if is_timed { out.split(" in ").next().unwrap().into() } else { out }, err)
        });
        assert_eq!(remote, local, "{line}");
    }
    let changes = "watch --from start --no-follow";
    assert_eq!(remote.column(changes, "type"), local.column(changes, "type"));
    remote.ok("backup monday");
    remote.run("backup ../outside").fails(2, "backup folder");
    remote.run("init").fails(2, "--dir");
    let copy = Shell::on(["--dir", host.path("backups/monday").to_str().unwrap()]);
    assert_eq!(copy.ok("export"), local.ok("export"));
}

#[test]
fn a_running_job_is_paused_and_resumed_from_another_command() {
    let host = Shell::new();
    host.load(20_000);
    let served = Served::start(host.command(["serve"]));
    let remote = served.client();
    let split = remote.spawn("split 0 --max-rate 1KiB");
    eventually("the job runs", || remote.json("status --json")[0]["jobs"][0]["phase"] == "copy");
    assert!(remote.ok("pause").starts_with("Paused job 1"));
    Ran::of(split).fails(2, "job 1 is paused");
    assert!(remote.ok("resume").starts_with("Split shard 0 into 1 and 2"));

    let mut watch = remote.spawn("watch --from start");
    remote.ok("put last 1");
    let mut events = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(events.any(|line| line.unwrap().contains(r#""key":"last""#)));
    watch.kill().and_then(|()| watch.wait()).unwrap();

    remote.feed("import -", "{\"key\":\"k\",\"value\":\"\",\"partition_key\":\"hot\"}\n".repeat(2000)).ok();
    assert!(remote.ok("status").contains("\"hot\""));
    assert!(remote.json("status --json")[0]["shards"][0]["rates"]["writes"].is_number());
}

#[test]
fn a_locked_directory_names_its_server_until_that_has_gone() {
    let host = Shell::new();
    let served = Served::start(host.command(["serve"]));
    served.client().ok("put k v");
    host.run("get k").fails(3, &format!("--server {}", served.address));
    drop(served);
    let store = shardsplit::Store::open(host.path("store")).unwrap();
    host.run("get k").fails(3, "open elsewhere");
    assert_eq!(store.get("k").unwrap().unwrap(), b"v");
}

#[test]
fn a_file_sets_it_up_and_sigterm_stops_it_with_no_token_in_its_log() {
    let shell = Shell::on([]);
    // The port is fixed, so the address is this process's own.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let metrics = format!("127.{}.{b}.{c}:9648", a + 1);
    fs::create_dir(shell.path("etc")).unwrap();
    fs::write(shell.path("etc/token"), "\u{feff}sesame\r\n").unwrap();
    let settings = format!(
        "\u{feff}dir = 'data'\r\ntoken-file = 'token'\r\nlisten = 'overridden'\r\nlog = 'debug'\r\ncache-size = '8MiB'\r\nmetrics = '{metrics}'"
    );
    fs::write(shell.path("etc/node.toml"), settings).unwrap();
    let served = Served::start(shell.command(["serve", "--config", "etc/node.toml"]));
    let remote = served.client();
    let with_token = |token, line: &str| {
        Ran::of(remote.command(line.split(' ')).env("SHARDSPLIT_TOKEN", token).spawn().unwrap())
    };
    remote.run("status").fails(2, "needs a token");
    with_token("barley", "status").fails(2, "token is wrong");
    with_token("sesame", "put k v").ok();
    with_token("sesame", "split 0").ok();

    eventually("the metrics are there", || {
        let (mut page, mut socket) = (String::new(), TcpStream::connect(&metrics).unwrap());
        socket
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .and_then(|()| socket.read_to_string(&mut page))
            .unwrap();
        [
            "request_seconds_count{call=\"Write\"} 1\n",
            "write_stall_seconds_count{cause=\"fence\"} 1\n",
            "shards 2\n",
            "shard_bytes{shard=\"2\"}",
            "jobs{phase=\"copy\"} 0\n",
            "tail_lag_bytes 0\n",
            "retained_log_bytes ",
        ]
        .iter()
        .all(|line| page.contains(&format!("shardsplit_{line}")))
    });
    let Ran { status, err, .. } = served.stop();
    assert!(
        status == 0 && err.contains("a job is done") && !err.contains("sesame") && !err.contains("barley"),
        "{err}"
    );
    assert_eq!(shell.ok("--dir etc/data get k"), "v\n");
}

#[test]
fn mistaken_settings_create_nothing() {
    let shell = Shell::new();
    fs::write(shell.path("inline.toml"), "log = 'info'\ntoken = 'sesame'").unwrap();
    fs::write(shell.path("empty"), "\n").unwrap();
    for (flags, cause) in [
        ("--listen 0.0.0.0:0", "needs a TLS certificate and a token"),
        ("--listen 6648", "HOST:PORT"),
        ("--metrics 0.0.0.0:0", "--insecure"),
        ("--config inline.toml", "line 2: unknown field `token`"),
        ("--config missing.toml", "missing.toml"),
        ("--token-file empty", "cannot read a token from empty"),
        ("--tls-cert empty", "both a certificate and its key"),
        ("--max-streams 0", "limit"),
        ("--server 127.0.0.1:1", "--server"),
    ] {
        let ran = shell.run(&format!("serve {flags}"));
        assert!(!ran.err.contains("sesame"));
        ran.fails(2, cause);
    }
    assert!(!shell.path("store").exists());
}

#[test]
fn a_paused_cleanup_shows_in_the_status() {
    let host = Shell::new();
    host.load(20_000);
    let served = Served::start(host.command(["serve"]));
    let remote = served.client();
    remote.ok("split 0 --into 8 --strategy link --no-cleanup --max-rate 1KiB");
    assert!(remote.ok("pause").contains("Paused the cleanup"));
    assert!(remote.ok("status").contains("the cleanup is paused"));
    assert!(remote.ok("resume --max-rate 1GiB").contains("Cleaned up"));
}
