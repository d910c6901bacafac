//! Finds the outputs that have several inputs, and sends their points to a [`Merge`]. An output with
//! only one input passes untouched.

use gpupipe_model::state::OrderedSet;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::collisions::{CollisionMode, Collisions, Route};
use super::merge::{Context, Merge, Sample, SingleInput, Wait};
use super::outputs::Outputs;
use crate::sources::Sources;
use crate::value_type::MergeMethod;

/// For how many sweeps a silent output is remembered.
const MAX_IDLE_SWEEPS: u8 = 15;
/// An estimate of the memory of one input of a merge, with its empty queue.
const INPUT_BYTES: usize = 256;
/// The inputs, and likewise the queued samples, may take one part in this many of the store's limit.
const STORE_SHARE: usize = 8;

/// The inputs of one output series.
#[derive(Default, Deserialize, Serialize)]
pub(super) enum Output {
    #[default]
    Unused,
    Single(SingleInput),
    Merged(Box<Merge>),
}

/// The state of every output series whose inputs are to be merged.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Merges {
    pub outputs: Outputs<Output>,
    pub sources: Sources,
    /// The positions of the merges that may have queued samples.
    waiting: OrderedSet<u32>,
    /// The number of inputs, and of queued samples, in all merges.
    inputs: usize,
    queued: usize,
}

impl Merges {
    /// Starts a merge for each output that gets a second input in `batch`.
    fn start_merges(&mut self, batch: &Batch, routes: &[Route], store: &Store) {
        for (&series, route) in batch.series().iter().zip(routes) {
            if route.mode != CollisionMode::Merged {
                continue;
            }
            let has_room = self.has_room_for_input(store);
            let Some(output) = self.outputs.renew(route.output) else { continue };
            match *output {
                Output::Unused => *output = Output::Single(SingleInput::new(route.input)),
                Output::Single(single) if single.input != route.input && has_room => {
                    let mut merge = Merge::new(series);
                    if single.has_sent() {
                        // The first input's source is not known until its next point.
                        merge.adopt(single, self.sources.of(&store.view(route.input_series)));
                        self.inputs += 1;
                    }
                    *output = Output::Merged(Box::new(merge));
                }
                _ => {}
            }
        }
    }

    fn has_room_for_input(&self, store: &Store) -> bool {
        store.has_room() && self.inputs * INPUT_BYTES < store.max_bytes() / STORE_SHARE
    }

    /// Replaces the colliding points of `batch` with merged ones, by way of `collisions`.
    pub(super) fn resolve(
        &mut self,
        method: MergeMethod,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) {
        self.start_merges(batch, routes, store);
        let mut touched = Vec::new();
        for (row, route) in routes.iter().enumerate() {
            if route.mode != CollisionMode::Merged {
                continue;
            }
            let point = batch.get(row);
            let is_ahead = point.time > now + MAX_AHEAD;
            match self.outputs.renew(route.output) {
                Some(Output::Single(single)) if single.input == route.input => {
                    if !is_ahead {
                        single.record(&point);
                    }
                    continue;
                }
                Some(Output::Merged(_)) if is_ahead => collisions.refused.add(1),
                Some(Output::Merged(_)) => {
                    if self.enqueue(&point, route, collisions, store, now) {
                        touched.push(route.output);
                    }
                }
                // There was no room to start merging this second input with the first.
                _ => collisions.no_room.add(1),
            }
            collisions.remove(row);
        }

        touched.sort_unstable();
        touched.dedup();
        let added_before = collisions.added.len();
        let wait = if batch.is_whole() { Wait::ForKnownInputs } else { Wait::ForAll };
        for position in touched {
            self.close_rounds(position, wait, method, &mut collisions.added, store, now);
        }
        if self.queued * size_of::<Sample>() > store.max_bytes() / STORE_SHARE {
            collisions.unwaited.add(self.queued as u64);
            self.close_all(Wait::Never, method, &mut collisions.added, store, now);
        }
        collisions.produced.add((collisions.added.len() - added_before) as u64);
    }

