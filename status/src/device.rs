//! The latest readings, holders, verdicts and XIDs of one device: a whole card, or a partition.

use gpupipe_gpu::activity::{self, Activity, Thresholds};
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Labels;
use gpupipe_model::store::{SeriesId, SeriesView};
use serde::Serialize;

use crate::clock::Seconds;
use crate::memory::clip;

/// How long a series' last value is shown.
const MAX_AGE: Seconds = gpupipe_model::time::MAX_SCRAPE_GAP.as_secs() as Seconds;

/// The metrics of which a device keeps only the latest value.
pub(crate) const READING_FIELDS: [Field; 11] = [
    Field::Up,
    Field::Power,
    Field::Temperature,
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::SmOccupancy,
    Field::TensorActive,
    Field::DramActive,
    Field::MemoryUsed,
    Field::MemoryFree,
];

/// The metrics of which a device keeps each series, as an [`InfoSeries`].
pub(crate) const INFO_FIELDS: [Field; 3] = [Field::Allocation, Field::Verdict, Field::XidErrors];

/// A device's state as the page shows it, from its activity, its holders and its card's health.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// The device does real work.
    Working,
    /// Kernels run, and use almost none of the device.
    LooksBusy,
    /// The device is held, and does nothing.
    Idle,
    /// The device does nothing, and has no known holder.
    Free,
    /// The device has no activity reading, or does nothing and has an unknown owner.
    Unknown,
    /// The card's `gpu_up` is 0.
    Down,
}

/// The latest value of one metric. The default is so old that it counts as missing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reading {
    pub value: f32,
    pub last_seen: Seconds,
}

/// A series whose information is in its labels: an allocation, a verdict, or a count of XIDs.
pub(crate) struct InfoSeries {
    pub field: Field,
    pub series: SeriesId,
    pub labels: Labels,
    pub value: f64,
    pub last_seen: Seconds,
    /// Whether a stale marker has ended the series. Only a series that reports a fault is kept
    /// after its marker, so that the fault can still be shown if the whole card has fallen silent.
    pub has_ended: bool,
}

impl InfoSeries {
    /// The labels that the page keeps of a series of `field`. The value of a holder's `tenant_label`
    /// is kept under the key `tenant`.
    pub(crate) fn kept_labels(field: Field, series: SeriesView<'_>, tenant_label: &str) -> Labels {
        let keys: &[&str] = match field {
            Field::Allocation => {
                &["tenant", "namespace", "pod", "container", "hpc_job", SHARING_LABEL]
            }
            Field::Verdict => &["verdict", "kind", "action"],
            _ => &["xid", "severity"],
        };
        let value = |key| clip(series.label(if key == "tenant" { tenant_label } else { key }));
        Labels::from_pairs(keys.iter().map(|&key| (key, value(key))))
    }

    /// Whether the series has a recent value, and no stale marker has ended it.
    pub(crate) fn is_live(&self, now: Seconds) -> bool {
        !self.has_ended && now.saturating_sub(self.last_seen) < MAX_AGE
    }

    /// Whether the series is a count of XIDs or a verdict on the hardware's health.
    pub(crate) fn is_fault(&self) -> bool {
        self.field == Field::XidErrors || self.label("kind") == "health"
    }

    /// The value of a kept label. A missing label is empty.
    pub(crate) fn label(&self, key: &str) -> &str {
        self.labels.get(key).unwrap_or_default()
    }

    /// An estimate of the memory that the series takes in its device.
    pub(crate) fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.labels.heap_bytes()
    }
}

/// A whole card, or one of its partitions.
#[derive(Default)]
pub(crate) struct Device {
    /// A partition's id and profile. Both are empty for a whole card.
    pub instance: Box<str>,
    pub profile: Box<str>,
    /// The latest value of each of [`READING_FIELDS`], in that order.
    pub readings: [Reading; READING_FIELDS.len()],
    pub info: Vec<InfoSeries>,
}

impl Device {
    /// An estimate of the memory that the device takes in its card.
    pub(crate) fn bytes(&self) -> usize {
        let info_bytes: usize = self.info.iter().map(InfoSeries::bytes).sum();
        2 * size_of::<Self>() + self.instance.len() + self.profile.len() + info_bytes
    }

    /// The device's latest value of `field`, if that value is recent.
    pub(crate) fn reading(&self, field: Field, now: Seconds) -> Option<f64> {
        let reading = self.readings[READING_FIELDS.iter().position(|&kept| kept == field)?];
        (now.saturating_sub(reading.last_seen) < MAX_AGE).then_some(reading.value.into())
    }

    /// Whether the device has any recent reading.
    pub(crate) fn has_readings(&self, now: Seconds) -> bool {
        READING_FIELDS.iter().any(|&field| self.reading(field, now).is_some())
    }

    /// The device's live series of `field`, which is one of [`INFO_FIELDS`].
    pub(crate) fn live(&self, field: Field, now: Seconds) -> impl Iterator<Item = &InfoSeries> {
        self.info.iter().filter(move |info| info.field == field && info.is_live(now))
    }

    /// Whether the device has a live allocation, even one whose owner is unknown.
    pub(crate) fn has_allocation(&self, now: Seconds) -> bool {
        self.live(Field::Allocation, now).next().is_some()
    }

    /// The device's live allocations that name a holder.
    pub(crate) fn holders(&self, now: Seconds) -> impl Iterator<Item = &InfoSeries> {
        self.live(Field::Allocation, now)
            .filter(|allocation| allocation.label(SHARING_LABEL) != Sharing::Unknown.label_value())
    }

    /// The device's latest activity ratios. As in `gpu_accounting`, a partition with no profile is
    /// taken for a MIG instance.
    pub(crate) fn activity(&self, now: Seconds) -> Activity {
        let is_mig = !self.instance.is_empty() && partition::is_mig(&self.profile);
        Activity::new(
            self.reading(Field::KernelActive, now),
            self.reading(Field::EngineActive, now),
            self.reading(Field::SmActive, now),
            is_mig,
        )
    }

    /// The state of a device whose card is not down.
    pub(crate) fn state(&self, thresholds: &Thresholds, now: Seconds) -> State {
        match self.activity(now).classify(thresholds) {
            Some(activity::State::Working) => State::Working,
            Some(activity::State::LooksBusy) => State::LooksBusy,
            Some(activity::State::Idle) if self.holders(now).next().is_some() => State::Idle,
            Some(activity::State::Idle) if !self.has_allocation(now) => State::Free,
            Some(activity::State::Idle) | None => State::Unknown,
        }
    }
}
