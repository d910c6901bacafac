//! The data's own time, which is that of the newest sample that can be believed.
//!
//! A leap of over ten minutes is a gap in the input, or a sender whose clock is ahead. Only what
//! comes next can tell which.

use std::time::Duration;

use ahash::HashSet;
use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::MAX_AHEAD;

use super::{Slice, Stream};

/// For how many slices in a row one refusal stands, so that a flood is not judged anew for each.
const REFUSAL_STANDS: u32 = 32;

const DAY: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(crate) struct Clock {
    /// The times of the first and the newest sample that was believed.
    pub span: Option<(Timestamp, Timestamp)>,
    /// The series that have had a sample since the last leap.
    known: HashSet<SeriesId>,
    /// The clock has moved on since the last leap, in short steps.
    is_steady: bool,
    refused: Option<(Timestamp, u32)>,
    /// The samples that were not believed.
    pub ahead: u64,
}

impl Clock {
    /// The present. Before anything is believed, that is the time of what is about to come.
    pub(crate) fn now(&self, stream: &Stream) -> Timestamp {
        let soonest = || stream.coming().map(|slice| slice.first).min();
        self.span.map(|(_, now)| now).or_else(soonest).unwrap_or_default()
    }

    /// Moves on to `slice`, which has just been taken from `stream`. False if it is not believed.
    pub(crate) fn follow(&mut self, slice: &Slice, stream: &Stream) -> bool {
        if self.span.is_none_or(|(_, now)| slice.first > now + MAX_AHEAD) {
            let stands = |&(time, left): &(Timestamp, u32)| left > 0 && slice.first >= time;
            self.refused = match self.refused.filter(stands) {
                Some((time, left)) => Some((time, left - 1)),
                None => (!self.is_gap(slice, stream)).then_some((slice.first, REFUSAL_STANDS)),
            };
            if self.refused.is_some() {
                self.ahead += slice.batch.len() as u64;
                return false;
            }
            self.known.clear();
            self.is_steady = false;
        } else {
            self.is_steady |= self.span.is_some_and(|(_, now)| slice.first > now);
        }
        self.refused = None;
        self.known.extend(slice.batch.series());
        let (start, now) = self.span.unwrap_or((slice.first, slice.last));
        self.span = Some((start, now.max(slice.last)));
        true
    }

    fn is_gap(&self, slice: &Slice, stream: &Stream) -> bool {
        let floor = self.span.map_or(Timestamp(0), |(_, now)| now - MAX_AHEAD);
        let is_old = |other: &&Slice| other.first >= floor && other.first + MAX_AHEAD < slice.first;
        let size = |(slices, points), own: &Slice| (slices + 1, points + own.batch.len());
        let all = || [slice].into_iter().chain(stream.coming());
        let (old, whole) = (all().filter(is_old).fold((0, 0), size), all().fold((0, 0), size));
        if 3 * old.0 >= whole.0 || 3 * old.1 >= whole.1 {
            return false;
        }
        let Some((start, now)) = self.span else { return true };
        let near =
            || all().filter(|other| !is_old(other) && other.first <= slice.first + MAX_AHEAD);
        // Nothing goes on from there, so there is only its own word for it.
        if self.is_steady && slice.first > now + DAY && all().count() - old.0 == 1 {
            return false;
        }
        let series = || near().flat_map(|other| other.batch.series());
        let resumed: HashSet<_> = series().filter(|own| self.known.contains(own)).collect();
        // A stray sample with an old time must not make all the rest seem ahead.
        let began_with_a_stray = start == now
            && series().count() > 4 * self.known.len()
            && slice.first <= Timestamp::now() + MAX_AHEAD;
        2 * resumed.len() > self.known.len()
            || old.0 == 0 && stream.has_unread_requests()
            || began_with_a_stray
    }
}
