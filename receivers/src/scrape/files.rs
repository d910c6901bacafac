//! Discovers scrape targets from files, in the format of Prometheus's `file_sd`.
//!
//! Each poll opens every file by its path and compares the text with the last poll's. This sees a
//! change however it was made: in place, by a rename, by swapping a symbolic link in the path, or
//! over a network file system.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, read_text};
use parking_lot::Mutex;

use super::group::Group;
use super::source::{Source, TargetList};

/// The most bytes that all of a receiver's target files may have together.
const MAX_BYTES: u64 = 64 << 20;
/// The least that a file counts towards [`MAX_BYTES`], which bounds the number of files too.
const MIN_FILE_BYTES: u64 = 1 << 10;
/// How many times a YAML file's size counts towards [`MAX_BYTES`], for the memory that parsing
/// takes.
const YAML_WEIGHT: u64 = 16;

/// The validated glob patterns of `file_sd`, resolved against the config's folder.
pub(super) struct Patterns(Vec<String>);

impl Patterns {
    pub(super) fn new(given: &[String], context: &Context<'_>) -> Result<Self, ConfigError> {
        let folder = PathBuf::from(glob::Pattern::escape(&context.directory.to_string_lossy()));
        let mut patterns = Vec::new();
        for (index, text) in given.iter().enumerate() {
            let invalid = |cause| {
                let fix = "write a path or a pattern, such as \"targets/*.json\"";
                ConfigError::new("", cause, fix).within("file_sd", index)
            };
            let pattern = folder.join(text).to_string_lossy().into_owned();
            if let Err(error) = glob::glob(&pattern) {
                return Err(invalid(error.msg));
            }
            if format(Path::new(text)).is_none() {
                return Err(invalid("it does not end in .json, .yml or .yaml"));
            }
            patterns.push(pattern);
        }
        Ok(Self(patterns))
    }
}

enum Format {
    Json,
    Yaml,
}

/// Tells a target file's format by its extension.
fn format(path: &Path) -> Option<Format> {
    match &*path.extension()?.to_str()?.to_ascii_lowercase() {
        "json" => Some(Format::Json),
        "yml" | "yaml" => Some(Format::Yaml),
        _ => None,
    }
}

fn parse(path: &Path, text: &str) -> Result<Arc<[Group]>, String> {
    let groups: Option<Vec<Group>> = match format(path) {
        Some(Format::Json) => serde_json::from_str(text).map_err(|error| error.to_string())?,
        _ => super::yaml::groups(text).map_err(|error| error.to_string())?,
    };
    Ok(groups.unwrap_or_default().into())
}

/// What is known of one target file.
#[derive(Default)]
struct File {
    /// The hash of the text that was last read. `None` if the last read failed.
    hash: Option<u64>,
    /// Why the file could not be read or parsed at the last poll.
    error: Option<String>,
    /// The groups in the last version of the file that could be parsed.
    groups: Arc<[Group]>,
}

struct State {
    patterns: Patterns,
    max_bytes: u64,
    files: BTreeMap<PathBuf, File>,
    hasher: RandomState,
}

/// The targets of all the files that a receiver's `file_sd` patterns match.
pub(super) struct FileSource(Arc<Mutex<State>>);

impl FileSource {
    pub(super) fn new(patterns: Patterns, memory_limit: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            patterns,
            max_bytes: MAX_BYTES.min(memory_limit as u64 / 8),
            files: BTreeMap::new(),
            hasher: RandomState::new(),
        })))
    }
}

impl Source for FileSource {
    const MECHANISM: &str = "file";
    const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(5);

    async fn refresh(&mut self, errors: &mut Vec<String>) -> Option<Vec<TargetList>> {
        let state = self.0.clone();
        let reading = tokio::task::spawn_blocking(move || {
            let mut errors = Vec::new();
            let lists = state.lock().read(&mut errors);
            (lists, errors)
        });
        let (lists, read_errors) = reading.await.ok()?;
        errors.extend(read_errors);
        lists
    }
}

