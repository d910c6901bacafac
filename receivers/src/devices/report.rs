//! What one probe found in one round, in the catalogue's units.

use std::borrow::Cow;
use std::sync::Arc;

use gpupipe_gpu::catalogue::{Field, Row};
use gpupipe_model::Metric;

use super::{Part, Process};

/// Labels beyond the device's own.
pub(crate) type Tags = Vec<(Cow<'static, str>, String)>;

/// What a GPU says about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    pub index: u32,
    /// Empty for a GPU that was lost before its first reading.
    pub uuid: String,
    pub model: String,
    /// Of its device file, by which GKE names it.
    pub minor: Option<u32>,
    /// The labels of its `gpu_info`.
    pub details: Tags,
}

impl Identity {
    pub(crate) fn detail(&self, label: &str) -> Option<&str> {
        self.details.iter().find(|(key, _)| key == label).map(|(_, value)| value.as_str())
    }
}

/// A MIG instance. Ids are reused, so the profile is part of its identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Instance {
    pub id: u32,
    pub profile: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Figure {
    Known(Field),
    /// One that the catalogue lacks.
    Other(Arc<Metric>),
}

/// Names a series of a card.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub figure: Figure,
    pub instance: Option<Instance>,
    pub tags: Tags,
}

impl Key {
    pub(crate) fn of(figure: Figure, instance: Option<&Instance>) -> Self {
        Self { figure, instance: instance.cloned(), tags: Vec::new() }
    }

    pub(crate) fn on(field: Field, instance: Option<&Instance>) -> Self {
        Self::of(Figure::Known(field), instance)
    }

    pub(crate) fn tagged(mut self, key: &'static str, value: impl ToString) -> Self {
        self.tags.push((key.into(), value.to_string()));
        self
    }

    pub(crate) fn is(&self, field: Field) -> bool {
        self.figure == Figure::Known(field)
    }

    pub(crate) fn row(&self) -> Option<&'static Row> {
        match self.figure {
            Figure::Known(field) => Some(field.row()),
            Figure::Other(_) => None,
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
    /// It is the sample of the last round, and still recent: no new point, and no marker.
    pub repeated: bool,
}

/// Why there is no reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Missing {
    /// This GPU or driver doesn't have it.
    Unsupported,
    Denied,
    Failed,
    /// The GPU has fallen off the bus, or needs a reset.
    Lost,
    Stale,
    OutOfRange,
    OverLimit,
}

impl Missing {
    pub(crate) const ALL: [(Self, &str); 7] = [
        (Self::Unsupported, "unsupported"),
        (Self::Denied, "no_permission"),
        (Self::Failed, "failed"),
        (Self::Lost, "lost"),
        (Self::Stale, "stale"),
        (Self::OutOfRange, "out_of_range"),
        (Self::OverLimit, "over_limit"),
    ];
}

/// The sum over links or blocks. One that has no such counter is left out, but one that fails makes
/// the sum fail, since a lower total would look like a reset.
pub(crate) fn sum_of_parts(
    parts: impl Iterator<Item = Result<f64, Missing>>,
) -> Result<f64, Missing> {
    let present = parts.filter(|part| *part != Err(Missing::Unsupported));
    present.reduce(|a, b| Ok(a? + b?)).unwrap_or(Err(Missing::Unsupported))
}

/// The state of a GPU's profiling counters. Where two sources differ, the least is reported.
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
    /// Why they are not read.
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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum State {
    Up,
    /// With the cause.
    Down(String),
    /// The source cannot tell, which says nothing about the GPU.
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub identity: Option<Arc<Identity>>,
    pub state: State,
    /// The driver itself calls it lost or in need of a reset, which no other source overrules.
    pub condemned: bool,
    pub instances: Vec<Instance>,
    /// `None` if it could not be told how the card is partitioned.
    pub parts: Option<Vec<Part>>,
    /// `None` unless they were asked for, and all could be listed.
    pub processes: Option<Vec<Process>>,
    pub readings: Vec<Reading>,
    pub profiling: Option<Profiling>,
    /// Whether the probe would notice an XID.
    pub sees_xids: bool,
    /// By [`Missing`].
    pub missing: [u64; Missing::ALL.len()],
}

impl Report {
    pub(crate) fn of(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    /// Adds a reading, or counts why there is none. Returns the reading.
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
        let value = checked.map_err(|why| self.miss(why, 1)).ok()?;
        self.readings.push(Reading { key, value, repeated: false });
        self.readings.last_mut()
    }

    pub(crate) fn miss(&mut self, why: Missing, count: u64) {
        self.missing[why as usize] += count;
    }

    pub(crate) fn missed(&self, why: Missing) -> bool {
        self.missing[why as usize] > 0
    }

    /// The card's own reading of `field`.
    pub(crate) fn value(&self, field: Field) -> Option<f64> {
        let key = Key::from(field);
        self.readings.iter().find(|reading| reading.key == key).map(|reading| reading.value)
    }
}
