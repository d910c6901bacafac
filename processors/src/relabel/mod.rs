//! Prometheus's relabelling. The rules run once for each series; after that a point costs a look-up.
//!
//! Rules see `__name__` and the point and resource attributes as one set of strings. A label that
//! they leave alone keeps its type and its place, a changed one keeps its place, and a new one
//! becomes a point attribute.
//!
//! Series that they make identical are [refused](claims) or [merged](merges), so no timestamp gets
//! two values.

mod claims;
mod collisions;
mod label_set;
mod merges;
mod rule;
#[cfg(test)]
mod tests;
mod yaml;

use std::path::{Path, PathBuf};

use claims::Claims;
use collisions::{Collisions, Route, Sort};
use gpupipe_model::store::{Identities, MetricId, SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::{Attribute, Batch, Labels, Metric, NAME_LABEL, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::throttle::Throttle;
use label_set::LabelSet;
use merges::Merges;
use rule::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::nature::{Method, Nature};
use crate::spelling::spell;

/// `type = "relabel"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The rules, with Prometheus's field names.
    rules: Option<Vec<Rule>>,
    /// A YAML file in place of `rules`: a list of rules, alone or under `relabel_configs`, `metric_relabel_configs`
    /// or `write_relabel_configs`.
    file: Option<PathBuf>,
    /// What happens to series that the rules make identical.
    #[serde(default)]
    on_collision: OnCollision,
}

#[derive(Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum OnCollision {
    #[default]
    Refuse,
    Sum,
    Avg,
    Min,
    Max,
}

impl component::Config<dyn Processor> for Config {
    const LITERAL_KEYS: &'static [&'static str] = &["rules"];

    fn files(&self) -> Vec<&Path> {
        self.file.as_deref().into_iter().collect()
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let rules = match (self.rules, self.file) {
            (Some(rules), None) => rules,
            (None, Some(file)) => yaml::load(&context.resolve(&file), &context.files)?,
            _ => {
                let cause = "relabel takes either `rules` or `file`";
                return Err(ConfigError::new("file", cause, "give exactly one of them"));
            }
        };
        let method = match self.on_collision {
            OnCollision::Refuse => None,
            OnCollision::Sum => Some(Method::Sum),
            OnCollision::Avg => Some(Method::Avg),
            OnCollision::Min => Some(Method::Min),
            OnCollision::Max => Some(Method::Max),
        };
        Ok(Box::new(Relabel {
            may_collide: rules.iter().any(Rule::changes_labels),
            rules,
            identities: Identities::default(),
            routes: Vec::new(),
            claims: Claims::default(),
            merges: method.map(Merges::new),
            collisions: Collisions::new(&context.meter),
            plans: SeriesMap::default(),
            sorts: SeriesMap::default(),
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
    /// By input, unless it is [`Sort::Exclusive`].
    sorts: SeriesMap<Sort>,
    may_collide: bool,
    identities: Identities,
    /// Of the batch at hand.
    routes: Vec<Route>,
    claims: Claims,
    merges: Option<Merges>,
    collisions: Collisions,
    /// Metrics and what they became, which must follow their type and help as those arrive.
    renames: ahash::HashSet<(MetricId, MetricId)>,
    /// The store's count when they last did.
    revisions: u64,
    dropped: Counter,
    name: String,
    log: Throttle,
}

impl Processor for Relabel {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        if self.revisions != store.metrics.revisions() {
            self.describe_renamed(store);
        }
        if Store::are_scattered(batch.series()) {
            let inputs = batch.series().iter().copied();
            self.plans.expect(inputs.clone());
            self.claims.expect(inputs.filter_map(|input| self.plans.get(input)?));
        }
        self.routes.clear();
        let dropped = batch.retain_map(|point| {
            let output = match self.plans.get(point.series) {
                Some(None) => return None,
                Some(Some(output)) if store.renew(output) => output,
                _ => self.plan(point.series, store)?,
            };
            if self.may_collide {
                self.routes.push(Route {
                    input: self.identities.of(point.series, store),
                    output: self.identities.of(output, store),
                    sort: self.sorts.get(point.series).unwrap_or(Sort::Exclusive),
                });
            }
            Some(output)
        });
        self.dropped.add(dropped);
        self.claims.resolve(batch, &self.routes, &mut self.collisions, store, now);
        if let Some(merges) = &mut self.merges {
            merges.resolve(batch, &self.routes, &mut self.collisions, store, now);
        }
        self.collisions.apply(batch);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.merges.iter_mut().for_each(|merges| merges.tick(false, out, store, now));
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        self.merges.iter_mut().for_each(|merges| merges.tick(true, out, store, now));
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.merges.iter().for_each(|merges| merges.holds(keep));
    }

    fn renames(&self) -> bool {
        true
    }

    fn renamed(&self, series: SeriesId) -> Option<SeriesId> {
        self.plans.get(series)?
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let (mut labels, mut lines) = (LabelSet::of(&series), Vec::new());
        for (rule, number) in self.rules.iter().zip(1..) {
            let before = labels.clone();
            let is_kept = rule.apply(&mut labels);
            let effect = if is_kept { labels.changes_from(&before) } else { "drops it".into() };
            lines.push(format!("rule {number} ({}) {effect}", rule.action()));
            if !is_kept {
                return lines;
            }
        }
        let name = labels.get(NAME_LABEL);
        if name.is_empty() {
            lines.push("it has no name left, so it is dropped".into());
        } else if series.labels().any(|label| labels.iter().all(|(_, value)| value != label.value))
        {
            let mut pairs: Vec<_> = labels.iter().filter(|(key, _)| *key != NAME_LABEL).collect();
            pairs.sort_unstable();
            let fate = match &self.merges {
                Some(merges) => format!("they are merged by {}", merges.method.word()),
                None => "only one gets through".into(),
            };
            lines.push(format!(
                "if other series become {} too, {fate}",
                spell(name, pairs.into_iter())
            ));
        }
        lines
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
        let output = self.output(series, store);
        self.plans.insert(series, output);
        let metric = store.view(output?).metric;
        match &self.merges {
            _ if metric.kind.is_delta() => self.sorts.insert(series, Sort::Delta),
            Some(_) if Nature::of(metric).is_number() => self.sorts.insert(series, Sort::Merged),
            _ => self.sorts.remove(series),
        }
        output
    }

    fn output(&mut self, series: SeriesId, store: &mut Store) -> Option<SeriesId> {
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
