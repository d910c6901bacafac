//! A pipeline's processors in order, and how a reload passes their state to a new chain.

use std::time::Duration;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};

use super::link::Link;
use crate::component::{Deferred, Processor};
use crate::metrics::{Meter, Registry, Role};

/// A pipeline's processors, in order. Like a processor, a chain does no I/O and reads no clock.
#[derive(Default)]
pub struct Chain {
    pub(super) links: Vec<Link>,
}

/// How a reload has changed the config of the processor with some name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConfigChange {
    /// The processor's config is the same.
    Unchanged,
    /// The processor has the same type, and different keys.
    Keys,
    /// The processor has a different type, or is new, or is gone.
    Replaced,
}

/// A placeholder for a removed processor that renamed series, and the position at which to insert
/// the placeholder into the new chain.
struct Placeholder {
    position: usize,
    link: Link,
}

impl Chain {
    /// Adds a processor at the end of the chain.
    pub fn push(&mut self, processor: Box<dyn Processor>, meter: &Meter) {
        self.links.push(Link::new(processor, meter));
    }

    /// Inserts an observer before the processor at `position`. An observer only reads points, and is
    /// not a component of the config: it has no metrics, a reload does not keep it, and it may not
    /// be ticked.
    pub fn insert_observer(&mut self, position: usize, observer: Box<dyn Processor>) {
        let meter = Registry::default().meter(Role::Processor, "(observer)");
        let link = Link::internal(observer, &meter);
        self.links.insert(position.min(self.links.len()), link);
    }

    /// Whether the chain has no processor from the config.
    pub(super) fn is_empty(&self) -> bool {
        self.links.iter().all(|link| link.is_internal)
    }

    /// The longest time that a sample can wait in the chain's processors.
    pub fn delay(&self) -> Duration {
        self.links.iter().map(|link| link.processor.delay()).sum()
    }

    /// Returns the blocking writes of the processors' checkpoints that are due.
    pub(super) fn due_checkpoints(&mut self) -> impl Iterator<Item = Deferred> {
        self.links.iter_mut().filter_map(Link::due_checkpoint)
    }

    /// Puts a batch through every processor.
    pub fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        for link in &mut self.links {
            link.process(batch, store, now);
        }
    }

    /// Fills the empty batch `out` with each processor's due results, after putting those results
    /// through the later processors.
    pub fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, Link::tick);
    }

    /// Fills the empty batch `out` with all results that stopping would lose, after putting those
    /// results through the later processors.
    pub fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, Link::flush);
    }

    /// Calls `keep` with each series whose id a processor depends on.
    pub fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for link in &self.links {
            link.processor.holds(keep);
        }
    }

    /// Forgets the series that have left the store. Called after each sweep of the store.
    pub(super) fn sweep(&mut self, store: &Store, now: Timestamp) {
        for link in &mut self.links {
            link.sweep(store, now);
        }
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

    /// Makes this new chain continue from `old_chain` on a reload.
    ///
    /// An unchanged processor moves into this chain as it is, and a changed processor is given the
    /// old processor's state. Any other old processor is flushed and its series are ended: those
    /// points go through the rest of `old_chain` into `out`. Returns the writes of the removed
    /// processors' last checkpoints.
    pub(super) fn take_over(
        &mut self,
        old_chain: Chain,
        change_of: impl Fn(&str) -> ConfigChange,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) -> Vec<Deferred> {
        let mut has_old_state = vec![false; self.links.len()];
        let mut writes = Vec::new();
        let mut placeholders = Vec::new();
        let mut position = 0;
        for mut old in old_chain.links {
            if !out.is_empty() {
                old.process(out, store, now);
            }
            if old.is_internal {
                continue;
            }
            let name = old.meter.name();
            let same_name = (0..self.links.len())
                .find(|&index| !has_old_state[index] && self.links[index].meter.name() == name);
            if let Some(index) = same_name {
                position = index + 1;
                let new = &mut self.links[index];
                match change_of(name) {
                    ConfigChange::Unchanged => {
                        *new = old;
                        has_old_state[index] = true;
                        continue;
                    }
                    ConfigChange::Keys
                        if new.processor.state_compatibility()
                            == old.processor.state_compatibility() =>
                    {
                        new.inherit_state(old, out, store, now);
                        has_old_state[index] = true;
                        continue;
                    }
                    ConfigChange::Keys | ConfigChange::Replaced => {}
                }
            }
            writes.extend(old.remove(out, store, now));
            if old.processor.renames() {
                let mut link = Link::pass_through(&old.meter);
                link.remember_outputs_of(&old, store, now);
                placeholders.push(Placeholder { position, link });
            }
        }
        for (link, has_old_state) in self.links.iter_mut().zip(has_old_state) {
            if has_old_state {
                continue;
            }
            link.processor.added_by_reload();
            if link.processor.renames() {
                // The new processor may be a removed one under another name. So it inherits the
                // record of the removed processor's output series, and sends stale markers only for
                // those that it does not produce itself.
                let old = match placeholders.pop() {
                    Some(placeholder) => placeholder.link,
                    None => Link::pass_through(&link.meter),
                };
                link.remember_outputs_of(&old, store, now);
            }
        }
        placeholders.sort_by_key(|placeholder| placeholder.position);
        for placeholder in placeholders.into_iter().rev() {
            self.links.insert(placeholder.position, placeholder.link);
        }
        writes
    }
}
