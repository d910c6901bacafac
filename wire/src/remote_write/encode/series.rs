//! From one point to the series that carry it.

use std::cell::Cell;
use std::time::Duration;

use gpupipe_model::{
    ExponentialHistogram, FamilyType, Histogram, Kind, Metric, NAME_LABEL, Point, Stats, Timestamp,
    Value,
};

use super::exemplars::Exemplars;
use super::fragment::{Lent, put_label};
use super::out::{Head, Out};
use super::{Extras, native};
use crate::proto::Put;
use crate::remote_write::metadata::Metadata;
use crate::remote_write::{QUEUED_METADATA, QUEUED_START};
use crate::snappy::Position;
use crate::translate::{self, Family, LabelStyle, Options, Part, Unsupported};

/// How a metric's points are written.
pub(super) struct Name {
    text: String,
    /// The same as a label field.
    field: Vec<u8>,
    written_at: Cell<Position>,
    pub style: LabelStyle,
    pub is_delta: bool,
    is_native: bool,
    has_start: bool,
    has_exemplars: bool,
    /// The metadata, as a field of each series.
    inline: Vec<u8>,
    /// Or as a field of the request, and the round in which that last went out.
    apart: (Vec<u8>, Option<u32>),
}

impl Name {
    pub(super) fn new(
        metric: &Metric,
        options: Options,
        extras: Extras,
    ) -> Result<Self, Unsupported> {
        // Receivers of 1.0 need not know custom bounds, and classic lines say the same.
        let is_native = extras.native_histograms
            && (matches!(metric.kind, Kind::ExponentialHistogram(_))
                || metric.is_native() && extras.for_v2);
        let family = if is_native { translate::native_family } else { translate::family };
        let Family { name: text, kind, style } = family(metric, options)?;
        let (mut field, mut inline, mut apart) = (Vec::new(), Vec::new(), Vec::new());
        put_label(&mut field, NAME_LABEL, &[&text]);
        let unit = translate::unit_word(metric);
        let metadata = Metadata::new(kind, &metric.description, &unit);
        if extras.metadata && !metadata.is_empty() {
            if extras.for_v2 {
                inline.put_nested(QUEUED_METADATA, |out| metadata.put(out, b""));
            } else {
                apart.put_nested(3, |out| metadata.put(out, text.as_bytes()));
            }
        }
        Ok(Self {
            text,
            field,
            written_at: Cell::default(),
            style,
            is_delta: metric.kind.is_delta(),
            is_native,
            has_start: extras.for_v2 && kind != FamilyType::Gauge,
            has_exemplars: extras.exemplars,
            inline,
            apart: (apart, None),
        })
    }

    pub(super) fn size(&self) -> usize {
        2 * self.field.len() + self.inline.len() + self.apart.0.len()
    }

    /// Writes 1.0's metadata, unless it has gone out in this `round`.
    #[inline]
    pub(super) fn describe(&mut self, out: &mut impl Out, round: u32) {
        let (field, written) = &mut self.apart;
        if *written != Some(round) {
            *written = Some(round);
            out.put(field);
        }
    }

    #[inline(always)]
    fn head<'a>(&'a self, labels: Lent<'a>) -> Head<'a> {
        Head { labels, name: (&self.field, &self.written_at), bound: &[] }
    }

    #[inline]
    fn put_queued(&self, out: &mut Vec<u8>, point: &Point<'_>) {
        out.extend_from_slice(&self.inline);
        // A start that equals the time is unknown.
        if self.has_start && point.start.millis() < point.time.millis() {
            out.put_nonzero(QUEUED_START, point.start.millis());
        }
    }
}

/// Writes points. It keeps the memory for what varies between them.
#[derive(Default)]
pub(super) struct Writer {
    /// The name and bound labels of one part of a histogram or summary, and the bound as text.
    part: (Vec<u8>, Vec<u8>, String),
    /// A series' fields after its labels and its sample.
    more: Vec<u8>,
    exemplars: Exemplars,
    histograms: native::Writer,
}

