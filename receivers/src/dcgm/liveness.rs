//! Tells a GPU that has stopped from an engine that has. Either gives old or blank values, and DCGM
//! samples all GPUs on one thread; so a GPU is down only if another has been read since.

use std::sync::atomic::Ordering::Relaxed;

use super::selection::VITAL;
use super::session::Connection;
use super::values::{between, now_micros};
use crate::devices::{Missing, Report, State};

pub(super) const LOST: &str = "DCGM has no reading of it. Look for XIDs in `dmesg`";

#[derive(Default)]
pub(super) struct Liveness {
    /// The time of the first round of those in which it has been blank.
    blank_since: Option<i64>,
}

impl Liveness {
    /// `newest` is the time of the GPU's newest value that is not blank.
    pub(super) fn judge(&mut self, connection: &Connection, report: &Report, newest: i64) -> State {
        let stalled = &connection.settings.past.stalled;
        if VITAL.iter().any(|&field| report.readings.iter().any(|r| r.key.is(field))) {
            connection.newest.fetch_max(newest, Relaxed);
            stalled.store(false, Relaxed);
            self.blank_since = None;
            return State::Up;
        }
        let anywhere = connection.newest.load(Relaxed);
        let (others_go_on, is_sure) = if report.missed(Missing::Stale) {
            (between(newest, anywhere) > connection.settings.interval, true)
        } else {
            // The others get two rounds to show that they are well.
            let since = *self.blank_since.get_or_insert_with(now_micros);
            (
                anywhere > since,
                between(since, now_micros()) > connection.settings.interval.mul_f64(1.5),
            )
        };
        if is_sure && !others_go_on {
            stalled.store(true, Relaxed);
        }
        let is_only_one = !report.missed(Missing::Stale) && connection.listed.lock().len() == 1;
        if others_go_on || is_only_one { State::Down(LOST.into()) } else { State::Unknown }
    }
}
