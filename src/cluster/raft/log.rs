//! Our log as a group's Raft log.
//!
//! An append only joins a tail in memory, from which replication and the state machine read too. One
//! blocking task at a time writes and syncs whatever has gathered, so the group's own task never
//! waits for the disk, and the leader's sync overlaps its followers'.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use shardsplit_wal::{Anchor, Wal};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::{Entry, LogId, Types, Vote, blocking, decode, end_of, flatten, log_id, term_of, unflatten};
use crate::async_store::embedded::TaskClass;
use crate::cluster::wire::peer;
use crate::{NodeId, Result};

/// About the most that one message to a follower carries, unless one entry is larger.
const READ_BYTES_MAX: usize = 1 << 20;
/// Applied entries stay in the tail up to this, for a follower that is a little behind.
const TAIL_BYTES: usize = 1 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 128;

/// The latest term that a node knows of, and who has won it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Leader {
    pub term: u64,
    pub node: Option<NodeId>,
}

/// Clones share it.
#[derive(Clone)]
pub struct RaftLog(Arc<Shared>);

struct Shared {
    wal: Wal,
    /// Held across each change to the files, and taken before `tail`. It is false once the group has stopped.
    is_open: Mutex<bool>,
    tail: Mutex<Tail>,
    leader: watch::Sender<Leader>,
}

#[derive(Default)]
struct Tail {
    state: peer::LogState,
    last: Option<LogId>,
    /// The last entries. The files have every one before them.
    entries: VecDeque<Entry>,
    bytes: usize,
    /// How many of the last entries no writer has taken.
    unwritten: usize,
    callbacks: Vec<IOFlushed<Types>>,
    has_writer: bool,
}

fn bytes_of(entry: &Entry) -> usize {
    match &entry.payload {
        EntryPayload::Normal(proposal) => proposal.payload.len() + ENTRY_OVERHEAD_BYTES,
        _ => ENTRY_OVERHEAD_BYTES,
    }
}

impl Tail {
    fn load(wal: &Wal, seed: peer::LogState) -> Result<Self> {
        let stored = wal.owner_state();
        let state = if stored.is_empty() { seed } else { decode(&stored[..])? };
        let mut tail = Self { state, ..Self::default() };
        tail.last = tail.floor();
        if wal.end() > end_of(tail.floor()).max(wal.start()) {
            let record = wal.read_from(wal.end() - 1).next_below(wal.end())?;
            tail.last = record.map(|record| log_id(record.term, record.offset));
        }
        Ok(tail)
    }

    fn floor(&self) -> Option<LogId> {
        self.state.floor.map(Into::into)
    }

    fn drop_front(&mut self, is_unneeded: impl Fn(&Entry, usize) -> bool) {
        while self.entries.front().is_some_and(|entry| is_unneeded(entry, self.bytes)) {
            self.bytes -= self.entries.pop_front().as_ref().map_or(0, bytes_of);
        }
    }
}

impl RaftLog {
    /// `seed` is its state if it has stored none.
    pub fn open(wal: Wal, seed: Option<peer::LogState>) -> Result<Self> {
        let tail = Tail::load(&wal, seed.unwrap_or_default())?;
        Ok(Self(Arc::new(Shared {
            wal,
            is_open: true.into(),
            tail: tail.into(),
            leader: Default::default(),
        })))
    }

    /// Undoes [`Self::close`] after a storage error. It makes the files writable, calls `recover`,
    /// and reloads its state from the files. Entries that did not reach them were never acknowledged.
    pub fn reopen(&self, recover: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut is_open = self.0.is_open.lock();
        self.0.wal.resume()?;
        recover()?;
        let seed = self.0.tail.lock().state;
        let reloaded = Tail::load(&self.0.wal, seed)?;
        let mut tail = self.0.tail.lock();
        *tail = Tail { has_writer: tail.has_writer, ..reloaded };
        *is_open = true;
        Ok(())
    }

    /// An upper estimate of the bytes of the entries from `offset` on.
    pub fn count_bytes_from(&self, offset: u64) -> u64 {
        self.0.wal.bytes_from(offset)
    }

    /// Keeps the retention from trimming the entries from `offset` on.
    pub fn anchor_at(&self, offset: u64) -> Anchor {
        let anchor = self.0.wal.anchor();
        anchor.advance(offset);
        anchor
    }

    pub fn vote(&self) -> Option<peer::Vote> {
        self.0.tail.lock().state.vote
    }

    pub fn floor(&self) -> Option<LogId> {
        self.0.tail.lock().floor()
    }

    /// The state for an empty log that is to take its place.
    pub fn state_once_forgotten(&self) -> peer::LogState {
        let tail = self.0.tail.lock();
        let vote = tail.state.vote.map(|vote| peer::Vote { is_committed: false, ..vote });
        let forgotten = tail.last.max(tail.state.forgotten.map(Into::into));
        peer::LogState { vote, floor: None, forgotten: forgotten.map(Into::into) }
    }

