//! Lets one input series at a time own each output series, and refuses the points of the others.
//!
//! Two series that follow each other, as a card's old pod and its new one do, are no collision. So
//! a new input takes the output over if its point is later than the owner's last. An input that has
//! been refused must wait until the owner has ended or missed a whole scrape, or the output would
//! flap between the two.

use ahash::{HashMap, HashSet};
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};

use super::collisions::{CollisionMode, Collisions, Route};

/// Records which input owns an output series. It is packed, since every output has one.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Claim {
    /// The owning input, or [`SeriesId::PENDING`] if the output is free.
    owner: SeriesId,
    /// The time of the newest point that has gone out. The lowest bit is set if that point was a
    /// stale marker.
    last: u64,
}

impl Claim {
    /// A claim as of `time`, which must be in whole milliseconds so that its lowest bit is free.
    #[inline]
    fn new(owner: SeriesId, time: Timestamp, has_ended: bool) -> Self {
        Self { owner, last: time.0 | u64::from(has_ended) }
    }

    #[inline]
    fn time(self) -> Timestamp {
        Timestamp(self.last & !1)
    }

    fn has_ended(self) -> bool {
        self.last & 1 == 1
    }
}

/// An input series whose output is owned by another input.
#[derive(Clone, Copy)]
struct Contender {
    /// The time of the input's last refused sample, or of its last sample before it lost the output.
    time: Timestamp,
    /// Whether the input has been counted in `gpupipe_relabel_collisions_total`.
    is_counted: bool,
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
#[derive(Default)]
pub(super) struct Claims {
    /// The claim on each output series.
    claims: SeriesMap<Claim>,
    /// The inputs that have been refused, or have lost their output.
    contenders: SeriesMap<Contender>,
}

impl Claims {
    /// Prefetches the claims on `outputs`.
    pub(super) fn prefetch(&self, outputs: impl Iterator<Item = SeriesId>) {
        self.claims.prefetch(outputs);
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
            if route.mode == CollisionMode::Merged {
                continue;
            }
            let point = batch.get(row);
            let time = time_of(&point, now);
            let new = Claim::new(route.input, time, point.is_stale());
            match self.claims.get_mut(route.output) {
                Some(claim) if claim.owner != route.input => disputed_rows.push(row),
                Some(claim) if claim.time() > time => {}
                Some(claim) => *claim = new,
                None => {
                    new_outputs.push(route.output);
                    self.claims.insert(route.output, new);
                }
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
            self.claims.insert(output, Claim::new(SeriesId::PENDING, Timestamp(0), true));
        }
        disputed_rows.retain(|&row| !unowned.contains(&routes[row].output));
        disputed_rows
            .extend((0..routes.len()).filter(|&row| unowned.contains(&routes[row].output)));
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
            let Some(claim) = self.claims.get(route.output) else { continue };
            collisions.remove(row);
            let is_free = [route.input, SeriesId::PENDING].contains(&claim.owner);
            if !is_free && point.is_stale() {
                self.contenders.remove(route.input);
                collisions.merged.add(1);
                continue;
            }

            // If the input that owned this output series ended at the very time of this sample,
            // remove its stale marker, so that the sample can go out with that timestamp.
            let time = time_of(&point, now);
            let mut replaces_marker = false;
            if claim.has_ended()
                && time == claim.time()
                && let Some(marker) = owner_markers.remove(&(route.output, time))
            {
                collisions.remove(marker);
                collisions.merged.add(1);
                replaces_marker = true;
            }

            let contender = self.contenders.get(route.input);
            let may_take_over = claim.has_ended()
                || route.mode == CollisionMode::Delta
                || contender.is_none_or(|contender| contender.time > claim.time());
            if replaces_marker || is_free || time > claim.time() && may_take_over {
                if claim.owner != route.input && !claim.has_ended() {
                    self.demote_owner(claim);
                }
                self.claims.insert(route.output, Claim::new(route.input, time, point.is_stale()));
                collisions.added.push(point);
            } else {
                if contender.is_none_or(|contender| !contender.is_counted) {
                    collisions.record(route, store);
                }
                self.contenders.insert(route.input, Contender { time, is_counted: true });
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
    ) -> HashMap<(SeriesId, Timestamp), usize> {
        let mut markers = HashMap::default();
        for (row, (point, route)) in batch.iter().zip(routes).enumerate() {
            if point.is_stale()
                && self.claims.get(route.output).is_some_and(|claim| claim.owner == route.input)
            {
                markers.insert((route.output, time_of(&point, now)), row);
            }
        }
        markers
    }

    /// Records that an input has lost its output series to another input without having ended. It
    /// must then wait like any refused input before it can take the output back.
    fn demote_owner(&mut self, claim: Claim) {
        let is_counted = self.contenders.get(claim.owner).is_some_and(|known| known.is_counted);
        self.contenders.insert(claim.owner, Contender { time: claim.time(), is_counted });
    }
}
