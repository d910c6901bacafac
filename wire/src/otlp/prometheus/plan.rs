//! Works out, once for each series, the OTLP series that it becomes.

use std::hash::BuildHasher;

use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::{
    Attribute, Batch, FamilyType, Kind, Label, Labels, Metric, Origin, PROMETHEUS_TYPE_KEY,
    Temporality, Timestamp, Typed,
};

use super::targets::Targets;
use crate::translate::{Part, SERVICE_INSTANCE, SERVICE_NAME, TARGET_INFO, ucum};

const SCOPE_PREFIX: &str = "otel_scope_";

/// What a Prometheus series contributes to the OTLP output.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Each sample of the series becomes an OTLP point of its own.
    Plain,
    /// A counter's point, which may take its start time from a `_created` sample.
    Counter,
    /// A `target_info` sample whose labels are all in its target's resource.
    TargetInfo,
    /// A `_created` sample, which may be the start time of a counter, histogram or summary.
    Created,
    /// One part of the histogram or summary that has this series id in the output.
    Line(SeriesId, Part),
}

/// How one input series is translated.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The output series for a sample that is not merged.
    pub series: SeriesId,
    pub role: Role,
    pub is_summary: bool,
    /// The hash of `job` and `instance`. It is 0 if the series has neither, or needs no
    /// translation.
    pub target: u64,
    /// The hash of the family's name and labels, which a `_created` sample shares.
    pub family: u64,
    /// The revision of the series' metric when the plan was made.
    metric_revision: u32,
    /// The version of the target's `target_info` labels when the plan was made.
    target_version: u64,
}

#[derive(Default)]
pub(super) struct Planner {
    plans: SeriesMap<Plan>,
    targets: Targets,
    /// The hasher for targets and families. Its key is random, so that no sender can make two
    /// hashes collide.
    hasher: std::hash::RandomState,
}

fn is_target_info(metric: &Metric) -> bool {
    metric.name == TARGET_INFO && matches!(metric.kind, Kind::Prometheus(_))
}

/// The series' `job` and `instance`. A missing label is empty.
fn identity<'a>(series: &SeriesView<'a>) -> [&'a str; 2] {
    ["job", "instance"].map(|key| series.attrs.get(key).unwrap_or_default())
}

/// The labels that are in neither the resource nor the scope.
fn point_labels(labels: &Labels) -> impl Iterator<Item = Label<'_>> {
    let is_point_label =
        |key: &str| !matches!(key, "job" | "instance") && !key.starts_with(SCOPE_PREFIX);
    labels.iter().filter(move |label| is_point_label(label.key))
}

/// A series that is one part of a classic histogram or summary.
struct FamilyPart<'a> {
    /// The family's name, without a suffix such as `_bucket`.
    stem: &'a str,
    /// `le` or `quantile`, if the part has either label.
    bound_label: Option<&'static str>,
    part: Part,
}

/// Which part of a classic histogram or summary `series` is, if any.
fn family_part<'a>(series: &SeriesView<'a>) -> Option<FamilyPart<'a>> {
    let name = &*series.metric.name;
    let bound = |key| series.attrs.get(key)?.parse().ok().filter(|bound: &f64| !bound.is_nan());
    let with_suffix = |part: Part, bound_label| {
        Some(FamilyPart { stem: name.strip_suffix(part.suffix())?, bound_label, part })
    };
    let sum_or_count = || with_suffix(Part::Sum, None).or_else(|| with_suffix(Part::Count, None));
    match series.metric.kind {
        Kind::Prometheus(FamilyType::Histogram) => {
            sum_or_count().or_else(|| with_suffix(Part::Bucket(bound("le")?), Some("le")))
        }
        Kind::Prometheus(FamilyType::Summary) => match bound("quantile") {
            Some(rank) => with_suffix(Part::Quantile(rank), Some("quantile")),
            None => sum_or_count(),
        },
        _ => None,
    }
}

/// The `server.address` and `server.port` attributes, if `instance` is a host and a port.
fn server(instance: &str) -> Option<[Attribute<'_>; 2]> {
    let (host, port) = instance.rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
    let port = Typed::Int(port.parse::<u16>().ok()?.into());
    let host = host.trim_matches(['[', ']']);
    Some([Attribute::text("server.address", host), Attribute::typed("server.port", port)])
}

/// Builds the resource and scope of a series from its labels, and from `info`, the labels of its
/// target's `target_info`.
fn origin(series: &SeriesView<'_>, info: Option<&Labels>) -> Origin {
    let mut origin = series.origin.clone();
    let [job, instance] = identity(series);
    let known = series.origin.attributes().into_iter().flat_map(Labels::iter);
    let identity = [(SERVICE_NAME, job), (SERVICE_INSTANCE, instance)];
    let identity = identity.into_iter().filter(|(_, value)| !value.is_empty());
    // If two attributes have the same key, the later one wins. Those made from `job` and `instance`
    // come last, since they tell targets apart.
    let attributes = (server(instance).into_iter().flatten())
        .chain(info.into_iter().flat_map(point_labels).chain(known).map(Attribute::from))
        .chain(identity.map(|(key, value)| Attribute::text(key, value)));
    origin.resource.get_or_insert_default().attributes = attributes.collect();

    let mut scope_attributes = Vec::new();
    for (key, value) in series.attrs.pairs() {
        match key.strip_prefix(SCOPE_PREFIX) {
            Some("name") => origin.scope.get_or_insert_default().name = value.into(),
            Some("version") => origin.scope.get_or_insert_default().version = value.into(),
            Some("schema_url") => origin.scope_schema_url = value.into(),
            Some(key) => scope_attributes.push((key, value)),
            None => {}
        }
    }
    if !scope_attributes.is_empty() {
        origin.scope.get_or_insert_default().attributes = Labels::from_pairs(scope_attributes);
    }
    origin
}

