//! The text of a config, and where the text came from.

use std::path::{Path, PathBuf};

use gpupipe_pipeline::config::{FileCache, read_text};

/// A config's path and text, with the contents of the files that the config names.
#[derive(Clone)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub text: String,
    /// The files that the config names, such as relabel rules, as they were when first read.
    pub files: FileCache,
}

impl Source {
    pub(crate) fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { path: path.into(), text: text.into(), files: FileCache::default() }
    }

    /// Reads a config file. The error is a message that is ready to print.
    pub(crate) fn read(path: &Path) -> Result<Self, String> {
        match read_text(path) {
            Ok(text) => Ok(Self::new(path, text)),
            Err(error) => Err(format!("error: cannot read {}: {error}", path.display())),
        }
    }

    /// The folder at which the config's relative paths start.
    pub(super) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }
}
