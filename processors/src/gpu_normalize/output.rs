//! Chooses one point for each timestamp of an output series. Many lines can feed the series: an
//! exporter repeats a reading for each holder and MIG instance, and a new holder makes a new line.

use std::time::Duration;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::holder::usage_index;
use super::mapping::Vendor;
use crate::stored::is_default;

/// The fields whose values show whether a card's profiling is silent.
const ACTIVITY_FIELDS: [Field; 3] = [Field::KernelActive, Field::EngineActive, Field::SmActive];

/// One line's converted point, which may become the point of the line's [`Output`].
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Candidate {
    /// The input series that the point came from.
    pub line: SeriesId,
    pub time: Timestamp,
    pub start: Timestamp,
    /// The value in the base unit. `None` for a stale marker or a driver's placeholder.
    pub value: Option<f64>,
    pub preference: u8,
    /// Whether the line has a holder's labels.
    pub has_holder: bool,
}

impl Candidate {
    /// The key by which candidates compete: the greatest wins. A newer candidate wins first, then a
    /// value over a stale marker, then the preferred metric, then a line without a holder.
    fn rank(&self) -> impl Ord {
        (self.time, self.value.is_some(), self.preference, !self.has_holder)
    }
}

/// What happened to a line's point, or to the [`Candidate`] that was made of it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// The candidate was emitted at once.
    Forwarded,
    /// The candidate waits for the rest of its card's scrape.
    Deferred,
    /// The candidate was dropped, because another line gives the output's point for that time.
    Repeated,
    /// The line's value was a driver's placeholder, or was impossible.
    Blank,
    /// The point was dropped, because its timestamp is not believed.
    TooFarAhead,
}

/// The first and last timestamps of an unbroken run of values.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Run {
    first: Timestamp,
    last: Timestamp,
}

/// One portable series of a card, such as its `gpu_power_watts`.
#[derive(Deserialize, Serialize)]
pub(super) struct Output {
    pub series: SeriesId,
    /// The catalogue's field. `None` for a metric that the catalogue lacks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub field: Option<Field>,
    /// Whether the series describes a MIG instance or a partition, and not the whole card.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_of_instance: bool,
    /// Whether values wait for the scrape to close, because other lines can change the result. If
    /// not, the first value is emitted at once. A stale marker always waits, since a new holder's
    /// line may follow it.
    #[serde(skip)]
    waits_for_scrape: bool,
    /// The best candidate that has not been emitted yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Candidate>,
    /// The timestamp of the last point that was emitted.
    pub emitted_time: Timestamp,
    /// Whether the series has had no value since its last stale marker, or none at all.
    #[serde(default, skip_serializing_if = "is_default")]
    has_ended: bool,
    /// The last value that was emitted, if later results depend on it. Otherwise 0, which a snapshot
    /// leaves out.
    #[serde(default, skip_serializing_if = "is_default")]
    emitted_value: f64,
    /// The line that gave a counter's last value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub emitted_line: Option<SeriesId>,
    /// The newest timestamp at which a line gave this output a value.
    pub last_value_time: Timestamp,
    /// The period in which lines without a holder's labels have given values without a break.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    device_run: Option<Run>,
    /// The period in which lines with a holder's labels have given values without a break.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    holder_run: Option<Run>,
    /// Whether the holders' lines give each holder's usage, and not copies of the device's value.
    /// That is so when the device has a separate line at the same time.
    #[serde(default, skip_serializing_if = "is_default")]
    has_usage_lines: bool,
    /// The number of values in the pending candidate, for an output that is a mean.
    #[serde(default, skip_serializing_if = "is_default")]
    values_in_mean: u16,
}