impl Planner {
    /// Appends the plan of each row of `batch` to `plans`. The output series are interned in
    /// `translated`.
    pub(super) fn plan_all(
        &mut self,
        batch: &Batch,
        store: &Store,
        translated: &mut Store,
        plans: &mut Vec<Plan>,
    ) {
        // Read all `target_info` samples first, since one may follow its target's other samples.
        for point in batch.iter().filter(|point| point.number() == Some(1.0)) {
            let series = store.view(point.series);
            if is_target_info(series.metric)
                && let target @ 1.. = self.target(&series)
            {
                self.targets.record(target, series.attrs, translated.max_bytes() / 4);
            }
        }
        plans.extend(batch.iter().map(|point| {
            let mut plan = self.plan(point.series, store, translated);
            if plan.role == Role::TargetInfo && point.number().is_some_and(|value| value != 1.0) {
                plan.role = Role::Plain;
            }
            plan
        }));
    }

    fn target(&self, series: &SeriesView<'_>) -> u64 {
        let identity = identity(series);
        if identity == ["", ""] { 0 } else { self.hasher.hash_one(identity).max(1) }
    }

    #[inline]
    fn plan(&mut self, series: SeriesId, store: &Store, translated: &mut Store) -> Plan {
        let revision = store.metrics.revision(store.key(series).metric);
        let known = self.plans.get(series).filter(|plan| {
            plan.metric_revision == revision
                && plan.target_version == self.targets.version(plan.target)
                && translated.renew(plan.series)
                && !matches!(plan.role, Role::Line(merged, _) if !translated.renew(merged))
        });
        known.unwrap_or_else(|| {
            let plan = self.make_plan(&store.view(series), revision, translated);
            self.plans.insert(series, plan);
            plan
        })
    }

    #[cold]
    fn make_plan(&self, series: &SeriesView<'_>, revision: u32, translated: &mut Store) -> Plan {
        let mut metric = series.metric.clone();
        let name = &*series.metric.name;
        let is_summary = metric.kind == Kind::Prometheus(FamilyType::Summary);
        let mut target = 0;
        let mut family = 0;
        let mut role = Role::Plain;
        let mut intern = |metric, origin: &Origin, attrs| {
            let metric = translated.describe(metric);
            let origin = translated.origins.intern(origin.clone());
            let attrs = translated.attrs.intern(attrs);
            translated.series(SeriesKey { metric, origin, attrs })
        };
        let unmerged = if matches!(metric.kind, Kind::Prometheus(_)) || metric.is_native() {
            target = self.target(series);
            let info = self.targets.labels(target);
            let origin = origin(series, info);
            let without = |bound: Option<&str>| -> Labels {
                let rest = point_labels(series.attrs).filter(|label| Some(label.key) != bound);
                rest.map(Attribute::from).collect()
            };
            let mut labels = without(None);
            let typed = |word| Labels::from_pairs([(PROMETHEUS_TYPE_KEY, word)]);
            if metric.is_native() {
                // Replace the metadata that marks the metric as a native histogram received from
                // Prometheus, since translation changes the labels that it was received with.
                metric.metadata = typed(FamilyType::Histogram.word());
            } else if let Some(FamilyPart { stem, bound_label, part }) = family_part(series) {
                let (kind, word) = if is_summary {
                    (Kind::Summary, FamilyType::Summary.word())
                } else {
                    (Kind::Histogram(Temporality::CUMULATIVE), FamilyType::Histogram.word())
                };
                let unit = ucum(&metric.unit);
                let metadata = typed(word);
                let labels = without(bound_label);
                let merged = Metric { name: stem.into(), kind, unit, metadata, ..metric.clone() };
                family = self.hasher.hash_one((stem, &origin, &labels));
                role = Role::Line(intern(merged, &origin, labels), part);
            } else if is_target_info(&metric) && info == Some(series.attrs) {
                role = Role::TargetInfo;
                labels = Labels::default();
            } else if metric.kind == Kind::Prometheus(FamilyType::Counter) {
                let stem = name.strip_suffix("_total").unwrap_or(name);
                role = Role::Counter;
                family = self.hasher.hash_one((stem, &origin, &labels));
            } else if let Some(stem) = name.strip_suffix("_created") {
                role = Role::Created;
                family = self.hasher.hash_one((stem, &origin, &labels));
            }
            intern(metric, &origin, labels)
        } else {
            intern(metric, series.origin, series.attrs.clone())
        };
        let target_version = self.targets.version(target);
        Plan {
            series: unmerged,
            role,
            is_summary,
            target,
            family,
            metric_revision: revision,
            target_version,
        }
    }

    pub(super) fn sweep(&mut self) {
        self.targets.expire(Timestamp::now());
    }
}
