use std::time::Duration;

use shardsplit::{Failpoint, Tuning};

use crate::support::*;

#[test]
fn a_fenced_parent_keeps_the_log_that_it_has_not_flushed() {
    let (dir, crashed) = (temp_dir(), temp_dir());
    let tuning = Tuning { upkeep_interval: Duration::from_hours(1), ..tiny() };
    let (store, traps) = Traps::open_with(builder(&dir).feed_retention(NO_RETENTION).tuning(tuning));
    (0..100).for_each(|number| _ = store.put(key(number), [0; 200]).unwrap());
    let stop = traps.stop_at(Failpoint::Rerouted);
    let (_, _stop) = (store.start_split(0).unwrap(), stop.reached());
    store.trim_feed().unwrap();
    copy_as_if_killed(&dir, &crashed);
    assert_eq!(records(&open(&crashed)).len(), 100);
}
