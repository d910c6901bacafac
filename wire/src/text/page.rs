//! Reads a page's lines into a batch, and interns its series.

use std::borrow::Cow;
use std::convert::Infallible;

use gpupipe_model::store::{MetricId, SeriesId, SeriesKey, Store};
use gpupipe_model::{
    Attribute, Batch, Exemplar, FamilyType, Kind, Metric, Number, Origin, Point, Timestamp,
};

use super::skipped::SkippedLines;
use super::{BYTE_ORDER_MARK, TargetLabels, from_hex, line};
use crate::limits::Cost;
use crate::raw_key::RawKeyKind;
use crate::rejections::MALFORMED;
use crate::{DecodeError, Rejections};

/// The format of a page. To this lenient reader, the formats differ mainly in the unit of a
/// timestamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// The Prometheus text format, with timestamps in milliseconds.
    Text,
    /// OpenMetrics, with timestamps in seconds.
    OpenMetrics,
    /// An excerpt of a page that may be in either format. A timestamp from 1e9 to 1e10 is read as
    /// seconds, since only that puts it near the present. Any other is read as milliseconds.
    Either,
}

impl Format {
    /// Detects the format from the content type. If that names neither format, a page that ends in
    /// `# EOF` is OpenMetrics.
    pub fn of(content_type: &str, body: &[u8]) -> Self {
        let is_openmetrics = content_type.starts_with("application/openmetrics-text")
            || !content_type.contains("version=0.0.4") && ends_with_eof(body);
        if is_openmetrics { Self::OpenMetrics } else { Self::Text }
    }

    /// Parses a timestamp. Returns `Ok(None)` if it is well-formed but out of range.
    fn time(self, text: &str) -> Result<Option<Timestamp>, &'static str> {
        let millis = match self {
            Self::Either if !text.parse().is_ok_and(|time: f64| (1e9..1e10).contains(&time)) => {
                text.parse().ok()
            }
            Self::Text => text.parse().ok(),
            Self::OpenMetrics | Self::Either => {
                let seconds = text.parse().ok().filter(|seconds: &f64| seconds.is_finite());
                seconds.map(|seconds| (seconds * 1000.0).round() as i64)
            }
        };
        millis.map(Timestamp::from_millis).ok_or("the timestamp is not valid")
    }
}

fn ends_with_eof(body: &[u8]) -> bool {
    body.trim_ascii_end().ends_with(b"# EOF")
}

/// What a page's `# TYPE`, `# HELP` and `# UNIT` lines say about a family.
#[derive(Clone, Copy, Default)]
struct Family<'a> {
    kind: FamilyType,
    help: &'a str,
    unit: &'a str,
}

/// The unparsed series of a sample line.
struct Line<'a> {
    number: usize,
    name: Cow<'a, str>,
    labels: &'a str,
    name_inside: bool,
}

/// Why a line's labels were not interned.
enum LabelsError {
    /// The labels are new, and the store has no room for them.
    StoreFull,
    /// The labels are not valid, for this reason.
    Malformed(String),
}

/// A page whose samples are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Page<'a> {
    /// The line of each point in the batch.
    lines: Vec<Line<'a>>,
    families: ahash::HashMap<Cow<'a, str>, Family<'a>>,
    skipped: SkippedLines,
}

/// Reads a page into `batch`, which must be empty. Samples with no timestamp get `now`.
pub fn decode<'a>(
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
) -> Result<Page<'a>, DecodeError> {
    decode_for(&TargetLabels::default(), body, format, now, batch)
}

/// Like [`decode`], but counts `target`'s labels in each line's size, for the limit on a page.
pub fn decode_for<'a>(
    target: &TargetLabels,
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
) -> Result<Page<'a>, DecodeError> {
    let mut cost = Cost::of(batch);
    read_lines(Page::default(), body, format, now, batch, |line| {
        cost.add(line + target.key_prefix.len())
    })
}

/// Reads the lines of `body` into `page`. `admit` is given each line's length, and an error from it
/// refuses the page.
pub(super) fn read_lines<'a, E>(
    mut page: Page<'a>,
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
    mut admit: impl FnMut(usize) -> Result<(), E>,
) -> Result<Page<'a>, E> {
    let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let mut start = 0;
    for (number, end) in (1..).zip(memchr::memchr_iter(b'\n', body).chain([body.len()])) {
        let bytes = body[start..end].trim_ascii();
        start = end + 1;
        if bytes.is_empty() {
            continue;
        }
        admit(bytes.len())?;
        let outcome = match (bytes[0], str::from_utf8(bytes)) {
            (b'#', text) => {
                page.read_comment(text.map_or("", |text| &text[1..]));
                Ok(())
            }
            // Skip the last line of an OpenMetrics page that ends with neither a newline nor
            // `# EOF`. The page was cut short, so the value may have lost its last digits.
            _ if end == body.len() && format == Format::OpenMetrics => Err("the page is cut short"),
            (_, Ok(text)) => page.add(number, text, format, now, batch),
            (_, Err(_)) => Err("it is not UTF-8"),
        };
        if let Err(cause) = outcome {
            page.skipped.add(MALFORMED, number, cause);
        }
    }
    Ok(page)
}

fn read_exemplar(text: &str, default_time: Timestamp) -> Option<Exemplar> {
    let line::Exemplar { labels, value, time } = line::exemplar(text).ok()?;
    let time = match time {
        Some(time) => Format::OpenMetrics.time(time).ok()??,
        None => default_time,
    };
    let mut exemplar = Exemplar { time, value: Some(Number::Double(value)), ..Exemplar::default() };
    let mut attributes = Vec::new();
    for (key, value) in line::labels(labels).ok()? {
        let id = from_hex(&value).unwrap_or_default();
        match (&*key, id.len()) {
            ("trace_id", 16) => exemplar.trace_id = id.try_into().ok(),
            ("span_id", 8) => exemplar.span_id = id.try_into().ok(),
            _ => attributes.push(Attribute::text(key, value)),
        }
    }
    Some(Exemplar { attributes: attributes.into_iter().collect(), ..exemplar })
}