impl Writer {
    /// On an error it has written nothing.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        out: &mut impl Out,
        point: &Point<'_>,
        name: &Name,
        labels: Lent<'_>,
    ) -> Result<(), Unsupported> {
        let is_bare = point.exemplars.is_empty() && !name.has_start && name.inline.is_empty();
        match point.number() {
            Some(value) if is_bare && !name.is_native => {
                out.put_series(name.head(labels), Some((point.time.millis(), value)), &[]);
                Ok(())
            }
            _ => self.put_any(out, point, name, labels),
        }
    }

    #[inline(never)]
    fn put_any(
        &mut self,
        out: &mut impl Out,
        point: &Point<'_>,
        name: &Name,
        labels: Lent<'_>,
    ) -> Result<(), Unsupported> {
        let has_exemplars = !point.exemplars.is_empty() && name.has_exemplars;
        if has_exemplars {
            self.exemplars.sort(point, name.is_native);
        }
        if name.is_native {
            return self.put_native(out, point, name, labels, has_exemplars);
        }
        let Self { part: (name_field, bound_field, text), more, exemplars, .. } = self;
        let has_queued = name.has_start || !name.inline.is_empty();
        translate::samples(point, name.style, |part, value| {
            more.clear();
            if has_exemplars {
                exemplars.put(more, point, part);
            }
            if has_queued {
                name.put_queued(more, point);
            }
            let sample = Some((point.time.millis(), value));
            if part == Part::Whole {
                return out.put_series(name.head(labels), sample, more);
            }
            name_field.clear();
            put_label(name_field, NAME_LABEL, &[&name.text, part.suffix()]);
            bound_field.clear();
            if let Some(label) = part.bound(text) {
                put_label(bound_field, label, &[text]);
            }
            let head = Head { labels, name: (name_field, &Cell::default()), bound: bound_field };
            out.put_series(head, sample, more);
        });
        Ok(())
    }

    fn put_native(
        &mut self,
        out: &mut impl Out,
        point: &Point<'_>,
        name: &Name,
        labels: Lent<'_>,
        has_exemplars: bool,
    ) -> Result<(), Unsupported> {
        let Self { more, exemplars, histograms, .. } = self;
        more.clear();
        if has_exemplars {
            exemplars.put(more, point, Part::Whole);
        }
        more.put_nested(4, |out| histograms.put(out, point, name.style != LabelStyle::Verbatim))?;
        name.put_queued(more, point);
        out.put_series(name.head(labels), None, more);
        Ok(())
    }

    /// Writes the 0 from which `total` began again, after `last`. Without it Prometheus would miss
    /// the reset whenever the new total is no less than the old.
    #[cold]
    pub(super) fn put_zero(
        &mut self,
        out: &mut impl Out,
        (total, last): (&Point<'_>, Timestamp),
        name: &Name,
        labels: Lent<'_>,
    ) -> Result<(), Unsupported> {
        let tick = Duration::from_millis(1);
        let time = total.start.max(last + tick).min(total.time - tick);
        let empty = |stats: Stats| Stats { sum: stats.sum.map(|_| 0.0), ..Stats::default() };
        let zero = Point::sample(total.series, time, 0.0);
        let counts;
        let value = match total.value {
            Value::Histogram(own) => {
                counts = vec![0; own.counts.len()];
                let stats = empty(own.stats);
                Value::Histogram(Histogram { stats, counts: &counts, ..own })
            }
            Value::Exponential(ExponentialHistogram { stats, scale, zero_threshold, .. }) => {
                let stats = empty(stats);
                Value::Exponential(ExponentialHistogram {
                    stats,
                    scale,
                    zero_threshold,
                    ..Default::default()
                })
            }
            _ => zero.value,
        };
        self.put(out, &Point { value, ..zero }, name, labels)
    }
}
