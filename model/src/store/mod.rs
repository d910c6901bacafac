//! Interned series. A series is three handles: its metric, its origin and its attributes. The
//! forty metrics of a GPU share one label set, so a series costs a few dozen bytes.
//!
//! Invariants:
//! - Entries leave only in [`Store::sweep`], which runs between batches, so every handle in a
//!   batch is live.
//! - A series is **held** if a component names it to the sweep. Any other series is only cached: it
//!   goes when idle, or at once when the store is full, and comes back under a new [`SeriesId`].
//! - Slots are reused under a new generation, so a remembered handle never names another series.
//! - Hashing is keyed per process, since senders choose the labels.

mod ahead;
mod key;
mod map;
mod pressure;
mod series;
mod table;
#[cfg(test)]
mod tests;

pub use key::{AttrsId, MetricId, OriginId, SeriesKey, SeriesView};
pub use map::SeriesMap;
pub use pressure::{Pressure, growth};
use series::SeriesTable;
pub use table::{Entry, Handle, Syntax, Table};

pub use crate::identity::Identities;
pub use crate::series_id::SeriesId;
use crate::{Attribute, Batch, FamilyType, Kind, Labels, Metric, Origin};

/// How many periodic sweeps an unused entry survives.
const IDLE_SWEEPS: u8 = 5;

/// Why a sweep runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sweep {
    /// Time has passed: idle entries go.
    Periodic,
    /// The store is over its size: cached entries go, those seen only once first.
    Full,
}

/// Every series that the process knows, and the parts that they are made of.
pub struct Store {
    /// Metric names and descriptions.
    pub metrics: Table<Metric>,
    /// Resources and scopes.
    pub origins: Table<Origin>,
    /// Point attributes.
    pub attrs: Table<Labels>,
    series: SeriesTable,
    max_bytes: usize,
    /// The part of that which components use for state of their own, in place of cached series.
    lent: usize,
    /// No full sweep comes below this, so that they stay rare while held series fill the store.
    sweep_above: usize,
    /// Held series alone fill the store, so components may hold no more.
    closed: bool,
    /// The size that it keeps to while the process is short of memory.
    squeezed: Option<usize>,
    /// The process is short all the same, so components may hold no more.
    is_starved: bool,
}

impl Store {
    /// An empty store that keeps to about `max_bytes`.
    pub fn new(max_bytes: usize) -> Self {
        Self {
            metrics: Table::default(),
            origins: Table::default(),
            attrs: Table::default(),
            series: SeriesTable::default(),
            max_bytes,
            lent: 0,
            sweep_above: 0,
            closed: false,
            squeezed: None,
            is_starved: false,
        }
    }

    /// Interns a series. This cannot be refused: unless it is held, the next full sweep takes it.
    #[inline]
    pub fn series(&mut self, key: SeriesKey) -> SeriesId {
        self.series.find(key).unwrap_or_else(|| self.insert(key))
    }

    #[cold]
    fn insert(&mut self, key: SeriesKey) -> SeriesId {
        let is_plain_prometheus = matches!(self.metrics[key.metric].kind, Kind::Prometheus(_))
            && self.origins[key.origin] == Origin::default();
        self.series.insert(key, is_plain_prometheus)
    }

    /// Whether a component may begin to hold another series.
    pub fn has_room(&self) -> bool {
        !self.closed && !self.is_starved
    }

    /// Interns a series that the caller will hold. A new one is refused while there is no room.
    #[inline]
    pub fn admit(&mut self, key: SeriesKey) -> Option<SeriesId> {
        self.series.find(key).or_else(|| self.has_room().then(|| self.insert(key)))
    }

    /// The key of a series with no resource or scope.
    pub fn plain_key(&mut self, metric: Metric, labels: Labels) -> SeriesKey {
        SeriesKey {
            metric: self.describe(metric),
            origin: self.origins.intern(Origin::default()),
            attrs: self.attrs.intern(labels),
        }
    }

    /// Interns a series of `metric` with the origin and labels of `base`, and those of `more` that
    /// are not empty.
    pub fn extend<'a>(
        &mut self,
        base: SeriesId,
        metric: Metric,
        more: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> SeriesId {
        let key = self.key(base);
        let more = more.into_iter().filter(|(_, value)| !value.is_empty());
        let mut labels: Vec<_> = self.attrs[key.attrs].as_received().map(Attribute::from).collect();
        labels.extend(more.map(|(key, value)| Attribute::text(key, value)));
        let attrs = labels.into_iter().collect();
        let (metric, attrs) = (self.describe(metric), self.attrs.intern(attrs));
        self.series(SeriesKey { metric, attrs, ..key })
    }

    /// Interns a metric. If it gives a Prometheus metric a new type, its description replaces the
    /// stored one; otherwise the first help text stands, so two targets that disagree don't churn.
    pub fn describe(&mut self, metric: Metric) -> MetricId {
        let Some(id) = self.metrics.find(&metric) else { return self.metrics.intern(metric) };
        let known = &self.metrics[id];
        let retyped =
            metric.kind != known.kind && metric.kind != Kind::Prometheus(FamilyType::Unknown);
        if retyped {
            self.metrics.replace(id, metric);
        } else if known.description.is_empty() && !metric.description.is_empty() {
            self.metrics.replace(id, Metric { kind: known.kind, ..metric });
        }
        id
    }

    /// Marks a remembered series as in use. False if it has been swept, and must be interned again.
    #[inline]
    pub fn renew(&mut self, series: SeriesId) -> bool {
        self.series.renew(series)
    }

    /// Whether a remembered series has not been swept.
    pub fn contains(&self, series: SeriesId) -> bool {
        self.series.is_live(series)
    }

