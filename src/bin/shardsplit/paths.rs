//! Tilde expansion. No shell expands a path in a configuration file or in `--flag=~/path`.

use std::any::TypeId;
use std::env;
use std::path::{Path, PathBuf};

use clap::Command;
use clap::builder::{PathBufValueParser, TypedValueParser};

/// Applies [`resolve_path`] to every path argument of `command` and of its subcommands.
pub fn resolve_path_arguments(command: Command) -> Command {
    let parser = PathBufValueParser::new().try_map(|path| resolve_path(&path, Path::new("")));
    let command = command.mut_args(|argument| {
        let is_path = argument.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        if is_path { argument.value_parser(parser.clone()) } else { argument }
    });
    command.mut_subcommands(resolve_path_arguments)
}

/// Replaces a leading `~` with the home directory, and joins any other relative path to `base_directory`.
///
/// A leading `~user` or `$VARIABLE` is an error unless a file has that name, since taking it
/// literally would create a directory that the user did not intend.
pub fn resolve_path(path: &Path, base_directory: &Path) -> Result<PathBuf, String> {
    let first_component =
        path.iter().next().ok_or("a path is empty; give it a value, or omit the setting")?;
    let literal_path = base_directory.join(path);
    let literal_hint = format!("for a relative path with this name, write ./{}", path.display());
    if let Ok(suffix) = path.strip_prefix("~") {
        // Expanding it silently would replace an existing store with an empty one.
        if literal_path.exists() {
            return Err(format!(
                "{} exists in a directory named `~`; move it to the home directory, or, {literal_hint}",
                literal_path.display()
            ));
        }
        let home_directory = env::home_dir().ok_or("cannot expand `~`: HOME is not set")?;
        return Ok(home_directory.join(suffix));
    }
    let is_shell_syntax = matches!(first_component.as_encoded_bytes(), [b'~' | b'$', ..]);
    if is_shell_syntax && !base_directory.join(first_component).exists() {
        return Err(format!(
            "cannot expand `{}`: write an absolute path or one that starts with `~/`, or, {literal_hint}",
            first_component.display()
        ));
    }
    Ok(literal_path)
}
