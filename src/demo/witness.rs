//! An exporter that notes what the story is about, as a backend would see it: after the budget.

use std::collections::HashMap;
use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid::FELL_OFF_BUS;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{Deferred, Exporter, StartError, Stop, Task};
use parking_lot::Mutex;

use super::Narrator;

#[derive(Default)]
pub(super) struct Seen {
    /// The latest value of each of the flood's series that goes out.
    pub flood: HashMap<SeriesId, f64>,
    /// The flood's series and their sum, as rolled up before the budget.
    pub offered: (f64, f64),
    /// How many windows of that there have been. The first is only partly filled.
    pub windows: u32,
    /// The node and index of a GPU that has fallen off the bus.
    pub fallen: Option<(String, String)>,
}

pub(super) struct Witness {
    seen: Arc<Mutex<Seen>>,
    narrator: Narrator,
}

impl Witness {
    pub(super) fn new(narrator: Narrator) -> Self {
        Self { seen: Arc::default(), narrator }
    }
}

impl Exporter for Witness {
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let story = self.narrator.clone().tell(self.seen.clone());
        Ok(Box::pin(async move {
            stop.run_until_cancelled(story).await;
            stop.cancelled().await;
        }))
    }

    fn write(&mut self, batch: &Batch, store: &Store, _: Timestamp) -> Option<Deferred> {
        let mut seen = self.seen.lock();
        for point in batch.iter() {
            let series = store.view(point.series);
            match (series.metric.name.as_str(), point.number()) {
                ("llm_session_tokens", Some(tokens)) => _ = seen.flood.insert(point.series, tokens),
                ("llm_session_tokens", None) => _ = seen.flood.remove(&point.series),
                ("llm_session_tokens:count", Some(count)) => seen.offered.0 = count,
                ("llm_session_tokens:sum", Some(sum)) => {
                    (seen.offered.1, seen.windows) = (sum, seen.windows.saturating_add(1));
                }
                (name, Some(1.0..))
                    if name == Field::XidErrors.row().name
                        && series.label("xid").parse() == Ok(FELL_OFF_BUS) =>
                {
                    let place = || (series.label("node").into(), series.label("gpu").into());
                    seen.fallen.get_or_insert_with(place);
                }
                _ => {}
            }
        }
        None
    }
}
