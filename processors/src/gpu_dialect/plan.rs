//! The output series that `gpu_dialect` has worked out for each input series.

use gpupipe_gpu::cards::CardRef;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, SeriesMap, SeriesView};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::series::Output;

/// All that an input's output series depend on, apart from the input's labels. When any of this
/// changes, the outputs are worked out again.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct Dependencies {
    /// A number that changes whenever the labels that are taken from the card's `gpu_info` change.
    pub revision: u32,
    /// A hash of the device's holders.
    pub holders: u64,
    /// The bits of the input's value, for a field whose value goes in a label.
    pub value: Option<u64>,
}

/// How the points of one input series are translated.
#[derive(Deserialize, Serialize)]
pub(super) struct Plan {
    /// The series' card. `None` while the card must be looked up for each sample.
    pub card: Option<CardRef>,
    /// The series' `gpu_instance` label. Empty for a whole card.
    pub instance: Box<str>,
    /// What `outputs` were worked out from. `None` if they must be worked out again.
    pub dependencies: Option<Dependencies>,
    pub outputs: Vec<Output>,
    /// The timestamp of the series' newest sample.
    pub newest: Timestamp,
    /// The service time of the series' last sample.
    pub updated: Timestamp,
}

impl Plan {
    /// A plan that has no card and no outputs yet.
    pub(super) fn new(series: SeriesView<'_>, served: Timestamp) -> Self {
        Self {
            card: None,
            instance: series.label("gpu_instance").into(),
            dependencies: None,
            outputs: Vec::new(),
            newest: Timestamp(0),
            updated: served,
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

/// The plan of each input series. Finding a known series costs two array look-ups.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Plans {
    /// Each input series' position in `entries`.
    #[serde(skip)]
    positions: SeriesMap<u32>,
    entries: Slab<(SeriesId, Plan)>,
}

impl Plans {
    /// Rebuilds the look-up of plans that have been loaded.
    pub(super) fn reindex(&mut self) {
        for (position, &(input, _)) in self.entries.iter() {
            self.positions.insert(input, position as u32);
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, input: SeriesId) -> Option<&mut Plan> {
        let position = self.positions.get(input)?;
        Some(&mut self.entries[position as usize].1)
    }

    pub(super) fn contains(&self, input: SeriesId) -> bool {
        self.positions.get(input).is_some()
    }

    /// Adds the plan of an input series that has no plan yet.
    pub(super) fn insert(&mut self, input: SeriesId, plan: Plan) {
        let position = self.entries.insert((input, plan));
        self.positions.insert(input, position as u32);
    }

    pub(super) fn remove(&mut self, input: SeriesId) {
        if let Some(position) = self.positions.get(input) {
            self.positions.remove(input);
            self.entries.remove(position as usize);
        }
    }

    /// Removes the plans for which `keep` is false.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(SeriesId, &mut Plan) -> bool) {
        self.entries.retain(|_, (input, plan)| {
            let is_kept = keep(*input, plan);
            if !is_kept {
                self.positions.remove(*input);
            }
            is_kept
        });
    }

    /// Calls `keep` with every planned input and output series, so that the store does not evict them.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for (_, (input, plan)) in self.entries.iter() {
            keep(*input);
            for output in &plan.outputs {
                keep(output.series);
            }
        }
    }
}
