//! Records and events as JSON Lines.

use std::io::{self, Write};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use shardsplit::{Cursor, Event, Record};

/// Escapes can make text six times as long. Past this it goes as Base64, so that `import` takes it.
pub const STRING_BYTES_MAX: usize = 128 << 20;

pub fn record(out: &mut impl Write, record: &Record) -> io::Result<()> {
    out.write_all(b"{")?;
    record_fields(out, record, true)?;
    out.write_all(b"}\n")
}

pub fn event(out: &mut impl Write, event: &Event, with_value: bool, cursor: &Cursor) -> io::Result<()> {
    match event {
        Event::Created(record) => {
            out.write_all(br#"{"type":"created","#)?;
            record_fields(out, record, with_value)?;
        }
        Event::Modified(record) => {
            out.write_all(br#"{"type":"modified","#)?;
            record_fields(out, record, with_value)?;
        }
        Event::Deleted { key, partition_key } => {
            out.write_all(br#"{"type":"deleted","#)?;
            field(out, "key", key)?;
            next_field(out, "partition_key", partition_key.as_deref())?;
        }
        Event::RangeDeleted { keys, hashes } => {
            out.write_all(br#"{"type":"range_deleted","#)?;
            field(out, "key", &keys.start)?;
            next_field(out, "end", keys.end.as_deref())?;
            write!(out, r#","min":{},"max":{}"#, hashes.min, hashes.max)?;
        }
    }
    writeln!(out, r#","cursor":"{cursor}"}}"#)
}

fn record_fields(out: &mut impl Write, record: &Record, with_value: bool) -> io::Result<()> {
    field(out, "key", &record.key)?;
    next_field(out, "value", with_value.then_some(&record.value))?;
    next_field(out, "partition_key", record.partition_key.as_deref())?;
    write!(out, r#","version":{}"#, record.version)
}

fn next_field(out: &mut impl Write, name: &str, bytes: Option<&[u8]>) -> io::Result<()> {
    bytes.map_or(Ok(()), |bytes| out.write_all(b",").and_then(|()| field(out, name, bytes)))
}

fn field(out: &mut impl Write, name: &str, bytes: &[u8]) -> io::Result<()> {
    let fits = |text: &&str| {
        let longest = |byte| if byte < b' ' { 6 } else { 1 + usize::from(matches!(byte, b'"' | b'\\')) };
        text.len() <= STRING_BYTES_MAX / 6 || text.bytes().map(longest).sum::<usize>() <= STRING_BYTES_MAX
    };
    match str::from_utf8(bytes).ok().filter(fits) {
        Some(text) => {
            [b"\"", name.as_bytes(), b"\":"].into_iter().try_for_each(|part| out.write_all(part))?;
            Ok(serde_json::to_writer(out, text)?)
        }
        None => write!(out, r#""{name}_base64":"{}""#, Base64Display::new(bytes, &BASE64_STANDARD)),
    }
}
