use shardsplit::{Cursor, ErrorKind};

use crate::support::*;

#[test]
fn a_foreign_or_mangled_cursor_is_refused() {
    let (dir, other) = (temp_dir(), temp_dir());
    let store = open(&dir);
    assert_eq!(kind(store.feed(&open(&other).cursor().unwrap())), ErrorKind::Invalid);
    let text = store.cursor().unwrap().to_string();
    for cut in 0..text.len() {
        assert_eq!(kind(text[..cut].parse::<Cursor>()), ErrorKind::Invalid);
    }
}
