//! Certificates and secrets that follow their files.
//!
//! - Files are compared by content and opened by name, so a swap of symlinks is a change like any.
//! - A change counts once two readings in a row agree, so a file that is being written is not used.
//! - A change that cannot be used leaves the old value in place, and is logged once.
//! - A thread does the reading, so a slow disk holds up no request.
//! - No message quotes a file, nor a path that cannot be opened: it may be the secret itself,
//!   written under the wrong key.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpupipe_pipeline::component::{Context, StartError};
use gpupipe_pipeline::config::{ConfigError, Step, read_text};
use gpupipe_pipeline::metrics::Meter;
use parking_lot::{Mutex, RwLock};

const POLL: Duration = Duration::from_secs(1);
/// Many times a system's whole bundle of certificates.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The way to a key, from its component's table.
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

/// A file that a key names.
pub(super) struct File {
    key_path: KeyPath,
    path: PathBuf,
    is_revocable: bool,
}

impl File {
    /// Once it has been read, its removal counts as emptying it.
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

/// What a file holds.
pub(super) struct FileText<'a> {
    file: &'a File,
    pub text: &'a str,
}

impl FileText<'_> {
    pub(super) fn path(&self) -> std::path::Display<'_> {
        self.file.path.display()
    }

    /// `cause` continues a sentence that begins with the path.
    pub(super) fn error(&self, cause: impl std::fmt::Display, fix: &str) -> ConfigError {
        self.file.key_path.error(format!("{} {cause}", self.path()), fix)
    }
}

/// The present value of a setting. It is `None` only until [`Watcher::start`] has succeeded.
pub(super) struct Reloadable<T>(Arc<RwLock<Option<Arc<T>>>>);

impl<T> Reloadable<T> {
    pub(super) fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Some(Arc::new(value)))))
    }

    pub(super) fn get(&self) -> Option<Arc<T>> {
        self.0.read().clone()
    }
}

type Apply = Box<dyn Fn(&[String], &[File]) -> Result<(), ConfigError> + Send>;
/// The texts, or why there are none.
type Reading = Result<Vec<String>, String>;

/// Files that make one value together.
struct Group {
    files: Vec<File>,
    apply: Apply,
    /// The last reading that was adopted or refused.
    processed: Option<Reading>,
    /// One that differs from it, and has been seen once.
    pending: Option<Reading>,
}

impl Group {
    /// The outer error is a file that cannot be read, and the inner one that cannot be used.
    fn load(&mut self) -> Result<Result<(), ConfigError>, (ErrorKind, ConfigError)> {
        let read = |file: &File| file.read().map_err(|e| (e.kind(), file.unreadable(&e)));
        let texts: Vec<_> = self.files.iter().map(read).collect::<Result<_, _>>()?;
        Ok((self.apply)(&texts, &self.files).map(|()| self.processed = Some(Ok(texts))))
    }

    /// `None` if nothing has changed for good.
    fn refresh(&mut self) -> Option<Result<(), String>> {
        let read = |file: &File| match file.read() {
            Err(error) if error.kind() == ErrorKind::NotFound && file.is_revocable => Ok("".into()),
            other => other.map_err(|error| file.unreadable(&error).cause),
        };
        let reading = Some(self.files.iter().map(read).collect::<Reading>());
        if reading == self.processed || reading != self.pending {
            self.pending = reading.filter(|reading| Some(reading) != self.processed.as_ref());
            return None;
        }
        self.processed = self.pending.take();
        let texts = self.processed.clone()?;
        Some(texts.and_then(|texts| (self.apply)(&texts, &self.files).map_err(|e| e.cause)))
    }
}

/// The files of one component.
pub(super) struct Watcher {
    meter: Meter,
    directory: PathBuf,
    groups: Arc<Mutex<Vec<Group>>>,
    is_started: AtomicBool,
}

impl Watcher {
    pub(super) fn new(context: &Context<'_>) -> Self {
        let (groups, is_started) = Default::default();
        let directory = context.directory.into();
        Self { meter: context.meter.clone(), directory, groups, is_started }
    }

    pub(super) fn name(&self) -> &str {
        self.meter.name()
    }

    /// `None` for an empty path, which is what `${VAR:-}` leaves.
    pub(super) fn file(&self, key_path: KeyPath, path: &Path) -> Option<File> {
        let file = File { key_path, path: self.directory.join(path), is_revocable: false };
        (!path.as_os_str().is_empty()).then_some(file)
    }

    /// What `parse` makes of `files`. One that is missing or forbidden draws only a warning, since
    /// a config is often checked away from its secrets.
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
            Ok(outcome) => outcome?,
            Err((ErrorKind::NotFound | ErrorKind::PermissionDenied, error)) => {
                tracing::warn!("`{}`: {error}. It is not checked, and `run` needs it", self.name());
            }
            Err((_, error)) => return Err(error),
        }
        self.groups.lock().push(group);
        Ok(live)
    }

    /// Reads what could not be read before, and follows every file until this is dropped.
    pub(super) fn start(&self) -> Result<(), StartError> {
        if self.is_started.load(Relaxed) {
            return Ok(());
        }
        let mut groups = self.groups.lock();
        for group in groups.iter_mut().filter(|group| group.processed.is_none()) {
            let loaded = group.load().unwrap_or_else(|(_, error)| Err(error));
            loaded.map_err(|error| StartError(format!("{}; {}", error.cause, error.fix)))?;
        }
        if !groups.is_empty() && !self.is_started.swap(true, Relaxed) {
            let (groups, meter) = (Arc::downgrade(&self.groups), self.meter.clone());
            let thread = std::thread::Builder::new().name("secret-files".into());
            let spawned = thread.spawn(move || follow(&groups, &meter));
            spawned.map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        }
        Ok(())
    }
}

fn follow(groups: &Weak<Mutex<Vec<Group>>>, meter: &Meter) {
    let help = "Changes to certificate and secret files, by whether they could be used.";
    let [used, refused] = ["used", "refused"]
        .map(|result| meter.counter("gpupipe_secret_changes_total", help, &[("result", result)]));
    loop {
        std::thread::sleep(POLL);
        let Some(groups) = groups.upgrade() else { return };
        for group in groups.lock().iter_mut() {
            let name = meter.name();
            match group.refresh() {
                None => {}
                Some(Ok(())) => {
                    tracing::info!("`{name}`: reloaded {}", group.files[0].path.display());
                    used.add(1);
                }
                Some(Err(cause)) => {
                    tracing::warn!("`{name}`: {cause}. What was read before stays in use");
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
            |[own]: [FileText<'_>; 1]| own.text.parse::<u32>().map_err(|e| own.error(e, ""));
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
