//! The public trait for a custom processor that changes or drops values, and its engine adapter.

use std::fmt::Debug;

use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_model::{Batch, NAME_LABEL, Number, Point, Timestamp, Value};
use gpupipe_pipeline::component::{self, Context};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Counter;
use serde::de::DeserializeOwned;

use super::config::Custom;

/// A processor that makes a plan once for each series, and then applies the plan to each of the
/// series' values. The implementing type is also the processor's table in the config.
///
/// A processor runs under the engine's lock, so it must be quick and do no I/O. Stale markers, and
/// OTLP's histograms and summaries, pass through unchanged.
pub trait Processor: DeserializeOwned + Send + 'static {
    /// The decision that is cached for each series. `gpupipe explain` prints the plan.
    type Plan: Copy + Debug + Send;

    /// Decides what to do with a series, or returns `None` to leave the series alone. This may be
    /// called again for the same series at any time.
    fn plan(&self, series: &Series<'_>) -> Option<Self::Plan>;

    /// Returns the new value, or `None` to drop the point, which is counted as `filtered`.
    fn apply(&self, plan: Self::Plan, value: f64) -> Option<f64>;
}

/// A series' name and labels.
pub struct Series<'a>(SeriesData<'a>);

enum SeriesData<'a> {
    Stored(SeriesView<'a>),
    Literal(&'a str, &'a [(&'a str, &'a str)]),
}

impl<'a> Series<'a> {
    /// Creates a series, for your tests.
    pub fn new(name: &'a str, labels: &'a [(&'a str, &'a str)]) -> Self {
        Self(SeriesData::Literal(name, labels))
    }

    /// The series' metric name.
    pub fn name(&self) -> &'a str {
        self.label(NAME_LABEL)
    }

    /// The value of a label or a resource attribute. A missing label gives an empty string.
    pub fn label(&self, key: &str) -> &'a str {
        match self.0 {
            SeriesData::Stored(series) => series.label(key),
            SeriesData::Literal(name, _) if key == NAME_LABEL => name,
            SeriesData::Literal(_, labels) => {
                labels.iter().find(|(name, _)| *name == key).map_or("", |(_, value)| value)
            }
        }
    }
}

/// Runs a custom processor in the engine, caching its plan for each series.
struct CustomProcessor<P: Processor> {
    processor: P,
    plans: SeriesMap<Option<P::Plan>>,
    scratch: Batch,
    filtered: Counter,
}

impl<P: Processor> component::Config<dyn component::Processor> for Custom<P> {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn component::Processor>, ConfigError> {
        Ok(Box::new(CustomProcessor {
            processor: self.0,
            plans: SeriesMap::default(),
            scratch: Batch::default(),
            filtered: context.meter.dropped("filtered"),
        }))
    }
}

impl<P: Processor> component::Processor for CustomProcessor<P> {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, _: Timestamp) {
        let Self { processor, plans, scratch, filtered } = self;
        scratch.clear();
        scratch.set_whole(batch.is_whole());
        scratch.extend(batch.iter().filter_map(|point| {
            let plan = plans.get(point.series).unwrap_or_else(|| {
                let plan = processor.plan(&Series(SeriesData::Stored(store.view(point.series))));
                plans.insert(point.series, plan);
                plan
            });
            let Some((plan, before)) = plan.zip(point.number()) else { return Some(point) };
            let after = processor.apply(plan, before)?;
            // An unchanged value keeps its type, so that a large integer loses no digits.
            let is_same = after.to_bits() == before.to_bits();
            let value = if is_same { point.value } else { Value::Number(Number::Double(after)) };
            Some(Point { value, ..point })
        }));
        filtered.add((batch.len() - scratch.len()) as u64);
        std::mem::swap(batch, scratch);
    }

    fn explain(&self, series: SeriesView<'_>) -> Vec<String> {
        vec![match self.processor.plan(&Series(SeriesData::Stored(series))) {
            Some(plan) => format!("its plan is {plan:?}"),
            None => "it is left alone".into(),
        }]
    }
}
