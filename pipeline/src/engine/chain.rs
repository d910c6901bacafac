use std::path::Path;
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use crate::component::{Deferred, Processor, StartError};
use crate::ledger::{Count, Meter};
use crate::model::{Batch, Timestamp};
use crate::store::{SeriesId, Store};

struct Link {
    processor: Box<dyn Processor>,
    meter: Meter,
    produced: Count,
    checkpoint: Option<Arc<Checkpoint>>,
}

/// A pipeline's processors, in order. Like them it does no I/O and reads no clock.
#[derive(Default)]
pub struct Chain {
    links: Vec<Link>,
}

impl Chain {
    /// Adds a processor at the end.
    pub fn push(&mut self, processor: Box<dyn Processor>, meter: &Meter) {
        let (meter, produced) = (meter.clone(), meter.produced());
        self.links.push(Link { processor, meter, produced, checkpoint: None });
    }

    /// Gives the processors their stored state, and stores it there from now on.
    pub(super) fn restore(&mut self, state_dir: &Path, pipeline: &str) -> Result<(), StartError> {
        for Link { processor, meter, checkpoint, .. } in &mut self.links {
            let open = |processor| {
                Checkpoint::open(state_dir, Some(pipeline), meter, processor).map(Arc::new)
            };
            *checkpoint = processor
                .stateful()
                .map(open)
                .transpose()
                .map_err(super::blame(meter.role(), meter.name()))?;
        }
        Ok(())
    }

    /// The writes of the state that is due to be stored. They block.
    pub(super) fn checkpoints(&mut self) -> impl Iterator<Item = Deferred> {
        self.links
            .iter_mut()
            .filter_map(|link| link.checkpoint.as_ref()?.next(link.processor.stateful()?))
    }

    /// Puts a batch through every processor.
    pub fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        for link in &mut self.links {
            link.processor.process(batch, store, now);
        }
    }

    /// Fills the empty batch `out` with what has become due, processed by the later links.
    pub fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, |link, out, store| {
            if link.checkpoint.as_ref().is_none_or(|file| !file.is_writing()) {
                link.processor.tick(out, store, now);
            }
        });
    }

    /// As [`tick`](Self::tick), with everything that stopping would lose.
    pub fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, |link, out, store| link.processor.flush(out, store, now));
    }

    /// Names the series that any processor holds.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.links.iter().for_each(|link| link.processor.holds(keep));
    }

    fn collect(
        &mut self,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
        produce: impl Fn(&mut Link, &mut Batch, &mut Store),
    ) {
        for link in &mut self.links {
            if !out.is_empty() {
                link.processor.process(out, store, now);
            }
            let before = out.len();
            produce(link, out, store);
            link.produced.add((out.len() - before) as u64);
        }
    }
}
