//! Points as the page would show them, for a command that prints them instead of serving them.

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_wire::Rejections;
use gpupipe_wire::translate::{self, Options};

use super::page::{self, Keep, Row};
use super::{Config, Planner};

/// Every point that it is given. The store must not be swept meanwhile.
pub struct TextRenderer {
    planner: Planner,
    rows: Vec<(SeriesId, Row)>,
    /// For each series that has had a stale marker, how many rows there were at the last.
    ended: ahash::HashMap<SeriesId, usize>,
    unsupported: Rejections,
}

impl Default for TextRenderer {
    fn default() -> Self {
        let Config { suffixes, scope_labels, resource_attributes, .. } = Config::default();
        let planner = Planner::new(Options { suffixes, scope_labels, resource_attributes });
        let (rows, ended, unsupported) = Default::default();
        Self { planner, rows, ended, unsupported }
    }
}

impl TextRenderer {
    /// Takes the points.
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
