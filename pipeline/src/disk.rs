//! The file operations of queues and of the input log, behind traits so that tests can fail or
//! interrupt each one.

use std::fs::Permissions;
use std::io::{self, ErrorKind, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;

/// A file system.
pub trait Disk: Send + Sync {
    /// Opens a folder that holds only gpupipe's files, and creates it if it is missing. The folder
    /// and its files are made private to their owner.
    fn folder(&self, path: &Path) -> io::Result<Arc<dyn Folder>>;
    /// Lists the names of the files and folders in `path`. A folder that cannot be read has none.
    fn entries(&self, path: &Path) -> Vec<String>;

    /// Starts `job`, which may block on this disk, where it holds nothing else up.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(job);
    }
}

/// Runs `job` by [`Disk::spawn`], and gives its result. The job goes on if the future is dropped.
pub async fn run<T: Send + 'static>(
    disk: &dyn Disk,
    job: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, result) = tokio::sync::oneshot::channel();
    disk.spawn(Box::new(move || drop(sender.send(job()))));
    result.await.map_err(io::Error::other)
}

/// A folder of files.
pub trait Folder: Send + Sync {
    /// Where the folder is now.
    fn path(&self) -> PathBuf;
    /// Lists the name and size of each file in the folder.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    /// Opens a file for reading. With `create` it is also opened for writing, and the file and the
    /// folder are created if they are missing.
    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>>;
    /// Deletes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Renames a file in one step, replacing any file named `to`.
    fn rename_file(&self, from: &str, to: &str) -> io::Result<()>;
    /// Moves the folder itself. Its open files stay usable.
    fn rename(&self, to: &Path) -> io::Result<()>;
    /// Makes the folder's list of files survive a power cut.
    fn sync(&self) -> io::Result<()>;
}

/// An open file.
pub trait File: Send + Sync {
    /// Reads `size` bytes at `offset`, or fewer if the file ends first.
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>>;
    /// Writes the pieces one after another, starting at `offset`.
    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()>;
    /// Sets the file's size.
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Makes the file's content survive a power cut.
    fn sync(&self) -> io::Result<()>;
    /// Whether the file still has a name. A deleted file can be read and written while it is open,
    /// but no later process will find it.
    fn is_linked(&self) -> io::Result<bool>;
}

/// The real file system.
pub struct LocalDisk;

impl Disk for LocalDisk {
    fn folder(&self, path: &Path) -> io::Result<Arc<dyn Folder>> {
        Ok(Arc::new(Directory::create(path.into())?))
    }

    fn entries(&self, path: &Path) -> Vec<String> {
        let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
    }
}

/// A folder on the real file system. It can be renamed while it is in use.
pub struct Directory {
    /// Only a rename of the folder excludes other calls, so that a slow file holds up no other.
    path: RwLock<PathBuf>,
    /// Whether the folder may have been created or renamed since its parents were last synced.
    is_new: AtomicBool,
}

/// Creates a folder that only its owner may read, because it holds every tenant's data.
fn make(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Removes the permissions of the group and of others. Only the owner can, so this may fail.
fn make_private(path: &Path) -> io::Result<()> {
    let metadata = std::fs::symlink_metadata(path)?;
    if metadata.is_symlink() || metadata.mode() & 0o077 == 0 {
        return Ok(());
    }
    std::fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o7700))
}

impl Directory {
    /// Opens a folder as [`Disk::folder`] does.
    pub fn create(path: PathBuf) -> io::Result<Self> {
        make(&path)?;
        make_private(&path).ok();
        for entry in std::fs::read_dir(&path)?.flatten() {
            make_private(&entry.path()).ok();
        }
        Ok(Self { path: RwLock::new(path), is_new: AtomicBool::new(true) })
    }
}

impl Folder for Directory {
    fn path(&self) -> PathBuf {
        self.path.read().clone()
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<std::fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()))
        };
        std::fs::read_dir(&*self.path.read())?.map(describe).collect()
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut options = std::fs::File::options();
        options.read(true).write(create).create(create).mode(0o600);
        let folder = self.path.read();
        let file = options.open(folder.join(name)).or_else(|error| match error.kind() {
            ErrorKind::NotFound if create => {
                self.is_new.store(true, Ordering::SeqCst);
                make(&folder).and_then(|()| options.open(folder.join(name)))
            }
            _ => Err(error),
        });
        Ok(Arc::new(file?))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        std::fs::remove_file(self.path.read().join(name))
    }

    fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        let folder = self.path.read();
        std::fs::rename(folder.join(from), folder.join(to))
    }

    fn rename(&self, to: &Path) -> io::Result<()> {
        let mut path = self.path.write();
        std::fs::rename(&*path, to)?;
        *path = to.into();
        self.is_new.store(true, Ordering::SeqCst);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let path = self.path();
        std::fs::File::open(&path)?.sync_all()?;
        if self.is_new.swap(false, Ordering::SeqCst) {
            // The folders above may be new too, up to `state_dir`. Those that gpupipe did not
            // create may be closed to it, or on a file system that cannot be synced.
            for parent in path.ancestors().skip(1).take(3) {
                std::fs::File::open(parent).and_then(|parent| parent.sync_all()).ok();
            }
        }
        Ok(())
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
                return Err(ErrorKind::WriteZero.into());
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

    fn is_linked(&self) -> io::Result<bool> {
        Ok(self.metadata()?.nlink() > 0)
    }
}
