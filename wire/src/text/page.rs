//! A whole page: its lines into a batch, and its series into the store.

use std::borrow::Cow;
use std::convert::Infallible;

use gpupipe_model::store::{MetricId, SeriesId, SeriesKey, Store};
use gpupipe_model::{
    Attribute, Batch, Exemplar, FamilyType, Kind, Metric, Number, Origin, Point, Timestamp,
};

use super::saved::Faults;
use super::{BYTE_ORDER_MARK, TargetLabels, from_hex, line};
use crate::outcome::Cost;
use crate::{DecodeError, Rejections, Spelling};

/// The formats differ, for a lenient reader, only in the unit of a timestamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Milliseconds.
    Text,
    /// Seconds.
    OpenMetrics,
    /// An excerpt of either. A time is in seconds if only that puts it in this century.
    Either,
}

impl Format {
    /// By the content type, or if that names neither, by OpenMetrics' last line.
    pub fn of(content_type: &str, body: &[u8]) -> Self {
        let open = content_type.starts_with("application/openmetrics-text")
            || !content_type.contains("version=0.0.4") && is_finished(body);
        if open { Self::OpenMetrics } else { Self::Text }
    }

    /// `Ok(None)` for a time that is well-formed and out of range.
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

fn is_finished(body: &[u8]) -> bool {
    body.trim_ascii_end().ends_with(b"# EOF")
}

#[derive(Clone, Copy, Default)]
struct Family<'a> {
    kind: FamilyType,
    help: &'a str,
    unit: &'a str,
}

pub(super) struct Line<'a> {
    number: usize,
    name: Cow<'a, str>,
    pub labels: &'a str,
    pub name_inside: bool,
}

/// A page whose samples are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Page<'a> {
    /// One for each point in the batch.
    lines: Vec<Line<'a>>,
    families: ahash::HashMap<Cow<'a, str>, Family<'a>>,
    faults: Faults,
}

/// Reads a page into the empty `batch`. Samples with no timestamp get `now`.
pub fn decode<'a>(
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
) -> Result<Page<'a>, DecodeError> {
    decode_for(&TargetLabels::default(), body, format, now, batch)
}

/// The same, with `target`'s labels counted in each line's size.
pub fn decode_for<'a>(
    target: &TargetLabels,
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
) -> Result<Page<'a>, DecodeError> {
    let mut cost = Cost::of(batch);
    walk(Page::default(), body, format, now, batch, |line| cost.add(line + target.spelling.len()))
}

/// Reads lines into `page` for as long as `admit`, given each one's length, allows.
pub(super) fn walk<'a, E>(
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
                page.note(text.map_or("", |text| &text[1..]));
                Ok(())
            }
            // With neither a newline nor `# EOF`, the value may have lost its last digits.
            _ if end == body.len() && format == Format::OpenMetrics => Err("the page is cut short"),
            (_, Ok(text)) => page.add(number, text, format, now, batch),
            (_, Err(_)) => Err("it is not UTF-8"),
        };
        if let Err(cause) = outcome {
            page.faults.add("malformed", number, cause);
        }
    }
    Ok(page)
}

fn read_exemplar(text: &str, default_time: Timestamp) -> Option<Exemplar> {
    let (labels, value, time) = line::exemplar(text).ok()?;
    let time = time.map_or(Some(default_time), |time| Format::OpenMetrics.time(time).ok()?)?;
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
    pub(super) fn with(faults: Faults) -> Self {
        Self { faults, ..Self::default() }
    }

    fn note(&mut self, comment: &'a str) {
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
            self.faults.add("bad_timestamp", number, "the timestamp is out of range");
            return Ok(());
        };
        // A broken exemplar doesn't cost its sample.
        let exemplar = exemplar.and_then(|text| read_exemplar(text, time));
        let point = Point::sample(SeriesId::PENDING, time, value);
        batch.push(Point { exemplars: exemplar.as_slice(), ..point });
        self.lines.push(Line { number, name, labels, name_inside });
        Ok(())
    }

    fn family_of(&self, name: &str) -> Family<'a> {
        let member = |(family, suffix): (&str, &str)| {
            self.families.get(family).filter(|family| family.kind.suffixes().contains(&suffix))
        };
        let by_suffix = || name.rfind('_').map(|at| name.split_at(at)).and_then(member);
        member((name, "")).or_else(by_suffix).copied().unwrap_or_default()
    }

    /// Interns and describes a metric, and says how its labels are read.
    fn metric(&self, name: &str, store: &mut Store) -> (MetricId, Spelling) {
        let Family { kind, help, unit } = self.family_of(name);
        let untyped = || Ok::<_, Infallible>(Metric::prometheus(name, FamilyType::Unknown));
        let Ok(id) = store.metrics.spelled(Spelling::Text.into(), name.as_bytes(), untyped);
        let known = &store.metrics[id];
        if kind != FamilyType::Unknown && known.kind != Kind::Prometheus(kind)
            || !help.is_empty() && known.description.is_empty()
        {
            let (description, unit) = (line::unescape(help).into(), unit.into());
            store.describe(Metric { description, unit, ..Metric::prometheus(name, kind) });
        }
        let spelling = match kind {
            FamilyType::Histogram => Spelling::TextBucket,
            FamilyType::Summary => Spelling::TextQuantile,
            _ => Spelling::Text,
        };
        (id, spelling)
    }

    /// Names each point's series, and removes those whose labels are not valid.
    pub fn intern(self, target: &TargetLabels, batch: &mut Batch, store: &mut Store) -> Rejections {
        self.name_series(target, batch, store, |_| {}).rejections
    }

    /// `kept` is told the line of each point that stays.
    pub(super) fn name_series(
        mut self,
        target: &TargetLabels,
        batch: &mut Batch,
        store: &mut Store,
        mut kept: impl FnMut(usize),
    ) -> Faults {
        let mut faults = std::mem::take(&mut self.faults);
        let origin = store.origins.intern(Origin::default());
        let (mut lines, mut bytes) = (self.lines.iter(), target.spelling.clone());
        let mut current = None;
        batch.retain_map(|_| {
            let line @ Line { number, name, labels, name_inside } = lines.next()?;
            current.take_if(|(known, _)| *known != name);
            let (_, (metric, spelling)) =
                *current.get_or_insert_with(|| (name, self.metric(name, store)));
            bytes.truncate(target.spelling.len());
            bytes.push(u8::from(*name_inside));
            bytes.extend_from_slice(labels.as_bytes());
            let is_overfull = store.is_overfull();
            let attrs = store.attrs.spelled(spelling.into(), &bytes, || match is_overfull {
                true => Err(None),
                false => target.apply(line, spelling).map_err(Some),
            });
            let refuse = |cause| match cause {
                Some(cause) => faults.add("malformed", *number, cause),
                None => faults.rejections.add_store_full(1),
            };
            let attrs = attrs.map_err(refuse).ok()?;
            let series = store.admit(SeriesKey { metric, origin, attrs });
            match series {
                Some(_) => kept(*number),
                None => faults.rejections.add_store_full(1),
            }
            series
        });
        faults
    }
}
