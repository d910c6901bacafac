//! Targets from files, in the format of Prometheus's `file_sd`.
//!
//! Each round opens every file by its path and compares its text, which sees a change however it was
//! made: in place, by a rename, by swapping a link on the way, or over a network file system.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{ConfigError, read_text};
use parking_lot::Mutex;

use super::discovery::{List, Source};
use super::group::Group;

/// Of all files together. Each counts as [`LEAST_BYTES`] or more, which bounds their number too.
const MAX_BYTES: u64 = 64 << 20;
const LEAST_BYTES: u64 = 1 << 10;
/// A byte of YAML counts as this many, for the memory that reading it takes.
const YAML_WEIGHT: u64 = 16;

pub(super) struct Patterns(Vec<String>);

impl Patterns {
    pub(super) fn new(given: &[String], context: &Context<'_>) -> Result<Self, ConfigError> {
        let folder = PathBuf::from(glob::Pattern::escape(&context.directory.to_string_lossy()));
        let pattern = |(at, text): (usize, &String)| {
            let pattern = folder.join(text).to_string_lossy().into_owned();
            let cause = match glob::glob(&pattern) {
                Ok(_) if format(Path::new(text)).is_some() => return Ok(pattern),
                Ok(_) => "it does not end in .json, .yml or .yaml",
                Err(error) => error.msg,
            };
            let fix = "write a path or a pattern, such as \"targets/*.json\"";
            Err(ConfigError::new("", cause, fix).within("file_sd", at))
        };
        given.iter().enumerate().map(pattern).collect::<Result<_, _>>().map(Self)
    }
}

enum Format {
    Json,
    Yaml,
}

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

#[derive(Default)]
struct File {
    /// Of the text that was last read, and why that could not be used.
    hash: Option<u64>,
    fault: Option<String>,
    /// Of the last text that could.
    groups: Arc<[Group]>,
}

struct State {
    patterns: Patterns,
    max_bytes: u64,
    files: BTreeMap<PathBuf, File>,
    hasher: RandomState,
}

pub(super) struct Files(Arc<Mutex<State>>);

impl Files {
    pub(super) fn new(patterns: Patterns, memory_limit: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            patterns,
            max_bytes: MAX_BYTES.min(memory_limit as u64 / 8),
            files: BTreeMap::new(),
            hasher: RandomState::new(),
        })))
    }
}

impl Source for Files {
    const MECHANISM: &str = "file";
    const REFRESH: Duration = Duration::from_secs(5);

    async fn ask(&mut self, faults: &mut Vec<String>) -> Option<Vec<List>> {
        let (state, mut own) = (self.0.clone(), Vec::new());
        let reading = tokio::task::spawn_blocking(move || (state.lock().read(&mut own), own));
        let lists;
        (lists, *faults) = reading.await.ok()?;
        lists
    }
}

impl State {
    fn paths(&self, faults: &mut Vec<String>) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        for pattern in &self.patterns.0 {
            let mut is_unmatched = true;
            for found in glob::glob(pattern).into_iter().flatten() {
                is_unmatched = false;
                match found {
                    Ok(path) => paths.extend([path]),
                    Err(error) => {
                        let folder = error.path();
                        faults.push(format!("cannot list {}: {}", folder.display(), error.error()));
                        paths.extend(
                            self.files.keys().filter(|own| own.starts_with(folder)).cloned(),
                        );
                    }
                }
            }
            // A pattern may well match nothing, but a plain path is more likely to be misspelt.
            if is_unmatched && !pattern.contains(['*', '?', '[']) {
                faults.push(format!("there is no file {pattern}, so it lists no targets"));
            }
        }
        paths
    }

    fn read(&mut self, faults: &mut Vec<String>) -> Option<Vec<List>> {
        let (paths, before) = (self.paths(faults), self.files.len());
        self.files.retain(|path, _| paths.contains(path));
        let (mut has_changed, mut room) = (self.files.len() < before, self.max_bytes);
        for path in paths {
            let file = self.files.entry(path.clone()).or_default();
            match text_within(&path, &mut room).map(|text| (self.hasher.hash_one(&text), text)) {
                Ok((hash, _)) if file.hash == Some(hash) => {}
                Ok((hash, text)) => {
                    file.hash = Some(hash);
                    file.fault = parse(&path, &text).map(|groups| file.groups = groups).err();
                    has_changed |= file.fault.is_none();
                }
                Err(cause) => (file.hash, file.fault) = (None, Some(cause.to_string())),
            }
            faults.extend(file.fault.iter().map(|cause| {
                let cause: String = cause.chars().filter(|c| !c.is_control()).take(300).collect();
                format!("cannot use {}, so its targets stay as they were: {cause}", path.display())
            }));
        }
        let list = |(path, file): (&PathBuf, &File)| List {
            source: path.to_string_lossy().into(),
            groups: file.groups.clone(),
        };
        has_changed.then(|| self.files.iter().map(list).collect())
    }
}

fn text_within(path: &Path, room: &mut u64) -> std::io::Result<String> {
    let found = path.metadata()?;
    // Opening a pipe would wait for its writer.
    if !found.is_file() {
        return Err(std::io::Error::other("it is not a plain file"));
    }
    let weight = if matches!(format(path), Some(Format::Json)) { 1 } else { YAML_WEIGHT };
    let left = room.checked_sub(found.len().saturating_mul(weight).max(LEAST_BYTES));
    let cause = "the files come to over 64 MiB or an eighth of `memory_limit`, with YAML counted \
                 16 times";
    *room = left.ok_or_else(|| std::io::Error::other(cause))?;
    read_text(path)
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// A target is at its address whatever its labels hold, and shows none of the internal ones.
    pub fn target_file(bytes: &[u8]) -> bool {
        let name = if bytes.starts_with(b"[") { "a.json" } else { "a.yml" };
        let groups = parse(Path::new(name), &String::from_utf8_lossy(bytes)).unwrap_or_default();
        let mut has_target = false;
        for group in groups.iter() {
            for address in group.addresses() {
                let Ok(spec) = group.spec(address, &BTreeMap::new()) else { continue };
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
