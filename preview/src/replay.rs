//! Drives a chain of processors as the engine does, with the input's timestamps for a clock.

use std::time::Duration;

use gpupipe_exporters::prometheus::TextRenderer;
use gpupipe_model::store::Store;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::Registry;
use gpupipe_terminal::Failure;

use crate::input::{Clock, Progress, Stream};
use crate::overflow::OverflowTotals;
use crate::tracker::SeriesTracker;

/// The shortest step between two ticks of the processors.
const MIN_TICK_STEP: Duration = Duration::from_secs(1);
/// How often silent series are ended, and the budgets' overflow counters are read.
const SAMPLING_INTERVAL: Duration = Duration::from_secs(15);

/// One run of the input through the processors, and what was observed.
#[derive(Default)]
pub(crate) struct Replay {
    /// The series that went into the processors.
    pub before: SeriesTracker,
    /// The series that came out of the processors.
    pub after: SeriesTracker,
    pub clock: Clock,
    /// Collects the processors' output, for `--print`.
    pub renderer: Option<TextRenderer>,
    /// The registry that holds the processors' own metrics.
    pub registry: Registry,
    pub overflows: OverflowTotals,
    last_tick: Option<Timestamp>,
    last_sweep: Timestamp,
}

impl Replay {
    pub(crate) fn new(registry: Registry, renderer: Option<TextRenderer>) -> Self {
        Self { registry, renderer, ..Self::default() }
    }

    /// Puts the whole stream through `chain`, and then flushes the processors.
    pub(crate) fn run(
        &mut self,
        stream: &mut Stream,
        chain: &mut Chain,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<(), Failure> {
        while let Some(mut slice) = stream.next(store, progress)? {
            if self.clock.advance(&slice, stream) {
                // The processors are ticked only up to a millisecond before the new samples. Their
                // time may be the very end of an aggregation window, which must not close before
                // they are in it.
                self.tick_until(slice.first - MILLISECOND, chain, store);
            }
            let now = self.clock.now(stream);
            self.before.add(&slice.batch, store, now);
            chain.process(&mut slice.batch, store, now);
            self.record_output(&slice.batch, store, now);
        }
        let now = self.clock.now(stream);
        let mut output = Batch::default();
        chain.flush(&mut output, store, now);
        self.record_output(&output, store, now);
        self.sweep(now);
        Ok(())
    }

    /// Ticks the processors from the last tick up to `end`. The steps grow, so that a gap of years
    /// in the input takes about as long as a gap of hours.
    fn tick_until(&mut self, end: Timestamp, chain: &mut Chain, store: &mut Store) {
        let start = self.last_tick.unwrap_or(end - MILLISECOND);
        let mut time = start;
        let mut output = Batch::default();
        while time < end {
            let step = MIN_TICK_STEP.max(time.since(start) / 4);
            time = (time + step).min(end);
            output.clear();
            chain.tick(&mut output, store, time);
            if time.since(self.last_sweep) >= SAMPLING_INTERVAL {
                self.sweep(time);
            }
            self.record_output(&output, store, time);
        }
        self.last_tick = Some(time);
    }

    /// Ends silent series, and reads the budgets' overflow counters. The series of the input and of
    /// the output are ended at the same moment, or one could count as live on only one side.
    fn sweep(&mut self, now: Timestamp) {
        self.last_sweep = now;
        self.before.sweep(now);
        self.after.sweep(now);
        self.overflows.update(&self.registry.read());
    }

    fn record_output(&mut self, batch: &Batch, store: &mut Store, now: Timestamp) {
        self.after.add(batch, store, now);
        if let Some(renderer) = &mut self.renderer {
            renderer.record(batch, store);
        }
    }

    /// The time from the input's first sample to its last. Zero if all samples are of one moment.
    pub(crate) fn duration(&self) -> Duration {
        let duration = self.clock.elapsed();
        let is_one_moment = duration < Duration::from_secs(1) && !self.before.has_history;
        if is_one_moment { Duration::ZERO } else { duration }
    }
}
