//! Profiling counters that have stopped without an error: they read exactly 0 while kernels run.
//! Passed on, those zeros would make a busy GPU look idle.

use gpupipe_gpu::catalogue::Field;

use super::{Missing, Profiling, Report};

const BUSY: f64 = 0.5;
/// A job that has just begun looks the same for a round, since the two figures cover different spans.
const ROUNDS: u32 = 3;

#[derive(Default)]
pub(crate) struct Silence {
    rounds: u32,
}

impl Silence {
    /// Takes such zeros out of `report`. True if the counters should be set up again.
    pub(crate) fn review(&mut self, report: &mut Report) -> bool {
        let activity = [Field::EngineActive, Field::SmActive].map(|field| report.value(field));
        let Some(most) = activity.into_iter().flatten().reduce(f64::max) else { return false };
        if most > 0.0 || report.value(Field::KernelActive).is_none_or(|kernel| kernel < BUSY) {
            self.rounds = 0;
            return false;
        }
        let before = report.readings.len();
        report.readings.retain(|reading| !reading.key.row().is_some_and(|row| row.is_profiling()));
        report.miss(Missing::Stale, (before - report.readings.len()) as u64);
        self.rounds = self.rounds.saturating_add(1);
        if self.rounds >= ROUNDS {
            report.profiling = Some(Profiling::Silent);
        }
        self.rounds.is_multiple_of(ROUNDS)
    }
}