impl<'a> Page<'a> {
    pub(super) fn with(skipped: SkippedLines) -> Self {
        Self { skipped, ..Self::default() }
    }

    /// Records a `# TYPE`, `# HELP` or `# UNIT` line. Other comments are ignored.
    fn read_comment(&mut self, comment: &'a str) {
        let Some(line::Metadata { keyword, family, text }) = line::metadata(comment) else {
            return;
        };
        let family = self.families.entry(family).or_default();
        match keyword {
            "TYPE" => family.kind = FamilyType::parse(text).unwrap_or_default(),
            "HELP" => family.help = text,
            _ => family.unit = text,
        }
    }

    /// Reads a sample line into `batch`.
    fn add(
        &mut self,
        number: usize,
        text: &'a str,
        format: Format,
        now: Timestamp,
        batch: &mut Batch,
    ) -> Result<(), &'static str> {
        let line::Sample { name, labels, name_inside, value, time, exemplar } = line::sample(text)?;
        let Some(time) = time.map_or(Ok(Some(now)), |time| format.time(time))? else {
            self.skipped.add("bad_timestamp", number, "the timestamp is out of range");
            return Ok(());
        };
        // A malformed exemplar is dropped, and its sample is kept.
        let exemplar = exemplar.and_then(|text| read_exemplar(text, time));
        let point = Point::sample(SeriesId::PENDING, time, value);
        batch.push(Point { exemplars: exemplar.as_slice(), ..point });
        self.lines.push(Line { number, name, labels, name_inside });
        Ok(())
    }

    /// The metadata for the samples called `name`, whose family may be named without their suffix.
    fn family_of(&self, name: &str) -> Family<'a> {
        let member = |family: &str, suffix: &str| {
            self.families.get(family).filter(|family| family.kind.suffixes().contains(&suffix))
        };
        let by_suffix = || {
            let (family, suffix) = name.split_at(name.rfind('_')?);
            member(family, suffix)
        };
        member(name, "").or_else(by_suffix).copied().unwrap_or_default()
    }

    /// Interns a metric and applies the page's metadata to it. Also returns the kind of cache key
    /// for its labels.
    fn metric(&self, name: &str, store: &mut Store) -> (MetricId, RawKeyKind) {
        let Family { kind, help, unit } = self.family_of(name);
        let untyped = || Ok::<_, Infallible>(Metric::prometheus(name, FamilyType::Unknown));
        let Ok(id) = store.metrics.intern_bytes(RawKeyKind::Text.into(), name.as_bytes(), untyped);
        let known = &store.metrics[id];
        if kind != FamilyType::Unknown && known.kind != Kind::Prometheus(kind)
            || !help.is_empty() && known.description.is_empty()
        {
            let description = line::unescape(help).into();
            let unit = unit.into();
            store.describe(Metric { description, unit, ..Metric::prometheus(name, kind) });
        }
        let key_kind = match kind {
            FamilyType::Histogram => RawKeyKind::TextBucket,
            FamilyType::Summary => RawKeyKind::TextQuantile,
            _ => RawKeyKind::Text,
        };
        (id, key_kind)
    }

    /// Gives each point in `batch` its series id. Removes the points whose labels are not valid, or
    /// for which the store has no room.
    pub fn intern(self, target: &TargetLabels, batch: &mut Batch, store: &mut Store) -> Rejections {
        self.intern_lines(target, batch, store, |_| {}).rejections
    }

    /// Like [`intern`](Self::intern), and calls `kept` with the line number of each point that
    /// stays.
    pub(super) fn intern_lines(
        mut self,
        target: &TargetLabels,
        batch: &mut Batch,
        store: &mut Store,
        mut kept: impl FnMut(usize),
    ) -> SkippedLines {
        let mut skipped = std::mem::take(&mut self.skipped);
        let origin = store.origins.intern(Origin::default());
        let mut lines = self.lines.iter();
        let mut bytes = target.key_prefix.clone();
        let mut current = None;
        batch.retain_map(|_| {
            let Line { number, name, labels, name_inside } = lines.next()?;
            current.take_if(|(known, _)| *known != name);
            let (_, (metric, key_kind)) =
                *current.get_or_insert_with(|| (name, self.metric(name, store)));
            bytes.truncate(target.key_prefix.len());
            bytes.push(u8::from(*name_inside));
            bytes.extend_from_slice(labels.as_bytes());
            let is_overfull = store.is_overfull();
            let attrs = store.attrs.intern_bytes(key_kind.into(), &bytes, || {
                if is_overfull {
                    return Err(LabelsError::StoreFull);
                }
                target.apply(labels, *name_inside, key_kind).map_err(LabelsError::Malformed)
            });
            let attrs = match attrs {
                Ok(attrs) => attrs,
                Err(LabelsError::Malformed(cause)) => {
                    skipped.add(MALFORMED, *number, cause);
                    return None;
                }
                Err(LabelsError::StoreFull) => {
                    skipped.rejections.add_store_full(1);
                    return None;
                }
            };
            let series = store.admit(SeriesKey { metric, origin, attrs });
            match series {
                Some(_) => kept(*number),
                None => skipped.rejections.add_store_full(1),
            }
            series
        });
        skipped
    }
}
