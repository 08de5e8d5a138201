//! One line of an import as a write.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use shardsplit::{Key, Write};

/// Why a line is bad.
type Result<T> = std::result::Result<T, String>;

const EXCERPT_CHARS_MAX: usize = 16;
const DOCUMENTS_HINT: &str = "to store whole documents, pass --key-field";

/// How lines become records.
pub enum Format {
    /// As `export` prints them.
    Records,
    /// Any objects. The whole line is the value.
    Documents { key_field: String, partition_field: Option<String> },
}

impl Format {
    /// `None` for a blank line.
    pub fn parse(&self, line: &[u8]) -> Result<Option<Write>> {
        let line =
            str::from_utf8(line).map_err(|_| "it is not UTF-8 text; save the file uncompressed, as UTF-8")?;
        // Files that were joined end to end can have a byte-order mark on any line.
        let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
        if line.trim().is_empty() {
            return Ok(None);
        }
        let fields: Fields =
            serde_json::from_str(line).map_err(|error| describe_parse_error(line, &error))?;
        let write = match self {
            Self::Records => fields.record()?,
            Self::Documents { key_field, partition_field } => {
                let named = |name: &str| {
                    key_text(name, fields.get(name).ok_or_else(|| format!("it has no field {name:?}"))?)
                };
                let (key, partition_key) =
                    (named(key_field)?, partition_field.as_deref().map(named).transpose()?);
                Write::put(Key { key: &key, partition_key: partition_key.as_deref() }, line)
            }
        };
        write.check().map_err(|error| error.to_string())?;
        Ok(Some(write))
    }
}

/// The parser's message, with the text at which it stopped.
fn describe_parse_error(line: &str, error: &serde_json::Error) -> String {
    let cause = error.to_string().replace(" at line 1 ", " at ");
    let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    let remedy = if rest.starts_with("NaN") || rest.starts_with("Infinity") {
        "JSON has no NaN or Infinity, so write null or a string"
    } else if ["#", "//", "/*"].iter().any(|marker| rest.starts_with(marker)) {
        "JSON has no comments"
    } else {
        "each line must be one whole JSON object"
    };
    if !error.is_syntax() {
        return format!("{cause}; {remedy}");
    }
    let excerpt: String = rest.chars().take(EXCERPT_CHARS_MAX).collect();
    format!("{cause}, found {excerpt:?}; {remedy}")
}

/// An object's members, with their values exactly as written.
struct Fields<'a>(Vec<(Name<'a>, &'a RawValue)>);

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().rev().find(|(own, _)| own.0 == name).map(|(_, value)| *value)
    }

    fn record(&self) -> Result<Write> {
        let (mut key, mut value, mut partition_key) = (None, None, None);
        for (Name(name), raw) in &self.0 {
            let (slot, bytes) = match &**name {
                "version" => continue,
                "partition_key" | "partition_key_base64" if raw.get() == "null" => continue,
                "key" => (&mut key, key_text(name, raw)?),
                "value" => (&mut value, text(name, raw)?),
                "partition_key" => (&mut partition_key, key_text(name, raw)?),
                "key_base64" => (&mut key, base64(name, raw)?),
                "value_base64" => (&mut value, base64(name, raw)?),
                "partition_key_base64" => (&mut partition_key, base64(name, raw)?),
                _ => {
                    return Err(format!(
                        "its field {name:.40?} is not part of a record, and would be lost; {DOCUMENTS_HINT}"
                    ));
                }
            };
            if slot.replace(bytes).is_some() {
                return Err(format!("it gives {:?} twice", name.trim_end_matches("_base64")));
            }
        }
        let missing = |name| format!("it has no field {name:?}; {DOCUMENTS_HINT}");
        let (key, value) = (key.ok_or_else(|| missing("key"))?, value.ok_or_else(|| missing("value"))?);
        Ok(Write::put(Key { key: &key, partition_key: partition_key.as_deref() }, value))
    }
}

/// A string's contents, or any other value's JSON text.
fn text<'a>(name: &str, raw: &'a RawValue) -> Result<Cow<'a, [u8]>> {
    let json = raw.get();
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Ok(json.as_bytes().into()),
        Some(contents) if !contents.contains('\\') => Ok(contents.as_bytes().into()),
        Some(_) => serde_json::from_str::<String>(json)
            .map(|unescaped| unescaped.into_bytes().into())
            .map_err(|_| format!("its field {name:?} has a \\u escape that is only half of a character")),
    }
}

fn key_text<'a>(name: &str, raw: &'a RawValue) -> Result<Cow<'a, [u8]>> {
    if !raw.get().starts_with(|first: char| first == '"' || first == '-' || first.is_ascii_digit()) {
        return Err(format!("its field {name:?} must be a string or a number"));
    }
    text(name, raw)
}

fn base64<'a>(name: &str, raw: &RawValue) -> Result<Cow<'a, [u8]>> {
    if !raw.get().starts_with('"') {
        return Err(format!("its field {name:?} must be a string"));
    }
    let decoded = BASE64_STANDARD.decode(text(name, raw)?);
    decoded.map(Cow::from).map_err(|error| format!("its field {name:?} is not Base64: {error}"))
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> std::result::Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
