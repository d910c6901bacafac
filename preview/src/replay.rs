//! Drives a chain as the engine does, with the data's time for a clock.

use std::time::Duration;

use gpupipe_exporters::prometheus::TextRenderer;
use gpupipe_model::store::Store;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::Registry;
use gpupipe_terminal::Failure;

use super::input::{Clock, Progress, Stream};
use super::report::Overflows;
use super::tally::Tally;

const SECOND: Duration = Duration::from_secs(1);
/// How often to look for silent series, and to read what the budgets have refused.
const SWEEP: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Replay {
    pub before: Tally,
    pub after: Tally,
    pub clock: Clock,
    pub renderer: Option<TextRenderer>,
    pub registry: Registry,
    pub overflows: Overflows,
    pub swept: Timestamp,
}

impl Replay {
    pub(super) fn run(
        &mut self,
        stream: &mut Stream,
        chain: &mut Chain,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<(), Failure> {
        let (mut due, mut ticked) = (Batch::default(), None);
        while let Some(mut slice) = stream.next(store, progress)? {
            if self.clock.follow(&slice, stream) {
                // Just short of the slice, whose time may be the very end of a window.
                let until = slice.first - MILLISECOND;
                let since = *ticked.get_or_insert(until - MILLISECOND);
                while let Some(last) = ticked.filter(|&last| last < until) {
                    // Ever longer steps, so that a gap of years takes no longer than one of hours.
                    let time = (last + SECOND.max(last.since(since) / 4)).min(until);
                    due.clear();
                    chain.tick(&mut due, store, time);
                    if time.since(self.swept) >= SWEEP {
                        self.sweep(time);
                    }
                    self.collect(&due, store, time);
                    ticked = Some(time);
                }
            }
            let now = self.clock.now(stream);
            self.before.add(&slice.batch, store, now);
            chain.process(&mut slice.batch, store, now);
            self.collect(&slice.batch, store, now);
        }
        let now = self.clock.now(stream);
        due.clear();
        chain.flush(&mut due, store, now);
        self.collect(&due, store, now);
        self.sweep(now);
        Ok(())
    }

    /// Both ends at once, or a series could be live at only one of them.
    fn sweep(&mut self, now: Timestamp) {
        self.swept = now;
        self.before.sweep(now);
        self.after.sweep(now);
        self.overflows.note(&self.registry.read());
    }

    fn collect(&mut self, batch: &Batch, store: &mut Store, now: Timestamp) {
        self.after.add(batch, store, now);
        self.renderer.iter_mut().for_each(|renderer| renderer.record(batch, store));
    }

    /// The time from the first sample to the last. Zero if they are all of one moment.
    pub(super) fn duration(&self) -> Duration {
        let duration = self.clock.span.map_or(Duration::ZERO, |(start, end)| end.since(start));
        if duration >= SECOND || self.before.has_history { duration } else { Duration::ZERO }
    }
}
