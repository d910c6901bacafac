//! How a component is built from its table in the config file.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::config::{ConfigError, FileCache};
use crate::metrics::Meter;
use crate::shard::Shard;

/// What a component is given when it is built.
pub struct Context<'a> {
    /// The component's name, metrics and log span.
    pub meter: Meter,
    /// The folder of the config file.
    pub directory: &'a Path,
    /// Reads the files that [`Config::files`] names.
    pub files: FileCache,
    /// The part of the pipeline's input that a processor sees.
    pub shard: Shard,
}

impl<'a> Context<'a> {
    /// Creates a context with an empty file cache, for input that is not sharded.
    pub fn new(meter: Meter, directory: &'a Path) -> Self {
        Self { meter, directory, files: FileCache::default(), shard: Shard::default() }
    }

    /// Resolves a path from the config. A relative path starts at the config file's folder.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.directory.join(path)
    }

    /// Resolves a path from the config, or returns `None` if the path is empty, as `${VAR:-}` can
    /// leave it.
    pub fn resolve_unless_empty(&self, path: &Path) -> Option<PathBuf> {
        if path.as_os_str().is_empty() { None } else { Some(self.resolve(path)) }
    }
}

/// A component's table in the config. `C` is `dyn Receiver`, `dyn Processor` or `dyn Exporter`.
pub trait Config<C: ?Sized>: DeserializeOwned {
    /// The keys under which `${…}` is plain text, and not an environment variable.
    const LITERAL_KEYS: &'static [&'static str] = &[];

    /// Lists the files that building reads. A change in such a file is a change of the config.
    fn files(&self) -> Vec<&Path> {
        Vec::new()
    }

    /// Validates the config and makes the component.
    fn build(self, context: &Context<'_>) -> Result<Box<C>, ConfigError>;
}
