//! Finds the series that have replica labels, and the series that they become without them.

use std::hash::{Hash, Hasher};

use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::{Attribute, Batch, Labels};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// A hash of a replica's labels.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Replica(u32);

/// Where the points of a series with replica labels go.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Route {
    pub output: SeriesId,
    pub replica: Replica,
}

/// What is known of each input series. It does not keep the series in the store.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Routes {
    /// The series with no replica label.
    #[serde(skip)]
    plain: SeriesMap<()>,
    /// The other series. They are stored because a reload ends the outputs that it changes.
    replicated: SeriesMap<Route>,
}

impl Routes {
    /// Routes the series of a batch. Returns whether any has a replica label.
    #[inline]
    pub(super) fn plan(&mut self, batch: &Batch, labels: &[String], store: &mut Store) -> bool {
        if labels.is_empty() {
            return false;
        }
        let mut has_replicas = false;
        for &series in batch.series() {
            if self.plain.get(series).is_none() {
                let is_known = self.get(series).is_some_and(|route| store.renew(route.output));
                has_replicas |= is_known || self.add(series, labels, store);
            }
        }
        has_replicas
    }

    /// The route of a planned series. `None` if it has no replica label.
    #[inline]
    pub(super) fn get(&self, series: SeriesId) -> Option<Route> {
        self.replicated.get(series)
    }

    /// Adds the routes of a processor that has the same replica labels.
    pub(super) fn copy_from(&mut self, other: &Self) {
        for (series, route) in other.replicated.iter() {
            self.replicated.insert(series, route);
        }
    }

    /// Routes a new series. Returns whether it has a replica label.
    #[cold]
    fn add(&mut self, series: SeriesId, labels: &[String], store: &mut Store) -> bool {
        let view = store.view(series);
        if present(view, labels).next().is_none() {
            self.plain.insert(series, ());
            return false;
        }
        let mut hasher = SipHasher13::new();
        present(view, labels).for_each(|label| (label, view.label(label)).hash(&mut hasher));
        let replica = Replica(hasher.finish() as u32);

        let attrs = without(view.attrs, labels);
        let mut origin = view.origin.clone();
        if let Some(resource) = &mut origin.resource {
            resource.attributes = without(&resource.attributes, labels);
            for entity in &mut resource.entity_refs {
                entity.id_keys.retain(|key| !labels.contains(key));
                entity.description_keys.retain(|key| !labels.contains(key));
            }
        }
        let (attrs, origin) = (store.attrs.intern(attrs), store.origins.intern(origin));
        let output = store.series(SeriesKey { attrs, origin, ..store.key(series) });
        self.replicated.insert(series, Route { output, replica });
        true
    }
}

/// Those of `labels` that a series has.
pub(super) fn present<'a>(
    series: SeriesView<'a>,
    labels: &'a [String],
) -> impl Iterator<Item = &'a str> {
    let sets = [Some(series.attrs), series.origin.attributes()];
    let has = move |label: &&str| sets.iter().flatten().any(|set| set.get(label).is_some());
    labels.iter().map(String::as_str).filter(has)
}

fn without(set: &Labels, labels: &[String]) -> Labels {
    let kept = set.as_received().filter(|label| !labels.iter().any(|key| key == label.key));
    kept.map(Attribute::from).collect()
}
