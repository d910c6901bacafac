//! Prometheus's relabelling. The rules run once for each series; after that a point costs a look-up.
//!
//! Rules see `__name__` and the point and resource attributes as one set of strings. A label that
//! the rules leave alone keeps its type, and stays on the point or the resource. A changed label
//! stays where it was too, and a new label becomes a point attribute.
//!
//! When the rules make several series identical, all but one are [refused](claims), or they are
//! [merged](merges), so that no timestamp gets two values.

mod claims;
mod collisions;
mod label_set;
mod merge;
mod merges;
mod outputs;
#[cfg(test)]
mod recovery_tests;
mod rule;
#[cfg(test)]
mod tests;
mod yaml;

use std::any::Any;
use std::path::{Path, PathBuf};
use std::time::Duration;

use claims::Claims;
use collisions::{CollisionMode, Collisions, Route};
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::state::{OrderedSet, StateError, StateReader, StateWriter};
use gpupipe_model::store::{MetricId, SeriesId, SeriesMap, SeriesView, Store};
use gpupipe_model::time::SWEEP_INTERVAL;
use gpupipe_model::{Attribute, Batch, Labels, Metric, NAME_LABEL, Timestamp};
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::throttle::Throttle;
use label_set::LabelSet;
use merge::Wait;
use merges::Merges;
use rule::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::Span;

use crate::series_text::format_labelled;
use crate::value_type::{MergeMethod, ValueType};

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
            OnCollision::Sum => Some(MergeMethod::Sum),
            OnCollision::Avg => Some(MergeMethod::Avg),
            OnCollision::Min => Some(MergeMethod::Min),
            OnCollision::Max => Some(MergeMethod::Max),
        };
        Ok(Box::new(Relabel {
            may_collide: rules.iter().any(Rule::changes_labels),
            rules,
            method,
            state: State::default(),
            reserved: 0,
            routes: Vec::new(),
            collisions: Collisions::new(&context.meter),
            plans: SeriesMap::default(),
            renames: Default::default(),
            revisions: 0,
            dropped: context.meter.dropped("relabel"),
            span: context.meter.span().clone(),
            log: Throttle::default(),
        }))
    }
}

/// What the rules make of one input series. It is packed, since every input has one.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Plan {
    output: SeriesId,
    /// These three are as in [`Route`].
    input: u64,
    position: u32,
    mode: CollisionMode,
}

/// All that the processor saves.
#[derive(Default, Deserialize, Serialize)]
struct State {
    fingerprints: Fingerprints,
    claims: Claims,
    merges: Merges,
    /// The service time of the last sweep.
    swept: Timestamp,
}

struct Relabel {
    rules: Vec<Rule>,
    /// How colliding series are merged. `None` if `on_collision` is `refuse`.
    method: Option<MergeMethod>,
    /// Whether any rule changes labels. If none does, collisions are not looked for.
    may_collide: bool,
    state: State,
    /// The bytes of `state` that the store has been told of.
    reserved: usize,
    /// The plan of each input series; `None` if the rules drop it.
    plans: SeriesMap<Option<Plan>>,
    /// The route of each point of the current batch.
    routes: Vec<Route>,
    collisions: Collisions,
    /// Each renamed metric, before and after. A type or help text that arrives later for the old
    /// name is copied to the new one.
    renames: OrderedSet<(MetricId, MetricId)>,
    /// The store's count of metric revisions when types and help texts were last copied.
    revisions: u64,
    dropped: Counter,
    span: Span,
    log: Throttle,
}

