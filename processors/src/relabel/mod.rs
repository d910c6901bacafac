//! Prometheus's relabelling. The rules run once for each series; after that a point costs a look-up.
//!
//! Rules see `__name__` and the point and resource attributes as one set of strings. A label that
//! they leave alone keeps its type and its place, a changed one keeps its place, and a new one
//! becomes a point attribute.

mod label_set;
mod rule;
#[cfg(test)]
mod tests;
mod yaml;

use std::path::PathBuf;

use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::ledger::Count;
use gpupipe_pipeline::model::{Attribute, Batch, Labels, Metric, NAME_LABEL, Timestamp};
use gpupipe_pipeline::store::{MetricId, SeriesId, SeriesMap, Store};
use gpupipe_pipeline::throttle::Throttle;
use label_set::LabelSet;
use rule::Rule;
use serde::Deserialize;

/// `type = "relabel"`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The rules, with Prometheus's field names.
    rules: Option<Vec<Rule>>,
    /// Or a YAML file that holds them.
    file: Option<PathBuf>,
}

impl component::Config<dyn Processor> for Config {
    const LITERAL_KEYS: &'static [&'static str] = &["rules"];

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let rules = match (self.rules, self.file) {
            (Some(rules), None) => rules,
            (None, Some(file)) => yaml::load(&context.resolve(&file))?,
            _ => {
                let cause = "relabel takes either `rules` or `file`";
                return Err(ConfigError::new("file", cause, "give exactly one of them"));
            }
        };
        Ok(Box::new(Relabel {
            rules,
            plans: SeriesMap::default(),
            renames: Default::default(),
            revisions: 0,
            dropped: context.meter.dropped("relabel"),
            name: context.meter.name().into(),
            log: Throttle::default(),
        }))
    }
}

struct Relabel {
    rules: Vec<Rule>,
    /// What each series becomes; `None` if it is dropped.
    plans: SeriesMap<Option<SeriesId>>,
    /// Metrics and what they became, which must follow their type and help as those arrive.
    renames: ahash::HashSet<(MetricId, MetricId)>,
    /// The store's count when they last did.
    revisions: u64,
    dropped: Count,
    name: String,
    log: Throttle,
}

impl Processor for Relabel {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, _: Timestamp) {
        if self.revisions != store.metrics.revisions() {
            self.describe_renamed(store);
        }
        let dropped = batch.retain_map(|point| match self.plans.get(point.series) {
            Some(None) => None,
            Some(Some(output)) if store.renew(output) => Some(output),
            _ => {
                let plan = self.plan(point.series, store);
                self.plans.insert(point.series, plan);
                plan
            }
        });
        self.dropped.add(dropped);
    }
}

impl Relabel {
    #[cold]
    fn describe_renamed(&mut self, store: &mut Store) {
        self.forget_swept(store);
        for &(from, to) in &self.renames {
            let name = store.metrics[to].name.clone();
            store.describe(Metric { name, ..store.metrics[from].clone() });
        }
        self.revisions = store.metrics.revisions();
    }

    fn forget_swept(&mut self, store: &Store) {
        self.renames
            .retain(|&(from, to)| store.metrics.contains(from) && store.metrics.contains(to));
    }

    #[cold]
    fn plan(&mut self, series: SeriesId, store: &mut Store) -> Option<SeriesId> {
        let view = store.view(series);
        let mut labels = LabelSet::of(&view);
        if !self.rules.iter().all(|rule| rule.apply(&mut labels)) {
            return None;
        }
        if !labels.is_changed() {
            return Some(series);
        }
        let name = labels.get(NAME_LABEL);
        if name.is_empty() {
            if self.log.allows() {
                tracing::warn!(
                    "processor `{}`: the rules remove the name of {}, so it is dropped; a \
                     labelkeep rule must also match __name__",
                    self.name,
                    view.metric.name
                );
            }
            return None;
        }
        let metric =
            (name != view.metric.name).then(|| Metric { name: name.into(), ..view.metric.clone() });

        let resource = view.origin.attributes();
        let is_new = |key: &str| {
            key != NAME_LABEL && view.attrs.get(key).or_else(|| resource?.get(key)).is_none()
        };
        let new = labels.iter().filter(|(key, _)| is_new(key));
        let new = new.map(|(key, value)| Attribute::text(key, value));
        let attrs = carry_over(view.attrs, &labels, |_| false).chain(new).collect();

        let hidden = |key: &str| view.attrs.get(key).is_some();
        let kept = resource.map(|before| (before, carry_over(before, &labels, hidden).collect()));
        let origin = kept.filter(|(before, after)| *before != after).map(|(_, after)| {
            let mut origin = view.origin.clone();
            origin.resource.get_or_insert_default().attributes = after;
            origin
        });

        let mut key = store.key(series);
        key.attrs = store.attrs.intern(attrs);
        if let Some(metric) = metric {
            let from = std::mem::replace(&mut key.metric, store.describe(metric));
            if self.renames.len() == self.renames.capacity() {
                self.forget_swept(store);
            }
            self.renames.insert((from, key.metric));
        }
        key.origin = origin.map_or(key.origin, |origin| store.origins.intern(origin));
        Some(store.series(key))
    }
}

/// What the rules left of `before`. A label that was `hidden` from them goes only with its key.
fn carry_over<'a>(
    before: &'a Labels,
    after: &'a LabelSet<'_>,
    hidden: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Attribute<'a>> {
    before.as_received().filter_map(move |label| match after.find(label.key)? {
        value if value == label.value || hidden(label.key) => Some(label.into()),
        _ if label.key == NAME_LABEL => None,
        value => Some(Attribute::text(label.key, value)),
    })
}
