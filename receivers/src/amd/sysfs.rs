//! Reads sysfs files, and turns each failure into the reason why a reading is missing.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::devices::Missing;

/// The most bytes read from a file. A real sysfs file is one memory page at most.
const MAX_FILE: u64 = 64 << 10;

pub(super) type Reading = Result<f64, Missing>;

pub(super) fn bytes(path: &Path) -> Result<Vec<u8>, Missing> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(match error.kind() {
            ErrorKind::NotFound | ErrorKind::Unsupported | ErrorKind::InvalidInput => {
                Missing::Unsupported
            }
            // Any other error is a failed reading. That includes EPERM and EBUSY, which a GPU gives
            // while it is being reset.
            _ => Missing::Failed,
        }),
    }
}

/// A file's text, trimmed. An empty file counts as unsupported.
pub(super) fn text(path: &Path) -> Result<String, Missing> {
    let bytes = bytes(path)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0' || c == '\u{feff}');
    if text.is_empty() { Err(Missing::Unsupported) } else { Ok(text.into()) }
}

pub(super) fn number(path: &Path) -> Reading {
    text(path)?.parse::<i64>().map(|number| number as f64).map_err(|_| Missing::Failed)
}

/// The value of a `KEY=value` line in the text of a `uevent` file.
pub(super) fn uevent_value<'a>(uevent: &'a str, key: &str) -> Option<&'a str> {
    uevent.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).map(str::trim)
}

/// The paths in a directory. Empty if the directory cannot be read.
pub(super) fn entries(directory: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(directory) else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}
