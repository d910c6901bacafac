//! A disk in memory that fails on demand, and kills the process at a chosen operation.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::disk::{Disk, File, Folder};
use parking_lot::{Mutex, MutexGuard};

use super::clock::sleep;
use super::storage::{Change, FileChange, FolderChange, Inode, Storage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Condition {
    Healthy,
    /// No file can grow.
    Full,
    ReadOnly,
    /// Every job may be delayed as long as the slowest ones are otherwise.
    Slow,
    /// A sync reports success and does nothing.
    IgnoresSyncs,
}

struct State {
    storage: Storage,
    condition: Condition,
    /// The writes, syncs, creations, renames and removals so far.
    operations: u64,
    /// The operation at which the process is killed.
    fatal_operation: Option<u64>,
    /// Cancelled once the present process has been killed. The disk then refuses every change.
    killed: Stop,
    rng: Rng,
}

impl State {
    /// Counts an operation that is about to change the disk, and fails if it may not.
    fn begin_operation(&mut self) -> io::Result<()> {
        if self.killed.is_cancelled() {
            return Err(io::Error::other("the process has been killed"));
        }
        self.operations += 1;
        if self.fatal_operation.take_if(|fatal| *fatal < self.operations).is_some() {
            self.killed.cancel();
            return Err(ErrorKind::Interrupted.into());
        }
        match self.condition {
            Condition::ReadOnly => Err(ErrorKind::ReadOnlyFilesystem.into()),
            _ => Ok(()),
        }
    }

    fn names(&self, folder: &Path) -> io::Result<&BTreeMap<String, Inode>> {
        Ok(&self.storage.folders.get(folder).ok_or(ErrorKind::NotFound)?.current)
    }

    fn inode(&self, folder: &Path, name: &str) -> io::Result<Inode> {
        Ok(*self.names(folder)?.get(name).ok_or(ErrorKind::NotFound)?)
    }

    fn change_folder(&mut self, folder: &Path, inode: Inode, old: Option<&str>, new: Option<&str>) {
        let (old_name, new_name) = (old.map(String::from), new.map(String::from));
        let folder = self.storage.folders.entry(folder.into()).or_default();
        folder.change(FolderChange { inode, old_name, new_name });
    }
}

#[derive(Clone)]
pub(super) struct SimulatedDisk(Arc<Mutex<State>>);

impl SimulatedDisk {
    pub(super) fn new(rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(State {
            storage: Storage::default(),
            condition: Condition::Healthy,
            operations: 0,
            fatal_operation: None,
            killed: Stop::new(),
            rng,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Gives the disk to a new process. Returns the signal that the process has been killed.
    pub(super) fn attach(&self) -> Stop {
        let killed = Stop::new();
        self.state().killed = killed.clone();
        killed
    }

    /// Lets `operations` more succeed, and kills the process at the next.
    pub(super) fn kill_after(&self, operations: u64) {
        let mut state = self.state();
        state.fatal_operation = Some(state.operations + operations);
    }

    pub(super) fn operations(&self) -> u64 {
        self.state().operations
    }

    pub(super) fn set_condition(&self, condition: Condition) {
        self.state().condition = condition;
    }

    pub(super) fn cut_power(&self) {
        let State { storage, rng, .. } = &mut *self.state();
        storage.cut_power(rng);
    }

    /// Deletes every folder. Open files stay usable.
    pub(super) fn delete_all(&self) {
        self.state().storage.folders.clear();
    }
}

impl Disk for SimulatedDisk {
    fn folder(&self, path: &Path) -> io::Result<Arc<dyn Folder>> {
        self.state().storage.folders.entry(path.into()).or_default();
        Ok(Arc::new(SimulatedFolder { disk: self.clone(), path: path.into() }))
    }

    fn entries(&self, path: &Path) -> Vec<String> {
        self.state().names(path).map(|names| names.keys().cloned().collect()).unwrap_or_default()
    }

    /// Runs the job after a random delay, so that jobs overtake each other and the engine's steps.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        let State { rng, condition, .. } = &mut *self.state();
        let is_slow = *condition == Condition::Slow;
        let delay = if rng.u8(..16) == 0 || is_slow { rng.i64(0..700) } else { rng.i64(0..8) };
        tokio::spawn(async move {
            sleep(delay).await;
            job();
        });
    }
}

struct SimulatedFolder {
    disk: SimulatedDisk,
    path: PathBuf,
}

impl Folder for SimulatedFolder {
    fn path(&self) -> PathBuf {
        self.path.clone()
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let state = self.disk.state();
        let size = |inode: Inode| state.storage.files[inode].current.len() as u64;
        Ok(state.names(&self.path)?.iter().map(|(name, &at)| (name.clone(), size(at))).collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut state = self.disk.state();
        if create {
            state.begin_operation()?;
            if state.inode(&self.path, name).is_err() {
                let inode = state.storage.files.len();
                state.storage.files.push(Default::default());
                state.change_folder(&self.path, inode, None, Some(name));
            }
        }
        let inode = state.inode(&self.path, name)?;
        Ok(Arc::new(SimulatedFile { disk: self.disk.clone(), inode, is_writable: create }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.disk.state();
        state.begin_operation()?;
        let inode = state.inode(&self.path, name)?;
        state.change_folder(&self.path, inode, Some(name), None);
        Ok(())
    }

    fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.disk.state();
        state.begin_operation()?;
        let inode = state.inode(&self.path, from)?;
        state.change_folder(&self.path, inode, Some(from), Some(to));
        Ok(())
    }

    fn rename(&self, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        state.begin_operation()?;
        if state.condition != Condition::IgnoresSyncs {
            state.storage.folders.get_mut(&self.path).ok_or(ErrorKind::NotFound)?.sync();
        }
        Ok(())
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: Inode,
    is_writable: bool,
}

impl File for SimulatedFile {
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let state = self.disk.state();
        let rest = state.storage.files[self.inode].current.get(offset as usize..).unwrap_or(&[]);
        Ok(rest[..size.min(rest.len())].to_vec())
    }

    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        assert!(self.is_writable, "a write to a file that was opened for reading");
        let state = &mut *self.disk.state();
        let (offset, bytes) = (offset as usize, pieces.concat());
        let mut outcome = state.begin_operation();
        let file = &mut state.storage.files[self.inode];
        let grows = offset + bytes.len() > file.current.len();
        if outcome.is_ok() && grows && state.condition == Condition::Full {
            outcome = Err(ErrorKind::StorageFull.into());
        }
        let change = FileChange::Write { offset, bytes };
        match outcome.as_ref().map_err(io::Error::kind) {
            Ok(()) => file.change(change),
            Err(ErrorKind::Interrupted | ErrorKind::StorageFull) => {
                file.change(change.tear(&mut state.rng));
            }
            Err(_) => {}
        }
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        state.begin_operation()?;
        state.storage.files[self.inode].change(FileChange::Truncate(size as usize));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        state.begin_operation()?;
        if state.condition != Condition::IgnoresSyncs {
            state.storage.files[self.inode].sync();
        }
        Ok(())
    }

    fn is_linked(&self) -> io::Result<bool> {
        let state = self.disk.state();
        let mut inodes = state.storage.folders.values().flat_map(|folder| folder.current.values());
        Ok(inodes.any(|&inode| inode == self.inode))
    }
}
