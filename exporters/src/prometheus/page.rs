//! The rows of the `/metrics` page, and their text: each family together, each series once, and
//! buckets in ascending order.
//!
//! Rows are stored by [`SeriesId`], which tells series apart as they were received. When the page is
//! rendered, rows with the same translated name and labels ([`Row::page_order`]) become one, because
//! a scraper refuses a repeated series. The newest sample wins, and values are never added.
//!
//! That comparison is a rule of the text format, and nothing else may use it as a series' identity.
//! It is the backend identity (`gpupipe_model::identity::BackendSeries`) after this exporter's
//! translation, which can merge series that the backend identity keeps apart:
//! - `a.b` and `a_b` both become `a_b`.
//! - With `resource_attributes = "labels"`, a label is the same on the resource and on the point.
//! - Without `suffixes` or `scope_labels`, the unit or the scope does not show.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::{FamilyType, Metric, Point, Timestamp};
use gpupipe_wire::text::write;
use gpupipe_wire::translate::{self, LabelStyle, Options, Part, TARGET_INFO, Unsupported};
use smallvec::SmallVec;

/// The translated name, type and help that all rows of one metric share.
pub(super) struct FamilyInfo {
    family: String,
    kind: FamilyType,
    help: String,
    /// The suffix that a Prometheus sample's name adds to its family's name, such as `_bucket`.
    suffix: &'static str,
    pub style: LabelStyle,
    /// Whether each bucket, sum and count is a separate row, as it is for Prometheus samples.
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
            // A sample of a histogram or summary is written as untyped if its name has no known
            // suffix, such as `_bucket`. That happens when a relabel rule renames it.
            if suffix.is_none() {
                kind = FamilyType::Unknown;
            }
            family.truncate(family.len() - suffix.map_or(0, str::len));
        }
        Ok(Self {
            family,
            kind,
            help: metric.description.clone(),
            suffix: suffix.unwrap_or_default(),
            style,
            split: suffix.is_some(),
            is_delta: metric.kind.is_delta(),
            revision,
        })
    }
}

/// A row's labels, as text.
pub(super) struct RowLabels {
    text: String,
    /// The `le` or `quantile` label of a row that is one bucket or quantile. Otherwise empty.
    bound_text: String,
    /// The value of that `le` or `quantile` label, which the rows are sorted by.
    bound: f64,
    /// The labels of the `target_info` series for the row's resource.
    target: Option<String>,
}

fn to_text(labels: &[(String, String)]) -> String {
    write::labels(labels.iter().map(|(name, value)| (name.as_str(), value.as_str())))
}

impl RowLabels {
    pub(super) fn new(series: &SeriesView<'_>, info: &FamilyInfo, options: Options) -> Self {
        // The text format allows only classic label names, so even Prometheus names are escaped.
        let style =
            if info.style == LabelStyle::Verbatim { LabelStyle::Number } else { info.style };
        let (bound, labels): (Vec<_>, Vec<_>) = translate::labels(series, style, options)
            .into_iter()
            .partition(|(name, _)| info.split && (name == "le" || name == "quantile"));
        let target =
            if options.target_info() { translate::target_info(series.origin) } else { None };
        Self {
            text: to_text(&labels),
            bound_text: to_text(&bound),
            bound: bound.first().and_then(|(_, value)| value.parse().ok()).unwrap_or(0.0),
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
    /// The timestamp of the row's point.
    pub time: Timestamp,
    /// When the row's point arrived.
    pub updated: Timestamp,
}

impl Row {
    pub(super) fn new(info: Arc<FamilyInfo>, labels: Arc<RowLabels>) -> Self {
        Self {
            info,
            labels,
            samples: SmallVec::new(),
            time: Timestamp::default(),
            updated: Timestamp::default(),
        }
    }

    pub(super) fn set(&mut self, point: &Point<'_>, now: Timestamp) {
        self.time = point.time;
        self.updated = now;
        self.samples.clear();
        translate::samples(point, self.info.style, |part, value| self.samples.push((part, value)));
    }

    /// The row's approximate length on the page. Shared labels count in full, as the page repeats
    /// them.
    fn bytes(&self) -> usize {
        let target = self.labels.target.as_ref().map_or(0, String::len);
        target + self.samples.len() * (self.info.family.len() + self.labels.text.len())
    }

    /// Orders rows as the page lists them. Two series that look the same on the page are equal.
    fn page_order(&self, other: &Self) -> Ordering {
        fn key(row: &Row) -> (&str, &str, &str) {
            (&row.info.family, &row.labels.text, row.info.suffix)
        }
        key(self)
            .cmp(&key(other))
            .then(self.labels.bound.total_cmp(&other.labels.bound))
            .then(self.labels.bound_text.cmp(&other.labels.bound_text))
    }

    fn write(&self, out: &mut String, keep: Keep) {
        let Self { info, labels, .. } = self;
        let mut value = String::new();
        for &(part, number) in &self.samples {
            let bound = part.bound(&mut value).map(|name| write::labels([(name, &*value)]));
            let bound = bound.as_ref().unwrap_or(&labels.bound_text);
            let name = [&info.family, info.suffix, part.suffix()];
            write::sample(out, &name, &[&labels.text, bound], number);
            if keep == Keep::History {
                write::timestamp(out, self.time);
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

    /// Adds the row of a series that has none.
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
    /// One row for each timestamp, oldest first, and written with that timestamp.
    History,
}

/// Writes rows in the Prometheus text format.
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
        // Two metrics can have the same name and different types. The family is then untyped,
        // which keeps the page valid.
        let agreed = family.iter().all(|row| row.info.kind == first.kind);
        let kind = if agreed { first.kind } else { FamilyType::Unknown };
        write::header(&mut out, &first.family, kind, &first.help);
        for row in family {
            row.write(&mut out, keep);
        }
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
