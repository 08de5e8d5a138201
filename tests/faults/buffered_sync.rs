//! Buffered writes are synced on time, whatever else the store is doing.

use shardsplit::{Durability, ErrorKind, Failpoint, Tuning};

use crate::support::*;

#[test]
fn buffered_writes_are_synced_while_a_trim_is_stuck() {
    process::isolated(|| {
        let dir = temp_dir();
        // No segment fills, so no roll syncs the log.
        let tuning = Tuning { segment_bytes_min: 1 << 20, segment_bytes_max: 1 << 20, ..tiny() };
        let builder =
            builder(&dir).tuning(tuning).durability(Durability::Buffered).feed_retention(NO_RETENTION);
        let (store, traps) = Traps::open_with(builder);
        let stop = traps.stop_at(Failpoint::LogTrimmed);
        store.put("trimmed", "").unwrap();
        let _stop = stop.reached();

        // A sync shows by failing, which stops the log.
        seccompiler::apply_filter_all_threads(&process::failing(&[libc::SYS_fdatasync])).unwrap();
        let put_after_interval = |_| {
            std::thread::sleep(tuning.upkeep_interval);
            store.put("buffered", "").err()
        };
        let error = (0..1000).find_map(put_after_interval).expect("no sync in 1,000 intervals");
        assert_eq!(error.kind(), ErrorKind::Io);
    });
}
