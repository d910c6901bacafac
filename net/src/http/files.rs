//! Reloads certificates and secrets when their files change.
//!
//! - Files are opened by name and compared by content, so swapping a symlink counts as a change.
//! - A change is applied once two reads in a row agree, so a half-written file is not used.
//! - An invalid change leaves the old value in place, and is logged once.
//! - A separate thread reads the files, so a slow disk delays no request.
//! - No message quotes a file's content, or a path that cannot be opened: such a path may be the
//!   secret itself, written under the wrong key.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpupipe_pipeline::component::{Context, StartError};
use gpupipe_pipeline::config::{ConfigError, Step, read_text};
use gpupipe_pipeline::metrics::Meter;
use parking_lot::{Mutex, RwLock};
use tracing::Span;

const POLL: Duration = Duration::from_secs(1);
/// The largest certificate or secret file. It is many times a system's whole CA bundle.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The path of a config key within its component's table, such as `auth[1].password_file`.
#[derive(Clone, Default)]
pub(super) struct KeyPath(Vec<Step>);

impl KeyPath {
    pub(super) fn of(key: &'static str) -> Self {
        Self::default().key(key)
    }

    pub(super) fn key(&self, key: &'static str) -> Self {
        Self([&self.0[..], &[Step::Key(key)]].concat())
    }

    pub(super) fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }

    pub(super) fn error(&self, cause: impl Into<String>, fix: impl Into<String>) -> ConfigError {
        ConfigError { path: self.0.clone(), cause: cause.into(), fix: fix.into() }
    }

    fn dotted(&self) -> String {
        let step = |step: &Step| match step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => format!("[{index}]"),
        };
        self.0.iter().map(step).collect::<String>().trim_start_matches('.').to_owned()
    }
}

/// A file that a config key names.
pub(super) struct File {
    key_path: KeyPath,
    path: PathBuf,
    is_revocable: bool,
}

impl File {
    /// Makes the file's removal, after its first read, count as emptying it.
    pub(super) fn revocable(self) -> Self {
        Self { is_revocable: true, ..self }
    }

    fn read(&self) -> io::Result<String> {
        match std::fs::metadata(&self.path)? {
            about if !about.is_file() => Err(io::Error::other("it is not a regular file")),
            about if about.len() > MAX_FILE_BYTES => {
                Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20)))
            }
            _ => read_text(&self.path),
        }
    }

    fn unreadable(&self, error: &io::Error) -> ConfigError {
        let cause =
            format!("cannot read the file that `{}` names: {error}", self.key_path.dotted());
        self.key_path.error(cause, "check the path; a relative one starts at the config's folder")
    }
}

/// A file's content, with the file's name for error messages.
pub(super) struct FileText<'a> {
    file: &'a File,
    pub text: &'a str,
}

impl FileText<'_> {
    pub(super) fn path(&self) -> std::path::Display<'_> {
        self.file.path.display()
    }

    /// An error about this file. `cause` continues a sentence that begins with the file's path.
    pub(super) fn error(&self, cause: impl std::fmt::Display, fix: &str) -> ConfigError {
        self.file.key_path.error(format!("{} {cause}", self.path()), fix)
    }
}

/// The current value of a setting that may come from a file. The value is missing only if the file
/// could not be read and [`Watcher::start`] has not yet succeeded.
pub(super) struct Reloadable<T>(Arc<RwLock<Option<Arc<T>>>>);

impl<T> Reloadable<T> {
    pub(super) fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Some(Arc::new(value)))))
    }

    pub(super) fn get(&self) -> Option<Arc<T>> {
        self.0.read().clone()
    }
}

/// A callback that parses the contents of related files, such as a certificate and its key, and
/// stores the value that they make.
type Apply = Box<dyn Fn(&[String], &[File]) -> Result<(), ConfigError> + Send>;
/// The contents of related files, such as a certificate and its key, or why they could not be read.
type Reading = Result<Vec<String>, String>;

/// Why a group of files gave no value.
enum LoadError {
    Unreadable(ErrorKind, ConfigError),
    Invalid(ConfigError),
}

/// Files that make one value together, such as a certificate and its key.
struct Group {
    files: Vec<File>,
    apply: Apply,
    /// The contents that the files had when they were last applied, or refused as invalid.
    processed: Option<Reading>,
    /// Changed contents that have been read once, and wait for a second read to confirm them.
    pending: Option<Reading>,
}

impl Group {
    /// Reads and applies the files for the first time.
    fn load(&mut self) -> Result<(), LoadError> {
        let mut texts = Vec::new();
        for file in &self.files {
            match file.read() {
                Ok(text) => texts.push(text),
                Err(error) => {
                    return Err(LoadError::Unreadable(error.kind(), file.unreadable(&error)));
                }
            }
        }
        (self.apply)(&texts, &self.files).map_err(LoadError::Invalid)?;
        self.processed = Some(Ok(texts));
        Ok(())
    }

    /// Reads the files again, and applies a confirmed change. Returns `None` if there is none.
    fn refresh(&mut self) -> Option<Result<(), String>> {
        let read = |file: &File| match file.read() {
            Err(error) if error.kind() == ErrorKind::NotFound && file.is_revocable => Ok("".into()),
            other => other.map_err(|error| file.unreadable(&error).cause),
        };
        let reading = Some(self.files.iter().map(read).collect::<Reading>());
        if reading == self.processed {
            self.pending = None;
            return None;
        }
        if reading != self.pending {
            self.pending = reading;
            return None;
        }
        self.processed = self.pending.take();
        let texts = self.processed.clone()?;
        Some(texts.and_then(|texts| (self.apply)(&texts, &self.files).map_err(|e| e.cause)))
    }
}

