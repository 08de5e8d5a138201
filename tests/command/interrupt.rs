use rustix::process::{Pid, Signal, kill_process};

use super::{Ran, Shell};
use crate::support::eventually;

#[test]
fn ctrl_c_leaves_a_job_to_resume_or_cancel() {
    for (ending, shards) in [("resume", 2), ("cancel", 1)] {
        let shell = Shell::new();
        shell.load(5000);
        let split = shell.spawn("split 0 --max-rate 1KiB");
        eventually("it copies", || shell.path("store/scratch/job-1").exists());
        kill_process(Pid::from_child(&split), Signal::INT).unwrap();
        Ran::of(split).fails(130, "`resume`");

        shell.ok("put during pause");
        let before = shell.ok("export");
        let job = &shell.json("status --json")[0]["jobs"][0];
        assert!(job["id"] == 1 && job["kind"] == "split" && job["phase"] == "copy", "{job}");
        shell.run("split 0 --at 5").fails(2, "already in job 1");
        shell.ok(ending);
        let status = shell.json("status --json").remove(0);
        assert_eq!(["shards", "jobs"].map(|list| status[list].as_array().unwrap().len()), [shards, 0]);
        assert_eq!(shell.ok("export"), before);
    }
}
