//! Finds the offset before which every message's windows have closed.

use std::collections::VecDeque;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::LOOKBACK;
use serde::{Deserialize, Serialize};

use super::progress::Progress;

/// One entry of an [`OffsetIndex`]: from `offset` until the next entry's, no sample is newer than
/// `newest`.
#[derive(Deserialize, Serialize)]
struct Mark {
    newest: Timestamp,
    offset: i64,
}

/// Maps sample times to a partition's offsets, to find the messages that open windows depend on.
#[derive(Deserialize, Serialize)]
pub(super) struct OffsetIndex {
    /// How long a sample can wait in the processors.
    pub delay: Duration,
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

    /// Sets the `closed` and `warm_up` offsets of `progress` from its delivered position, which must be
    /// no earlier than in the previous call. Drops the entries that no later call will need.
    pub(super) fn locate(&mut self, progress: &mut Progress) {
        let delivered = progress.delivered;
        let open = delivered.time - self.delay;
        while self.marks.pop_front_if(|mark| mark.newest < open - LOOKBACK).is_some() {}
        let first_offset = |since: Timestamp| {
            let mark = self.marks.get(self.marks.partition_point(|mark| mark.newest < since));
            mark.map_or(delivered.offset, |mark| mark.offset.min(delivered.offset))
        };
        progress.closed = first_offset(open);
        progress.warm_up = first_offset(open - LOOKBACK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::progress::Position;

    fn at(seconds: u64) -> Timestamp {
        Timestamp((1_800_000_000 + seconds) * 1_000_000_000)
    }

    #[test]
    fn an_offset_is_committed_once_its_windows_are_closed() {
        for (delay, expected) in [(70, (93, 63)), (0, (100, 100))] {
            let mut index = OffsetIndex::new(Duration::from_secs(delay));
            for offset in 0..110 {
                index.record(offset, at(10 * offset as u64));
            }
            let delivered = Position { offset: 100, time: at(995) };
            let mut progress = Progress { delivered, ..Progress::default() };
            index.locate(&mut progress);
            assert_eq!((progress.closed, progress.warm_up), expected);
        }
    }
}
