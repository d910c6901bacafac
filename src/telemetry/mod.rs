//! `[service.telemetry]`: pushes gpupipe's own metrics by OTLP, on a path that no full queue can block.
//!
//! Nothing is queued or retried. Counters are cumulative, so the next push makes up for a lost one.

mod instruments;
mod transport;

use std::collections::BTreeMap;
use std::time::Duration;

use gpupipe_exporters::otlp::Protocol;
use gpupipe_model::Labels;
use gpupipe_net::http::{Client, ClientSettings, Url};
use gpupipe_pipeline::component::{Context, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_receivers::telemetry::{INTERVAL, identity};
use instruments::Instruments;
use opentelemetry_otlp::{
    Compression, MetricExporter, RetryPolicy, WithExportConfig, WithHttpConfig,
};
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::MissedTickBehavior;
use transport::Transport;

const TIMEOUT: Duration = Duration::from_secs(10);

gpupipe_net::with_client_keys! {
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    #[schemars(rename = "service.telemetry")]
    pub(crate) struct Config {
        /// The backend's URL. For HTTP, `/v1/metrics` is added unless the path ends with it.
        endpoint: Url,
        /// The OTLP transport. HTTP sends protobuf.
        #[serde(default)]
        protocol: Protocol,
        /// The time between two pushes. Each push may take 10 seconds.
        #[schemars(extend("default" = INTERVAL))]
        interval: Option<Period>,
        /// The resource's attributes. `job` is sent as `service.name`, and `instance` as
        /// `service.instance.id`.
        #[serde(default)]
        labels: BTreeMap<String, String>,
    }
}

/// The validated settings of `[service.telemetry]`.
pub(crate) struct Telemetry {
    url: Url,
    protocol: Protocol,
    interval: Duration,
    identity: Labels,
    client_settings: ClientSettings,
    meter: Meter,
}

impl Config {
    pub(crate) fn build(self, context: &Context<'_>) -> Result<Telemetry, ConfigError> {
        Ok(Telemetry {
            url: self.protocol.url("endpoint", &self.endpoint)?,
            protocol: self.protocol,
            interval: self.interval.unwrap_or(INTERVAL).0,
            identity: identity(&self.labels)?,
            client_settings: self.client_settings(context)?,
            meter: context.meter.clone(),
        })
    }
}

impl Telemetry {
    /// Returns the task that pushes at each interval. After `stop`, the task pushes once more and ends.
    pub(crate) fn start(self, stop: Stop) -> Result<Task, StartError> {
        let Self { url, protocol, interval, identity, client_settings, meter } = self;
        let client = Client::new([&url], &client_settings, TIMEOUT, protocol == Protocol::Grpc)?;
        // Every setting is explicit, so that no `OTEL_*` variable meant for a workload has any effect.
        let exporter = MetricExporter::builder()
            .with_http()
            .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
            .with_endpoint(url.to_string())
            .with_timeout(TIMEOUT)
            .with_compression(Compression::Gzip)
            .with_retry_policy(RetryPolicy::disabled())
            .with_http_client(Transport::new(client, url, protocol, &meter))
            .build()
            .map_err(|error| StartError(format!("cannot start `service.telemetry`: {error}")))?;
        let mut instruments = Instruments::new(&identity);
        Ok(Box::pin(async move {
            let mut ticks = tokio::time::interval(interval);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            let mut push = async || {
                // An error is ignored here: the transport has already counted and logged it, in more detail.
                exporter.export(instruments.collect(meter.registry().read())).await.ok();
            };
            while stop.run_until_cancelled(ticks.tick()).await.is_some() {
                stop.run_until_cancelled(push()).await;
            }
            // Wait a millisecond before the final push. In the same millisecond as the previous
            // push, it would give a series two values for one timestamp.
            tokio::time::sleep(Duration::from_millis(1)).await;
            push().await;
        }))
    }
}
