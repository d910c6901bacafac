//! Turns points into rows of the `/metrics` page.

use std::sync::Arc;

use gpupipe_model::cumulative::{Accumulator, OnGap};
use gpupipe_model::store::{AttrsId, MetricId, OriginId, SeriesId, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_wire::Rejections;
use gpupipe_wire::cache::Cache;
use gpupipe_wire::translate::{self, LabelStyle, Options, Unsupported};

use super::page::{FamilyInfo, Row, RowLabels, Rows};

/// Translates series to rows, and caches the names and labels that several series have in common.
pub(super) struct Planner {
    options: Options,
    families: Cache<(MetricId, u32), Result<Arc<FamilyInfo>, Unsupported>>,
    labels: Cache<(OriginId, AttrsId, LabelStyle, bool), Arc<RowLabels>>,
    /// The running totals of delta series.
    pub totals: Accumulator,
}

impl Planner {
    pub(super) fn new(options: Options) -> Self {
        // Keep a delta series' running total across a gap in its deltas, instead of restarting it.
        // The page has no start times, so a scraper could mistake a total that restarted for a
        // small increase.
        let totals = Accumulator::new(OnGap::Continue);
        Self { options, families: Cache::default(), labels: Cache::default(), totals }
    }

    /// Sets `row` to `point`, or to the series' running total if the point is a delta.
    pub(super) fn fill(
        &mut self,
        row: &mut Row,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Result<(), Unsupported> {
        if row.info.is_delta {
            row.set(&self.totals.add(point, store, now)?.point, now);
        } else {
            row.set(point, now);
        }
        Ok(())
    }

    /// Creates an empty row with the translated name and labels of `series`.
    pub(super) fn plan(
        &mut self,
        series: SeriesId,
        revision: u32,
        store: &Store,
    ) -> Result<Row, Unsupported> {
        let key = store.key(series);
        let view = store.view(series);
        let options = self.options;
        let info = self.families.get((key.metric, revision), store, || {
            let size = view.metric.name.len() + view.metric.description.len();
            (FamilyInfo::new(view.metric, revision, options).map(Arc::new), size)
        });
        let info = info.clone()?;
        let labels =
            self.labels.get((key.origin, key.attrs, info.style, info.split), store, || {
                (Arc::new(RowLabels::new(&view, &info, options)), 2 * view.attrs.heap_bytes())
            });
        Ok(Row::new(info, labels.clone()))
    }

    /// Applies one point to the page. Returns false if there is no room for the point's series.
    fn update(
        &mut self,
        rows: &mut Rows,
        point: &Point<'_>,
        store: &Store,
        now: Timestamp,
    ) -> Result<bool, Unsupported> {
        translate::check(point)?;
        let revision = store.metrics.revision(store.key(point.series).metric);
        let (mut row, is_new) = match rows.take(point.series) {
            Some(row)
                if point.time < row.time
                    && row.time <= now + MAX_AHEAD
                    && (!row.info.is_delta || point.is_stale()) =>
            {
                // Ignore a point that is older than the one on the page, which supersedes it.
                rows.put(point.series, row);
                return Ok(true);
            }
            _ if point.is_stale() => {
                self.totals.end(point);
                return Ok(true);
            }
            Some(row) if row.info.revision == revision => (row, false),
            None if !store.has_room() || rows.bytes() > store.max_bytes() => return Ok(false),
            _ => (self.plan(point.series, revision, store)?, true),
        };
        let filled = self.fill(&mut row, point, store, now);
        if filled.is_ok() || !is_new {
            rows.put(point.series, row);
        }
        filled.map(|()| true)
    }

    /// Puts only the deltas of a batch on the page.
    pub(super) fn absorb(&mut self, rows: &mut Rows, batch: &Batch, store: &Store, now: Timestamp) {
        for point in batch.iter() {
            if store.metrics[store.key(point.series).metric].kind.is_delta() {
                self.update(rows, &point, store, now).ok();
            }
        }
    }

    /// Puts a batch on the page. Returns the points that are left out.
    pub(super) fn write(
        &mut self,
        rows: &mut Rows,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
    ) -> Rejections {
        let mut rejections = Rejections::default();
        for point in batch.iter() {
            match self.update(rows, &point, store, now) {
                Ok(true) => {}
                Ok(false) => rejections.add_store_full(1),
                Err(why) => why.count(store.view(point.series).metric, &mut rejections),
            }
        }
        rejections
    }

    pub(super) fn sweep(&mut self, now: Timestamp) {
        self.families.sweep();
        self.labels.sweep();
        self.totals.expire(now);
    }
}
