//! Lets one input series at a time own each output series, and refuses the points of the others.
//!
//! Two series that follow each other, as a card's old pod and its new one do, are no collision. So
//! a new input takes the output over if its point is later than the owner's last. An input that has
//! been refused must wait until the owner has ended or missed a whole scrape, or the output would
//! flap between the two.

use ahash::{HashMap, HashSet};
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::collisions::{CollisionMode, Collisions, Route};
use super::outputs::{Outputs, max_outputs};

/// For how many sweeps a silent output or contender is remembered.
const MAX_IDLE_SWEEPS: u8 = 6;
/// The owner of an output that is free.
const NO_OWNER: u64 = 0;

/// Records which input owns an output series.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Claim {
    /// The fingerprint of the owning input, or [`NO_OWNER`].
    owner: u64,
    /// The time of the newest point that has gone out.
    time: Timestamp,
    /// Whether that point was a stale marker.
    has_ended: bool,
}

/// An input series whose output is owned by another input.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Contender {
    /// The time of the input's last refused sample, or of its last sample before it lost the output.
    time: Timestamp,
    /// The times of the input's last point as the owner, and of the next owner's first. Its late
    /// points from between the two still pass.
    owned_after: Timestamp,
    owned_until: Timestamp,
    /// Whether the input has been counted in `gpupipe_relabel_collisions_total`.
    is_counted: bool,
    idle_sweeps: u8,
}

/// The timestamp that decides which of several colliding inputs gets an output series. It is in
/// whole milliseconds, as Prometheus stores it. A time far in the future counts as `now`, so that
/// an input with a wrong clock cannot keep the next input out.
#[inline]
fn time_of(point: &Point<'_>, now: Timestamp) -> Timestamp {
    let time = if point.time > now + MAX_AHEAD { now } else { point.time };
    time.whole_millis()
}

/// The owner of every output series that is not merged.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Claims {
    pub outputs: Outputs<Claim>,
    /// The inputs that have been refused or have lost their output, by their fingerprints.
    contenders: HashMap<u64, Contender>,
}

impl Claims {
    /// Prefetches the claims at these positions.
    pub(super) fn prefetch(&self, positions: impl Iterator<Item = u32>) {
        std::hint::black_box(positions.filter_map(|position| self.outputs.get(position)).count());
    }

    /// Decides which points of `batch` may go out, and records the others in `collisions`.
    pub(super) fn resolve(
        &mut self,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) {
        let mut disputed_rows = Vec::new();
        let mut new_outputs = Vec::new();
        for (row, route) in routes.iter().enumerate() {
            if !route.is_claimed() {
                continue;
            }
            let point = batch.get(row);
            let time = time_of(&point, now);
            let new = Claim { owner: route.input, time, has_ended: point.is_stale() };
            let Some(claim) = self.outputs.renew(route.output) else { continue };
            if claim.owner == route.input {
                if time >= claim.time {
                    *claim = new;
                }
            } else if claim.owner == NO_OWNER {
                new_outputs.push(route.output);
                *claim = new;
            } else {
                disputed_rows.push(row);
            }
        }
        if disputed_rows.is_empty() {
            return;
        }
        // If several inputs want an output series that had no owner before this batch, the one with
        // the earliest point must get it, and not the one in the first row. So clear the owner that
        // was just recorded, and decide all of that output's rows again in time order.
        let disputed: HashSet<_> = disputed_rows.iter().map(|&row| routes[row].output).collect();
        let unowned: HashSet<_> =
            new_outputs.into_iter().filter(|output| disputed.contains(output)).collect();
        for &output in &unowned {
            self.set(output, Claim { owner: NO_OWNER, time: Timestamp(0), has_ended: true });
        }
        disputed_rows.retain(|&row| !unowned.contains(&routes[row].output));
        for (row, route) in routes.iter().enumerate() {
            if route.is_claimed() && unowned.contains(&route.output) {
                disputed_rows.push(row);
            }
        }
        self.resolve_disputes(disputed_rows, batch, routes, collisions, store, now);
    }

