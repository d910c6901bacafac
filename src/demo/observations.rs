//! The numbers that the demo reports, taken from the pipeline's output as a backend would see it.

use std::collections::HashMap;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid::FELL_OFF_BUS;
use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesId, Store};

/// The node and index of a GPU.
#[derive(Clone)]
pub(super) struct GpuLocation {
    pub node: String,
    pub index: String,
}

/// What the demo's pipeline has exported about two simulated incidents: a metric with a flood of
/// series, and a failed GPU.
#[derive(Default)]
pub(super) struct Observations {
    /// The latest value of each series of the flooding metric that the budget lets out.
    pub flood_after_budget: HashMap<SeriesId, f64>,
    /// How many series the flooding metric has before the budget, as `aggregate` last counted.
    pub series_before_budget: f64,
    /// The sum of the flooding metric's series before the budget, as `aggregate` last gave it.
    pub sum_before_budget: f64,
    /// How many aggregation windows of the flooding metric have closed. The first window is only
    /// partly filled.
    pub windows: u32,
    /// The first GPU that has fallen off the bus.
    pub failed_gpu: Option<GpuLocation>,
}

impl Observations {
    /// Updates the observations from a batch of the pipeline's output.
    pub(super) fn record(&mut self, batch: &Batch, store: &Store) {
        for point in batch.iter() {
            let series = store.view(point.series);
            match (series.metric.name.as_str(), point.number()) {
                ("llm_session_tokens", Some(tokens)) => {
                    self.flood_after_budget.insert(point.series, tokens);
                }
                ("llm_session_tokens", None) => {
                    self.flood_after_budget.remove(&point.series);
                }
                ("llm_session_tokens:count", Some(count)) => self.series_before_budget = count,
                ("llm_session_tokens:sum", Some(sum)) => {
                    self.sum_before_budget = sum;
                    self.windows = self.windows.saturating_add(1);
                }
                (name, Some(1.0..))
                    if name == Field::XidErrors.row().name
                        && series.label("xid").parse() == Ok(FELL_OFF_BUS) =>
                {
                    self.failed_gpu.get_or_insert_with(|| GpuLocation {
                        node: series.label("node").into(),
                        index: series.label("gpu").into(),
                    });
                }
                _ => {}
            }
        }
    }
}
