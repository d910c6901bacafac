//! The series that go out as they came.

use gpupipe_pipeline::model::{Batch, Point, Timestamp, Value};
use gpupipe_pipeline::store::{SeriesId, Store};

use super::ended::End;
use super::parts::Parts;
use super::quota::Class;
use super::{Budget, Fate};
use crate::sample_time::{LOOKBACK, TICK};

pub(super) struct Slot {
    pub identity: SeriesId,
    /// That of its last point, for its marker.
    pub series: SeriesId,
    pub parts: Option<Box<Parts>>,
    /// The key of its classic histogram, or 0.
    pub family: u64,
    pub charge: Charge,
    /// The time of its newest point, by its sender's clock.
    pub newest: Timestamp,
    /// That point's number, from which a fold could go on.
    pub value: f64,
    /// When its last point came, by ours.
    pub seen: Timestamp,
}

/// What a slot is counted against.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub tenant: u32,
    pub class: Class,
    /// The series that Prometheus stores for it.
    pub cost: u32,
}

/// A slot from a checkpoint, whose series has not come yet.
#[derive(Clone, Copy)]
pub(super) struct Awaited {
    pub charge: Charge,
    pub newest: Timestamp,
    pub value: f64,
}

impl Slot {
    fn end(&self, time: Timestamp, out: &mut Batch) {
        let marker = Point::stale(self.series, time);
        match &self.parts {
            Some(parts) => parts.end(marker, out),
            None => out.push(marker),
        }
    }
}

impl Budget {
    /// Gives a slot, which has been charged, to the series of `point`.
    pub(super) fn add_slot(
        &mut self,
        point: &Point<'_>,
        identity: SeriesId,
        family: u64,
        charge: Charge,
        now: Timestamp,
    ) -> u32 {
        let (series, parts, newest) = (point.series, Parts::of(point), Timestamp(0));
        let slot =
            Slot { identity, series, parts, family, charge, newest, value: f64::NAN, seen: now };
        let index = self.slots.insert(slot) as u32;
        self.families.add_slot(family, index);
        index
    }

    /// Gives an awaited slot to the series of `point`.
    pub(super) fn resume_slot(
        &mut self,
        point: &Point<'_>,
        identity: SeriesId,
        family: u64,
        awaited: Awaited,
        now: Timestamp,
    ) -> u32 {
        let (Awaited { mut charge, newest, value }, cost) =
            (awaited, point.prometheus_series() as u32);
        self.quotas.refund(charge.tenant, charge.class, charge.cost.saturating_sub(cost).into());
        // With more buckets than it had, it is charged for them as its point goes through.
        let first =
            if cost > charge.cost { Point { value: Value::None, ..*point } } else { *point };
        charge.cost = charge.cost.min(cost);
        let index = self.add_slot(&first, identity, family, charge, now);
        let slot = &mut self.slots[index as usize];
        (slot.newest, slot.value) = (newest, value);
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
        let more = match &slot.parts {
            Some(parts) => parts.growth(point),
            None => (point.prometheus_series() as u32).saturating_sub(cost),
        };
        if more > 0 {
            self.quotas.fits(tenant, class, more.into())?;
            self.quotas.fits_new(tenant, class, more.into(), now)?;
            self.quotas.charge(tenant, class, more.into());
            self.quotas.charge_new(tenant, class, more.into(), now);
            slot.charge.cost += more;
            match &mut slot.parts {
                Some(parts) => parts.add(point),
                none => *none = Parts::of(point),
            }
        }
        self.quotas.tenant(tenant).points += 1;
        slot.series = point.series;
        if point.is_stale() && point.time >= slot.newest {
            self.retire(index, point.time.min(now), store);
        } else {
            if point.time > slot.newest {
                (slot.newest, slot.value) = (point.time, point.number().unwrap_or(f64::NAN));
            }
            slot.seen = now;
        }
        Ok(())
    }

    /// Frees a slot, and remembers its series. `time` is that of its sender's marker, or 0.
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
        self.families.remove_slot(slot.family, index);
        self.plans.remove(slot.identity);
        slot
    }

    /// Ends a series, since the histogram that it is or belongs to has outgrown its room.
    pub(super) fn evict(&mut self, index: u32, store: &Store) {
        let slot = self.retire(index, Timestamp(0), store);
        if slot.newest.0 > 0 {
            slot.end(slot.newest + TICK, &mut self.markers);
        }
    }

    pub(super) fn expire_slots(&mut self, out: &mut Batch, store: &Store, now: Timestamp) {
        let expire_after = self.config.expire_after.0;
        let expired = self.slots.iter().filter(|(_, slot)| now.since(slot.seen) >= expire_after);
        for index in expired.map(|(index, _)| index as u32).collect::<Vec<_>>() {
            let slot = self.retire(index, Timestamp(0), store);
            // Queries would count it beside its successor. Where they no longer do, a marker would
            // only get in the way of a sender that comes back with a backlog.
            if expire_after < LOOKBACK {
                slot.end(slot.newest + expire_after, out);
            }
        }
    }
}
