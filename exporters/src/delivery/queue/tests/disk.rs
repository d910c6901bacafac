//! A folder in memory, which can fail or crash at any one of its changes.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::super::folder::{File, Folder};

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
    /// These changes fail, a write after half of its bytes.
    pub failing: std::ops::Range<usize>,
    pub most_bytes: usize,
}

impl DiskState {
    fn change(&mut self) -> io::Result<()> {
        self.changes += 1;
        match self.failing.contains(&(self.changes - 1)) {
            true => Err(ErrorKind::StorageFull.into()),
            false => Ok(()),
        }
    }

    /// Whether the process has died: every change fails from now on.
    pub(super) fn has_crashed(&self) -> bool {
        self.failing.end == usize::MAX && self.changes > self.failing.start
    }

    /// Of what was not synced, keeps some, and leaves holes in it.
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
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        Ok(self
            .0
            .lock()
            .files
            .iter()
            .map(|(name, own)| (name.clone(), own.bytes.len() as u64))
            .collect())
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut disk = self.0.lock();
        if !disk.files.contains_key(name) {
            create.then_some(()).ok_or(ErrorKind::NotFound)?;
            disk.change()?;
            disk.files.insert(name.into(), Stored::default());
        }
        Ok(Arc::new((self.clone(), name.to_owned())))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut disk = self.0.lock();
        // A full disk still removes files.
        disk.change().or_else(|error| if disk.has_crashed() { Err(error) } else { Ok(()) })?;
        disk.files.remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.change().map(|()| disk.files.values_mut().for_each(|own| own.is_listed = true))
    }
}

impl File for (Disk, String) {
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let disk = self.0.0.lock();
        let file = disk.files.get(&self.1).ok_or(ErrorKind::NotFound)?;
        let rest = file.bytes.get(offset as usize..).unwrap_or_default();
        Ok(rest[..size.min(rest.len())].to_vec())
    }

    fn write(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let bytes = &pieces.concat()[..];
        let (mut disk, offset) = (self.0.0.lock(), offset as usize);
        if disk.has_crashed() {
            return disk.change();
        }
        let outcome = disk.change();
        let bytes = &bytes[..if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 }];
        let file = &mut disk.files.get_mut(&self.1).unwrap().bytes;
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        let used = disk.files.values().map(|own| own.bytes.len().next_multiple_of(4096)).sum();
        disk.most_bytes = disk.most_bytes.max(used);
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change().map(|()| disk.files.get_mut(&self.1).unwrap().bytes.truncate(size as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.0.lock();
        disk.change()?;
        disk.files.get_mut(&self.1).into_iter().for_each(|own| own.synced = own.bytes.clone());
        Ok(())
    }
}
