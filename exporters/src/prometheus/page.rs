//! The rows of the page, and its text: each family together, each series once, buckets ascending.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::{FamilyType, Metric, Point, Timestamp};
use gpupipe_wire::text::write;
use gpupipe_wire::translate::{self, LabelStyle, Options, Part, TARGET_INFO, Unsupported};
use smallvec::SmallVec;

/// What the rows of one metric share.
pub(super) struct FamilyInfo {
    family: String,
    kind: FamilyType,
    help: String,
    /// For a Prometheus sample, what its name adds to the family's.
    suffix: &'static str,
    pub style: LabelStyle,
    /// Each part of a histogram or summary is a row of its own, as Prometheus samples are.
    pub split: bool,
    pub is_delta: bool,
    pub revision: u32,
}

fn has_parts(kind: FamilyType) -> bool {
    matches!(kind, FamilyType::Histogram | FamilyType::Summary)
}

impl FamilyInfo {
    pub(super) fn new(
        metric: &Metric,
        revision: u32,
        options: Options,
    ) -> Result<Self, Unsupported> {
        let translate::Family { name, mut kind, style } = translate::family(metric, options)?;
        let mut family = translate::metric_name(&name);
        let mut suffix = None;
        if style == LabelStyle::Verbatim && has_parts(kind) {
            let fits = |suffix: &&str| family.len() > suffix.len() && family.ends_with(suffix);
            suffix = kind.suffixes().iter().copied().rfind(fits);
            // A relabel rule can leave a bucket with any name.
            kind = suffix.map_or(FamilyType::Unknown, |_| kind);
            family.truncate(family.len() - suffix.map_or(0, str::len));
        }
        let (help, split) = (metric.description.clone(), suffix.is_some());
        let (suffix, is_delta) = (suffix.unwrap_or_default(), metric.kind.is_delta());
        Ok(Self { family, kind, help, suffix, style, split, is_delta, revision })
    }
}

/// A row's labels, as text.
pub(super) struct RowLabels {
    text: String,
    /// For a split row, its `le` or `quantile`: the number that it sorts by, and the label.
    bound: (f64, String),
    /// The labels of its resource's `target_info`.
    target: Option<String>,
}

fn to_text(labels: &[(String, String)]) -> String {
    write::labels(labels.iter().map(|(name, value)| (name.as_str(), value.as_str())))
}

impl RowLabels {
    pub(super) fn new(series: &SeriesView<'_>, info: &FamilyInfo, options: Options) -> Self {
        // The text format has no room for other characters, so even Prometheus names are escaped.
        let style =
            if info.style == LabelStyle::Verbatim { LabelStyle::Number } else { info.style };
        let (bound, labels): (Vec<_>, Vec<_>) = translate::labels(series, style, options)
            .into_iter()
            .partition(|(name, _)| info.split && (name == "le" || name == "quantile"));
        let rank = bound.first().and_then(|(_, value)| value.parse().ok()).unwrap_or(0.0);
        let target = options.target_info().then(|| translate::target_info(series.origin)).flatten();
        Self {
            text: to_text(&labels),
            bound: (rank, to_text(&bound)),
            target: target.as_deref().map(to_text),
        }
    }
}

/// A series and its latest point.
#[derive(Clone)]
pub(super) struct Row {
    pub info: Arc<FamilyInfo>,
    labels: Arc<RowLabels>,
    samples: SmallVec<[(Part, f64); 1]>,
    /// The point's own time.
    pub time: Timestamp,
    /// When it arrived.
    pub updated: Timestamp,
}

impl Row {
    pub(super) fn new(info: Arc<FamilyInfo>, labels: Arc<RowLabels>) -> Self {
        let (samples, time, updated) = Default::default();
        Self { info, labels, samples, time, updated }
    }

    pub(super) fn set(&mut self, point: &Point<'_>, now: Timestamp) {
        (self.time, self.updated) = (point.time, now);
        self.samples.clear();
        translate::samples(point, self.info.style, |part, value| self.samples.push((part, value)));
    }

