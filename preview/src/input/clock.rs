//! The clock by which `preview` replays its input. Its time is that of the newest sample with a
//! plausible timestamp.
//!
//! The input arrives in slices, which are groups of samples less than a second apart. A jump of
//! over ten minutes is either a gap in the input, or a sender whose clock is ahead. The clock tells
//! which from the slices that come after the jump. It does not follow a smaller jump either, if the
//! input then goes on from before it.

use std::time::Duration;

use ahash::HashSet;
use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MAX_AHEAD;

use super::slice::Slice;
use super::stream::Stream;

/// Once a jump in time has been put down to a sender's wrong clock, this many more slices of input
/// that are as far ahead are rejected with no check. That avoids searching the upcoming input again
/// for each slice in a long run from that sender.
const REJECTION_SLICES: u32 = 32;

/// How many of the following slices are searched for one that goes on from before a small jump.
const SMALL_JUMP_SLICES: usize = 8;

const DAY: Duration = Duration::from_hours(24);

/// The times of the first and the newest sample that the clock accepted.
#[derive(Clone, Copy)]
struct Span {
    start: Timestamp,
    now: Timestamp,
}

/// A jump in time that was taken to come from a wrong clock.
struct Rejection {
    /// The time that the input jumped to. Samples at or after it are also taken to come from the
    /// wrong clock.
    time: Timestamp,
    slices_left: u32,
}

/// Follows the timestamps of the input, and ignores those from a clock that is far ahead.
#[derive(Default)]
pub(crate) struct Clock {
    span: Option<Span>,
    /// The series that have had a sample since the last jump.
    recent_series: HashSet<SeriesId>,
    /// Whether the clock has advanced by a short step since the last jump.
    is_steady: bool,
    rejection: Option<Rejection>,
    /// How many samples were taken to come from a wrong clock.
    pub samples_ahead: u64,
}

impl Clock {
    /// The replay's current time. Until any samples have been accepted, it is the earliest time in
    /// the input that has been read ahead.
    pub(crate) fn now(&self, stream: &Stream) -> Timestamp {
        match self.span {
            Some(span) => span.now,
            None => stream.upcoming().map(|slice| slice.first).min().unwrap_or_default(),
        }
    }

    /// The time from the first accepted sample to the newest.
    pub(crate) fn elapsed(&self) -> Duration {
        self.span.map_or(Duration::ZERO, |span| span.now.since(span.start))
    }

    /// Advances the clock to `slice`, which has just been taken from `stream`. Returns false, and
    /// keeps the time, if the slice seems to come from a wrong clock.
    pub(crate) fn advance(&mut self, slice: &Slice, stream: &Stream) -> bool {
        if let Some(span) = self.span
            && slice.first <= span.now + MAX_AHEAD
        {
            let mut following = stream.upcoming().take(SMALL_JUMP_SLICES);
            if following.any(|next| slice.is_ahead_of(next, span.now)) {
                return false;
            }
            self.is_steady |= slice.first > span.now;
        } else if self.rejects_jump(slice, stream) {
            self.samples_ahead += slice.batch.len() as u64;
            return false;
        } else {
            self.recent_series.clear();
            self.is_steady = false;
        }
        self.rejection = None;
        self.recent_series.extend(slice.batch.series());
        let span = self.span.get_or_insert(Span { start: slice.first, now: slice.last });
        span.now = span.now.max(slice.last);
        true
    }

    /// Whether the jump in time to `slice` comes from a sender's wrong clock. If a jump to the same
    /// or an earlier time was rejected recently, the answer is yes with no further check.
    fn rejects_jump(&mut self, slice: &Slice, stream: &Stream) -> bool {
        if let Some(rejection) = &mut self.rejection
            && rejection.slices_left > 0
            && slice.first >= rejection.time
        {
            rejection.slices_left -= 1;
            return true;
        }
        if self.is_gap(slice, stream) {
            return false;
        }
        self.rejection = Some(Rejection { time: slice.first, slices_left: REJECTION_SLICES });
        true
    }

    /// Whether a jump to `slice` is a real gap in the input, judging by the slices that follow.
    fn is_gap(&self, slice: &Slice, stream: &Stream) -> bool {
        let earliest = self.span.map_or(Timestamp(0), |span| span.now - MAX_AHEAD);
        let mut before_jump = Vec::new();
        let mut others = Vec::new();
        for next in std::iter::once(slice).chain(stream.upcoming()) {
            if next.first >= earliest && next.first + MAX_AHEAD < slice.first {
                before_jump.push(next);
            } else {
                others.push(next);
            }
        }
        // The jump is not a real gap if at least a third of the upcoming input, counted in slices
        // or in points, still has timestamps from before the jump.
        let points = |slices: &[&Slice]| slices.iter().map(|next| next.batch.len()).sum::<usize>();
        if 2 * before_jump.len() >= others.len() || 2 * points(&before_jump) >= points(&others) {
            return false;
        }
        let Some(span) = self.span else { return true };
        // If time has been advancing in short steps, a jump of over a day is not believed when only
        // one slice of the input shows it.
        if self.is_steady && slice.first > span.now + DAY && others.len() == 1 {
            return false;
        }

        let mut resumed_series = HashSet::<SeriesId>::default();
        let mut points_near_jump = 0;
        for next in others.iter().filter(|next| next.first <= slice.first + MAX_AHEAD) {
            points_near_jump += next.batch.len();
            let series = next.batch.series().iter();
            resumed_series.extend(series.filter(|id| self.recent_series.contains(id)));
        }
        let most_series_resume = 2 * resumed_series.len() > self.recent_series.len();
        let input_continues_after_jump = before_jump.is_empty() && stream.has_unread_requests();
        // The jump is also believed if the input seems to have begun with a stray old sample.
        // Otherwise all the rest of the input would seem to come from a clock that is ahead.
        let began_with_a_stray = span.start == span.now
            && points_near_jump > 4 * self.recent_series.len()
            && slice.first <= Timestamp::now() + MAX_AHEAD;
        most_series_resume || input_continues_after_jump || began_with_a_stray
    }
}
