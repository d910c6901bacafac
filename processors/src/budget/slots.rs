//! The series that go out as they came.

use gpupipe_model::store::growth;
use gpupipe_model::store::{SeriesId, SeriesView, Store};
use gpupipe_model::time::{LOOKBACK, MAX_AHEAD, MILLISECOND};
use gpupipe_model::{Batch, Point, Timestamp, Value};

use super::ended::End;
use super::parts::Parts;
use super::quota::Class;
use super::shed::OVERFLOW;
use super::{Budget, Fate, Plan};

pub(super) struct Slot {
    pub identity: SeriesId,
    /// That of its last point, for its marker.
    pub series: SeriesId,
    rare: Option<Box<Rare>>,
    pub charge: Charge,
    /// The time of its newest point, by its sender's clock.
    pub newest: Timestamp,
    /// That point's number, from which a fold could go on.
    pub value: f64,
    /// When its last point came, by ours.
    pub seen: Timestamp,
}

/// What only the slots of histograms and summaries have.
#[derive(Default)]
struct Rare {
    parts: Option<Box<Parts>>,
    /// The key of its classic histogram, or 0.
    family: u64,
}

/// What a slot is counted against.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub tenant: u32,
    pub class: Class,
    /// The series that Prometheus stores for it.
    pub cost: u32,
}

/// A series that an earlier process sent, and that has not come yet.
#[derive(Clone, Copy)]
pub(super) struct Awaited {
    /// `None` if there is no slot for it now.
    pub charge: Option<Charge>,
    /// Its last number, and the time of that.
    pub last: (Timestamp, f64),
}

impl Slot {
    #[inline]
    fn parts(&self) -> Option<&Parts> {
        self.rare.as_ref()?.parts.as_deref()
    }

    fn family(&self) -> u64 {
        self.rare.as_ref().map_or(0, |rare| rare.family)
    }

    fn end(&self, time: Timestamp, out: &mut Batch) {
        let marker = Point::stale(self.series, time);
        match self.parts() {
            Some(parts) => parts.end(marker, out),
            None => out.push(marker),
        }
    }
}

impl Budget {
    /// Whether `series` is, to the backend, one of this budget's folds.
    pub(super) fn is_own_fold(&self, series: &SeriesView<'_>) -> bool {
        self.fold_key(series).is_some_and(|key| self.folds.has(key))
    }

    /// What another budget has folded can be the very series that this one makes. If `series` looks
    /// like a fold, the key that it would have.
    pub(super) fn fold_key(&self, series: &SeriesView<'_>) -> Option<u64> {
        let key = || {
            self.config.remains(series, None).key(
                series.metric,
                &self.config,
                self.folds.fingerprints,
            )
        };
        (series.label(OVERFLOW.0) == OVERFLOW.1).then(key)
    }

    /// Gives a slot, which has been charged, to the series of `point`.
    pub(super) fn add_slot(
        &mut self,
        point: &Point<'_>,
        (identity, family): (SeriesId, u64),
        charge: Charge,
        store: &Store,
        now: Timestamp,
    ) -> u32 {
        let (series, parts, newest) = (point.series, Parts::of(point), Timestamp(0));
        let rare = (parts.is_some() || family != 0).then(|| Box::new(Rare { parts, family }));
        let slot = Slot { identity, series, rare, charge, newest, value: f64::NAN, seen: now };
        self.slots.reserve_exact(growth(self.slots.len(), self.slots.capacity()));
        let index = self.slots.insert(slot) as u32;
        self.plans.insert(identity, Plan::Admitted(index));
        self.families.add_slot(family, index);
        self.foreign_folds.extend(self.fold_key(&store.view(series)).map(|key| (key, identity)));
        index
    }

