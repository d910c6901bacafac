//! A whole page: its lines into a batch, and its series into the store.

use std::borrow::Cow;
use std::convert::Infallible;

use gpupipe_pipeline::model::{
    Attribute, Batch, Exemplar, FamilyType, Kind, Labels, Metric, NAME_LABEL, Number, Origin,
    Point, Timestamp,
};
use gpupipe_pipeline::store::{MetricId, SeriesId, SeriesKey, Store};

use super::{BYTE_ORDER_MARK, from_hex, line};
use crate::outcome::Cost;
use crate::proto::Put;
use crate::{DecodeError, Rejections, Spelling};

/// The two formats differ, for a lenient reader, only in the unit of a timestamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Milliseconds.
    Text,
    /// Seconds.
    OpenMetrics,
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
            Self::Text => text.parse().ok(),
            Self::OpenMetrics => {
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

/// The labels that a scrape adds to each of a page's series.
#[derive(Debug, Default)]
pub struct TargetLabels {
    labels: Labels,
    /// Goes before a series' own text in its spelling, since the result depends on both.
    spelling: Vec<u8>,
}

impl TargetLabels {
    /// Where a page has one of these too, the page's is renamed `exported_<name>`.
    pub fn new(labels: Labels) -> Self {
        let mut spelling = Vec::new();
        spelling.put_nested(1, |out| {
            for label in labels.iter() {
                out.put_text(1, label.key);
                out.put_text(2, label.value);
            }
        });
        Self { labels, spelling }
    }

    /// The labels themselves.
    pub fn labels(&self) -> &Labels {
        &self.labels
    }

    #[cold]
    fn apply(&self, line: &Line<'_>, spelling: Spelling) -> Result<Labels, String> {
        let mut pairs = line::labels(line.labels)?;
        let names = pairs.extract_if(.., |(key, _)| key == NAME_LABEL).count();
        if names > usize::from(line.name_inside) {
            return Err("the metric has two names".into());
        }
        let own =
            pairs.into_iter().map(|(key, value)| match (spelling, &*key, line::number(&value)) {
                (Spelling::TextBucket, "le", Ok(bound))
                | (Spelling::TextQuantile, "quantile", Ok(bound)) => {
                    Attribute::text(key, canonical(bound))
                }
                _ => Attribute::text(key, value),
            });
        let own = Labels::prometheus(own.collect()).map_err(|error| error.to_string())?;

        let mut all: Vec<_> = self.labels.iter().map(Attribute::from).collect();
        let mut renamed: Vec<Cow<'_, str>> = Vec::new();
        for label in own.iter() {
            let mut key = Cow::from(label.key);
            if self.labels.get(&key).is_some() {
                while self.labels.get(&key).or(own.get(&key)).is_some() || renamed.contains(&key) {
                    key.to_mut().insert_str(0, "exported_");
                }
                renamed.push(key.clone());
            }
            all.push(Attribute::text(key, label.value));
        }
        Labels::prometheus(all).map_err(|error| error.to_string())
    }
}

/// A bound as Prometheus 3 stores it, so that both scrapers make the same series.
fn canonical(bound: f64) -> String {
    if !bound.is_finite() {
        let mut text = String::new();
        super::write::number(&mut text, bound);
        return text;
    }
    if bound == 0.0 || (1e-4..1e6).contains(&bound.abs()) {
        return format!("{:?}", bound + 0.0);
    }
    let text = format!("{bound:e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{digits}e{:+03}", exponent.parse().unwrap_or(0))
}

#[derive(Clone, Copy, Default)]
struct Family<'a> {
    kind: FamilyType,
    help: &'a str,
    unit: &'a str,
}

struct Line<'a> {
    number: usize,
    name: Cow<'a, str>,
    labels: &'a str,
    name_inside: bool,
}

/// A page whose samples are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Page<'a> {
    /// One for each point in the batch.
    lines: Vec<Line<'a>>,
    families: ahash::HashMap<Cow<'a, str>, Family<'a>>,
    rejections: Rejections,
}

/// Reads a page into the empty `batch`. Samples with no timestamp get `now`.
pub fn decode<'a>(
    body: &'a [u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
) -> Result<Page<'a>, DecodeError> {
    let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let (mut page, mut cost) = (Page::default(), Cost::default());
    let mut start = 0;
    for (number, end) in (1..).zip(memchr::memchr_iter(b'\n', body).chain([body.len()])) {
        let bytes = body[start..end].trim_ascii();
        start = end + 1;
        if bytes.is_empty() {
            continue;
        }
        cost.add(0)?;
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
            page.rejections.add("malformed", 1, format_args!("line {number}: {cause}"));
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
            let detail = format_args!("line {number}: the timestamp is out of range");
            self.rejections.add("bad_timestamp", 1, detail);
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
    pub fn intern(
        mut self,
        target: &TargetLabels,
        batch: &mut Batch,
        store: &mut Store,
    ) -> Rejections {
        let mut rejections = std::mem::take(&mut self.rejections);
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
            let attrs =
                store.attrs.spelled(spelling.into(), &bytes, || target.apply(line, spelling));
            let broken =
                |cause| rejections.add("malformed", 1, format_args!("line {number}: {cause}"));
            let attrs = attrs.map_err(broken).ok()?;
            store.admit(SeriesKey { metric, origin, attrs }).or_else(|| {
                rejections.add_store_full(1);
                None
            })
        });
        rejections
    }
}