impl Processor for Relabel {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, now: Timestamp) {
        if self.revisions != store.metrics.revisions() {
            self.describe_renamed(store);
        }
        if Store::are_scattered(batch.series()) {
            let inputs = batch.series().iter().copied();
            self.plans.prefetch(inputs.clone());
            if self.may_collide {
                let plans = inputs.filter_map(|input| self.plans.get(input)?);
                self.state.claims.prefetch(plans.map(|plan| plan.position));
            }
        }
        self.routes.clear();
        let dropped = batch.retain_map(|point| {
            let plan = match self.plans.get(point.series) {
                Some(None) => return None,
                Some(Some(plan)) if store.renew(plan.output) => plan,
                _ => self.plan(point.series, store)?,
            };
            if self.may_collide {
                if plan.mode == CollisionMode::Unchecked {
                    self.collisions.unchecked.add(1);
                }
                let Plan { input, position, mode, .. } = plan;
                self.routes.push(Route {
                    input_series: point.series,
                    input,
                    output: position,
                    mode,
                });
            }
            Some(plan.output)
        });
        self.dropped.add(dropped);
        let State { claims, merges, .. } = &mut self.state;
        claims.resolve(batch, &self.routes, &mut self.collisions, store, now);
        if let Some(method) = self.method {
            merges.resolve(method, batch, &self.routes, &mut self.collisions, store, now);
        }
        self.collisions.apply(batch);
    }

    fn tick(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if let Some(method) = self.method {
            self.state.merges.close_all(Wait::ForAll, method, out, store, now);
        }
        let served = self.state.merges.sources.clock.at(now);
        if served.since(self.state.swept) >= SWEEP_INTERVAL {
            self.state.swept = served;
            self.sweep();
        }
        self.reserve(store);
    }

    fn pause(&mut self, duration: Duration) {
        self.state.merges.sources.clock.pause(duration);
    }

    fn flush(&mut self, out: &mut Batch, store: &mut Store, now: Timestamp) {
        if let Some(method) = self.method {
            self.state.merges.close_all(Wait::Never, method, out, store, now);
        }
        store.reserve(std::mem::take(&mut self.reserved), 0);
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.state.merges.holds(keep);
    }

    /// Only merges need a log. Claims decide nothing unless series collide, which is reported as a
    /// fault in the rules. They are still saved when another processor gives the pipeline a log.
    fn has_state(&self) -> bool {
        self.may_collide && self.method.is_some()
    }

    fn save(&self, state: &mut StateWriter) -> Result<(), StateError> {
        state.write(&self.state)
    }

    fn load(&mut self, state: &mut StateReader<'_>, store: &mut Store) -> Result<(), StateError> {
        self.state = state.read()?;
        self.state.claims.outputs.reindex();
        self.state.merges.outputs.reindex();
        self.reserve(store);
        Ok(())
    }

    fn inherit(&mut self, old: &mut dyn Any, out: &mut Batch, store: &mut Store, now: Timestamp) {
        let Some(old) = old.downcast_mut::<Self>() else { return };
        let mut state = std::mem::take(&mut old.state);
        if let Some(old_method) = old.method {
            let fingerprints = state.fingerprints;
            if self.has_state() {
                let output_of = |series, store: &mut Store| {
                    let output = self.output(series, store)?;
                    Some(fingerprints.of(&store.view(output)))
                };
                state.merges.move_inputs(old_method, output_of, out, store, now);
            } else {
                state.merges.close_all(Wait::Never, old_method, out, store, now);
                let clock = std::mem::take(&mut state.merges).sources.clock;
                state.merges.sources.clock = clock;
            }
        }
        self.state = state;
        self.reserved = std::mem::take(&mut old.reserved);
    }

    fn renames(&self) -> bool {
        true
    }

    fn renamed(&self, series: SeriesId) -> Option<SeriesId> {
        Some(self.plans.get(series)??.output)
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        let mut labels = LabelSet::of(&series);
        let mut lines = Vec::new();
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
            let outcome = match self.method {
                Some(method) => format!("they are merged by {}", method.word()),
                None => "only one gets through".into(),
            };
            lines.push(format!(
                "if other series become {} too, {outcome}",
                format_labelled(name, pairs.into_iter())
            ));
        }
        lines
    }
}

