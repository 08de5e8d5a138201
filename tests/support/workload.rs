//! Seeded operations. Each lane has keys of its own, so its answers do not depend on how threads
//! interleave.

use fastrand::Rng;

use super::model::{Change, Contents, Guard, Id, Op};

const KEYS_PER_LANE: usize = 300;

/// An endless list of operations.
#[derive(Clone)]
pub struct Lane {
    rng: Rng,
    prefix: Vec<u8>,
    partition_keys: Vec<Option<Vec<u8>>>,
}

impl Lane {
    pub fn new(seed: u64, number: usize) -> Self {
        let named = ["", "p\0", "q", "r", "s"].map(|name| Some(name.into()));
        Self {
            rng: Rng::with_seed(seed.wrapping_mul(1009).wrapping_add(number as u64)),
            prefix: format!("lane{number}/").into(),
            partition_keys: named.into_iter().chain(vec![None; 5]).collect(),
        }
    }

    /// The part of `contents` that it writes.
    pub fn share_of(&self, contents: &Contents) -> Contents {
        let own = contents.iter().filter(|(id, _)| id.key.starts_with(&self.prefix));
        own.map(|(id, entry)| (id.clone(), entry.clone())).collect()
    }

    /// Some are prefixes of others, and some hold the bytes that stored keys escape.
    fn key(&self, number: usize) -> Vec<u8> {
        let endings: [&[u8]; 4] = [b"", b"\0", b"\0\x01", b"\xff"];
        [&self.prefix, format!("{:04}", number / 4).as_bytes(), endings[number % 4]].concat()
    }

    fn id(&mut self) -> Id {
        let number = self.rng.usize(..KEYS_PER_LANE);
        Id { key: self.key(number), partition_key: self.rng.choice(&self.partition_keys).unwrap().clone() }
    }

    fn range(&mut self, keys_max: usize) -> (Vec<u8>, Vec<u8>) {
        let (first, keys) = (self.rng.usize(..KEYS_PER_LANE), self.rng.usize(..keys_max));
        (self.key(first), self.key(first + keys))
    }

    fn change(&mut self) -> Change {
        let bytes = if self.rng.u8(..50) == 0 { self.rng.usize(..6000) } else { self.rng.usize(..150) };
        let mut value = vec![0; bytes];
        self.rng.fill(&mut value);
        let guard = match self.rng.u8(..20) {
            0 => Guard::Stale,
            1 | 2 => Guard::Absent,
            3 | 4 => Guard::Current,
            _ => Guard::None,
        };
        Change { id: self.id(), value: (self.rng.u8(..5) > 0).then_some(value), guard }
    }

    fn changes(&mut self, count_max: usize) -> Vec<Change> {
        (0..self.rng.usize(1..=count_max)).map(|_| self.change()).collect()
    }
}

impl Iterator for Lane {
    type Item = Op;

    fn next(&mut self) -> Option<Op> {
        Some(match self.rng.u8(..100) {
            0..40 => Op::Bulk(self.changes(1)),
            40..55 => Op::Bulk(self.changes(30)),
            55..70 => {
                let (mut changes, own) =
                    (self.changes(5), std::iter::repeat_with(|| self.id().partition_key).flatten().next());
                changes.iter_mut().for_each(|change| change.id.partition_key.clone_from(&own));
                Op::Atomic(changes)
            }
            70..74 => {
                let (from, to) = self.range(20);
                Op::DeleteRange(from, to)
            }
            74..92 => Op::Get(self.id()),
            _ => {
                let (from, to) = self.range(60);
                Op::Scan { from, to, partition_key: self.id().partition_key, reverse: self.rng.bool() }
            }
        })
    }
}
