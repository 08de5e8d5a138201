//! The process that a fault strikes. It works on a store, and reports each acknowledgement.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{panic, process, thread};

use fastrand::Rng;
use rustix::process::{Resource, Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use shardsplit::{Builder, Durability, Failpoint, Result, Store, Tuning};

use crate::support::model::{Answer, Did, contents};
use crate::support::steering::Jobs;
use crate::support::workload::Lane;
use crate::support::{PATIENCE, builder, eventually, process as own, tiny, volume};

pub const LANES: usize = 3;
/// How long the work goes on after a fault that the process survives.
const AFTERMATH: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Kill,
    PowerCut,
    FullDisk,
    FailingWrites,
    FailingSyncs,
    FailingRenamesAndRemovals,
    NoDescriptors,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Moment {
    /// The `hit`th time at `Failpoint::ALL[point]`, or at any failpoint.
    At {
        point: Option<usize>,
        hit: u32,
    },
    After(Duration),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// It holds `store` and `backups`.
    pub root: PathBuf,
    pub seed: u64,
    pub buffered: bool,
    /// It only opens the store and ends its jobs, and may get that done before the moment comes.
    pub only_recovers: bool,
    pub jobs: Jobs,
    pub fault: Fault,
    pub moment: Moment,
}

struct Victim {
    plan: Plan,
    store: OnceLock<Store>,
    striking: AtomicBool,
    struck: AtomicBool,
    stop: AtomicBool,
    answers: AtomicU32,
    hits: AtomicU32,
}

/// Never returns in a process that a campaign has started.
pub fn serve_if_called() {
    let Some(errand) = own::errand() else { return };
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::abort();
    }));
    thread::spawn(|| {
        thread::sleep(PATIENCE);
        panic!("the moment never came, or the store hangs");
    });
    let [striking, struck, stop] = Default::default();
    let victim = Arc::new(Victim {
        plan: serde_json::from_str(&errand).unwrap(),
        store: OnceLock::new(),
        striking,
        struck,
        stop,
        answers: 0.into(),
        hits: 0.into(),
    });
    victim.tolerate(victim.work());
    // SAFETY: it takes no pointer. Unlike `exit`, it runs no destructor under RocksDB's threads.
    unsafe { libc::_exit(0) }
}

fn report(what: std::fmt::Arguments) {
    io::stdout().write_all(format!("\n@{what}\n").as_bytes()).unwrap();
}

impl Victim {
    fn work(self: &Arc<Self>) -> Result<()> {
        if self.plan.only_recovers {
            self.start_timer();
        }
        let durability = if self.plan.buffered { Durability::Buffered } else { Durability::Sync };
        let store = self.builder("store".into()).durability(durability).open()?;
        if self.plan.only_recovers {
            store.jobs().iter().try_for_each(|job| job.wait().map(drop))?;
            return store.close();
        }
        self.store.get_or_init(|| store.clone());
        self.report_shards();
        thread::scope(|scope| {
            for lane in 0..LANES {
                let store = &store;
                scope.spawn(move || self.tolerate(self.write(store, lane)));
            }
            eventually("a lane has begun", || self.answers.load(SeqCst) > 0 || self.striking.load(SeqCst));
            self.start_timer();
            scope.spawn(|| self.steer(&store));
            while !self.struck.load(SeqCst) {
                thread::sleep(Duration::from_millis(5));
            }
            thread::sleep(AFTERMATH);
            self.stop.store(true, SeqCst);
        });
        store.close()
    }

    fn start_timer(self: &Arc<Self>) {
        if let (Moment::After(delay), own) = (self.plan.moment, self.clone()) {
            thread::spawn(move || {
                thread::sleep(delay);
                own.strike();
            });
        }
    }

