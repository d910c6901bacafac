//! One processor in a chain, and what the engine keeps beside it.

use std::path::Path;
use std::sync::Arc;

use ahash::HashSet;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};

use super::checkpoint::Checkpoint;
use super::made::Made;
use crate::component::{Deferred, Processor, StartError};
use crate::metrics::{Counter, Meter};

pub(super) struct Link {
    pub processor: Box<dyn Processor>,
    pub meter: Meter,
    pub produced: Counter,
    pub checkpoint: Option<Arc<Checkpoint>>,
    pub made: Made,
    /// It is a [`Gap`] or an observer, and no component of the config.
    pub is_aside: bool,
    /// When its predecessor was last complete, until it has been so itself.
    pub inherited: Option<Timestamp>,
    /// What each series became before a reload changed that, until it has been ended; and when.
    former: Option<(SeriesMap<SeriesId>, Timestamp)>,
}

/// Stands where a reload has removed a processor that renamed series.
struct Gap;

impl Processor for Gap {
    fn process(&mut self, _: &mut Batch, _: &mut Store, _: Timestamp) {}

    fn renames(&self) -> bool {
        true
    }

    fn renamed(&self, series: SeriesId) -> Option<SeriesId> {
        Some(series)
    }
}

impl Link {
    pub(super) fn new(processor: Box<dyn Processor>, meter: &Meter) -> Self {
        let (meter, produced) = (meter.clone(), meter.produced());
        Self {
            processor,
            meter,
            produced,
            checkpoint: None,
            made: Made::default(),
            is_aside: false,
            inherited: None,
            former: None,
        }
    }

    /// A [`Gap`] whose markers count for `meter`.
    pub(super) fn gap(meter: &Meter) -> Self {
        Self::aside(Box::new(Gap), meter)
    }

    pub(super) fn aside(processor: Box<dyn Processor>, meter: &Meter) -> Self {
        Self { is_aside: true, ..Self::new(processor, meter) }
    }

    /// Gives the processor its stored state, and stores it there from now on.
    pub(super) fn restore(&mut self, state_dir: &Path) -> Result<(), StartError> {
        let meter = &self.meter;
        let open = |state| Checkpoint::open(state_dir, Some(meter.pipeline()), meter, state);
        let opened = self.processor.stateful().map(open).transpose();
        self.checkpoint = opened.map_err(super::blame(meter.role(), meter.name()))?.map(Arc::new);
        Ok(())
    }

    /// The write of its state, if that is due. It blocks.
    pub(super) fn checkpoint(&mut self) -> Option<Deferred> {
        self.checkpoint.as_ref()?.next(self.processor.stateful()?)
    }

    /// Remembers what `before` made of each series, to end those that now become another.
    pub(super) fn follow(&mut self, before: &Link, store: &Store, now: Timestamp) {
        let mut former = SeriesMap::default();
        for series in store.all_series() {
            let earlier = before.former.as_ref().and_then(|(former, _)| former.get(series));
            if let Some(output) = earlier.or_else(|| before.processor.renamed(series)) {
                former.insert(series, output);
            }
        }
        self.former = Some((former, now));
    }

    #[inline]
    pub(super) fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let Some((former, _)) = &mut self.former else {
            return self.processor.process(batch, store, now);
        };
        let mut first = |point: Point<'_>| {
            let output = former.get(point.series)?;
            former.remove(point.series);
            Some((point.series, output, point.time))
        };
        let firsts: Vec<_> = batch.iter().filter_map(&mut first).collect();
        self.processor.process(batch, store, now);
        if firsts.is_empty() {
            return;
        }
        let (mut going, before) =
            (batch.series().iter().copied().collect::<HashSet<_>>(), batch.len());
        for (input, output, time) in firsts {
            let is_over = self.processor.renamed(input) != Some(output) && store.contains(output);
            batch.extend((is_over && going.insert(output)).then(|| Point::stale(output, time)));
        }
        // Markers go first, so that a series' place in a budget is free for its successor.
        batch.rotate(batch.len() - before);
        self.produced.add((batch.len() - before) as u64);
    }

    /// Counts and remembers what `produce` adds to `out`.
    pub(super) fn produce(&mut self, out: &mut Batch, produce: impl FnOnce(&mut Self, &mut Batch)) {
        let before = out.len();
        produce(self, out);
        self.produced.add((out.len() - before) as u64);
        self.made.note((before..out.len()).map(|row| out.get(row)));
    }

    /// Adds what has become due, and then markers for what only its predecessor made.
    pub(super) fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if self.checkpoint.as_ref().is_some_and(|file| file.is_writing()) {
            return;
        }
        self.produce(out, |own, out| own.processor.tick(out, store, now));
        if let Some(time) = self.processor.complete_at()
            && self.inherited.take_if(|inherited| time > *inherited).is_some()
        {
            self.produce(out, |own, out| own.made.end(time, out, store, time));
        }
    }

    pub(super) fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.produce(out, |own, out| own.processor.flush(out, store, now));
    }

    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.made.sweep(store, now);
        self.former.take_if(|(_, since)| now.since(*since) > LOOKBACK);
    }
}
