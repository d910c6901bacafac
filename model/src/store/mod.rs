//! Interned series. A series is three handles: its metric, its origin and its attributes. The
//! forty metrics of a GPU share one label set, so a series costs a few dozen bytes.
//!
//! Invariants:
//! - Entries leave only in [`Store::sweep`], which runs between batches, so every handle in a
//!   batch is live.
//! - A series is **held** if a component asks the sweep to keep it. Any other series is only cached:
//!   it is evicted when idle, or at once when the store is full, and returns with a new [`SeriesId`].
//! - Slots are reused under a new generation, so a remembered handle never names another series.
//! - Hashing is keyed per process, since senders choose the labels.

mod key;
mod map;
mod prefetch;
mod pressure;
mod series;
mod table;
#[cfg(test)]
mod tests;

pub use key::{AttrsId, MetricId, OriginId, SeriesKey, SeriesView};
pub use map::SeriesMap;
pub use pressure::{Pressure, growth};
use serde::{Deserialize, Serialize};
use series::SeriesTable;
pub use table::{Entry, Handle, Syntax, Table};

pub use crate::series_id::SeriesId;
use crate::{Attribute, Batch, FamilyType, Kind, Labels, Metric, Origin};

/// How many periodic sweeps an unused entry survives.
const IDLE_SWEEPS: u8 = 5;

/// Why a sweep runs.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Sweep {
    /// The sweep interval has passed. Idle entries are evicted.
    Periodic,
    /// The store is over its size limit. Cached entries are evicted, starting with the series that
    /// have had only one point.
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
    /// The part of `max_bytes` that components use for their own state, in place of cached series.
    reserved: usize,
    /// The size that the store must pass before it is swept again for being full. This keeps such
    /// sweeps rare while the store is full of series that components hold, which cannot be evicted.
    sweep_above: usize,
    /// Whether held series alone fill the store, so that components may hold no more.
    closed: bool,
    /// A lower size limit, which applies while the process is short of memory.
    pressure_limit: Option<usize>,
    /// Whether the process is still short of memory under `pressure_limit`, so that components may hold
    /// no more series.
    is_starved: bool,
    /// During a replay, whether the replayed process had room.
    replayed_room: Option<bool>,
    has_seen_deltas: bool,
}

impl Store {
    /// An empty store whose size limit is about `max_bytes`.
    pub fn new(max_bytes: usize) -> Self {
        Self {
            metrics: Table::default(),
            origins: Table::default(),
            attrs: Table::default(),
            series: SeriesTable::default(),
            max_bytes,
            reserved: 0,
            sweep_above: 0,
            closed: false,
            pressure_limit: None,
            is_starved: false,
            replayed_room: None,
            has_seen_deltas: false,
        }
    }

    /// Interns a series. This is never refused, since a full sweep can evict any series that is not held.
    #[inline]
    pub fn series(&mut self, key: SeriesKey) -> SeriesId {
        self.series.find(key).unwrap_or_else(|| self.insert(key))
    }

    #[cold]
    fn insert(&mut self, key: SeriesKey) -> SeriesId {
        let is_plain_prometheus = matches!(self.metrics[key.metric].kind, Kind::Prometheus(_))
            && self.origins[key.origin].is_empty();
        self.has_seen_deltas |= self.metrics[key.metric].kind.is_delta();
        self.series.insert(key, is_plain_prometheus)
    }

    /// Makes room for `more` series at once, within the size limit, so that the index need not grow
    /// step by step.
    pub fn expect_series(&mut self, more: usize) {
        self.series.reserve(more, self.max_bytes);
    }

    /// Whether the store has ever had a series with delta temporality.
    pub fn has_seen_deltas(&self) -> bool {
        self.has_seen_deltas
    }

    /// Whether a component may begin to hold another series.
    pub fn has_room(&self) -> bool {
        self.replayed_room.unwrap_or(!self.closed && !self.is_starved)
    }

    /// Makes [`has_room`](Self::has_room) give the answer that it gave when the input that is being
    /// replayed first came. `None` ends the replay.
    pub fn replay_room(&mut self, has_room: Option<bool>) {
        self.replayed_room = has_room;
    }

