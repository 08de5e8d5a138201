use shardsplit_wal::Kind;

use crate::*;

#[test]
fn random_operations_agree_with_a_vector() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (_temp, dir, mut log) = new_log(SMALL);
        let mut start = random.u64(0..2) * 1000;
        log.begin_at(start).unwrap();
        let mut model = vec![(0, Kind::Blank, Vec::new())];
        log.append(&[Entry { term: 0, kind: Kind::Blank, payload: &[] }]).unwrap();
        for term in 0..200 {
            let end = start + model.len() as u64;
            match random.u8(..12) {
                0 => {
                    let end = random.u64(log.committed()..=end);
                    log.truncate(end).unwrap();
                    model.truncate((end - start) as usize);
                }
                1 => {
                    let new_start = random.u64(start..end + 3);
                    log.trim(new_start).unwrap();
                    model.drain(..model.len().min((new_start - start) as usize));
                    start = new_start;
                }
                2 => log.commit(random.u64(start..=end)),
                3 | 4 => {
                    if random.bool() {
                        log.close().unwrap();
                    }
                    drop(log);
                    log = Wal::open(&dir, SMALL).unwrap();
                }
                _ => {
                    let bytes = if random.u8(..30) == 0 { 100_000 } else { random.usize(..300) };
                    let payload = vec![random.u8(..); bytes];
                    let entries =
                        vec![Entry { term, kind: Kind::Control, payload: &payload }; random.usize(1..3)];
                    assert_eq!(log.append(&entries).unwrap(), end + entries.len() as u64);
                    model.extend(entries.iter().map(|_| (term, Kind::Control, payload.clone())));
                }
            }
            assert_eq!((log.start(), log.end()), (start, start + model.len() as u64), "seed {seed}");
            let skip = random.usize(..=model.len());
            let mut reader = log.read_from(start + skip as u64);
            for expected in &model[skip..] {
                let record = reader.next_below(u64::MAX).unwrap().unwrap();
                assert_eq!(&(record.term, record.kind, record.payload.to_vec()), expected, "seed {seed}");
            }
            assert_eq!(reader.next_below(u64::MAX).unwrap(), None, "seed {seed}");
        }
    }
}

#[test]
fn a_reader_follows_concurrent_writers() {
    let (_temp, _, log) = new_log(SMALL);
    std::thread::scope(|scope| {
        for writer in 0..4u8 {
            let log = &log;
            scope.spawn(move || {
                for count in 0..100 {
                    let end = log.append(&[Entry::data(&[writer, count])]).unwrap();
                    log.sync(end).unwrap();
                    assert!(log.synced() >= end);
                    log.commit(end);
                }
            });
        }
        let (mut reader, mut counts) = (log.read_from(0), [0; 4]);
        while counts != [100; 4] {
            if let Some(record) = reader.next_below(u64::MAX).unwrap() {
                assert_eq!(record.payload[1], counts[record.payload[0] as usize]);
                counts[record.payload[0] as usize] += 1;
            }
        }
    });
}

#[test]
fn a_reader_never_returns_what_was_truncated() {
    let (_temp, _, log) = new_log(Options::default());
    fill(&log, 10);
    let mut reader = log.read_from(0);
    reader.next_below(10).unwrap();
    log.truncate(1).unwrap();
    log.append(&[Entry::data(b"new")]).unwrap();
    assert_eq!(reader.next_below(10).unwrap().unwrap().payload, "new");
    log.commit(2);
    std::assert_matches!(log.truncate(1), Err(Error::Invalid(_)));
}

#[test]
fn an_anchor_holds_back_a_trim() {
    let (_temp, dir, log) = new_log(SMALL);
    fill(&log, 100);
    let anchor = log.anchor();
    anchor.advance(40);
    log.trim(100).unwrap();
    assert_eq!(read_all(&log).unwrap(), payloads(40..100));
    std::assert_matches!(log.read_from(39).next_below(100), Err(Error::Trimmed { offset: 39, start: 40 }));
    drop(anchor);
    log.trim(100).unwrap();
    assert_eq!((log.start(), segment_files(&dir).len()), (100, 1));
}

#[test]
fn segments_double_up_to_the_limit() {
    let (_temp, dir, log) = new_log(SMALL);
    fill(&log, 60);
    let sizes: Vec<_> = segment_files(&dir).iter().map(|path| path.metadata().unwrap().len()).collect();
    assert_eq!(sizes, [256, 512, 1024, 2048, 2048]);
}

#[test]
fn owner_state_is_stored_after_earlier_appends() {
    let (_temp, dir, log) = new_log(SMALL);
    log.append(&[Entry::data(b"first")]).unwrap();
    log.save_owner_state(b"vote").unwrap();
    assert_eq!(log.synced(), 1);
    drop(log);
    assert_eq!(Wal::open(dir, SMALL).unwrap().owner_state(), b"vote");
}
