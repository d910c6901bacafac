//! The folder that holds the snapshot and the log's segments. Every call here may block on the disk.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::segment;
use super::snapshot_file::{HEADER_BYTES, NAME as NEW_SNAPSHOT, VERSION as SNAPSHOT_VERSION};
use crate::disk::{File, Folder};
use crate::state_dir;

const SNAPSHOT: &str = "snapshot";
/// Where a snapshot that cannot be used is kept, for whoever looks into the cause.
pub(super) const UNREAD_SNAPSHOT: &str = "snapshot.unread";

/// The segment that is being written.
struct OpenSegment {
    start: u64,
    file: Arc<dyn File>,
    size: u64,
}

pub(super) struct Files {
    pub folder: Arc<dyn Folder>,
    state_dir: PathBuf,
    lock: std::fs::File,
    /// The stored snapshot, without which the log is of no use.
    snapshot: Option<Arc<dyn File>>,
    segment: Option<OpenSegment>,
    /// Segments that begin before this event are not written: the snapshot covers them, or they have
    /// been given up.
    first_wanted: u64,
}

impl Files {
    pub(super) fn new(folder: Arc<dyn Folder>, state_dir: PathBuf, lock: std::fs::File) -> Self {
        Self { folder, state_dir, lock, snapshot: None, segment: None, first_wanted: 0 }
    }

    pub(super) fn has_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// Reads the stored snapshot, if there is one. Its content begins at the returned offset.
    pub(super) fn read_snapshot(&mut self) -> io::Result<Option<(Vec<u8>, usize)>> {
        let files = self.folder.list()?;
        let Some((_, size)) = files.iter().find(|(name, _)| name == SNAPSHOT) else {
            return Ok(None);
        };
        let file = self.folder.open(SNAPSHOT, false)?;
        let bytes = file.read(0, *size as usize)?;
        match bytes.split_first_chunk::<HEADER_BYTES>() {
            Some((&[SNAPSHOT_VERSION, ref crc @ ..], content))
                if *crc == crc32fast::hash(content).to_le_bytes() =>
            {
                self.snapshot = Some(file);
                Ok(Some((bytes, HEADER_BYTES)))
            }
            Some((&[version @ 2..=u8::MAX, _, _, _, _], _)) => Err(io::Error::other(format!(
                "it has version {version}, and this gpupipe reads {SNAPSHOT_VERSION}"
            ))),
            _ => Err(io::Error::other("it is damaged")),
        }
    }

    /// Opens the segment whose first event is `start`, if there is one.
    pub(super) fn read_segment(&self, log: u64, start: u64) -> io::Result<Option<segment::Reader>> {
        let name = segment::name(start);
        let Some((_, size)) = self.folder.list()?.into_iter().find(|file| file.0 == name) else {
            return Ok(None);
        };
        let file = self.folder.open(&name, false)?;
        // A killed process may have left records that are not on the disk yet. Their output is about
        // to leave, so they must be.
        file.sync()?;
        segment::Reader::new(file, size, log, start).map(Some)
    }

    /// Removes the segments for whose first event `is_unwanted` is true.
    pub(super) fn remove_segments(&self, is_unwanted: impl Fn(u64) -> bool) -> io::Result<()> {
        for (name, _) in ignore_missing(self.folder.list())? {
            if segment::start_of(&name).is_some_and(&is_unwanted) {
                ignore_missing(self.folder.remove(&name))?;
            }
        }
        Ok(())
    }

    /// Keeps the snapshot under another name, since it cannot be used.
    pub(super) fn set_snapshot_aside(&self) -> io::Result<()> {
        ignore_missing(self.folder.rename_file(SNAPSHOT, UNREAD_SNAPSHOT))
    }

    /// Removes the snapshot and the log, so that no later process recovers state that is out of date.
    /// Segments up to the one that begins at `current` are no longer written.
    pub(super) fn give_up(&mut self, current: u64) -> io::Result<()> {
        ignore_missing(self.folder.remove(SNAPSHOT))?;
        ignore_missing(self.folder.sync())?;
        self.snapshot = None;
        self.segment = None;
        self.first_wanted = current + 1;
        self.remove_segments(|_| true)
    }

    /// Whether someone has deleted the snapshot or the segment that is being written.
    pub(super) fn is_deleted(&self) -> io::Result<bool> {
        for file in self.snapshot.iter().chain(self.segment.iter().map(|segment| &segment.file)) {
            if !file.is_linked()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the lock on `state_dir` again if its file has been deleted.
    fn renew_lock(&mut self) -> io::Result<()> {
        if !self.lock.is_linked()? {
            self.lock = state_dir::lock(&self.state_dir)?;
        }
        Ok(())
    }

    /// Appends records to the segment that begins at `start`. After an error, the same records must
    /// be given again: they are then written over the failed ones.
    pub(super) fn append(&mut self, start: u64, records: &[u8], syncs: bool) -> io::Result<()> {
        if start < self.first_wanted || records.is_empty() {
            return Ok(());
        }
        if let Some(segment) = self.segment.as_mut().filter(|segment| segment.start == start) {
            segment.file.write(segment.size, &[records])?;
            if syncs {
                segment.file.sync()?;
            }
            segment.size += records.len() as u64;
            return Ok(());
        }
        self.renew_lock()?;
        let file = self.folder.open(&segment::name(start), true)?;
        file.write(0, &[&[segment::VERSION], records])?;
        if syncs {
            file.sync()?;
            self.folder.sync()?;
        }
        self.segment = Some(OpenSegment { start, file, size: 1 + records.len() as u64 });
        Ok(())
    }

    /// Replaces the stored snapshot with the one just written, which holds the state before the event
    /// `start`. Then removes the segments that it covers.
    pub(super) fn adopt_snapshot(&mut self, file: Arc<dyn File>, start: u64) -> io::Result<()> {
        if start < self.first_wanted {
            return Err(io::Error::other("the log that follows it has failed"));
        }
        self.renew_lock()?;
        self.folder.rename_file(NEW_SNAPSHOT, SNAPSHOT)?;
        // If the sync fails, the next process may find either snapshot, so the segments stay. A first
        // snapshot counts only once it is sure to be found.
        if self.snapshot.is_some() {
            self.snapshot = Some(file.clone());
        }
        self.folder.sync()?;
        self.snapshot = Some(file);
        self.first_wanted = start;
        self.segment.take_if(|segment| segment.start < start);
        self.remove_segments(|other| other < start)
    }
}

fn ignore_missing<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}
