//! One file of a queue's log: its name, and the search for records in it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use gpupipe_pipeline::disk::{File, Folder};

use super::record::{Header, Version};

/// How much is read at a time when searching past damage for the next record.
const SEARCH_BYTES: usize = 64 << 10;
/// How much is copied at a time when a deleted file is written again.
const COPY_BYTES: usize = 1 << 20;
const EIO: i32 = 5;

/// One file of the log.
pub(super) struct Segment {
    /// The queue position of the segment's first point.
    pub start: u64,
    /// The queue position after the segment's last point.
    pub end: u64,
    pub salt: u32,
    pub version: Version,
    pub size: u64,
    pub file: Option<Arc<dyn File>>,
}

impl Segment {
    /// Creates an empty segment, whose first point will have the position `start`.
    pub(super) fn create(folder: &dyn Folder, start: u64) -> io::Result<Self> {
        let salt = fastrand::u32(..);
        let mut segment =
            Self { start, end: start, salt, version: Version::V2, size: 0, file: None };
        segment.file = Some(folder.open(&segment.name(), true)?);
        Ok(segment)
    }

    pub(super) fn name(&self) -> String {
        format!("{:019}-{:08x}.v{}", self.start, self.salt, self.version as u8)
    }

    /// Parses a file's name. Returns `None` if the file is not a segment.
    pub(super) fn named(name: &str, size: u64) -> Option<Self> {
        let (stem, version) = match name.split_once('.')? {
            (stem, "v1") => (stem, Version::V1),
            (stem, "v2") => (stem, Version::V2),
            _ => return None,
        };
        let (start, salt) = stem.split_once('-')?;
        let start = start.parse().ok()?;
        let salt = u32::from_str_radix(salt, 16).ok()?;
        let segment = Self { start, end: start, salt, version, size, file: None };
        if start < 1 << 63 && segment.name() == name { Some(segment) } else { None }
    }

    /// The segment's file, which is opened if necessary.
    pub(super) fn file(&mut self, folder: &dyn Folder) -> io::Result<&Arc<dyn File>> {
        let file = self.file.take().map_or_else(|| folder.open(&self.name(), false), Ok)?;
        Ok(self.file.insert(file))
    }

    pub(super) fn header_bytes(&self) -> u64 {
        self.version.header_bytes() as u64
    }

    /// Advances `offset` to the next undamaged record header, and returns that header.
    pub(super) fn seek(
        &mut self,
        folder: &dyn Folder,
        offset: &mut u64,
    ) -> io::Result<Option<Header>> {
        let Self { salt, version, .. } = *self;
        let header_bytes = version.header_bytes();
        let mut size = header_bytes;
        while *offset + header_bytes as u64 <= self.size {
            let bytes = self.file(folder)?.read(*offset, size)?;
            if let Some((at, header)) = Header::find(&bytes, version, salt) {
                *offset += at as u64;
                return Ok(Some(header));
            }
            *offset += (size - header_bytes + 1) as u64;
            size = SEARCH_BYTES;
        }
        Ok(None)
    }

    /// Whether the file is open, and has been deleted or moved away.
    pub(super) fn is_deleted(&self, folder: &dyn Folder) -> io::Result<bool> {
        self.file.as_ref().map_or(Ok(false), |file| is_deleted(&**file, &self.name(), folder))
    }

    /// Copies a deleted file that is still open to a new file of the same name. The caller must
    /// sync the folder.
    pub(super) fn write_again(&mut self, folder: &dyn Folder) -> io::Result<()> {
        let Some(old) = &self.file else { return Ok(()) };
        let new = folder.open(&self.name(), true)?;
        let copy = || {
            for offset in (0..self.size).step_by(COPY_BYTES) {
                new.write(offset, &[&old.read(offset, COPY_BYTES)?])?;
            }
            new.sync()
        };
        if let Err(error) = copy() {
            folder.remove(&self.name()).ok();
            return Err(error);
        }
        self.file = Some(new);
        Ok(())
    }
}

/// Whether a later process would not find the open `file` under `name`.
pub(super) fn is_deleted(file: &dyn File, name: &str, folder: &dyn Folder) -> io::Result<bool> {
    let is_missing = || folder.open(name, false).is_err_and(|e| e.kind() == ErrorKind::NotFound);
    Ok(!file.is_linked()? || is_missing())
}

/// Turns a missing file or a bad sector into "no record", because retrying would not repair either.
pub(super) fn ignore_damage<T>(error: io::Error) -> io::Result<Option<T>> {
    let is_damage = error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(EIO);
    if is_damage { Ok(None) } else { Err(error) }
}