    /// Whether a log that ends with `last` lacks entries that this node has once acknowledged.
    pub fn has_forgotten_more_than(&self, last: Option<LogId>) -> bool {
        self.0.tail.lock().state.forgotten.map(Into::into) > last
    }

    pub fn leader(&self) -> watch::Receiver<Leader> {
        self.0.leader.subscribe()
    }

    /// Older news is ignored.
    pub fn note_leader(&self, news: Leader) {
        self.0.leader.send_if_modified(|known| *known < news && std::mem::replace(known, news) != news);
    }

    /// Makes the leader of the current term unknown, if it is `node`.
    pub fn clear_leader(&self, node: NodeId) {
        self.0.leader.send_if_modified(|known| known.node.take_if(|leader| *leader == node).is_some());
    }

    /// Returns once the entry at `offset` is durable, if it was appended here at all.
    pub fn make_durable(&self, offset: u64) -> Result<()> {
        if self.0.wal.synced() > offset {
            return Ok(());
        }
        let is_open = self.0.is_open.lock();
        if self.0.wal.synced() > offset {
            return Ok(());
        }
        let _is_open = self.write_out(is_open)?;
        // Another writer may have taken the entry, and failed.
        if self.0.wal.synced() <= offset && offset < end_of(self.0.tail.lock().last) {
            let message =
                format!("{}: cannot write the entry at offset {offset}", self.0.wal.dir().display());
            return Err(crate::Error::new(crate::ErrorKind::Io, message));
        }
        Ok(())
    }

    /// Frees the memory of entries below `applied_end`: of all, or of those past the tail's size.
    pub fn shed(&self, applied_end: u64, all: bool) {
        let end = applied_end.min(self.0.wal.synced());
        self.0.tail.lock().drop_front(|entry, bytes| entry.log_id.index < end && (all || bytes > TAIL_BYTES));
    }

    /// Hides the entries up to `floor`, and removes those that no anchor keeps. If `floor` is past
    /// the end, the log goes on from there.
    pub fn raise_floor(&self, floor: LogId) -> Result<()> {
        self.hide(floor, true)
    }

    /// Unless it `removes` them, the feed still sees the entries.
    fn hide(&self, floor: LogId, removes: bool) -> Result<()> {
        let _is_open = self.settle()?;
        let (wal, mut state) = (&self.0.wal, self.0.tail.lock().state);
        if state.floor.is_none_or(|known| known.offset < floor.index) {
            state.floor = Some(floor.into());
            self.save(state)?;
            let mut tail = self.0.tail.lock();
            tail.last = tail.last.filter(|last| last.index > floor.index).or(Some(floor));
            tail.drop_front(|entry, _| entry.log_id.index <= floor.index);
        }
        if removes || wal.end() <= floor.index {
            wal.trim(floor.index + 1)?;
        }
        // A job's anchor is gone by now, and the others are held only to read the log through.
        while wal.end() <= floor.index {
            std::thread::sleep(Duration::from_millis(10));
            wal.trim(floor.index + 1)?;
        }
        Ok(())
    }

    /// Removes entries that only the feed could see, and returns where the log starts then.
    pub fn trim_below_floor(&self, start: u64) -> Result<u64> {
        let _is_open = self.settle()?;
        self.0.wal.trim(start)?;
        Ok(self.0.wal.start())
    }

    /// No file changes through it after this.
    pub fn close(&self) {
        drop(self.settle());
        *self.0.is_open.lock() = false;
    }

    /// `None` if the entry is not there, or is below the floor.
    pub async fn term_at(&self, offset: u64) -> Option<u64> {
        let found = self.read(offset, offset + 1).await.ok()?.first().map(|entry| entry.log_id);
        found.or(self.floor().filter(|floor| floor.index == offset)).map(term_of)
    }

