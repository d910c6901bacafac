use super::{SeriesId, SeriesKey, SeriesMap, Store};
use crate::{FamilyType, Metric, PROMETHEUS_TYPE_KEY};

/// Gives one id to series that differ only in how their metric is described.
///
/// The store keeps those apart, so that OTLP passes through unchanged. To a backend they are one
/// series, so whatever counts series must count their identities.
#[derive(Default)]
pub struct Identities {
    known: SeriesMap<SeriesId>,
}

impl Identities {
    /// The series that stands for `series`. It may be one that no point ever has.
    #[inline]
    pub fn of(&mut self, series: SeriesId, store: &mut Store) -> SeriesId {
        if series.is_prometheus() {
            return series;
        }
        match self.known.get(series) {
            Some(identity) if identity == series || store.renew(identity) => identity,
            _ => self.find(series, store),
        }
    }

    #[cold]
    fn find(&mut self, series: SeriesId, store: &mut Store) -> SeriesId {
        let key = store.key(series);
        let Metric { name, kind, unit, metadata, .. } = &store.metrics[key.metric];
        // A Prometheus name is final. An OTLP name gets suffixes for its kind and unit.
        let bare = if metadata.get(PROMETHEUS_TYPE_KEY).is_some() {
            Metric::prometheus(name, FamilyType::Unknown)
        } else {
            Metric { name: name.clone(), kind: *kind, unit: unit.clone(), ..Metric::default() }
        };
        let metric = store.metrics.intern(bare);
        let identity =
            if metric == key.metric { series } else { store.series(SeriesKey { metric, ..key }) };
        self.known.insert(series, identity);
        identity
    }
}
