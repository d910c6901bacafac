//! Tells a failed GPU from a stalled DCGM host engine. Both give old or blank values, and DCGM
//! samples all GPUs on one thread. So a GPU counts as down only if another GPU has newer values.

use std::sync::atomic::Ordering::Relaxed;

use super::connection::Connection;
use super::selection::VITAL_FIELDS;
use super::values::{between, now_micros};
use crate::devices::{Missing, Report, State};

pub(super) const LOST: &str = "DCGM has no reading of it. Look for XIDs in `dmesg`";

#[derive(Default)]
pub(super) struct Liveness {
    /// The time since which every reading of the GPU has been blank, in microseconds since 1970.
    blank_since: Option<i64>,
}

impl Liveness {
    /// Decides whether the GPU is up, and flags the engine as stalled if no GPU has fresh values.
    /// `newest` is the time of this GPU's newest value that is not blank.
    pub(super) fn state(&mut self, connection: &Connection, report: &Report, newest: i64) -> State {
        let stalled = &connection.settings.history.stalled;
        if VITAL_FIELDS.iter().any(|&field| report.readings.iter().any(|r| r.key.is(field))) {
            connection.newest.fetch_max(newest, Relaxed);
            stalled.store(false, Relaxed);
            self.blank_since = None;
            return State::Up;
        }
        let interval = connection.settings.interval;
        let newest_of_any = connection.newest.load(Relaxed);
        let is_stale = report.missed(Missing::Stale);
        let others_work;
        let is_certain;
        if is_stale {
            others_work = between(newest, newest_of_any) > interval;
            is_certain = true;
        } else {
            // This GPU's values are blank. Before deciding that the whole host engine has stalled,
            // wait two readings to see whether another GPU gets a fresh value.
            let since = *self.blank_since.get_or_insert_with(now_micros);
            others_work = newest_of_any > since;
            is_certain = between(since, now_micros()) > interval.mul_f64(1.5);
        }
        if is_certain && !others_work {
            stalled.store(true, Relaxed);
        }
        let is_only_gpu = !is_stale && connection.listed.lock().len() == 1;
        if others_work || is_only_gpu { State::Down(LOST.into()) } else { State::Unknown }
    }
}
