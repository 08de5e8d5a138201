use std::os::unix::fs::MetadataExt;

use crate::*;

#[test]
fn a_checkpoint_shares_sealed_segments_and_nothing_writable() {
    for end in 10..=60 {
        let (temp, _, log) = new_log(SMALL);
        fill(&log, 60);
        log.trim(10).unwrap();
        log.commit(60);
        let dir = temp.path().join("copy");
        log.checkpoint(&dir, end).unwrap();
        let links: Vec<_> = segment_files(&dir).iter().map(|path| path.metadata().unwrap().nlink()).collect();
        assert_eq!(links, [vec![2; links.len() - 1], vec![1]].concat());

        let copy = Wal::open(&dir, SMALL).unwrap();
        assert!(copy.truncate(end - 1).is_err());
        copy.append(&[Entry::data(b"only in the copy")]).unwrap();
        fill(&log, 5);
        assert_eq!(read_all(&log).unwrap(), payloads(10..65));
        log.trim(65).unwrap();
        assert_eq!(
            read_all(&copy).unwrap(),
            [payloads(10..end), vec![b"only in the copy".to_vec()]].concat()
        );
    }
}
