//! A component's state in a file, which is replaced whole or not at all.
//!
//! The file is a version byte, the CRC-32 of the rest in four little-endian bytes, and the state.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_model::Timestamp;
use parking_lot::Mutex;

use super::state_dir::escape;
use crate::component::{Deferred, StartError, Stateful};
use crate::metrics::{Counter, Meter};
use crate::throttle::Throttle;

/// No escaped name ends so, or a receiver's draft could be the file of a processor.
const DRAFT: &str = "new%";
const VERSION: u8 = 1;
const OVERDUE: Duration = Duration::from_secs(10);

pub(super) struct Checkpoint {
    path: PathBuf,
    name: String,
    errors: Counter,
    log: Throttle,
    /// When the write in progress was asked for, and whether it has been counted as overdue.
    writing: Mutex<Option<(Instant, bool)>>,
    /// When the last write was. A shutdown asks for one more without waiting.
    written: Mutex<Option<Instant>>,
}

impl Checkpoint {
    /// Gives `component` what an earlier process left, and makes sure that more can be written. A
    /// processor has a file for each `pipeline`.
    pub(super) fn open(
        state_dir: &Path,
        pipeline: Option<&str>,
        meter: &Meter,
        component: &mut dyn Stateful,
    ) -> Result<Self, StartError> {
        let names: Vec<_> = pipeline.into_iter().chain([meter.name()]).map(escape).collect();
        let folder = state_dir.join("checkpoints");
        let help = "Checkpoints that could not be written, took over ten seconds, or were damaged.";
        let checkpoint = Self {
            path: folder.join(names.join(".")),
            name: format!("{} `{}`", meter.role().word(), meter.name()),
            errors: meter.counter("gpupipe_checkpoint_errors_total", help, &[]),
            log: Throttle::default(),
            writing: Mutex::default(),
            written: Mutex::default(),
        };
        let failed = |error: io::Error| {
            let path = checkpoint.path.display();
            StartError(format!("cannot use {path} ({error}). Check `state_dir`"))
        };
        std::fs::create_dir_all(&folder).map_err(failed)?;
        let draft = checkpoint.beside(DRAFT);
        File::create(&draft).and_then(|_| std::fs::remove_file(&draft)).map_err(failed)?;
        component.attach();
        match std::fs::read(&checkpoint.path) {
            Ok(bytes) => checkpoint.restore(&bytes, component).map_err(failed)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(failed(error)),
        }
        Ok(checkpoint)
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        self.path.with_added_extension(suffix)
    }

    /// Starting afresh is a reset, which queries handle. Not starting would lose more.
    fn restore(&self, bytes: &[u8], component: &mut dyn Stateful) -> io::Result<()> {
        let restored = match bytes.split_first_chunk() {
            Some((&[VERSION, a, b, c, d], state))
                if crc32fast::hash(state).to_le_bytes() == [a, b, c, d] =>
            {
                component.restore(state, Timestamp::now())
            }
            Some((&[VERSION, ..], _)) | None => Err("it is damaged".into()),
            Some((&[version, ..], _)) => {
                Err(format!("it has version {version}, and this gpupipe reads {VERSION}"))
            }
        };
        if let Err(cause) = restored {
            let (name, aside) = (&self.name, self.beside("unread"));
            std::fs::rename(&self.path, &aside)?;
            self.errors.add(1);
            tracing::error!(
                "{name}: starting afresh, and keeping its checkpoint as {}: {cause}",
                aside.display()
            );
        }
        Ok(())
    }

    /// The write of `component`'s state, if that is due. It blocks.
    pub(super) fn next(self: &Arc<Self>, component: &mut dyn Stateful) -> Option<Deferred> {
        let (file, state, asked) = (self.clone(), component.checkpoint()?, Instant::now());
        *self.writing.lock() = Some((asked, false));
        Some(Box::new(move || {
            let mut written = file.written.lock();
            if written.replace(asked).is_none_or(|last| last <= asked) {
                file.write(&state);
            }
            *file.writing.lock() = None;
        }))
    }

    /// Its component gets no tick meanwhile. The rest of the engine does not wait for the disk.
    pub(super) fn is_writing(&self) -> bool {
        let mut writing = self.writing.lock();
        if let Some((_, is_counted @ false)) =
            writing.as_mut().filter(|(asked, _)| asked.elapsed() > OVERDUE)
        {
            *is_counted = true;
            self.errors.add(1);
            tracing::error!(
                "{}: writing {} hangs, and its output waits",
                self.name,
                self.path.display()
            );
        }
        writing.is_some()
    }

    fn write(&self, state: &[u8]) {
        let draft = self.beside(DRAFT);
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&[&[VERSION][..], &crc32fast::hash(state).to_le_bytes()].concat())?;
            file.write_all(state)?;
            file.sync_all()?;
            std::fs::rename(&draft, &self.path)?;
            self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        };
        if let Err(error) = write() {
            // Taken up again, the old state would make counters fall part of the way, and a query
            // would count all that is left as new. From 0 it counts nothing twice.
            for path in [&draft, &self.path] {
                std::fs::remove_file(path).ok();
            }
            self.errors.add(1);
            if self.log.allows() {
                let (name, path) = (&self.name, self.path.display());
                tracing::error!(
                    "{name}: cannot write {path} ({error}), so a restart would begin afresh"
                );
            }
        }
    }
}
