//! Merges the input series that the rules make identical. An output with only one input passes
//! untouched.
//!
//! A merge collects one point from each input, and then emits one merged point. It emits sooner if
//! an input has a second point, or after [`MAX_WAIT`].

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::counter::CounterState;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp};

use super::collisions::{CollisionMode, Collisions, Route};
use crate::sample_time::sort_rows;
use crate::value_type::{GaugeMerger, MergeMethod, ValueType};

/// How long a merge waits for its other inputs. A sender delivers all of one scrape in less time.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// The only input of an output series, and that input's last point.
#[derive(Clone, Copy)]
struct SingleInput {
    input: SeriesId,
    time: Timestamp,
    /// The last value; NaN once the input has ended.
    value: f64,
    /// The number of the last batch in which the input had a point.
    batch: u32,
}

/// One input series of a [`Merge`].
#[derive(Default)]
struct Input {
    counter: CounterState,
    /// Whether the input has had a point since the merge last emitted one.
    is_fresh: bool,
}

/// A merged point that is still waiting for some of its inputs.
#[derive(Clone, Copy)]
struct Pending {
    /// When the first of its input points arrived, by gpupipe's clock.
    since: Timestamp,
    /// Whether a new input series has joined the merge while this point has been waiting.
    has_new_input: bool,
}

/// An output series that has several inputs.
struct Merge {
    /// The series under which the merged points go out.
    series: SeriesId,
    inputs: HashMap<SeriesId, Input>,
    /// How many inputs have had a point since the merge last emitted one.
    fresh_inputs: usize,
    /// The merged value. A sum of counters goes up by the increases of its inputs.
    total: f64,
    /// The time of the last point that went out.
    sent: Timestamp,
    /// The time of the newest input point.
    newest: Timestamp,
    pending: Option<Pending>,
    /// When the last input point arrived, by gpupipe's clock.
    seen: Timestamp,
}

impl Merge {
    /// A merge with no inputs, which carries on from an output whose last point was at `sent`.
    fn new(series: SeriesId, sent: Timestamp, now: Timestamp) -> Self {
        Self {
            series,
            inputs: HashMap::default(),
            fresh_inputs: 0,
            total: 0.0,
            sent,
            newest: sent,
            pending: None,
            seen: now,
        }
    }

    /// Makes the output's former single input the first input of this merge.
    fn adopt(&mut self, single: SingleInput, is_fresh: bool) {
        let counter = CounterState::at(single.time, single.value);
        self.inputs.insert(single.input, Input { counter, is_fresh });
        self.total = single.value;
        if is_fresh {
            self.fresh_inputs = 1;
        }
    }

    /// Emits the pending point, if there is one. It is a stale marker if no input is left.
    fn emit(&mut self, method: MergeMethod, store: &Store, out: &mut Batch) {
        if self.pending.take().is_none() {
            return;
        }
        self.inputs.retain(|_, input| self.newest.since(input.counter.time()) < LOOKBACK);
        let mut merger = GaugeMerger::default();
        for input in self.inputs.values_mut() {
            input.is_fresh = false;
            merger.add(method, input.counter.value);
        }
        self.fresh_inputs = 0;
        // Stamp the merged point at least a millisecond after the last point that went out. The
        // first input's point may already have gone out unmerged with this timestamp, if the other
        // inputs came in a later request.
        self.sent = self.newest.max(self.sent + MILLISECOND);

        let merged = merger.result(method);
        let sums_increases = method == MergeMethod::Sum
            && ValueType::of(store.view(self.series).metric).sums_increases();
        if !sums_increases {
            self.total = merged.unwrap_or_default();
        }
        if self.inputs.is_empty() {
            out.push(Point::stale(self.series, self.sent));
        } else {
            let value = if merged.is_some() { self.total } else { f64::NAN };
            out.push(Point::sample(self.series, self.sent, value));
        }
    }

    /// Adds a point of the input `series`. If the pending point already has a value from that input,
    /// the pending point is emitted first.
    fn add(
        &mut self,
        series: SeriesId,
        point: &Point<'_>,
        method: MergeMethod,
        store: &Store,
        out: &mut Batch,
        now: Timestamp,
    ) {
        let is_new = !self.inputs.contains_key(&series);
        match self.inputs.get(&series) {
            None if point.is_stale() => return,
            Some(input) if point.time <= input.counter.time() => return,
            Some(input) if input.is_fresh => self.emit(method, store, out),
            _ => {}
        }
        self.newest = self.newest.max(point.time);
        self.seen = now;
        let pending = self.pending.get_or_insert(Pending { since: now, has_new_input: false });
        pending.has_new_input |= is_new;
        if point.is_stale() {
            self.inputs.remove(&series);
            return;
        }
        let input = self.inputs.entry(series).or_default();
        if !input.is_fresh {
            input.is_fresh = true;
            self.fresh_inputs += 1;
        }
        match input.counter.increase(point, Timestamp(u64::MAX)) {
            // A new input counter's whole value is added to the total only if no point has gone out
            // yet. Later it would show as an increase that never happened.
            Ok(_) if is_new && self.sent.0 == 0 => self.total += input.counter.value,
            Ok(increase) => self.total += increase.number,
            Err(_) => input.counter.record(point.time, f64::NAN),
        }
    }
}

/// The state of every output series whose inputs are to be merged.
pub(super) struct Merges {
    pub method: MergeMethod,
    /// The outputs that have one input.
    singles: SeriesMap<SingleInput>,
    /// The outputs that have several inputs.
    merges: HashMap<SeriesId, Merge>,
    /// The number of the current batch, which wraps around.
    batch: u32,
}

