//! Withholds the zeros of profiling counters that have [stopped](is_silent) without an error.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::signals::{SILENT_ROUNDS, is_silent};

use super::{Missing, Profiling, Report};

#[derive(Default)]
pub(crate) struct Silence {
    rounds: u32,
}

impl Silence {
    /// Takes such zeros out of `report`. True if the counters should be set up again.
    pub(crate) fn review(&mut self, report: &mut Report) -> bool {
        let [kernel, engine, sm] =
            [Field::KernelActive, Field::EngineActive, Field::SmActive].map(|f| report.value(f));
        if engine.or(sm).is_none() {
            return false;
        } else if !is_silent(kernel, engine, sm) {
            self.rounds = 0;
            return false;
        }
        let before = report.readings.len();
        report.readings.retain(|reading| !reading.key.row().is_some_and(|row| row.is_profiling()));
        report.miss(Missing::Stale, (before - report.readings.len()) as u64);
        self.rounds = self.rounds.saturating_add(1);
        if self.rounds >= SILENT_ROUNDS {
            report.profiling = Some(Profiling::Silent);
        }
        self.rounds.is_multiple_of(SILENT_ROUNDS)
    }
}
