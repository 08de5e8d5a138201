use std::thread;
use std::time::Duration;

use shardsplit::Event;

use crate::support::*;

#[test]
fn a_follower_waits_past_a_fence_for_the_next_write_and_ends_with_the_store() {
    let dir = temp_dir();
    let store = open(&dir);
    let mut feed = store.feed(&store.cursor().unwrap()).unwrap();
    store.split(0).unwrap();
    assert_eq!(feed.next_timeout(Duration::from_millis(10)).unwrap(), None);

    let (sender, events) = crossbeam_channel::unbounded();
    let follower = thread::spawn(move || feed.for_each(|event| sender.send(event.unwrap()).unwrap()));
    store.split(1).unwrap();
    store.put(left("k"), "").unwrap();
    std::assert_matches!(events.recv_timeout(PATIENCE), Ok(Event::Created(_)));
    store.close().unwrap();
    follower.join().unwrap();
    assert_eq!(events.iter().count(), 0);
}
