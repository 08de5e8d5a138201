//! Doing a request once, however often it is sent.
//!
//! What a shard has answered is logged with its effects and kept in its notes, until the caller says
//! that the request has ended. Children inherit all of it. An answer names the hashes that it is for,
//! so after a split or a merge a shard does only the part of a request that no ancestor has done.
//!
//! Answers expire by a clock of the shard's own. Its leader advances that by monotonic time from the
//! latest answer, so neither a jump of the wall clock nor a leader with another time expires one early.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use prost::Message;
use shardsplit_storage::{Note, Receipt};

use crate::cluster::wire::own::RequestId;
use crate::cluster::wire::peer::{self, Answer, AnswerList};
use crate::error::refused;
use crate::shard::Operation;
use crate::{HashRange, Result, Write};

/// A caller that has sent nothing for so long is forgotten. No client tries for half as long.
const MEMORY_MS: u64 = 3_600_000;
const SWEEP_INTERVAL_MS: u64 = 60_000;

#[derive(Default)]
pub(super) struct Answers {
    callers: HashMap<u64, Session>,
    swept_ms: u64,
    /// A reading of the shard's clock, and an instant no earlier than when it was taken.
    clock: Option<(u64, Instant)>,
}

#[derive(Default)]
struct Session {
    ended_below: u64,
    written_ms: u64,
    /// By the request's number, and the first of its hashes.
    answers: BTreeMap<(u64, u32), Arc<Answer>>,
}

fn key_of(answer: &Answer) -> (u64, u32) {
    let first_hash =
        answer.hashes.map(|hashes| hashes.min).or(answer.receipts.first().map(|first| first.hash));
    (answer.id.number, first_hash.unwrap_or(0))
}

fn note(answer: &Answer, is_kept: bool) -> Note {
    let (number, hash) = key_of(answer);
    let name =
        [&b"a"[..], &answer.id.caller.to_be_bytes(), &number.to_be_bytes(), &hash.to_be_bytes()].concat();
    Note { name, text: is_kept.then(|| answer.encode_to_vec()) }
}

impl Answers {
    /// The shard's clock, in milliseconds.
    pub fn read_clock(&self) -> u64 {
        self.clock.map_or(0, |(reading_ms, instant)| reading_ms + instant.elapsed().as_millis() as u64)
    }

    /// The clock reading of its latest answer.
    pub fn get_latest_ms(&self) -> u64 {
        self.callers.values().map(|session| session.written_ms).max().unwrap_or(0)
    }

    pub fn add(&mut self, answer: Answer) {
        if self.clock.is_none() || answer.written_ms > self.read_clock() {
            self.clock = Some((answer.written_ms, Instant::now()));
        }
        let session = self.callers.entry(answer.id.caller).or_default();
        session.ended_below = session.ended_below.max(answer.id.ended_below);
        session.written_ms = session.written_ms.max(answer.written_ms);
        session.answers.insert(key_of(&answer), Arc::new(answer));
    }

    /// Adds the answers of an entry, drops those that are no longer needed, and returns how the
    /// notes change. The answer that last raised a caller's `ended_below` stays, and so stores that.
    pub fn take_in(&mut self, AnswerList { answers }: AnswerList) -> Vec<Note> {
        let mut notes = Vec::new();
        for answer in answers {
            let (caller, now_ms) = (answer.id.caller, answer.written_ms);
            notes.push(note(&answer, true));
            self.add(answer);
            let session = self.callers.entry(caller).or_default();
            while let Some(oldest) =
                session.answers.first_entry().filter(|oldest| oldest.key().0 < session.ended_below)
            {
                notes.push(note(&oldest.remove(), false));
            }
            if now_ms.abs_diff(self.swept_ms) > SWEEP_INTERVAL_MS {
                self.swept_ms = now_ms;
                let silent = self.callers.extract_if(|_, session| session.written_ms + MEMORY_MS < now_ms);
                notes.extend(
                    silent.flat_map(|(_, session)| session.answers).map(|(_, answer)| note(&answer, false)),
                );
            }
        }
        notes
    }

    /// For a child whose clock starts at `child_clock_ms`. Each answer keeps its age, since the clocks
    /// of a merge's parents are unrelated.
    pub fn to_child_notes(&self, child_clock_ms: u64) -> impl Iterator<Item = Note> {
        let offset_ms = child_clock_ms - self.get_latest_ms();
        self.all().map(move |answer| {
            note(&Answer { written_ms: answer.written_ms + offset_ms, ..answer.clone() }, true)
        })
    }

    pub fn to_list(&self) -> AnswerList {
        AnswerList { answers: self.all().cloned().collect() }
    }

    fn all(&self) -> impl Iterator<Item = &Answer> {
        self.callers.values().flat_map(|session| session.answers.values()).map(Arc::as_ref)
    }

