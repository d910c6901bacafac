//! A processor that changes or drops values.

use std::fmt::Debug;

use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_model::{Batch, NAME_LABEL, Number, Point, Timestamp, Value};
use gpupipe_pipeline::component::{self, Context};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use serde::de::DeserializeOwned;

use super::Custom;

/// A step that decides once for each series, and then acts on each of its numbers. The type is its
/// table of the config.
///
/// It runs under the engine's lock, so it must be quick and do no I/O. Stale markers, and OTLP's
/// histograms and summaries, pass by it.
pub trait Processor: DeserializeOwned + Send + 'static {
    /// What is kept for each series. `gpupipe explain` prints it.
    type Plan: Copy + Debug + Send;

    /// What to do with a series, or `None` to leave it alone. It may be asked again at any time.
    fn plan(&self, series: &Series<'_>) -> Option<Self::Plan>;

    /// The new value, or `None` to drop the point, which is counted as `filtered`.
    fn apply(&self, plan: Self::Plan, value: f64) -> Option<f64>;
}

/// A series' name and labels.
pub struct Series<'a>(Form<'a>);

enum Form<'a> {
    Stored(SeriesView<'a>),
    Given(&'a str, &'a [(&'a str, &'a str)]),
}

impl<'a> Series<'a> {
    /// One for your tests.
    pub fn new(name: &'a str, labels: &'a [(&'a str, &'a str)]) -> Self {
        Self(Form::Given(name, labels))
    }

    /// The name of its metric.
    pub fn name(&self) -> &'a str {
        self.label(NAME_LABEL)
    }

    /// The value of a label or a resource attribute. A missing one is empty.
    pub fn label(&self, key: &str) -> &'a str {
        match self.0 {
            Form::Stored(series) => series.label(key),
            Form::Given(name, _) if key == NAME_LABEL => name,
            Form::Given(_, labels) => {
                labels.iter().find(|own| own.0 == key).map_or("", |own| own.1)
            }
        }
    }
}

struct Planned<P: Processor> {
    processor: P,
    plans: SeriesMap<Option<P::Plan>>,
    spare: Batch,
    filtered: Counter,
}

impl<P: Processor> component::Config<dyn component::Processor> for Custom<P> {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn component::Processor>, ConfigError> {
        let (plans, spare) = Default::default();
        let filtered = context.meter.dropped("filtered");
        Ok(Box::new(Planned { processor: self.0, plans, spare, filtered }))
    }
}

impl<P: Processor> component::Processor for Planned<P> {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, _: Timestamp) {
        let Self { processor, plans, spare, filtered } = self;
        spare.clear();
        spare.set_whole(batch.is_whole());
        spare.extend(batch.iter().filter_map(|point| {
            let plan = plans.get(point.series).unwrap_or_else(|| {
                let plan = processor.plan(&Series(Form::Stored(store.view(point.series))));
                plans.insert(point.series, plan);
                plan
            });
            let Some((plan, before)) = plan.zip(point.number()) else { return Some(point) };
            let after = processor.apply(plan, before)?;
            // An integer that is left alone stays one, with all of its digits.
            let is_same = after.to_bits() == before.to_bits();
            let value = if is_same { point.value } else { Value::Number(Number::Double(after)) };
            Some(Point { value, ..point })
        }));
        filtered.add((batch.len() - spare.len()) as u64);
        std::mem::swap(batch, spare);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        vec![match self.processor.plan(&Series(Form::Stored(series))) {
            Some(plan) => format!("its plan is {plan:?}"),
            None => "it is left alone".into(),
        }]
    }
}