    /// Gives a point to its merge. Returns whether that may let a round close.
    fn enqueue(
        &mut self,
        point: &Point<'_>,
        route: &Route,
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) -> bool {
        let has_room = self.has_room_for_input(store);
        let Some(Output::Merged(merge)) = self.outputs.renew(route.output) else { return false };
        if !merge.inputs.contains_key(&route.input) {
            if !has_room {
                collisions.no_room.add(1);
                return false;
            }
            if merge.has_open_input() && !point.is_stale() {
                collisions.record(point.series, route.mode, store);
            }
            merge.joined.get_or_insert(self.sources.clock.at(now));
            self.inputs += 1;
        }
        collisions.merged.add(1);
        let input = merge.inputs.entry(route.input).or_default();
        if input.series.is_none() {
            input.series = Some(route.input_series);
            input.source = self.sources.of(&store.view(route.input_series));
        }
        self.sources.observe(input.source, point.time, now);
        if !input.add(Sample::of(point)) {
            return false;
        }
        self.queued += 1;
        self.waiting.insert(route.output);
        merge.awaited.is_none_or(|awaited| awaited == route.input) || input.queue.len() == 2
    }

    /// Closes the rounds of one merge that need not wait.
    fn close_rounds(
        &mut self,
        position: u32,
        wait: Wait,
        method: MergeMethod,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        if let Some(Output::Merged(merge)) = self.outputs.renew(position) {
            let context = Context { method, sources: &self.sources, store, now };
            self.queued = self.queued.saturating_sub(merge.close_rounds(wait, &context, out));
            if merge.oldest().is_some() {
                return;
            }
        }
        self.waiting.swap_remove(&position);
    }

    /// Closes the rounds of every merge that need not wait.
    pub(super) fn close_all(
        &mut self,
        wait: Wait,
        method: MergeMethod,
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        // Going backwards, a removal moves only a position that has been visited.
        for nth in (0..self.waiting.len()).rev() {
            self.close_rounds(self.waiting[nth], wait, method, out, store, now);
        }
    }

    /// Takes each input out of its merge if new rules give it another output. `output_of` gives the
    /// fingerprint of that output. An input that moves to a running merge loses no increase.
    pub(super) fn move_inputs(
        &mut self,
        method: MergeMethod,
        mut output_of: impl FnMut(SeriesId, &mut Store) -> Option<u64>,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let mut moves = Vec::new();
        for (position, fingerprint, output) in self.outputs.iter() {
            let Output::Merged(merge) = output else { continue };
            for (&key, input) in &merge.inputs {
                let Some(series) = input.series else { continue };
                let target = output_of(series, store);
                if target != Some(fingerprint) {
                    moves.push((position, key, target.and_then(|to| self.outputs.find(to))));
                }
            }
        }
        for &(from, ..) in &moves {
            if self.waiting.contains(&from) {
                self.close_rounds(from, Wait::Never, method, out, store, now);
            }
        }
        for (from, key, to) in moves {
            let Some(Output::Merged(merge)) = self.outputs.renew(from) else { continue };
            let Some(input) = merge.inputs.swap_remove(&key) else { continue };
            if let Some(Output::Merged(merge)) = to.and_then(|to| self.outputs.renew(to)) {
                merge.inputs.insert(key, input);
            }
        }
    }

    /// Forgets silent outputs, inputs and sources. Returns whether any output was among them.
    pub(super) fn sweep(&mut self) -> bool {
        let has_removed = self.outputs.sweep(MAX_IDLE_SWEEPS);
        let mut inputs = 0;
        self.sources.sweep(|keep| {
            for output in self.outputs.states_mut() {
                let Output::Merged(merge) = output else { continue };
                merge.remove_expired();
                inputs += merge.inputs.len();
                for input in merge.inputs.values() {
                    keep(input.source);
                }
            }
        });
        self.inputs = inputs;
        has_removed
    }

    /// An estimate of the memory in use.
    pub(super) fn bytes(&self) -> usize {
        self.outputs.bytes() + self.inputs * INPUT_BYTES + self.queued * size_of::<Sample>()
    }

    /// Passes the inputs and the output of every merge to `keep`, so that the store keeps them.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (.., output) in self.outputs.iter() {
            let Output::Merged(merge) = output else { continue };
            keep(merge.series);
            for series in merge.inputs.values().filter_map(|input| input.series) {
                keep(series);
            }
        }
    }
}