    /// Adds what it has of request `id` to `found`. It refuses a stray copy of one that has ended.
    pub fn find(&self, id: RequestId, found: &mut Vec<Arc<Answer>>) -> Result<()> {
        let Some(session) = self.callers.get(&id.caller) else { return Ok(()) };
        if id.number < session.ended_below {
            return Err(refused("the request's caller has said that it has ended"));
        }
        found.extend(
            session.answers.range((id.number, 0)..=(id.number, u32::MAX)).map(|(_, answer)| answer.clone()),
        );
        Ok(())
    }

    /// Has `resolve` do what the `earlier` answers have not, remembers that, and returns the receipts of both.
    pub fn complete(
        &mut self,
        blank: Answer,
        operation: Operation,
        earlier: &[Arc<Answer>],
        mut resolve: impl FnMut(Operation) -> Result<Vec<Receipt>>,
    ) -> Result<Vec<Receipt>> {
        let (Operation::DeleteRange { hashes, .. } | Operation::DeleteKeys { hashes, .. }) = operation else {
            let Operation::Writes { writes, atomic } = operation else {
                unreachable!("there is no other kind")
            };
            return self.complete_writes(blank, writes, earlier, |writes| {
                resolve(Operation::Writes { writes, atomic })
            });
        };
        let overlap =
            |answer: &Arc<Answer>| Some((answer.hashes?.intersection(hashes)?, receipts_of(answer)));
        let mut parts: Vec<_> = earlier.iter().filter_map(overlap).collect();
        for gap in gaps(hashes, parts.iter().map(|(done, _)| *done).collect()) {
            let receipts = resolve(operation.clone().within(gap))?;
            let stored = receipts.iter().map(|receipt| peer::Receipt::of(0, *receipt)).collect();
            self.add(Answer { hashes: Some(gap), receipts: stored, ..blank.clone() });
            parts.push((gap, receipts));
        }
        Ok(parts
            .into_iter()
            .map(|(_, receipts)| receipts)
            .reduce(crate::shard::join_receipts)
            .unwrap_or_default())
    }

    /// The writes of one hash are always together on one shard, so they are all done or none is.
    fn complete_writes(
        &mut self,
        blank: Answer,
        mut writes: Vec<Write>,
        earlier: &[Arc<Answer>],
        resolve: impl FnOnce(Vec<Write>) -> Result<Vec<Receipt>>,
    ) -> Result<Vec<Receipt>> {
        let mut given: HashMap<u32, VecDeque<Receipt>> = HashMap::new();
        for answer in earlier {
            // One answer may have been found twice: as proposed, and as applied.
            if answer.receipts.first().is_some_and(|first| !given.contains_key(&first.hash)) {
                answer
                    .receipts
                    .iter()
                    .for_each(|receipt| given.entry(receipt.hash).or_default().push_back(receipt.into()));
            }
        }
        let hashes: Vec<_> = writes.iter().map(Write::hash).collect();
        writes.retain(|write| !given.contains_key(&write.hash()));
        let fresh = resolve(writes)?;
        if !fresh.is_empty() {
            let new_hashes = hashes.iter().filter(|hash| !given.contains_key(hash));
            let receipts = new_hashes.zip(&fresh).map(|(hash, receipt)| peer::Receipt::of(*hash, *receipt));
            self.add(Answer { receipts: receipts.collect(), ..blank });
        }
        let mut fresh = fresh.into_iter();
        let receipt = |hash| given.get_mut(hash).map_or_else(|| fresh.next(), VecDeque::pop_front);
        Ok(hashes.iter().filter_map(receipt).collect())
    }
}

fn receipts_of(answer: &Answer) -> Vec<Receipt> {
    answer.receipts.iter().map(Into::into).collect()
}

/// The parts of `whole` that none of `covered` has.
fn gaps(whole: HashRange, mut covered: Vec<HashRange>) -> Vec<HashRange> {
    covered.sort_by_key(|hashes| hashes.min);
    let (mut gaps, mut next) = (Vec::new(), u64::from(whole.min));
    let edges = covered.iter().map(|hashes| (u64::from(hashes.min), u64::from(hashes.max) + 1));
    for (start, end) in edges.chain([(u64::from(whole.max) + 1, 0)]) {
        gaps.extend((next < start).then(|| HashRange { min: next as u32, max: (start - 1) as u32 }));
        next = next.max(end);
    }
    gaps
}

impl peer::Receipt {
    pub fn of(hash: u32, (outcome, stamp): Receipt) -> Self {
        Self { hash, outcome: outcome.into(), stamp }
    }
}

impl From<&peer::Receipt> for Receipt {
    fn from(receipt: &peer::Receipt) -> Self {
        (receipt.outcome.into(), receipt.stamp)
    }
}
