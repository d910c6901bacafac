//! All that a queue does to the disk, so that a test can fail or cut each step.

use std::io::{self, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub(in crate::delivery) trait Folder: Send + Sync {
    /// Each file's name and size.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the names outlast a power cut.
    fn sync(&self) -> io::Result<()>;
}

pub(in crate::delivery) trait File: Send + Sync {
    /// Fewer than `size` bytes only at the end of the file.
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>>;
    /// Writes the pieces end to end.
    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

pub(in crate::delivery) struct Directory(Mutex<PathBuf>);

/// Only its owner may read it, since it holds every tenant's data.
fn make(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Directory {
    pub(in crate::delivery) fn create(path: PathBuf) -> io::Result<Self> {
        make(&path).map(|()| Self(Mutex::new(path)))
    }

    pub(in crate::delivery) fn path(&self) -> PathBuf {
        self.0.lock().clone()
    }

    pub(in crate::delivery) fn rename(&self, to: &Path) -> io::Result<()> {
        let mut path = self.0.lock();
        std::fs::rename(&*path, to).map(|()| *path = to.into())
    }
}

impl Folder for Directory {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<std::fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()))
        };
        std::fs::read_dir(&*self.0.lock())?.map(describe).collect()
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut options = std::fs::File::options();
        options.read(true).write(create).create(create);
        let folder = self.0.lock();
        let file = options.open(folder.join(name)).or_else(|error| match error.kind() {
            // Somebody has removed the folder, perhaps to be rid of a backlog.
            io::ErrorKind::NotFound if create => {
                make(&folder).and_then(|()| options.open(folder.join(name)))
            }
            _ => Err(error),
        });
        Ok(Arc::new(file?))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        std::fs::remove_file(self.0.lock().join(name))
    }

    fn sync(&self) -> io::Result<()> {
        // The queue's own folder, and those above it up to `state_dir`, may be new too.
        self.path().ancestors().take(3).try_for_each(|path| std::fs::File::open(path)?.sync_all())
    }
}

impl File for std::fs::File {
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; size], 0);
        while filled < size {
            match self.read_at(&mut bytes[filled..], offset + filled as u64)? {
                0 => break,
                more => filled += more,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    fn write(&self, mut offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        let mut left = &mut slices[..];
        while !left.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(self, left, offset))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut left, written);
            offset += written as u64;
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
