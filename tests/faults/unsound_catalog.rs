//! A catalog with a good checksum that says impossible things is refused, and nothing is deleted.

use std::fs;

use prost::Message;
use prost::encoding::{bytes, uint64};
use shardsplit::{ErrorKind, HashRange, Part, Store};
use shardsplit_split::JobRecord;

use crate::support::*;

/// A `jobs` field, for a split of shard 0.
fn job(children: [u64; 2], more_fields: &[u8]) -> Vec<u8> {
    let targets = children.into_iter().zip(HashRange::ALL.divide(2)).map(|(id, hashes)| Part { id, hashes });
    let record = JobRecord::new(
        1,
        vec![Part { id: 0, hashes: HashRange::ALL }],
        targets.collect(),
        shardsplit::Strategy::Copy,
    );
    let mut field = Vec::new();
    bytes::encode(7, &[&record.encode_to_vec(), more_fields].concat(), &mut field);
    field
}

fn number(tag: u32, value: u64) -> Vec<u8> {
    let mut field = Vec::new();
    uint64::encode(tag, &value, &mut field);
    field
}

#[test]
fn it_is_refused() {
    let dir = temp_dir();
    open(&dir).put("k", "v").unwrap();
    let (path, next_shard) = (dir.path().join("CATALOG"), |id| number(3, id));
    let sound = fs::read(&path).unwrap();
    let cases = [
        ("a checkpoint with no tail", [next_shard(3), job([1, 2], &[6 << 3 | 2, 0])].concat()),
        ("a child with its parent's id", [next_shard(3), job([0, 1], &[])].concat()),
        ("two jobs on one shard", [next_shard(5), job([1, 2], &[]), job([3, 4], &[])].concat()),
        ("ids that were never handed out", job([1, 2], &[])),
        ("a counter that would overflow", next_shard(u64::MAX)),
    ];
    for (case, fields) in cases {
        let body = [&sound[..sound.len() - 4], &fields].concat();
        fs::write(&path, [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()).unwrap();
        let opened = builder(&dir).resume_jobs(false).open();
        assert_eq!(opened.err().map(|error| error.kind()), Some(ErrorKind::Corrupt), "{case}");
    }
    fs::write(&path, sound).unwrap();
    assert_eq!(records(&Store::open(dir.path()).unwrap()).len(), 1);
}
