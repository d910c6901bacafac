//! One input series of a device: what it measures, and how far it has come.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Timestamp;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::{SeriesId, SeriesView};
use serde::{Deserialize, Serialize};

use crate::sample_time::next_interval;
use crate::sources::SourceId;
use crate::stored::is_default;

/// The activity ratios that verdicts depend on.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Ratio {
    Kernel,
    Engine,
    Sm,
    Tensor,
    Dram,
}

/// What a series measures about its device.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Signal {
    Activity(Ratio),
    ThrottleReasons,
    ThermalSeconds,
    PowerSeconds,
    CorrectableErrors,
    RemapFailed,
    CriticalXids,
    /// `gpu_profiling_up`, which is 0 while the profiling counters are silent.
    Silence,
    /// An allocation. `id` is a hash of the holder's pod or job.
    Holder {
        id: u32,
        is_shared: bool,
    },
}

impl Signal {
    /// What a series tells about its device. `None` if no verdict depends on it.
    pub(super) fn of(series: SeriesView<'_>) -> Option<(Field, Self)> {
        let field = Field::of_series(&series.metric.name, |key| series.label(key))?;
        let signal = match field {
            // A MIG instance's kernel activity is ignored, because it reads 0 whatever runs.
            Field::KernelActive if is_mig_instance(series) => return None,
            Field::KernelActive => Self::Activity(Ratio::Kernel),
            Field::EngineActive => Self::Activity(Ratio::Engine),
            Field::SmActive => Self::Activity(Ratio::Sm),
            Field::TensorActive => Self::Activity(Ratio::Tensor),
            Field::DramActive => Self::Activity(Ratio::Dram),
            Field::ThrottleReasons => Self::ThrottleReasons,
            Field::ThrottleThermal => Self::ThermalSeconds,
            Field::ThrottlePower => Self::PowerSeconds,
            Field::EccCorrectable => Self::CorrectableErrors,
            Field::RemapFailed => Self::RemapFailed,
            Field::XidErrors if series.label("severity") == "critical" => Self::CriticalXids,
            Field::ProfilingUp if series.label("reason") == "silent" => Self::Silence,
            Field::Allocation => Self::of_allocation(series)?,
            _ => return None,
        };
        Some((field, signal))
    }

    /// The signal of an allocation. `None` if it names no holder.
    fn of_allocation(series: SeriesView<'_>) -> Option<Self> {
        let names = ["namespace", "pod", "hpc_job"].map(|key| series.label(key));
        if names.iter().all(|name| name.is_empty()) {
            return None;
        }
        let shared = [Sharing::TimeSliced, Sharing::Mps].map(Sharing::label_value);
        let is_shared = shared.contains(&series.label(SHARING_LABEL));
        Some(Self::Holder { id: Fingerprints(1, 2).of_words(names) as u32, is_shared })
    }

    pub(super) fn is_holder(self) -> bool {
        matches!(self, Self::Holder { .. })
    }
}

/// Whether a series is about a MIG instance. As in accounting, a partition with no profile is taken
/// to be a MIG instance.
fn is_mig_instance(series: SeriesView<'_>) -> bool {
    let is_partition = !series.first_label(&["gpu_instance", "mig_profile"]).is_empty();
    is_partition && partition::is_mig(series.label("mig_profile"))
}

/// What one point of a series says.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum Reading {
    Value(f64),
    Stale,
    /// A value out of range. Its series is not waited for until it has a usable one.
    Unusable,
}

/// One input series of a device.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Input {
    pub series: SeriesId,
    /// A series that has only the device's labels, as the input gives them. The device's verdict
    /// series are made from it, and it never has points. `None` for an allocation.
    pub anchor: Option<SeriesId>,
    pub source: SourceId,
    pub field: Field,
    pub signal: Signal,
    /// The time of the newest value that has been read; 0 before the first.
    pub time: Timestamp,
    #[serde(default, skip_serializing_if = "is_default")]
    pub value: f64,
    /// The usual time between samples in milliseconds; 0 while that is unknown.
    interval_millis: u32,
    /// Whether a stale marker or an unusable value has followed the newest value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_ended: bool,
    /// Whether this is an allocation that has begun since the device was last judged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_begun: bool,
}

impl Input {
    pub(super) fn new(
        series: SeriesId,
        anchor: Option<SeriesId>,
        source: SourceId,
        field: Field,
        signal: Signal,
    ) -> Self {
        Self {
            series,
            anchor,
            source,
            field,
            signal,
            time: Timestamp(0),
            value: 0.0,
            interval_millis: 0,
            has_ended: false,
            has_begun: false,
        }
    }

    /// Takes a value as the series' newest.
    #[inline]
    pub(super) fn record(&mut self, time: Timestamp, value: f64) {
        if self.time > Timestamp(0) {
            let interval = next_interval(self.interval(), time.since(self.time));
            self.interval_millis = u32::try_from(interval.as_millis()).unwrap_or(u32::MAX);
        }
        self.time = time;
        self.value = value;
        self.has_ended = false;
    }

    pub(super) fn interval(&self) -> Option<Duration> {
        (self.interval_millis > 0).then(|| Duration::from_millis(self.interval_millis.into()))
    }

    /// Whether the series has had a value, and has not ended since.
    pub(super) fn is_open(&self) -> bool {
        self.time > Timestamp(0) && !self.has_ended
    }
}
