//! Withholds the zeros of profiling counters that have [stopped](is_silent) without an error.

use gpupipe_gpu::activity::{SILENT_READINGS, is_silent};
use gpupipe_gpu::catalogue::Field;

use super::report::{Missing, Profiling, Report};

/// Counts the consecutive readings in which a busy GPU's profiling counters were exactly 0.
#[derive(Default)]
pub(crate) struct SilenceDetector {
    silent_readings: u32,
}

impl SilenceDetector {
    /// Removes the profiling readings from `report` if the counters have stopped. Returns true
    /// when the caller should set the counters up again.
    pub(crate) fn remove_false_zeros(&mut self, report: &mut Report) -> bool {
        let kernel = report.value(Field::KernelActive);
        let engine = report.value(Field::EngineActive);
        let sm = report.value(Field::SmActive);
        if engine.is_none() && sm.is_none() {
            return false;
        }
        if !is_silent(kernel, engine, sm) {
            self.silent_readings = 0;
            return false;
        }
        let before = report.readings.len();
        report.readings.retain(|reading| !reading.key.row().is_some_and(|row| row.is_profiling()));
        report.miss(Missing::Stale, (before - report.readings.len()) as u64);
        self.silent_readings = self.silent_readings.saturating_add(1);
        if self.silent_readings >= SILENT_READINGS {
            report.profiling = Some(Profiling::Silent);
        }
        self.silent_readings.is_multiple_of(SILENT_READINGS)
    }
}
