//! Counts a card's XIDs from what a page shows of them.
//!
//! Each kind of line misses some events and none makes any up, so a code's count is the most that
//! any one kind has seen.

use std::collections::BTreeMap;

use gpupipe_gpu::xid;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Timestamp, counter};
use smallvec::SmallVec;

const MAX_CODES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Witness {
    /// The gauge of the last code. It stays until the next, so only a change is an event.
    LastCode,
    /// The exporter's own counter of this code.
    Total(u16),
    /// Its count of this code in a sliding window.
    Window(u16),
}

#[derive(Default)]
pub(super) struct Tally {
    /// By kind of witness.
    seen: [f64; 3],
    /// The last values of the two that count, and their times.
    last: [(f64, Timestamp); 2],
    /// Whether each has had a marker since.
    has_left: [bool; 2],
    pub series: Option<SeriesId>,
}

impl Tally {
    pub(super) fn count(&self) -> f64 {
        self.seen.into_iter().fold(0.0, f64::max)
    }
}

#[derive(Default)]
pub(super) struct Xids {
    pub tallies: BTreeMap<u16, Tally>,
    /// The codes on the page at `time`, and at the time before. MIG instances each have a line.
    codes: [SmallVec<[u16; 4]>; 2],
    time: Timestamp,
    /// The gauge has had a marker since its last value.
    has_left: bool,
}

impl Xids {
    pub(super) fn with_critical_codes() -> Self {
        let tallies = xid::CRITICAL.into_iter().map(|code| (code as u16, Tally::default()));
        Self { tallies: tallies.collect(), ..Self::default() }
    }

    fn tally(&mut self, code: u16) -> Option<&mut Tally> {
        let fits = self.tallies.len() < MAX_CODES || self.tallies.contains_key(&code);
        (code > 0 && fits).then(|| self.tallies.entry(code).or_default())
    }

    /// `raw` is `None` for a marker or a blank.
    pub(super) fn observe(&mut self, witness: Witness, time: Timestamp, raw: Option<f64>) {
        let (kind, code) = match witness {
            Witness::LastCode => return self.observe_code(time, raw),
            Witness::Total(code) => (0, code),
            Witness::Window(code) => (1, code),
        };
        let Some(tally) = self.tally(code) else { return };
        let (last, then) = &mut tally.last[kind];
        match raw {
            // Lines of one time are copies, for holders or instances.
            Some(value) if time > *then || time == *then && value > *last => {
                tally.seen[kind + 1] += match witness {
                    Witness::Total(_) => counter::increase(*last, value),
                    // A count in a window falls as events leave it, which is no reset.
                    _ => (value - *last).max(0.0),
                };
                (*last, *then, tally.has_left[kind]) = (value, time, false);
            }
            Some(_) => {}
            None => tally.has_left[kind] |= time > *then,
        }
    }

    fn observe_code(&mut self, time: Timestamp, raw: Option<f64>) {
        let Some(code) = raw else {
            self.has_left |= time > self.time;
            return;
        };
        if time > self.time {
            (self.time, self.has_left) = (time, false);
            self.codes = [SmallVec::new(), std::mem::take(&mut self.codes[0])];
        }
        let code = code as u16;
        if time == self.time && !self.codes[0].contains(&code) && self.codes[0].len() < MAX_CODES {
            self.codes[0].push(code);
            let is_new = !self.codes[1].contains(&code);
            self.tally(code).into_iter().for_each(|tally| tally.seen[0] += f64::from(is_new));
        }
    }

    /// The card's other lines have come, so what has left the page did not just miss a scrape. If
    /// it comes back with the same value, that is a new event.
    pub(super) fn confirm_absences(&mut self) {
        if std::mem::take(&mut self.has_left) {
            self.codes[0].clear();
        }
        for tally in self.tallies.values_mut() {
            let left = tally.last.iter_mut().zip(std::mem::take(&mut tally.has_left));
            left.filter(|(_, has_left)| *has_left).for_each(|((last, _), _)| *last = 0.0);
        }
    }
}
