//! The progress that a Kafka commit records for a partition's next owner, and its stored format.
//!
//! A commit's metadata is `gpupipe/1` and four decimal numbers, separated by spaces: `replay`, the
//! offset and time of `delivered`, and `promised`. Times are milliseconds since 1970. A later
//! release may append more numbers.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::LOOKBACK;

const VERSION: &str = "gpupipe/1";

/// How far a partition's processors have come: they have had the messages before `offset`, and the
/// ticks up to `time`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Position {
    pub offset: i64,
    pub time: Timestamp,
}

/// What one commit says about one partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Progress {
    /// The committed offset. Every window that holds an earlier message is closed and delivered.
    pub closed: i64,
    /// The offset from which the next owner must read to rebuild the processors' state.
    pub replay: i64,
    /// The position up to which all output has been delivered.
    pub delivered: Position,
    /// The time up to which the committing member may tick its processors before it commits again.
    pub promised: Timestamp,
}

impl Progress {
    /// Formats the commit's metadata.
    pub(super) fn metadata(&self) -> String {
        let Self { replay, delivered: Position { offset, time }, promised, .. } = self;
        format!("{VERSION} {replay} {offset} {} {}", time.millis(), promised.millis())
    }

    /// Parses a commit's offset and metadata. Returns `None` for a commit that another program
    /// made, such as an operator's reset of the offset.
    pub(super) fn parse(closed: i64, metadata: &str) -> Option<Self> {
        let mut numbers = metadata.strip_prefix(VERSION)?.strip_prefix(' ')?.split(' ');
        let mut number = || numbers.next()?.parse::<i64>().ok();
        let replay = number()?;
        let offset = number()?;
        let time = Timestamp::from_millis(number()?)?;
        let promised = Timestamp::from_millis(number()?)?;
        if ![0, replay, closed, offset].is_sorted() || time > promised {
            return None;
        }
        Some(Self { closed, replay, delivered: Position { offset, time }, promised })
    }
}

/// One entry of an [`OffsetIndex`]: from `offset` until the next entry's, no sample is newer than
/// `newest`.
struct Mark {
    newest: Timestamp,
    offset: i64,
}

/// Maps sample times to a partition's offsets, to find the messages that open windows depend on.
pub(super) struct OffsetIndex {
    /// How long a sample can wait in the processors.
    delay: Duration,
    /// The entries, in ascending order of both time and offset.
    marks: VecDeque<Mark>,
}

impl OffsetIndex {
    pub(super) fn new(delay: Duration) -> Self {
        Self { delay, marks: VecDeque::new() }
    }

    /// Records the message at `offset`. `newest` is the newest sample time in all messages so far.
    pub(super) fn record(&mut self, offset: i64, newest: Timestamp) {
        if !self.delay.is_zero() && self.marks.back().is_none_or(|mark| mark.newest < newest) {
            // Let each index entry cover a stretch of time, so that even a long aggregation window
            // needs few entries.
            let step = (self.delay / 1024).max(Duration::from_secs(1));
            self.marks.push_back(Mark { newest: newest + step, offset });
        }
    }

    /// Computes the progress to commit, and drops the index entries that no replay will need.
    /// `delivered` must be no earlier than in the previous call.
    pub(super) fn progress(&mut self, delivered: Position, promised: Timestamp) -> Progress {
        let open = delivered.time - self.delay;
        while self.marks.pop_front_if(|mark| mark.newest < open - LOOKBACK).is_some() {}
        let first_offset = |since: Timestamp| {
            let mark = self.marks.get(self.marks.partition_point(|mark| mark.newest < since));
            mark.map_or(delivered.offset, |mark| mark.offset.min(delivered.offset))
        };
        Progress {
            closed: first_offset(open),
            replay: first_offset(open - LOOKBACK),
            delivered,
            promised,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp((1_800_000_000 + seconds) * 1_000_000_000)
    }

    #[test]
    fn the_first_version_is_read_and_written() {
        let sample = include_str!("../../../tests/samples/kafka-commit-v1").trim();
        let delivered = Position { offset: 100, time: at(995) };
        let progress = Progress { closed: 93, replay: 63, delivered, promised: at(996) };
        assert_eq!(Progress::parse(93, sample), Some(progress));
        assert_eq!(Progress::parse(93, &format!("{sample} 7")), Some(progress));
        assert_eq!(progress.metadata(), sample);
        // A commit is not parsed if an operator has moved its offset, or if another program wrote
        // its metadata.
        for (closed, metadata) in
            [(5, sample), (101, sample), (93, ""), (93, "gpupipe/10 1 99 1 1")]
        {
            assert_eq!(Progress::parse(closed, metadata), None);
        }
    }

    #[test]
    fn an_offset_is_committed_once_its_windows_are_closed() {
        for (delay, expected) in [(70, (93, 63)), (0, (100, 100))] {
            let mut index = OffsetIndex::new(Duration::from_secs(delay));
            for offset in 0..110 {
                index.record(offset, at(10 * offset as u64));
            }
            let progress = index.progress(Position { offset: 100, time: at(995) }, at(996));
            assert_eq!((progress.closed, progress.replay), expected);
        }
    }
}