impl Output {
    /// Creates an output with no points.
    pub(super) fn new(
        series: SeriesId,
        field: Option<Field>,
        is_of_instance: bool,
        vendor: Vendor,
    ) -> Self {
        Self {
            series,
            field,
            is_of_instance,
            waits_for_scrape: waits_for_scrape(field, vendor),
            pending: None,
            emitted_time: Timestamp(0),
            has_ended: true,
            emitted_value: 0.0,
            emitted_line: None,
            last_value_time: Timestamp(0),
            device_run: None,
            holder_run: None,
            has_usage_lines: false,
            values_in_mean: 0,
        }
    }

    /// Works out again what a snapshot leaves out.
    pub(super) fn restore(&mut self, vendor: Vendor) {
        self.waits_for_scrape = waits_for_scrape(self.field, vendor);
    }

    /// A copy with no points, for a late scrape. If the scrape `is_partial`, it may be unable to show
    /// that the holders' lines give their usage, so the copy is told.
    pub(super) fn for_late_scrape(&self, vendor: Vendor, is_partial: bool) -> Self {
        let mut copy = Self::new(self.series, self.field, self.is_of_instance, vendor);
        if is_partial && self.has_usage_lines {
            copy.has_usage_lines = true;
            copy.device_run = self.device_run;
        }
        copy
    }

    /// Moves all timestamps back, after a correction of the exporter's clock. Nothing may be pending.
    pub(super) fn rewind(&mut self, by: Duration) {
        self.emitted_time = self.emitted_time - by;
        self.last_value_time = self.last_value_time - by;
        for run in [&mut self.device_run, &mut self.holder_run].into_iter().flatten() {
            *run = Run { first: run.first - by, last: run.last - by };
        }
    }

    /// The timestamp of the newest point, whether it is pending or emitted.
    pub(super) fn newest_time(&self) -> Timestamp {
        self.pending.map_or(self.emitted_time, |pending| pending.time)
    }

    /// Whether the series has a value that has neither ended nor gone stale by `time`.
    pub(super) fn is_live(&self, time: Timestamp) -> bool {
        let has_value = self.pending.map_or(!self.has_ended, |pending| pending.value.is_some());
        has_value && time.since(self.newest_time()) <= LOOKBACK
    }

    /// The newest value of one of the [`ACTIVITY_FIELDS`], if the series is live at `time`.
    pub(super) fn activity(&self, time: Timestamp) -> Option<f64> {
        let value = self.pending.map_or(Some(self.emitted_value), |pending| pending.value);
        value.filter(|_| self.is_live(time))
    }

    pub(super) fn is_profiling(&self) -> bool {
        self.field.is_some_and(|field| field.row().is_profiling())
    }

    /// Whether the holders' lines at `time` give each holder's usage, and not the device's value.
    pub(super) fn has_usage_lines_at(&self, time: Timestamp) -> bool {
        self.has_usage_lines && self.device_run.is_some_and(|run| time.since(run.last) <= LOOKBACK)
    }

    /// Sets `has_usage_lines` when the device's line and a holder's line have values at one time.
    fn detect_usage_lines(&mut self, candidate: Candidate) {
        let time = candidate.time;
        let (run, other_run) = if candidate.has_holder {
            (&mut self.holder_run, self.device_run)
        } else {
            (&mut self.device_run, self.holder_run)
        };
        if candidate.value.is_none() {
            *run = None;
            if !candidate.has_holder {
                self.has_usage_lines = false;
            }
            return;
        }
        // A device's readings come from lines with a holder's labels or from lines without. Some
        // senders give no stale markers, so a run of values from one kind of line also ends if the
        // other kind has begun since the run's last value.
        let is_interrupted = |run: &Run| {
            other_run.is_some_and(|other| run.last < other.first && other.first <= time)
        };
        match run {
            Some(run) if !is_interrupted(run) => run.last = run.last.max(time),
            _ => *run = Some(Run { first: time, last: time }),
        }
        self.has_usage_lines |=
            other_run.is_some_and(|other| (other.first..=other.last).contains(&time));
    }