impl Merges {
    pub(super) fn new(method: MergeMethod) -> Self {
        Self { method, singles: SeriesMap::default(), merges: HashMap::default(), batch: 0 }
    }

    /// Starts a merge for each output that gets a second input in `batch`. An input that only
    /// follows one that has ended becomes the output's single input instead.
    fn start_merges(&mut self, batch: &Batch, routes: &[Route], store: &mut Store, now: Timestamp) {
        self.batch = self.batch.wrapping_add(1);
        for (point, route) in batch.iter().zip(routes) {
            if route.mode != CollisionMode::Merged {
                continue;
            }
            let newcomer = SingleInput {
                input: route.input,
                batch: self.batch,
                time: Timestamp(0),
                value: f64::NAN,
            };
            let single = match self.singles.get(route.output) {
                Some(single) => single,
                None if self.merges.contains_key(&route.output) => continue,
                None => newcomer,
            };
            if single.input == route.input {
                self.singles.insert(route.output, SingleInput { batch: self.batch, ..single });
                continue;
            }
            // Check whether the output's only input so far is still live. One that the store has
            // evicted does not count, since the present series may be that same input under a new
            // id.
            let is_live = !single.value.is_nan()
                && point.time.since(single.time) < LOOKBACK
                && store.renew(single.input);
            if !is_live && single.batch != self.batch && point.time.millis() > single.time.millis()
            {
                self.singles.insert(route.output, SingleInput { time: single.time, ..newcomer });
            } else if store.has_room() {
                let mut merge = Merge::new(point.series, single.time, now);
                if is_live {
                    merge.adopt(single, single.time >= point.time);
                }
                self.merges.insert(route.output, merge);
                self.singles.remove(route.output);
            }
        }
    }

    /// Lets the points of single inputs pass, and marks all other mergeable points for removal.
    /// Returns the rows among those that go into a merge.
    fn rows_to_merge(
        &mut self,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        now: Timestamp,
    ) -> Vec<usize> {
        let mut rows = Vec::new();
        for (row, route) in routes.iter().enumerate() {
            if route.mode != CollisionMode::Merged {
                continue;
            }
            let point = batch.get(row);
            let is_ahead = point.time > now + MAX_AHEAD;
            match self.singles.get_mut(route.output) {
                Some(single) if single.input == route.input => {
                    if point.time >= single.time && !is_ahead {
                        single.time = point.time;
                        single.value = point.number().unwrap_or(f64::NAN);
                    }
                    continue;
                }
                // The point is from a second input of this output series, and the store had no room
                // to start merging the two, so the point is dropped.
                Some(_) => collisions.no_room.add(1),
                None if is_ahead => collisions.refused.add(1),
                None => rows.push(row),
            }
            collisions.remove(row);
        }
        rows
    }

    /// Replaces the colliding points of `batch` with merged ones, by way of `collisions`.
    pub(super) fn resolve(
        &mut self,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &mut Store,
        now: Timestamp,
    ) {
        self.start_merges(batch, routes, store, now);
        let mut rows = self.rows_to_merge(batch, routes, collisions, now);
        sort_rows(&mut rows, batch);
        let added_before = collisions.added.len();
        for &row in &rows {
            let point = batch.get(row);
            let route = routes[row];
            let Some(merge) = self.merges.get_mut(&route.output) else { continue };
            if !merge.inputs.contains_key(&route.input) && !point.is_stale() {
                if !store.has_room() {
                    collisions.no_room.add(1);
                    continue;
                }
                if !merge.inputs.is_empty() {
                    collisions.record(route, store);
                }
            }
            merge.add(route.input, &point, self.method, store, &mut collisions.added, now);
            collisions.merged.add(1);
        }
        for row in rows {
            let Some(merge) = self.merges.get_mut(&routes[row].output) else { continue };
            // If a new input has just joined the merge, hold the merged point back, because the
            // sender's next request may bring more new inputs. A whole scraped page is complete, so
            // it need not wait.
            let may_grow =
                merge.pending.is_some_and(|pending| pending.has_new_input) && !batch.is_whole();
            if merge.fresh_inputs >= merge.inputs.len() && !may_grow {
                merge.emit(self.method, store, &mut collisions.added);
            }
        }
        collisions.produced.add((collisions.added.len() - added_before) as u64);
    }

    /// Emits the pending points that have waited for [`MAX_WAIT`], or all of them if `is_last`, and
    /// forgets the merges whose inputs have all ended or fallen silent.
    pub(super) fn tick(&mut self, is_last: bool, out: &mut Batch, store: &Store, now: Timestamp) {
        self.merges.retain(|&output, merge| {
            if merge.pending.is_some_and(|pending| is_last || now.since(pending.since) >= MAX_WAIT)
            {
                merge.emit(self.method, store, out);
            }
            let has_live_inputs = !merge.inputs.is_empty() && now.since(merge.seen) < LOOKBACK;
            if merge.pending.is_some() || has_live_inputs {
                return true;
            }
            // Keep the time of the last output point, so that a later input cannot repeat it.
            let ended = SingleInput {
                input: SeriesId::PENDING,
                batch: 0,
                time: merge.sent,
                value: f64::NAN,
            };
            self.singles.insert(output, ended);
            false
        });
    }

    /// Passes the inputs and the output of every merge to `keep`, so that the store keeps them.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (&output, merge) in &self.merges {
            keep(output);
            keep(merge.series);
            for &input in merge.inputs.keys() {
                keep(input);
            }
        }
    }
}
