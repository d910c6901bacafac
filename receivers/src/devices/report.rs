//! The result of reading one GPU once, in the catalogue's units.

use std::sync::Arc;

use gpupipe_gpu::catalogue::{Field, Row};
use gpupipe_model::Metric;

use super::identity::{Identity, Tags};
use super::layout::{Instance, Part, Process};

/// The metric that a reading belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MetricRef {
    Known(Field),
    /// A metric that is not in the catalogue, from a DCGM counters file.
    Other(Arc<Metric>),
}

/// Identifies one series among the series of a card.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub metric: MetricRef,
    pub instance: Option<Instance>,
    pub tags: Tags,
}

impl Key {
    pub(crate) fn of(metric: MetricRef, instance: Option<&Instance>) -> Self {
        Self { metric, instance: instance.cloned(), tags: Vec::new() }
    }

    pub(crate) fn on(field: Field, instance: Option<&Instance>) -> Self {
        Self::of(MetricRef::Known(field), instance)
    }

    pub(crate) fn tagged(mut self, key: &'static str, value: impl ToString) -> Self {
        self.tags.push((key.into(), value.to_string()));
        self
    }

    pub(crate) fn is(&self, field: Field) -> bool {
        self.metric == MetricRef::Known(field)
    }

    fn metric_name(&self) -> &str {
        match &self.metric {
            MetricRef::Known(field) => field.row().name,
            MetricRef::Other(metric) => &metric.name,
        }
    }

    pub(crate) fn row(&self) -> Option<&'static Row> {
        match self.metric {
            MetricRef::Known(field) => Some(field.row()),
            MetricRef::Other(_) => None,
        }
    }
}

impl From<Field> for Key {
    fn from(field: Field) -> Self {
        Self::on(field, None)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Reading {
    pub key: Key,
    pub value: f64,
    /// Whether the driver gave the same, still recent sample as at the last reading. The series
    /// then gets neither a new point nor a stale marker.
    pub repeated: bool,
}

/// The reason why a field has no value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Missing {
    /// The GPU or the driver does not have the field.
    Unsupported,
    NoPermission,
    Failed,
    /// The GPU has fallen off the bus, or needs a reset.
    Lost,
    Stale,
    OutOfRange,
    OverLimit,
}

impl Missing {
    pub(crate) const ALL: [Self; 7] = [
        Self::Unsupported,
        Self::NoPermission,
        Self::Failed,
        Self::Lost,
        Self::Stale,
        Self::OutOfRange,
        Self::OverLimit,
    ];

    /// The `reason` label of `gpupipe_readings_missing_total`.
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Unsupported => "unsupported",
            Self::NoPermission => "no_permission",
            Self::Failed => "failed",
            Self::Lost => "lost",
            Self::Stale => "stale",
            Self::OutOfRange => "out_of_range",
            Self::OverLimit => "over_limit",
        }
    }
}

/// Adds up the counters of a GPU's links or memory blocks. An unsupported counter is left out. A
/// counter that fails makes the sum fail, since a lower total would look like a reset.
pub(crate) fn sum_counters(
    counters: impl Iterator<Item = Result<f64, Missing>>,
) -> Result<f64, Missing> {
    let present = counters.filter(|counter| *counter != Err(Missing::Unsupported));
    present.reduce(|a, b| Ok(a? + b?)).unwrap_or(Err(Missing::Unsupported))
}

/// The state of a GPU's profiling counters. If two receivers differ, the state that is listed first
/// here is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Profiling {
    Up,
    Paused,
    InUse,
    Silent,
    NoPermission,
    NoData,
    Failed,
    Unsupported,
}

impl Profiling {
    /// The `reason` label of `gpu_profiling_up`, or `None` if the counters work.
    pub(crate) fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Up => return None,
            Self::Paused => "paused",
            Self::InUse => "in_use",
            Self::Silent => "silent",
            Self::NoPermission => "no_permission",
            Self::NoData => "no_data",
            Self::Failed => "failed",
            Self::Unsupported => "unsupported",
        })
    }
}

/// Whether a GPU works, as one receiver sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum State {
    Up,
    /// The GPU does not answer, for the reason given.
    Down(String),
    /// The receiver cannot tell, so the GPU may be working or not.
    #[default]
    Unknown,
}

/// Everything that a probe found in one reading of a GPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub identity: Option<Arc<Identity>>,
    pub state: State,
    /// Whether the driver says that the GPU is lost or needs a reset. The GPU is then down, even if
    /// another receiver can still read it.
    pub is_lost: bool,
    pub instances: Vec<Instance>,
    /// The card's partitions, or `None` if they could not be listed.
    pub parts: Option<Vec<Part>>,
    /// The card's processes. `None` unless processes were asked for and all could be listed.
    pub processes: Option<Vec<Process>>,
    pub readings: Vec<Reading>,
    pub profiling: Option<Profiling>,
    /// Whether the probe would notice an XID.
    pub sees_xids: bool,
    /// The number of fields that had no value, indexed by [`Missing`].
    pub missing: [u64; Missing::ALL.len()],
    /// The fields that had no value, with the reasons. Filled only when debug logging is on.
    pub missing_fields: Vec<(Key, Missing)>,
}

impl Report {
    pub(crate) fn of(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    /// Adds a reading and returns it. If the value is missing or out of range, counts the reason.
    pub(crate) fn add(
        &mut self,
        key: impl Into<Key>,
        reading: Result<f64, Missing>,
    ) -> Option<&mut Reading> {
        let key = key.into();
        let checked = reading.and_then(|value| match key.row() {
            Some(row) => row.accept(value).ok_or(Missing::OutOfRange),
            None if value.is_finite() => Ok(value),
            None => Err(Missing::OutOfRange),
        });
        let value = match checked {
            Ok(value) => value,
            Err(why) => {
                self.miss(why, 1);
                if tracing::enabled!(tracing::Level::DEBUG) {
                    self.missing_fields.push((key, why));
                }
                return None;
            }
        };
        self.readings.push(Reading { key, value, repeated: false });
        self.readings.last_mut()
    }

    pub(crate) fn miss(&mut self, why: Missing, count: u64) {
        self.missing[why as usize] += count;
    }

    pub(crate) fn missed(&self, why: Missing) -> bool {
        self.missing[why as usize] > 0
    }

    /// Lists the missing fields by reason for the debug log, as in `failed 1 [gpu_power_watts]`.
    pub(super) fn describe_missing(&self) -> String {
        let mut groups = Vec::new();
        for why in Missing::ALL.into_iter().filter(|&why| self.missed(why)) {
            let fields = self.missing_fields.iter().filter(|(_, reason)| *reason == why);
            let mut names: Vec<_> = fields.map(|(key, _)| key.metric_name()).collect();
            names.sort_unstable();
            names.dedup();
            let count = self.missing[why as usize];
            groups.push(format!("{} {count} [{}]", why.reason(), names.join(" ")));
        }
        groups.join(", ")
    }

    /// The value of `field` for the whole card, as opposed to a MIG instance.
    pub(crate) fn value(&self, field: Field) -> Option<f64> {
        let key = Key::from(field);
        self.readings.iter().find(|reading| reading.key == key).map(|reading| reading.value)
    }
}