    /// It ends at its first error, so that only one operation is ever in doubt.
    fn write(&self, store: &Store, number: usize) -> Result<()> {
        let lane = Lane::new(self.plan.seed, number);
        let mut model = lane.share_of(&contents(store)?);
        for op in lane.take_while(|_| !self.stop.load(SeqCst)) {
            let doomed =
                self.struck.load(SeqCst) && self.plan.fault == Fault::FailingSyncs && !self.plan.buffered;
            let answer = op.run(store)?;
            assert!(
                !(doomed && matches!(&answer, Answer::Wrote(did) if did.contains(&Did::Store))),
                "acknowledged without a sync"
            );
            assert_eq!(answer, op.apply(&mut model), "{op:?}");
            report(format_args!("lane {number}"));
            self.answers.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn steer(self: &Arc<Self>, store: &Store) {
        let (mut rng, mut backups) = (Rng::with_seed(self.plan.seed), 0u64..);
        let is_in_a_backup =
            |point| matches!(Failpoint::ALL[point], Failpoint::ShardBackedUp | Failpoint::BackupFilled);
        let awaits_backups =
            matches!(self.plan.moment, Moment::At { point: Some(point), .. } if is_in_a_backup(point));
        while !self.stop.load(SeqCst) {
            if rng.u8(..8) == 0 || awaits_backups {
                self.tolerate(self.back_up(store, 2 * backups.next().unwrap(), rng.bool()));
            }
            self.tolerate(self.plan.jobs.steer(store, &mut rng));
            thread::sleep(Duration::from_millis(rng.u64(..20)));
        }
    }

    /// Makes copy `number`, and from that, if it `restores`, the next.
    fn back_up(self: &Arc<Self>, store: &Store, number: u64, restores: bool) -> Result<()> {
        let path = self.plan.root.join(format!("backups/{number}"));
        report(format_args!("copying {number}"));
        // Only the last two pairs are checked, and a long wait for the moment must not fill the volume.
        for old in [6, 5].into_iter().filter_map(|age| number.checked_sub(age)) {
            let _ = std::fs::remove_dir_all(path.with_file_name(old.to_string()));
        }
        store.backup(&path)?;
        report(format_args!("copied {number}"));
        if restores {
            self.builder(format!("backups/{}", number + 1)).restore(path)?.close()?;
            report(format_args!("copied {}", number + 1));
        }
        Ok(())
    }

    fn builder(self: &Arc<Self>, name: String) -> Builder {
        let own = self.clone();
        // Some jobs give way, as large ones do.
        let tuning =
            if self.plan.seed.is_multiple_of(3) { Tuning { brief_job_bytes: 0, ..tiny() } } else { tiny() };
        builder(self.plan.root.join(name)).tuning(tuning).failpoints(move |point| own.reach(point))
    }

    /// Reports where each shard ends that takes writes, or is about to.
    fn report_shards(&self) {
        let Some(store) = self.store.get() else { return };
        let children: Vec<_> = store.jobs().iter().flat_map(|job| job.children().to_vec()).collect();
        for shard in store.shards().into_iter().flatten().chain(children) {
            report(format_args!("end {}", shard.hashes.max));
        }
    }

    fn reach(&self, reached: Failpoint) -> io::Result<()> {
        if reached == Failpoint::Drained {
            self.report_shards();
        }
        if let Moment::At { point, hit } = self.plan.moment
            && point.is_none_or(|point| Failpoint::ALL[point] == reached)
            && self.hits.fetch_add(1, SeqCst) + 1 == hit
        {
            self.strike();
        }
        Ok(())
    }

    fn tolerate(&self, outcome: Result<()>) {
        assert!(outcome.is_ok() || self.striking.load(SeqCst), "it failed before any fault: {outcome:?}");
    }

    fn strike(&self) {
        self.striking.store(true, SeqCst);
        report(format_args!("struck"));
        match self.plan.fault {
            Fault::Kill => {}
            Fault::PowerCut => volume::cut_power(&self.plan.root),
            Fault::FullDisk => volume::fill(&self.plan.root),
            Fault::FailingWrites => fail_calls(&[libc::SYS_write, libc::SYS_pwrite64, libc::SYS_fallocate]),
            Fault::FailingSyncs => fail_calls(&[libc::SYS_fsync, libc::SYS_fdatasync]),
            Fault::FailingRenamesAndRemovals => fail_calls(RENAMES_AND_REMOVALS),
            Fault::NoDescriptors => own::limit(Resource::Nofile, Some(3)),
        }
        if matches!(self.plan.fault, Fault::Kill | Fault::PowerCut) {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        self.struck.store(true, SeqCst);
    }
}

#[cfg(target_arch = "x86_64")]
const RENAMES_AND_REMOVALS: &[i64] =
    &[libc::SYS_rename, libc::SYS_renameat, libc::SYS_unlink, libc::SYS_unlinkat];
#[cfg(not(target_arch = "x86_64"))]
const RENAMES_AND_REMOVALS: &[i64] = &[libc::SYS_renameat, libc::SYS_renameat2, libc::SYS_unlinkat];

/// From now on the kernel answers these system calls of this process with `EIO`, RocksDB's too.
fn fail_calls(calls: &[i64]) {
    seccompiler::apply_filter_all_threads(&own::failing(calls)).unwrap();
}
