//! A pipeline's processors in order, and how a reload passes their state to a new chain.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::state::{StateError, StateReader, StateWriter};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};

use super::environment::Environment;
use super::link::{Link, LinkKind};
use super::recipe::{LinkRecipe, Recipe};
use crate::component::Processor;
use crate::metrics::{Meter, Registry, Role};

/// A pipeline's processors, in order. Like a processor, a chain does no I/O and reads no clock.
#[derive(Default)]
pub struct Chain {
    pub(super) links: Vec<Link>,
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
        self.links.push(Link::new(processor, meter, LinkKind::Configured(None)));
    }

    /// Adds a processor at the end of a chain whose state is to survive restarts and reloads.
    pub fn push_with_recipe(
        &mut self,
        processor: Box<dyn Processor>,
        meter: &Meter,
        recipe: Recipe,
    ) {
        self.links.push(Link::new(processor, meter, LinkKind::Configured(Some(Arc::new(recipe)))));
    }

    /// Builds the chain of `pipeline` that `links` describe, with no state.
    pub(super) fn build(
        links: &[LinkRecipe],
        pipeline: &str,
        environment: &Environment,
    ) -> Result<Self, StateError> {
        let mut chain = Self::default();
        for LinkRecipe { name, recipe, has_state } in links {
            let meter = environment.registry.meter(Role::Processor, name).within(pipeline);
            let built = recipe
                .as_ref()
                .map(|recipe| (environment.processor_factory)(recipe, meter.clone()));
            chain.links.push(match built {
                Some(Ok(processor)) => {
                    Link::new(processor, &meter, LinkKind::Configured(recipe.clone()))
                }
                Some(Err(cause)) if *has_state => {
                    return Err(StateError::invalid(format_args!("processor `{name}`: {cause}")));
                }
                // A processor with no state may be of a type that this program no longer has.
                Some(Err(_)) | None => Link::pass_through(&meter),
            });
        }
        Ok(chain)
    }

    /// Describes the chain, so that [`build`](Self::build) can make it again.
    pub(super) fn describe(&self) -> Vec<LinkRecipe> {
        self.saved_links().map(Link::describe).collect()
    }

    fn saved_links(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| link.kind != LinkKind::Observer)
    }

    /// Writes the state of every link. If any processor has state, all are saved, since what the
    /// others have cached may shape its input.
    pub(super) fn save_links(&self, state: &mut StateWriter) -> Result<(), StateError> {
        let has_state = self.has_state();
        self.saved_links().try_for_each(|link| link.save(state, has_state))
    }

    /// Reads the state of every link, into a chain that was built from the saved one's description.
    pub(super) fn load_links(
        &mut self,
        state: &mut StateReader<'_>,
        store: &mut Store,
    ) -> Result<(), StateError> {
        self.links.iter_mut().try_for_each(|link| link.load(state, store))
    }

    /// Whether the results of any processor depend on earlier input.
    pub fn has_state(&self) -> bool {
        self.saved_links().any(|link| link.processor.has_state())
    }

    /// Tells the processors that their pipeline has taken no input for `duration`.
    pub(super) fn pause(&mut self, duration: Duration) {
        for link in &mut self.links {
            link.processor.pause(duration);
        }
    }

    /// Tells the new processors of this chain that they have missed earlier samples.
    pub(super) fn note_missed_input(&mut self) {
        for link in &mut self.links {
            link.processor.added_by_reload();
        }
    }

    /// Inserts an observer before the processor at `position`. An observer only reads points, and is
    /// not a component of the config: it has no metrics, a reload does not keep it, and it may not
    /// be ticked.
    pub fn insert_observer(&mut self, position: usize, observer: Box<dyn Processor>) {
        let meter = Registry::default().meter(Role::Processor, "(observer)");
        let link = Link::new(observer, &meter, LinkKind::Observer);
        self.links.insert(position.min(self.links.len()), link);
    }

    /// Whether the chain has no processor from the config.
    pub(super) fn is_empty(&self) -> bool {
        !self.links.iter().any(Link::is_configured)
    }

    /// The longest time that a sample can wait in the chain's processors.
    pub fn delay(&self) -> Duration {
        self.links.iter().map(|link| link.processor.delay()).sum()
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

    /// Like [`tick`](Self::tick), for the results that go out before a restart.
    pub(super) fn suspend(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.collect(out, store, now, Link::suspend);
    }

    /// Like [`tick`](Self::tick), for all results that discarding the processors would lose.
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
    /// points go through the rest of `old_chain` into `out`.
    pub(super) fn take_over(
        &mut self,
        old_chain: Chain,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let mut has_old_state = vec![false; self.links.len()];
        let mut placeholders = Vec::new();
        let mut position = 0;
        for mut old in old_chain.links {
            if !out.is_empty() {
                old.process(out, store, now);
            }
            if !old.is_configured() {
                continue;
            }
            let successor = (0..self.links.len())
                .find(|&index| !has_old_state[index] && self.links[index].succeeds(&old));
            if let Some(index) = successor {
                position = index + 1;
                has_old_state[index] = true;
                let new = &mut self.links[index];
                if new.kind == old.kind {
                    *new = old;
                } else {
                    new.inherit(old, out, store, now);
                }
                continue;
            }
            old.remove(out, store, now);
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
    }
}