/// Watches the certificate and secret files of one component.
pub(super) struct Watcher {
    meter: Meter,
    directory: PathBuf,
    groups: Arc<Mutex<Vec<Group>>>,
    is_started: AtomicBool,
}

impl Watcher {
    pub(super) fn new(context: &Context<'_>) -> Self {
        Self {
            meter: context.meter.clone(),
            directory: context.directory.into(),
            groups: Arc::default(),
            is_started: AtomicBool::new(false),
        }
    }

    /// The log span of the component that the files belong to.
    pub(super) fn span(&self) -> &Span {
        self.meter.span()
    }

    /// Resolves `path` against the config's folder. Returns `None` for an empty path, which is what
    /// `${VAR:-}` leaves.
    pub(super) fn file(&self, key_path: KeyPath, path: &Path) -> Option<File> {
        if path.as_os_str().is_empty() {
            return None;
        }
        Some(File { key_path, path: self.directory.join(path), is_revocable: false })
    }

    /// Parses `files` now, and again whenever they change.
    ///
    /// A missing or forbidden file causes only a warning here, because a config is often checked on
    /// a machine that lacks its secrets.
    pub(super) fn watch<T: Send + Sync + 'static, const N: usize>(
        &self,
        files: [File; N],
        parse: impl Fn([FileText<'_>; N]) -> Result<T, ConfigError> + Send + 'static,
    ) -> Result<Reloadable<T>, ConfigError> {
        let live = Reloadable(Arc::default());
        let value = live.0.clone();
        let apply: Apply = Box::new(move |texts, files| {
            let new =
                parse(std::array::from_fn(|at| FileText { file: &files[at], text: &texts[at] }))?;
            *value.write() = Some(Arc::new(new));
            Ok(())
        });
        let mut group = Group { files: files.into(), apply, processed: None, pending: None };
        match group.load() {
            Ok(()) => {}
            Err(LoadError::Unreadable(
                ErrorKind::NotFound | ErrorKind::PermissionDenied,
                error,
            )) => {
                tracing::warn!(
                    parent: self.span(),
                    "{error}. It is not checked, and `run` needs it"
                );
            }
            Err(LoadError::Unreadable(_, error) | LoadError::Invalid(error)) => return Err(error),
        }
        self.groups.lock().push(group);
        Ok(live)
    }

    /// Reads the files that could not be read before, and starts a thread that polls every file
    /// until the watcher is dropped.
    pub(super) fn start(&self) -> Result<(), StartError> {
        if self.is_started.load(Relaxed) {
            return Ok(());
        }
        let mut groups = self.groups.lock();
        for group in groups.iter_mut().filter(|group| group.processed.is_none()) {
            if let Err(LoadError::Unreadable(_, error) | LoadError::Invalid(error)) = group.load() {
                return Err(StartError(format!("{}; {}", error.cause, error.fix)));
            }
        }
        if !groups.is_empty() && !self.is_started.swap(true, Relaxed) {
            let groups = Arc::downgrade(&self.groups);
            let meter = self.meter.clone();
            let thread = std::thread::Builder::new().name("secret-files".into());
            let spawned = thread.spawn(move || poll_files(&groups, &meter));
            spawned.map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        }
        Ok(())
    }
}

fn poll_files(groups: &Weak<Mutex<Vec<Group>>>, meter: &Meter) {
    let help = "Changes to certificate and secret files, by whether they could be used.";
    let [used, refused] = ["used", "refused"]
        .map(|result| meter.counter("gpupipe_secret_changes_total", help, &[("result", result)]));
    loop {
        std::thread::sleep(POLL);
        let Some(groups) = groups.upgrade() else { return };
        for group in groups.lock().iter_mut() {
            match group.refresh() {
                None => {}
                Some(Ok(())) => {
                    tracing::info!(
                        parent: meter.span(),
                        "reloaded {}",
                        group.files[0].path.display()
                    );
                    used.add(1);
                }
                Some(Err(cause)) => {
                    tracing::warn!(
                        parent: meter.span(),
                        "{cause}. What was read before stays in use"
                    );
                    refused.add(1);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_pipeline::metrics::{Registry, Role};

    use super::*;

    #[test]
    fn a_change_counts_once_it_has_settled_and_only_if_it_can_be_used() {
        let folder = tempfile::tempdir().unwrap();
        let meter = Registry::default().meter(Role::Exporter, "out");
        let watcher = Watcher::new(&Context::new(meter, folder.path()));
        let write = |text| std::fs::write(folder.path().join("n"), text).unwrap();
        write("1");
        let file = watcher.file(KeyPath::of("key"), "n".as_ref()).unwrap();
        let number =
            |[file]: [FileText<'_>; 1]| file.text.parse::<u32>().map_err(|e| file.error(e, ""));
        let live = watcher.watch([file], number).unwrap();

        for (text, outcome, value) in [
            ("1", None, 1),
            ("2", None, 1),
            ("23", None, 1),
            ("23", Some(true), 23),
            ("x", None, 23),
            ("x", Some(false), 23),
            ("x", None, 23),
        ] {
            write(text);
            let found = watcher.groups.lock()[0].refresh().map(|outcome| outcome.is_ok());
            assert_eq!((found, *live.get().unwrap()), (outcome, value), "{text}");
        }
    }
}
