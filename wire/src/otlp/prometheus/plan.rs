//! What each series becomes, worked out once.

use std::hash::BuildHasher;

use gpupipe_model::store::{SeriesId, SeriesKey, SeriesMap, SeriesView, Store};
use gpupipe_model::{
    Attribute, Batch, FamilyType, Kind, Label, Labels, Metric, Origin, PROMETHEUS_TYPE_KEY,
    Temporality, Timestamp, Typed,
};

use super::targets::Targets;
use crate::translate::{Part, SERVICE_INSTANCE, SERVICE_NAME, TARGET_INFO, ucum};

const SCOPE_PREFIX: &str = "otel_scope_";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    Counter,
    /// `target_info`, with labels that are all in its resource.
    TargetInfo,
    /// By its name, the start time of a counter, histogram or summary.
    Created,
    /// That part of the histogram or summary with this series.
    Line(SeriesId, Part),
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// What it goes out as when it is not merged.
    pub series: SeriesId,
    pub role: Role,
    pub is_summary: bool,
    /// The hash of `job` and `instance`; 0 if it has neither, or is not translated.
    pub target: u64,
    /// The hash of the family's name and labels, which a `_created` sample shares.
    pub family: u64,
    /// Those of its metric and its target when it was planned.
    versions: (u32, u64),
}

#[derive(Default)]
pub(super) struct Planner {
    plans: SeriesMap<Plan>,
    targets: Targets,
    /// Keyed, so that no sender can make two hashes equal.
    hasher: std::hash::RandomState,
}

fn is_target_info(metric: &Metric) -> bool {
    metric.name == TARGET_INFO && matches!(metric.kind, Kind::Prometheus(_))
}

fn identity<'a>(series: &SeriesView<'a>) -> [&'a str; 2] {
    ["job", "instance"].map(|key| series.attrs.get(key).unwrap_or_default())
}

/// The labels that are in neither the resource nor the scope.
fn point_labels(labels: &Labels) -> impl Iterator<Item = Label<'_>> {
    let is_own = |key: &str| !matches!(key, "job" | "instance") && !key.starts_with(SCOPE_PREFIX);
    labels.iter().filter(move |label| is_own(label.key))
}

/// The family's name, the label that tells the line from its siblings, and which line it is.
fn line<'a>(series: &SeriesView<'a>) -> Option<(&'a str, Option<&'static str>, Part)> {
    let name = &*series.metric.name;
    let bound = |key| series.attrs.get(key)?.parse().ok().filter(|bound: &f64| !bound.is_nan());
    let total = || {
        let stem = |part: Part| Some((name.strip_suffix(part.suffix())?, None, part));
        stem(Part::Sum).or_else(|| stem(Part::Counter))
    };
    match series.metric.kind {
        Kind::Prometheus(FamilyType::Histogram) => total().or_else(|| {
            Some((name.strip_suffix("_bucket")?, Some("le"), Part::Bucket(bound("le")?)))
        }),
        Kind::Prometheus(FamilyType::Summary) => match bound("quantile") {
            Some(rank) => Some((name, Some("quantile"), Part::Quantile(rank))),
            None => total(),
        },
        _ => None,
    }
}

/// `server.address` and `server.port`, if `instance` is a host and a port.
fn server(instance: &str) -> Option<[Attribute<'_>; 2]> {
    let (host, port) = instance.rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
    let port = Typed::Int(port.parse::<u16>().ok()?.into());
    let host = host.trim_matches(['[', ']']);
    Some([Attribute::text("server.address", host), Attribute::typed("server.port", port)])
}

fn origin(series: &SeriesView<'_>, info: Option<&Labels>) -> Origin {
    let (mut origin, [job, instance]) = (series.origin.clone(), identity(series));
    let known = series.origin.attributes().into_iter().flat_map(Labels::iter);
    let identity = [(SERVICE_NAME, job), (SERVICE_INSTANCE, instance)];
    let identity = identity.into_iter().filter(|(_, value)| !value.is_empty());
    // Of two equal keys the later wins, and nothing may hide what tells targets apart.
    let attributes = (server(instance).into_iter().flatten())
        .chain(info.into_iter().flat_map(point_labels).chain(known).map(Attribute::from))
        .chain(identity.map(|(key, value)| Attribute::text(key, value)));
    origin.resource.get_or_insert_default().attributes = attributes.collect();

    let mut more = Vec::new();
    for (key, value) in series.attrs.pairs() {
        match key.strip_prefix(SCOPE_PREFIX) {
            Some("name") => origin.scope.get_or_insert_default().name = value.into(),
            Some("version") => origin.scope.get_or_insert_default().version = value.into(),
            Some("schema_url") => origin.scope_schema_url = value.into(),
            Some(key) => more.push((key, value)),
            None => {}
        }
    }
    if !more.is_empty() {
        origin.scope.get_or_insert_default().attributes = Labels::from_pairs(more);
    }
    origin
}

