use std::time::Duration;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};

use super::link::Link;
use crate::component::{Deferred, Processor};
use crate::metrics::{Meter, Registry, Role};

/// A pipeline's processors, in order. Like them it does no I/O and reads no clock.
#[derive(Default)]
pub struct Chain {
    pub(super) links: Vec<Link>,
}

/// How a reload has left the table that a processor's name stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edit {
    None,
    Keys,
    Type,
}

impl Chain {
    /// Adds a processor at the end.
    pub fn push(&mut self, processor: Box<dyn Processor>, meter: &Meter) {
        self.links.push(Link::new(processor, meter));
    }

    /// Adds, before the processor at `place`, one that only reads and is no component of the config.
    /// It is neither counted nor kept by a reload, and is not sure to be ticked.
    pub fn insert_observer(&mut self, place: usize, observer: Box<dyn Processor>) {
        let meter = Registry::default().meter(Role::Processor, "(observer)");
        let link = Link::aside(observer, &meter);
        self.links.insert(place.min(self.links.len()), link);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.links.iter().all(|link| link.is_aside)
    }

    /// The longest that a sample can wait in it.
    pub fn delay(&self) -> Duration {
        self.links.iter().map(|link| link.processor.delay()).sum()
    }

    /// The writes of the state that is due to be stored. They block.
    pub(super) fn checkpoints(&mut self) -> impl Iterator<Item = Deferred> {
        self.links.iter_mut().filter_map(Link::checkpoint)
    }

    /// Puts a batch through every processor.
    pub fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        self.links.iter_mut().for_each(|link| link.process(batch, store, now));
    }

    /// Fills the empty batch `out` with what has become due, processed by the later links.
    pub fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, Link::tick);
    }

    /// As [`tick`](Self::tick), with everything that stopping would lose.
    pub fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, Link::flush);
    }

    /// Names the series that any processor holds.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.links.iter().for_each(|link| link.processor.holds(keep));
    }

    /// Forgets the series that have gone. Called after each sweep of the store.
    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        self.links.iter_mut().for_each(|link| link.sweep(store, now));
    }

    fn collect(
        &mut self,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
        produce: fn(&mut Link, &mut Batch, &mut Store, Timestamp),
    ) {
        for link in &mut self.links {
            if !out.is_empty() {
                link.process(out, store, now);
            }
            produce(link, out, store, now);
        }
    }

    /// Takes the place of `old`. A processor that has not changed moves here as it is, and one that
    /// has is given its predecessor's state. What the others had to say, and the markers that end
    /// their series, go through the rest of `old` into `out`. Returns their last checkpoints.
    pub(super) fn succeed(
        &mut self,
        old: Chain,
        edit: impl Fn(&str) -> Edit,
        (out, store, now): (&mut Batch, &mut Store, Timestamp),
    ) -> Vec<Deferred> {
        let (mut is_taken, mut writes) = (vec![false; self.links.len()], Vec::new());
        // Each with the place before which it goes.
        let (mut gaps, mut place) = (Vec::new(), 0);
        for mut before in old.links {
            if !out.is_empty() {
                before.process(out, store, now);
            }
            if before.is_aside {
                continue;
            }
            let name = before.meter.name();
            let found = (0..is_taken.len())
                .find(|&at| !is_taken[at] && self.links[at].meter.name() == name);
            let edit = edit(name);
            if let Some(at) = found {
                place = at + 1;
            }
            match found.map(|at| (at, &mut self.links[at])) {
                Some((at, link)) if edit == Edit::None => (*link, is_taken[at]) = (before, true),
                Some((at, link))
                    if edit == Edit::Keys
                        && link.processor.lineage() == before.processor.lineage() =>
                {
                    hand_over(before, link, (out, store, now));
                    is_taken[at] = true;
                }
                _ => {
                    writes.extend(dismiss(&mut before, (out, store, now)));
                    if before.processor.renames() {
                        let mut gap = Link::gap(&before.meter);
                        gap.follow(&before, store, now);
                        gaps.push((place, gap));
                    }
                }
            }
        }
        for (link, _) in self.links.iter_mut().zip(is_taken).filter(|(_, is_taken)| !is_taken) {
            link.processor.join_late();
            if link.processor.renames() {
                // One that has only another name goes on from the old one's series.
                let before = gaps.pop().map(|(_, gap)| gap);
                link.follow(&before.unwrap_or_else(|| Link::gap(&link.meter)), store, now);
            }
        }
        gaps.sort_by_key(|&(place, _)| place);
        gaps.into_iter().rev().for_each(|(place, gap)| self.links.insert(place, gap));
        writes
    }
}

/// The state passes as it would through a restart, but in memory.
fn hand_over(
    mut old: Link,
    new: &mut Link,
    (out, store, now): (&mut Batch, &mut Store, Timestamp),
) {
    old.processor.stateful().into_iter().for_each(|state| state.attach());
    old.flush(out, store, now);
    let state = old.processor.stateful().and_then(|state| state.checkpoint());
    if let Some(successor) = new.processor.stateful() {
        if let Err(cause) = successor.restore(&state.unwrap_or_default(), now) {
            tracing::error!("processor `{}`: starting afresh: {cause}", new.meter.name());
        }
        // With no file, nothing else would take what it now wants stored.
        if old.checkpoint.is_some() { successor.attach() } else { drop(successor.checkpoint()) }
    }
    if new.processor.renames() {
        new.follow(&old, store, now);
    }
    new.inherited = old.processor.complete_at();
    (new.checkpoint, new.made) = (old.checkpoint, old.made);
}

fn dismiss(
    link: &mut Link,
    (out, store, now): (&mut Batch, &mut Store, Timestamp),
) -> Option<Deferred> {
    link.processor.stateful().into_iter().for_each(|state| state.detach());
    link.flush(out, store, now);
    link.produce(out, |link, out| link.made.end(Timestamp(u64::MAX), out, store, now));
    link.checkpoint()
}
