//! `live`: what callers feel while their shard splits.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rocksdb::DB;
use serde_json::{Value, json};
use shardsplit::{Store, Timeline};

use crate::dataset::{self, Dataset, Datasets};
use crate::load::{Load, Sample, Samples, Stream, Trace, warm_period};
use crate::reshape::Reshape;
use crate::{Basics, Common, announce, baselines, median, plot};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The jobs to measure, in turn; the first is the one that is drawn
    #[arg(long, value_delimiter = ',', default_value = "split,into,merge,link")]
    jobs: Vec<Reshape>,
    /// Threads that write, with every write synced
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=64))]
    writers: u64,
    /// Threads that read
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=64))]
    readers: u64,
    /// The seconds of each control period, and for how long the children are watched
    #[arg(long, default_value = "5", value_parser = crate::seconds)]
    period: Duration,
    /// Draw the round with the median pause
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

/// What every run starts from.
struct Setup {
    datasets: Datasets,
    copy: PathBuf,
    into: u16,
}

/// A control period and then a job, under one load.
pub struct Run {
    pub trace: Trace,
    pub control: Range<Instant>,
    /// From the request until a period after the children are clean.
    pub during: Range<Instant>,
    pub timeline: Timeline,
    cleaned: Instant,
    lost: u64,
}

impl Run {
    fn new(setup: &Setup, job: Reshape, load: &Load, control: Duration, after: Duration) -> Result<Self> {
        let dir = &setup.copy;
        setup.datasets.before(job).copy_to(dir)?;
        let store = Store::open(dir)?;
        let ((control, during, timeline, cleaned), trace) = load.during(&store, || {
            let control = warm_period(control);
            let timeline = job.run(&store, setup.into)?.timeline;
            store.cleanup().wait()?;
            let cleaned = Instant::now();
            thread::sleep(after);
            Ok((control.clone(), control.end..Instant::now(), timeline, cleaned))
        })?;
        store.close()?;
        let store = Store::open(dir)?;
        let lost = trace.lost_in(&store)? + load.records.abs_diff(store.verify()?.digest.records);
        Ok(Self { trace, control, during, timeline, cleaned, lost })
    }

    /// The largest latency of any write that was outstanding between the start of the last drain,
    /// with any throttling before it, and the children's first acknowledgement.
    pub fn pause_ms(&self) -> f64 {
        let (writes, Timeline { slowed, released, .. }) = (&self.trace.writes.0, self.timeline);
        let first_answer = writes.iter().map(|write| write.done).filter(|&done| done >= released).min();
        let outstanding =
            |write: &&Sample| write.done >= slowed && write.due <= first_answer.unwrap_or(released);
        writes.iter().filter(outstanding).map(Sample::latency_ms).fold(0.0, f64::max)
    }

    fn splitting(&self) -> Range<Instant> {
        self.during.start..self.cleaned
    }

