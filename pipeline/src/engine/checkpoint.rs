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
use tracing::Span;

use crate::component::{Deferred, StartError, Stateful};
use crate::metrics::{Counter, Meter};
use crate::state_dir::escape;
use crate::throttle::Throttle;

/// The extension of a checkpoint that is being written. No escaped name ends in `%`, so a receiver's
/// temporary file can never be a processor's checkpoint.
const TEMPORARY_SUFFIX: &str = "new%";
const VERSION: u8 = 1;
const OVERDUE: Duration = Duration::from_secs(10);

pub(super) struct Checkpoint {
    path: PathBuf,
    span: Span,
    errors: Counter,
    log: Throttle,
    /// When the write in progress was asked for, and whether it has been counted as overdue.
    writing: Mutex<Option<(Instant, bool)>>,
    /// When the last write was asked for. A shutdown asks for another write without waiting, and an
    /// older write must not replace a newer one.
    written: Mutex<Option<Instant>>,
}

impl Checkpoint {
    /// Restores `component` from the checkpoint of an earlier process, and checks that the folder is
    /// writable. A processor has a separate file for each `pipeline`.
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
            span: meter.span().clone(),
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
        let temporary = checkpoint.path_with_suffix(TEMPORARY_SUFFIX);
        File::create(&temporary).and_then(|_| std::fs::remove_file(&temporary)).map_err(failed)?;
        component.attach();
        match std::fs::read(&checkpoint.path) {
            Ok(bytes) => checkpoint.restore(&bytes, component).map_err(failed)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(failed(error)),
        }
        Ok(checkpoint)
    }

    fn path_with_suffix(&self, suffix: &str) -> PathBuf {
        self.path.with_added_extension(suffix)
    }

    /// Gives `component` the state in a checkpoint file. An unreadable file is set aside and the
    /// component starts afresh: queries handle a counter reset, and not starting would lose more.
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
        let Err(cause) = restored else {
            tracing::debug!(parent: &self.span, bytes = bytes.len(), "restored a checkpoint");
            return Ok(());
        };
        let aside = self.path_with_suffix("unread");
        std::fs::rename(&self.path, &aside)?;
        self.errors.add(1);
        tracing::error!(
            parent: &self.span,
            "starting afresh, and keeping its checkpoint as {}: {cause}",
            aside.display()
        );
        Ok(())
    }

    /// Returns the blocking write of `component`'s state, if a checkpoint is due.
    pub(super) fn due_write(self: &Arc<Self>, component: &mut dyn Stateful) -> Option<Deferred> {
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

    /// Whether a write is in progress. The checkpoint's component is not ticked meanwhile, but the
    /// rest of the engine does not wait for the disk.
    pub(super) fn is_writing(&self) -> bool {
        let mut writing = self.writing.lock();
        if let Some((_, is_counted @ false)) =
            writing.as_mut().filter(|(asked, _)| asked.elapsed() > OVERDUE)
        {
            *is_counted = true;
            self.errors.add(1);
            tracing::error!(
                parent: &self.span,
                "writing {} hangs, and its output waits",
                self.path.display()
            );
        }
        writing.is_some()
    }

    fn write(&self, state: &[u8]) {
        let start = Instant::now();
        let temporary = self.path_with_suffix(TEMPORARY_SUFFIX);
        let write = || {
            let mut file = File::create(&temporary)?;
            file.write_all(&[&[VERSION][..], &crc32fast::hash(state).to_le_bytes()].concat())?;
            file.write_all(state)?;
            file.sync_all()?;
            std::fs::rename(&temporary, &self.path)?;
            self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        };
        if let Err(error) = write() {
            // After a failed write, the old checkpoint is removed too. Restoring it would set
            // counters back to older values, which a query would take for a reset, and count again
            // in full. Counters that restart from 0 count nothing twice.
            for path in [&temporary, &self.path] {
                std::fs::remove_file(path).ok();
            }
            self.errors.add(1);
            if self.log.allows() {
                tracing::error!(
                    parent: &self.span,
                    "cannot write {} ({error}), so a restart would begin afresh",
                    self.path.display()
                );
            }
            return;
        }
        tracing::debug!(
            parent: &self.span,
            path = %self.path.display(),
            bytes = state.len(),
            duration = ?start.elapsed(),
            "wrote a checkpoint"
        );
    }
}
