//! Lets one input at a time have each output series, and refuses the others.
//!
//! Two series that follow each other, as a card's old pod and its new one do, are no collision. So
//! a newcomer takes over if it is ahead of the owner. One that has been refused must wait until the
//! owner has ended or missed a whole round, or the output would flap between the two.

use ahash::{HashMap, HashSet};
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};

use super::collisions::{Collisions, Route, Sort};

/// There is one for each series, so it is packed.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Claim {
    owner: SeriesId,
    /// The time of the newest point that has gone out, and in the lowest bit whether that was a marker.
    last: u64,
}

impl Claim {
    /// `time` is in whole milliseconds, and so even.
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

#[derive(Clone, Copy)]
struct Rival {
    /// Of its last sample that was refused, or that went out before it lost the output.
    time: Timestamp,
    is_counted: bool,
}

/// As Prometheus has it. A sender whose clock is wrong must not keep its successor out.
#[inline]
fn time_of(point: &Point<'_>, now: Timestamp) -> Timestamp {
    let time = if point.time > now + MAX_AHEAD { now } else { point.time };
    time.whole_millis()
}

#[derive(Default)]
pub(super) struct Claims {
    /// By output.
    claims: SeriesMap<Claim>,
    /// By input.
    rivals: SeriesMap<Rival>,
}

impl Claims {
    pub(super) fn expect(&self, outputs: impl Iterator<Item = SeriesId>) {
        self.claims.expect(outputs);
    }

    pub(super) fn resolve(
        &mut self,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) {
        let (mut disputed, mut fresh) = (Vec::new(), Vec::new());
        for (row, route) in routes.iter().enumerate().filter(|(_, own)| own.sort != Sort::Merged) {
            let point = batch.get(row);
            let time = time_of(&point, now);
            let new = Claim::new(route.input, time, point.is_stale());
            match self.claims.get_mut(route.output) {
                Some(claim) if claim.owner != route.input => disputed.push(row),
                Some(claim) if claim.time() > time => {}
                Some(claim) => *claim = new,
                None => {
                    fresh.push(route.output);
                    self.claims.insert(route.output, new);
                }
            }
        }
        if !disputed.is_empty() {
            // Where none had a claim before this batch, time decides, and not the order of rows.
            let contested: HashSet<_> = disputed.iter().map(|&row| routes[row].output).collect();
            let open: HashSet<_> =
                fresh.into_iter().filter(|own| contested.contains(own)).collect();
            let nobody = Claim::new(SeriesId::PENDING, Timestamp(0), true);
            open.iter().for_each(|&output| self.claims.insert(output, nobody));
            disputed.retain(|&row| !open.contains(&routes[row].output));
            disputed.extend((0..routes.len()).filter(|&row| open.contains(&routes[row].output)));
            self.settle(disputed, batch, routes, collisions, store, now);
        }
    }

    /// The owners' points have all counted by now. Those that win go after them.
    #[cold]
    fn settle(
        &mut self,
        mut rows: Vec<usize>,
        batch: &Batch,
        routes: &[Route],
        collisions: &mut Collisions,
        store: &Store,
        now: Timestamp,
    ) {
        let owns = |route: &Route| {
            self.claims.get(route.output).is_some_and(|own| own.owner == route.input)
        };
        let ends = batch
            .iter()
            .zip(routes)
            .enumerate()
            .filter(|(_, (point, route))| point.is_stale() && owns(route));
        let mut markers: HashMap<_, _> =
            ends.map(|(row, (point, route))| ((route.output, time_of(&point, now)), row)).collect();
        rows.sort_by_cached_key(|&row| (batch.get(row).time, batch.get(row).is_stale(), row));
        for row in rows {
            let (point, route) = (batch.get(row), routes[row]);
            let Some(claim) = self.claims.get(route.output) else { continue };
            let (time, rival) = (time_of(&point, now), self.rivals.get(route.input));
            collisions.remove(row);
            let is_free = [route.input, SeriesId::PENDING].contains(&claim.owner);
            if !is_free && point.is_stale() {
                self.rivals.remove(route.input);
                collisions.merged.add(1);
                continue;
            }
            // A successor's first sample takes the place of the marker that bears its time.
            let key = (route.output, time);
            let marker =
                (claim.has_ended() && time == claim.time()).then(|| markers.remove(&key)).flatten();
            let has_turn = claim.has_ended()
                || route.sort == Sort::Delta
                || rival.is_none_or(|rival| rival.time > claim.time());
            if marker.is_some() || is_free || time > claim.time() && has_turn {
                if let Some(marker) = marker {
                    collisions.remove(marker);
                    collisions.merged.add(1);
                }
                if claim.owner != route.input && !claim.has_ended() {
                    let is_counted = self.rivals.get(claim.owner).is_some_and(|own| own.is_counted);
                    self.rivals.insert(claim.owner, Rival { time: claim.time(), is_counted });
                }
                self.claims.insert(route.output, Claim::new(route.input, time, point.is_stale()));
                collisions.added.push(point);
            } else {
                if rival.is_none_or(|rival| !rival.is_counted) {
                    collisions.note(route, store);
                }
                self.rivals.insert(route.input, Rival { time, is_counted: true });
                collisions.refused.add(1);
            }
        }
    }
}
