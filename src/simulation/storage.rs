//! The content of the simulated disk, and what a power cut leaves of it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fastrand::Rng;

/// A file's position in [`Storage::files`].
pub(super) type Inode = usize;

/// A change to a file or to a folder, which only a sync makes sure to survive a power cut.
pub(super) trait Change: Sized {
    type Target: Clone + Default;

    fn apply(&self, target: &mut Self::Target);

    /// The part of the change that reached the disk, if it was under way at a power cut.
    fn tear(self, rng: &mut Rng) -> Self;
}

pub(super) enum FileChange {
    Write { offset: usize, bytes: Vec<u8> },
    Truncate(usize),
}

impl Change for FileChange {
    type Target = Vec<u8>;

    fn apply(&self, content: &mut Vec<u8>) {
        match self {
            Self::Write { offset, bytes } => {
                let end = offset + bytes.len();
                content.resize(content.len().max(end), 0);
                content[*offset..end].copy_from_slice(bytes);
            }
            Self::Truncate(size) => content.resize(*size, 0),
        }
    }

    fn tear(self, rng: &mut Rng) -> Self {
        let Self::Write { offset, mut bytes } = self else { return self };
        let cut = rng.usize(..=bytes.len());
        match rng.u8(..3) {
            0 => bytes.truncate(cut),
            1 => bytes[cut..].fill(0),
            _ => bytes[..cut].fill(0),
        }
        Self::Write { offset, bytes }
    }
}

/// A creation, a removal or a rename.
pub(super) struct FolderChange {
    pub inode: Inode,
    pub old_name: Option<String>,
    pub new_name: Option<String>,
}

impl Change for FolderChange {
    type Target = BTreeMap<String, Inode>;

    fn apply(&self, names: &mut Self::Target) {
        if let Some(name) = &self.old_name
            && names.get(name) == Some(&self.inode)
        {
            names.remove(name);
        }
        if let Some(name) = &self.new_name {
            names.insert(name.clone(), self.inode);
        }
    }

    fn tear(self, _: &mut Rng) -> Self {
        self
    }
}

/// A file or a folder.
pub(super) struct Node<C: Change> {
    /// What a process sees.
    pub current: C::Target,
    synced: C::Target,
    unsynced: Vec<C>,
}

impl<C: Change> Default for Node<C> {
    fn default() -> Self {
        Self { current: Default::default(), synced: Default::default(), unsynced: Vec::new() }
    }
}

impl<C: Change> Node<C> {
    pub(super) fn change(&mut self, change: C) {
        change.apply(&mut self.current);
        self.unsynced.push(change);
    }

    pub(super) fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.synced);
        }
    }

    /// Loses all unsynced changes, or else loses, tears or keeps each one at random.
    fn cut_power(&mut self, rng: &mut Rng) {
        let loses_all = rng.bool();
        for change in self.unsynced.drain(..).filter(|_| !loses_all) {
            match rng.u8(..4) {
                0 => {}
                1 => change.tear(rng).apply(&mut self.synced),
                _ => change.apply(&mut self.synced),
            }
        }
        self.current = self.synced.clone();
    }
}

#[derive(Default)]
pub(super) struct Storage {
    pub files: Vec<Node<FileChange>>,
    pub folders: BTreeMap<PathBuf, Node<FolderChange>>,
}

impl Storage {
    pub(super) fn cut_power(&mut self, rng: &mut Rng) {
        for file in &mut self.files {
            file.cut_power(rng);
        }
        for folder in self.folders.values_mut() {
            folder.cut_power(rng);
        }
    }
}
