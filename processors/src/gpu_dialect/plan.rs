//! The output series that `gpu_dialect` has worked out for one input series.

use gpupipe_gpu::cards::CardRef;
use gpupipe_model::store::SeriesView;
use gpupipe_model::{Batch, Point, Timestamp};

use super::series::Output;

/// All that an input's output series depend on, apart from the input's labels. When any of this
/// changes, the outputs are worked out again.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Dependencies {
    /// The revision of the card's details.
    pub revision: u32,
    /// A hash of the device's holders.
    pub holders: u64,
    /// The bits of the input's value, for a field whose value goes in a label.
    pub value: Option<u64>,
}

/// How the points of one input series are translated.
pub(super) struct Plan {
    /// The series' card. `None` while the card must be looked up for each sample.
    pub card: Option<CardRef>,
    /// The series' `gpu_instance` label. Empty for a whole card.
    pub instance: Box<str>,
    /// What `outputs` were worked out from. `None` if they must be worked out again.
    pub dependencies: Option<Dependencies>,
    pub outputs: Vec<Output>,
    /// The wall-clock time of the series' last sample.
    pub updated: Timestamp,
}

impl Plan {
    /// A plan that has no card and no outputs yet.
    pub(super) fn new(series: SeriesView<'_>, now: Timestamp) -> Self {
        Self {
            card: None,
            instance: series.label("gpu_instance").into(),
            dependencies: None,
            outputs: Vec::new(),
            updated: now,
        }
    }

    /// Replaces the outputs, and emits a stale marker at `time` for each output that ends.
    pub(super) fn replace_outputs(
        &mut self,
        outputs: Vec<Output>,
        time: Timestamp,
        out: &mut Batch,
    ) {
        for old in &self.outputs {
            if outputs.iter().all(|new| new.series != old.series) {
                out.push(Point::stale(old.series, time));
            }
        }
        self.outputs = outputs;
    }
}