    /// About its length on the page. Labels that it shares count in full, as they do there.
    fn bytes(&self) -> usize {
        let target = self.labels.target.as_ref().map_or(0, String::len);
        target + self.samples.len() * (self.info.family.len() + self.labels.text.len())
    }

    /// Equal for two series that look the same on the page.
    fn page_order(&self, other: &Self) -> Ordering {
        fn key(row: &Row) -> (&str, &str, &str) {
            (&row.info.family, &row.labels.text, row.info.suffix)
        }
        let ((rank, text), (other_rank, other_text)) = (&self.labels.bound, &other.labels.bound);
        key(self).cmp(&key(other)).then(rank.total_cmp(other_rank)).then(text.cmp(other_text))
    }

    fn write(&self, out: &mut String, keep: Keep) {
        let (Self { info, labels, .. }, mut value) = (self, String::new());
        for &(part, number) in &self.samples {
            let bound = part.bound(&mut value).map(|name| write::labels([(name, &*value)]));
            let bound = bound.as_ref().unwrap_or(&labels.bound.1);
            let name = [&info.family, info.suffix, part.suffix()];
            write::sample(out, &name, &[&labels.text, bound], number);
            if keep == Keep::History {
                write::stamp(out, self.time);
            }
        }
    }
}

/// The rows of the page, and their size.
#[derive(Default)]
pub(super) struct Rows {
    rows: ahash::HashMap<SeriesId, Row>,
    bytes: usize,
}

impl Rows {
    pub(super) fn take(&mut self, series: SeriesId) -> Option<Row> {
        self.rows.remove(&series).inspect(|row| self.bytes -= row.bytes())
    }

    /// `series` must have no row.
    pub(super) fn put(&mut self, series: SeriesId, row: Row) {
        self.bytes += row.bytes();
        self.rows.insert(series, row);
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Row) -> bool) {
        self.rows.retain(|_, row| keep(row));
        self.bytes = self.rows.values().map(Row::bytes).sum();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&SeriesId, &Row)> {
        self.rows.iter()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Which rows of one series are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Latest,
    /// One for each time, oldest first, with its timestamp.
    History,
}

pub(super) fn render(mut rows: Vec<Row>, keep: Keep) -> String {
    if keep == Keep::Latest {
        rows.sort_unstable_by(|a, b| a.page_order(b).then(b.time.cmp(&a.time)));
        rows.dedup_by(|a, b| a.page_order(b).is_eq());
    } else {
        rows.sort_by(|a, b| a.page_order(b).then(a.time.cmp(&b.time)));
        rows.dedup_by(|a, b| a.time.millis() == b.time.millis() && a.page_order(b).is_eq());
    }
    let mut targets: BTreeSet<_> =
        rows.iter().filter_map(|row| row.labels.target.as_ref()).collect();
    let mut out = String::new();
    let mut write_targets = |out: &mut String| {
        for labels in std::mem::take(&mut targets) {
            write::sample(out, &[TARGET_INFO], &[labels], 1.0);
        }
    };
    for family in rows.chunk_by(|a, b| a.info.family == b.info.family) {
        let first = &family[0].info;
        // Two metrics can share a name and not a type. Untyped, the page is valid with both.
        let agreed = family.iter().all(|row| row.info.kind == first.kind);
        let kind = if agreed { first.kind } else { FamilyType::Unknown };
        write::header(&mut out, &first.family, kind, &first.help);
        family.iter().for_each(|row| row.write(&mut out, keep));
        if first.family == TARGET_INFO {
            write_targets(&mut out);
        }
    }
    let mut rest = String::new();
    write_targets(&mut rest);
    if !rest.is_empty() {
        write::header(&mut out, TARGET_INFO, FamilyType::Gauge, "The attributes of a resource.");
    }
    out + &rest
}