    /// The same for an awaited slot, and the last point that it had.
    pub(super) fn resume_slot(
        &mut self,
        point: &Point<'_>,
        names: (SeriesId, u64),
        (mut charge, last): (Charge, (Timestamp, f64)),
        store: &Store,
        now: Timestamp,
    ) -> u32 {
        let cost = point.prometheus_series() as u32;
        self.quotas.refund(charge.tenant, charge.class, charge.cost.saturating_sub(cost).into());
        // With more buckets than it had, it is charged for them as its point goes through.
        let first =
            if cost > charge.cost { Point { value: Value::None, ..*point } } else { *point };
        charge.cost = charge.cost.min(cost);
        let index = self.add_slot(&first, names, charge, store, now);
        let slot = &mut self.slots[index as usize];
        (slot.newest, slot.value) = last;
        index
    }

    /// Lets a point of the slot at `index` through, unless it has more buckets than there is room for.
    #[inline]
    pub(super) fn forward(
        &mut self,
        index: u32,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Result<(), Fate> {
        let slot = &mut self.slots[index as usize];
        let Charge { tenant, class, cost } = slot.charge;
        let more = match slot.parts() {
            Some(parts) => parts.growth(point),
            None => (point.prometheus_series() as u32).saturating_sub(cost),
        };
        if more > 0 {
            self.quotas.fits(tenant, class, more.into())?;
            self.quotas.fits_new(tenant, class, more.into(), now)?;
            self.quotas.charge(tenant, class, more.into());
            self.quotas.charge_new(tenant, class, more.into(), now);
            slot.charge.cost += more;
            match &mut slot.rare.get_or_insert_default().parts {
                Some(parts) => parts.add(point),
                none => *none = Parts::of(point),
            }
        }
        self.quotas.tenant(tenant).points += 1;
        slot.series = point.series;
        if point.is_stale() && point.time >= slot.newest {
            self.retire(index, point.time.min(now), store);
        } else {
            if point.time > slot.newest && point.time <= now + MAX_AHEAD {
                (slot.newest, slot.value) = (point.time, point.number().unwrap_or(f64::NAN));
            }
            slot.seen = now;
        }
        Ok(())
    }

    /// Frees a slot, and remembers its series. No point up to `time` will begin it again.
    fn retire(&mut self, index: u32, time: Timestamp, store: &Store) -> Slot {
        let slot = self.release(index);
        let fingerprint = self.folds.fingerprints.of(&store.view(slot.series));
        self.ended
            .add(fingerprint, End { time, last: (slot.newest, slot.value), was_folded: false });
        slot
    }

    pub(super) fn release(&mut self, index: u32) -> Slot {
        let slot = self.slots.remove(index as usize);
        let Charge { tenant, class, cost } = slot.charge;
        self.quotas.refund(tenant, class, cost.into());
        self.families.remove_slot(slot.family(), index);
        self.plans.remove(slot.identity);
        slot
    }

    /// Ends a series, since the histogram that it is or belongs to has outgrown its room.
    pub(super) fn evict(&mut self, index: u32, store: &Store, now: Timestamp) {
        let slot = self.retire(index, self.slots[index as usize].newest, store);
        if slot.family() != 0 {
            self.quotas.charge(slot.charge.tenant, slot.charge.class, slot.charge.cost.into());
            self.cooling.push((slot.charge, now));
        }
        if slot.newest.0 > 0 {
            slot.end(slot.newest + MILLISECOND, &mut self.added);
        }
    }

    pub(super) fn expire_slots(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        let expire_after = self.config.expire_after.0;
        let expired = self.slots.iter().filter(|(_, slot)| now.since(slot.seen) >= expire_after);
        for index in expired.map(|(index, _)| index as u32).collect::<Vec<_>>() {
            let slot = self.retire(index, self.slots[index as usize].newest, store);
            // Queries would count it beside its successor. The marker comes straight after its last
            // point, so that its sender can still bring a backlog.
            if expire_after < LOOKBACK && slot.newest.0 > 0 {
                slot.end(slot.newest + MILLISECOND, out);
            }
        }
    }
}