    /// Takes a candidate for this output's point. An older pending point must have been emitted.
    pub(super) fn add_candidate(&mut self, candidate: Candidate, out: &mut Batch) -> Outcome {
        if candidate.value.is_some() {
            self.last_value_time = self.last_value_time.max(candidate.time);
        }
        if usage_index(self.field).is_some() {
            self.detect_usage_lines(candidate);
            if candidate.has_holder && self.has_usage_lines_at(candidate.time) {
                return Outcome::Repeated;
            }
        }
        if self.emitted_time >= candidate.time
            || self.pending.is_some_and(|pending| pending.rank() >= candidate.rank())
        {
            return Outcome::Repeated;
        }
        self.pending = Some(candidate);
        if self.waits_for_scrape || candidate.value.is_none() {
            return Outcome::Deferred;
        }
        let before = out.len();
        self.emit_pending(false, out);
        if out.len() > before { Outcome::Forwarded } else { Outcome::Repeated }
    }

    /// Adds a candidate's value to the pending mean. An older pending point must have been emitted.
    pub(super) fn add_to_mean(&mut self, mut candidate: Candidate) {
        let is_late = self.emitted_time >= candidate.time
            || self.pending.is_some_and(|pending| pending.time > candidate.time);
        if is_late {
            return;
        }
        let mean = self.pending.and_then(|pending| pending.value);
        if let Some(value) = candidate.value {
            self.last_value_time = candidate.time;
            self.values_in_mean =
                if mean.is_some() { self.values_in_mean.saturating_add(1) } else { 1 };
            let mean = mean.unwrap_or(value);
            candidate.value = Some(mean + (value - mean) / f64::from(self.values_in_mean));
        } else {
            candidate.value = mean;
        }
        self.pending = Some(candidate);
    }

    /// Ends the output series with a stale marker at `time`, even if its lines go on.
    pub(super) fn end(&mut self, time: Timestamp, out: &mut Batch) {
        self.emit_pending(false, out);
        if !std::mem::replace(&mut self.has_ended, true) {
            out.push(Point::stale(self.series, time));
        }
    }

    /// Emits the pending point. If `is_suppressed`, a stale marker takes the place of its value.
    pub(super) fn emit_pending(&mut self, is_suppressed: bool, out: &mut Batch) {
        let Some(mut candidate) = self.pending.take() else { return };
        if is_suppressed {
            candidate.value = None;
        } else if candidate.has_holder && self.has_usage_lines_at(candidate.time) {
            return;
        }
        if let Some(mut value) = candidate.value {
            if self.field.is_some_and(|field| field.row().is_counter()) {
                value = self.without_false_reset(value, candidate.line);
                self.emitted_value = value;
                self.emitted_line = Some(candidate.line);
            } else if self.field.is_some_and(|field| ACTIVITY_FIELDS.contains(&field)) {
                self.emitted_value = value;
            }
            let point = Point::sample(self.series, candidate.time, value);
            out.push(Point { start: candidate.start, ..point });
        } else if !self.has_ended {
            out.push(Point::stale(self.series, candidate.time));
        } else {
            return;
        }
        self.emitted_time = candidate.time;
        self.has_ended = candidate.value.is_none();
    }

    /// Keeps a counter at its last value when another line gives a slightly lower value. An exporter
    /// reads the copies of a counter at different moments, and a backend takes any fall for a reset.
    fn without_false_reset(&self, value: f64, line: SeriesId) -> f64 {
        let last = self.emitted_value;
        let is_copy = !self.has_ended && self.emitted_line != Some(line);
        if is_copy && (last / 2.0..last).contains(&value) { last } else { value }
    }
}

/// Whether a field's values must wait for the scrape to close. All of AMD's do, because its exporter
/// may give a field under several metric names, of which the preferred name must win.
fn waits_for_scrape(field: Option<Field>, vendor: Vendor) -> bool {
    field.is_some_and(|field| {
        let row = field.row();
        vendor == Vendor::Amd
            || row.scope == Scope::Device
            || row.is_profiling()
            || field == Field::KernelActive
    })
}
