//! The progress that a Kafka commit records for a partition's next owner, and its stored format.
//!
//! A commit's metadata is words with spaces between them. Times are milliseconds since 1970.
//! - `gpupipe/1`, `warm_up`, the offset and time of `delivered`, and the time of `promised`. A reader
//!   of version 1 stops here, so members of two releases can share a group.
//! - `gpupipe/2`, the offset of `promised`, and the state: `none`, `lost`, or a snapshot's
//!   `offset:first:last:size:digest`.
//! - Each note, as `offset:time:kind:has_room`.

use std::fmt::Write;
use std::time::Duration;

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The most notes in one commit. They fit the 4,096 bytes of metadata that a broker takes by default.
pub(super) const MAX_NOTES: usize = 90;

/// How far a partition's processors have come: they have had the messages before `offset`, and the
/// ticks up to `time`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct Position {
    pub offset: i64,
    pub time: Timestamp,
}

impl Position {
    pub(super) fn max(self, other: Self) -> Self {
        Self { offset: self.offset.max(other.offset), time: self.time.max(other.time) }
    }
}

/// Where a snapshot is in its partition.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Location {
    /// The offset of the first message that the snapshot does not cover.
    pub offset: i64,
    /// The offsets of the first and the last message that hold the snapshot's bytes.
    pub first: i64,
    pub last: i64,
    pub size: usize,
    /// The SHA-256 of the bytes, in hexadecimal. Writing to the topic is thus not enough to make a
    /// member load a snapshot.
    pub digest: String,
}

/// Where the next owner finds the processors' state.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Stored {
    /// The processors have no state.
    #[default]
    Nothing,
    /// The processors may have state, and no snapshot of it serves.
    Lost,
    Snapshot(Location),
}

/// What a note says of the partition's senders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Senders {
    Writing,
    /// None has written for `sender_timeout`, although Kafka was up.
    Silent,
    /// None has written since the previous note, and Kafka has been up.
    StillSilent,
}

/// What a member has seen beside the messages, and a replay must see in the same place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Note {
    /// The note applies before the message at this offset.
    pub offset: i64,
    /// The member's wall clock. Each note is later than the one before.
    pub time: Timestamp,
    pub senders: Senders,
    /// Whether the member's store had room.
    pub has_room: bool,
}

/// What one commit says about one partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Progress {
    /// The committed offset. Every window that holds an earlier message is closed and delivered.
    pub closed: i64,
    /// The offset from which a reader of version 1 rebuilds the open windows.
    pub warm_up: i64,
    /// The position up to which all output has been delivered.
    pub delivered: Position,
    /// The position that the committing member will not pass before it commits again. Version 1
    /// gives no offset, which is read as the greatest.
    pub promised: Position,
    pub stored: Stored,
    /// The notes since the snapshot.
    pub notes: Vec<Note>,
}

fn parse_offset(word: &str) -> Option<i64> {
    word.parse().ok().filter(|&offset| offset >= 0)
}

fn parse_time(word: &str) -> Option<Timestamp> {
    Timestamp::from_millis(word.parse().ok()?)
}

fn fields<const N: usize>(word: &str) -> Option<[&str; N]> {
    word.split(':').collect::<Vec<_>>().try_into().ok()
}

impl Stored {
    fn parse(word: &str) -> Option<Self> {
        match word {
            "none" => return Some(Self::Nothing),
            "lost" => return Some(Self::Lost),
            _ => {}
        }
        let [offset, first, last, size, digest] = fields(word)?;
        Some(Self::Snapshot(Location {
            offset: parse_offset(offset)?,
            first: parse_offset(first)?,
            last: parse_offset(last)?,
            size: size.parse().ok()?,
            digest: digest.into(),
        }))
    }
}

impl Note {
    fn parse(word: &str) -> Option<Self> {
        let [offset, time, senders, has_room] = fields(word)?;
        let senders = match senders {
            "w" => Senders::Writing,
            "s" => Senders::Silent,
            "c" => Senders::StillSilent,
            _ => return None,
        };
        let (offset, time) = (parse_offset(offset)?, parse_time(time)?);
        Some(Self { offset, time, senders, has_room: has_room == "1" })
    }
}

impl Progress {
    /// Formats the commit's metadata.
    pub(super) fn metadata(&self) -> String {
        let Self { warm_up, delivered, promised, .. } = self;
        let stored = match &self.stored {
            Stored::Nothing => "none".into(),
            Stored::Lost => "lost".into(),
            Stored::Snapshot(Location { offset, first, last, size, digest }) => {
                format!("{offset}:{first}:{last}:{size}:{digest}")
            }
        };
        let mut text = format!(
            "gpupipe/1 {warm_up} {} {} {} gpupipe/2 {} {stored}",
            delivered.offset,
            delivered.time.millis(),
            promised.time.millis(),
            promised.offset
        );
        for &Note { offset, time, senders, has_room } in &self.notes {
            let senders = match senders {
                Senders::Writing => 'w',
                Senders::Silent => 's',
                Senders::StillSilent => 'c',
            };
            write!(text, " {offset}:{}:{senders}:{}", time.millis(), u8::from(has_room)).ok();
        }
        text
    }

