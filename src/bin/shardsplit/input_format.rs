//! Names the format of an input that cannot be parsed, with the command that converts it.

use serde::de::IgnoredAny;

/// The leading bytes, the name, and the command that decodes `FILE` to standard output.
const ENCODINGS: [(&[u8], &str, &str); 9] = [
    (b"\xff\xfe\0\0", "UTF-32 text", "iconv -f UTF-32 -t UTF-8 FILE"),
    (b"\0\0\xfe\xff", "UTF-32 text", "iconv -f UTF-32 -t UTF-8 FILE"),
    (b"\xff\xfe", "UTF-16 text", "iconv -f UTF-16 -t UTF-8 FILE"),
    (b"\xfe\xff", "UTF-16 text", "iconv -f UTF-16 -t UTF-8 FILE"),
    (b"\x1f\x8b", "compressed with gzip", "gzip -dc FILE"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "zstd -dc FILE"),
    (b"\xfd7zXZ\0", "compressed with xz", "xz -dc FILE"),
    (b"BZh", "compressed with bzip2", "bzip2 -dc FILE"),
    (b"PK\x03\x04", "a ZIP archive (save a spreadsheet as CSV instead)", "unzip -p FILE"),
];

/// A format that the command does not read.
pub struct InputFormat {
    /// Completes "the input is ...".
    pub name: &'static str,
    /// A shell command that converts `FILE` to standard output.
    pub conversion: &'static str,
}

/// Recognizes a file that is not UTF-8 text by its leading bytes.
pub fn detect_encoding(head: &[u8]) -> Option<InputFormat> {
    let (name, conversion) = match (ENCODINGS.iter().find(|(magic, ..)| head.starts_with(magic)), head) {
        (Some(&(_, name, conversion)), _) => (name, conversion),
        (None, [1..0x80, 0, 1..0x80, 0, ..]) => ("UTF-16 text", "iconv -f UTF-16LE -t UTF-8 FILE"),
        (None, [0, 1..0x80, 0, 1..0x80, ..]) => ("UTF-16 text", "iconv -f UTF-16BE -t UTF-8 FILE"),
        _ => return None,
    };
    Some(InputFormat { name, conversion })
}

/// Recognizes an input whose first non-blank line is not one JSON object. `head` starts at that line.
pub fn detect_format(head: &[u8]) -> Option<InputFormat> {
    if let Some(encoding) = detect_encoding(head) {
        return Some(encoding);
    }
    let text = String::from_utf8_lossy(head);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let first_line = text.lines().next()?;
    let (name, conversion) = if text.starts_with('[') {
        ("a JSON array", "jq -c '.[]' FILE")
    } else if text.starts_with('{') {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        let first_value = values.next()?;
        // `head` may end inside the value.
        let is_json = first_value.as_ref().err().is_none_or(serde_json::Error::is_eof);
        let first_value_end = if first_value.is_ok() { values.byte_offset() } else { text.trim_end().len() };
        match first_line.get(first_value_end..) {
            None if is_json => ("pretty-printed JSON", "jq -c . FILE"),
            Some(rest) if is_json && rest.trim_start().starts_with('{') => {
                ("concatenated JSON", "jq -c . FILE")
            }
            _ => return None,
        }
    } else {
        // A spreadsheet may have a title above its header, so the separator on most lines decides.
        // The last one wins a tie, since fields often contain commas.
        let separators = [
            (',', "CSV", "mlr --icsv --ojsonl -S cat FILE"),
            (';', "CSV with semicolons", "mlr --icsv --ojsonl --ifs ';' -S cat FILE"),
            ('\t', "TSV", "mlr --itsv --ojsonl -S cat FILE"),
        ];
        let count_lines = |separator| text.lines().filter(|line| line.contains(separator)).count();
        let (separator, name, conversion) =
            separators.into_iter().max_by_key(|entry| count_lines(entry.0))?;
        if count_lines(separator) == 0 || text.lines().any(|line| line.starts_with('{')) {
            return None;
        }
        (name, conversion)
    };
    Some(InputFormat { name, conversion })
}
