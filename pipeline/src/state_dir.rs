//! The folder in which queues and the processors' state are kept, by one process at a time.

use std::fs::{DirBuilder, DirEntry, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
const QUEUES: &str = "queues";
const LOCK: &str = "lock";
/// The folder that holds the snapshot and the input log.
pub(crate) const RECOVERY: &str = "recovery";
/// The folder in which releases before snapshots kept the processors' state.
pub(crate) const CHECKPOINTS: &str = "checkpoints";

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

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Creates the folder and locks it against other processes, for as long as the returned file is
/// open. The kernel frees the lock when the process ends, so a crash leaves no stale lock.
pub(crate) fn lock(state_dir: &Path) -> io::Result<File> {
    let path = state_dir.display();
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let file = File::options().append(true).create(true).mode(0o600).open(state_dir.join(LOCK))?;
    make_private(state_dir);
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            let message = format!(
                "another gpupipe holds the lock on {path}. Stop it, or give this one a `state_dir` of its own"
            );
            return Err(io::Error::new(ErrorKind::WouldBlock, message));
        }
        Err(TryLockError::Error(error)) => {
            tracing::warn!(
                "cannot lock {path} ({error}), so make sure that no other process uses it"
            );
        }
    }
    Ok(file)
}

/// Closes gpupipe's files and folders in `state_dir` to all but their owner, and `state_dir` itself
/// unless it holds something else too. Only an owner can, so each step may fail.
fn make_private(state_dir: &Path) {
    let names = [LOCK, QUEUES, RECOVERY, CHECKPOINTS];
    let mut paths = Vec::from(names.map(|name| state_dir.join(name)));
    if entries(state_dir).all(|entry| paths.contains(&entry.path())) {
        paths.push(state_dir.into());
    }
    for path in paths {
        if let Ok(metadata) = path.metadata() {
            let mode = metadata.permissions().mode() & !0o077;
            std::fs::set_permissions(path, Permissions::from_mode(mode)).ok();
        }
    }
}

/// Lists the queues on the disk that have records and belong to none of `exporters`.
pub(crate) fn orphans<'a>(
    state_dir: &Path,
    exporters: impl Iterator<Item = &'a str>,
) -> Vec<PathBuf> {
    let mut used = Vec::new();
    for exporter in exporters {
        used.push(queue_dir(state_dir, exporter));
        for shard in stored_shards(state_dir, exporter) {
            used.push(queue_dir(state_dir, &shard_queue(exporter, shard)));
        }
    }
    let has_records = |path: &Path| entries(path).any(|file| file.file_name() != "cursor");
    let queues = entries(&state_dir.join(QUEUES)).map(|entry| entry.path());
    queues.filter(|path| !used.contains(path) && has_records(path)).collect()
}