    /// Parses a commit's offset and metadata. Returns `None` for a commit that another program
    /// made, such as an operator's reset of the offset.
    pub(super) fn parse(closed: i64, metadata: &str) -> Option<Self> {
        let mut words = metadata.strip_prefix("gpupipe/1 ")?.split(' ');
        let warm_up = parse_offset(words.next()?)?;
        let offset = parse_offset(words.next()?)?;
        let delivered = Position { offset, time: parse_time(words.next()?)? };
        let promised = Position { offset: i64::MAX, time: parse_time(words.next()?)? };
        if ![warm_up, closed, offset].is_sorted() || delivered.time > promised.time {
            return None;
        }
        let first_version =
            Self { closed, warm_up, delivered, promised, stored: Stored::Lost, notes: Vec::new() };
        Some(first_version.with_second_version(words).unwrap_or(first_version))
    }

    fn with_second_version<'a>(&self, mut words: impl Iterator<Item = &'a str>) -> Option<Self> {
        if words.next()? != "gpupipe/2" {
            return None;
        }
        let offset = parse_offset(words.next()?).filter(|&end| end >= self.delivered.offset)?;
        let stored = Stored::parse(words.next()?)?;
        let notes = words.map(Note::parse).collect::<Option<_>>()?;
        Some(Self { promised: Position { offset, ..self.promised }, stored, notes, ..*self })
    }

    /// Adds a note. It replaces the last one where a replay cannot tell the difference, so that a
    /// silent partition needs few notes. No note is then `max_step` later than the one before.
    pub(super) fn add_note(&mut self, note: Note, max_step: Duration) {
        if let [.., before, last] = self.notes[..]
            && note.senders == Senders::StillSilent
            && last == (Note { time: last.time, ..note })
            && note.time.since(before.time) < max_step
        {
            self.notes.pop();
        }
        self.notes.push(note);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = include_str!("../../../tests/samples/kafka-commit-v1");
    const SECOND: &str = include_str!("../../../tests/samples/kafka-commit-v2");

    fn at(seconds: u64) -> Timestamp {
        Timestamp((1_800_000_000 + seconds) * 1_000_000_000)
    }

    fn first_version() -> Progress {
        Progress {
            closed: 93,
            warm_up: 63,
            delivered: Position { offset: 100, time: at(995) },
            promised: Position { offset: i64::MAX, time: at(996) },
            stored: Stored::Lost,
            notes: Vec::new(),
        }
    }

    fn note(offset: i64, seconds: u64, senders: Senders) -> Note {
        Note { offset, time: at(seconds), senders, has_room: true }
    }

    #[test]
    fn the_first_version_is_read() {
        let sample = FIRST.trim();
        for more in ["", " 7", " gpupipe/3 104 none", " gpupipe/2 104 none 1:2"] {
            assert_eq!(Progress::parse(93, &format!("{sample}{more}")), Some(first_version()));
        }
        // A commit is not parsed if an operator has moved its offset, or if another program wrote
        // its metadata.
        for (closed, metadata) in
            [(5, sample), (101, sample), (93, ""), (93, "gpupipe/10 1 99 1 1")]
        {
            assert_eq!(Progress::parse(closed, metadata), None);
        }
    }

    #[test]
    fn the_second_version_is_read_and_written_and_begins_like_the_first() {
        let digest = "0123456789abcdef".repeat(4);
        let progress = Progress {
            promised: Position { offset: 104, time: at(996) },
            stored: Stored::Snapshot(Location { offset: 80, first: 82, last: 85, size: 7, digest }),
            notes: vec![
                note(90, 900, Senders::Silent),
                note(90, 960, Senders::StillSilent),
                Note { has_room: false, ..note(90, 990, Senders::Writing) },
            ],
            ..first_version()
        };
        assert_eq!(Progress::parse(93, SECOND.trim()), Some(progress.clone()));
        assert_eq!(progress.metadata(), SECOND.trim());
        assert!(SECOND.starts_with(FIRST.trim()));
    }

    #[test]
    fn the_largest_commit_fits_a_brokers_limit() {
        let (offset, time) = (i64::MAX, Timestamp(u64::MAX));
        let digest = "0".repeat(64);
        let location = Location { offset, first: offset, last: offset, size: usize::MAX, digest };
        let progress = Progress {
            closed: offset,
            warm_up: offset,
            delivered: Position { offset, time },
            promised: Position { offset, time },
            stored: Stored::Snapshot(location),
            notes: vec![Note { time, ..note(offset, 0, Senders::Silent) }; MAX_NOTES],
        };
        assert!(progress.metadata().len() <= 4096, "{}", progress.metadata().len());
    }

    #[test]
    fn a_long_silence_takes_few_notes() {
        let mut progress = Progress::default();
        progress.add_note(note(5, 0, Senders::Silent), Duration::from_secs(100));
        for seconds in 1..=150 {
            progress.add_note(note(5, seconds, Senders::StillSilent), Duration::from_secs(100));
        }
        let times: Vec<_> = progress.notes.iter().map(|note| note.time).collect();
        assert_eq!(times, [0, 99, 150].map(at));
    }
}
