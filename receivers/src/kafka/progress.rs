//! What a commit says about a partition, for whoever reads it next.
//!
//! Its metadata is `gpupipe/1` and four decimal numbers, between spaces: `replay`, the offset and
//! time of `delivered`, and `promised`. Times are milliseconds since 1970. Numbers may be added.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::LOOKBACK;

const VERSION: &str = "gpupipe/1";

/// How far the processors have come: the messages before `offset`, and the ticks up to `time`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub offset: i64,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Progress {
    /// The committed offset. Every window of the messages before it is closed and delivered.
    pub closed: i64,
    /// Where to begin reading, to have the state that the processors had.
    pub replay: i64,
    /// All output up to here has been delivered.
    pub delivered: Place,
    /// No tick after this has been made.
    pub promised: Timestamp,
}

impl Progress {
    pub(super) fn metadata(&self) -> String {
        let Self { replay, delivered: Place { offset, time }, promised, .. } = self;
        format!("{VERSION} {replay} {offset} {} {}", time.millis(), promised.millis())
    }

    /// `None` for another program's commit, such as an operator's reset.
    pub(super) fn parse(closed: i64, metadata: &str) -> Option<Self> {
        let mut numbers = metadata.strip_prefix(VERSION)?.strip_prefix(' ')?.split(' ');
        let mut number = || numbers.next()?.parse::<i64>().ok();
        let (replay, offset) = (number()?, number()?);
        let (time, promised) =
            (Timestamp::from_millis(number()?)?, Timestamp::from_millis(number()?)?);
        let is_sound = [0, replay, closed, offset].is_sorted() && time <= promised;
        is_sound.then_some(Self { closed, replay, delivered: Place { offset, time }, promised })
    }
}

/// Which offsets have samples of which times.
pub(super) struct Index {
    /// How long a sample can wait in the processors.
    delay: Duration,
    /// From each offset until the next, no sample is newer than this. Both rise.
    marks: VecDeque<(Timestamp, i64)>,
}

impl Index {
    pub(super) fn new(delay: Duration) -> Self {
        Self { delay, marks: VecDeque::new() }
    }

    /// `newest` is of all messages up to this one.
    pub(super) fn note(&mut self, offset: i64, newest: Timestamp) {
        if !self.delay.is_zero() && self.marks.back().is_none_or(|&(last, _)| last < newest) {
            // Coarse enough to bound the marks of a long window.
            let step = (self.delay / 1024).max(Duration::from_secs(1));
            self.marks.push_back((newest + step, offset));
        }
    }

    /// `delivered` must never go back.
    pub(super) fn progress(&mut self, delivered: Place, promised: Timestamp) -> Progress {
        let open = delivered.time - self.delay;
        while self.marks.pop_front_if(|(newest, _)| *newest < open - LOOKBACK).is_some() {}
        let first = |since: Timestamp| {
            let mark = self.marks.get(self.marks.partition_point(|&(newest, _)| newest < since));
            mark.map_or(delivered.offset, |&(_, offset)| offset.min(delivered.offset))
        };
        Progress { closed: first(open), replay: first(open - LOOKBACK), delivered, promised }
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
        let delivered = Place { offset: 100, time: at(995) };
        let progress = Progress { closed: 93, replay: 63, delivered, promised: at(996) };
        assert_eq!(Progress::parse(93, sample), Some(progress));
        assert_eq!(Progress::parse(93, &format!("{sample} 7")), Some(progress));
        assert_eq!(progress.metadata(), sample);
        // An operator has moved the offset, or another program has written it.
        for (closed, metadata) in
            [(5, sample), (101, sample), (93, ""), (93, "gpupipe/10 1 99 1 1")]
        {
            assert_eq!(Progress::parse(closed, metadata), None);
        }
    }

    #[test]
    fn an_offset_is_committed_once_its_windows_are_closed() {
        for (delay, expected) in [(70, (93, 63)), (0, (100, 100))] {
            let mut index = Index::new(Duration::from_secs(delay));
            (0..110).for_each(|offset| index.note(offset, at(10 * offset as u64)));
            let progress = index.progress(Place { offset: 100, time: at(995) }, at(996));
            assert_eq!((progress.closed, progress.replay), expected);
        }
    }
}
