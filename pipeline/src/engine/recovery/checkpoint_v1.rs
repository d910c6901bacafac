//! Reads the checkpoints of the releases before snapshots, at the first start after an upgrade.
//!
//! A checkpoint is `<state_dir>/checkpoints/<pipeline>.<processor>` or `<receiver>`. It has a version
//! byte, the CRC-32 of the rest in four little-endian bytes, and the component's payload.

use std::io;
use std::path::{Path, PathBuf};

use crate::metrics::Counter;
use crate::state_dir::{CHECKPOINTS, escape};

const VERSION: u8 = 1;
const UNREAD: &str = "unread";

/// The checkpoints in a `state_dir`.
pub(in crate::engine) struct Checkpoints {
    folder: PathBuf,
    files: Vec<PathBuf>,
}

impl Checkpoints {
    /// Finds the checkpoints that no release with snapshots has read yet.
    pub(in crate::engine) fn find(state_dir: &Path) -> Option<Self> {
        let folder = state_dir.join(CHECKPOINTS);
        let entries = std::fs::read_dir(&folder).ok()?.flatten().map(|entry| entry.path());
        let files: Vec<_> =
            entries.filter(|path| path.extension() != Some(UNREAD.as_ref())).collect();
        (!files.is_empty()).then_some(Self { folder, files })
    }

    /// Gives `import` the payload of the checkpoint whose name has these parts, if there is one. A
    /// checkpoint that cannot be used is set aside, and counted in `errors`.
    pub(in crate::engine) fn import(
        &self,
        name: &[&str],
        errors: &Counter,
        import: impl FnOnce(&[u8]) -> Result<(), String>,
    ) -> io::Result<()> {
        let escaped: Vec<_> = name.iter().copied().map(escape).collect();
        let path = self.folder.join(escaped.join("."));
        if !self.files.contains(&path) {
            return Ok(());
        }
        let imported = match std::fs::read(&path)?.split_first_chunk::<5>() {
            Some((&[VERSION, ref crc @ ..], payload))
                if *crc == crc32fast::hash(payload).to_le_bytes() =>
            {
                import(payload)
            }
            _ => Err("it is damaged".into()),
        };
        if let Err(cause) = imported {
            let aside = path.with_added_extension(UNREAD);
            std::fs::rename(&path, &aside)?;
            errors.add(1);
            tracing::error!(
                "starting afresh, and keeping a checkpoint as {}: {cause}",
                aside.display()
            );
        }
        Ok(())
    }

    /// Removes the checkpoints, which must happen before any newer result goes out.
    pub(in crate::engine) fn remove(self) -> io::Result<()> {
        for path in self.files.iter().filter(|path| path.exists()) {
            std::fs::remove_file(path)?;
        }
        std::fs::File::open(&self.folder)?.sync_all()?;
        std::fs::remove_dir(&self.folder).ok();
        Ok(())
    }
}
