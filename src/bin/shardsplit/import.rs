//! `import`: one thread reads while another stores.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write as _};
use std::os::fd::AsFd;
use std::{mem, thread};

use crossbeam_channel::Sender;
use indicatif::ProgressBar;
use shardsplit::{AsyncStore, RocksDbSource, Write};

use crate::failure::{Failure, Result};
use crate::input_format::{InputFormat, detect_format};
use crate::lines::Format;
use crate::report::{count, progress_bar};
use crate::{Out, args, import_rocksdb, jobs, json};

/// Room for the longest string that `export` prints, and for both keys.
const LINE_BYTES_MAX: usize = json::STRING_BYTES_MAX + (1 << 20);
const BATCH_BYTES: usize = 3 << 20;

/// It is opened before the store is, so that a wrong path creates nothing.
pub enum Source {
    Lines { input: File, bytes: Option<u64> },
    RocksDb(RocksDbSource),
}

impl Source {
    pub fn open(args: &args::Import) -> Result<Self> {
        if let Some(path) = &args.rocksdb {
            return Ok(Self::RocksDb(import_rocksdb::open_source(path, args)?));
        }
        let Some(path) = args.file.as_ref().filter(|path| path.as_os_str() != "-") else {
            let input = io::stdin().as_fd().try_clone_to_owned().map_err(Failure::fault)?;
            return Ok(Self::Lines { input: input.into(), bytes: None });
        };
        let unreadable = |cause| Failure::usage(format_args!("cannot read {}: {cause}", path.display()));
        let file = File::open(path).map_err(|error| unreadable(error.to_string()))?;
        let metadata = file.metadata().map_err(|error| unreadable(error.to_string()))?;
        if metadata.is_dir() {
            return Err(unreadable("it is a directory; for a RocksDB, pass --rocksdb".into()));
        }
        Ok(Self::Lines { input: file, bytes: metadata.is_file().then_some(metadata.len()) })
    }

    pub async fn import(self, store: &AsyncStore, args: &args::Import, out: &mut Out) -> Result {
        let stored = match self {
            Self::Lines { input, bytes } => import_lines(store, input, progress_bar(bytes), args).await?,
            Self::RocksDb(source) => import_rocksdb::import_source(store, source, args).await?,
        };
        writeln!(out, "Imported {}.", count(stored, "record"))?;
        jobs::catch_interrupts()?;
        let settled = jobs::settle(store, None, out).await;
        settled.or_else(|failure| failure.adding(". Every record was imported").note_if_refused())
    }
}

async fn import_lines(store: &AsyncStore, input: File, bar: ProgressBar, args: &args::Import) -> Result<u64> {
    let format = match args.key_field.clone() {
        Some(key_field) => Format::Documents { key_field, partition_field: args.partition_field.clone() },
        None => Format::Records,
    };
    store_all(store, bar, move |bar, sender| parse(&input, bar, &format, sender)).await
}

/// Stores the batches that `read` sends from a thread of its own.
pub async fn store_all(
    store: &AsyncStore,
    bar: ProgressBar,
    read: impl FnOnce(&ProgressBar, &Sender<Vec<Write>>) -> Result + Send + 'static,
) -> Result<u64> {
    let ((sender, batches), own_bar) = (crossbeam_channel::bounded(1), bar.clone());
    let reader = thread::Builder::new().spawn(move || read(&own_bar, &sender)).map_err(Failure::fault)?;
    let mut stored = 0;
    let store_each = async {
        for batch in batches {
            stored += store.write_when_free(batch).await?.len() as u64;
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    let outcome = store_each.await;
    bar.finish_and_clear();
    let so_far = format!(". Stored {} before that; it is safe to import again", count(stored, "record"));
    outcome.map(|()| stored).map_err(|failure| failure.adding(so_far))
}

/// Sends every write before the first bad line.
fn parse(file: &File, bar: &ProgressBar, format: &Format, sender: &Sender<Vec<Write>>) -> Result {
    let mut input = BufReader::with_capacity(256 << 10, bar.wrap_read(file));
    let (mut batch, mut batch_bytes, mut line) = (Vec::new(), 0, Vec::new());
    let mut has_record = false;
    let mut parse_all = || {
        for number in 1u64.. {
            let bad_line = |cause: &str| Failure::usage(format_args!("line {number}: {cause}"));
            line.clear();
            let read = input.by_ref().take(LINE_BYTES_MAX as u64 + 1).read_until(b'\n', &mut line);
            let line_bytes =
                read.map_err(|error| Failure::fault(format_args!("cannot read line {number}: {error}")))?;
            let parsed = match line_bytes {
                0 => break,
                1..=LINE_BYTES_MAX => format.parse(&line),
                _ => Err("it is longer than 129 MiB, and a value takes at most 64 MiB".into()),
            };
            match parsed {
                Ok(None) => {}
                Ok(Some(write)) => {
                    has_record = true;
                    batch_bytes += write.bytes() + 32;
                    batch.push(write);
                }
                Err(cause) if has_record => return Err(bad_line(&cause)),
                Err(cause) => {
                    // Only what is buffered: a further read could block on a pipe.
                    line.extend_from_slice(input.buffer());
                    return Err(detect_format(&line).map_or_else(|| bad_line(&cause), refuse_format));
                }
            }

            // What a slow pipe has delivered is stored without waiting for a full batch.
            let starved = || !input.buffer().contains(&b'\n') && rustix::io::ioctl_fionread(file) == Ok(0);
            if batch_bytes >= BATCH_BYTES || starved() {
                batch_bytes = 0;
                if sender.send(mem::take(&mut batch)).is_err() {
                    break;
                }
            }
        }
        Ok(())
    };
    let outcome = parse_all();
    let _ = sender.send(batch);
    outcome
}

fn refuse_format(InputFormat { name, conversion }: InputFormat) -> Failure {
    Failure::usage(format_args!(
        "the input is {name}, but `import` reads JSON Lines in UTF-8; pipe `{conversion}` into `import -`"
    ))
}
