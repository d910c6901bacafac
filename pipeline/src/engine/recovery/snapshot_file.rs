//! Writes a snapshot's file piece by piece while the state is being encoded, so that a large snapshot
//! is never in memory whole.
//!
//! ```text
//! snapshot  0 version   1 CRC-32 of the rest, little-endian   5 content
//! ```

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::disk::{Disk, File, Folder};

pub(super) const VERSION: u8 = 1;
pub(super) const HEADER_BYTES: usize = 5;
/// The file's name until it replaces the stored snapshot.
pub(super) const NAME: &str = "snapshot.new";
/// How many pieces may wait for the disk before the encoding does.
const MAX_WAITING_PIECES: usize = 8;
/// How long the encoding waits for the disk to take a piece, before the snapshot is given up.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);

/// The number of the newest snapshot that has used the file. Its lock is held for every write, since
/// the last snapshot may overlap with one that a shutdown has cut off.
pub(super) type Turn = Arc<Mutex<u64>>;

#[derive(Default)]
struct Waiting {
    pieces: VecDeque<Vec<u8>>,
    has_writer: bool,
    error: Option<io::Error>,
}

#[derive(Default)]
struct Written {
    file: Option<Arc<dyn File>>,
    bytes: u64,
    crc: crc32fast::Hasher,
}

pub(super) struct SnapshotFile {
    disk: Arc<dyn Disk>,
    folder: Arc<dyn Folder>,
    turn: Turn,
    /// A number that is higher than any earlier snapshot's.
    number: u64,
    waiting: Mutex<Waiting>,
    has_room: Condvar,
    written: Mutex<Written>,
}

impl SnapshotFile {
    pub(super) fn new(
        disk: Arc<dyn Disk>,
        folder: Arc<dyn Folder>,
        turn: Turn,
        number: u64,
    ) -> Arc<Self> {
        let (waiting, has_room, written) = (Mutex::default(), Condvar::new(), Mutex::default());
        Arc::new(Self { disk, folder, turn, number, waiting, has_room, written })
    }

    /// Adds a piece of the content, to be written by [`finish`](Self::finish) at the latest.
    pub(super) fn add(&self, piece: Vec<u8>) {
        let mut waiting = self.waiting.lock();
        if waiting.error.is_none() {
            waiting.pieces.push_back(piece);
        }
    }

    /// Adds a piece of the content, and has it written on another thread. Waits if the disk is behind.
    pub(super) fn add_and_write(self: &Arc<Self>, piece: Vec<u8>) {
        self.add(piece);
        if !std::mem::replace(&mut self.waiting.lock().has_writer, true) {
            let file = self.clone();
            self.disk.spawn(Box::new(move || file.write_waiting(&mut file.turn.lock())));
        }
        let mut waiting = self.waiting.lock();
        let is_behind = |waiting: &mut Waiting| waiting.pieces.len() > MAX_WAITING_PIECES;
        if self.has_room.wait_while_for(&mut waiting, is_behind, DISK_TIMEOUT).timed_out() {
            waiting.pieces.clear();
            waiting.error = Some(io::Error::new(io::ErrorKind::TimedOut, "the disk hangs"));
        }
    }

    fn write_waiting(&self, turn: &mut u64) {
        loop {
            let mut waiting = self.waiting.lock();
            self.has_room.notify_one();
            let Some(piece) = waiting.pieces.pop_front() else {
                waiting.has_writer = false;
                return;
            };
            drop(waiting);
            if let Err(error) = self.write(&piece, turn) {
                let mut waiting = self.waiting.lock();
                waiting.pieces.clear();
                waiting.error = Some(error);
            }
        }
    }

    fn write(&self, piece: &[u8], turn: &mut u64) -> io::Result<()> {
        if *turn > self.number {
            return Err(io::Error::other("a later snapshot has begun"));
        }
        *turn = self.number;
        let written = &mut *self.written.lock();
        let file = match &written.file {
            Some(file) => file,
            None => {
                let file = self.folder.open(NAME, true)?;
                file.truncate(0)?;
                written.file.insert(file)
            }
        };
        file.write(HEADER_BYTES as u64 + written.bytes, &[piece])?;
        written.bytes += piece.len() as u64;
        written.crc.update(piece);
        Ok(())
    }

    /// Writes and syncs the rest of the file, and gives it to `adopt`. Returns the size of the content.
    pub(super) fn finish(
        &self,
        adopt: impl FnOnce(Arc<dyn File>) -> io::Result<()>,
    ) -> io::Result<u64> {
        let turn = &mut *self.turn.lock();
        self.write_waiting(turn);
        if let Some(error) = self.waiting.lock().error.take() {
            return Err(error);
        }
        let Written { file, bytes, crc } = std::mem::take(&mut *self.written.lock());
        let file = file.filter(|_| *turn == self.number);
        let file = file.ok_or_else(|| io::Error::other("a later snapshot has begun"))?;
        file.write(0, &[&[VERSION], &crc.finalize().to_le_bytes()])?;
        file.sync()?;
        adopt(file).map(|()| bytes)
    }

    /// Removes the file of a snapshot that has failed, to free its room on the disk.
    pub(super) fn discard(&self) {
        let turn = self.turn.lock();
        if *turn == self.number {
            self.folder.remove(NAME).ok();
        }
    }
}
