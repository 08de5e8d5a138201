//! Sending a folder's files in chunks, and writing them at the other end.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::stream::{self, BoxStream, StreamExt};
use shardsplit_split::{At, Site};
use shardsplit_wal::sync_dir;
use tempfile::TempDir;

use crate::Result;
use crate::async_store::embedded::blocking;
use crate::cluster::wire::peer::Chunk;
use crate::error::invalid;

const CHUNK_BYTES: usize = 512 << 10;

pub type Pieces<T> = BoxStream<'static, Result<T>>;

/// The files of a scratch folder, which goes with it.
pub struct Files {
    /// From the root.
    pub unread: Vec<String>,
    open: Option<(String, File)>,
    root: PathBuf,
    _folder: TempDir,
}

impl Files {
    /// Has `make` create and fill a new folder.
    pub fn made_by<T>(site: &Site, make: impl FnOnce(&Path) -> Result<T>) -> Result<(Self, T)> {
        let scratch = site.scratch();
        let folder = fs::create_dir_all(&scratch)
            .and_then(|()| TempDir::with_prefix_in("sent-", &scratch))
            .at(&scratch)?;
        let root = folder.path().join("files");
        let (made, mut unread, mut folders) = (make(&root)?, Vec::new(), vec![PathBuf::new()]);
        while let Some(inner) = folders.pop() {
            for entry in fs::read_dir(root.join(&inner)).at(&root)? {
                let path = inner.join(entry.at(&root)?.file_name());
                if root.join(&path).is_dir() {
                    folders.push(path)
                } else {
                    unread.push(path.to_string_lossy().into_owned())
                }
            }
        }
        Ok((Self { unread, open: None, root, _folder: folder }, made))
    }

    pub fn chunks(self) -> Pieces<Chunk> {
        let next = |mut files: Self| blocking(move || Ok(files.next_chunk()?.map(|chunk| (chunk, files))));
        stream::try_unfold(self, next).boxed()
    }

    /// Each file's last chunk is short, and may be empty.
    fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let Some((name, file)) = self
            .open
            .take()
            .map(|(name, file)| (name, Some(file)))
            .or_else(|| Some((self.unread.pop()?, None)))
        else {
            return Ok(None);
        };
        let (path, mut data) = (self.root.join(&name), Vec::with_capacity(CHUNK_BYTES));
        let file = file.map_or_else(|| File::open(&path), Ok).at(&path)?;
        let is_full = (&file).take(CHUNK_BYTES as u64).read_to_end(&mut data).at(&path)? == CHUNK_BYTES;
        let modified_at = file.metadata().and_then(|metadata| metadata.modified()).at(&path)?;
        let age_ms = modified_at.elapsed().unwrap_or_default().as_millis() as u64;
        self.open = is_full.then(|| (name.clone(), file));
        Ok(Some(Chunk { file: name, crc: crc32fast::hash(&data), data: data.into(), age_ms }))
    }
}

/// The place of `name` inside `root`.
pub fn confine(root: &Path, name: &str) -> Result<PathBuf> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    (is_inside && !name.is_empty()).then(|| root.join(name)).ok_or_else(|| invalid("a file has a bad name"))
}

/// Returns the file's path once it is whole and durable.
pub fn write_chunk(root: &Path, Chunk { file: name, data, crc, age_ms }: Chunk) -> Result<Option<PathBuf>> {
    let path = confine(root, &name)?;
    if crc32fast::hash(&data) != crc {
        return Err(invalid("a piece of a file was damaged on its way"));
    }
    let folder = path.parent().unwrap_or(root);
    if folder != root {
        crate::open::create_durably(folder)?;
    }
    let mut file = File::options().append(true).create(true).open(&path).at(&path)?;
    file.write_all(&data).at(&path)?;
    if data.len() == CHUNK_BYTES {
        return Ok(None);
    }
    file.set_modified(SystemTime::now() - Duration::from_millis(age_ms)).at(&path)?;
    file.sync_all().and_then(|()| sync_dir(folder)).at(&path)?;
    Ok(Some(path))
}