    /// Changes the store's size limit. A replay runs under the limit of the process that it replays.
    pub fn set_max_bytes(&mut self, max_bytes: usize) {
        self.max_bytes = max_bytes;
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

    /// Interns a series of `metric` that has the origin and labels of `base`, plus the labels in `more`
    /// whose values are not empty.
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

    /// Interns a metric. A new type for a known Prometheus metric replaces its stored description.
    /// Otherwise the first help text is kept, so that two targets that disagree cause no churn.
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

    /// Marks a remembered series as in use. Returns false if the series has been evicted, and must be
    /// interned again.
    #[inline]
    pub fn renew(&mut self, series: SeriesId) -> bool {
        self.series.renew(series)
    }

    /// Whether a remembered series is still in the store.
    pub fn contains(&self, series: SeriesId) -> bool {
        self.series.is_live(series)
    }

    /// The id of the series in `slot`, unless the slot is free.
    pub(crate) fn series_in(&self, slot: u32) -> Option<SeriesId> {
        self.series.id_in(slot as usize)
    }

    /// The id of every series in the store.
    pub fn all_series(&self) -> impl Iterator<Item = SeriesId> {
        self.series.ids()
    }

    /// Tells the store how full the process's heap is, which the store's own size may not show. Under
    /// high pressure the store first caches fewer series, and refuses new held series only if the
    /// pressure is still high at the next call.
    pub fn set_pressure(&mut self, pressure: Pressure) {
        let is_high = pressure >= Pressure::High;
        self.is_starved = is_high && self.pressure_limit.is_some();
        if pressure == Pressure::None {
            self.pressure_limit = None;
        } else if is_high && !self.is_starved {
            self.pressure_limit = Some(self.bytes() / 4 * 3);
            self.sweep_above = 0;
        }
    }

    /// The handles of a live series' metric, origin and attributes.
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

    /// Records that a batch's points reached an exporter, for [`active_series`](Self::active_series).
    pub fn note_exported(&mut self, batch: &Batch) {
        for point in batch.iter() {
            self.series.set_active(point.series, !point.is_stale());
        }
    }

    /// The number of series that reached an exporter lately and have not ended.
    pub fn active_series(&self) -> usize {
        self.series.active()
    }

    /// The number of series in the store, exported or not.
    pub fn interned_series(&self) -> usize {
        self.series.len()
    }

    /// An estimate of the memory in use, components' plans for each series included.
    pub fn bytes(&self) -> usize {
        self.metrics.bytes() + self.origins.bytes() + self.attrs.bytes() + self.series.bytes()
    }

    /// The store's size limit. Caches that mirror the store derive their limits from it.
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// Whether a [`Sweep::Full`] is due.
    pub fn is_full(&self) -> bool {
        let most = self
            .max_bytes
            .saturating_sub(self.reserved)
            .min(self.pressure_limit.unwrap_or(usize::MAX));
        self.bytes() > most.max(self.sweep_above)
    }

    /// Whether the store is over a quarter past its limit. One large batch can do that between sweeps.
    #[inline]
    pub fn is_overfull(&self) -> bool {
        self.bytes() / 5 > self.max_bytes / 4
    }

    /// The bytes that components have [reserved](Self::reserve) for their state.
    pub fn reserved(&self) -> usize {
        self.reserved
    }

    /// Records that a component's state has gone from `before` to `after` bytes. The store caches
    /// fewer series to make up for it; the number that may be held does not change.
    pub fn reserve(&mut self, before: usize, after: usize) {
        self.reserved = self.reserved.saturating_sub(before) + after;
    }

    /// Evicts the entries that are not needed, and returns the number of series evicted. `holds` must
    /// pass every series that has to stay to the callback that it is given.
    pub fn sweep(&mut self, why: Sweep, holds: impl FnOnce(&mut dyn FnMut(SeriesId))) -> usize {
        let before = self.series.len();
        let mut held = vec![false; self.series.slots()];
        holds(&mut |series| {
            if self.series.is_live(series) {
                held[series.index()] = true;
            }
        });

        match why {
            Sweep::Periodic => {
                self.series.age(IDLE_SWEEPS);
                self.series.evict(&held, |usage| usage.idle > IDLE_SWEEPS);
                self.sweep_parts(IDLE_SWEEPS);
            }
            Sweep::Full => {
                self.series.evict(&held, |usage| !usage.repeated);
                self.sweep_parts(0);
                if self.bytes() > self.pressure_limit.unwrap_or(self.max_bytes) / 4 * 3 {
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

    /// Evicts the metrics, origins and label sets that no series has used for over `idle_sweeps`.
    fn sweep_parts(&mut self, idle_sweeps: u8) {
        let mut used_metrics = vec![false; self.metrics.slots()];
        let mut used_origins = vec![false; self.origins.slots()];
        let mut used_attrs = vec![false; self.attrs.slots()];
        for [metric, origin, attrs] in self.series.live_parts() {
            used_metrics[metric as usize] = true;
            used_origins[origin as usize] = true;
            used_attrs[attrs as usize] = true;
        }
        self.metrics.sweep(&used_metrics, idle_sweeps);
        self.origins.sweep(&used_origins, idle_sweeps);
        self.attrs.sweep(&used_attrs, idle_sweeps);
    }
}

impl Entry for Labels {
    const ID_NAME: &'static str = "AttrsId";

    fn heap_bytes(&self) -> usize {
        Labels::heap_bytes(self)
    }
}

impl Entry for Metric {
    const ID_NAME: &'static str = "MetricId";

    fn heap_bytes(&self) -> usize {
        self.name.len() + self.description.len() + self.unit.len() + self.metadata.heap_bytes()
    }
}

impl Entry for Origin {
    const ID_NAME: &'static str = "OriginId";

    fn heap_bytes(&self) -> usize {
        let text = |text: &String| size_of::<String>() + text.len();
        let resource = self.resource.as_ref().map_or(0, |resource| {
            let entities = resource.entity_refs.iter().flat_map(|entity| {
                let keys = entity.id_keys.iter().chain(&entity.description_keys);
                keys.chain([&entity.schema_url, &entity.kind])
            });
            resource.attributes.heap_bytes() + entities.map(text).sum::<usize>()
        });
        let scope = self.scope.as_ref();
        let scope = scope.map_or(0, |s| s.name.len() + s.version.len() + s.attributes.heap_bytes());
        resource + scope + self.resource_schema_url.len() + self.scope_schema_url.len()
    }
}
