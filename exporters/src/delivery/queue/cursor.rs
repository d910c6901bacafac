//! A queue's cursor file, which has two copies of the cursor. They are overwritten in turn, so that
//! a torn write leaves the previous one.

use std::io;
use std::sync::Arc;

use gpupipe_pipeline::disk::{File, Folder};

use super::record::Cursor;
use super::segment::is_deleted;

/// The name of the cursor file.
pub(in crate::delivery) const CURSOR: &str = "cursor";
/// The room for each copy.
const COPY_BYTES: usize = 128;

pub(super) struct CursorFile {
    file: Option<Arc<dyn File>>,
    /// The last cursor that was read or saved.
    last: Cursor,
    /// The number of the newest copy. An even number is at the start of the file.
    generation: u64,
    /// Whether the file holds `last`.
    is_written: bool,
}

impl CursorFile {
    /// Reads the cursor. One that cannot be opened or read is no error: that can happen on a full
    /// disk, and the queue must still be delivered.
    pub(super) fn open(folder: &dyn Folder) -> (Self, Cursor) {
        let file = folder.open(CURSOR, true).ok();
        let readable = file.clone().or_else(|| folder.open(CURSOR, false).ok());
        let bytes = readable.and_then(|file| file.read(0, 2 * COPY_BYTES).ok()).unwrap_or_default();
        let copies = bytes.chunks(COPY_BYTES).filter_map(Cursor::decode);
        let (last, generation) = copies.max_by_key(|copy| copy.1).unwrap_or_default();
        (Self { file, last, generation, is_written: true }, last)
    }

    pub(super) fn save(&mut self, folder: &dyn Folder, cursor: Cursor) -> io::Result<()> {
        if self.is_written && cursor == self.last {
            return Ok(());
        }
        self.last = cursor;
        self.is_written = false;
        let file = self.file.take().map_or_else(|| folder.open(CURSOR, true), Ok)?;
        let generation = self.generation + 1;
        let offset = generation % 2 * COPY_BYTES as u64;
        self.file.insert(file).write(offset, &[&cursor.encode(generation)])?;
        self.generation = generation;
        self.is_written = true;
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.sync())
    }

    /// Writes the file again if it has been deleted, or if its last write failed.
    pub(super) fn mend(&mut self, folder: &dyn Folder) -> io::Result<()> {
        if let Some(file) = &self.file
            && is_deleted(&**file, CURSOR, folder)?
        {
            self.file = None;
            self.is_written = false;
            // Without a cursor, a start cannot tell that the segments follow on from those that were
            // released, and so cannot trust their stamps.
            return self.save(folder, self.last).and_then(|()| self.sync());
        }
        self.save(folder, self.last)
    }

    pub(super) fn remove(&mut self, folder: &dyn Folder) {
        if folder.remove(CURSOR).is_ok() {
            *self = Self { file: None, last: Cursor::default(), generation: 0, is_written: true };
        }
    }
}