impl Relabel {
    /// Copies the current type and help text of each renamed metric to its new name.
    #[cold]
    fn describe_renamed(&mut self, store: &mut Store) {
        self.forget_swept(store);
        for &(from, to) in &self.renames {
            let name = store.metrics[to].name.clone();
            store.describe(Metric { name, ..store.metrics[from].clone() });
        }
        self.revisions = store.metrics.revisions();
    }

    /// Forgets the renames whose metrics have been evicted from the store.
    fn forget_swept(&mut self, store: &Store) {
        self.renames
            .retain(|&(from, to)| store.metrics.contains(from) && store.metrics.contains(to));
    }

    /// Forgets silent outputs, and the plans that lead to them or that found no room.
    fn sweep(&mut self) {
        let State { claims, merges, .. } = &mut self.state;
        if !(claims.sweep() | merges.sweep()) {
            return;
        }
        self.plans.retain(|plan| {
            plan.is_none_or(|plan| match plan.mode {
                CollisionMode::Unchecked => !self.may_collide,
                CollisionMode::Merged => merges.outputs.get(plan.position).is_some(),
                _ => claims.outputs.get(plan.position).is_some(),
            })
        });
    }

    /// Tells the store how much memory the state takes.
    fn reserve(&mut self, store: &mut Store) {
        let bytes = self.state.claims.bytes() + self.state.merges.bytes();
        store.reserve(std::mem::replace(&mut self.reserved, bytes), bytes);
    }

    /// Runs the rules on a new series, and remembers the result. `None` if the series is dropped.
    #[cold]
    fn plan(&mut self, series: SeriesId, store: &mut Store) -> Option<Plan> {
        let plan = self.output(series, store).map(|output| self.place(series, output, store));
        self.plans.insert(series, plan);
        plan
    }

    /// Finds or adds the state by which collisions at `output` are handled.
    fn place(&mut self, input: SeriesId, output: SeriesId, store: &Store) -> Plan {
        let unchecked = Plan { output, input: 0, position: 0, mode: CollisionMode::Unchecked };
        if !self.may_collide {
            return unchecked;
        }
        let State { fingerprints, claims, merges, .. } = &mut self.state;
        let view = store.view(output);
        let mode = if view.metric.kind.is_delta() {
            CollisionMode::Delta
        } else if self.method.is_some() && ValueType::of(view.metric).is_number() {
            CollisionMode::Merged
        } else {
            CollisionMode::Exclusive
        };
        let position = match mode {
            CollisionMode::Merged => merges.outputs.find_or_insert(fingerprints.of(&view), store),
            _ => claims.outputs.find_or_insert(fingerprints.of(&view), store),
        };
        let Some(position) = position else { return unchecked };
        Plan { output, input: fingerprints.of(&store.view(input)), position, mode }
    }

    /// Interns the series that the rules make of `series`. `None` if they drop it.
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
                    parent: &self.span,
                    "the rules remove the name of {}, so it is dropped; a labelkeep rule must \
                     also match __name__",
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
        let mut origin = None;
        if let Some(before) = resource {
            let after: Labels = carry_over(before, &labels, hidden).collect();
            if after != *before {
                let changed = origin.insert(view.origin.clone());
                changed.resource.get_or_insert_default().attributes = after;
            }
        }

        let mut key = store.key(series);
        key.attrs = store.attrs.intern(attrs);
        if let Some(metric) = metric {
            let from = std::mem::replace(&mut key.metric, store.describe(metric));
            if self.renames.len() == self.renames.capacity() {
                self.forget_swept(store);
            }
            self.renames.insert((from, key.metric));
        }
        if let Some(origin) = origin {
            key.origin = store.origins.intern(origin);
        }
        Some(store.series(key))
    }
}

/// The labels of `before` that are still in `after`, with their new values. A resource attribute that
/// a point attribute has `hidden` from the rules keeps its value, and goes only if its key is removed.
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
