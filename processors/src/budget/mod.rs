//! Keeps the number of live series within exact limits, overall and for each tenant.
//!
//! Invariants:
//! - A point passes only if its series has a [`Slot`], and the slots' costs never exceed a limit.
//! - A slot is freed only by its series' stale marker, or after `expire_after` with no point. So an
//!   established series is never displaced.
//! - A series with no slot is not held in the store, and a tenant with no slot is not remembered.
//!   So what is refused costs no lasting memory.

mod config;
mod parts;
mod quota;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use config::Config;
use gpupipe_gpu::catalogue::is_health_signal;
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{Batch, Point, Timestamp};
use gpupipe_pipeline::store::{Identities, SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_pipeline::throttle::Throttle;
use parts::Parts;
use quota::{Account, Limit, Quotas};
use slab::Slab;

/// After this long with no sample, Prometheus ends a series by itself.
const LOOKBACK: Duration = Duration::from_secs(300);
const MAX_EXPIRY_SCAN_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Plan {
    Admitted(u32),
    /// The answer stands until `Budget::releases` changes.
    Refused {
        releases: u32,
        by: Limit,
    },
}

struct Slot {
    identity: SeriesId,
    /// That of its last point, for its marker.
    series: SeriesId,
    parts: Option<Box<Parts>>,
    account: Account,
    /// The series that Prometheus stores for it.
    cost: u32,
    /// The time of its newest point, by its sender's clock.
    newest: Timestamp,
    /// When its last point came, by ours.
    seen: Timestamp,
}

struct Budget {
    config: Config,
    quotas: Quotas,
    identities: Identities,
    /// By identity.
    plans: SeriesMap<Plan>,
    slots: Slab<Slot>,
    /// Counts, and wraps.
    releases: u32,
    next_expiry_scan: Timestamp,
    name: String,
    /// By [`Limit`].
    refused: [Count; Limit::ALL.len()],
    log: Throttle,
}

impl Budget {
    fn new(config: Config, meter: &Meter) -> Self {
        Self {
            quotas: Quotas::new(&config, meter),
            config,
            identities: Identities::default(),
            plans: SeriesMap::default(),
            slots: Slab::new(),
            releases: 0,
            next_expiry_scan: Timestamp(0),
            name: meter.name().into(),
            refused: Limit::ALL.map(|limit| meter.dropped(limit.key())),
            log: Throttle::default(),
        }
    }

    #[inline]
    fn pass(&mut self, point: &Point<'_>, store: &mut Store, now: Timestamp) -> Result<(), Limit> {
        let identity = self.identities.of(point.series, store);
        let index = match self.plans.get(identity) {
            Some(Plan::Admitted(index)) => index,
            // A marker for a series that never went out would itself make a series.
            Some(Plan::Refused { releases, by })
                if releases == self.releases || point.is_stale() =>
            {
                return Err(by);
            }
            _ => self.admit(point, identity, store)?,
        };
        let slot = &mut self.slots[index as usize];
        let more = match &slot.parts {
            Some(parts) => parts.growth(point),
            None => (point.prometheus_series() as u32).saturating_sub(slot.cost),
        };
        if more > 0 {
            self.quotas.charge(slot.account, more)?;
            slot.cost += more;
            match &mut slot.parts {
                Some(parts) => parts.add(point),
                none => *none = Parts::of(point),
            }
        }
        slot.series = point.series;
        if point.is_stale() && point.time >= slot.newest {
            self.release(index as usize);
        } else {
            (slot.newest, slot.seen) = (slot.newest.max(point.time), now);
        }
        Ok(())
    }

    fn is_protected(&self, series: &SeriesView<'_>) -> bool {
        let name = &series.metric.name;
        self.config.protect_health && (is_health_signal(name) || name.starts_with("gpupipe_"))
            || self.config.protect.iter().any(|selector| selector.matches(series))
    }

    #[cold]
    fn admit(
        &mut self,
        point: &Point<'_>,
        identity: SeriesId,
        store: &Store,
    ) -> Result<u32, Limit> {
        let (series, cost) = (store.view(point.series), point.prometheus_series() as u32);
        let tenant = self.config.tenant_label.as_ref().map_or("", |label| series.label(label));
        let reserved =
            self.is_protected(&series) && self.quotas.charge(Account::Reserve, cost).is_ok();
        if !reserved && !store.has_room() {
            return Err(Limit::Memory);
        }
        let account = if reserved { Ok(Account::Reserve) } else { self.quotas.open(tenant, cost) };
        let account = account.inspect_err(|&by| {
            let first = self.plans.get(identity).is_none();
            self.plans.insert(identity, Plan::Refused { releases: self.releases, by });
            if first && self.log.allows() {
                let whose = if by == Limit::Tenant { format!(" of {tenant:?}") } else { String::new() };
                tracing::warn!(
                    "processor `{}`: `{}` is reached, so new series{whose} are dropped, such as {:?}",
                    self.name,
                    by.key(),
                    series.metric.name
                );
            }
        })?;
        let (newest, seen) = Default::default();
        let (series, parts) = (point.series, Parts::of(point));
        let slot = Slot { identity, series, parts, account, cost, newest, seen };
        let index = self.slots.insert(slot) as u32;
        self.plans.insert(identity, Plan::Admitted(index));
        Ok(index)
    }

    fn release(&mut self, index: usize) -> Slot {
        let slot = self.slots.remove(index);
        self.quotas.refund(slot.account, slot.cost);
        self.plans.remove(slot.identity);
        self.releases = self.releases.wrapping_add(1);
        slot
    }
}

impl Processor for Budget {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        let mut refused = [0; Limit::ALL.len()];
        batch.retain(|point| {
            self.pass(&point, store, now).inspect_err(|&by| refused[by as usize] += 1).is_ok()
        });
        self.refused.iter().zip(refused).for_each(|(count, points)| count.add(points));
    }

    fn tick(&mut self, out: &mut Batch, _: &mut Store, now: Timestamp) {
        let expire_after = self.config.expire_after.0;
        if now < self.next_expiry_scan {
            return;
        }
        self.next_expiry_scan = now + (expire_after / 20).min(MAX_EXPIRY_SCAN_INTERVAL);
        let expired = self.slots.iter().filter(|(_, slot)| now.since(slot.seen) >= expire_after);
        for index in expired.map(|(index, _)| index).collect::<Vec<_>>() {
            let slot = self.release(index);
            // Queries would count it beside its successor. Where they no longer do, a marker would
            // only get in the way of a sender that comes back with a backlog.
            if expire_after < LOOKBACK {
                let marker = Point::stale(slot.series, slot.newest + expire_after);
                match slot.parts {
                    Some(parts) => parts.end(marker, out),
                    None => out.push(marker),
                }
            }
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.slots.iter().flat_map(|(_, slot)| [slot.identity, slot.series]).for_each(keep);
    }
}
