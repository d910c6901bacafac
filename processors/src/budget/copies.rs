//! Makes a card count once in a fold, however many senders report it.

use gpupipe_gpu::cards::CardKey;
use gpupipe_gpu::catalogue::{self, Field};
use gpupipe_gpu::holder::OWNER_LABELS;
use gpupipe_model::Timestamp;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

use super::slot::LastSample;

/// The reading key of a series that is no catalogue metric of a card.
pub(super) const NO_READING: u64 = 0;

/// The labels that tell apart one card's series of one metric, in any dialect.
const READING_LABELS: [&str; 18] = [
    "gpu_instance",
    "GPU_I_ID",
    "link",
    "nvlink",
    "type",
    "reason",
    "result",
    "xid",
    "err_code",
    "watch",
    "health_watch",
    "verdict",
    "kind",
    "severity",
    "hw.gpu.task",
    "hw.sensor_location",
    "hw.state",
    "error.type",
];

/// A hash that is equal for the copies of one reading of a card, and [`NO_READING`] for a series of
/// anything else.
pub(super) fn reading_key(series: &SeriesView<'_>, fingerprints: Fingerprints) -> u64 {
    let Some(row) = catalogue::row_of(&series.metric.name) else { return NO_READING };
    if catalogue::is_up_signal(row.name) {
        // The least of these is taken, so a copy that is down must count.
        return NO_READING;
    }
    let Ok(card) = CardKey::of(*series) else { return NO_READING };
    let id = card.id();
    let is_per_holder =
        row.name.starts_with("gpu_allocation_") || row.name == Field::Verdict.row().name;
    let holder_labels = if is_per_holder { &OWNER_LABELS[..] } else { &[] };
    let values = READING_LABELS.iter().chain(holder_labels).map(|label| series.label(label));
    fingerprints.of_words([&*id].into_iter().chain(values)).max(NO_READING + 1)
}

/// How far a fold has counted one reading of a card, from whichever copy.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Reading {
    pub counted_until: Timestamp,
    /// For a gauge, the time of the newest value of any copy. Older values do not count past it.
    pub newest: Option<Timestamp>,
    /// For a counter, the value at `counted_until` of the copy that was counted.
    value: f64,
    /// For a counter, the increase since `counted_until` that another copy has shown.
    uncounted: f64,
}

impl Reading {
    /// The part of a copy's `increase` between two samples that is to be counted.
    ///
    /// One copy is followed for as long as it goes on. Another takes over once it has two samples
    /// that the first has not passed, and then adds what came between the two copies' samples.
    pub(super) fn increase(&mut self, from: LastSample, to: LastSample, increase: f64) -> f64 {
        if to.time <= self.counted_until {
            return 0.0;
        }
        if from.time < self.counted_until {
            // Two senders mostly read the same counter. If not, the increase is taken to be even.
            let difference = to.value - self.value;
            let share =
                to.time.since(self.counted_until).div_duration_f64(to.time.since(from.time));
            let is_same_counter = (0.0..=increase).contains(&difference);
            self.uncounted = if is_same_counter { difference } else { increase * share };
            return 0.0;
        }
        let between = if from.time > self.counted_until { self.uncounted } else { 0.0 };
        *self = Self { counted_until: to.time, value: to.value, ..Self::default() };
        increase + between
    }
}