    pub fn all_series(&self) -> impl Iterator<Item = SeriesId> {
        self.series.ids()
    }

    /// Follows the process's memory, which the estimate of its own size may not tell. It first
    /// caches fewer series, and closes only if that has not helped.
    pub fn set_pressure(&mut self, pressure: Pressure) {
        let is_high = pressure >= Pressure::High;
        self.is_starved = is_high && self.squeezed.is_some();
        if pressure == Pressure::None {
            self.squeezed = None;
        } else if is_high && !self.is_starved {
            (self.squeezed, self.sweep_above) = (Some(self.bytes() / 4 * 3), 0);
        }
    }

    /// The parts of a live series.
    #[inline]
    pub fn key(&self, series: SeriesId) -> SeriesKey {
        let [metric, origin, attrs] = self.series.parts(series);
        SeriesKey {
            metric: self.metrics.handle(metric),
            origin: self.origins.handle(origin),
            attrs: self.attrs.handle(attrs),
        }
    }

    /// The name and labels of a live series.
    #[inline]
    pub fn view(&self, series: SeriesId) -> SeriesView<'_> {
        let SeriesKey { metric, origin, attrs } = self.key(series);
        SeriesView {
            metric: &self.metrics[metric],
            origin: &self.origins[origin],
            attrs: &self.attrs[attrs],
        }
    }

    /// Notes that these points reached an exporter, for [`active_series`](Self::active_series).
    pub fn note_exported(&mut self, batch: &Batch) {
        batch.iter().for_each(|point| self.series.set_active(point.series, !point.is_stale()));
    }

    /// Series that reached an exporter lately and have not ended.
    pub fn active_series(&self) -> usize {
        self.series.active()
    }

    /// Every interned series, whether or not it is exported.
    pub fn interned_series(&self) -> usize {
        self.series.len()
    }

    /// An estimate of the memory in use, components' plans for each series included.
    pub fn bytes(&self) -> usize {
        self.metrics.bytes() + self.origins.bytes() + self.attrs.bytes() + self.series.bytes()
    }

    /// The size that it keeps to. Caches that mirror it take their bound from this.
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// Whether a [`Sweep::Full`] is due.
    pub fn is_full(&self) -> bool {
        let most =
            self.max_bytes.saturating_sub(self.lent).min(self.squeezed.unwrap_or(usize::MAX));
        self.bytes() > most.max(self.sweep_above)
    }

    /// Whether one batch has taken it far past its size, before a sweep could close it.
    #[inline]
    pub fn is_overfull(&self) -> bool {
        self.bytes() / 5 > self.max_bytes / 4
    }

    /// Notes that a component's state has gone from `before` to `after` bytes. Fewer series are
    /// cached to make up for it, and as many may be held.
    pub fn reserve(&mut self, before: usize, after: usize) {
        self.lent = self.lent.saturating_sub(before) + after;
    }

    /// Removes what is not needed. `holds` names the series that must stay. Returns how many went.
    pub fn sweep(&mut self, why: Sweep, holds: impl FnOnce(&mut dyn FnMut(SeriesId))) -> usize {
        let before = self.series.len();
        let mut held = vec![false; self.series.slots()];
        holds(&mut |series| held[series.index()] |= self.series.is_live(series));

        match why {
            Sweep::Periodic => {
                self.series.age(IDLE_SWEEPS);
                self.series.evict(&held, |usage| usage.idle > IDLE_SWEEPS);
                self.sweep_parts(IDLE_SWEEPS);
            }
            Sweep::Full => {
                self.series.evict(&held, |usage| !usage.repeated);
                self.sweep_parts(0);
                if self.bytes() > self.squeezed.unwrap_or(self.max_bytes) / 4 * 3 {
                    self.series.evict(&held, |_| true);
                    self.sweep_parts(0);
                }
            }
        }
        let crowded = self.bytes() > self.max_bytes / 8 * 7;
        self.closed = crowded && (why == Sweep::Full || self.closed);
        let headroom = self.bytes() + self.max_bytes / 8;
        self.sweep_above =
            if why == Sweep::Full { headroom } else { self.sweep_above.min(headroom) };
        before - self.series.len()
    }

    fn sweep_parts(&mut self, idle_sweeps: u8) {
        let slots = [self.metrics.slots(), self.origins.slots(), self.attrs.slots()];
        let mut used = slots.map(|slots| vec![false; slots]);
        for parts in self.series.live_parts() {
            for (used, index) in used.iter_mut().zip(parts) {
                used[index as usize] = true;
            }
        }
        self.metrics.sweep(&used[0], idle_sweeps);
        self.origins.sweep(&used[1], idle_sweeps);
        self.attrs.sweep(&used[2], idle_sweeps);
    }
}

impl Entry for Labels {
    fn heap_bytes(&self) -> usize {
        self.weight()
    }
}

impl Entry for Metric {
    fn heap_bytes(&self) -> usize {
        self.name.len() + self.description.len() + self.unit.len() + self.metadata.weight()
    }
}

impl Entry for Origin {
    fn heap_bytes(&self) -> usize {
        let text = |text: &String| size_of::<String>() + text.len();
        let resource = self.resource.as_ref().map_or(0, |resource| {
            let entities = resource.entity_refs.iter().flat_map(|entity| {
                let keys = entity.id_keys.iter().chain(&entity.description_keys);
                keys.chain([&entity.schema_url, &entity.kind])
            });
            resource.attributes.weight() + entities.map(text).sum::<usize>()
        });
        let scope = self.scope.as_ref();
        let scope = scope.map_or(0, |s| s.name.len() + s.version.len() + s.attributes.weight());
        resource + scope + self.resource_schema_url.len() + self.scope_schema_url.len()
    }
}