    /// Decides, in time order, whether each of `rows` is refused or takes over its output series
    /// from another input. A point that takes over is moved to the end of the batch, so that it
    /// follows the points of the previous owner.
    #[cold]
    fn resolve_disputes(
        &mut self,
        mut rows: Vec<usize>,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) {
        let mut owner_markers = self.owner_markers(batch, routes, now);
        rows.sort_by_cached_key(|&row| (batch.get(row).time, batch.get(row).is_stale(), row));
        for row in rows {
            let point = batch.get(row);
            let route = routes[row];
            let Some(&claim) = self.outputs.get(route.output) else { continue };
            collisions.remove(row);
            let time = time_of(&point, now);
            let contender = self.contenders.get(&route.input).copied();
            if contender.is_some_and(|known| known.owned_after < time && time < known.owned_until) {
                collisions.added.push(point);
                continue;
            }
            let is_free = [route.input, NO_OWNER].contains(&claim.owner);
            if !is_free && point.is_stale() {
                self.contenders.remove(&route.input);
                collisions.merged.add(1);
                continue;
            }

            // If the input that owned this output series ended at the very time of this sample,
            // remove its stale marker, so that the sample can go out with that timestamp.
            let mut replaces_marker = false;
            if claim.has_ended
                && time == claim.time
                && let Some(marker) = owner_markers.remove(&(route.output, time))
            {
                collisions.remove(marker);
                collisions.merged.add(1);
                replaces_marker = true;
            }

            let may_take_over = claim.has_ended
                || route.mode == CollisionMode::Delta
                || contender.is_none_or(|contender| contender.time > claim.time);
            if replaces_marker || is_free || time > claim.time && may_take_over {
                if claim.owner != route.input && !claim.has_ended {
                    self.demote_owner(claim, time, store);
                }
                self.set(
                    route.output,
                    Claim { owner: route.input, time, has_ended: point.is_stale() },
                );
                collisions.added.push(point);
            } else {
                if contender.is_none_or(|contender| !contender.is_counted) {
                    collisions.record(point.series, route.mode, store);
                }
                if let Some(contender) = self.contender(route.input, store) {
                    contender.time = contender.time.max(time);
                    contender.is_counted = true;
                }
                collisions.refused.add(1);
            }
        }
    }

    /// The rows of the stale markers that owners have in `batch`, by output series and time.
    fn owner_markers(
        &self,
        batch: &Batch,
        routes: &[Route],
        now: Timestamp,
    ) -> HashMap<(u32, Timestamp), usize> {
        let mut markers = HashMap::default();
        for (row, (point, route)) in batch.iter().zip(routes).enumerate() {
            if point.is_stale()
                && route.is_claimed()
                && self.outputs.get(route.output).is_some_and(|claim| claim.owner == route.input)
            {
                markers.insert((route.output, time_of(&point, now)), row);
            }
        }
        markers
    }

    /// Records that an input has lost its output series to another input without having ended. It
    /// must then wait like any refused input before it can take the output back.
    fn demote_owner(&mut self, claim: Claim, until: Timestamp, store: &Store) {
        if let Some(contender) = self.contender(claim.owner, store) {
            contender.time = claim.time;
            contender.owned_after = claim.time;
            contender.owned_until = until;
        }
    }

    fn set(&mut self, output: u32, claim: Claim) {
        if let Some(known) = self.outputs.renew(output) {
            *known = claim;
        }
    }

    /// Finds or adds a contender. `None` if there is no room for it: the input then takes the output
    /// over whenever its point is the later one, so that a timestamp still gets only one value.
    fn contender(&mut self, input: u64, store: &Store) -> Option<&mut Contender> {
        if self.contenders.len() >= max_outputs(store) / 2 && !self.contenders.contains_key(&input)
        {
            return None;
        }
        let contender = self.contenders.entry(input).or_default();
        contender.idle_sweeps = 0;
        Some(contender)
    }

    /// Forgets silent outputs and contenders. Returns whether any output was among them.
    pub(super) fn sweep(&mut self) -> bool {
        self.contenders.retain(|_, contender| {
            contender.idle_sweeps += 1;
            contender.idle_sweeps <= MAX_IDLE_SWEEPS
        });
        self.outputs.sweep(MAX_IDLE_SWEEPS)
    }

    /// An estimate of the memory in use.
    pub(super) fn bytes(&self) -> usize {
        self.outputs.bytes() + self.contenders.len() * 2 * size_of::<Contender>()
    }
}
