//! `split`: the time until an idle shard's children are clean and durable.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use rocksdb::DB;
use serde_json::{Value, json};
use shardsplit::Store;

use crate::baselines::{self, Children};
use crate::dataset::{Datasets, shard_path};
use crate::reshape::Reshape;
use crate::usage::{Usage, measure};
use crate::{Basics, Common, announce, median};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Method {
    Shardsplit,
    Batch,
    Filter,
    Delete,
    Scan,
    Into,
    Merge,
    /// Until the children serve and are durable.
    Link,
    /// Until they are clean too.
    Cleaned,
}

impl Method {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// `None` for a baseline.
    fn reshape(self) -> Option<Reshape> {
        match self {
            Self::Shardsplit => Some(Reshape::Split),
            Self::Into => Some(Reshape::Into),
            Self::Merge => Some(Reshape::Merge),
            Self::Link | Self::Cleaned => Some(Reshape::Link),
            Self::Batch | Self::Filter | Self::Delete | Self::Scan => None,
        }
    }
}

/// One method on one fresh copy. It has a process to itself, so that its memory is its own.
#[derive(clap::Args)]
pub struct Trial {
    method: Method,
    dir: PathBuf,
    records: u64,
    into: u16,
    contents: u128,
}

impl Trial {
    pub fn run(&self) -> Result<()> {
        let usage = self.method.reshape().map_or_else(|| self.baseline(), |reshape| self.job(reshape))?;
        println!("{}", serde_json::to_string(&usage)?);
        Ok(())
    }

    fn job(&self, reshape: Reshape) -> Result<Usage> {
        let store = Store::open(&self.dir)?;
        let cleans = self.method != Method::Link;
        if !cleans {
            store.cleanup().pause();
        }
        let ((), usage) = measure(|| {
            reshape.run(&store, self.into)?;
            if cleans {
                store.cleanup().wait()?;
            }
            Ok(())
        })?;
        // This also fails if a clean child holds a foreign record.
        ensure!(store.verify()?.digest.contents == self.contents, "the records have changed");
        Ok(usage)
    }

    fn baseline(&self) -> Result<Usage> {
        let Self { method, dir, records, .. } = self;
        let parent = DB::open(&baselines::options()?, shard_path(dir, 0))?;
        let (children, usage) = measure(|| {
            Ok(match method {
                Method::Batch => Some(Children::Families(baselines::batch(&parent, *records, dir)?)),
                Method::Filter => Some(Children::Databases(baselines::filter(&parent, dir)?)),
                Method::Delete => Some(Children::Databases(baselines::delete(&parent, dir)?)),
                _ => {
                    ensure!(baselines::scan(&parent, *records)? == *records, "the scan missed records");
                    None
                }
            })
        })?;
        if let Some(children) = children {
            children.check_against(baselines::fingerprints(&parent, None)?)?;
        }
        Ok(usage)
    }
}

pub fn run(common: &Common) -> Result<()> {
    let work = common.work_dir()?;
    let (datasets, copy) = (Datasets::load(work.path(), common)?, work.path().join("copy"));
    let dataset = &datasets.whole;
    let mut trials: Vec<_> = Method::value_variants().iter().map(|&method| (method, Vec::new())).collect();
    for round in 1..=common.rounds {
        announce(format_args!("round {round} of {}", common.rounds));
        for (method, usages) in &mut trials {
            method.reshape().map_or(dataset, |reshape| datasets.before(reshape)).copy_to(&copy)?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["measure", &method.name()]).arg(&copy);
            command.args(
                [common.records.into(), common.into.into(), dataset.contents]
                    .map(|number: u128| number.to_string()),
            );
            let output = command.stderr(Stdio::inherit()).output()?;
            ensure!(output.status.success(), "{} failed", method.name());
            usages.push(serde_json::from_slice::<Usage>(&output.stdout)?);
        }
    }

    let column = |figure: fn(&Usage) -> f64| -> Value {
        trials.iter().map(|(method, usages)| (method.name(), median(usages.iter().map(figure)))).collect()
    };
    let figures = json!({
        "seconds": column(|usage| usage.seconds),
        "cpu_seconds": column(|usage| usage.cpu_seconds),
        "bytes_written": column(|usage| usage.bytes_written),
        "peak_rss_bytes": column(|usage| usage.peak_rss_bytes),
        "extra_rss_bytes": column(|usage| usage.extra_rss_bytes),
        "table_bytes": dataset.table_bytes,
    });
    if common.json {
        println!("{figures}");
    } else {
        print_table(common, &figures, dataset.table_bytes);
    }
    Ok(())
}

fn print_table(common: &Common, figures: &Value, table_bytes: u64) {
    let Basics { records, value_bytes, rounds, .. } = common.basics;
    println!(
        "{records} records of {value_bytes} bytes, {} of tables; medians of {rounds}\n",
        ByteSize(table_bytes)
    );
    println!("METHOD      SECONDS  VS SHARDSPLIT  CPU SECONDS  WRITTEN/DATA  EXTRA MEMORY");
    let figure = |name: &str, method: &str| figures[name][method].as_f64().unwrap_or(f64::NAN);
    for method in Method::value_variants().iter().map(|method| method.name()) {
        println!(
            "{method:<10}  {:>7.3}  {:>12.2}x  {:>11.2}  {:>11.2}x  {:>12}",
            figure("seconds", &method),
            figure("seconds", &method) / figure("seconds", "shardsplit"),
            figure("cpu_seconds", &method),
            figure("bytes_written", &method) / table_bytes as f64,
            ByteSize(figure("extra_rss_bytes", &method) as u64).to_string(),
        );
    }
}