impl Planner {
    /// Adds the plan of each row to `plans`, with series of `own`.
    pub(super) fn plan_all(
        &mut self,
        batch: &Batch,
        (store, own): (&Store, &mut Store),
        plans: &mut Vec<Plan>,
    ) {
        // First, since a target's `target_info` may follow its other samples.
        for point in batch.iter().filter(|point| point.number() == Some(1.0)) {
            let series = store.view(point.series);
            if is_target_info(series.metric)
                && let target @ 1.. = self.target(&series)
            {
                self.targets.learn(target, series.attrs, own.max_bytes() / 4);
            }
        }
        plans.extend(batch.iter().map(|point| {
            let mut plan = self.plan(point.series, store, own);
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
    fn plan(&mut self, series: SeriesId, store: &Store, own: &mut Store) -> Plan {
        let revision = store.metrics.revision(store.key(series).metric);
        let known = self.plans.get(series).filter(|plan| {
            plan.versions == (revision, self.targets.version(plan.target))
                && own.renew(plan.series)
                && !matches!(plan.role, Role::Line(whole, _) if !own.renew(whole))
        });
        known.unwrap_or_else(|| {
            let plan = self.work_out(&store.view(series), revision, own);
            self.plans.insert(series, plan);
            plan
        })
    }

    #[cold]
    fn work_out(&self, series: &SeriesView<'_>, revision: u32, own: &mut Store) -> Plan {
        let (mut metric, name) = (series.metric.clone(), &*series.metric.name);
        let is_summary = metric.kind == Kind::Prometheus(FamilyType::Summary);
        let (mut target, mut family, mut role) = (0, 0, Role::Plain);
        let mut intern = |metric, origin: &Origin, attrs| {
            let (metric, origin) = (own.describe(metric), own.origins.intern(origin.clone()));
            let attrs = own.attrs.intern(attrs);
            own.series(SeriesKey { metric, origin, attrs })
        };
        let alone = if matches!(metric.kind, Kind::Prometheus(_)) || metric.is_native() {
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
                // Its labels are no longer those that it came with.
                metric.metadata = typed(FamilyType::Histogram.word());
            } else if let Some((stem, bound, part)) = line(series) {
                let (kind, word) = match is_summary {
                    true => (Kind::Summary, FamilyType::Summary.word()),
                    false => {
                        (Kind::Histogram(Temporality::CUMULATIVE), FamilyType::Histogram.word())
                    }
                };
                let (unit, metadata, labels) = (ucum(&metric.unit), typed(word), without(bound));
                let whole = Metric { name: stem.into(), kind, unit, metadata, ..metric.clone() };
                family = self.hasher.hash_one((stem, &origin, &labels));
                role = Role::Line(intern(whole, &origin, labels), part);
            } else if is_target_info(&metric) && info == Some(series.attrs) {
                (role, labels) = (Role::TargetInfo, Labels::default());
            } else if metric.kind == Kind::Prometheus(FamilyType::Counter) {
                let stem = name.strip_suffix("_total").unwrap_or(name);
                (role, family) = (Role::Counter, self.hasher.hash_one((stem, &origin, &labels)));
            } else if let Some(stem) = name.strip_suffix("_created") {
                (role, family) = (Role::Created, self.hasher.hash_one((stem, &origin, &labels)));
            }
            intern(metric, &origin, labels)
        } else {
            intern(metric, series.origin, series.attrs.clone())
        };
        let versions = (revision, self.targets.version(target));
        Plan { series: alone, role, is_summary, target, family, versions }
    }

    pub(super) fn sweep(&mut self) {
        self.targets.expire(Timestamp::now());
    }
}
