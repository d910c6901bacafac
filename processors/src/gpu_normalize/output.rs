//! Chooses one point for each timestamp of an output series. Many lines can feed the series: an
//! exporter repeats a reading for each holder and MIG instance, and a new holder makes a new line.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};

use super::holder::usage_index;

/// One line's converted point, which may become the point of the line's [`Output`].
#[derive(Clone, Copy)]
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

/// What happened to a [`Candidate`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// The candidate was emitted at once.
    Forwarded,
    /// The candidate waits for the rest of its card's scrape.
    Deferred,
    /// The candidate was dropped, because another line gives the output's point for that time.
    Repeated,
}

/// The first and last timestamps of an unbroken run of values.
#[derive(Clone, Copy)]
struct Run {
    first: Timestamp,
    last: Timestamp,
}

/// One portable series of a card, such as its `gpu_power_watts`.
pub(super) struct Output {
    pub series: SeriesId,
    /// The catalogue's field. `None` for a metric that the catalogue lacks.
    pub field: Option<Field>,
    /// Whether the series describes a MIG instance or a partition, and not the whole card.
    pub is_of_instance: bool,
    /// Whether values wait for the scrape to close, because other lines can change the result. If
    /// not, the first value is emitted at once. A stale marker always waits, since a new holder's
    /// line may follow it.
    waits_for_scrape: bool,
    /// The best candidate that has not been emitted yet.
    pub pending: Option<Candidate>,
    last_emitted: Option<Candidate>,
    /// The newest timestamp at which a line gave this output a value.
    pub last_value_time: Timestamp,
    /// The newest timestamp at which this output had a line, even a line without a value.
    pub last_line_time: Timestamp,
    /// The period in which lines without a holder's labels have given values without a break.
    device_run: Option<Run>,
    /// The period in which lines with a holder's labels have given values without a break.
    holder_run: Option<Run>,
    /// Whether the holders' lines give each holder's usage, and not copies of the device's value.
    /// That is so when the device has a separate line at the same time.
    has_usage_lines: bool,
    /// The number of values in the pending candidate, for an output that is a mean.
    values_in_mean: u16,
}

impl Output {
    /// Creates an output with no points. `has_competing_metrics` says that the exporter may give
    /// the field under several metric names, of which the preferred name must win.
    pub(super) fn new(
        series: SeriesId,
        field: Option<Field>,
        is_of_instance: bool,
        has_competing_metrics: bool,
    ) -> Self {
        let waits_for_scrape = field.is_some_and(|field| {
            let row = field.row();
            has_competing_metrics
                || row.scope == Scope::Device
                || row.is_profiling()
                || field == Field::KernelActive
        });
        Self {
            series,
            field,
            is_of_instance,
            waits_for_scrape,
            pending: None,
            last_emitted: None,
            last_value_time: Timestamp(0),
            last_line_time: Timestamp(0),
            device_run: None,
            holder_run: None,
            has_usage_lines: false,
            values_in_mean: 0,
        }
    }

    /// The output's newest value. `None` if the series has ended or gone stale by `time`.
    pub(super) fn value(&self, time: Timestamp) -> Option<f64> {
        let newest = self.pending.or(self.last_emitted)?;
        newest.value.filter(|_| time.since(newest.time) <= LOOKBACK)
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
        self.last_line_time = self.last_line_time.max(candidate.time);
        if candidate.value.is_some() {
            self.last_value_time = self.last_value_time.max(candidate.time);
        }
        if usage_index(self.field).is_some() {
            self.detect_usage_lines(candidate);
            if candidate.has_holder && self.has_usage_lines_at(candidate.time) {
                return Outcome::Repeated;
            }
        }
        if self.last_emitted.is_some_and(|last| last.time >= candidate.time)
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
        self.last_line_time = self.last_line_time.max(candidate.time);
        let is_late = self.last_emitted.is_some_and(|last| last.time >= candidate.time)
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
        if self.last_emitted.take().is_some_and(|last| last.value.is_some()) {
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
        if let Some(value) = candidate.value {
            let value = self.without_false_reset(value, candidate.line);
            candidate.value = Some(value);
            let point = Point::sample(self.series, candidate.time, value);
            out.push(Point { start: candidate.start, ..point });
        } else if self.last_emitted.is_some_and(|last| last.value.is_some()) {
            out.push(Point::stale(self.series, candidate.time));
        } else {
            return;
        }
        self.last_emitted = Some(candidate);
    }

    /// Keeps a counter at its last value when another line gives a slightly lower value. An exporter
    /// reads the copies of a counter at different moments, and a backend takes any fall for a reset.
    fn without_false_reset(&self, value: f64, line: SeriesId) -> f64 {
        if let Some(last) = self.last_emitted
            && let Some(last_value) = last.value
            && last.line != line
            && (last_value / 2.0..last_value).contains(&value)
            && self.field.is_some_and(|field| field.row().is_counter())
        {
            return last_value;
        }
        value
    }
}