    /// Writes what has gathered, and keeps other writers out.
    fn settle(&self) -> Result<MutexGuard<'_, bool>> {
        self.write_out(self.0.is_open.lock())
    }

    fn write_out<'a>(&self, is_open: MutexGuard<'a, bool>) -> Result<MutexGuard<'a, bool>> {
        let (unwritten, callbacks) = {
            let tail = &mut *self.0.tail.lock();
            let first = tail.entries.len() - std::mem::take(&mut tail.unwritten);
            let entries = tail.entries.range(first..).map(|entry| (entry.log_id, flatten(entry)));
            (entries.collect::<Vec<_>>(), std::mem::take(&mut tail.callbacks))
        };
        let wal = &self.0.wal;
        let write = || {
            if !*is_open {
                return Err(crate::core::offline());
            }
            if let Some((first, _)) = unwritten.first() {
                // An empty log begins wherever its first entry does.
                if wal.start() == wal.end() {
                    wal.trim(first.index)?;
                }
                if first.index != wal.end() {
                    return Err(crate::Error::damaged(
                        wal.dir(),
                        format_args!("it does not end at offset {}", first.index),
                    ));
                }
                let entries = unwritten.iter().map(|(id, proposal)| shardsplit_wal::Entry {
                    term: term_of(*id),
                    kind: proposal.kind,
                    payload: &proposal.payload,
                });
                wal.append(&entries.collect::<Vec<_>>())?;
            }
            Ok(wal.sync(wal.end())?)
        };
        let written = write();
        for callback in callbacks {
            callback.io_completed(written.clone().map_err(io::Error::other));
        }
        written.map(|()| is_open)
    }

    /// Each write queues anew, so that a log that is never idle cannot keep a thread from the others.
    fn spawn_writer(self, runtime: Handle) {
        TaskClass::RaftLog.spawn_blocking(&runtime.clone(), move || {
            if self.write_batch() {
                self.spawn_writer(runtime);
            }
        });
    }

    /// One turn of the writer. Returns whether more entries have gathered meanwhile.
    fn write_batch(&self) -> bool {
        // The callbacks carry an error to the group. A plain unlock would let the writer starve a trim.
        let _ = self.settle().map(MutexGuard::unlock_fair);
        let mut tail = self.0.tail.lock();
        tail.has_writer = !tail.callbacks.is_empty();
        tail.has_writer
    }

    fn save(&self, state: peer::LogState) -> Result<()> {
        self.0.wal.save_owner_state(&state.encode_to_vec())?;
        self.0.tail.lock().state = state;
        Ok(())
    }

    /// The first of the entries that it has in `start..end`, up to about [`READ_BYTES_MAX`].
    async fn read(&self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut bytes = 0;
        let mut has_room = move |entry: &Entry| {
            bytes += bytes_of(entry);
            bytes < READ_BYTES_MAX
        };
        let (start, end) = {
            let tail = self.0.tail.lock();
            let (start, end) = (start.max(end_of(tail.floor())), end.min(end_of(tail.last)));
            match tail.entries.front().map(|front| front.log_id.index) {
                _ if start >= end => return Ok(Vec::new()),
                Some(front) if start >= front => {
                    let mut entries = Vec::new();
                    for entry in tail.entries.range((start - front) as usize..(end - front) as usize) {
                        entries.push(entry.clone());
                        if !has_room(entry) {
                            break;
                        }
                    }
                    return Ok(entries);
                }
                _ => (start, end),
            }
        };
        let wal = self.0.wal.clone();
        blocking(move || {
            let anchor = wal.anchor();
            let (mut reader, mut entries) = (wal.read_from(start.max(anchor.offset())), Vec::new());
            while entries.last().is_none_or(&mut has_room)
                && let Some(record) = reader.next_below(end)?
            {
                entries.push(unflatten(log_id(record.term, record.offset), record.kind, record.payload)?);
            }
            Ok(entries)
        })
        .await
    }

    fn stream(&self, range: impl RangeBounds<u64>) -> BoxStream<'static, io::Result<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        let next = move |(log, start): (Self, u64)| async move {
            let entries = log.read(start, end).await?;
            let after = entries.last().map(|last| last.log_id.index + 1);
            io::Result::Ok(after.map(|after| (stream::iter(entries.into_iter().map(Ok)), (log, after))))
        };
        Box::pin(stream::try_unfold((self.clone(), start), next).try_flatten())
    }
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(range).try_collect().await
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(range)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start, end).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.vote().map(Into::into))
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let tail = self.0.tail.lock();
        Ok(LogState { last_purged_log_id: tail.floor(), last_log_id: tail.last })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let (log, vote) = (self.clone(), peer::Vote::from(*vote));
        blocking(move || {
            let _is_open = log.settle()?;
            let state = log.0.tail.lock().state;
            log.save(peer::LogState { vote: Some(vote), ..state })
        })
        .await?;
        self.note_leader(Leader { term: vote.term, node: vote.is_committed.then_some(vote.node) });
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut tail = self.0.tail.lock();
        for entry in entries {
            (tail.last, tail.unwritten) = (Some(entry.log_id), tail.unwritten + 1);
            tail.bytes += bytes_of(&entry);
            tail.entries.push_back(entry);
        }
        tail.callbacks.push(callback);
        if !std::mem::replace(&mut tail.has_writer, true) {
            self.clone().spawn_writer(Handle::current());
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let log = self.clone();
        blocking(move || {
            let (_is_open, wal) = (log.settle()?, &log.0.wal);
            let mut tail = log.0.tail.lock();
            if end_of(last) >= end_of(tail.last) {
                return Ok(());
            }
            tail.last = last.max(tail.floor());
            tail.entries.retain(|entry| entry.log_id.index < end_of(last));
            tail.bytes = tail.entries.iter().map(bytes_of).sum();
            drop(tail);
            Ok(wal.truncate(end_of(last).max(wal.start()))?)
        })
        .await
    }

    async fn purge(&mut self, floor: LogId) -> io::Result<()> {
        let log = self.clone();
        blocking(move || log.hide(floor, false)).await
    }
}

#[cfg(test)]
mod tests;
