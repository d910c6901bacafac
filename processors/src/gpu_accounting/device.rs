//! The last readings of a card or a partition, and how long they stay valid.

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::total::TimeRange;

/// The fields that accounting reads for a device. Saved state has positions in this list, so the
/// order must not change.
pub(super) const FIELDS: [Field; 8] = [
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::TensorActive,
    Field::Power,
    Field::Energy,
    Field::Up,
    Field::Info,
];

const FIELD_COUNT: usize = FIELDS.len();

/// The position of the energy counter in [`FIELDS`].
pub(super) const ENERGY: usize = 5;

/// The last sample of a series.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Reading {
    pub time: Timestamp,
    /// The sample's value. `None` once the series has ended.
    pub value: Option<f64>,
}

impl Reading {
    /// The time of the sample, or 0 if the sample has no value.
    pub(super) fn time_of_value(self) -> Timestamp {
        if self.value.is_some() { self.time } else { Timestamp(0) }
    }

    /// Whether this reading replaces `old`. At equal times, a value replaces a stale marker.
    #[inline]
    pub(super) fn is_newer_than(self, old: Self) -> bool {
        (self.time, self.value.is_some()) > (old.time, old.value.is_some())
    }
}

/// A whole card, or one of its partitions.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Device {
    /// The partition's id and profile. Empty for the whole card.
    pub instance: String,
    /// The device's share of the card.
    pub size: f64,
    /// Whether the device is a MIG instance. The whole card's activity cannot be used in place of a
    /// MIG instance's own.
    pub is_mig: bool,
    pub readings: [Reading; FIELD_COUNT],
}

impl Device {
    /// The device's last reading of `field`.
    #[inline]
    pub(super) fn reading(&self, field: Field) -> Reading {
        match FIELDS.iter().position(|&known| known == field) {
            Some(position) => self.readings[position],
            None => Reading::default(),
        }
    }
}

/// The time between two of a card's samples.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub start: Timestamp,
    pub end: Timestamp,
    pub settings: &'a Settings,
}

impl Span<'_> {
    /// The span's start and end.
    pub(super) fn range(self) -> TimeRange {
        TimeRange { start: self.start, end: self.end }
    }

    /// A reading's value during this span. `None` if the span ends over `max_gap` after the reading.
    #[inline]
    pub(super) fn value(self, reading: Reading) -> Option<f64> {
        reading.value.filter(|_| self.end.since(reading.time) <= self.settings.max_gap)
    }

    /// The value of one of a device's fields during this span.
    #[inline]
    pub(super) fn field(self, device: &Device, field: Field) -> Option<f64> {
        self.value(device.reading(field))
    }
}
