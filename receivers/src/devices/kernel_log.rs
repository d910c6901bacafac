//! Reads XIDs from the kernel log: `/dev/kmsg`, or a text file that a logger appends to.
//!
//! Reading starts at the end, or the machine's old XIDs would be reported as new. A stored cursor
//! moves it back to where an earlier reader stopped.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpupipe_gpu::xid::{self, Severity};
use rustix::fs::{Mode, OFlags};

use super::address::PciAddress;
use super::stored::{self, LogCursor, LogPosition};
use super::xids::{XidEvent, XidInbox};

/// The size of the read buffer, and the longest line kept. `/dev/kmsg` gives a whole record to each
/// read, and refuses a buffer that is too small for the record.
const RECORD: usize = 8192;
/// A poll stops after this many reads, so that a flooded log cannot hold up the caller.
const READS: usize = 4096;
/// The most records of `/dev/kmsg` that are read to find its end. The largest ring buffer that a
/// kernel can be built with holds as many.
const MAX_RECORDS: usize = 1 << 20;

/// The sequence number of a record of `/dev/kmsg`, which begins `priority,number,`.
fn record_number(record: &[u8]) -> Option<u64> {
    str::from_utf8(record.split(|&byte| byte == b',').nth(1)?).ok()?.parse().ok()
}

/// Whether `record` is the record numbered `next` or a later one. If so, moves `next` past it.
fn is_unread(record: &[u8], next: &mut u64) -> bool {
    match record_number(record) {
        Some(number) if number < *next => return false,
        Some(number) => *next = number.saturating_add(1),
        None => {}
    }
    true
}

/// Parses `NVRM: Xid (PCI:0000:9b:00): 119, …` into the address, the code, and the severity if the
/// line gives one. On a MIG instance, `GPU-I:05` follows the address.
fn parse(line: &str) -> Option<(PciAddress, u32, Option<Severity>)> {
    let (place, rest) = line.split_once("NVRM: Xid (")?.1.split_once("): ")?;
    let address = place.strip_prefix("PCI:").unwrap_or(place).split(' ').next()?;
    let code = rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u16>().ok()?;
    if code == 0 {
        return None;
    }
    Some((PciAddress::parse(address)?, code.into(), xid::grade(code.into(), rest)))
}

/// The number of events that a line stands for. rsyslog writes `message repeated 4 times: [ … ]`
/// for four more copies of a message.
fn repeats(line: &str) -> usize {
    let count = line
        .split_once("message repeated ")
        .and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    count.unwrap_or(1).min(XidInbox::MAX_PER_READING)
}

/// Adds to `found` the XIDs of the lines that end in `bytes`. `partial` carries an unfinished line
/// from one call to the next. Only the first [`RECORD`] bytes of a line are read.
fn scan(
    partial: &mut Vec<u8>,
    bytes: &[u8],
    since: Instant,
    found: &mut Vec<(PciAddress, XidEvent)>,
) {
    for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
        partial.extend(piece.iter().take(RECORD - partial.len()));
        if piece.ends_with(b"\n") {
            let line = String::from_utf8_lossy(partial);
            if let Some((address, code, log_severity)) = parse(&line) {
                let event = XidEvent { log_severity, ..XidEvent::since(since, code) };
                found.extend(std::iter::repeat_n((address, event), repeats(&line)));
            }
            partial.clear();
        }
    }
}

/// What one poll of the kernel log found.
#[derive(Default)]
pub(super) struct Polled {
    pub xids: Vec<(PciAddress, XidEvent)>,
    /// How often the kernel overwrote records that had not been read.
    pub overruns: u64,
}

/// An open kernel log, read from where the last poll stopped.
pub(crate) struct KernelLog {
    path: PathBuf,
    file: File,
    /// The start of a line whose end has not been written yet.
    partial: Vec<u8>,
    /// The time at which the log was last read to its end.
    drained: Instant,
    /// The sequence number of the first unread record, if the log is `/dev/kmsg`.
    next_record: Option<u64>,
}

fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

fn is_kmsg(file: &File) -> bool {
    file.metadata().is_ok_and(|file| {
        file.file_type().is_char_device() && file.rdev() == rustix::fs::makedev(1, 11)
    })
}

