//! An in-memory folder for tests, which can fail or crash at any chosen change to its files.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpupipe_pipeline::disk::{File, Folder};
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Stored {
    pub bytes: Vec<u8>,
    synced: Vec<u8>,
    is_listed: bool,
}

#[derive(Default)]
pub(super) struct DiskState {
    /// The files that have a name. A deleted file lives on while it is open.
    pub files: BTreeMap<String, Arc<Mutex<Stored>>>,
    pub changes: usize,
    /// The numbers of the changes that fail. A failing write stores half of its bytes.
    pub failing: std::ops::Range<usize>,
    pub most_bytes: usize,
}

impl DiskState {
    fn change(&mut self) -> io::Result<()> {
        self.changes += 1;
        if self.failing.contains(&(self.changes - 1)) {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    /// Whether the process has died: every change fails from now on.
    pub(super) fn has_crashed(&self) -> bool {
        self.failing.end == usize::MAX && self.changes > self.failing.start
    }

    /// Simulates a power cut: a random part of the unsynced data survives, with holes in it.
    pub(super) fn cut_power(&mut self, random: &mut fastrand::Rng) {
        self.files.retain(|_, file| file.lock().is_listed || random.bool());
        for file in self.files.values() {
            let Stored { bytes, synced, is_listed } = &mut *file.lock();
            let safe = synced.len().min(bytes.len());
            bytes.truncate(random.usize(safe..=bytes.len()));
            let hole = random.usize(safe..=bytes.len());
            bytes.iter_mut().skip(hole).take(random.usize(..512)).for_each(|byte| *byte = 0);
            if random.bool() {
                bytes[..safe].copy_from_slice(&synced[..safe]);
            }
            synced.clone_from(bytes);
            *is_listed = true;
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Disk(pub Arc<Mutex<DiskState>>);

impl Folder for Disk {
    fn path(&self) -> PathBuf {
        PathBuf::new()
    }

    fn rename_file(&self, _: &str, _: &str) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn rename(&self, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let disk = self.0.lock();
        Ok(disk
            .files
            .iter()
            .map(|(name, file)| (name.clone(), file.lock().bytes.len() as u64))
            .collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut disk = self.0.lock();
        if !disk.files.contains_key(name) {
            if !create {
                return Err(ErrorKind::NotFound.into());
            }
            disk.change()?;
            disk.files.insert(name.into(), Arc::default());
        }
        Ok(Arc::new(OpenFile(self.clone(), disk.files[name].clone())))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut disk = self.0.lock();
        // Removing a file fails only after a simulated crash, since even a full disk can remove
        // files.
        if let Err(error) = disk.change()
            && disk.has_crashed()
        {
            return Err(error);
        }
        disk.files.remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.change()?;
        for file in disk.files.values_mut() {
            file.lock().is_listed = true;
        }
        Ok(())
    }
}

struct OpenFile(Disk, Arc<Mutex<Stored>>);

impl File for OpenFile {
    fn is_linked(&self) -> io::Result<bool> {
        Ok(self.0.0.lock().files.values().any(|file| Arc::ptr_eq(file, &self.1)))
    }

    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let file = self.1.lock();
        let rest = file.bytes.get(offset as usize..).unwrap_or_default();
        Ok(rest[..size.min(rest.len())].to_vec())
    }

    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let bytes = &pieces.concat()[..];
        let mut disk = self.0.0.lock();
        let offset = offset as usize;
        if disk.has_crashed() {
            return disk.change();
        }
        let outcome = disk.change();
        let bytes = &bytes[..if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 }];
        let mut stored = self.1.lock();
        let file = &mut stored.bytes;
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        drop(stored);
        let used =
            disk.files.values().map(|file| file.lock().bytes.len().next_multiple_of(4096)).sum();
        disk.most_bytes = disk.most_bytes.max(used);
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change()?;
        self.1.lock().bytes.truncate(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change()?;
        let file = &mut *self.1.lock();
        file.synced.clone_from(&file.bytes);
        Ok(())
    }
}
