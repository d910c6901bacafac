//! Renders points in the `/metrics` page's format, for commands that print them.

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_wire::Rejections;
use gpupipe_wire::translate;

use super::Config;
use super::page::{self, Keep, Row};
use super::planner::Planner;

/// Collects points, and renders them as Prometheus text. The store must not be swept meanwhile.
pub struct TextRenderer {
    planner: Planner,
    rows: Vec<(SeriesId, Row)>,
    /// For each series that has had a stale marker, the length of `rows` at its last marker.
    ended: ahash::HashMap<SeriesId, usize>,
    unsupported: Rejections,
}

impl Default for TextRenderer {
    fn default() -> Self {
        Self {
            planner: Planner::new(Config::default().translation_options()),
            rows: Vec::new(),
            ended: ahash::HashMap::default(),
            unsupported: Rejections::default(),
        }
    }
}

impl TextRenderer {
    /// Collects the points of a batch.
    pub fn record(&mut self, batch: &Batch, store: &Store) {
        for point in batch.iter() {
            if point.is_stale() {
                self.ended.insert(point.series, self.rows.len());
                continue;
            }
            let revision = store.metrics.revision(store.key(point.series).metric);
            let row = translate::check(&point).and_then(|()| {
                let mut row = self.planner.plan(point.series, revision, store)?;
                self.planner.fill(&mut row, &point, store, point.time).map(|()| row)
            });
            match row {
                Ok(row) => self.rows.push((point.series, row)),
                Err(why) => why.count(store.view(point.series).metric, &mut self.unsupported),
            }
        }
    }

    /// The points that the text format cannot carry.
    pub fn unsupported(&self) -> &Rejections {
        &self.unsupported
    }

    /// The latest value of each series that has not ended.
    pub fn latest(self) -> String {
        let is_live = |at, series| self.ended.get(&series).is_none_or(|&end| at >= end);
        let rows = self.rows.into_iter().enumerate();
        let live = rows.filter_map(|(at, (series, row))| is_live(at, series).then_some(row));
        page::render(live.collect(), Keep::Latest)
    }

    /// Every sample, with its timestamp.
    pub fn history(self) -> String {
        page::render(self.rows.into_iter().map(|(_, row)| row).collect(), Keep::History)
    }
}
