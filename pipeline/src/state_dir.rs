//! The folder in which queues and checkpoints are kept, by one process at a time.

use std::fs::{DirEntry, File, TryLockError};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::component::StartError;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
const QUEUES: &str = "queues";

/// Escapes a component's name for use as a file name.
pub(crate) fn escape(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED).to_string()
}

pub(crate) fn queue_dir(state_dir: &Path, exporter: &str) -> PathBuf {
    state_dir.join(QUEUES).join(if exporter.is_empty() { "%".into() } else { escape(exporter) })
}

pub(crate) fn shard_queue(exporter: &str, shard: u64) -> String {
    format!("{exporter}@{shard:016x}")
}

/// Lists the shards for which `exporter` has a queue on the disk.
pub(crate) fn stored_shards(state_dir: &Path, exporter: &str) -> Vec<u64> {
    let prefix = escape(&format!("{exporter}@"));
    let shard = |entry: DirEntry| {
        let name = entry.file_name();
        let digits = name.to_str()?.strip_prefix(&prefix).filter(|digits| digits.len() == 16)?;
        u64::from_str_radix(digits, 16).ok()
    };
    entries(&state_dir.join(QUEUES)).filter_map(shard).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Creates the folder and locks it against other processes, for as long as the returned file is
/// open. The kernel frees the lock when the process ends, so a crash leaves no stale lock.
pub(crate) fn lock(state_dir: &Path) -> Result<File, StartError> {
    let path = state_dir.display();
    let open = || {
        std::fs::create_dir_all(state_dir)?;
        File::options().append(true).create(true).open(state_dir.join("lock"))
    };
    let file = open()
        .map_err(|error| StartError(format!("cannot use {path} ({error}). Check `state_dir`")))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(StartError(format!(
                "another gpupipe holds the lock on {path}. Stop it, or give this one a `state_dir` of its own"
            )));
        }
        Err(TryLockError::Error(error)) => {
            tracing::warn!(
                "cannot lock {path} ({error}), so make sure that no other process uses it"
            );
        }
    }
    Ok(file)
}

/// Warns of each queue on the disk that belongs to no exporter, and so will not be delivered.
pub(crate) fn report_orphans<'a>(state_dir: &Path, exporters: impl Iterator<Item = &'a str>) {
    let mut used = Vec::new();
    for exporter in exporters {
        used.push(queue_dir(state_dir, exporter));
        for shard in stored_shards(state_dir, exporter) {
            used.push(queue_dir(state_dir, &shard_queue(exporter, shard)));
        }
    }
    for path in entries(&state_dir.join(QUEUES)).map(|entry| entry.path()) {
        if !used.contains(&path) && entries(&path).next().is_some() {
            tracing::warn!(
                "{} is the queue of no exporter. To deliver it, give an exporter that name, or stop \
                 gpupipe and rename the folder; otherwise remove it",
                path.display()
            );
        }
    }
}