/// Reads `/dev/kmsg` to its end, and returns the number of the next record. A seek would not tell.
fn skip_records(file: &mut File) -> u64 {
    let mut next = 0;
    let mut buffer = [0; RECORD];
    for _ in 0..MAX_RECORDS {
        match file.read(&mut buffer) {
            Ok(length @ 1..) => {
                is_unread(&buffer[..length], &mut next);
            }
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
    next
}

impl KernelLog {
    /// Opens the log at its end. The error says what is wrong and what to do.
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        let mut file = open(path).map_err(|error| {
            format!(
                "cannot read {} ({error}), so XIDs that only the kernel log shows are missed. Check \
                 the path; /dev/kmsg needs CAP_SYSLOG, and in a container must be mounted",
                path.display()
            )
        })?;
        let drained = Instant::now();
        let mut next_record = None;
        if is_kmsg(&file) {
            next_record = Some(skip_records(&mut file));
        } else {
            // Seeking fails on a pipe, which has no old lines to skip anyway.
            file.seek(SeekFrom::End(0)).ok();
        }
        Ok(Self { path: path.into(), file, partial: Vec::new(), drained, next_record })
    }

    /// The place that reading has reached. `None` for a log that cannot be read again, like a pipe.
    pub(super) fn cursor(&mut self) -> Option<LogCursor> {
        let position = match self.next_record {
            Some(next) => {
                let boot_id = Some(stored::boot_id()).filter(|id| !id.is_empty())?;
                LogPosition::Record { boot_id, next }
            }
            None => {
                let inode = self.file.metadata().ok().filter(|file| file.is_file())?.ino();
                let offset = self.file.stream_position().ok()?;
                LogPosition::Line {
                    inode,
                    offset: offset.saturating_sub(self.partial.len() as u64),
                }
            }
        };
        // A path that is not UTF-8 cannot be stored.
        let path = self.path.to_str()?.into();
        Some(LogCursor { path, position, time: stored::wall_time(self.drained) })
    }

    /// Moves a log that has just been opened back to `cursor`, or to its start if the machine has
    /// booted or the file has been replaced since. Returns false if the cursor is of another log.
    pub(super) fn resume(&mut self, cursor: &LogCursor) -> bool {
        let Some(end) = self.cursor().filter(|end| end.path == cursor.path) else { return false };
        let mut start = 0;
        let mut next_record = None;
        match (&cursor.position, end.position) {
            (LogPosition::Record { boot_id, next }, LogPosition::Record { boot_id: now, .. }) => {
                next_record = Some(if *boot_id == now { *next } else { 0 });
            }
            (
                LogPosition::Line { inode, offset },
                LogPosition::Line { inode: now, offset: size },
            ) => {
                if *inode == now && *offset <= size {
                    start = *offset;
                }
            }
            _ => return false,
        }
        if self.file.seek(SeekFrom::Start(start)).is_err() {
            return false;
        }
        self.next_record = next_record;
        self.drained = stored::instant(cursor.time);
        true
    }

    /// Reads the XIDs that were written since the last poll.
    pub(super) fn poll(&mut self) -> Polled {
        let mut found = Polled::default();
        let mut buffer = [0; RECORD];
        for _ in 0..READS {
            let started = Instant::now();
            match self.file.read(&mut buffer) {
                Ok(length @ 1..) => {
                    let bytes = &buffer[..length];
                    if self.next_record.as_mut().is_none_or(|next| is_unread(bytes, next)) {
                        scan(&mut self.partial, bytes, self.drained, &mut found.xids);
                    }
                }
                Err(error) if error.kind() == ErrorKind::BrokenPipe => found.overruns += 1,
                Ok(0) if self.follow_rotation().unwrap_or(false) => self.partial.clear(),
                _ => {
                    self.drained = started;
                    break;
                }
            }
            if found.xids.len() >= XidInbox::MAX_PER_READING {
                break;
            }
        }
        found
    }

    /// Reopens the file if a logger has replaced or emptied it. Returns whether that happened.
    fn follow_rotation(&mut self) -> io::Result<bool> {
        let held = self.file.metadata()?;
        let named = std::fs::metadata(&self.path)?;
        let rotated = held.is_file()
            && (held.ino() != named.ino() || held.len() < self.file.stream_position()?);
        if rotated {
            self.file = open(&self.path)?;
        }
        Ok(rotated)
    }
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks that the kernel log's XIDs do not depend on where reads end, and that a printed PCI
    /// address parses to the same address.
    pub fn kernel_log(bytes: &[u8]) -> bool {
        let read = |size: usize| {
            let mut partial = Vec::new();
            let mut found = Vec::new();
            let now = Instant::now();
            for piece in bytes.chunks(size) {
                scan(&mut partial, piece, now, &mut found);
            }
            assert!(partial.len() <= RECORD);
            found
                .iter()
                .map(|(address, seen)| (*address, seen.code, seen.log_severity))
                .collect::<Vec<_>>()
        };
        let mut found = read(RECORD);
        assert_eq!(found, read(29));
        assert!(
            found.len()
                <= bytes.iter().filter(|&&byte| byte == b'\n').count() * XidInbox::MAX_PER_READING
        );
        found.dedup();
        for (address, code, _) in &found {
            assert!(*code > 0 && PciAddress::parse(&address.to_string()) == Some(*address));
        }
        !found.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn lines_of_every_shape_are_read() {
        for (line, expected) in [
            ("4,901,55,-;NVRM: Xid (PCI:0000:9b:00): 79, pid='<unknown>'", Some((79, None))),
            ("[1.5] NVRM: Xid (0000:9B:00): 13, Graphics Exception", Some((13, None))),
            ("NVRM: Xid (PCI:0000:9b:00.0 GPU-I:05 GPU-CI:00): 94, pid=7", Some((94, None))),
            (
                "NVRM: Xid (PCI:0000:9b:00): 145, RLW_RX Nonfatal XC0 i0 Link 03",
                Some((145, Some(Severity::Warning))),
            ),
            (
                "NVRM: Xid (PCI:0000:9b:00): 154, from 0x0 (None) to 0x1 (GPU Reset Required)",
                Some((154, Some(Severity::Critical))),
            ),
            (
                "NVRM: Xid (PCI:0000:9b:00): 154, from 0x1 (GPU Reset Required) to 0x0 (None)",
                Some((154, Some(Severity::Info))),
            ),
            ("nvidia-nvswitch0: SXid (PCI:0000:9b:00.0): 12028, Non-fatal", None),
            ("NVRM: Xid (PCI:0000:9b): 79, short", None),
            ("NVRM: Xid (PCI:0000:9b:00): 99999999999", None),
        ] {
            let address = PciAddress::parse("00000000:9B:00.0").unwrap();
            assert_eq!(
                parse(line),
                expected.map(|(code, log_severity)| (address, code, log_severity))
            );
        }
    }

    #[test]
    fn records_before_the_cursor_are_skipped() {
        let mut next = 901;
        let unread = ["4,900,55,-;a, b", "4,901,56,-;a", "4,905,57,-;a", "4,905,57,-;a"]
            .map(|record| is_unread(record.as_bytes(), &mut next));
        assert_eq!((unread, next), ([false, true, true, false], 906));
    }

    #[test]
    fn a_file_is_read_on_from_a_cursor_or_from_the_start_of_its_replacement() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kern.log");
        let line = |code| format!("NVRM: Xid (PCI:0000:9b:00): {code}, pid=1\n");
        std::fs::write(&path, line(1)).unwrap();
        let mut log = KernelLog::open(&path).unwrap();
        std::fs::write(&path, line(1) + &line(2) + &line(3)[..10]).unwrap();
        assert_eq!(log.poll().xids.len(), 1);
        let cursor = log.cursor().unwrap();
        let resumed = |path: &Path| {
            let mut log = KernelLog::open(path).unwrap();
            log.resume(&cursor);
            log.poll().xids.iter().map(|(_, seen)| seen.code).collect::<Vec<_>>()
        };

        std::fs::write(&path, [1, 2, 3, 4].map(line).concat()).unwrap();
        assert_eq!(resumed(&path), [3, 4]);
        std::fs::write(&path, line(5)).unwrap();
        assert_eq!(resumed(&path), [5]);
        let other = folder.path().join("other");
        std::fs::rename(&path, &other).unwrap();
        std::fs::write(&path, [6, 7, 8].map(line).concat()).unwrap();
        assert_eq!(resumed(&path), [6, 7, 8]);
        assert_eq!(resumed(&other), [0; 0]);
    }

    #[test]
    fn a_file_is_followed_through_half_lines_and_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kern.log");
        let line = |code| format!("NVRM: Xid (PCI:0000:9b:00): {code}, pid=1\r\n");
        let append = |text: &[u8]| {
            File::options().create(true).append(true).open(&path).unwrap().write_all(text).unwrap();
        };
        append(line(1).as_bytes());
        let mut log = KernelLog::open(&path).unwrap();
        let mut codes = || log.poll().xids.iter().map(|(_, seen)| seen.code).collect::<Vec<_>>();

        append(&[&[0xff; 3 * RECORD][..], b"\n", &line(119).as_bytes()[..30]].concat());
        assert_eq!(codes(), [0; 0]);
        append(&line(119).as_bytes()[30..]);
        std::fs::rename(&path, folder.path().join("old")).unwrap();
        append((line(2) + &line(3)).as_bytes());
        assert_eq!(codes(), [119, 2, 3]);
        std::fs::write(&path, line(4)).unwrap();
        assert_eq!(codes(), [4]);
        append(format!("kernel: message repeated 2 times: [ {}", line(4)).as_bytes());
        assert_eq!(codes(), [4, 4]);
    }
}
