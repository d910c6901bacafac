//! Exposes gpupipe's own metrics as instruments of the OpenTelemetry SDK.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpupipe_model::{FamilyType, Labels};
use gpupipe_pipeline::metrics::Reading;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, MeterProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::reader::MetricReader;
use opentelemetry_sdk::metrics::{
    InstrumentKind, ManualReader, Pipeline, SdkMeterProvider, Temporality,
};
use parking_lot::Mutex;

pub(super) struct Instruments {
    provider: SdkMeterProvider,
    reader: SharedReader,
    /// The metrics that have an instrument. Metric names are constants in the code, so the set is bounded.
    names: BTreeSet<&'static str>,
    /// The readings that the instruments' callbacks report, sorted by name.
    readings: Arc<Mutex<Vec<Reading>>>,
    collected: ResourceMetrics,
}

impl Instruments {
    pub(super) fn new(identity: &Labels) -> Self {
        let attribute = |(name, value): (&str, &str)| {
            let key = match name {
                "job" => "service.name",
                "instance" => "service.instance.id",
                other => other,
            };
            KeyValue::new(key.to_owned(), value.to_owned())
        };
        let resource = Resource::builder_empty().with_attributes(identity.pairs().map(attribute));
        let reader = SharedReader(Arc::default());
        let provider = SdkMeterProvider::builder().with_resource(resource.build());
        Self {
            provider: provider.with_reader(reader.clone()).build(),
            reader,
            names: BTreeSet::new(),
            readings: Arc::default(),
            collected: ResourceMetrics::default(),
        }
    }

    /// Converts readings of gpupipe's own metrics to the OpenTelemetry SDK's form. The SDK reports
    /// only metrics that have an instrument, so one is first created for each metric not seen
    /// before, and the result includes the new metrics too.
    pub(super) fn collect(&mut self, readings: Vec<Reading>) -> &ResourceMetrics {
        for &Reading { name, help, family, .. } in &readings {
            if self.names.insert(name) {
                let meter = self.provider.meter("gpupipe");
                let readings = self.readings.clone();
                let observe =
                    move |to: &dyn AsyncInstrument<f64>| report(name, &readings.lock(), to);
                if family == FamilyType::Counter {
                    meter
                        .f64_observable_counter(name)
                        .with_description(help)
                        .with_callback(observe)
                        .build();
                } else {
                    meter
                        .f64_observable_gauge(name)
                        .with_description(help)
                        .with_callback(observe)
                        .build();
                }
            }
        }
        *self.readings.lock() = readings;
        // Collecting fails only once the provider has been shut down.
        self.reader.collect(&mut self.collected).ok();
        &self.collected
    }
}

fn report(name: &str, readings: &[Reading], instrument: &dyn AsyncInstrument<f64>) {
    let first = readings.partition_point(|reading| reading.name < name);
    for reading in readings[first..].iter().take_while(|reading| reading.name == name) {
        let present = reading.labels.iter().filter(|(_, value)| !value.is_empty());
        let attributes: Vec<_> =
            present.map(|(key, value)| KeyValue::new(*key, value.clone())).collect();
        instrument.observe(reading.value, &attributes);
    }
}

/// A manual reader that the SDK's provider and gpupipe can both hold. The SDK's periodic reader is
/// not used because it needs a thread, and blocks when dropped.
#[derive(Clone, Debug)]
struct SharedReader(Arc<ManualReader>);

impl MetricReader for SharedReader {
    fn register_pipeline(&self, pipeline: Weak<Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, metrics: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(metrics)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, kind: InstrumentKind) -> Temporality {
        self.0.temporality(kind)
    }
}
