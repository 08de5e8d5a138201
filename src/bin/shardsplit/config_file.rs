//! The TOML file that `serve --config` names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::args::Settings;
use crate::failure::{Failure, Result};
use crate::input_format::{InputFormat, detect_encoding};
use crate::paths::resolve_path;

const CONFIG_BYTES_MAX: u64 = 1 << 20;

/// Parses the file at `path`. A relative path in it is relative to the file's directory.
pub fn read_settings(path: &Path) -> Result<Settings> {
    let invalid = |cause: &str| Failure::usage(format_args!("{}: {cause}", path.display()));
    let mut bytes = Vec::new();
    let result = File::open(path).and_then(|file| file.take(CONFIG_BYTES_MAX).read_to_end(&mut bytes));
    result.map_err(|error| invalid(&error.to_string()))?;
    if bytes.len() as u64 == CONFIG_BYTES_MAX {
        return Err(invalid("a configuration file must be smaller than 1 MiB"));
    }
    if let Some(InputFormat { name, conversion }) = detect_encoding(&bytes) {
        return Err(invalid(&format!(
            "the file is {name}, not TOML in UTF-8; convert it with `{conversion}`"
        )));
    }
    let count_newlines = |offset| bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let invalid_at = |offset, cause: &str| invalid(&format!("line {}: {cause}", count_newlines(offset) + 1));
    let text = str::from_utf8(&bytes)
        .map_err(|error| invalid_at(error.valid_up_to(), "invalid UTF-8; save the file as UTF-8"))?;
    // The parser's own message quotes the line, which may contain a token.
    let mut settings: Settings = toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(count_newlines(offset)).unwrap_or_default();
        // Text that is pasted from a web page has spaces and quotes that look like ASCII.
        let is_lookalike = |character: &char| {
            !character.is_ascii() && (character.is_whitespace() || "‘’“”".contains(*character))
        };
        let hint = line.chars().find(is_lookalike).map_or_else(String::new, |character| {
            format!("; replace U+{:04X} with an ASCII space or quote", u32::from(character))
        });
        invalid_at(offset, &format!("{}{hint}", error.message()))
    })?;
    for setting in settings.paths() {
        *setting = resolve_path(setting, &path.with_file_name("")).map_err(|cause| invalid(&cause))?;
    }
    Ok(settings)
}
