//! Tracks the live series of one card or receiver, and emits stale markers for series that end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Labels, Point, Timestamp};

use super::report::{Key, MetricRef};

/// The batch and store that new points go to, and the time at which their readings were taken.
pub(crate) struct Output<'a> {
    pub batch: &'a mut Batch,
    pub store: &'a mut Store,
    pub time: Timestamp,
}

/// Whether a series gets a point now.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Due {
    /// The receiver with this number has just read the value, so the series gets a point.
    From(usize),
    /// The series gets a point only if it is new or its value has changed.
    IfChanged,
    /// The series stays live, but gets no point.
    No,
}

/// A series that should be live after an update, with its current value.
pub(crate) struct WantedSeries {
    pub key: Key,
    pub value: f64,
    pub due: Due,
}

struct Live {
    /// The series' id in the store. Keeping the id here does not stop the store from removing an
    /// idle series, so the id must be checked before use.
    id: SeriesId,
    value: f64,
    source: Option<usize>,
}

/// The series that have had a point and no stale marker yet.
#[derive(Default)]
pub(crate) struct LiveSeries {
    /// The labels that all these series share.
    labels: Labels,
    live: HashMap<Key, Live>,
    /// The values that restored XID counters had reached, until each gets its first point.
    baselines: HashMap<Key, f64>,
    last: Timestamp,
}

fn intern(key: &Key, common: &Labels, store: &mut Store) -> SeriesId {
    let id = key.instance.as_ref().map(|instance| instance.id.to_string()).unwrap_or_default();
    let mut pairs: Vec<_> = common.pairs().collect();
    if let Some(instance) = &key.instance {
        pairs.push(("gpu_instance", &id));
        pairs.push(("mig_profile", &instance.profile));
    }
    if let Some(fixed) = key.row().and_then(|row| row.label) {
        pairs.push(fixed);
    }
    pairs.extend(key.tags.iter().map(|(key, value)| (&**key, value.as_str())));
    let labels = Labels::from_pairs(pairs);
    let metric = match &key.metric {
        MetricRef::Known(field) => field.row().metric(),
        MetricRef::Other(metric) => (**metric).clone(),
    };
    let key = store.plain_key(metric, labels);
    store.series(key)
}

impl LiveSeries {
    /// Restores the series that an earlier process left live. At the first update, each series gets
    /// a point or a stale marker.
    pub(crate) fn inherited(labels: Labels, keys: Vec<Key>) -> Self {
        let live = |key| (key, Live { id: SeriesId::PENDING, value: f64::NAN, source: None });
        Self { labels, live: keys.into_iter().map(live).collect(), ..Self::default() }
    }

    /// Notes the value that an XID counter had reached before a restart or a reload.
    pub(crate) fn set_baseline(&mut self, key: Key, value: f64) {
        self.baselines.insert(key, value);
    }

    pub(crate) fn live(&self) -> (&Labels, impl Iterator<Item = &Key>) {
        (&self.labels, self.live.keys())
    }

    /// Ends the series that are not `wanted`, and emits a point for each wanted series that is due.
    /// If two entries have the same key, the first entry counts.
    pub(crate) fn update(&mut self, labels: Labels, wanted: &[WantedSeries], out: &mut Output<'_>) {
        // Receivers can submit in a different order from the one in which they read, but a series'
        // timestamps must increase. The step is at least 2 ms, since a new XID counter gets an
        // extra point of 0 one millisecond before its first count.
        let time = out.time.max(self.last + 2 * MILLISECOND);
        self.last = time;
        let mut first = HashMap::with_capacity(wanted.len());
        for (position, wanted) in wanted.iter().enumerate() {
            first.entry(&wanted.key).or_insert(position);
        }

        let relabelled = labels != self.labels && !self.live.is_empty();
        for (key, live) in self.live.extract_if(|key, _| relabelled || !first.contains_key(key)) {
            let id = if out.store.renew(live.id) {
                live.id
            } else {
                intern(&key, &self.labels, out.store)
            };
            out.batch.push(Point::stale(id, time));
        }
        self.labels = labels;

        for (position, &WantedSeries { ref key, value, due }) in wanted.iter().enumerate() {
            if due == Due::No || first[key] != position {
                continue;
            }
            let source = if let Due::From(source) = due { Some(source) } else { None };
            let live = match self.live.entry(key.clone()) {
                Entry::Occupied(live) if source.is_none() && live.get().value == value => continue,
                Entry::Occupied(live) => live.into_mut(),
                Entry::Vacant(place) => {
                    let id = intern(key, &self.labels, out.store);
                    // A new XID counter first gets a point of 0, or of its restored value, so that
                    // a backend sees the increase. If the counter is new only because the card's
                    // labels changed, no XID has happened, so that point is left out.
                    let baseline = self.baselines.remove(key).unwrap_or(0.0);
                    if key.is(Field::XidErrors) && value > baseline && !relabelled {
                        out.batch.push(Point::sample(id, time - MILLISECOND, baseline));
                    }
                    place.insert(Live { id, value, source })
                }
            };
            // When a counter starts to come from a different receiver, that receiver's value can be
            // older and lower. Skip such a point, since a backend would take it for a reset.
            let handed_over = std::mem::replace(&mut live.source, source) != source;
            if handed_over && value < live.value && key.row().is_some_and(|row| row.is_counter()) {
                continue;
            }
            if !out.store.renew(live.id) {
                live.id = intern(key, &self.labels, out.store);
            }
            live.value = value;
            out.batch.push(Point::sample(live.id, time, value));
        }
    }

    /// Emits a stale marker for every live series.
    pub(crate) fn end(&mut self, out: &mut Output<'_>) {
        self.update(Labels::default(), &[], out);
    }
}
