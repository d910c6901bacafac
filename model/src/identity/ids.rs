//! A series' backend identity as a [`SeriesId`], for the per-sample path.

use super::backend::BackendSeries;
use crate::store::{SeriesId, SeriesKey, SeriesMap, Store};

/// Gives one id to all series that have the same [`BackendSeries`]. After the first point of a
/// series, that costs one array look-up.
#[derive(Default)]
pub struct Identities {
    known: SeriesMap<SeriesId>,
}

impl Identities {
    /// The id of the series that has only the identifying parts of `series`. That series is
    /// interned if need be, and may never have a point of its own.
    #[inline]
    pub fn of(&mut self, series: SeriesId, store: &mut Store) -> SeriesId {
        if series.is_plain_prometheus() {
            return series;
        }
        match self.known.get(series) {
            Some(identity) if identity == series || store.renew(identity) => identity,
            _ => self.intern(series, store),
        }
    }

    #[cold]
    fn intern(&mut self, series: SeriesId, store: &mut Store) -> SeriesId {
        let received = store.key(series);
        let backend = BackendSeries::of(&store.view(series));
        let (metric, origin) = (backend.to_metric(), backend.to_origin());
        let key = SeriesKey {
            metric: store.metrics.intern(metric),
            origin: store.origins.intern(origin),
            attrs: received.attrs,
        };
        let identity = if key == received { series } else { store.series(key) };
        self.known.insert(series, identity);
        identity
    }
}
