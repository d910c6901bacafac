//! The file operations of a queue, behind traits so that tests can fail or interrupt each one.

use std::io::{self, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

/// The folder that holds a queue's files.
pub(in crate::delivery) trait Folder: Send + Sync {
    /// Lists the name and size of each file in the folder.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the folder's list of files survive a power cut.
    fn sync(&self) -> io::Result<()>;
}

/// An open file of a queue.
pub(in crate::delivery) trait File: Send + Sync {
    /// Reads `size` bytes at `offset`, or fewer if the file ends first.
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>>;
    /// Writes the pieces one after another, starting at `offset`.
    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A queue's folder on the real file system. It can be renamed while the queue is in use.
pub(in crate::delivery) struct Directory(Mutex<PathBuf>);

/// Creates a folder that only its owner may read, because a queue holds every tenant's data.
fn make(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Directory {
    pub(in crate::delivery) fn create(path: PathBuf) -> io::Result<Self> {
        make(&path)?;
        Ok(Self(Mutex::new(path)))
    }

    pub(in crate::delivery) fn path(&self) -> PathBuf {
        self.0.lock().clone()
    }

    pub(in crate::delivery) fn rename(&self, to: &Path) -> io::Result<()> {
        let mut path = self.0.lock();
        std::fs::rename(&*path, to)?;
        *path = to.into();
        Ok(())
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
            // Create the queue's folder again if someone has removed it, perhaps to discard a
            // backlog.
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
        // Sync the folders above the queue's too, up to `state_dir`, since they may also be new.
        self.path().ancestors().take(3).try_for_each(|path| std::fs::File::open(path)?.sync_all())
    }
}

impl File for std::fs::File {
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        let mut filled = 0;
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
