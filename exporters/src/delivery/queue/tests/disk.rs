//! An in-memory folder for tests, which can fail or crash at any chosen change to its files.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpupipe_pipeline::disk::{File, Folder};
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub(super) struct Stored {
    pub bytes: Vec<u8>,
    synced: Vec<u8>,
    is_listed: bool,
}

#[derive(Default)]
pub(super) struct DiskState {
    pub files: BTreeMap<String, Stored>,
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
        self.files.retain(|_, file| file.is_listed || random.bool());
        for Stored { bytes, synced, .. } in self.files.values_mut() {
            let safe = synced.len().min(bytes.len());
            bytes.truncate(random.usize(safe..=bytes.len()));
            let hole = random.usize(safe..=bytes.len());
            bytes.iter_mut().skip(hole).take(random.usize(..512)).for_each(|byte| *byte = 0);
            if random.bool() {
                bytes[..safe].copy_from_slice(&synced[..safe]);
            }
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
        Ok(disk.files.iter().map(|(name, file)| (name.clone(), file.bytes.len() as u64)).collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut disk = self.0.lock();
        if !disk.files.contains_key(name) {
            if !create {
                return Err(ErrorKind::NotFound.into());
            }
            disk.change()?;
            disk.files.insert(name.into(), Stored::default());
        }
        Ok(Arc::new(OpenFile(self.clone(), name.to_owned())))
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
            file.is_listed = true;
        }
        Ok(())
    }
}

struct OpenFile(Disk, String);

impl File for OpenFile {
    fn is_linked(&self) -> io::Result<bool> {
        Ok(self.0.0.lock().files.contains_key(&self.1))
    }

    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let disk = self.0.0.lock();
        let file = disk.files.get(&self.1).ok_or(ErrorKind::NotFound)?;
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
        let file = &mut disk.files.get_mut(&self.1).unwrap().bytes;
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        let used = disk.files.values().map(|file| file.bytes.len().next_multiple_of(4096)).sum();
        disk.most_bytes = disk.most_bytes.max(used);
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change()?;
        disk.files.get_mut(&self.1).unwrap().bytes.truncate(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change()?;
        if let Some(file) = disk.files.get_mut(&self.1) {
            file.synced = file.bytes.clone();
        }
        Ok(())
    }
}