impl State {
    /// Returns the paths that the patterns match. A folder that cannot be listed keeps the files
    /// that it had before.
    fn matching_paths(&self, errors: &mut Vec<String>) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        for pattern in &self.patterns.0 {
            let mut has_match = false;
            for found in glob::glob(pattern).into_iter().flatten() {
                has_match = true;
                match found {
                    Ok(path) => {
                        paths.insert(path);
                    }
                    Err(error) => {
                        let folder = error.path();
                        errors.push(format!("cannot list {}: {}", folder.display(), error.error()));
                        let known = self.files.keys().filter(|path| path.starts_with(folder));
                        paths.extend(known.cloned());
                    }
                }
            }
            // A wildcard may well match nothing, but a missing plain path is likely to be misspelt.
            if !has_match && !pattern.contains(['*', '?', '[']) {
                errors.push(format!("there is no file {pattern}, so it lists no targets"));
            }
        }
        paths
    }

    /// Reads every matching file, and returns all files' targets if any file has changed or gone.
    fn read(&mut self, errors: &mut Vec<String>) -> Option<Vec<TargetList>> {
        let paths = self.matching_paths(errors);
        let files_before = self.files.len();
        self.files.retain(|path, _| paths.contains(path));
        let mut has_changed = self.files.len() < files_before;
        let mut bytes_left = self.max_bytes;
        for path in paths {
            let file = self.files.entry(path.clone()).or_default();
            match read_within_budget(&path, &mut bytes_left) {
                Ok(text) => has_changed |= file.update(&path, &text, self.hasher.hash_one(&text)),
                Err(cause) => {
                    file.hash = None;
                    file.error = Some(cause.to_string());
                }
            }
            if let Some(cause) = &file.error {
                let cause: String = cause.chars().filter(|c| !c.is_control()).take(300).collect();
                let path = path.display();
                errors
                    .push(format!("cannot use {path}, so its targets stay as they were: {cause}"));
            }
        }
        if !has_changed {
            return None;
        }
        let lists = self.files.iter().map(|(path, file)| TargetList {
            source: path.to_string_lossy().into(),
            groups: file.groups.clone(),
        });
        Some(lists.collect())
    }
}

impl File {
    /// Parses the file's `text`, unless its `hash` is unchanged. Returns whether the file's groups
    /// were replaced.
    fn update(&mut self, path: &Path, text: &str, hash: u64) -> bool {
        if self.hash == Some(hash) {
            return false;
        }
        self.hash = Some(hash);
        match parse(path, text) {
            Ok(groups) => {
                self.groups = groups;
                self.error = None;
                true
            }
            Err(error) => {
                self.error = Some(error);
                false
            }
        }
    }
}

/// Reads a target file if its weighted size fits in `bytes_left`, and deducts that size.
fn read_within_budget(path: &Path, bytes_left: &mut u64) -> std::io::Result<String> {
    let metadata = path.metadata()?;
    // Refuse anything but a plain file: opening a named pipe would block until something writes to
    // it.
    if !metadata.is_file() {
        return Err(std::io::Error::other("it is not a plain file"));
    }
    let weight = if matches!(format(path), Some(Format::Json)) { 1 } else { YAML_WEIGHT };
    let left = bytes_left.checked_sub(metadata.len().saturating_mul(weight).max(MIN_FILE_BYTES));
    let cause = "the files come to over 64 MiB or an eighth of `memory_limit`, with YAML counted \
                 16 times";
    *bytes_left = left.ok_or_else(|| std::io::Error::other(cause))?;
    read_text(path)
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks the parser of `file_sd` files: whatever a target's labels hold, its URL has the
    /// listed host, and no label that begins with `__` reaches its series.
    pub fn target_file(bytes: &[u8]) -> bool {
        let name = if bytes.starts_with(b"[") { "a.json" } else { "a.yml" };
        let groups = parse(Path::new(name), &String::from_utf8_lossy(bytes)).unwrap_or_default();
        let mut has_target = false;
        for group in groups.iter() {
            for address in group.addresses() {
                let Ok(spec) = group.target(address, &BTreeMap::new()) else { continue };
                let host = address.split([':', ']']).next().unwrap_or_default();
                assert!(
                    host.contains('[') || spec.url.host_and_port().starts_with(&format!("{host}:"))
                );
                assert!(spec.labels.get("instance").is_some());
                assert!(
                    spec.labels
                        .pairs()
                        .all(|(name, _)| !name.is_empty() && !name.starts_with("__"))
                );
                has_target = true;
            }
        }
        has_target
    }
}
