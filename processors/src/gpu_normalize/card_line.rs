//! What a card remembers about each of its lines, and the samples that the lines give.

use gpupipe_gpu::catalogue::Scale;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::mapping::{Mapping, Secondary, Unit};
use super::xids::XidSource;
use crate::stored::is_default;

/// One line of a card, with the positions in the card of what the line belongs to.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct CardLine {
    /// The input series.
    pub series: SeriesId,
    pub output: u16,
    /// The output that the line feeds as its [`Secondary`] says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub second_output: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partition: Option<u8>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub holder: Option<u16>,
    #[serde(skip)]
    pub conversion: Conversion,
    /// Whether the line has details that the card's `gpu_info` must take at the line's next value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_new_details: bool,
    /// Whether the line's last point was a stale marker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_ended: bool,
    /// The newest timestamp of the line's points. 0 before the first.
    pub last_time: Timestamp,
}

impl CardLine {
    /// The positions of the one or two outputs that the line feeds.
    pub(super) fn outputs(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        [Some(self.output), self.second_output].into_iter().flatten().map(usize::from)
    }
}

/// The part of a line's [`Mapping`] that is needed for each point.
#[derive(Clone, Copy)]
pub(super) struct Conversion {
    pub unit: Unit,
    pub preference: u8,
    pub secondary: Option<Secondary>,
    pub xid_source: Option<XidSource>,
}

impl Conversion {
    pub(super) fn of(mapping: &Mapping) -> Self {
        let Mapping { unit, preference, secondary, xid_source, .. } = *mapping;
        Self { unit, preference, secondary, xid_source }
    }
}

impl Default for Conversion {
    fn default() -> Self {
        Self { unit: Unit::Scaled(Scale::Base), preference: 0, secondary: None, xid_source: None }
    }
}

/// A point of a line, before it is converted.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Sample {
    pub series: SeriesId,
    pub time: Timestamp,
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Timestamp,
    /// `None` for a stale marker.
    pub value: Option<f64>,
}

impl Sample {
    #[inline]
    pub(super) fn of(point: Point<'_>) -> Self {
        Self { series: point.series, time: point.time, start: point.start, value: point.number() }
    }

    pub(super) fn point(self) -> Point<'static> {
        let point = match self.value {
            Some(value) => Point::sample(self.series, self.time, value),
            None => Point::stale(self.series, self.time),
        };
        Point { start: self.start, ..point }
    }
}
