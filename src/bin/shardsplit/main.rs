//! The `shardsplit` command: a thin user of the library. Each command is written once, against
//! `AsyncStore`, and so works on a directory and on a server alike.

mod args;
mod config_file;
mod demo;
mod failure;
mod import;
mod import_rocksdb;
mod input_format;
mod jobs;
mod json;
mod lines;
mod paths;
mod placement;
mod records;
mod report;
mod reshape;
mod serve;
mod status;
mod target;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::args::{Args, Command, Target};
use crate::failure::{Failure, Result};
use crate::target::{closing, embed};

/// It serves RocksDB too. It is built without transparent huge pages, which would make each thread's
/// heap and each memtable's arena resident whole.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// For a command on a directory, whose commits on different shards run in parallel.
const BLOCKING_THREADS_MAX: usize = 32;

/// Standard output.
type Out = BufWriter<io::StdoutLock<'static>>;

fn main() -> ExitCode {
    let matches = paths::resolve_path_arguments(Args::command()).get_matches();
    let Args { target, command } = Args::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // Each shard takes a few descriptors, and the soft limit is often only 1,024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let mut out = BufWriter::with_capacity(256 << 10, io::stdout().lock());
    // Commands run on this thread, and may block it. The worker keeps connections alive meanwhile.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(BLOCKING_THREADS_MAX)
        .enable_all()
        .build();
    let outcome =
        runtime.map_err(Failure::fault).and_then(|runtime| runtime.block_on(run(target, command, &mut out)));
    let flushed = out.flush().map_err(Failure::from);
    outcome.and(flushed).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(target: Target, command: Command, out: &mut Out) -> Result {
    if target.server.is_some() && (target.dir.is_some() || matches!(command, Command::Serve(_))) {
        return Err(Failure::usage("--server goes with neither --dir nor `serve`"));
    }
    match command {
        Command::Demo(demo) => demo::run(&demo, out).await,
        Command::Serve(serve) => serve::run(target, *serve, out),
        Command::Completions { shell } => {
            // The generator panics if it cannot write, as to a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "shardsplit", &mut script);
            Ok(out.write_all(&script)?)
        }
        Command::Init(init) => {
            closing(embed(init.apply(target.builder()?).open()?), async |store| {
                report::layout(store, out).await
            })
            .await
        }
        Command::Restore { src } => {
            closing(embed(target.builder()?.restore(src)?), async |store| report::layout(store, out).await)
                .await
        }
        Command::Put(put) => {
            let write = records::checked_put(&put)?;
            target.with_new(async |store| records::write(store, write, out).await).await
        }
        Command::Import(import) => {
            let source = import::Source::open(&import)?;
            target.with_new(async |store| source.import(store, &import, out).await).await
        }
        Command::Get(get) => target.with(async |store| records::get(store, &get, out).await).await,
        Command::Delete(delete) => {
            target.with(async |store| records::write(store, records::deletion(&delete), out).await).await
        }
        Command::DeleteRange { from, to } => {
            target
                .with(async |store| {
                    Ok(store.delete_range(from.as_encoded_bytes()..to.as_encoded_bytes()).await?)
                })
                .await
        }
        Command::Scan(scan) => target.with(async |store| records::scan(store, &scan, out).await).await,
        Command::Export { shard } => {
            target.with(async |store| records::export(store, shard, out).await).await
        }
        Command::Watch(watch) => target.with(async |store| records::watch(store, &watch, out).await).await,
        Command::Unpin { name } => target.with(async |store| records::unpin(store, &name).await).await,
        Command::Status { json } => target.with(async |store| status::run(store, json, out).await).await,
        Command::Split(split) => target.with(async |store| reshape::split(store, &split, out).await).await,
        Command::Merge(merge) => target.with(async |store| reshape::merge(store, &merge, out).await).await,
        Command::Reshard(reshard) => {
            target.with(async |store| reshape::reshard(store, &reshard, out).await).await
        }
        Command::Config(config) => {
            target.with(async |store| reshape::config(store, &config, out).await).await
        }
        Command::Move(request) => {
            target.with(async |store| placement::move_shard(store, &request, out).await).await
        }
        Command::Drain(drain) => target.with(async |store| placement::drain(store, &drain, out).await).await,
        Command::Ring { json } => target.with(async |store| placement::ring(store, json, out).await).await,
        Command::Pause => target.with(async |store| jobs::pause(store, out).await).await,
        Command::Resume { max_rate } => {
            target.with(async |store| jobs::resume(store, max_rate, out).await).await
        }
        Command::Cancel => target.with(async |store| jobs::cancel(store, out).await).await,
        Command::Verify { json } => target.with(async |store| report::verify(store, json, out).await).await,
        Command::Backup { dest } => target.with(async |store| report::backup(store, &dest, out).await).await,
        Command::Compact => target.with(async |store| report::compact(store, out).await).await,
    }
}