    fn figures(&self) -> Value {
        let latencies = |samples: &Samples, period| {
            let own = samples.latencies(period);
            json!({"p50_ms": own.quantile_ms(0.5), "p99_ms": own.quantile_ms(0.99), "max_ms": own.quantile_ms(1.0)})
        };
        let (Trace { writes, reads, .. }, splitting) = (&self.trace, self.splitting());
        json!({
            "control": latencies(writes, &self.control), "control_reads": latencies(reads, &self.control),
            "during": latencies(writes, &self.during), "during_reads": latencies(reads, &self.during),
            "splitting": latencies(writes, &splitting), "splitting_reads": latencies(reads, &splitting),
            "writes_per_second": writes.per_second(&self.control), "reads_per_second": reads.per_second(&self.control),
            "pause_ms": self.pause_ms(),
            "held_ms": (self.timeline.released - self.timeline.held).as_secs_f64() * 1e3,
            "split_seconds": (splitting.end - splitting.start).as_secs_f64(),
        })
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (common, work) = (&args.common, args.common.work_dir()?);
    let setup = Setup {
        datasets: Datasets::load(work.path(), common)?,
        copy: work.path().join("copy"),
        into: common.into,
    };
    let (dataset, copy) = (&setup.datasets.whole, &setup.copy);
    let flat_out = Load {
        writes: Stream { threads: args.writers, per_second: None },
        reads: Stream { threads: args.readers, per_second: None },
        records: common.records,
        value_bytes: common.value_bytes as usize,
        seed: common.seed,
    };
    dataset.copy_to(copy)?;
    let writers_alone = Load { reads: Stream { threads: 0, per_second: None }, ..flat_out };
    let parent = DB::open(&baselines::options()?, dataset::shard_path(copy, 0))?;
    let staging = baselines::batch(&parent, common.records, work.path())?;
    drop(parent);

    let (mut rounds, mut drawings, mut errors, mut lost) =
        (vec![Vec::new(); args.jobs.len()], Vec::new(), 0, 0);
    for round in 1..=common.rounds {
        announce(format_args!("round {round} of {}", common.rounds));
        for (&job, rounds) in args.jobs.iter().zip(&mut rounds) {
            // Measured each time, since a shared machine's speed drifts.
            let seeded = Load { seed: common.seed.wrapping_add(round), ..flat_out };
            let load = half_of_capacity(setup.datasets.before(job), copy, &seeded, args.period / 4)?;
            let paced = Run::new(&setup, job, &load, args.period, args.period)?;
            let mut figures = paced.figures();
            figures["in_fence_ms"] = in_fence_ms(&staging, &work.path().join("fence"), &load, &paced)?.into();
            let unpaced = Run::new(&setup, job, &writers_alone, args.period / 4, Duration::ZERO)?;
            let rate = |period| unpaced.trace.writes.per_second(period);
            figures["full_speed_share"] = (rate(&unpaced.splitting()) / rate(&unpaced.control)).into();
            errors += paced.trace.errors + unpaced.trace.errors;
            lost += paced.lost + unpaced.lost;
            if args.plot.is_some() && job == args.jobs[0] {
                drawings.push((paced.pause_ms(), plot::draw(&paced, common)?));
            }
            rounds.push(figures);
        }
    }
    if let Some(path) = &args.plot {
        drawings.sort_by(|one, other| one.0.total_cmp(&other.0));
        fs::write(path, &drawings[drawings.len() / 2].1)?;
    }

    let summaries: Vec<_> = rounds.iter().map(|rounds| summarize(rounds)).collect();
    if common.json {
        let mut figures = summaries[0].clone();
        args.jobs.iter().zip(summaries).skip(1).for_each(|(job, own)| figures[job.name()] = own);
        (figures["errors"], figures["lost"]) = (errors.into(), lost.into());
        println!("{figures}");
    } else {
        args.jobs.iter().zip(&summaries).for_each(|(job, figures)| print_table(common, *job, figures));
        println!("{errors} errors, {lost} lost");
    }
    ensure!(errors + lost == 0, "{errors} requests failed, and {lost} records were lost");
    Ok(())
}

/// Half of the reads and writes that `flat_out` gets through.
fn half_of_capacity(dataset: &Dataset, dir: &Path, flat_out: &Load, length: Duration) -> Result<Load> {
    dataset.copy_to(dir)?;
    let (period, trace) = flat_out.during(&Store::open(dir)?, || Ok(warm_period(length)))?;
    let half = |stream, samples: &Samples| Stream {
        per_second: Some((samples.per_second(&period) / 2.0).max(10.0)),
        ..stream
    };
    Ok(Load {
        writes: half(flat_out.writes, &trace.writes),
        reads: half(flat_out.reads, &trace.reads),
        ..*flat_out
    })
}

/// The baseline's memtables get as many writes as arrived during the split of `run`. Unlike the
/// store, it then has the machine to itself.
fn in_fence_ms(staging: &DB, dir: &Path, load: &Load, run: &Run) -> Result<f64> {
    let (mut rng, splitting) = (SmallRng::seed_from_u64(load.seed), run.splitting());
    let writes = run.trace.writes.0.iter().filter(|write| splitting.contains(&write.due)).zip(0..).map(
        |(_, number)| {
            let mut value = vec![0; load.value_bytes];
            dataset::fill_value(&mut value, &mut rng);
            (dataset::key(number), value)
        },
    );
    baselines::tail_into(staging, writes)?;
    fs::create_dir(dir)?;
    rustix::fs::syncfs(fs::File::open(dir)?)?;
    let started = Instant::now();
    let children = baselines::in_fence(staging, dir)?;
    let elapsed = started.elapsed();
    drop(children);
    fs::remove_dir_all(dir)?;
    Ok(elapsed.as_secs_f64() * 1e3)
}

/// The median of each figure, and the largest of each maximum.
fn summarize(rounds: &[Value]) -> Value {
    let all = |pointer: String| rounds.iter().filter_map(move |round| round.pointer(&pointer)?.as_f64());
    let largest = |pointer| all(pointer).fold(0.0, f64::max);
    let mut figures =
        json!({"pause_ms": {"median": median(all("/pause_ms".into())), "max": largest("/pause_ms".into())}});
    for name in [
        "in_fence_ms",
        "held_ms",
        "split_seconds",
        "full_speed_share",
        "writes_per_second",
        "reads_per_second",
    ] {
        figures[name] = median(all(format!("/{name}"))).into();
    }
    for (name, _) in PERIODS {
        let typical = |quantile| median(all(format!("/{name}/{quantile}")));
        figures[name] = json!({"p50_ms": typical("p50_ms"), "p99_ms": typical("p99_ms"), "max_ms": largest(format!("/{name}/max_ms"))});
    }
    figures
}

const PERIODS: [(&str, &str); 6] = [
    ("control", "writes, control"),
    ("during", "writes, job and after"),
    ("splitting", "writes, job alone"),
    ("control_reads", "reads, control"),
    ("during_reads", "reads, job and after"),
    ("splitting_reads", "reads, job alone"),
];

fn print_table(Basics { records, value_bytes, rounds, .. }: &Basics, job: Reshape, figures: &Value) {
    let at = |pointer: &str| figures.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN);
    let (writes, reads) = (at("/writes_per_second"), at("/reads_per_second"));
    println!(
        "{}: {records} records of {value_bytes} bytes, {writes:.0} writes and {reads:.0} reads a second; medians of {rounds}\n",
        job.name()
    );
    println!("LATENCY IN MS                P50      P99    WORST");
    for (name, label) in PERIODS {
        let [p50, p99, max] = ["p50_ms", "p99_ms", "max_ms"].map(|figure| at(&format!("/{name}/{figure}")));
        println!("{label:<23}  {p50:>7.3}  {p99:>7.3}  {max:>7.3}");
    }
    let (pause, in_fence) = (at("/pause_ms/median"), at("/in_fence_ms"));
    println!(
        "\nPause       {pause:.3} ms, at worst {:.3}; the fence itself took {:.3}",
        at("/pause_ms/max"),
        at("/held_ms")
    );
    println!("in_fence    {in_fence:.3} ms, {:.0}x the pause", in_fence / pause);
    println!("Job time    {:.3} s", at("/split_seconds"));
    println!("Writers at full speed keep {:.0}% of their throughput\n", at("/full_speed_share") * 100.0);
}
