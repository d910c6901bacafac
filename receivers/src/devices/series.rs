//! The series that one card or source has out, and the markers that end them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Labels, Point, Timestamp};

use super::{Figure, Key};

/// Where points go, and when their readings were taken.
pub(crate) struct Out<'a> {
    pub batch: &'a mut Batch,
    pub store: &'a mut Store,
    pub time: Timestamp,
}

/// Whether a series gets a point now.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Due {
    /// This source has just read it.
    From(usize),
    IfChanged,
    No,
}

/// A series that should be live.
pub(crate) struct Wanted {
    pub key: Key,
    pub value: f64,
    pub due: Due,
}

struct Live {
    /// It is not held, so the store may have swept it.
    id: SeriesId,
    value: f64,
    source: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Series {
    /// The labels that all of them have.
    labels: Labels,
    live: HashMap<Key, Live>,
    last: Timestamp,
}

fn intern(key: &Key, common: &Labels, store: &mut Store) -> SeriesId {
    let id = key.instance.as_ref().map(|instance| instance.id.to_string());
    let instance = key.instance.iter().zip(&id).flat_map(|(instance, id)| {
        [("gpu_instance", id.as_str()), ("mig_profile", &*instance.profile)]
    });
    let tags = key.tags.iter().map(|(key, value)| (&**key, value.as_str()));
    let common = common.pairs();
    let fixed = key.row().and_then(|row| row.label);
    let labels = Labels::from_pairs(common.chain(instance).chain(fixed).chain(tags));
    let metric = match &key.figure {
        Figure::Known(field) => field.row().metric(),
        Figure::Other(metric) => (**metric).clone(),
    };
    let key = store.plain_key(metric, labels);
    store.series(key)
}

impl Series {
    /// Those that an earlier process left live. Each gets a point or a marker at the first update.
    pub(crate) fn inherited(labels: Labels, keys: Vec<Key>) -> Self {
        let live = |key| (key, Live { id: SeriesId::PENDING, value: f64::NAN, source: None });
        Self { labels, live: keys.into_iter().map(live).collect(), last: Timestamp(0) }
    }

    pub(crate) fn live(&self) -> (&Labels, impl Iterator<Item = &Key>) {
        (&self.labels, self.live.keys())
    }

    /// Ends the series that are not `wanted`, and gives a point to those that are due. Of two with
    /// the same key, the first counts.
    pub(crate) fn update(&mut self, labels: Labels, wanted: &[Wanted], out: &mut Out<'_>) {
        // Sources take their readings and their turns in different orders, but a series' times must
        // rise. One tick is left free for a counter's leading zero.
        let time = out.time.max(self.last + 2 * MILLISECOND);
        self.last = time;
        let mut first = HashMap::with_capacity(wanted.len());
        for (position, wanted) in wanted.iter().enumerate() {
            first.entry(&wanted.key).or_insert(position);
        }

        let relabelled = labels != self.labels && !self.live.is_empty();
        for (key, live) in self.live.extract_if(|key, _| relabelled || !first.contains_key(key)) {
            let known = out.store.renew(live.id).then_some(live.id);
            let id = known.unwrap_or_else(|| intern(&key, &self.labels, out.store));
            out.batch.push(Point::stale(id, time));
        }
        self.labels = labels;

        let firsts = wanted.iter().enumerate().filter(|(at, wanted)| first[&wanted.key] == *at);
        for (_, &Wanted { ref key, value, due }) in firsts.filter(|(_, w)| w.due != Due::No) {
            let source = if let Due::From(source) = due { Some(source) } else { None };
            let live = match self.live.entry(key.clone()) {
                Entry::Occupied(live) if source.is_none() && live.get().value == value => continue,
                Entry::Occupied(live) => live.into_mut(),
                Entry::Vacant(place) => {
                    let id = intern(key, &self.labels, out.store);
                    // A count that only moves to new labels is no new event.
                    if key.is(Field::XidErrors) && value > 0.0 && !relabelled {
                        out.batch.push(Point::sample(id, time - MILLISECOND, 0.0));
                    }
                    place.insert(Live { id, value, source })
                }
            };
            // A source that takes over a counter can have an older reading of it, which a backend
            // would take for a reset.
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

    pub(crate) fn end(&mut self, out: &mut Out<'_>) {
        self.update(Labels::default(), &[], out);
    }
}
