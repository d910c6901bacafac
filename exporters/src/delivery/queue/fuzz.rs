//! The fuzzer's entry point to the reader of a queue's files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpupipe_pipeline::disk::{File, Folder};

use super::state::State;
use crate::delivery::settings::{Limits, OnFull};

/// A folder in which every file holds the same bytes, and writes are ignored.
struct Fixed(Arc<Vec<u8>>);

impl Folder for Fixed {
    fn path(&self) -> PathBuf {
        PathBuf::new()
    }
    fn rename_file(&self, _: &str, _: &str) -> io::Result<()> {
        Ok(())
    }
    fn rename(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let version = if self.0.first() == Some(&1) { 1 } else { 2 };
        Ok(vec![(format!("0000000000000000000-00000000.v{version}"), self.0.len() as u64)])
    }
    fn open(&self, _: &str, _: bool) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Self(self.0.clone())))
    }
    fn remove(&self, _: &str) -> io::Result<()> {
        Ok(())
    }
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl File for Fixed {
    fn is_linked(&self) -> io::Result<bool> {
        Ok(true)
    }
    fn read(&self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let rest = self.0.get(offset as usize..).unwrap_or_default();
        Ok(rest[..size.min(rest.len())].to_vec())
    }
    fn write(&self, _: u64, _: &[&[u8]]) -> io::Result<()> {
        Ok(())
    }
    fn truncate(&self, _: u64) -> io::Result<()> {
        Ok(())
    }
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Opens a queue whose only segment (with salt 0) and whose cursor file both hold `bytes`, and
/// returns how many blocks it reads. Panics unless every point is read or counted as damaged.
pub fn read_queue(bytes: &[u8]) -> usize {
    let limits = Limits { max_bytes: 1 << 30, on_full: OnFull::Block, fsync: false };
    let folder = Arc::new(Fixed(Arc::new(bytes.into())));
    let Ok(mut state) = State::open(limits, Some(folder)) else { return 0 };
    let found = state.points();
    let windows = std::iter::repeat_with(|| state.take(usize::MAX));
    let blocks: Vec<_> = windows.take_while(|window| !window.is_empty()).flatten().collect();
    assert_eq!(found, state.events.damaged + blocks.iter().map(|block| block.points).sum::<u64>());
    blocks.len()
}
